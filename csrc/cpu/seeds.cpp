// The first step of the start: greedy k-means++. Candidates are drawn and measured for several seeds at once, which is
// many times faster than one pass over the rows for each.
#include <random>

#include "common/ops.h"
#include "common/special.h"
#include "cpu/simd.h"

namespace pyig {
namespace {

constexpr int kMostAtOnce = 32;
constexpr double kFarthest = 1e30;  // sums of distances must fit float32

class Search {
 public:
  Search(int64_t N, const double* weight)
      : N_(N), weight_(weight, weight + N), nearest_(N, float(kFarthest)), edges_(N) {}

  // Each row's chance is its weight times its distance from the seeds.
  void draw(std::mt19937_64& random, int n, int64_t* rows) {
    double sum = 0;
    for (int64_t i = 0; i < N_; i++) edges_[i] = sum += double(weight_[i]) * nearest_[i] + 1e-300;
    for (int c = 0; c < n; c++)
      rows[c] = std::lower_bound(edges_.begin(), edges_.end() - 1, sum * (0x1p-64 * double(random()))) - edges_.begin();
  }

  // Takes the distances that measure(c, out) writes, for n candidates.
  template <class F>
  void measure(int n, F measure) {
    distances_.resize(n * N_);
    for (int c = 0; c < n; c++) measure(c, of(c));
  }

  // Writes the candidates that bring the rows nearest, and gives how many. One that lies close to a better one is
  // passed over, which keeps two seeds out of one cluster.
  int choose(const int64_t* rows, int most, int64_t* seeds) {
    const float *weight = weight_.data(), *nearest = nearest_.data();
    std::vector<std::pair<float, int>> ranks;
    for (int c = 0; c * N_ < int64_t(distances_.size()); c++) {
      const float* distance = of(c);
      float left = 0;
#pragma omp simd reduction(+ : left)
      for (int64_t i = 0; i < N_; i++) left += weight[i] * smaller(distance[i], nearest[i]);
      ranks.emplace_back(left, c);
    }
    std::ranges::sort(ranks);
    std::vector<const float*> best;
    for (const auto& [_, c] : ranks) {
      const auto close = [&, row = rows[c]](const float* distance) { return distance[row] < nearest[row] / 2; };
      if (int(best.size()) < most && std::ranges::none_of(best, close)) *seeds++ = rows[c], best.push_back(of(c));
    }
    for (const float* distance : best)
      std::transform(distance, distance + N_, nearest, nearest_.begin(),
                     [](float a, float b) { return smaller(a, b); });
    return int(best.size());
  }

 private:
  const int64_t N_;
  std::vector<float> weight_, nearest_, distances_;  // (N), (N) and (candidates, N)
  std::vector<double> edges_;

  float* of(int c) { return distances_.data() + c * N_; }
};

// NaN counts as far: a later step reports the bad value.
PYIG_INLINE float bounded(double distance) { return float(distance < kFarthest ? distance : kFarthest); }

void measure_directly(const Matrix& units, int64_t row, float* out) {
  const int64_t N = units.cols;
  std::vector<double> squares(N);
  double* sum = squares.data();
  for (int64_t d = 0; d < units.rows; d++) {
    const double *unit = static_cast<const double*>(units.data) + d * N, own = unit[row];
    PYIG_VECTORISE for (int64_t i = 0; i < N; i++) sum[i] += (unit[i] - own) * (unit[i] - own);
  }
  PYIG_VECTORISE for (int64_t i = 0; i < N; i++) out[i] = bounded(sum[i]);
}

}  // namespace

void far_apart(Matrix units, const Ruler& ruler, const double* weight, uint64_t chance, int64_t K, int64_t* seeds) {
  const int64_t N = units.cols;
  Search search(N, weight);
  std::mt19937_64 random(chance);
  for (int64_t found = 0; found < K;) {
    const int most = int(std::min<int64_t>({K - found, 1 + found / 2, kMostAtOnce})), n = found ? 2 * most + 2 : 1;
    std::vector<int64_t> rows(n);
    search.draw(random, n, rows.data());
    const Matrix given = ruler ? ruler(rows) : Matrix{};
    search.measure(n, [&](int c, float* out) {
      if (!ruler) return measure_directly(units, rows[c], out);
      const float* distance = static_cast<const float*>(given.data) + c * given.row_stride;
      for (int64_t i = 0; i < N; i++) out[i] = bounded(std::fabs(distance[i * given.col_stride]));
    });
    found += search.choose(rows.data(), most, seeds + found);
  }
}

}  // namespace pyig
