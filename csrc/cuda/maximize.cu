// The M-step and momentum, from common/update.h.
#include "common/update.h"
#include "cuda/launch.cuh"

namespace pyig {
namespace {

PYIG_DEVICE Normal solve(const Objective& objective, Normal now, bool rectified, bool exact) {
  if (!rectified) return objective.complete(objective.seen);
  if (!exact) return objective.filled_in(now);
  Search search = objective.start();
  for (int step = 0; step < kNewtonSteps; step++) {
    const double before = search.gamma;
    search = objective.step(search);
    if (!Objective::moved(before, search.gamma)) break;
  }
  return objective.finish(search.gamma, now);
}

// A block takes one component, so that it can sum the log prior, and a thread runs one unit's Newton steps.
__global__ void __launch_bounds__(kThreads) maximize_units(const Stats stats, const Components now, const Update update,
                                                           double* mean, double* std, double* log_prior) {
  const int64_t k = blockIdx.x;
  double sum = 0;
  for (int64_t d = threadIdx.x; d < stats.D; d += kThreads) {
    const int64_t i = k * stats.D + d;
    const Objective objective(stats.get(i), update, d, now.rectified);
    Normal best{now.mean[i], now.std[i]};
    if (stats.count[k] > 0) best = solve(objective, best, now.rectified, update.exact);
    if (stats.count[k] != stats.count[k]) best = {not_a_number(), not_a_number()};  // an E-step met a bad value
    mean[i] = best.mean, std[i] = best.std;
    sum += now.rectified ? objective.log_prior<true>(best) : objective.log_prior<false>(best);
  }
  sum = across_block(sum, Add{});
  if (threadIdx.x == 0) log_prior[k] = sum;
}

// One block.
__global__ void __launch_bounds__(kThreads) finish(const Stats stats, const double* log_priors, const Maximum out) {
  double total = 0, log_prior = 0;
  for (int64_t k = threadIdx.x; k < stats.K; k += kThreads) total += stats.count[k], log_prior += log_priors[k];
  total = across_block(total, Add{}), log_prior = across_block(log_prior, Add{});
  for (int64_t k = threadIdx.x; k < stats.K; k += kThreads)
    out.log_weight[k] = log_share(stats.count[k], total, stats.K);
  if (threadIdx.x == 0) *out.log_prior = log_prior;
}

// A block takes one component.
template <bool Rectified>
__global__ void __launch_bounds__(kThreads)
    extrapolate_units(const Components now, const Momentum momentum, const Update update, double* mean, double* std,
                      double* log_prior) {
  double sum = 0;
  for (int64_t d = threadIdx.x; d < now.D; d += kThreads)
    sum += extrapolate_unit<Rectified>(now, momentum, update, blockIdx.x * now.D + d, d, mean, std);
  sum = across_block(sum, Add{});
  if (threadIdx.x == 0) log_prior[blockIdx.x] = sum;
}

}  // namespace

bool maximize(const Context& context, Mixture& current, Stats stats, Update update, Maximum out) {
  Launcher launch(context);
  double* log_priors = launch.scratch<double>(stats.K);
  launch(maximize_units, {stats.K, kThreads, kReductionBytes}, stats, Components(current), update, out.mean, out.std,
         log_priors);
  launch(finish, {1, kThreads, kReductionBytes}, stats, log_priors, out);
  return true;
}

void extrapolate(const Context& context, Components now, Momentum momentum, Update update, double* mean, double* std,
                 double* log_prior) {
  const Launcher launch(context);
  launch(now.rectified ? extrapolate_units<true> : extrapolate_units<false>, {now.K, kThreads, kReductionBytes}, now,
         momentum, update, mean, std, log_prior);
}

}  // namespace pyig
