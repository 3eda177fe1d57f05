#include "cuda/steps.cuh"

namespace pyig {
namespace {

// One block takes one step. It arrives as an argument and is stored from here, because a copy from the host's
// pageable memory could wait for the stream.
template <class T>
__global__ void __launch_bounds__(kThreads) prepare_step(Step s, Step* out) {
  double top = kLowest<double>;
  for (int64_t i = threadIdx.x; i < int64_t{s.from} * s.K; i += kThreads) top = top_with(top, s.log_transition[i]);
  top = across_block(top, Max{});
  s.top = top < kInfinity ? top : not_a_number();
  if (threadIdx.x == 0) *out = s;
  if (!s.forward) return;

  for (int64_t i = threadIdx.x; i < int64_t{s.from_width} * s.width; i += kThreads) {
    const int64_t j = i / s.width, k = i % s.width;
    const bool real = j < s.from && k < s.K;
    const T scaled = real ? larger(T(exponential(s.log_transition[j * s.K + k] - top)), kFloor<T>) : T(0);
    if (j < s.from) static_cast<T*>(s.forward)[i] = scaled;
    if (k < s.K) static_cast<T*>(s.backward)[k * s.from_width + j] = scaled;
    if (real && s.pair_counts) s.pair_counts[j * s.K + k] = 0;
  }
}

}  // namespace

Steps make_steps(Launcher& launch, const Chain& chain, bool narrow, const std::vector<Matrix>& posteriors,
                 const std::vector<double*>& pair_counts) {
  const int L = int(chain.log_emissions.size());
  Step* on_device = launch.scratch<Step>(L);
  Steps steps{on_device, L, 0, chain.log_emissions[0].rows, 0, 0};
  for (int l = 0; l < L; l++) {
    Step s = {};
    s.emissions = chain.log_emissions[l];
    s.log_transition = l ? chain.log_transitions[l - 1] : chain.log_initial;
    s.from = l ? int(chain.log_emissions[l - 1].cols) : 1, s.K = int(s.emissions.cols);
    s.from_width = int(round_up(s.from, kStrip)), s.width = int(round_up(s.K, kStrip));
    s.first_state = steps.states, s.first_pair = steps.pairs;
    if (!posteriors.empty()) {
      s.posteriors = posteriors[l], s.pair_counts = l ? pair_counts[l - 1] : nullptr;
      s.forward = launch.scratch<double>(int64_t{s.from} * s.width);
      s.backward = launch.scratch<double>(int64_t{s.K} * s.from_width);
    }
    launch(narrow ? prepare_step<float> : prepare_step<double>, {1, kThreads, kReductionBytes}, s, on_device + l);
    steps.states += s.width, steps.pairs += l ? int64_t{s.from} * s.K : 0;
    steps.widest = std::max(steps.widest, s.width);
  }
  return steps;
}

}  // namespace pyig
