// From a tile of rows to its live pairs: each (row, component) that scores within a margin of the row's best.
#pragma once

#include <optional>

#include "cpu/buckets.h"
#include "cpu/screen.h"
#include "cpu/sparse.h"

namespace pyig {

inline Parts parts_for(const Context& context, const Matrix& x, int64_t K) {
  return count_parts(context, x.rows, 50 + x.cols * (K + 16) / 32.0);
}

// A mixture's tables for arithmetic in T, built on first use and kept with the mixture.
template <class T>
struct Tables {
  const Exact<T>& exact;
  const Screen* screen;  // null where screening would not pay
  // Few calls need this table, so it waits for the first tile that does. Null for too few rows.
  std::function<const Sparse&()> sparse;

  static Tables of(const Context& context, Mixture& mixture, int64_t rows, bool may_screen) {
    struct Kept {
      std::optional<Exact<T>> exact;
      std::optional<Screen> screen;
      std::optional<Sparse> sparse;
    };
    const std::lock_guard held(mixture.lock);
    if (!mixture.packed) mixture.packed = std::make_shared<std::array<std::shared_ptr<void>, 2>>();
    auto& slot = (*static_cast<std::array<std::shared_ptr<void>, 2>*>(mixture.packed.get()))[sizeof(T) == 8];
    if (!slot) slot = std::make_shared<Kept>();
    Kept& kept = *static_cast<Kept*>(slot.get());
    if (!kept.exact) kept.exact.emplace(context, mixture);
    // The screen holds its scales in float32, and costs about as much to build as 100 rows do to score.
    const bool screening =
        may_screen && rows >= 128 && kept.exact->valid && Screen::suits(mixture.K, mixture.D) && kept.exact->moderate;
    if (screening && !kept.screen) kept.screen.emplace(context, mixture, *kept.exact);
    Tables tables{*kept.exact, screening ? &*kept.screen : nullptr, nullptr};
    if (rows >= std::min<int64_t>(512, 16 * mixture.D))
      tables.sparse = [&]() -> const Sparse& {
        const std::lock_guard held(mixture.lock);
        return kept.sparse ? *kept.sparse : kept.sparse.emplace(mixture);
      };
    return tables;
  }
};

// exp(x) for x <= 0, to its own precision, and 0 for a posterior that is not live.
PYIG_INLINE double live_exp(double x) { return x < -kLiveMargin ? 0 : exponential(x); }
PYIG_INLINE float live_exp(float x) {  // a mask, since GCC carries a choice on into all that follows
  return bits_as<float>(bits_as<uint32_t>(short_exponential<uint32_t>(x)) & -uint32_t(x >= -float(kLiveMargin)));
}

template <class T>
class Scorer {
 public:
  // The pairs come in no particular order, and may include some that are not live.
  int64_t pairs = 0;
  Buffer<int32_t> row, component;
  Buffer<double> score;
  Buffer<T> odds;  // against the row's best
  double best[kTileRows];
  Buffer<double> all;  // [component * kScoreStride + row]

  Scorer(const Tables<T>& tables, double margin)
      : row(capacity(tables)),
        component(capacity(tables)),
        score(capacity(tables)),
        odds(capacity(tables)),
        exact_(tables.exact),
        sparse_(tables.sparse),
        margin_(margin) {
    if (tables.screen) bounds_.emplace(*tables.screen);
  }

  // Finds each row's best score, and the pairs. False if it left all scores in `all` instead, because too many live.
  bool find(const Tile<T>& x) {
    if (bounds_ && --rest_ < 0) {
      if (exact_.rectified ? screen<true>(x) : screen<false>(x)) return true;
      rest_ = 16;  // where clusters overlap, the next tiles will be no better
    }
    score_all(x);
    return keep_live(x.rows);
  }

  // Writes out[row * K + k]. False if it left all scores in `all` instead.
  template <class Out>
  bool write_all(const Tile<T>& x, Out* out) {
    if constexpr (sizeof(T) == 4)
      if (suits_sparse(x, true)) return sparse_().write_all(exact_, x, room(), out), true;
    return score_all(x), false;
  }

  // Finds each pair's odds, exp(score - best), and each row's sum of those.
  void exponentiate_pairs(int rows, double* total) {
    const double* s = score;
    T* e = odds;
    int32_t* r = row;
    const int64_t n = round_up(pairs, kInts), quarter = n / 4;
    for (int64_t p = 0; p < pairs; p++) e[p] = T(s[p] - best[r[p]]);
    for (int64_t p = pairs; p < n; p++) e[p] = -2 * T(kLiveMargin), r[p] = 0;
    PYIG_VECTORISE for (int64_t p = 0; p < n; p++) e[p] = live_exp(e[p]);
    std::fill_n(total, rows, 0.0);
    for (int64_t p = 0; p < quarter; p++)  // neighbours often share a row, and would wait for each other
      PYIG_UNROLL for (int j = 0; j < 4; j++) total[r[p + j * quarter]] += e[p + j * quarter];
  }

