// The M-step, and momentum: plain loops over common/update.h, which the compiler vectorises.
#include <numeric>

#include "common/update.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace pyig {
namespace {

constexpr int kUnits = 64;  // Newton's method runs until all of these have settled

template <bool Rectified>
double maximize_units(const Stats stats, const Components now, const Update update, int64_t k, int64_t unit,
                      double* mean, double* std) {
  const int n = int(std::min<int64_t>(kUnits, stats.D - unit));
  const int64_t at = k * stats.D + unit;
  const auto objective = [=](int i) __attribute__((always_inline)) {
    return Objective(stats.get(at + i), update, unit + i, Rectified);
  };
  const auto solve = [=](auto solution) __attribute__((always_inline)) {
    PYIG_VECTORISE for (int i = 0; i < n; i++) {
      const Normal best = solution(objective(i), Normal{now.mean[at + i], now.std[at + i]}, i);
      mean[at + i] = best.mean, std[at + i] = best.std;
    }
  };
  if (!(stats.count[k] > 0)) {
    solve([](const Objective&, Normal old, int) { return old; });
  } else if (!Rectified) {
    solve([](const Objective& o, Normal, int) { return o.complete(o.seen); });
  } else if (!update.exact) {
    solve([](const Objective& o, Normal old, int) { return o.filled_in(old); });
  } else {
    double gamma[kUnits], low[kUnits], high[kUnits];
    int64_t moving = 1;
    PYIG_VECTORISE for (int i = 0; i < n; i++) {
      const Search s = objective(i).start();
      gamma[i] = s.gamma, low[i] = s.low, high[i] = s.high;
    }
    for (int step = 0; step < kNewtonSteps && moving; step++) {
      moving = 0;
      PYIG_VECTORISE for (int i = 0; i < n; i++) {
        const Search s = objective(i).step({gamma[i], low[i], high[i]});
        moving |= Objective::moved(gamma[i], s.gamma) ? int64_t{1} : 0;
        gamma[i] = s.gamma, low[i] = s.low, high[i] = s.high;
      }
    }
    solve([&](const Objective& o, Normal old, int i) { return o.finish(gamma[i], old); });
  }
  double terms[kUnits];
  PYIG_VECTORISE for (int i = 0; i < n; i++) {
    terms[i] = objective(i).template log_prior<Rectified>({mean[at + i], std[at + i]});
  }
  return std::reduce(terms, terms + n);
}

}  // namespace

bool maximize(const Context& context, Mixture& current, Stats stats, Update update, Maximum out) {
  const auto units = current.rectified ? maximize_units<true> : maximize_units<false>;
  const double total = std::reduce(stats.count, stats.count + stats.K);
  std::vector<double> log_priors(stats.K);
  parallel(count_parts(context, stats.K, stats.D * (current.rectified ? 60 : 6)), stats.K, [&](Part part) {
    for (int64_t k = part.begin; k < part.end; k++) {
      out.log_weight[k] = log_share(stats.count[k], total, stats.K);
      for (int64_t unit = 0; unit < stats.D; unit += kUnits)
        log_priors[k] += units(stats, current, update, k, unit, out.mean, out.std);
    }
    return true;
  });
  *out.log_prior = std::reduce(log_priors.begin(), log_priors.end());
  return std::isfinite(*out.log_prior + total);
}

void extrapolate(const Context& context, Components now, Momentum momentum, Update update, double* mean, double* std,
                 double* log_prior) {
  parallel(count_parts(context, now.K, now.D * (now.rectified ? 20 : 6)), now.K, [=](Part part) {
    with_flag(now.rectified, [&](auto rectified) {
      for (int64_t k = part.begin; k < part.end; k++) {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t d = 0; d < now.D; d++)
          sum += extrapolate_unit<rectified>(now, momentum, update, k * now.D + d, d, mean, std);
        log_prior[k] = sum;
      }
    });
    return true;
  });
}

}  // namespace pyig
