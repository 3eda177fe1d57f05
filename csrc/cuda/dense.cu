#include "common/unit.h"
#include "cuda/dense.cuh"

namespace pyig {
namespace {

constexpr int kStepRows = 32, kLongestRun = 1024, kBlockUnits = 64;

// Where all rows are the same, the longest run's roundings lose 1.6e-6 γ² of the gradient's terms, for a mean that lies
// γ deviations from the centre. Denormal halves matter once a deviation is this small in t.
constexpr double kFarthest = 7, kNarrowest = 1e-3;

// The weights of some rows under one sheet. Of each 16 rows, entry 4 t + i is row t + 4 i.
struct Shares {
  Factor high[kStepRows / 16], low[kStepRows / 16];
};

// Runs of rows are summed in float32. Each has a line for every component: the sums of t², of t and of firings for all
// units, then the sum of its weights, and the largest in size, by which the others are scaled.
struct Runs {
  float* sums;     // (runs, height, line())
  Shares* shares;  // (steps, sheets)
  int rows, height, width;

  PYIG_INLINE int64_t line() const { return 3 * int64_t{width} + 4; }
  PYIG_DEVICE float* at(int64_t run, int64_t k) const { return sums + (run * height + k) * line(); }
  PYIG_DEVICE float& count(int64_t run, int64_t k) const { return at(run, k)[3 * width]; }
  PYIG_DEVICE float& heaviest(int64_t run, int64_t k) const { return at(run, k)[3 * width + 1]; }
};

// A block takes one run of 32 components, and a thread 16 rows of one at a time.
__global__ void __launch_bounds__(kThreads) split_weights(const Matrix weights, const Runs runs) {
  const int run = blockIdx.x / (runs.height / kWarp), k = blockIdx.x % (runs.height / kWarp) * kWarp + lane();
  const int begin = run * runs.rows + 16 * warp();
  const int end = smaller((run + 1) * runs.rows, int(round_up(weights.rows, kStepRows)));
  float some[16];
  unsigned top = 0;  // sizes have the order of their bits, in which NaN comes last
  for (int first = begin; first < end; first += 16 * kWarps) {
    read_down(weights, first, k, some);
    PYIG_UNROLL
    for (const float weight : some) top = larger(top, bits_as<unsigned>(weight) & 0x7fffffffu);
  }
  const float heaviest = bits_as<float>(across_warps(top, Max{}, shared_memory<unsigned>()));
  const float shrink = float(1 / divisor_for(heaviest));
  double count = 0;
  for (int first = begin; first < end; first += 16 * kWarps) {
    read_down(weights, first, k, some);
    Shares& shares = runs.shares[int64_t{first / kStepRows} * (runs.height / kSheet) + k / kSheet];
    PYIG_UNROLL
    for (int half = 0; half < 2; half++) {
      Pack<uint32_t, 4> high, low;
      PYIG_UNROLL
      for (int t = 0; t < 4; t++) {
        const float one = shrink * some[8 * half + t], other = shrink * some[8 * half + 4 + t];
        const Split split(one, other);
        high.at[t] = split.high, low.at[t] = split.low, count += one + other;
      }
      const int set = first % kStepRows / 16;
      shares.high[set].words(k % kSheet, half) = high, shares.low[set].words(k % kSheet, half) = low;
    }
  }
  count = across_warps(count, Add{}, shared_memory<double>());
  if (!warp()) runs.count(run, k) = float(count), runs.heaviest(run, k) = heaviest;
}

// What a block reads at a time. The padding spreads rows over the banks.
struct Step {
  Shares shares;
  Four values[kStepRows][kBlockUnits / 4 + 2];
};

// A block takes 64 units and one sheet through one run. Lane 4 g + t has units 2 g and 2 g + 1 of its warp's 16.
template <bool Rectified>
__global__ void __launch_bounds__(kProductThreads, 2) sum_runs(const Matrix x, const Tables tables, const Runs runs) {
  constexpr int kKinds = Rectified ? 3 : 2, kSets = kStepRows / 16, kAcross = kBlockUnits / 4;
  const int sheets = tables.sheets, slabs = runs.width / kBlockUnits, D = int(x.cols);
  const int sheet = blockIdx.x % sheets, first_unit = blockIdx.x / sheets % slabs * kBlockUnits;
  const int run = blockIdx.x / sheets / slabs, begin = run * runs.rows, end = smaller(begin + runs.rows, int(x.rows));
  const int own = 16 * warp() + lane() / 4 * 2;
  Scaling<Rectified> scaled = {};
  PYIG_UNROLL
  for (int u = 0; u < 2; u++) {
    const int unit = smaller(first_unit + own + u, D - 1);
    scaled.centre.at[u] = tables.centre[unit], scaled.scale.at[u] = tables.scale[unit];
  }

  const auto fetch_step = [&](int first) {
    Step& step = shared_memory<Step>()[first / kStepRows % 2];
    PYIG_UNROLL
    for (int i = 0; i < kStepRows; i += kProductThreads / kAcross) {
      const int row = i + threadIdx.x / kAcross, four = threadIdx.x % kAcross;
      fetch(&step.values[row][four], four_of(x, first + row, first_unit + 4 * four));
    }
    fetch_factors<2 * kSets>(step.shares.high, runs.shares[int64_t{first / kStepRows} * sheets + sheet].high);
  };
  fetch_step(begin);

  Product sums[kKinds] = {};
  for (int first = begin; first < end; first += kStepRows) {
    await_fetched();
    if (first + kStepRows < end) fetch_step(first + kStepRows);
    const Step& step = shared_memory<Step>()[first / kStepRows % 2];
    Features<Rectified> features[kSets];
    PYIG_UNROLL
    for (int i = 0; i < 2 * kSets; i++) {
      const auto row = [&](int r) { return reinterpret_cast<const Pack<float, 2>*>(step.values[r])[own / 2]; };
      const auto one = row(8 * i + lane() % 4), other = row(8 * i + 4 + lane() % 4);
      PYIG_UNROLL
      for (int u = 0; u < 2; u++)
        features[i / 2].put(i % 2 * 2 + u, one.at[u], other.at[u], scaled(one.at[u], u), scaled(other.at[u], u));
    }
    Product stage[kKinds];
    const auto term = [&](int kind, int part, int set, bool low, bool keep = true) {
      stage[kind].multiply(features[set].of[2 * kind + part], step.shares.high, low * kSets + set, keep);
    };
    const auto small_terms = [&](int kind) {
      stage[kind].open(false);
      PYIG_UNROLL
      for (int set = 0; set < kSets; set++) {
        term(kind, 0, set, true, set > 0);
        if (kind < 2) term(kind, kind < 2, set, false);
      }
      stage[kind].close();
    };
    const auto large_terms = [&](int kind) {
      stage[kind].scale(1 / kLowScale), stage[kind].open();
      PYIG_UNROLL
      for (int set = 0; set < kSets; set++) term(kind, 0, set, false);
      stage[kind].close();
    };
    small_terms(0), small_terms(1);
    stage[0].template await<1>(), large_terms(0);
    stage[1].template await<1>(), large_terms(1);
    stage[0].template await<1>(), sums[0].add(stage[0]);
    if constexpr (Rectified) small_terms(2);
    stage[1].template await<Rectified>(), sums[1].add(stage[1]);
    if constexpr (Rectified) {
      stage[2].template await<0>(), large_terms(2);
      stage[2].template await<0>(), sums[2].add(stage[2]);
    }
  }

  PYIG_UNROLL
  for (int i = 0; i < kGroup * kKinds; i++) {
    const int kind = i / kGroup, group = i / 4 % 4, c = i % 4, k = sheet * kSheet + group * kGroup + lane() % 4 * 4 + c;
    *reinterpret_cast<Pack<float, 2>*>(runs.at(run, k) + kind * runs.width + first_unit + own) = {
        sums[kind].at(0, group, c), sums[kind].at(1, group, c)};
  }
}

// A block takes 32 units of one component, and its warps share out the runs.
__global__ void __launch_bounds__(kThreads)
    add_runs(const Components c, const Tables tables, const Runs runs, int64_t count, const Stats out, bool* redo) {
  const int64_t k = blockIdx.x / (runs.width / kWarp), d = blockIdx.x % (runs.width / kWarp) * kWarp + lane();
  Sums s = {};
  float heaviest = 0;
  PYIG_UNROLL_BY(4)
  for (int64_t run = warp(); run < count; run += blockDim.x / kWarp) {
    const float* line = runs.at(run, k);
    const double weight = divisor_for(runs.heaviest(run, k)), all = runs.count(run, k);
    const double fired = c.rectified ? line[2 * runs.width + d] : all;
    s = s + Sums{weight * (all - fired), weight * fired, weight * line[runs.width + d], weight * line[d]};
    heaviest = larger(heaviest, runs.heaviest(run, k));
  }
  s = across_warps(s, Add{}, shared_memory<Sums>()), heaviest = across_warps(heaviest, Max{}, shared_memory<float>());
  if (warp() || d >= c.D) return;

  const int64_t i = k * c.D + d;
  const double step = 1 / double(tables.scale[d]), shift = c.mean[i] - tables.centre[d], std = c.std[i];
  s = recentred({s.zeros, s.positives, step * s.first, step * step * s.second}, shift);
  const bool near = (c.rectified ? shift : std::fabs(shift)) <= kFarthest * std && std >= kNarrowest * step;
  const bool faint = heaviest > 0 && heaviest < 0x1p-100f;
  if (!near || faint || !(std::fabs(s.second) < kInfinity)) redo[k] = true;
  const Moments old = out.get(i);
  out.set(i, {old.zeros + s.zeros, old.positives + s.positives, old.mean + s.first, old.scatter + s.second});
}

}  // namespace

void dense_sums(Launcher& launch, const Components& c, const Tables& tables, const Matrix& x, const Matrix& weights,
                Stats out, bool* redo) {
  Runs runs{nullptr, nullptr, 0, tables.sheets * kSheet, int(round_up(c.D, kBlockUnits))};
  // Short runs where long ones would not fill the device twice.
  const int64_t tiles = tables.sheets * (runs.width / kBlockUnits), size = runs.height * runs.line();
  const int64_t even = ceil_div(x.rows, std::max<int64_t>(1, 4 * launch.multiprocessors() / tiles));
  runs.rows = int(std::min<int64_t>(round_up(even, kWordRows), kLongestRun));
  const Chunks chunks(launch, x, ceil_div(size * sizeof(float), runs.rows) + runs.height * sizeof(float));
  runs.sums = launch.scratch<float>(ceil_div(chunks.size(), runs.rows) * size);
  runs.shares = launch.scratch<Shares>(chunks.size() / kStepRows * tables.sheets);
  launch.clear(out.moments, 4 * c.K * c.D), launch.clear(redo, c.K);
  for (int64_t first = 0; first < x.rows; first += chunks.size()) {
    const Matrix rows = chunks.from(first);
    const int64_t count = ceil_div(rows.rows, runs.rows);
    const int threads = kWarp * int(std::min<int64_t>(ceil_div(count, 8), kWarps));
    launch(split_weights, {count * runs.height / kWarp, kThreads, kReductionBytes}, rows_of(weights, first, rows.rows),
           runs);
    launch(c.rectified ? sum_runs<true> : sum_runs<false>, {count * tiles, kProductThreads, 2 * sizeof(Step)}, rows,
           tables, runs);
    launch(add_runs, {c.K * runs.width / kWarp, threads, threads * int64_t{sizeof(Sums)}}, c, tables, runs, count, out,
           redo);
  }
}

}  // namespace pyig