  // The same for all scores, written to out[k * stride + row].
  void exponentiate_all(int rows, double* total, T* out, int64_t stride) const {
    std::fill_n(total, rows, 0.0);
    for (int64_t k = 0; k < exact_.K; k++, out += stride) {
      const double* s = all + k * kScoreStride;
      PYIG_VECTORISE for (int i = 0; i < rows; i++) total[i] += out[i] = live_exp(T(s[i] - best[i]));
    }
  }

 private:
  static constexpr double kMisled = 64;  // nats
  const Exact<T>& exact_;
  const std::function<const Sparse&()>& sparse_;
  double margin_;
  std::optional<Screen::Bounds> bounds_;
  int64_t rest_ = 0;

  static int64_t capacity(const Tables<T>& tables) { return tables.exact.K * kTileRows + kInts; }

  double* room() { return all ? all : all = Buffer<double>(exact_.K * kScoreStride); }

  bool suits_sparse(const Tile<float>& x, bool by_row) const {
    return sparse_ && Sparse::suits(x, exact_.K, exact_.rectified, by_row) && sparse_().few_are_far();
  }

  void score_all(const Tile<T>& x) {
    if constexpr (sizeof(T) == 4)
      if (suits_sparse(x, false)) return sparse_().score_all(exact_, x, room());
    exact_.rectified ? exact_.template score_all<true>(x, room()) : exact_.template score_all<false>(x, room());
  }

  // Each step is its own loop over the tile, so that no row waits for its own result.
  // False when too many components survive for scoring them one by one.
  template <bool Rectified>
  bool screen(const Tile<T>& x) {
    Screen::Bounds& bounds = *bounds_;
    bounds.compute(x);
    int32_t *r = row, *k = component;
    double* s = score;
    for (int i = 0; i < x.rows; i++) r[i] = i, k[i] = bounds.favourite(i);
    std::fill_n(best, x.rows, -kInfinity);
    const auto score_pairs = [&](int64_t begin, int64_t end) {
      const auto pair = [=](int64_t p) { return std::pair(x.row(r[p]), int64_t{k[p]}); };
      exact_.template score<Rectified>(begin, end, pair, [=, this](int64_t p, double score) {
        s[p] = score, best[r[p]] = larger(best[r[p]], score);
      });
    };
    score_pairs(0, x.rows);
    // A narrow component is screened as a wider one, and may be the favourite of rows that it fits badly.
    int64_t first = x.rows;
    for (int i = 0; i < x.rows; i++)
      if (bounds.dismiss(i, k[i], best[i], kMisled))
        r[first] = i, k[first] = bounds.favourite(i), first += k[first] != k[i];
    score_pairs(x.rows, first);
    const int64_t n = first + bounds.reaching(x.rows, best, margin_, first, r, k, k + first);
    if (n > x.rows * (1 + exact_.K / 4)) return false;
    PYIG_VECTORISE for (int64_t p = first; p < n; p++) r[p] = k[p] >> 16, k[p] &= 0xffff;
    score_pairs(first, n);
    pairs = n;
    return true;
  }

  bool keep_live(int rows) {
    constexpr int W = kLanes<double>;
    const int64_t K = exact_.K;
    const double* scores = all;
    std::fill_n(best, kTileRows, -kInfinity);
    for (int64_t k = 0; k < K; k++)
      PYIG_VECTORISE for (int i = 0; i < rows; i++) best[i] = larger(best[i], scores[k * kScoreStride + i]);
    const auto live = [&](int64_t k, int i) {
      const double* s = scores + k * kScoreStride + i;
      const unsigned mask =
          at_most(load(best + i) - margin_, load(s)) | at_most(load(best + i + W) - margin_, load(s + W)) << W;
      return rows - i < kInts ? mask & ((1u << (rows - i)) - 1) : mask;
    };
    int64_t n = 0;
    for (int64_t k = 0; k < K; k++) n += __builtin_popcount(live(k, 0));  // the first rows speak for the tile
    if (crowded(n, std::min(rows, kInts), K, exact_.width / kLanes<T>)) return false;
    int32_t *r = row, *component_of = component;
    double* s = score;
    n = 0;
    for (int64_t k = 0; k < K; k++) {
      const int64_t first = n;
      for (int i = 0; i < rows; i += kInts) n += compress_range(r + n, i, live(k, i));
      for (int64_t p = first; p < n; p++) component_of[p] = int32_t(k), s[p] = scores[k * kScoreStride + r[p]];
    }
    pairs = n;
    return true;
  }
};

}  // namespace pyig
