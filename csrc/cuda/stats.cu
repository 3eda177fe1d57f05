// mixture_stats, weighted_stats and merge_stats.
#include "cuda/gather.cuh"
#include "cuda/score.cuh"

namespace pyig {
namespace {

// A thread takes one word of marks. It turns the marked scores into weights, in place, and unmarks those that a
// later component left behind. Then the grid sums the rows' log-likelihoods, into one total for each block.
__global__ void __launch_bounds__(kThreads)
    weigh(const Scores scores, int64_t rows, int64_t K, const double* row_weight, double* totals, int* fault) {
  const int64_t words = ceil_div(rows, kWarp);
  for (int64_t i = grid_thread(); i < K * words; i += grid_threads()) {
    const int64_t first = i % words * kWarp, at = i / words * scores.pitch + first;
    uint32_t& marks = reinterpret_cast<uint32_t*>(scores.marks)[at / kWarp];
    uint32_t dropped = 0;
    for (uint32_t left = marks; left; left &= left - 1) {
      const int bit = __ffs(left) - 1;
      const double gap = scores.marked[at + bit] - scores.best[first + bit];
      const double weight = row_weight ? row_weight[first + bit] : 1.0;
      if (gap >= -kLiveMargin && weight != 0)
        scores.marked[at + bit] = exponential(gap) * weight / scores.total[first + bit];
      else
        dropped |= 1u << bit;
    }
    if (dropped) marks &= ~dropped;
  }

  double sum = 0;
  for (int64_t row = grid_thread(); row < rows; row += grid_threads())
    sum += (row_weight ? row_weight[row] : 1.0) * (scores.best[row] + std::log(scores.total[row]));
  sum = across_block(sum, Add{});
  if (threadIdx.x == 0) totals[blockIdx.x] += sum;
  if (threadIdx.x == 0 && sum != sum) atomicOr(fault, 1);
}

// One block.
__global__ void __launch_bounds__(kThreads) add_up(const double* values, int64_t n, double* out) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < n; i += kThreads) sum += values[i];
  sum = across_block(sum, Add{});
  if (threadIdx.x == 0) *out = sum;
}

// A thread takes one unit of one component through the parts, in order.
__global__ void __launch_bounds__(kThreads) merge_parts(const Parts parts, const Stats out) {
  const double poison = *parts.fault ? not_a_number() : 0.0;
  for (int64_t i = grid_thread(); i < out.K * out.D; i += grid_threads()) {
    Moments all = {};
    for (int part = 0; part < parts.count; part++) all = merge(all, parts.get(part, i));
    out.set(i, {all.zeros + poison, all.positives + poison, all.mean + poison, all.scatter + poison});
    if (i >= out.K) continue;
    double count = poison;
    for (int part = 0; part < parts.count; part++) count += parts.sums.count[part * out.K + i];
    out.count[i] = count;
  }
}

// A thread takes one unit of one component.
__global__ void __launch_bounds__(kThreads) merge_two(const Stats a, const Stats b, const Stats out) {
  for (int64_t i = grid_thread(); i < out.K * out.D; i += grid_threads()) {
    out.set(i, merge(a.get(i), b.get(i)));
    if (i < out.K) out.count[i] = a.count[i] + b.count[i];
  }
}

// Rows per chunk: as many tiles as the scratch has places for, and if possible whole waves of them.
int64_t chunk_rows(const Launcher& launch, int64_t N, int64_t K) {
  const int64_t wave = kTilesPerMultiprocessor * launch.multiprocessors();
  const int64_t tiles = launch.budget((K + 2) * kTileRows * sizeof(double));
  return std::min(tiles > wave ? tiles / wave * wave : tiles, ceil_div(N, kTileRows)) * kTileRows;
}

}  // namespace

// Scoring wants a warp to hold rows and the sums want it to hold a component. What passes between them, for one
// chunk of rows at a time, is a bit for each pair and the weights of the few that are live.
bool mixture_stats(const Context& context, Mixture& mixture, Matrix x, const double* row_weight, Stats out,
                   double* log_likelihood) {
  Launcher launch(context);
  const Scorer score(launch, mixture, x);
  const Gatherer gatherer(launch, x.rows, out.K, out.D, mixture.rectified);
  const int64_t K = out.K, chunk = chunk_rows(launch, x.rows, K);
  const Grid grid{launch.over(std::max(chunk, K * chunk / kWarp)).blocks, kThreads, kReductionBytes};
  double* totals = launch.zeros<double>(grid.blocks);
  uint32_t* marks = launch.scratch<uint32_t>(K * chunk / kWarp);

  Scores scores = {};
  scores.best = launch.scratch<double>(chunk), scores.total = launch.scratch<double>(chunk);
  scores.marks = reinterpret_cast<uint16_t*>(marks), scores.marked = launch.scratch<double>(K * chunk);
  scores.pitch = chunk;
  for (int64_t first = 0; first < x.rows; first += chunk) {
    const Matrix rows = rows_of(x, first, chunk);
    score(rows, scores);
    launch(weigh, grid, scores, rows.rows, K, row_weight ? row_weight + first : nullptr, totals,
           gatherer.parts().fault);
    gatherer.add_marked(rows, {scores.marked, Dtype::f64, rows.rows, K, 1, chunk}, marks, chunk / kWarp);
  }
  launch(merge_parts, launch.over(K * out.D), gatherer.parts(), out);
  launch(add_up, {1, kThreads, kReductionBytes}, totals, grid.blocks, log_likelihood);
  return true;
}

bool weighted_stats(const Context& context, Matrix x, Matrix weights, bool rectified, Stats out) {
  Launcher launch(context);
  const Gatherer gatherer(launch, x.rows, out.K, out.D, rectified);
  gatherer.add(x, weights);
  launch(merge_parts, launch.over(out.K * out.D), gatherer.parts(), out);
  return true;
}

void merge_stats(const Context& context, Stats a, Stats b, Stats out) {
  const Launcher launch(context);
  launch(merge_two, launch.over(out.K * out.D), a, b, out);
}

}  // namespace pyig
