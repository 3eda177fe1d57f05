// mixture_stats, weighted_stats and merge_stats. Posteriors go from a tile's scores straight into the buckets.
#include <numeric>
#include <span>

#include "cpu/gather.h"
#include "cpu/scorer.h"

namespace pyig {
namespace {

// Takes one thread's posteriors as Buckets do, and keeps them for the buckets of all threads.
template <class T>
class Posteriors {
 public:
  static constexpr int kWeightStride = kTileRows + kInts;

  Posteriors(const Matrix& x, int64_t K) : reader_(x, kTileRows), K_(K) {}

  Tile<T> read(int64_t begin, int rows) {
    tiles_.push_back({begin, rows, {}, {}, Buffer<T>()});
    return reader_.read(begin, rows);
  }

  template <class Weight>
  void add(int64_t n, const int32_t* row, const int32_t* component, Weight weight_of) {
    Kept& tile = tiles_.back();
    tile.row.assign(row, row + n), tile.component.assign(component, component + n), tile.weight = Buffer<T>(n);
    for (int64_t p = 0; p < n; p++) tile.weight[p] = weight_of(p);
  }

  T* enqueue(const Tile<T>&) { return tiles_.back().weight = Buffer<T>(K_ * kWeightStride); }

  template <class Buckets>
  void pass_on(Buckets& buckets) const {
    for (const Kept& tile : tiles_) {
      const Tile<T> x = buckets.read(tile.begin, tile.rows);
      buckets.add(tile.row.size(), tile.row.data(), tile.component.data(), [&](int64_t p) { return tile.weight[p]; });
      T* dense = tile.row.empty() ? buckets.enqueue(x) : nullptr;
      for (int64_t k = 0; dense && k < K_; k++)
        copy_row(tile.weight + k * kWeightStride, x.rows, dense + k * Buckets::kWeightStride);
    }
  }

 private:
  struct Kept {
    int64_t begin;
    int rows;
    std::vector<int32_t> row, component;  // empty if all weights are kept
    Buffer<T> weight;
  };
  Reader<T> reader_;
  int64_t K_;
  std::vector<Kept> tiles_;
};

// Gives some rows' weighted posteriors to `buckets`, and adds up their log-likelihood. False for a bad value.
template <class T, class Buckets>
bool weigh(const Tables<T>& tables, Part part, const double* row_weight, Buckets& buckets, double& log_likelihood) {
  constexpr int kStride = Buckets::kWeightStride;
  Scorer<T> scorer(tables, kLiveMargin);
  return each_tile(part, [&](int64_t begin, int rows) {
    const Tile<T> tile = buckets.read(begin, rows);
    if (!tile.valid(tables.exact.rectified)) return false;
    double total[kTileRows], sum = 0;
    T* dense = scorer.find(tile) ? nullptr : buckets.enqueue(tile);
    dense ? scorer.exponentiate_all(rows, total, dense, kStride) : scorer.exponentiate_pairs(rows, total);
    double weight[kTileRows];
    row_weight ? std::copy_n(row_weight + begin, rows, weight) : std::fill_n(weight, rows, 1.0);
    T share[kTileRows];
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < rows; i++) {
      sum += weight[i] * (scorer.best[i] + logarithm(total[i]));
      share[i] = T(weight[i] / total[i]);
    }
    log_likelihood += sum;
    for (int64_t k = 0; dense && k < tables.exact.K; k++)
      PYIG_VECTORISE for (int i = 0; i < rows; i++) dense[k * kStride + i] *= share[i];
    const auto posterior = [&, row = &*scorer.row, odds = &*scorer.odds](int64_t p) { return odds[p] * share[row[p]]; };
    if (!dense) buckets.add(scorer.pairs, scorer.row, scorer.component, posterior);
    return true;
  });
}

// A softmax's weights reach down to float32's least. Those are summed at so many times their size, or their products
// would be lost. The first rows speak for all.
double boost_for(const Matrix& weights) {
  Reader<float> reader(weights, kTileRows);
  const Tile<float> first = reader.read(0, int(std::min<int64_t>(kTileRows, weights.rows)));
  int tiny = 0;
  for (int i = 0; i < first.rows; i++)
    for (const float weight : std::span(first.row(i), first.width)) tiny |= (weight > 0) & (weight < 1e-20f);
  return tiny && first.within(0, 2) ? 0x1p90 : 1;
}

// Takes the boost off again. False if float32 overflowed, or may have lost some unit's squares or weighted ones.
bool settle(const Stats stats, bool rectified, double boost) {
  // A row loses under float32's least value, and weighs at least `boost` times that.
  const double shrink = 1 / boost, rounding = boost > 1 ? 1e5 * shrink : 1e300;
  double doubts = 0;
#pragma omp simd reduction(+ : doubts)
  for (int64_t i = 0; i < stats.K * stats.D; i++) {
    const Moments m = stats.get(i);
    const double size = m.scatter + 1e-12 * m.positives * m.mean * m.mean;
    const bool any = (m.positives > 0) & (rectified | (m.mean != 0) | (m.positives < 1e-9));
    const bool products = size < smaller(1e-34, rounding * m.positives);
    const bool squares = size < smaller(1e-34, 1e-17 * std::fabs(m.mean)) * m.positives;
    doubts += ((any & (products | squares)) | !(size + m.zeros + m.mean < kInfinity)) ? 1.0 : 0.0;
    stats.set(i, {m.zeros * shrink, m.positives * shrink, m.mean, m.scatter * shrink});
  }
  for (int64_t k = 0; k < stats.K; k++) stats.count[k] *= shrink;
  return doubts == 0;
}

}  // namespace

