#include "cuda/gather.cuh"

namespace pyig {
namespace {

constexpr int kGatherWarps = 4, kMostParts = 256;
constexpr int kLoads = 16;  // that a lane has in flight

struct Entry {
  int64_t offset;  // of the row in x
  double weight;
};
using Queue = Entry[2 * kWarp];

// One unit's sums, in float64. Unless it is given, the centre follows the heaviest row so far, to within a factor
// of 2. The squares about it then exceed the scatter by at most 2n times, wherever the data lie.
struct Running {
  Sums sums = {};
  double centre = 0, bar = 0;

  PYIG_DEVICE void add(double x, double weight, bool rectified) {
    if (rectified && !(x > 0)) {
      sums.zeros += weight;
      return;
    }
    if (weight > bar) sums = recentred(sums, x - centre), centre = x, bar = 2 * weight;
    const double u = x - centre, weighted = weight * u;
    sums.positives += weight, sums.first += weighted, sums.second += weighted * u;
  }
};

// A warp takes one component, one part of the rows and a slab of 32 U units, whose sums stay in its lanes'
// registers. First each lane follows its own word of marks and queues the rows that it finds. Then all lanes read
// those rows together, along the units.
template <int U>
__global__ void __launch_bounds__(kGatherWarps* kWarp, U == 2 ? 4 : 3)
    gather(const Matrix x, const Matrix weights, const uint32_t* marks, int64_t pitch, bool rectified,
           const double* centres, int64_t slabs, Parts parts) {
  constexpr int kRows = kLoads / U;
  const int64_t task = grid_thread() / kWarp, component = task / slabs, K = weights.cols, k = component % K;
  if (component >= parts.sums.K) return;
  const int64_t words = ceil_div(x.rows, kWarp), share = ceil_div(words, parts.count);
  const int64_t begin = component / K * share, end = smaller(begin + share, words);
  const int64_t unit = task % slabs * U * kWarp + lane();
  Queue& queue = shared_memory<Queue>()[warp()];

  Running running[U];
  PYIG_UNROLL
  for (int u = 0; u < U; u++)
    if (centres && unit + u * kWarp < x.cols)
      running[u].centre = centres[k * x.cols + unit + u * kWarp], running[u].bar = kInfinity;

  double count = 0;
  int queued = 0;
  bool any = false;
  unsigned word = 0;
  for (int64_t at = begin - kWarp;;) {
    unsigned found = __ballot_sync(kAllLanes, word);
    if (!found && (at += kWarp) < end) {
      word = at + lane() < end ? marks[k * pitch + at + lane()] : 0;
      continue;
    }
    if (word) {
      const int64_t row = (at + lane()) * kWarp + __ffs(word) - 1;
      const double weight = read(weights, row, k);
      queue[queued + __popc(found & ((1u << lane()) - 1))] = {row * x.row_stride, weight};
      count += weight, word &= word - 1;
    }
    queued += __popc(found);
    if (found && queued < kWarp) continue;

    __syncwarp();
    for (int first = 0; first < queued; first += kRows) {
      Elements<double, kLoads> elements;  // units past the last repeat it, and are never stored
      elements.load(x, (queued - first) * U, [&](int i) {
        return queue[first + i / U].offset + smaller(unit + i % U * kWarp, x.cols - 1) * x.col_stride;
      });
      double values[kLoads];
      elements.convert(x, values);
      PYIG_UNROLL
      for (int i = 0; i < kRows; i++) {
        if (first + i >= queued) break;
        const double weight = queue[first + i].weight;
        PYIG_UNROLL
        for (int u = 0; u < U; u++) running[u].add(values[i * U + u], weight, rectified);
      }
    }
    __syncwarp();
    any |= queued > 0, queued = 0;
    if (!found) break;
  }
  if (!any) return;

  count = across_lanes(count, Add{});
  if (unit == 0) parts.sums.count[component] += count;
  PYIG_UNROLL
  for (int u = 0; u < U; u++) {
    if (unit + u * kWarp >= x.cols) break;
    const int64_t i = component * x.cols + unit + u * kWarp;
    const Moments old = parts.sums.get(i);
    const Sums s = running[u].sums;
    parts.sums.set(i, centres ? Moments{old.zeros + s.zeros, old.positives + s.positives, old.mean + s.first,
                                        old.scatter + s.second}
                              : merge(old, moments_of(s, running[u].centre)));
  }
}

// A thread takes 32 rows of one column, with its neighbours on the next columns. It checks them, and writes their
// word of marks if there is a place for it.
__global__ void __launch_bounds__(kThreads) scan(const Matrix m, bool non_negative, uint32_t* marks, int* fault) {
  constexpr int kRows = 8;
  const int64_t words = ceil_div(m.rows, kWarp);
  for (int64_t i = grid_thread(); i < words * m.cols; i += grid_threads()) {
    const int64_t word = i / m.cols, col = i % m.cols;
    uint32_t bits = 0;
    bool good = true;
    PYIG_ROLLED
    for (int first = 0; first < kWarp; first += kRows) {
      double values[kRows];
      read_down(m, word * kWarp + first, col, values);
      PYIG_UNROLL
      for (int j = 0; j < kRows; j++)
        bits |= uint32_t(values[j] != 0) << (first + j), good &= in_range(values[j], non_negative);
    }
    if (marks) marks[col * words + word] = bits;
    if (fault && !good) atomicOr(fault, 1);
  }
}

}  // namespace

Gatherer::Gatherer(Launcher& launch, int64_t N, int64_t K, int64_t D, bool rectified, const double* centres)
    : launch_(launch),
      rectified_(rectified),
      centres_(centres),
      per_lane_(D > 2 * kWarp ? 4 : 2),
      slabs_(ceil_div(D, per_lane_ * kWarp)) {
  // Enough warps to fill the device four times, since components differ in how many rows they have.
  const int64_t wanted = std::min(ceil_div(64 * launch.multiprocessors(), K * slabs_), ceil_div(N, 8 * kWarp));
  const int count = int(std::clamp<int64_t>(wanted, 1, kMostParts));
  const Stats sums{launch.zeros<double>(count * K), launch.zeros<double>(4 * count * K * D), count * K, D};
  parts_ = {sums, count, launch.zeros<int>(1)};
}

void Gatherer::add_marked(const Matrix& x, const Matrix& weights, const uint32_t* marks, int64_t words) const {
  const Grid grid{ceil_div(parts_.sums.K * slabs_, kGatherWarps), kGatherWarps * kWarp, kGatherWarps * sizeof(Queue)};
  launch_(per_lane_ == 4 ? gather<4> : gather<2>, grid, x, weights, marks, words, rectified_, centres_, slabs_, parts_);
}

void Gatherer::add(const Matrix& x, const Matrix& weights) const {
  launch_(scan, launch_.over(ceil_div(x.rows, kWarp) * x.cols), x, rectified_, nullptr, parts_.fault);
  const int64_t K = weights.cols, most = std::min(ceil_div(x.rows, kWarp), launch_.budget(K * sizeof(uint32_t)));
  uint32_t* marks = launch_.scratch<uint32_t>(K * most);
  for (int64_t first = 0; first < x.rows; first += most * kWarp) {
    const Matrix some = rows_of(weights, first, most * kWarp);
    const int64_t words = ceil_div(some.rows, kWarp);
    // A gradient may have any sign, and a NaN in it is passed on, as torch's own ops do.
    launch_(scan, launch_.over(K * words), some, true, marks, centres_ ? nullptr : parts_.fault);
    add_marked(rows_of(x, first, some.rows), some, marks, words);
  }
}

}  // namespace pyig
