// Special functions in float64, without branches or calls, so that a plain loop over them vectorises.
#pragma once

#include <cmath>

#include "common/types.h"

namespace pyig {

constexpr double kInfinity = HUGE_VAL;
constexpr double kLog2 = 0.6931471805599453;
constexpr double kHalfLog2Pi = 0.9189385332046728;
constexpr double kSqrtHalf = 0.7071067811865476;
constexpr double kSqrt2OverPi = 0.7978845608028654;

template <class T>
PYIG_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
PYIG_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// The polynomial with these coefficients, highest power first.
template <class... C>
PYIG_INLINE double horner(double x, double sum, C... rest) {
  ((sum = sum * x + rest), ...);
  return sum;
}

// exp(x) for x <= 700, and exactly 0 below -700.
PYIG_INLINE double exponential(double x) {
  constexpr double kRound = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double clamped = larger(x, -700.0), shifted = clamped * (1 / kLog2) + kRound, n = shifted - kRound;
  const double r = clamped - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33;
  const double series = horner(r, 1 / 479001600.0, 1 / 39916800.0, 1 / 3628800.0, 1 / 362880.0, 1 / 40320.0, 1 / 5040.0,
                               1 / 720.0, 1 / 120.0, 1 / 24.0, 1 / 6.0, 0.5, 1.0, 1.0);
  const double power = bits_as<double>((bits_as<uint64_t>(shifted) + 1023) << 52);
  return x < -700 ? 0.0 : series * power;
}

// exp(x) for -80 <= x <= 0, to about 1e-7 (1 - x) of itself. F is float or a vector of floats, and Bits is as wide.
template <class Bits, class F>
PYIG_INLINE F short_exponential(F x) {
  const F shifted = x * float(1 / kLog2) + 0x1.8p23f, r = x - (shifted - 0x1.8p23f) * float(kLog2);
  const F series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return bits_as<F>(bits_as<Bits>(series) + (bits_as<Bits>(shifted) << 23));
}

// It stops falling at -80.
PYIG_INLINE float exponential(float x) { return short_exponential<uint32_t>(larger(x, -80.0f)); }

// log(x) for a positive normal x.
PYIG_INLINE double logarithm(double x) {
  const uint64_t bits = bits_as<uint64_t>(x);
  const uint64_t exponent = (bits + (bits_as<uint64_t>(1.0) - bits_as<uint64_t>(kSqrtHalf))) >> 52;
  const double m = bits_as<double>(bits - ((exponent - 1023) << 52));  // in [1/√2, √2)
  const double n = bits_as<double>(exponent | bits_as<uint64_t>(0x1p52)) - (0x1p52 + 1023);
  const double s = (m - 1) / (m + 1);
  return n * kLog2 +
         2 * s * horner(s * s, 1 / 19.0, 1 / 17.0, 1 / 15.0, 1 / 13.0, 1 / 11.0, 1 / 9.0, 1 / 7.0, 0.2, 1 / 3.0, 1.0);
}

// exp(x²) erfc(x) for x >= 0. The polynomial is mpmath's Chebyshev fit of (1 + 2x) erfcx(x) in
// (x - 4) / (x + 4), good to 2e-15.
PYIG_INLINE double scaled_erfc(double x) {
  const double shared = 1 / ((x + 4) * (1 + 2 * x));
  return (x + 4) * shared *
         horner((x - 4) * (1 + 2 * x) * shared, -7.225406305795636e-09, -7.699101189697342e-09, 9.417723720342797e-08,
                5.051196902214546e-08, -8.047794759057998e-07, 3.257820672368647e-07, 5.693021036482572e-06,
                -1.1248303689857036e-05, -2.4390486829861422e-05, 0.0001506355541525296, -0.00019925963516393932,
                -0.0007577780037062747, 0.005031970598279671, -0.016197733057153725, 0.03716751546084509,
                -0.06633036593637169, 0.09373283500322417, -0.1010390660283861, 0.06809705425457126,
                0.015379652102422313, -0.139621116840562, 1.2329951186255532);
}

// Both tails of the standard normal at one point, from one erfcx and one exp.
// Each method takes the point or its negative.
struct Tails {
  double scaled, bell;

  PYIG_INLINE explicit Tails(double gamma)
      : scaled(scaled_erfc(std::fabs(gamma) * kSqrtHalf)), bell(exponential(-0.5 * gamma * gamma)) {}

  // log Φ(γ)
  PYIG_INLINE double log_cdf(double gamma) const {
    return logarithm(gamma < 0 ? 0.5 * scaled : 1 - 0.5 * scaled * bell) - (gamma < 0 ? 0.5 * gamma * gamma : 0.0);
  }
  // λ = φ(γ) / Φ(-γ)
  PYIG_INLINE double hazard(double gamma) const {
    return kSqrt2OverPi * (gamma > 0 ? 1.0 : bell) / (gamma > 0 ? scaled : 2 - scaled * bell);
  }
};

// The mean and variance of y given y <= 0, for y ~ N(γ, 1).
struct Censored {
  double hazard, mean, variance;

  PYIG_INLINE Censored(const Tails& tails, double gamma) : hazard(tails.hazard(gamma)) {
    // Both closed forms cancel for large γ, where their series take over.
    const double inverse = 1 / larger(gamma, 100.0), u = inverse * inverse;
    mean = gamma > 100 ? -inverse * horner(u, 10.0, -2.0, 1.0) : gamma - hazard;
    variance = gamma > 100 ? u * horner(u, 50.0, -6.0, 1.0) : 1 + hazard * (gamma - hazard);
  }
};

}  // namespace pyig
