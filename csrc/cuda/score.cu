#include <cuda_pipeline.h>

#include "common/unit.h"
#include "cuda/score.cuh"

namespace pyig {
namespace {

// Costs are summed in T over this many stages, and then in float64. One running float32 sum would miss the
// tolerance at a few thousand units.
constexpr int kStagesPerSum = 32;
constexpr int kMostPerLane = 4;
constexpr int kHalf = kWarp / 2;
static_assert(kWarpRows == kHalf && kStageUnits == kHalf, "half a warp spans a warp's rows, or a stage's units");

// A warp's scores for 32 components. The odd width lets lanes read down a column without bank conflicts.
using Sheet = double[kWarpRows][kWarp + 1];

// A row's best score so far, its component, and the sum of exp(score - best).
struct Softmax {
  double best, total;
  int index;
};

template <class T, int C, bool Rectified>
struct Shared {
  using Line = Pack<T, C>[kWarp];
  using Stage = Line[stage_lines(Rectified)];
  using Rows = Pack<T, 16 / sizeof(T)>;
  static constexpr int kRowsPerPack = 16 / sizeof(T);

  union {
    Stage stages[2];
    Sheet sheets[kWarps];
  };
  Rows x[kWarps][kStageUnits][kWarpRows / kRowsPerPack + 1];  // one pack of padding spreads the banks
  Softmax softmax[kWarps][kWarpRows];
};

// Starts the block's copy of a stage. It has arrived after __pipeline_wait_prior(0) and a barrier.
template <class Stage>
PYIG_DEVICE void fetch(Stage& to, const Stage& from) {
  constexpr int kPieces = sizeof(Stage) / sizeof(uint4);
  PYIG_UNROLL
  for (int first = 0; first < kPieces; first += kThreads)
    if (const int i = first + threadIdx.x; i < kPieces)
      __pipeline_memcpy_async(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i, 16);
  __pipeline_commit();
}

// One lane's costs: the warp's rows under C components.
template <class T, int C, bool Rectified>
struct Costs {
  using S = Shared<T, C, Rectified>;
  static constexpr int kPack = S::kRowsPerPack;
  T sum[kWarpRows][C] = {};

  PYIG_DEVICE void add_to_all(const Pack<T, C> cost) {
    PYIG_UNROLL
    for (int i = 0; i < kWarpRows * C; i++) sum[i / C][i % C] += cost.at[i % C];
  }

  // `fired` has a bit for each row that is not zero. It is the same in all lanes, so the branch never diverges.
  PYIG_DEVICE void add_unit(const typename S::Line* lines, const typename S::Rows* x, unsigned fired) {
    const Pack<T, C> a = lines[0][lane()], b = lines[1][lane()], toll = lines[Rectified ? 2 : 1][lane()];
    PYIG_UNROLL
    for (int first = 0; first < kWarpRows; first += kPack) {
      if (!(fired >> first & ((1 << kPack) - 1))) continue;
      const typename S::Rows values = x[first / kPack];
      PYIG_UNROLL
      for (int i = 0; i < kPack; i++) {
        if (!(fired >> (first + i) & 1)) continue;
        PYIG_UNROLL
        for (int c = 0; c < C; c++) {
          const T value = values.at[i], slope = a.at[c] * value + b.at[c];
          sum[first + i][c] += Rectified ? slope * value + toll.at[c] : slope * value;
        }
      }
    }
  }

  PYIG_DEVICE void add_centred_unit(const typename S::Line* fields, const typename S::Rows* x) {
    PYIG_UNROLL
    for (int c = 0; c < C; c++) {
      const auto field = [&](int i) { return fields[i][lane()].at[c]; };
      const Unit<T> unit{field(0), field(1), field(2), field(3), field(4)};
      PYIG_UNROLL
      for (int i = 0; i < kWarpRows; i++)
        sum[i][c] = unit.template add_cost<Rectified>(sum[i][c], x[i / kPack].at[i % kPack]);
    }
  }

  // A row's cost under the next of the lane's components. Registers cannot be indexed at run time, so they shift.
  PYIG_DEVICE T pop(int row) {
    const T cost = sum[row][0];
    PYIG_UNROLL
    for (int c = 1; c < C; c++) sum[row][c - 1] = sum[row][c];
    return cost;
  }

