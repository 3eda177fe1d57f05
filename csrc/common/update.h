// Merging statistics, and the M-step for one unit of one component. docs/method.md derives both.
#pragma once

#include "common/unit.h"

namespace pyig {

// Chan's formula. It serves blocks, threads, batches and ranks.
PYIG_INLINE Moments merge(Moments a, Moments b) {
  const double n = a.positives + b.positives, share = b.positives / (n > 0 ? n : 1.0), gap = b.mean - a.mean;
  return {a.zeros + b.zeros, n, a.mean + gap * share, a.scatter + b.scatter + gap * gap * a.positives * share};
}

PYIG_INLINE Moments moments_of(Sums s, double centre) {
  const double shift = s.first / (s.positives > 0 ? s.positives : 1.0);
  return {s.zeros, s.positives, centre + shift, larger(s.second - shift * s.first, 0.0)};
}

// A component's log-weight. Without any rows, all K are equal.
PYIG_INLINE double log_share(double count, double total, int64_t K) {
  return std::log(total > 0 ? count / total : 1.0 / double(K));
}

struct Normal {
  double mean, std;
};

// A unit that never fires has its maximum at γ = -∞. Here it fires once in 1e23 rows.
constexpr double kLowestGamma = -10;
constexpr int kNewtonSteps = 100;

// The search for γ = mean / std: the best guess, inside a bracket.
struct Search {
  double gamma, low, high;
};

// The objective of one unit: its statistics, and the prior's  strength · (log τ - v τ² / 2 + rate · log Φ(γ)).
struct Objective {
  Moments seen;
  double strength, spread, firings, floor;  // spread = strength · v, firings = strength · rate

  PYIG_INLINE Objective(Moments m, const Update& update, int64_t d, bool rectified)
      : seen(m),
        strength(update.strength),
        spread(update.strength * update.variance[d]),
        firings(rectified ? update.strength * update.rate[d] : 0.0),
        floor(larger(larger(update.min_std, 0x1p-52 * std::fabs(m.mean)), 2 / kLargest<double>)) {}

  PYIG_INLINE double count() const { return seen.zeros + seen.positives; }

  // The maximum when every value is known: the whole update for the Gaussian family.
  PYIG_INLINE Normal complete(Moments all) const {
    return {all.mean, larger(std::sqrt((all.scatter + spread) / (all.positives + strength)), floor)};
  }

  // The paper's update: zeros, and the prior's firings, are filled in with their expectations.
  PYIG_INLINE Normal filled_in(Normal now) const {
    const double gamma = now.mean / now.std, variance = now.std * now.std;
    const Tails tails(gamma);
    const Censored below(tails, gamma), above(tails, -gamma);
    const Moments zeros{0, seen.zeros, now.std * below.mean, seen.zeros * variance * below.variance};
    const Moments fired{0, firings, -now.std * above.mean, firings * variance * above.variance};
    return complete(merge(merge(seen, zeros), fired));
  }

  // The best τ = 1 / std at this γ, and the first two derivatives in γ of the positives' part of the objective.
  struct Profile {
    double tau, slope, curvature;
  };
  PYIG_INLINE Profile profile(double gamma) const {
    const double n = seen.positives, m = seen.mean, A = seen.scatter + spread, B = n + strength;
    const double Q = A + n * m * m, pull = gamma * n * m, root = std::sqrt(pull * pull + 4 * B * Q);
    const double free = (gamma > 0 ? pull + root : 2 * B) / (gamma > 0 ? 2 * Q : root - pull);
    const bool floored = !(free * floor < 1);
    const double tau = floored ? 1 / floor : free, inverse = 1 / (tau * root);
    // n (τm - γ) cancels far from zero. At the best τ it equals (B - Aτ²) / (mτ), which does not.
    const bool far = !floored & (gamma > 8) & (m * tau > 4);
    return {tau, far ? (B - A * tau * tau) / (m * tau) : n * (tau * m - gamma),
            floored ? -n : -n * (A * tau * tau + B) * inverse};
  }

