// mixture_stats, weighted_stats and merge_stats.
#include "cuda/gather.cuh"
#include "cuda/score.cuh"

namespace pyig {
namespace {

// A thread takes one word of the marks of all sheets but the last. It brings their weights up to date, and unmarks
// those that a later component left behind. Then the grid sums the rows' log-likelihoods, into a total for each block.
__global__ void __launch_bounds__(kThreads) weigh(const Scores scores, bool started, double* totals, int* fault) {
  const int64_t rows = scores.weights.rows, words = ceil_div(rows, kWarp), sheets = (scores.weights.cols - 1) / kSheet;
  const Softmax* last = scores.softmax + sheets * scores.pitch;
  const auto weight_of = [&](int64_t row) { return scores.row_weight ? scores.row_weight[row] : 1.0; };
  for (int64_t i = grid_thread(); i < sheets * kSheet * words; i += grid_threads()) {
    const int64_t k = i / words, first = i % words * kWarp;
    uint32_t& marks = scores.marks[(k * scores.pitch + first) / kWarp];
    uint32_t dropped = 0;
    for (uint32_t left = marks; left; left &= left - 1) {
      const int64_t row = first + __ffs(left) - 1;
      const Softmax then = scores.softmax[k / kSheet * scores.pitch + row], now = last[row];
      const double weight = read(scores.weights, row, k) * then.total * exponential(then.best - now.best);
      if (weight >= std::exp(-kLiveMargin) * weight_of(row))
        write(scores.weights, row, k, weight / now.total);
      else
        dropped |= left & -left;
    }
    if (dropped) marks &= ~dropped;
  }

  double sum = 0;
  for (int64_t row = grid_thread(); row < rows; row += grid_threads())
    sum += weight_of(row) * (last[row].best + std::log(last[row].total));
  sum = across_block(sum, Add{});
  if (threadIdx.x == 0) totals[blockIdx.x] = sum + (started ? totals[blockIdx.x] : 0.0);
  if (threadIdx.x == 0 && sum != sum) atomicOr(fault, 1);
}

// One block.
__global__ void __launch_bounds__(kThreads) add_up(const double* values, int64_t n, double* out) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < n; i += kThreads) sum += values[i];
  sum = across_block(sum, Add{});
  if (threadIdx.x == 0) *out = sum;
}

// A thread takes one unit of one component.
__global__ void __launch_bounds__(kThreads) merge_two(const Stats a, const Stats b, const Stats out) {
  for (int64_t i = grid_thread(); i < out.K * out.D; i += grid_threads()) {
    out.set(i, merge(a.get(i), b.get(i)));
    if (i < out.K) out.count[i] = a.count[i] + b.count[i];
  }
}

}  // namespace

// Scoring wants a warp to hold rows and the sums want it to hold a component. What passes between them, for one
// chunk of rows at a time, is a bit for each pair and the weights of the few that are live.
bool mixture_stats(const Context& context, Mixture& mixture, Matrix x, const double* row_weight, Stats out,
                   double* log_likelihood) {
  Launcher launch(context);
  const Scorer score(launch, mixture);
  const int64_t K = out.K, sheets = ceil_div(K, kSheet);
  Scores scores = {};
  scores.weights.dtype = fits_float(x.dtype) ? Dtype::f32 : Dtype::f64;
  const int64_t row_bytes = K * element_bytes(scores.weights);
  const Chunks chunks(launch, x, row_bytes + sheets * sizeof(Softmax));
  const int64_t pitch = scores.pitch = chunks.size(), words = pitch / kWordRows;
  uint64_t* marks = launch.scratch<uint64_t>(K * words);
  scores.marks = reinterpret_cast<uint32_t*>(marks), scores.softmax = launch.scratch<Softmax>(sheets * pitch);
  scores.weights = {launch.scratch<char>(row_bytes * pitch), scores.weights.dtype, 0, K, 1, pitch};

  Gatherer gatherer(launch, chunks, out, mixture.rectified);
  const Grid grid{launch.over(std::max(pitch / 4, 2 * (sheets - 1) * pitch)).blocks, kThreads, kReductionBytes};
  double* totals = launch.scratch<double>(grid.blocks);
  for (int64_t first = 0; first < x.rows; first += pitch) {
    const Matrix chunk = chunks.from(first);
    scores.weights.rows = chunk.rows, scores.row_weight = row_weight ? row_weight + first : nullptr;
    score(chunk, scores);
    launch(weigh, grid, scores, first > 0, totals, gatherer.fault());
    gatherer.add_marked(chunk, scores.weights, marks, words);
  }
  gatherer.finish();
  launch(add_up, {1, kThreads, kReductionBytes}, totals, x.rows ? grid.blocks : 0, log_likelihood);
  return true;
}

bool weighted_stats(const Context& context, Matrix x, Matrix weights, bool rectified, Stats out) {
  Launcher launch(context);
  gather_all(launch, x, weights, out, rectified);
  return true;
}

void merge_stats(const Context& context, Stats a, Stats b, Stats out) {
  const Launcher launch(context);
  launch(merge_two, launch.over(out.K * out.D), a, b, out);
}

}  // namespace pyig
