// The rules of forward-backward on scaled probabilities, for both kernels that run it.
//
// Nothing may underflow unseen, so transitions and emissions are raised to kFloor, and each alpha and beta has it
// added. The result can then only be too large, by about kFloor times the largest backward factor.
#pragma once

#include "cuda/soft_exp.cuh"
#include "cuda/steps.cuh"

namespace pyig {

// Sums of pair posteriors, before the transitions' factor. Each block has a copy to itself if the scratch allows.
struct Outer {
  double* sums;  // (copies, pairs)
  int copies;

  Outer(Launcher& launch, const Steps& steps, int64_t blocks)
      : copies(int(std::min(blocks, launch.budget((steps.pairs + 1) * sizeof(double))))) {
    sums = launch.zeros<double>(copies * steps.pairs);
  }

  PYIG_DEVICE double* own(const Steps& steps, const Step& s) const {
    return sums + blockIdx.x % copies * steps.pairs + s.first_pair;
  }
};

template <class T>
PYIG_DEVICE T emission_of(T log_emission, T top) {
  return log_emission == T(-kInfinity) ? T(0) : larger(soft_exp(log_emission - top), kFloor<T>);
}

template <class T>
PYIG_DEVICE T joint_of(T emission, T reached) {
  return emission > 0 ? emission * reached + kFloor<T> : T(0);
}

// A layer's part in a row's log-likelihood, which is NaN after a bad value.
template <class T>
PYIG_DEVICE double log_term(const Step& s, T top, T total) {
  return top < T(kInfinity) ? s.top + top + std::log(total) : not_a_number();
}

template <class T>
PYIG_DEVICE bool is_trusted(T beta, T inverse_total) {
  return beta * inverse_total <= kCeiling<T>;
}

// A tiny one is given as zero: the floor alone may have put it there, and it would cost the sums a pair.
template <class T>
PYIG_DEVICE T posterior_of(T alpha, T beta) {
  return alpha * beta > (sizeof(T) == 4 ? T(1e-9) : kFloor<T> * kCeiling<T>) ? alpha * beta : T(0);
}

// Whether the tensor cores can take this chain: its emissions are float32, and its states few.
bool is_compact(const Launcher&, const Chain&, const Steps&);

// Flags the rows that cannot be trusted, and leaves them out of the sums.
Outer smooth_compact(Launcher&, const Steps&, double* log_likelihood, bool* flagged);

}  // namespace pyig
