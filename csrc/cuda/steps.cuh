// A chain as the device sees it.
#pragma once

#include "cuda/launch.cuh"

namespace pyig {

constexpr int kStrip = 8;  // layers are padded to a multiple of this many states

// kTiny and kTrusted, for arithmetic in T.
template <class T>
constexpr T kFloor = T(sizeof(T) == 4 ? 1e-30 : kTiny);
template <class T>
constexpr T kCeiling = T(sizeof(T) == 4 ? 1e15 : kTrusted);

// The largest logarithm so far, which is +inf after a bad one.
template <class T>
PYIG_DEVICE T top_with(T top, T log) {
  return larger(top, smaller(log, T(kInfinity)));
}

// The step into one layer. The first layer is entered from a single state, by the initial probabilities.
struct Step {
  Matrix emissions, posteriors;
  const double* log_transition;  // (from, K)
  double* pair_counts;
  int from, K, from_width, width;
  int64_t first_state, first_pair;  // the widths, and the from × K, of the layers before
  double top;                       // the largest log-transition, or NaN if one is NaN or +inf
  void *forward, *backward;         // (from, width) and (K, from_width): exp(log_transition - top), at least kFloor
};

struct Steps {
  const Step* at;  // on the device
  int L, widest;
  int64_t N, states, pairs;
};

// With posteriors, also makes the scaled transitions (in float32 if `narrow`) and clears the pair counts.
Steps make_steps(Launcher&, const Chain&, bool narrow = false, const std::vector<Matrix>& posteriors = {},
                 const std::vector<double*>& pair_counts = {});

}  // namespace pyig