bool mixture_stats(const Context& context, Mixture& mixture, Matrix x, const double* row_weight, Stats out,
                   double* log_likelihood) {
  return in_least_precision(fits_float(x.dtype), [&]<class T>(T) {
    const auto tables = Tables<T>::of(context, mixture, x.rows, true);
    if (!tables.exact.valid) return false;
    const Parts parts = parts_for(context, x, mixture.K);
    std::vector<double> sums(parts);
    const auto fill = [&](auto& buckets, Part part) {
      return weigh(tables, part, row_weight, buckets, sums[part.index]);
    };
    std::vector<Posteriors<T>> kept;
    for (int part = 0; part < parts && shares_units(parts, x, out.K); part++) kept.emplace_back(x, out.K);
    const bool ok =
        (kept.empty() || parallel(parts, x.rows, [&](Part part) { return fill(kept[part.index], part); })) &&
        gather_stats<T>(context, parts, x, mixture.rectified, out, [&](auto& buckets, Part part) {
          for (const Posteriors<T>& some : kept) some.pass_on(buckets);
          return !kept.empty() || fill(buckets, part);
        });
    *log_likelihood = std::accumulate(sums.begin(), sums.end(), 0.0);
    return ok;
  });
}

bool weighted_stats(const Context& context, Matrix x, Matrix weights, bool rectified, Stats out) {
  return in_least_precision(fits_float(x.dtype) && fits_float(weights.dtype), [&]<class T>(T) {
    const T boost = T(sizeof(T) == 4 ? boost_for(weights) : 1);
    const auto fill = [&](auto& buckets, Part part) {
      Reader<T> reader(weights, kTileRows, boost);
      return each_tile(part, [&](int64_t begin, int rows) {
        const Tile<T> tile = buckets.read(begin, rows), weight = reader.read(begin, rows);
        return tile.valid(rectified) && weight.within(0, boost * T(kLargest<T>)) &&
               (buckets.add_all(tile, weight), true);
      });
    };
    return gather_stats<T>(context, parts_for(context, x, out.K), x, rectified, out, fill) &&
           (sizeof(T) == 8 || settle(out, rectified, boost));
  });
}

void merge_stats(const Context& context, Stats a, Stats b, Stats out) { merge_all(context, a, {b}, out); }

}  // namespace pyig
