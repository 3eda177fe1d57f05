// log_prob and assign. Each thread takes a tile of rows through all components, so the N × K
// scores never reach memory unless they are the result.
#include "cpu/scorer.h"

namespace pyig {
namespace {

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

}  // namespace

bool log_prob(const Context& context, Mixture& mixture, Matrix x, double margin, Matrix out) {
  will_fill(out);
  return score_tiles(context, mixture, x, margin, [&](auto& scorer, const auto& tile, int64_t begin) {
    with_output(out, [&](auto* data) {
      const int64_t K = out.cols;
      data += begin * K;
      if (margin == kInfinity) {
        if (scorer.write_all(tile, data)) return;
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

}  // namespace pyig
