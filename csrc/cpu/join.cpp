// The last step of the start: greedy joining of clusters, in which each choice waits for the one before.
#include <numeric>
#include <queue>

#include "common/ops.h"
#include "common/update.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace pyig {
namespace {

struct Pair {
  double loss;
  int64_t a, b, joins;  // `joins` were made before the loss was found

  bool operator<(const Pair& other) const { return loss > other.loss; }
};

class Clusters {
 public:
  int64_t joins = 0;

  Clusters(const Context& context, Stats stats, bool rectified, const double* usual, double least_variance)
      : stats_(stats),
        rectified_(rectified),
        usual_(usual),
        least_(least_variance),
        empty_(cost(0, [](int64_t) { return Moments{}; })),
        costs_(stats.K),
        grown_(stats.K),
        into_(stats.K) {
    std::iota(into_.begin(), into_.end(), 0);
    each(context, stats.K, [this](int64_t k) { update_cost(k); });
  }

  // Calls f for each of n indices, at about one cost() each.
  template <class F>
  void each(const Context& context, int64_t n, F f) const {
    parallel(count_parts(context, n, 10.0 * stats_.D), n, [&](Part part) {
      for (int64_t i = part.begin; i < part.end; i++) f(i);
      return true;
    });
  }

  // The cluster that now holds cluster k.
  int64_t holder(int64_t k) {
    while (into_[k] != k) k = into_[k] = into_[into_[k]];
    return k;
  }

  // A wide cluster loses little by taking one more, and would take all. So a loss counts for more in a large one.
  Pair pair(int64_t a, int64_t b) const {
    const double n = stats_.count[a] + stats_.count[b];
    const double loss = cost(n, [&](int64_t d) { return both(a, b, d); }) + empty_ - costs_[a] - costs_[b];
    return {loss * std::sqrt(std::sqrt(n + 1)), std::min(a, b), std::max(a, b), joins};
  }

  bool is_current(const Pair& p) const { return std::max(grown_[p.a], grown_[p.b]) <= p.joins; }

  void join(int64_t a, int64_t b) {
    PYIG_VECTORISE for (int64_t d = 0; d < stats_.D; d++) stats_.set(a * stats_.D + d, both(a, b, d));
    stats_.count[a] += stats_.count[b];
    update_cost(a);
    into_[b] = a, grown_[a] = grown_[b] = ++joins;
  }

 private:
  const Stats stats_;
  const bool rectified_;
  const double* usual_;  // one row of this variance is added to each cluster, as the prior will
  const double least_, empty_;
  std::vector<double> costs_;
  std::vector<int64_t> grown_, into_;

  PYIG_INLINE Moments both(int64_t a, int64_t b, int64_t d) const {
    return merge(stats_.get(a * stats_.D + d), stats_.get(b * stats_.D + d));
  }

  void update_cost(int64_t k) {
    costs_[k] = cost(stats_.count[k], [&](int64_t d) { return stats_.get(k * stats_.D + d); });
  }

  // The negative log-likelihood of n rows under their own weight and units, but for what all clusterings share.
  // A rectified unit is taken to fire by chance, and then to be normal, which has a closed form. But
  // one normal must give its zeros too, so it is at least as wide as their gap from the rest implies.
  template <class Unit>
  double cost(double n, Unit unit) const {
    double sums[64] = {};
    with_flag(rectified_, [&](auto rectified) {
      for (int64_t first = 0; first < stats_.D; first += 64) {
        const int width = int(std::min<int64_t>(64, stats_.D - first));
        const double *usual = usual_ + first, share = 1 / (n + 1), least = least_;
        PYIG_VECTORISE for (int i = 0; i < width; i++) {
          const Moments m = unit(first + i);
          const double rows = rectified ? m.positives + 1 : n + 1;
          const double scatter =
              rectified ? larger(m.scatter, m.mean * m.mean * m.positives * m.zeros * share) : m.scatter;
          sums[i] += rows / 2 * logarithm(larger((scatter + usual[i]) / rows, least));
          if constexpr (rectified)
            sums[i] -=
                m.positives * logarithm((m.positives + 0.5) * share) + m.zeros * logarithm((m.zeros + 0.5) * share);
        }
      }
    });
    return std::reduce(sums, sums + 64) - n * std::log(n + 1e-300);
  }
};

}  // namespace

// A pair's loss is found anew only when it comes to the top, if one of the two has grown since.
void join_clusters(const Context& context, Stats stats, bool rectified, const double* usual, double least_variance,
                   const int64_t* neighbours, int64_t each, int64_t joins, bool* kept) {
  Clusters clusters(context, stats, rectified, usual, least_variance);
  std::vector<std::pair<int64_t, int64_t>> links;
  for (int64_t i = 0; i < stats.K * each; i++) links.push_back(std::minmax({i / each, neighbours[i]}));
  std::ranges::sort(links);
  links.erase(std::unique(links.begin(), links.end()), links.end());
  std::vector<Pair> first(links.size());
  clusters.each(context, links.size(), [&](int64_t i) { first[i] = clusters.pair(links[i].first, links[i].second); });
  std::priority_queue pairs(first.begin(), first.end());
  while (clusters.joins < joins && !pairs.empty()) {
    const Pair best = pairs.top();
    pairs.pop();
    const int64_t a = clusters.holder(best.a), b = clusters.holder(best.b);
    if (a != b) clusters.is_current(best) ? clusters.join(a, b) : pairs.push(clusters.pair(a, b));
  }
  for (int64_t k = 0; k < stats.K; k++) kept[k] = clusters.holder(k) == k;
  for (int64_t row = 0, to = 0; row < 4 * stats.K; row++)
    if (kept[row % stats.K])
      memmove(stats.moments + to++ * stats.D, stats.moments + row * stats.D, stats.D * sizeof(double));
}

}  // namespace pyig
