// A chain as the device sees it, and its recursion in logarithms, which Viterbi and forward-backward share.
#pragma once

#include "cuda/launch.cuh"

namespace pyig {

constexpr int kStrip = 8;  // layers are padded to a multiple of this many states

// kTiny and kTrusted, for arithmetic in T.
template <class T>
constexpr T kFloor = T(sizeof(T) == 4 ? 1e-30 : kTiny);
template <class T>
constexpr T kCeiling = T(sizeof(T) == 4 ? 1e15 : kTrusted);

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

// A grid in which a warp takes one row at a time, and has `doubles` of scratch for it.
inline Grid grid_of_rows(const Launcher& launch, int64_t N, int64_t doubles) {
  const int64_t most =
      std::min<int64_t>(launch.budget(kWarps * doubles * sizeof(double)), 4 * launch.multiprocessors());
  return {std::min(ceil_div(N, kWarps), most)};
}

// Fills one row's alpha, with lanes over a layer's states. combine(n, term) gives the maximum or the log-sum-exp of
// term(0) ... term(n - 1). False if the row or the chain has a bad value.
template <class Combine>
PYIG_DEVICE bool forward_in_logarithms(const Steps& steps, int64_t row, double* alpha, Combine combine) {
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
          emission + combine(s.from, [=](int j) { return (l ? before[j] : 0.0) + transition[j * K + k]; });
    }
  }
  __syncwarp();
  return __ballot_sync(kAllLanes, good) == kAllLanes;
}

struct Largest {
  template <class Term>
  PYIG_DEVICE double operator()(int n, Term term) const {
    double top = -kInfinity;
    for (int i = 0; i < n; i++) top = larger(top, term(i));
    return top;
  }
};

}  // namespace pyig
