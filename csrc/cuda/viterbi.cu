#include "cuda/steps.cuh"

namespace pyig {
namespace {

// A warp takes one row at a time, with lanes over a layer's states. No pointers back are stored: the way back
// recomputes one column of each step.
__global__ void __launch_bounds__(kThreads)
    decode(const Steps steps, double* scratch, int64_t* states, double* log_joint) {
  double* best = scratch + grid_thread() / kWarp * steps.states;
  for (int64_t row = grid_thread() / kWarp; row < steps.N; row += grid_threads() / kWarp) {
    const bool good = forward_in_logarithms(steps, row, best, Largest{});
    int state = 0;
    for (int l = steps.L - 1; l >= 0; l--) {
      const bool last = l == steps.L - 1;
      const Step &s = steps.at[l], &next = steps.at[last ? l : l + 1];
      double top = -kInfinity;
      int found = 0;
      for (int j = lane(); j < s.K; j += kWarp) {
        const double value = best[s.first_state + j] + (last ? 0.0 : next.log_transition[int64_t{j} * next.K + state]);
        if (value > top) top = value, found = j;
      }
      const double overall = across_lanes(top, Max{});
      state = across_lanes(top == overall ? found : s.K, Min{});
      if (lane() == 0) states[row * steps.L + l] = state;
      if (lane() == 0 && last) log_joint[row] = good ? overall : not_a_number();
    }
  }
}

}  // namespace

bool viterbi(const Context& context, const Chain& chain, int64_t* states, double* log_joint) {
  Launcher launch(context);
  const Steps steps = make_steps(launch, chain);
  const Grid grid = grid_of_rows(launch, steps.N, steps.states);
  launch(decode, grid, steps, launch.scratch<double>(grid.blocks * kWarps * steps.states), states, log_joint);
  return true;
}

}  // namespace pyig
