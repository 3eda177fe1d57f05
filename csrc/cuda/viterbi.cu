// Viterbi, in float64. No pointers back are stored: the way back recomputes one column of each step.
#include "cuda/strips.cuh"

namespace pyig {
namespace {

using Tile = Strips<double>;

// Adds to each log-emission of the warp's strips the best way to its state. False if the lane's row has a bad value.
PYIG_DEVICE bool step_forward(const Step& s, bool first, Tile::Line* best) {
  Tile::Line* here = best + s.first_state;
  const int from = s.from, K = s.K;
  bool good = s.top < kInfinity;
  for (int strip = Tile::first_strip(); strip < K; strip += Tile::strip_step()) {
    const double* transitions = s.log_transition + strip;
    double top[kStrip];
    PYIG_UNROLL
    for (double& each : top) each = -kInfinity;
    PYIG_UNROLL_BY(2)
    for (int j = 0; j < from; j++, transitions += K) {
      const double before = first ? 0.0 : here[j - s.from_width][lane()].at[0];
      PYIG_UNROLL
      for (int i = 0; i < kStrip; i++) top[i] = larger(top[i], before + (strip + i < K ? __ldg(transitions + i) : 0.0));
    }
    PYIG_UNROLL
    for (int i = 0; i < kStrip; i++) {
      double& cell = here[strip + i][lane()].at[0];
      good &= cell < kInfinity, cell += top[i];
    }
  }
  return good;
}

struct Choice {
  double value;
  int state;
};

// The state of this layer that best leads to `onward` of the next, if there is a next.
PYIG_DEVICE Choice step_back(const Step& s, const Step* next, int onward, const Tile::Line* best, Choice* room) {
  const auto better = [](Choice a, Choice b) {
    return b.value > a.value || (b.value == a.value && b.state < a.state) ? b : a;
  };
  Choice choice{-kInfinity, 0};
  for (int strip = Tile::first_strip(); strip < s.K; strip += Tile::strip_step()) {
    PYIG_UNROLL
    for (int i = 0; i < kStrip; i++) {
      const int j = smaller(strip + i, s.K - 1);
      const double step = next ? __ldg(next->log_transition + int64_t{j} * next->K + onward) : 0.0;
      choice = better(choice, {best[s.first_state + j][lane()].at[0] + step, j});
    }
  }
  return across_warps(choice, better, room);
}

// A block takes a tile of rows through all layers and back.
template <bool Shared>
__global__ void __launch_bounds__(kThreads, Shared ? 3 : 2)
    decode(const Steps steps, const Lodging<Tile::Line> lodging, int64_t* states, double* log_joint) {
  Tile::Line* best = lodging.own<Shared>();
  void* room = best + steps.states;
  for (int64_t first = int64_t{blockIdx.x} * kWarp; first < steps.N; first += gridDim.x * kWarp) {
    for (int l = 0; l < steps.L; l++) Tile::read_emissions(steps.at[l], first, best);
    int good = true;
    for (int l = 0; l < steps.L; l++) {
      __syncthreads();  // the layer below is complete
      good &= step_forward(steps.at[l], l == 0, best);
    }
    good = across_warps(good, Min{}, static_cast<int*>(room));
    const int64_t row = first + lane();
    Choice choice = {};
    for (int l = steps.L - 1; l >= 0; l--) {
      const bool last = l == steps.L - 1;
      choice =
          step_back(steps.at[l], last ? nullptr : steps.at + l + 1, choice.state, best, static_cast<Choice*>(room));
      if (warp() || row >= steps.N) continue;
      states[row * steps.L + l] = choice.state;
      if (last) log_joint[row] = good ? choice.value : not_a_number();
    }
  }
}

}  // namespace

bool viterbi(const Context& context, const Chain& chain, int64_t* states, double* log_joint) {
  Launcher launch(context);
  const Steps steps = make_steps(launch, chain);
  const auto lodging = Tile::lodge(launch, steps, steps.states, 3 * kWarps);
  launch(lodging.spill ? decode<false> : decode<true>, lodging.grid, steps, lodging, states, log_joint);
  return true;
}

}  // namespace pyig