  // `carry` is this thread's own column of a (kWarpRows, C, kThreads) array. An atomic needs no register for the
  // old value.
  PYIG_DEVICE void move_to(double* carry) {
    PYIG_UNROLL
    for (int i = 0; i < kWarpRows * C; i++)
      atomicAdd(carry + i * kThreads, double(sum[i / C][i % C])), sum[i / C][i % C] = 0;
  }
};

// Swaps lanes and bits, in each half of a warp: bit j of lane i becomes bit i of lane j.
PYIG_DEVICE unsigned transposed(unsigned bits) {
  PYIG_UNROLL
  for (unsigned step = 8, low = 0x00ff; step; step /= 2, low ^= low << step) {
    const unsigned theirs = __shfl_xor_sync(kAllLanes, bits, step);
    bits = lane() & step ? (bits & ~low) | (theirs >> step & low) : (bits & low) | (theirs & low) << step;
  }
  return bits;
}

// Takes a sheet, whose components start at `first`, into its rows' softmax. Lanes i and i + 16 follow row i, and
// each reads half of it.
template <class T>
PYIG_DEVICE void absorb(const Sheet& sheet, int first, int K, int64_t row, bool real, Softmax& kept,
                        const Scores& out) {
  const int half = lane() / kHalf * kHalf;
  const double* scores = sheet[lane() % kHalf] + half;
  const Softmax before = first ? kept : Softmax{kLowest<double>, 0, 0};
  double best = before.best;
  int index = before.index;
  for (int i = 0; i < kHalf; i++)
    if (scores[i] > best) best = scores[i], index = first + half + i;
  const double other = __shfl_xor_sync(kAllLanes, best, kHalf);
  const int other_index = __shfl_xor_sync(kAllLanes, index, kHalf);
  if (other > best || (other == best && other_index < index)) best = other, index = other_index;

  T sum = 0;
  unsigned live = 0;
  for (int i = 0; i < kHalf; i++) {
    const T gap = T(scores[i] - best);
    sum += std::exp(gap), live |= unsigned(real && gap >= T(-kLiveMargin)) << i;
  }
  double total = before.total * std::exp(T(before.best - best)) + sum + __shfl_xor_sync(kAllLanes, sum, kHalf);
  __syncwarp();  // both halves have read what was kept
  if (!half) kept = {best, total, index};

  if (out.marks) {
    for (unsigned left = live; left; left &= left - 1)
      out.marked[(first + half + __ffs(left) - 1) * out.pitch + row] = scores[__ffs(left) - 1];
    live = transposed(live);
    if (first + lane() < K) out.marks[uint64_t((first + lane()) * out.pitch + row) / kWarpRows] = uint16_t(live);
  }
  if (first + kWarp < K || half || !real) return;
  if (!(total > 0)) total = not_a_number();  // no component has weight
  if (out.index) out.index[row] = index, out.log_likelihood[row] = best + std::log(total);
  if (out.best) out.best[row] = best, out.total[row] = total;
}

// A block takes a tile of 128 rows through all components, a panel at a time, so the N × K scores never reach
// memory unless they are the result. A warp has 16 of the rows, and its lanes run over the panel's components: a
// zero is then skipped by the whole warp, and a unit's coefficients are read once for 16 rows. The next stage's
// coefficients and values are on their way while this one's are used.
//
// The float32 kernel sets `beyond_float` if it meets a value out of its range. The float64 kernel follows it on
// the stream, and returns at once unless that happened.
template <class T, int C, bool Rectified>
__global__ void __launch_bounds__(kThreads, kTilesPerMultiprocessor)
    score(const Matrix x, const Tables<T> tables, const int K, const Scores out, double* carries, int* beyond_float) {
  if (sizeof(T) == 8 && beyond_float && !*beyond_float) return;
  using S = Shared<T, C, Rectified>;
  constexpr int kPack = S::kRowsPerPack, kOwn = kWarpRows / 2;
  S& shared = *shared_memory<S>();
  const int stages = int(tables.stages), own_unit = lane() % kHalf, own_row = lane() / kHalf * kOwn;
  const auto carry = [=] { return carries + int64_t{blockIdx.x} * kWarpRows * C * kThreads + threadIdx.x; };

  for (unsigned tile = blockIdx.x; int64_t{tile} * kTileRows < x.rows; tile += gridDim.x) {
    const int64_t first_row = int64_t{tile} * kTileRows + warp() * kWarpRows;
    for (int panel = 0; panel < tables.panels; panel++) {
      if (stages > kStagesPerSum) {
        PYIG_ROLLED
        for (int i = 0; i < kWarpRows * C; i++) carry()[i * kThreads] = 0;
      }
      Costs<T, C, Rectified> costs;
      unsigned bad_rows = 0;
      Elements<T, kOwn> next;
      for (int stage = -1; stage < stages; stage++) {
        const int at = panel * stages + stage;
        unsigned fired = 0;
        if (stage >= 0) {
          T values[kOwn];
          next.convert(x, values);
          unsigned bad = 0;
          __syncwarp();
          PYIG_UNROLL
          for (int i = 0; i < kOwn; i++) {
            shared.x[warp()][own_unit][own_row / kPack + i / kPack].at[i % kPack] = values[i];
            fired |= unsigned(values[i] != 0) << i, bad |= unsigned(!in_range(values[i], Rectified)) << i;
          }
          if (sizeof(T) == 8) bad_rows |= bad << own_row;
          if (sizeof(T) == 4 && bad) *beyond_float = 1;
          __pipeline_wait_prior(0);
        }
        __syncthreads();  // this stage has arrived, and the other buffer is free
        if (stage + 1 < stages) {
          fetch(shared.stages[(stage + 1) & 1],
                reinterpret_cast<const typename S::Stage*>(tables.coefficients)[at + 1]);
          next.load_down(x, first_row + own_row, int64_t{stage + 1} * kStageUnits + own_unit);
        }
        if (stage < 0) continue;

        if (stage && stage % kStagesPerSum == 0) costs.move_to(carry());
        const typename S::Line* lines = shared.stages[stage & 1];
        const unsigned centred = tables.centred[stage];
        costs.add_to_all(lines[0][lane()]);
        fired = fired << own_row | __shfl_xor_sync(kAllLanes, fired << own_row, kHalf);
        for (unsigned left = __ballot_sync(kAllLanes, fired && !own_row) & ~centred; left; left &= left - 1) {
          const int unit = __ffs(left) - 1;
          costs.add_unit(lines + 1 + unit * unit_lines(Rectified), shared.x[warp()][unit],
                         __shfl_sync(kAllLanes, fired, unit));
        }
        for (unsigned left = centred; left; left &= left - 1) {
          const int unit = __ffs(left) - 1;
          const auto* fields = reinterpret_cast<const typename S::Line*>(tables.units);
          costs.add_centred_unit(fields + (int64_t{at} * kStageUnits + unit) * kUnitFields, shared.x[warp()][unit]);
        }
      }

      if (sizeof(T) == 8) bad_rows = across_lanes(bad_rows, Or{});
      __syncthreads();  // the sheets lie over the stages
      Sheet& sheet = shared.sheets[warp()];
      PYIG_ROLLED
      for (int c = 0; c < C && (panel * C + c) * kWarp < K; c++) {
        const int first = (panel * C + c) * kWarp, k = first + lane();
        const double peak = tables.peak[k];
        if (sizeof(T) == 4 && peak != peak) *beyond_float = 1;
        __syncwarp();
        PYIG_UNROLL
        for (int i = 0; i < kWarpRows; i++) sheet[i][lane()] = bad_rows >> i & 1 ? not_a_number() : peak - costs.pop(i);
        if (stages > kStagesPerSum) {
          PYIG_ROLLED
          for (int i = 0; i < kWarpRows; i++) sheet[i][lane()] -= carry()[(i * C + c) * kThreads];
        }
        __syncwarp();
        if (!out.all.data) {
          const int64_t row = first_row + lane() % kHalf;
          absorb<T>(sheet, first, K, row, row < x.rows, shared.softmax[warp()][lane() % kHalf], out);
        } else if (k < K) {
          PYIG_ROLLED
          for (int i = 0; i < kWarpRows && first_row + i < x.rows; i++)
            write(out.all, first_row + i, k, sheet[i][lane()]);
        }
      }
    }
  }
}

}  // namespace

Scorer::Scorer(Launcher& launch, Mixture& mixture, const Matrix& x)
    : launch_(launch), packing_(packing_of(launch, mixture)), K_(int(mixture.K)), rectified_(mixture.rectified) {
  if (fits_float(x.dtype)) beyond_float_ = launch.zeros<int>(1);
  if (packing_->wide.stages > kStagesPerSum) {
    most_blocks_ = std::min<int64_t>(ceil_div(x.rows, kTileRows), kTilesPerMultiprocessor * launch.multiprocessors());
    carries_ = launch.scratch<double>(most_blocks_ * kWarpRows * kMostPerLane * kThreads);
  }
}

template <class T, int C>
void Scorer::run(const Tables<T>& tables, const Matrix& rows, const Scores& out) const {
  static_assert(sizeof(Shared<T, C, true>) <= 64 << 10, "Turing has no more");
  const int64_t bytes = rectified_ ? sizeof(Shared<T, C, true>) : sizeof(Shared<T, C, false>);
  const Grid grid{std::min(ceil_div(rows.rows, kTileRows), most_blocks_), kThreads, bytes};
  launch_(rectified_ ? score<T, C, true> : score<T, C, false>, grid, rows, tables, K_, out, carries_, beyond_float_);
}

void Scorer::operator()(const Matrix& rows, const Scores& out) const {
  const Tables<float>& narrow = packing_->narrow;
  if (beyond_float_ && narrow.per_lane == 2) run<float, 2>(narrow, rows, out);
  if (beyond_float_ && narrow.per_lane == kMostPerLane) run<float, kMostPerLane>(narrow, rows, out);
  run<double, 1>(packing_->wide, rows, out);
}

// Every entry is exact, whatever the margin: leaving some out would save nothing here.
bool log_prob(const Context& context, Mixture& mixture, Matrix x, double, Matrix out) {
  Launcher launch(context);
  Scores scores = {};
  scores.all = out;
  Scorer(launch, mixture, x)(x, scores);
  return true;
}

bool assign(const Context& context, Mixture& mixture, Matrix x, int64_t* index, double* log_likelihood) {
  Launcher launch(context);
  Scores scores = {};
  scores.index = index, scores.log_likelihood = log_likelihood;
  Scorer(launch, mixture, x)(x, scores);
  return true;
}

}  // namespace pyig