  // Starts from the probit of the firing rate (Abramowitz and Stegun 26.2.22), or, for a unit that is nearly
  // always on, from its plain mean and deviation.
  PYIG_INLINE Search start() const {
    const double rate = (seen.positives + firings) / (count() + firings);
    const double t = std::sqrt(-2 * logarithm(larger(smaller(rate, 1 - rate), 1e-30)));
    const double z = t - (2.30753 + 0.27061 * t) / horner(t, 0.04481, 0.99229, 1.0);
    const Normal plain = complete(merge(seen, {0, seen.zeros, 0, 0}));
    const double guess = rate > 0.9 ? plain.mean / plain.std : rate > 0.5 ? z : -z;
    return {larger(guess, kLowestGamma), kLowestGamma - 1, kInfinity};
  }

  // One Newton step on the concave profile. A step that leaves the bracket bisects it instead.
  PYIG_INLINE Search step(Search s) const {
    const Tails tails(s.gamma);
    const Censored below(tails, s.gamma), above(tails, -s.gamma);
    const Profile p = profile(s.gamma);
    const double slope = p.slope - seen.zeros * below.hazard + firings * above.hazard;
    const double curvature = p.curvature + seen.zeros * below.hazard * below.mean + firings * above.hazard * above.mean;
    const double low = slope > 0 ? s.gamma : s.low, high = slope > 0 ? s.high : s.gamma;
    const double next = s.gamma - slope / smaller(curvature, -1e-300);
    const double kept =
        ((next >= low) & (next <= high)) ? next : 0.5 * (low + smaller(high, 2 * std::fabs(low) + 1e30));
    return {larger(kept, kLowestGamma), low, high};
  }

  // Newton's error after a step this small is about its square.
  static PYIG_INLINE bool moved(double from, double to) { return std::fabs(to - from) > 3e-4 + 1e-5 * std::fabs(to); }

  PYIG_INLINE Normal finish(double gamma, Normal now) const {
    const double std = seen.positives + strength > 0 ? 1 / profile(gamma).tau : larger(now.std, floor);
    return {gamma * std, std};
  }

  // NaN for bad statistics, a bad prior or bad parameters: this is how the M-step reports them.
  template <bool Rectified>
  PYIG_INLINE double log_prior(Normal at) const {
    const double tau = 1 / at.std, gamma = at.mean * tau;
    const double least = smaller(smaller(smaller(seen.zeros, seen.positives), smaller(seen.scatter, spread)), firings);
    const bool good = (least >= 0) & (tau > 0) & (std::fabs(count() + seen.mean + seen.scatter + gamma) < kInfinity);
    const double value = good ? strength * logarithm(tau) - 0.5 * spread * tau * tau : NAN;
    if constexpr (Rectified) return value + firings * Tails(gamma).log_cdf(gamma);
    return value;
  }
};

// Writes unit i, which is its component's d-th, as momentum leaves it, and gives its log prior. One firing moves a
// rare unit far, and going on could turn it on for good. So a rectified unit stays if its deviation jumped by a tenth.
template <bool Rectified>
PYIG_INLINE double extrapolate_unit(const Components& now, const Momentum& before, const Update& update, int64_t i,
                                    int64_t d, double* mean, double* std) {
  const Objective objective({}, update, d, Rectified);
  const double ratio = now.std[i] / before.std[i];
  const double share = Rectified && larger(ratio, 1 / ratio) > 1.1052 ? 0.0 : before.share;
  const Normal ahead{now.mean[i] + share * (now.mean[i] - before.mean[i]),
                     larger(now.std[i] * (1 + share * (smaller(larger(ratio, 0.5), 2.0) - 1)), objective.floor)};
  mean[i] = ahead.mean, std[i] = ahead.std;
  return objective.log_prior<Rectified>(ahead);
}

}  // namespace pyig
