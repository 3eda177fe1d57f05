// log_prob, assign and the statistics. Each thread takes a tile of rows through all components, so the N × K
// scores never reach memory unless they are the result.
#include <numeric>

#include "cpu/scorer.h"

namespace pyig {
namespace {

int parts_for(const Context& context, const Matrix& x, int64_t K) {
  return count_parts(context, x.rows, 50 + x.cols * (K + 16) / 32.0);
}

// Calls visit(scorer, tile, first row) for each tile, on many threads.
template <class Visit>
bool score_tiles(const Context& context, Mixture& mixture, const Matrix& x, double margin, Visit visit) {
  return in_least_precision(fits_float(x.dtype), [&]<class T>(T) {
    const auto tables = Tables<T>::of(context, mixture, x.rows, margin < kInfinity);
    return tables.exact.valid && parallel(parts_for(context, x, mixture.K), x.rows, [&](Part part) {
             Reader<T> reader(x, kTileRows);
             Scorer<T> scorer(tables, margin);
             return each_tile(part, [&](int64_t begin, int rows) {
               const Tile<T> tile = reader.read(begin, rows);
               return tile.valid(mixture.rectified) && (visit(scorer, tile, begin), true);
             });
           });
  });
}

// Merges a group into its components' statistics.
template <class T, class Group>
void absorb(const Stats stats, const Group& group) {
  constexpr bool Rectified = Group::kRectified;
  constexpr int W = kLanes<T>;
  const int n = group.n;
  for (int field = 0; field < 4; field++) group.prefetch_next(stats.moments + field * stats.K * stats.D, stats.D);
  typename Group::Blocks blocks;
  const auto each = [&](auto f) { group.each(blocks, stats.D, f); };
  const auto shift = [](const auto& block, int i, double weight) {
    const T count = Rectified ? block.positives[i] : T(weight);
    return block.first[i] / (count > 0 ? count : 1);
  };
  each([&](auto& block, int64_t at, double) {
    store(block.centre + (n - 1) / W * W, Vec<T>{});
    PYIG_VECTORISE for (int i = 0; i < n; i++) block.centre[i] = T(stats.get(at + i).mean);
    if constexpr (Group::kComponents > 1)  // the first one's centre serves if it lies within two deviations
      PYIG_VECTORISE for (int i = 0; i < n; i++) {
        const T first = blocks[0].centre[i], own = block.centre[i];
        const double gap = own - first;
        block.centre[i] = gap * gap * stats.get(at + i).positives > 4 * stats.get(at + i).scatter ? own : first;
      }
  });
  group.sum(blocks, 0, n);
  // The running mean is a poor centre when it rests on few rows. Then the squares cancel, and those units are
  // summed again about their own mean. A constant unit's roundings all fall one way, so it may need that twice.
  bool again = true;
  for (int turn = 0; turn < 2 && std::exchange(again, false); turn++) {
    T cancelled[Group::kUnits];
    std::fill_n(cancelled, round_up(n, W), T(0));
    each([&](auto& block, int64_t at, double weight) {
      PYIG_VECTORISE for (int i = 0; i < n; i++) {
        const T between = block.first[i] * shift(block, i, weight);
        cancelled[i] += between > 4 * (block.second[i] - between + T(stats.get(at + i).scatter)) ? T(1) : T(0);
      }
    });
    for (int begin = 0, end = 0; begin < n; begin = end += W) {
      while (end < n && nonzero(load(cancelled + end))) end += W;
      if (begin == end) continue;
      each([&](auto& block, int64_t, double weight) {
        PYIG_VECTORISE for (int i = begin; i < end; i++) block.centre[i] += shift(block, i, weight);
      });
      group.sum(blocks, begin, end), again = true;
    }
  }
  each([=](const auto& block, int64_t at, double weight) {
    PYIG_VECTORISE for (int i = 0; i < n; i++) stats.set(
        at + i, merge(stats.get(at + i), moments_of(block.template at<Rectified>(i, weight), block.centre[i])));
  });
  for (int c = 0; c < group.components && group.unit == 0; c++) stats.count[group.k + c] += group.totals[c];
}

// Calls fill(buckets, part) on each thread, and merges what the threads gathered into `out`.
template <class T, class Fill>
bool gather_stats(const Context& context, int parts, const Matrix& x, bool rectified, const Stats out, Fill fill) {
  const int64_t K = out.K, size = 4 * K * out.D;
  const Buffer<double> spare((parts - 1) * (K + size));
  will_fill(out.moments, size);
  const auto stats_of = [&](int part) {
    return part ? Stats{spare + (part - 1) * (K + size), spare + (part - 1) * (K + size) + K, K, out.D} : out;
  };
  const bool ok = parallel(parts, x.rows, [&](Part part) {
    const Stats stats = stats_of(part.index);
    std::fill_n(stats.count, K, 0.0);
    std::fill_n(stats.moments, size, 0.0);
    const auto drain = [=](const auto& group) { absorb<T>(stats, group); };
    Buckets<T, decltype(drain)> buckets(x, K, rectified, drain);
    return fill(buckets, part) && (buckets.drain_all(), true);
  });
  for (int part = 1; ok && part < parts; part++) merge_stats(context, out, stats_of(part), out);
  return ok;
}

// A softmax's weights reach down to float32's least. Those are summed at so many times their size, or their products
// would be lost. The first rows speak for all.
double boost_for(const Matrix& weights) {
  Reader<float> reader(weights, kTileRows);
  const Tile<float> first = reader.read(0, int(std::min<int64_t>(kTileRows, weights.rows)));
  int tiny = 0;
  for (int i = 0; i < first.rows; i++)
    PYIG_VECTORISE for (int64_t k = 0; k < first.width; k++) tiny |= (first.row(i)[k] > 0) & (first.row(i)[k] < 1e-20f);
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

bool log_prob(const Context& context, Mixture& mixture, Matrix x, double margin, Matrix out) {
  will_fill(out);
  return score_tiles(context, mixture, x, margin, [&](auto& scorer, const auto& tile, int64_t begin) {
    with_output(out, [&](auto* data) {
      const int64_t K = out.cols;
      data += begin * K;
      if (margin == kInfinity) {
        scorer.score_all(tile);
      } else if (scorer.find(tile)) {
        std::fill_n(data, tile.rows * K, -kInfinity);
        for (int64_t p = 0; p < scorer.pairs; p++) {
          const double score = scorer.score[p], least = scorer.best[scorer.row[p]] - margin;
          data[scorer.row[p] * K + scorer.component[p]] = score < least ? -kInfinity : score;
        }
        return;
      }
      constexpr int kBand = 64, W = kLanes<double>;  // a few cache lines of each of W rows at a time
      for (int row = 0; row < tile.rows; row += W)
        for (int64_t k = 0; k < K; k += kBand) {
          const int n = int(std::min<int64_t>(kBand, K - k));
          double band[W][kBand];
          Tile<double>{scorer.all + k * kScoreStride + row, kScoreStride, W, n}.transpose_into(band[0], kBand);
          for (int i = 0; i < std::min(W, tile.rows - row); i++) copy_row(band[i], n, data + (row + i) * K + k);
        }
    });
  });
}

bool assign(const Context& context, Mixture& mixture, Matrix x, int64_t* index, double* log_likelihood) {
  return score_tiles(context, mixture, x, kLiveMargin, [&]<class T>(Scorer<T>& scorer, Tile<T> tile, int64_t begin) {
    const int64_t K = mixture.K;
    int64_t* winner = index + begin;
    double total[kTileRows];
    std::fill_n(winner, tile.rows, K);
    if (scorer.find(tile)) {
      for (int64_t p = 0; p < scorer.pairs; p++) {
        const int i = scorer.row[p];
        winner[i] = smaller<int64_t>(winner[i], scorer.component[p] + (scorer.score[p] != scorer.best[i]) * K);
      }
      scorer.exponentiate_pairs(tile.rows, total);
    } else {
      for (int64_t k = K - 1; k >= 0; k--) {
        const double* score = scorer.all + k * kScoreStride;
        PYIG_VECTORISE for (int i = 0; i < tile.rows; i++) winner[i] = score[i] == scorer.best[i] ? k : winner[i];
      }
      T unused[kTileRows];
      scorer.exponentiate_all(tile.rows, total, unused, 0);
    }
    PYIG_VECTORISE for (int i = 0; i < tile.rows; i++) log_likelihood[begin + i] = scorer.best[i] + logarithm(total[i]);
  });
}

bool mixture_stats(const Context& context, Mixture& mixture, Matrix x, const double* row_weight, Stats out,
                   double* log_likelihood) {
  return in_least_precision(fits_float(x.dtype), [&]<class T>(T) {
    const auto tables = Tables<T>::of(context, mixture, x.rows, true);
    if (!tables.exact.valid) return false;
    const int parts = parts_for(context, x, mixture.K);
    std::vector<double> sums(parts);
    const bool ok = gather_stats<T>(context, parts, x, mixture.rectified, out, [&](auto& buckets, Part part) {
      Scorer<T> scorer(tables, kLiveMargin);
      return each_tile(part, [&](int64_t begin, int rows) {
        const Tile<T> tile = buckets.read(begin, rows);
        if (!tile.valid(mixture.rectified)) return false;
        double total[kTileRows], sum = 0;
        T* dense = scorer.find(tile) ? nullptr : buckets.enqueue(tile);
        dense ? scorer.exponentiate_all(rows, total, dense, kQueueStride) : scorer.exponentiate_pairs(rows, total);
        double weight[kTileRows];
        row_weight ? std::copy_n(row_weight + begin, rows, weight) : std::fill_n(weight, rows, 1.0);
        T share[kTileRows];
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < rows; i++) {
          sum += weight[i] * (scorer.best[i] + logarithm(total[i]));
          share[i] = T(weight[i] / total[i]);
        }
        sums[part.index] += sum;
        for (int64_t k = 0; dense && k < mixture.K; k++)
          PYIG_VECTORISE for (int i = 0; i < rows; i++) dense[k * kQueueStride + i] *= share[i];
        const auto posterior = [&, row = &*scorer.row, odds = &*scorer.odds](int64_t p) {
          return odds[p] * share[row[p]];
        };
        if (!dense) buckets.add(scorer.pairs, scorer.row, scorer.component, posterior);
        return true;
      });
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

}  // namespace pyig
