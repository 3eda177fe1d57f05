#include <bit>
#include <numeric>

#include "cuda/gather.cuh"
#include "cuda/instructions.cuh"
#include "cuda/running.cuh"

namespace pyig {
namespace {

constexpr int kGatherWarps = 4, kMergeWarps = 16, kMergeBatch = 4;
constexpr int kWantedWarps = 64;  // for each multiprocessor, which they fill four times
constexpr int kQueued = 16 * kWarp;
constexpr int kAhead = 2;  // batches of rows

// Some marked rows of one component. After them, to the end of a batch, the first repeats with no weight.
struct alignas(16) Queue {
  double weights[kQueued];
  float lifted[kQueued];
  int rows[kQueued];

  // Reads the weights of the rows that have been found, and gives their sum.
  PYIG_DEVICE double weigh(const Matrix& from, int k, int queued) {
    constexpr int kBatch = 4;
    double sum = 0;
    PYIG_ROLLED
    for (int first = lane(); first < round_up(queued, kWarp); first += kBatch * kWarp) {
      Elements<double, kBatch> elements;
      double own[kBatch];
      elements.load(from, (queued - first + kWarp - 1) / kWarp,
                    [&](int i) { return place(from, rows[first + i * kWarp], k); });
      elements.convert(from, own);
      PYIG_UNROLL
      for (int i = 0; i < kBatch; i++) {
        const int at = first + i * kWarp;
        if (at >= queued) rows[at] = rows[0];
        weights[at] = own[i], lifted[at] = float(own[i]) * Running<float, true>::kLift, sum += own[i];
      }
    }
    return across_lanes(sum, Add{});
  }
};

// The marked rows of one piece.
class Finder {
 public:
  PYIG_DEVICE Finder(const uint64_t* marks, uint64_t bits, int begin, int end)
      : marks_(marks), bits_(bits), at_(begin - kWarp), end_(end) {
    look_ahead();
  }

  // Each lane follows its own word of marks. Gives how many rows are in the queue, which is 0 only at the end.
  PYIG_DEVICE int fill(Queue& queue) {
    int queued = 0;
    while (queued <= kQueued - kWarp) {
      const unsigned found = __ballot_sync(kAllLanes, word_ != 0);
      if (word_) {
        queue.rows[queued + __popc(found & ((1u << lane()) - 1))] = (at_ + lane()) * kWordRows + __ffsll(word_) - 1;
        word_ &= word_ - 1;
      }
      queued += __popc(found);
      if (found) continue;
      if (at_ + kWarp >= end_) break;
      at_ += kWarp, word_ = next_ & bits_, look_ahead();
    }
    return queued;
  }

 private:
  const uint64_t* marks_;
  uint64_t bits_;
  int at_, end_;
  uint64_t word_ = 0, next_;

  PYIG_DEVICE void look_ahead() { next_ = at_ + kWarp + lane() < end_ ? marks_[at_ + kWarp + lane()] : 0; }
};

// One piece and one slab of units.
template <class X, bool Rectified>
struct Task {
  const Matrix& x;
  const Partials& partials;
  int k, piece, unit;  // the lane's first unit

  PYIG_DEVICE int column() const { return unit < x.cols ? unit : 0; }  // units past the last are never stored

  // The team sends for its slab of eight rows. Each eight lanes span a line of float32.
  PYIG_DEVICE void expect(const int* rows, int first, int queued) const {
    if (const int i = first + lane() % 8; i < queued && partials.team >= 8)
      bring_into_l2(row_of<X>(x, rows[i]) + column());
  }

