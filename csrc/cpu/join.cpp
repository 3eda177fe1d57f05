// The last step of the start: greedy joining of clusters, in which each choice waits for the one before.
#include <numeric>
#include <queue>

#include "common/ops.h"
#include "common/update.h"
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

  Clusters(Stats stats, double least_variance)
      : stats_(stats), least_(least_variance), usual_(stats.D, 0.0), costs_(stats.K), grown_(stats.K), into_(stats.K) {
    const int64_t K = stats.K, D = stats.D;
    const double share = 1 / (std::reduce(stats.count, stats.count + K) + 1e-9);
    for (int64_t k = 0; k < K; k++)
      for (int64_t d = 0; d < D; d++) usual_[d] += share * stats.get(k * D + d).scatter;
    const double floor = std::max(1e-6 * std::reduce(usual_.begin(), usual_.end()) / D, 1e-200);
    for (double& variance : usual_) variance += floor;
    for (int64_t k = 0; k < K; k++) into_[k] = k, update_cost(k);
  }

  // The cluster that now holds cluster k.
  int64_t holder(int64_t k) {
    while (into_[k] != k) k = into_[k] = into_[into_[k]];
    return k;
  }

  Pair pair(int64_t a, int64_t b) const {
    const double joined = cost(stats_.count[a] + stats_.count[b], [&](int64_t d) { return both(a, b, d); });
    return {joined - costs_[a] - costs_[b], std::min(a, b), std::max(a, b), joins};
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
  const double least_;
  std::vector<double> usual_, costs_;  // one row of the usual variance is added to each cluster, as the prior will
  std::vector<int64_t> grown_, into_;

  PYIG_INLINE Moments both(int64_t a, int64_t b, int64_t d) const {
    return merge(stats_.get(a * stats_.D + d), stats_.get(b * stats_.D + d));
  }

  void update_cost(int64_t k) {
    costs_[k] = cost(stats_.count[k], [&](int64_t d) { return stats_.get(k * stats_.D + d); });
  }

  // The negative log-likelihood of n rows under their own Gaussian and weight, but for what all clusterings share.
  template <class Unit>
  double cost(double n, Unit unit) const {
    double logs[64] = {};
    for (int64_t first = 0; first < stats_.D; first += 64) {
      const int width = int(std::min<int64_t>(64, stats_.D - first));
      const double *usual = usual_.data() + first, share = 1 / (n + 1), least = least_;
      PYIG_VECTORISE for (int i = 0; i < width; i++) logs[i] +=
          logarithm(larger((unit(first + i).scatter + usual[i]) * share, least));
    }
    return (n + 1) / 2 * std::reduce(logs, logs + 64) - n * std::log(n + 1e-300);
  }
};

}  // namespace

// A pair's loss is found anew only when it comes to the top, if one of the two has grown since.
void join_clusters(Stats stats, const int64_t* neighbours, int64_t each, double least_variance, int64_t joins,
                   bool* kept) {
  Clusters clusters(stats, least_variance);
  std::vector<std::pair<int64_t, int64_t>> links;
  for (int64_t i = 0; i < stats.K * each; i++) links.push_back(std::minmax({i / each, neighbours[i]}));
  std::ranges::sort(links);
  links.erase(std::unique(links.begin(), links.end()), links.end());
  std::priority_queue<Pair> pairs;
  for (const auto& [a, b] : links) pairs.push(clusters.pair(a, b));
  while (clusters.joins < joins && !pairs.empty()) {
    const Pair best = pairs.top();
    pairs.pop();
    const int64_t a = clusters.holder(best.a), b = clusters.holder(best.b);
    if (a != b) clusters.is_current(best) ? clusters.join(a, b) : pairs.push(clusters.pair(a, b));
  }
  for (int64_t k = 0; k < stats.K; k++) kept[k] = clusters.holder(k) == k;
}

}  // namespace pyig
