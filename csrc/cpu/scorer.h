// From a tile of rows to its live pairs: each (row, component) that scores within a margin of the row's best.
#pragma once

#include <optional>

#include "cpu/screen.h"

namespace pyig {

// A mixture's tables for arithmetic in T, built on first use and kept with the mixture.
template <class T>
struct Tables {
  const Exact<T>& exact;
  const Screen* screen;  // null where screening would not pay

  static Tables of(const Context& context, Mixture& mixture, int64_t rows_to_screen) {
    struct Kept {
      std::optional<Exact<T>> exact;
      std::optional<Screen> screen;
    };
    const std::lock_guard held(mixture.lock);
    if (!mixture.packed) mixture.packed = std::make_shared<std::array<std::shared_ptr<void>, 2>>();
    auto& slot = (*static_cast<std::array<std::shared_ptr<void>, 2>*>(mixture.packed.get()))[sizeof(T) == 8];
    if (!slot) slot = std::make_shared<Kept>();
    Kept& kept = *static_cast<Kept*>(slot.get());
    if (!kept.exact) kept.exact.emplace(context, mixture);
    // The screen holds its scales in float32, and costs about as much to build as 100 rows do to score.
    const bool screening =
        rows_to_screen >= 128 && kept.exact->valid && Screen::suits(mixture.K, mixture.D) && kept.exact->moderate;
    if (screening && !kept.screen) kept.screen.emplace(context, mixture, *kept.exact);
    return {*kept.exact, screening ? &*kept.screen : nullptr};
  }
};

template <class T>
class Scorer {
 public:
  // The pairs come in no particular order, and may include some that are not live.
  int64_t pairs = 0;
  Buffer<int32_t> row, component;
  Buffer<double> score;
  double best[kTileRows];

  Scorer(const Tables<T>& tables, double margin)
      : row(capacity(tables)),
        component(capacity(tables)),
        score(capacity(tables)),
        exact_(tables.exact),
        margin_(margin) {
    if (tables.screen) bounds_.emplace(*tables.screen);
  }

  void find(const Tile<T>& x) {
    with_flag(exact_.rectified, [&](auto rectified) {
      if (bounds_ && --rest_ < 0) {
        if (screen<rectified>(x)) return;
        rest_ = 16;  // where clusters overlap, the next tiles will be no better
      }
      keep_live(x.rows, score_all(x));
    });
  }

  // All scores, as [component * kTileRows + row].
  const double* score_all(const Tile<T>& x) {
    if (!all_) all_ = Buffer<double>(exact_.K * kTileRows);
    exact_.rectified ? exact_.template score_all<true>(x, all_) : exact_.template score_all<false>(x, all_);
    return all_;
  }

  // Turns each pair's score into exp(score - best), and gives each row's sum of those and its log-likelihood.
  void exponentiate(int rows, double* total, double* log_likelihood) {
    double* s = score;
    const int32_t* r = row;
    const int64_t n = pairs;
    for (int64_t p = 0; p < n; p++) s[p] -= best[r[p]];
    PYIG_VECTORISE for (int64_t p = 0; p < n; p++) s[p] = exponential(s[p]);
    std::fill_n(total, rows, 0.0);
    for (int64_t p = 0; p < n; p++) total[r[p]] += s[p];
    PYIG_VECTORISE for (int i = 0; i < rows; i++) log_likelihood[i] = best[i] + logarithm(total[i]);
  }

 private:
  const Exact<T>& exact_;
  double margin_;
  std::optional<Screen::Bounds> bounds_;
  Buffer<double> all_;
  int64_t rest_ = 0;

  static int64_t capacity(const Tables<T>& tables) { return tables.exact.K * kTileRows + kInts; }

  // Each step is its own loop over the tile, so that no row waits for its own result.
  // False when too many components survive for scoring them one by one.
  template <bool Rectified>
  bool screen(const Tile<T>& x) {
    Screen::Bounds& bounds = *bounds_;
    bounds.compute(x);
    int32_t *r = row, *k = component;
    double* s = score;
    for (int i = 0; i < x.rows; i++) r[i] = i, k[i] = bounds.favourite(i);
    for (int i = 0; i < x.rows; i++) best[i] = s[i] = exact_.template score<Rectified>(x.row(i), k[i]);
    int64_t n = x.rows;
    for (int i = 0; i < x.rows; i++) {
      const int found = bounds.reaching(i, best[i] - margin_, k[i], k + n);
      int j = 0;
      do store(r + n + j, splat<int32_t>(i));
      while ((j += kInts) < found);
      n += found;
    }
    if (n > x.rows * (1 + exact_.K / 4)) return false;
    for (int64_t p = x.rows; p < n; p++) {
      s[p] = exact_.template score<Rectified>(x.row(r[p]), k[p]);
      best[r[p]] = larger(best[r[p]], s[p]);
    }
    pairs = n;
    return true;
  }

  void keep_live(int rows, const double* all) {
    constexpr int W = kLanes<double>;
    const int64_t K = exact_.K;
    std::fill_n(best, kTileRows, -kInfinity);
    for (int64_t k = 0; k < K; k++)
      PYIG_VECTORISE for (int i = 0; i < rows; i++) best[i] = larger(best[i], all[k * kTileRows + i]);
    int32_t *r = row, *component_of = component;
    double* s = score;
    int64_t n = 0;
    for (int64_t k = 0; k < K; k++, all += kTileRows) {
      const int64_t first = n;
      for (int i = 0; i < rows; i += kInts) {
        const unsigned live = at_most(load(best + i) - margin_, load(all + i)) |
                              at_most(load(best + i + W) - margin_, load(all + i + W)) << W;
        n += compress(r + n, iota() + i, rows - i < kInts ? live & ((1u << (rows - i)) - 1) : live);
      }
      for (int64_t p = first; p < n; p++) component_of[p] = int32_t(k), s[p] = all[r[p]];
    }
    pairs = n;
  }
};

}  // namespace pyig