  // Each team of lanes sums its share of the queue, several rows at once. In float32 the warp may decline.
  template <class T>
  PYIG_DEVICE bool absorb(const int* rows, const T* weights, int queued, bool started) const {
    constexpr int kRows = sizeof(T) > sizeof(X) ? 2 : 32 / sizeof(T);  // the fallback must not set the register count
    const int D = int(x.cols);
    const auto centre = [&](int u) {
      return partials.centres ? partials.centres + int64_t{k} * D + smaller(column() + u, D - 1) : nullptr;
    };
    Running<T, Rectified> running;
    PYIG_UNROLL
    for (int u = 0; u < 4; u++)
      if (partials.centres) running.set_centre(u, *centre(u));
    PYIG_ROLLED
    for (int first = lane() / partials.team; first * kRows < queued; first += kWarp / partials.team) {
      const auto some = reinterpret_cast<const Pack<int, kRows>*>(rows)[first];
      Pack<X, 4> values[kRows];
      PYIG_UNROLL
      for (int i = 0; i < kRows; i++)
        values[i] = *reinterpret_cast<const Pack<X, 4>*>(row_of<X>(x, some.at[i]) + column());
      expect(rows, first * kRows + kAhead * kWarp / partials.team * kRows, queued);
      const auto weight = reinterpret_cast<const Pack<T, kRows>*>(weights)[first];
      running.add(values, weight.at, !partials.centres);
    }
    if (__ballot_sync(kAllLanes, !running.good())) {
      if (sizeof(T) == 4) return false;
      atomicOr(partials.fault, 1);
    }
    PYIG_ROLLED
    for (int u = 0; u < 4; u++) {
      Moments all = running.pop(centre(u));
      for (int step = partials.team; step < kWarp; step *= 2) all = partials.join(all, from_lane_across(all, step));
      const int64_t at = partials.place(piece, unit + u);
      if (lane() < partials.team && unit + u < D)
        partials.sums.set(at, started ? partials.join(partials.sums.get(at), all) : all);
    }
    return true;
  }
};

// A warp takes one task, and a block some slabs of one piece, so that its warps end together. Neighbouring pieces have
// the same rows, so a row that counts for several components comes from the cache.
template <class X, bool Rectified>
__global__ void __launch_bounds__(kGatherWarps* kWarp, sizeof(X) == 4 ? 4 : 3)
    gather(const Matrix x, const Matrix weights, const Marks marks, const Pieces pieces, const Partials partials) {
  const int index = int(grid_thread() / kWarp), slab = index % partials.slabs(), piece = index / partials.slabs();
  if (piece >= pieces.first[pieces.parts * marks.K]) return;
  const int cell = pieces.cell[piece], k = cell % marks.K, part = cell / marks.K;
  const Task<X, Rectified> task{x, partials, k, piece, 4 * (slab * partials.team + lane() % partials.team)};
  Finder finder(marks.words + k * marks.pitch, pieces.bits_of(piece, cell), pieces.first_word(marks, part),
                pieces.first_word(marks, part + 1));
  Queue& queue = shared_memory<Queue>()[warp()];
  bool started = false;
  for (int queued; (queued = finder.fill(queue)) || !started; started = true) {
    __syncwarp();
    for (int batch = lane() / partials.team; batch < kAhead * kWarp / partials.team; batch += kWarp / partials.team)
      task.expect(queue.rows, 8 * batch, queued);
    const double count = queue.weigh(weights, k, queued);
    double& total = partials.sums.count[piece];
    if (task.unit == 0 && lane() == 0) total = started ? total + count : count;
    __syncwarp();
    bool done = false;
    if constexpr (sizeof(X) == 4)
      if (fits_float(weights.dtype)) done = task.absorb(queue.rows, queue.lifted, queued, started);
    if (!done) task.absorb(queue.rows, queue.weights, queued, started);
    __syncwarp();
  }
}

// A block takes 32 units of the result, and its warps share out the parts. They read several at once.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge_pieces(const Partials partials, const int* first, int parts, bool started, const Stats out) {
  const int64_t i = int64_t{blockIdx.x} * kWarp + lane(), k = i / out.D, d = i % out.D;
  const bool goes_on = started && !warp() && k < out.K;
  Moments all = goes_on ? out.get(i) : Moments{};
  double count = goes_on && d == 0 ? out.count[k] : 0;
  const int step = blockDim.x / kWarp;
  for (int part = k < out.K ? warp() : parts; part < parts; part += kMergeBatch * step) {
    int piece[kMergeBatch], end[kMergeBatch];
    PYIG_UNROLL
    for (int j = 0; j < kMergeBatch; j++) {
      const int* cell = first + int64_t{smaller(part + j * step, parts - 1)} * out.K + k;
      piece[j] = cell[0], end[j] = part + j * step < parts ? cell[1] : 0;
    }
    for (bool more = true; std::exchange(more, false);) {
      Moments some[kMergeBatch] = {};
      double counts[kMergeBatch] = {};
      PYIG_UNROLL
      for (int j = 0; j < kMergeBatch; j++)
        if (piece[j] < end[j]) {
          some[j] = partials.sums.get(partials.place(piece[j], d)), counts[j] = partials.sums.count[piece[j]];
          more |= ++piece[j] < end[j];
        }
      PYIG_UNROLL
      for (int j = 0; j < kMergeBatch; j++) all = partials.join(all, some[j]), count += counts[j];
    }
  }
  all = across_warps(
      all, [&](Moments a, Moments b) { return warp() ? a : partials.join(a, b); }, shared_memory<Moments>());
  count = across_warps(count, Add{}, shared_memory<double>());
  if (warp() || k >= out.K) return;
  const double poison = *partials.fault ? not_a_number() : 0.0;
  out.set(i, {all.zeros + poison, all.positives + poison, all.mean + poison, all.scatter + poison});
  if (d == 0) out.count[k] = count + poison;
}

// A warp takes 64 rows, with its lanes on neighbouring components. It checks their weights, and marks those that are
// not zero. A row with none is marked for the first component, so that its values are checked too.
__global__ void __launch_bounds__(kThreads, 4)
    mark(const Matrix weights, const bool* only, uint64_t* marks, int64_t pitch, int* fault) {
  const int64_t word = grid_thread() / kWarp;
  const int rows = int(smaller<int64_t>(weights.rows - word * kWordRows, kWordRows));
  if (rows <= 0) return;
  uint64_t seen = 0;
  bool good = true;
  with_elements(weights, [&](const auto* data) {
    for (int64_t k = lane(); k < weights.cols; k += kWarp) {
      const auto* column = data + place(weights, word * kWordRows, k);
      if (only && !only[k]) continue;
      uint64_t bits = 0;
      PYIG_UNROLL_BY(8)
      for (int i = rows - 1; i >= 0; i--) {
        const double weight = column[i * weights.row_stride];
        bits = 2 * bits + (weight != 0), good &= in_range(weight, true);
      }
      marks[k * pitch + word] = bits, seen |= bits;
    }
  });
  const uint64_t unseen = ~across_lanes(seen, Or{}) & ~uint64_t{0} >> (kWordRows - rows);
  if (lane() == 0 && unseen && (!only || *only)) marks[word] |= unseen;
  if (fault && !good) atomicOr(fault, 1);
}

int team_for(int64_t D) { return int(std::min<int64_t>(std::bit_ceil(uint64_t(ceil_div(D, 4))), kWarp)); }
int64_t slabs_for(int64_t D) { return ceil_div(D, 4 * team_for(D)); }

}  // namespace

