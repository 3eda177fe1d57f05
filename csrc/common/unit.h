// The density of one unit in one component, and its gradient.
#pragma once

#include "common/special.h"

namespace pyig {

// -log p(x) = base + unit_cost(x). `base` belongs to the likelier side of zero and is summed in float64 ahead
// of time, and the other side pays `toll`. So no term is large unless the row really is unlikely: starting from
// the all-zero row instead would cancel for a unit that is always on.
struct UnitTerms {
  double base, toll;
};

template <bool Rectified>
PYIG_INLINE UnitTerms unit_terms(double mean, double std) {
  const double on = logarithm(std) + kHalfLog2Pi;
  if constexpr (!Rectified) return {on, 0};
  const double gamma = mean / std, off = -Tails(gamma).log_cdf(-gamma);
  return {mean > 0 ? on : off, mean > 0 ? off - on : on - off};
}

// A unit's parameters for arithmetic in T. `low` restores the bits of the float64 mean that T drops.
template <class T>
struct Unit {
  T mean, scale, low, on, off;

  // (x - mean) / (std √2)
  PYIG_INLINE T distance(T x) const { return (x - mean) * scale - low; }

  template <bool Rectified>
  PYIG_INLINE T add_cost(T sum, T x) const {
    const T z = distance(x);
    if constexpr (Rectified) return sum + (x > 0 ? z * z + on : off);
    return z * z + sum;
  }
};

template <class T>
PYIG_INLINE bool unit_in_range(double mean, double std) {
  return (std::fabs(mean) <= kLargest<T>)&(std >= 1 / kLargest<T>)&(std <= kLargest<T>);
}

// Weighted sums of one unit over some rows: of its zeros, and of 1, u and u² over its positives,
// where u = x - centre.
struct Sums {
  double zeros, positives, first, second;

  PYIG_INLINE Sums operator+(Sums s) const {
    return {zeros + s.zeros, positives + s.positives, first + s.first, second + s.second};
  }
};

// The same sums, about a centre that is `shift` higher.
PYIG_INLINE Sums recentred(Sums s, double shift) {
  const double first = s.first - shift * s.positives;
  return {s.zeros, s.positives, first, s.second - shift * (s.first + first)};
}

struct UnitGradient {
  double mean, std;
};

// The gradient of Σ weight · log p(x), from sums about the mean.
PYIG_INLINE UnitGradient unit_gradient(Sums s, double mean, double std, bool rectified) {
  const double tau = 1 / std, gamma = mean * tau, pull = rectified ? s.zeros * Tails(gamma).hazard(gamma) : 0.0;
  return {tau * (tau * s.first - pull), tau * (tau * tau * s.second - s.positives + pull * gamma)};
}

}  // namespace pyig
