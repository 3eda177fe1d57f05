// A lane's weighted sums of four units over a few hundred rows, in arithmetic T.
#pragma once

#include "common/update.h"
#include "cuda/threads.cuh"

namespace pyig {

template <class T, bool Rectified>
class Running {
 public:
  // Weights arrive times this, which puts light rows and small values in the middle of float32's range.
  static constexpr T kLift = sizeof(T) == 4 ? 0x1p40 : 1;

  PYIG_DEVICE void set_centre(int u, double centre) { centre_[u] = T(centre); }

  // With `follow`, each centre first moves to the mean of all rows so far and these, so that squares never cancel.
  template <class X, int Rows>
  PYIG_DEVICE void add(const Pack<X, 4> (&x)[Rows], const T (&weight)[Rows], bool follow) {
    PYIG_UNROLL
    for (int u = 0; u < 4; u++) {
      T fired[Rows], positives = 0, pull = 0;
      PYIG_UNROLL
      for (int i = 0; i < Rows; i++) {
        const T value = x[i].at[u];
        fired[i] = !Rectified || value > 0;
        positives += weight[i] * fired[i], pull += weight[i] * value;
        if (Rectified) zeros_[u] += weight[i] * (1 - fired[i]);
        if (Rectified) lowest_ = std::fmin(lowest_, value);
        if (sizeof(X) == 8) largest_ = std::fmax(largest_, std::fabs(value));
      }
      if (follow && positives > 0) {
        const T centre = quick_divide(positives_[u] * centre_[u] + pull, positives_[u] + positives);
        const T shift = centre - centre_[u];
        const T first = first_[u] - shift * positives_[u];
        second_[u] -= shift * (first_[u] + first), first_[u] = first, centre_[u] = centre;
      }
      positives_[u] += positives;
      PYIG_UNROLL
      for (int i = 0; i < Rows; i++) {
        const T distance = x[i].at[u] - centre_[u] * fired[i], weighted = weight[i] * distance;
        first_[u] += weighted, second_[u] += weighted * distance;
      }
    }
  }

  // False after a bad value. In float32, also if a square overflowed or may have vanished.
  PYIG_DEVICE bool good() const {
    bool good = lowest_ >= 0 && largest_ <= T(sizeof(T) == 8 ? kLargest<double> : 0);
    PYIG_UNROLL
    for (int u = 0; u < 4; u++) {
      const T size = std::fabs(second_[u]) + std::fabs(positives_[u]) * T(1e-12) * centre_[u] * centre_[u];
      const bool any =
          first_[u] != 0 || (positives_[u] != 0 && (Rectified || centre_[u] != 0 || std::fabs(positives_[u]) < 1));
      good &= size + std::fabs(zeros_[u]) + 4 * std::fabs(positives_[u]) < T(kInfinity) &&
              (sizeof(T) == 8 || size > T(1e-30) || !any);
    }
    return good;
  }

  // The next unit's Moments, or its Sums about a given centre. Registers cannot be indexed at run time, so they shift.
  PYIG_DEVICE Moments pop(const double* centre) {
    constexpr double kDrop = 1 / double(kLift);
    const auto next = [](T(&field)[4]) {
      const double value = field[0];
      field[0] = field[1], field[1] = field[2], field[2] = field[3];
      return value;
    };
    const Sums sums{kDrop * next(zeros_), kDrop * next(positives_), kDrop * next(first_), kDrop * next(second_)};
    const double own = next(centre_);
    return centre ? bits_as<Moments>(recentred(sums, *centre - own)) : moments_of(sums, own);
  }

 private:
  T centre_[4] = {}, zeros_[4] = {}, positives_[4] = {}, first_[4] = {}, second_[4] = {};
  T lowest_ = 0, largest_ = 0;

  static PYIG_DEVICE float quick_divide(float a, float b) { return __fdividef(a, b); }
  static PYIG_DEVICE double quick_divide(double a, double b) { return a / b; }
};

}  // namespace pyig