Gatherer::Gatherer(Launcher& launch, const Chunks& chunks, Stats out, bool rectified, const double* centres)
    : launch_(launch),
      out_(out),
      rectified_(rectified),
      pieces_(launch, chunks.size(), out.K, ceil_div(kWantedWarps * launch.multiprocessors(), slabs_for(out.D))) {
  const int64_t most = pieces_.most(out.K), width = slabs_for(out.D) * 4 * team_for(out.D);
  const Stats sums{launch.scratch<double>(most), launch.scratch<double>(4 * most * width), most, width};
  partials_ = {sums, team_for(out.D), centres, launch.zeros<int>(1)};
}

void Gatherer::add_marked(const Matrix& chunk, const Matrix& weights, const Marks& marks) {
  const int slabs = partials_.slabs(), warps = std::gcd(slabs, kGatherWarps);
  const auto kernel = chunk.dtype == Dtype::f32 ? rectified_ ? gather<float, true> : gather<float, false>
                      : rectified_              ? gather<double, true>
                                                : gather<double, false>;
  pieces_.cut(launch_, marks);
  launch_(kernel, {partials_.sums.K * slabs / warps, warps * kWarp, warps * int64_t{sizeof(Queue)}}, chunk, weights,
          marks, pieces_, partials_);
  merge(pieces_.parts);
}

void Gatherer::finish() {
  if (!started_) merge(0);
}

void Gatherer::merge(int parts) {
  const int threads = kWarp * int(std::min<int64_t>(ceil_div(pieces_.parts, kMergeBatch), kMergeWarps));
  launch_(merge_pieces, {ceil_div(out_.K * out_.D, kWarp), threads, threads * int64_t{sizeof(Moments)}}, partials_,
          pieces_.first, parts, std::exchange(started_, true), out_);
}

void gather_all(Launcher& launch, const Matrix& x, const Matrix& weights, Stats out, bool rectified,
                const double* centres, const bool* only) {
  const Chunks chunks(launch, x, ceil_div(out.K, 8));
  Gatherer gatherer(launch, chunks, out, rectified, centres);
  const int64_t words = chunks.size() / kWordRows;
  uint64_t* marks = launch.scratch<uint64_t>(out.K * words);
  for (int64_t first = 0; first < x.rows; first += chunks.size()) {
    const Matrix some = rows_of(weights, first, chunks.size());
    // A gradient may have any sign, and a NaN in it is passed on, as torch's own ops do.
    launch(mark, {ceil_div(some.rows, kWarps * kWordRows)}, some, only, marks, words,
           centres ? nullptr : gatherer.fault());
    gatherer.add_marked(chunks.from(first), some, {marks, words, int(some.rows), int(out.K), only});
  }
  gatherer.finish();
}

}  // namespace pyig
