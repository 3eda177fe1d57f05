#include "common/unit.h"
#include "cuda/dense.cuh"

namespace pyig {
namespace {

constexpr int kStageRows = 16, kLongestRun = 2048, kDenseWarps = 8;

// A sum is good to about 3e-7 of its terms, and to 2e-6 if all its rows are the same. The terms are 4 γ² times too
// large when the mean is γ deviations from the centre. Denormal halves matter once a deviation is this small in t.
constexpr double kFarthest = 8, kNarrowest = 1e-3;

// Runs of rows are summed in float32. Each has a line for every component: the sums of t², of t and of firings for all
// units, and then of the weights.
struct Runs {
  float* sums;      // (runs, height, line())
  float* heaviest;  // (height): each component's largest weight in size
  int kinds, rows, height, width;

  PYIG_INLINE int64_t line() const { return 3 * int64_t{width} + 4; }
};

// A thread takes some rows of one component. Sizes have the order of their bits, in which NaN comes last.
__global__ void __launch_bounds__(kThreads) find_heaviest(const Matrix weights, const Runs runs) {
  const int64_t k = grid_thread() % runs.height, step = grid_threads() / runs.height;
  unsigned top = 0;
  PYIG_UNROLL_BY(8)
  for (int64_t row = k < weights.cols ? grid_thread() / runs.height : weights.rows; row < weights.rows; row += step)
    top = larger(top, bits_as<unsigned>(row_of<float>(weights, row)[k]) & 0x7fffffffu);
  atomicMax(reinterpret_cast<unsigned*>(runs.heaviest) + k, top);
}

// A warp takes 32 units and 32 components through one run. Lane 4 g + t brings units and components 4 g to 4 g + 3 of
// every 4th row from t on, and gets the sums of those units under components 8 t to 8 t + 7.
template <bool Rectified>
__global__ void __launch_bounds__(kDenseWarps* kWarp, 1)
    sum_runs(const Matrix x, const Matrix weights, const Tables tables, const Runs runs) {
  constexpr int kKinds = Rectified ? 3 : 2;
  const int task = blockIdx.x * kDenseWarps + warp(), down = runs.height / kWarp, across = runs.width / kWarp;
  const int first_k = task % down * kWarp, unit = task / down % across * kWarp + lane() / 4 * 4;
  const int run = task / down / across, begin = run * runs.rows, end = smaller(begin + runs.rows, int(x.rows));
  if (begin >= end) return;
  const int own_k = first_k + lane() / 4 * 4;
  const Scaling<Rectified> scaled = tables.scaling<Rectified>(unit < x.cols ? unit : 0);
  float shrink[4];
  PYIG_UNROLL
  for (int j = 0; j < 4; j++) shrink[j] = float(1 / divisor_for(runs.heaviest[own_k + j]));

  const auto load = [](const float* from) { return *reinterpret_cast<const Four*>(from); };
  Patch<4> shares, values;  // neighbouring warps have the same values, so only the weights are fetched ahead
  shares.read(weights, begin + lane() % 4, end, own_k, load);
  Features<Rectified> features;
  float sums[kKinds][2][4][4] = {}, counts[4] = {};
  for (int first = begin; first < end; first += kStageRows) {
    const int row = first + lane() % 4;
    values.read(x, row, end, unit, load);
    Split b[4][2];
    PYIG_UNROLL
    for (int i = 0; i < 8; i++) {
      const int j = i / 2, pair = i % 2 * 2;
      const float one = shares.rows[pair].at[j] * shrink[j], other = shares.rows[pair + 1].at[j] * shrink[j];
      b[j][i % 2] = Split(one, other), counts[j] += one + other;
    }
    shares.read(weights, row + kStageRows, end, own_k, load);
    PYIG_UNROLL
    for (int i = 0; i < 8; i++) {
      const int j = i / 2, pair = i % 2 * 2;
      // A row past the end has no weight, but at x = 0 its t could overflow.
      const auto t = [&](int r) { return Rectified || row + 4 * r < end ? scaled(values.rows[r].at[j], j) : 0.0f; };
      features.put(j / 2, j % 2 + pair, values.rows[pair].at[j], values.rows[pair + 1].at[j], t(pair), t(pair + 1));
    }
    PYIG_UNROLL
    for (int i = 0; i < kKinds * 8; i++) {
      const int kind = i / 8, set = i / 4 % 2, j = i % 4;
      if (kind >= runs.kinds) break;  // never, but it keeps the compiler from starting more sums than registers hold
      float stage[4] = {};
      multiply_add(stage, features.of[2 * kind][set], b[j][0].low, b[j][1].low);
      if (kind < 2) multiply_add(stage, features.of[2 * kind + (kind < 2)][set], b[j][0].high, b[j][1].high);
      PYIG_UNROLL
      for (float& sum : stage) sum /= kLowScale;
      multiply_add(stage, features.of[2 * kind][set], b[j][0].high, b[j][1].high);
      PYIG_UNROLL
      for (int e = 0; e < 4; e++) sums[kind][set][j][e] += stage[e];
    }
  }

  float* out = runs.sums + run * runs.line() * runs.height;
  PYIG_UNROLL
  for (int i = 0; i < kKinds * 8; i++) {
    const int kind = i / 8, e = i / 4 % 2, j = i % 4;
    const auto &lower = sums[kind][0][j], &upper = sums[kind][1][j];
    *reinterpret_cast<Four*>(out + (first_k + lane() % 4 * 8 + 4 * e + j) * runs.line() + kind * runs.width + unit) = {
        lower[e], lower[2 + e], upper[e], upper[2 + e]};
  }
  PYIG_UNROLL
  for (int j = 0; j < 4; j++) {
    const float count = across_lanes<4>(counts[j], Add{});
    if (unit < kWarp && lane() % 4 == 0) out[(own_k + j) * runs.line() + 3 * runs.width] = count;
  }
}

// A block takes 32 units of one component, and its warps share out the runs.
__global__ void __launch_bounds__(kThreads)
    add_runs(const Components c, const Tables tables, const Runs runs, int64_t count, const Stats out, bool* redo) {
  const int64_t k = blockIdx.x / (runs.width / kWarp), d = blockIdx.x % (runs.width / kWarp) * kWarp + lane();
  Sums s = {};
  PYIG_UNROLL_BY(4)
  for (int64_t run = warp(); run < count; run += blockDim.x / kWarp) {
    const float* line = runs.sums + (run * runs.height + k) * runs.line();
    const double all = line[3 * runs.width], fired = c.rectified ? line[2 * runs.width + d] : all;
    s = s + Sums{all - fired, fired, line[runs.width + d], line[d]};
  }
  s = across_warps(s, Add{}, shared_memory<Sums>());
  if (warp() || d >= c.D) return;

  const int64_t i = k * c.D + d;
  const double weight = divisor_for(runs.heaviest[k]), step = 1 / double(tables.scale[d]);
  const double shift = c.mean[i] - tables.centre[d], std = c.std[i];
  s = recentred({weight * s.zeros, weight * s.positives, weight * step * s.first, weight * step * step * s.second},
                shift);
  const bool near = (c.rectified ? shift : std::fabs(shift)) <= kFarthest * std && std >= kNarrowest * step;
  const bool faint = runs.heaviest[k] > 0 && runs.heaviest[k] < 0x1p-100f;
  if (!near || faint || !(std::fabs(s.second) < kInfinity)) redo[k] = true;
  const Moments old = out.get(i);
  out.set(i, {old.zeros + s.zeros, old.positives + s.positives, old.mean + s.first, old.scatter + s.second});
}

}  // namespace

void dense_sums(Launcher& launch, const Components& c, const Tables& tables, const Matrix& x, const Matrix& weights,
                Stats out, bool* redo) {
  Runs runs{nullptr, nullptr, 2 + c.rectified, 0, int(round_up(c.K, kWarp)), int(round_up(c.D, kWarp))};
  // Short runs where long ones would not fill the device twice.
  const int64_t tiles = runs.height / kWarp * (runs.width / kWarp), size = runs.height * runs.line();
  const int64_t even = ceil_div(x.rows, std::max<int64_t>(1, 2 * kDenseWarps * launch.multiprocessors() / tiles));
  runs.rows = int(std::min<int64_t>(round_up(even, kWordRows), kLongestRun));
  const int64_t row_bytes = ceil_div(size * sizeof(float), runs.rows);
  const Chunks of_x(launch, x, row_bytes), of_weights(launch, weights, row_bytes);
  const int64_t most = std::min(of_x.size(), of_weights.size());
  runs.sums = launch.scratch<float>(ceil_div(most, runs.rows) * size);
  runs.heaviest = launch.scratch<float>(runs.height);
  launch.clear(out.moments, 4 * c.K * c.D), launch.clear(redo, c.K);
  for (int64_t first = 0; first < x.rows; first += most) {
    const Matrix rows = of_x.from(first, most), shares = of_weights.from(first, most);
    const int64_t count = ceil_div(rows.rows, runs.rows);
    const int threads = kWarp * int(std::min<int64_t>(ceil_div(count, 8), kWarps));
    launch.clear(runs.heaviest, runs.height);
    const int64_t blocks =
        std::max(ceil_div(runs.height, kThreads), launch.over(runs.height * rows.rows / 64).blocks / 4);
    launch(find_heaviest, {blocks}, shares, runs);
    launch(c.rectified ? sum_runs<true> : sum_runs<false>, {ceil_div(count * tiles, kDenseWarps), kDenseWarps * kWarp},
           rows, shares, tables, runs);
    launch(add_runs, {c.K * runs.width / kWarp, threads, threads * int64_t{sizeof(Sums)}}, c, tables, runs, count, out,
           redo);
  }
}

}  // namespace pyig
