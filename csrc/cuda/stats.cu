// mixture_stats, weighted_stats and merge_stats.
#include "cuda/gather.cuh"
#include "cuda/score.cuh"

namespace pyig {
namespace {

// A thread takes one row through a span of sheets. It turns their posteriors into weights, drops those that a later
// component left behind, and marks the rest. Each block of the first span also adds up its rows' log-likelihoods.
template <class X>
__global__ void __launch_bounds__(kThreads)
    weigh(const Scores scores, int N, int K, int spans, const double* row_weight, uint32_t* marks, bool started,
          double* totals, int* fault) {
  constexpr int kBatch = 4;  // posteriors that are in flight together
  const int sheets = int(ceil_div(K, kSheet)), span = blockIdx.x % spans, block = blockIdx.x / spans;
  double sum = 0;
  for (int row = block * kThreads + threadIdx.x; row < round_up(N, kWordRows); row += gridDim.x / spans * kThreads) {
    const auto after = [&](int sheet) {
      return row < N ? scores.softmax[sheet * scores.pitch + row] : Softmax{0, 1, 0};
    };
    const Softmax now = after(sheets - 1);
    const double weight = row < N && row_weight ? row_weight[row] : 1.0;
    if (!span) sum += weight * (now.best + std::log(now.total));
    for (int sheet = span; sheet < sheets; sheet += spans) {
      const Softmax then = after(sheet);
      const bool any = weight != 0 && then.best - now.best >= -kLiveMargin, done = sheet == sheets - 1 && weight == 1;
      const double to_best = any ? then.total * exponential(then.best - now.best) : 0.0;
      const X least = X(sheet < sheets - 1 ? std::exp(-kLiveMargin) / to_best : 0.0),
              factor = X(weight * to_best / now.total);
      PYIG_ROLLED
      for (int first = sheet * kSheet; first < smaller(K, (sheet + 1) * kSheet); first += kWarp) {
        X* own = static_cast<X*>(scores.posteriors) + first * scores.pitch + row;
        unsigned live = any ? unsigned(then.live >> first % kSheet) : 0;
        for (unsigned left = done ? 0 : live; left;) {
          int which[kBatch];
          X posterior[kBatch];
          PYIG_UNROLL
          for (int i = 0; i < kBatch; i++, left &= left - 1)
            if (which[i] = __ffs(left) - 1; left) posterior[i] = own[which[i] * scores.pitch];
          PYIG_UNROLL
          for (int i = 0; i < kBatch; i++)
            if (which[i] >= 0 && posterior[i] >= least)
              own[which[i] * scores.pitch] = factor * posterior[i];
            else if (which[i] >= 0)
              live &= ~(1u << which[i]);
        }
        const unsigned word = transposed(live);
        if (first + lane() < K) marks[((first + lane()) * scores.pitch + row) / kWarp] = word;
      }
    }
  }
  sum = across_block(sum, Add{});
  if (span || threadIdx.x) return;
  totals[block] = sum + (started ? totals[block] : 0.0);
  if (sum != sum) atomicOr(fault, 1);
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
  Scorer score(launch, mixture);
  const int64_t K = out.K, sheets = ceil_div(K, kSheet);
  Matrix weights{nullptr, fits_float(x.dtype) ? Dtype::f32 : Dtype::f64, 0, K, 1, 0};
  const int64_t row_bytes = K * element_bytes(weights);
  const Chunks chunks(launch, x, row_bytes + sheets * sizeof(Softmax));
  Scores scores = {};
  const int64_t pitch = scores.pitch = weights.col_stride = chunks.size(), words = pitch / kWordRows;
  scores.softmax = launch.scratch<Softmax>(sheets * pitch);
  scores.posteriors = weights.data = launch.scratch<char>(row_bytes * pitch);
  uint64_t* marks = launch.scratch<uint64_t>(K * words);

  Gatherer gatherer(launch, chunks, out, mixture.rectified);
  const int64_t blocks = launch.over(pitch).blocks, spans = launch.over(blocks * kThreads * sheets).blocks / blocks;
  double* totals = launch.scratch<double>(blocks);
  for (int64_t first = 0; first < x.rows; first += pitch) {
    const Matrix chunk = chunks.from(first);
    weights.rows = chunk.rows;
    score(chunk, scores);
    launch(weights.dtype == Dtype::f32 ? weigh<float> : weigh<double>, {blocks * spans, kThreads, kReductionBytes},
           scores, int(chunk.rows), int(K), int(spans), row_weight ? row_weight + first : nullptr,
           reinterpret_cast<uint32_t*>(marks), first > 0, totals, gatherer.fault());
    gatherer.add_marked(chunk, weights, {marks, words, int(chunk.rows), int(K), nullptr});
  }
  gatherer.finish();
  launch(add_up, {1, kThreads, kReductionBytes}, totals, x.rows ? blocks : 0, log_likelihood);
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
