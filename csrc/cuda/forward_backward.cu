// Forward-backward. Rows whose scaled probabilities cannot be trusted are flagged, and a second kernel does them
// again in float64 logarithms.
#include "cuda/scaled.cuh"

namespace pyig {
namespace {

// A block takes a tile of rows through all layers and back, so that only emissions and posteriors touch device
// memory.
template <class T, bool Shared>
__global__ void __launch_bounds__(kThreads, 2)
    smooth(const Steps steps, const double* row_weight, const Lodging<typename Tile<T>::Line> lodging,
           double* log_likelihood, bool* flagged, const Outer outer) {
  using Rows = Tile<T>;
  constexpr int R = Rows::R;
  Rows tile(steps, lodging.template own<Shared>());
  for (tile.first_row = int64_t{blockIdx.x} * Rows::kRows; tile.first_row < steps.N;
       tile.first_row += gridDim.x * Rows::kRows) {
    for (int l = 0; l < steps.L; l++) tile.read_emissions(steps.at[l], tile.first_row, tile.ahead);
    __syncwarp();
    double total[R] = {};  // in the first warp
    for (int l = 0; l < steps.L; l++) tile.forward(steps.at[l], l, total);

    const int64_t row = tile.first_row + lane() * R;
    typename Rows::Cell weight;  // at first 1 for a trusted row
    PYIG_UNROLL
    for (int r = 0; r < R; r++) {
      weight.at[r] = row + r < steps.N && total[r] == total[r];
      if (warp() == 0 && row + r < steps.N) log_likelihood[row + r] = total[r];
    }
    for (int l = steps.L - 1; l >= 0; l--) {
      __syncthreads();  // the layer above is complete
      tile.backward(steps, l, weight);
    }
    __syncthreads();  // the posteriors have left the room
    weight = tile.across_strips(weight, Min{});

    bool plain = true;
    PYIG_UNROLL
    for (int r = 0; r < R; r++) {
      if (warp() == 0 && row + r < steps.N) flagged[row + r] = weight.at[r] == 0;
      if (row_weight && weight.at[r] != 0) weight.at[r] = T(row_weight[row + r]);
      plain &= weight.at[r] == 1;
    }
    if (!plain) tile.weigh(steps.states, weight);
    __syncthreads();  // every row is weighed
    for (int l = 1; l < steps.L; l++) tile.add_pairs(steps.at[l], outer.own(steps, steps.at[l]));
    __syncthreads();  // the tile is free
  }
}

template <class T>
Outer launch_smooth(Launcher& launch, const Steps& steps, const double* row_weight, double* log_likelihood,
                    bool* flagged) {
  const auto lodging = Tile<T>::lodge(launch, steps, Tile<T>::lines(steps), 2 * kWarps);
  const Outer outer(launch, steps, lodging.grid.blocks);
  launch(lodging.spill ? smooth<T, false> : smooth<T, true>, lodging.grid, steps, row_weight, lodging, log_likelihood,
         flagged, outer);
  return outer;
}

// Of term(0) ... term(n - 1).
template <class Term>
PYIG_DEVICE double log_sum_exp(int n, Term term) {
  double top = -kInfinity, sum = 0;
  for (int i = 0; i < n; i++) top = larger(top, term(i));
  if (top == -kInfinity) return top;
  for (int i = 0; i < n; i++) sum += exponential(term(i) - top);
  return top + logarithm(sum);
}

// Fills one row's alpha. False if the row or the chain has a bad value.
PYIG_DEVICE bool forward_in_logarithms(const Steps& steps, int64_t row, double* alpha) {
  bool good = true;
  for (int l = 0; l < steps.L; l++) {
    const Step& s = steps.at[l];
    const double *before = alpha + s.first_state - (l ? s.from_width : 0), *transition = s.log_transition;
    const int64_t K = s.K;
    __syncwarp();
    for (int k = lane(); k < K; k += kWarp) {
      const double emission = read(s.emissions, row, k);
      good &= emission < kInfinity && s.top < kInfinity;
      alpha[s.first_state + k] =
          emission + log_sum_exp(s.from, [=](int j) { return (l ? before[j] : 0.0) + transition[j * K + k]; });
    }
  }
  __syncwarp();
  return __ballot_sync(kAllLanes, good) == kAllLanes;
}

// The textbook recursions for one row, with lanes over a layer's states. `onward` is log-emission + log beta.
PYIG_DEVICE double smooth_row(const Steps& steps, int64_t row, double weight, double* alpha, double* onward) {
  const bool good = forward_in_logarithms(steps, row, alpha);
  const Step& top = steps.at[steps.L - 1];
  const double total = good ? log_sum_exp(top.K, [&](int k) { return alpha[top.first_state + k]; }) : not_a_number();
  const double shift = total == -kInfinity ? 0.0 : total;  // an impossible row has posteriors of 0
  for (int l = steps.L - 1; l >= 0; l--) {
    const Step& s = steps.at[l];
    for (int j = lane(); j < s.K; j += kWarp) {
      const double before = alpha[s.first_state + j] - shift;
      double beta = 0;
      if (l + 1 < steps.L) {
        const Step& next = steps.at[l + 1];
        const int64_t at = int64_t{j} * next.K;
        const auto term = [&](int k) { return next.log_transition[at + k] + onward[next.first_state + k]; };
        beta = log_sum_exp(next.K, term);
        for (int k = 0; k < next.K; k++)
          if (const double pair = weight * std::exp(before + term(k)); pair != 0)
            atomicAdd(next.pair_counts + at + k, pair);
      }
      onward[s.first_state + j] = read(s.emissions, row, j) + beta;
      write(s.posteriors, row, j, std::exp(before + beta));
    }
    __syncwarp();
  }
  return total;
}

// A warp looks at 32 flags at a time, and takes the flagged rows one by one.
__global__ void __launch_bounds__(kThreads)
    smooth_flagged(const Steps steps, const double* row_weight, const bool* flagged, double* scratch,
                   double* log_likelihood) {
  double* alpha = scratch + grid_thread() / kWarp * 2 * steps.states;
  for (int64_t first = grid_thread() - lane(); first < steps.N; first += grid_threads()) {
    unsigned left = __ballot_sync(kAllLanes, first + lane() < steps.N && flagged[first + lane()]);
    for (; left; left &= left - 1) {
      const int64_t row = first + __ffs(left) - 1;
      const double total = smooth_row(steps, row, row_weight ? row_weight[row] : 1.0, alpha, alpha + steps.states);
      if (lane() == 0) log_likelihood[row] = total;
    }
  }
}

// A thread takes one pair of states through the copies, in order.
__global__ void __launch_bounds__(kThreads) count_pairs(const Steps steps, const Outer outer) {
  int l = 1;
  for (int64_t pair = grid_thread(); pair < steps.pairs; pair += grid_threads()) {
    while (l + 1 < steps.L && steps.at[l + 1].first_pair <= pair) l++;
    const Step& s = steps.at[l];
    double sum = 0;
    for (int copy = 0; copy < outer.copies; copy++) sum += outer.sums[copy * steps.pairs + pair];
    s.pair_counts[pair - s.first_pair] += sum * std::exp(s.log_transition[pair - s.first_pair] - s.top);
  }
}

}  // namespace

bool forward_backward(const Context& context, const Chain& chain, const double* row_weight, double* log_likelihood,
                      const std::vector<Matrix>& posteriors, const std::vector<double*>& pair_counts) {
  Launcher launch(context);
  // Row weights may be of any size, so they call for float64 too.
  const auto fits = [](const Matrix& m) { return fits_float(m.dtype); };
  const bool narrow = !row_weight && std::all_of(chain.log_emissions.begin(), chain.log_emissions.end(), fits);
  const Steps steps = make_steps(launch, chain, narrow, posteriors, pair_counts);
  bool* flagged = launch.scratch<bool>(steps.N);
  const Outer outer =
      narrow && is_compact(launch, chain, steps)
          ? smooth_compact(launch, steps, log_likelihood, flagged)
          : (narrow ? launch_smooth<float> : launch_smooth<double>)(launch, steps, row_weight, log_likelihood, flagged);

  const int64_t doubles = kWarps * 2 * steps.states;  // for a block
  const int64_t blocks = std::min(
      {ceil_div(steps.N, kThreads), launch.budget(doubles * sizeof(double)), int64_t{4} * launch.multiprocessors()});
  launch(smooth_flagged, {blocks}, steps, row_weight, flagged, launch.scratch<double>(blocks * doubles),
         log_likelihood);
  launch(count_pairs, launch.over(steps.pairs), steps, outer);
  return true;
}

}  // namespace pyig
