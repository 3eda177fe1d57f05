// The prior that the start's clusters suggest.
#include <numeric>

#include "common/ops.h"
#include "common/special.h"
#include "cpu/simd.h"

namespace pyig {
namespace {

double mean_of(const double* values, int64_t n) { return std::reduce(values, values + n) / double(n); }

// The mean square of a cluster's distance from the first, for each unit.
double separation(const Stats stats) {
  const auto level = [&](int64_t i) { return stats.get(i).positives > 0 ? stats.get(i).mean : 0.0; };
  double sum = 0, terms = 0;
  for (int64_t k = 0, first = -1; k < stats.K; k++) {
    if (!(stats.count[k] > 0)) continue;
    if (first < 0) first = k;
    for (int64_t d = 0; d < stats.D; d++) sum += std::pow(level(k * stats.D + d) - level(first * stats.D + d), 2);
    terms += double(stats.D);
  }
  return sum / terms;
}

}  // namespace

bool suggest_prior(const Stats stats, double rounding, double* variance, double* rate) {
  const int64_t D = stats.D;
  const double n = std::reduce(stats.count, stats.count + stats.K), share = 1 / n;
  if (!(n > 0)) return false;
  std::fill_n(variance, D, 0.0), std::fill_n(rate, D, 0.0);
  double size = 0;
  for (int64_t k = 0; k < stats.K; k++) {
    const double inverse = 1 / larger(stats.count[k], 1e-300);
#pragma omp simd reduction(+ : size)
    for (int64_t d = 0; d < D; d++) {
      const Moments m = stats.get(k * D + d);
      const double squares = m.mean * m.mean * m.positives, scatter = m.scatter + squares * (m.zeros * inverse);
      variance[d] += scatter < rounding * squares ? 0.0 : share * scatter;
      rate[d] += share * m.positives, size += share * squares / double(D);
    }
  }
  // A unit that is constant, but for rounding, or that rarely fires says nothing of its scale.
  const auto known = [=](int64_t d) {
    return std::sqrt(variance[d]) > 2 / kLargest<double> && rate[d] >= smaller(0.01, 30 / n);
  };
  std::vector<double> scales;
  for (int64_t d = 0; d < D; d++)
    if (known(d)) scales.push_back(variance[d]);
  double usual;
  if (scales.empty()) {  // every row sits on its centre
    usual = 1e-6 * separation(stats) + mean_of(variance, D);
    usual = usual > rounding * size ? usual : size > 0 ? 1e-6 * size : 1.0;
  } else {
    const auto median = scales.begin() + (scales.size() - 1) / 2;
    std::ranges::nth_element(scales, median), usual = *median;
  }
  for (int64_t d = 0; d < D; d++) variance[d] = known(d) ? variance[d] : usual, rate[d] += 1e-3;
  return true;
}

}  // namespace pyig
