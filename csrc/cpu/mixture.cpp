// log_prob, assign and the statistics. Each thread takes a tile of rows through all components, so the N × K
// scores never reach memory unless they are the result.
#include <numeric>

#include "cpu/buckets.h"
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
    const auto tables = Tables<T>::of(context, mixture, margin < kInfinity ? x.rows : 0);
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

// Merges a bucket into component k's statistics.
template <bool Rectified, class T>
void absorb(const Stats stats, int64_t k, const Bucket<T>& bucket) {
  const double weight = bucket.weight();
  stats.count[k] += weight;
  typename Bucket<T>::Block block{};
  for (int64_t unit = 0; unit < stats.D; unit += Bucket<T>::kUnits) {
    const int n = int(std::min<int64_t>(Bucket<T>::kUnits, stats.D - unit));
    const int64_t at = k * stats.D + unit;
    PYIG_VECTORISE for (int i = 0; i < n; i++) block.centre[i] = T(stats.get(at + i).mean);
    bucket.template sum<Rectified>(unit, n, block);
    // The running mean is a poor centre when it rests on few rows. Then the squares cancel, and the block is
    // summed again about its own mean.
    int cancelled = 0;
#pragma omp simd reduction(+ : cancelled)
    for (int i = 0; i < n; i++) {
      const T count = Rectified ? block.positives[i] : T(weight);
      const T between = block.first[i] * (block.first[i] / (count > 0 ? count : 1));
      cancelled += between > 32 * (block.second[i] - between + T(stats.get(at + i).scatter));
    }
    if (cancelled) {
      PYIG_VECTORISE for (int i = 0; i < n; i++) {
        const T count = Rectified ? block.positives[i] : T(weight);
        block.centre[i] += block.first[i] / (count > 0 ? count : 1);
      }
      bucket.template sum<Rectified>(unit, n, block);
    }
    PYIG_VECTORISE for (int i = 0; i < n; i++) stats.set(
        at + i, merge(stats.get(at + i), moments_of(block.template at<Rectified>(i, weight), block.centre[i])));
  }
}

// Calls fill(buckets, part) on each thread, and merges what the threads gathered into `out`.
template <class T, class Fill>
bool gather_stats(const Context& context, int parts, const Matrix& x, bool rectified, const Stats out, Fill fill) {
  const int64_t K = out.K, size = 4 * K * out.D;
  const Buffer<double> spare((parts - 1) * (K + size));
  const auto stats_of = [&](int part) {
    return part ? Stats{spare + (part - 1) * (K + size), spare + (part - 1) * (K + size) + K, K, out.D} : out;
  };
  const bool ok = parallel(parts, x.rows, [&](Part part) {
    const Stats stats = stats_of(part.index);
    std::fill_n(stats.count, K, 0.0);
    std::fill_n(stats.moments, size, 0.0);
    const auto drain = [=](int64_t k, const Bucket<T>& bucket) {
      rectified ? absorb<true>(stats, k, bucket) : absorb<false>(stats, k, bucket);
    };
    Buckets<T, decltype(drain)> buckets(x, K, drain);
    return fill(buckets, part) && (buckets.drain_all(), true);
  });
  for (int part = 1; ok && part < parts; part++) merge_stats(context, out, stats_of(part), out);
  return ok;
}

}  // namespace

bool log_prob(const Context& context, Mixture& mixture, Matrix x, double margin, Matrix out) {
  return score_tiles(context, mixture, x, margin, [&](auto& scorer, const auto& tile, int64_t begin) {
    with_output(out, [&](auto* data) {
      const int64_t K = out.cols;
      data += begin * K;
      if (margin < kInfinity) {
        scorer.find(tile);
        std::fill_n(data, tile.rows * K, -kInfinity);
        for (int64_t p = 0; p < scorer.pairs; p++) data[scorer.row[p] * K + scorer.component[p]] = scorer.score[p];
      } else {
        const double* all = scorer.score_all(tile);
        for (int64_t first = 0; first < K; first += 16)
          for (int i = 0; i < tile.rows; i++)
            for (int64_t k = first; k < std::min(first + 16, K); k++) data[i * K + k] = all[k * kTileRows + i];
      }
    });
  });
}

bool assign(const Context& context, Mixture& mixture, Matrix x, int64_t* index, double* log_likelihood) {
  return score_tiles(context, mixture, x, kLiveMargin, [&](auto& scorer, const auto& tile, int64_t begin) {
    scorer.find(tile);
    int64_t* winner = index + begin;
    std::fill_n(winner, tile.rows, mixture.K);
    for (int64_t p = 0; p < scorer.pairs; p++) {
      const int i = scorer.row[p];
      winner[i] = smaller<int64_t>(winner[i], scorer.component[p] + (scorer.score[p] != scorer.best[i]) * mixture.K);
    }
    double total[kTileRows];
    scorer.exponentiate(tile.rows, total, log_likelihood + begin);
  });
}

bool mixture_stats(const Context& context, Mixture& mixture, Matrix x, const double* row_weight, Stats out,
                   double* log_likelihood) {
  return in_least_precision(fits_float(x.dtype), [&]<class T>(T) {
    const auto tables = Tables<T>::of(context, mixture, x.rows);
    if (!tables.exact.valid) return false;
    const int parts = parts_for(context, x, mixture.K);
    std::vector<double> sums(parts);
    const double least = std::exp(-kLiveMargin);
    const bool ok = gather_stats<T>(context, parts, x, mixture.rectified, out, [&](auto& buckets, Part part) {
      Scorer<T> scorer(tables, kLiveMargin);
      return each_tile(part, [&](int64_t begin, int rows) {
        const Tile<T> tile = buckets.read(begin, rows);
        if (!tile.valid(mixture.rectified)) return false;
        scorer.find(tile);
        double share[kTileRows], row_score[kTileRows], sum = 0;
        scorer.exponentiate(rows, share, row_score);
        for (int i = 0; i < rows; i++) {
          const double weight = row_weight ? row_weight[begin + i] : 1.0;
          sum += weight * row_score[i];
          share[i] = weight / share[i];
        }
        sums[part.index] += sum;
        for (int64_t p = 0; p < scorer.pairs; p++) {
          const int i = scorer.row[p];
          buckets.add(scorer.component[p], tile.row(i), T(scorer.score[p] * share[i]), scorer.score[p] >= least);
        }
        return true;
      });
    });
    *log_likelihood = std::accumulate(sums.begin(), sums.end(), 0.0);
    return ok;
  });
}

bool weighted_stats(const Context& context, Matrix x, Matrix weights, bool rectified, Stats out) {
  return in_least_precision(fits_float(x.dtype) && fits_float(weights.dtype), [&]<class T>(T) {
    return gather_stats<T>(context, parts_for(context, x, out.K), x, rectified, out, [&](auto& buckets, Part part) {
      Reader<T> reader(weights, kTileRows);
      return each_tile(part, [&](int64_t begin, int rows) {
        const Tile<T> tile = buckets.read(begin, rows), weight = reader.read(begin, rows);
        return tile.valid(rectified) && weight.valid(true) && (buckets.add_all(tile, weight), true);
      });
    });
  });
}

}  // namespace pyig
