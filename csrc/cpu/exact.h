// Exact log-likelihoods: of one row under one component, and of a tile of rows under all of them.
#pragma once

#include <atomic>
#include <numeric>

#include "common/unit.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pyig {

// Costs are summed in T over this many units of a lane, and then in float64. One running float32 sum would
// miss the tolerance at a few thousand units.
constexpr int kUnitsPerSum = 64;

// Nats that a component's typical row may add and take away again. Their roundings stay inside the tolerance.
constexpr double kMostCancelled = 500;

constexpr int kScoreStride = kTileRows + 8;  // not a power of two, which would crowd one cache set

// How much of a Unit a component needs. Each form serves those before it, and costs more.
enum Form : uint8_t {
  kPlain,     // the toll is always for firing, and the means are all in `low`
  kTwoSided,  // some units nearly always fire, and their tolls would cancel
  kFar,       // the means lie so many deviations from zero that they must be taken off before scaling
};

template <class T>
class Exact {
 public:
  const int64_t K, D, width;
  const bool rectified;
  bool valid;                         // every parameter is in T's range
  std::atomic<bool> moderate = true;  // and far inside float32's

  Exact(const Context& context, const Components& c)
      : K(c.K),
        D(c.D),
        width(round_up(D, kInts)),
        rectified(c.rectified),
        table_(K * kFields * width),
        peak_(K),
        form_(K),
        every_(K) {
    std::iota(every_.begin(), every_.end(), 0);
    valid = parallel(count_parts(context, K, D * 8), K, [&](Part part) {
      bool ok = true;
      for (int64_t k = part.begin; k < part.end; k++) ok &= rectified ? pack<true>(c, k) : pack<false>(c, k);
      return ok;
    });
    valid &= *std::max_element(c.log_weight, c.log_weight + K) > -kInfinity;
  }

  // log_weight - Σ base: a row's score is this, less the costs of its units.
  double peak(int64_t k) const { return peak_[k]; }

  // One unit, or one vector of units, by what `get` makes of a pointer. The component's form must be F or below.
  template <Form F = kFar, class Get>
  PYIG_INLINE auto unit(int64_t k, int64_t d, Get get) const {
    using V = decltype(get(table_));
    const T* p = table_ + k * kFields * width + d;
    const V scale = get(p), toll = get(p + 2 * width);
    const V off = F == kPlain ? V{} : scale > 0 ? toll : V{};
    return Unit<V>{F == kFar ? get(p + 3 * width) : V{}, scale, get(p + width), toll - off, off};
  }

  // Calls give(p, score) for each p in [begin, end), where pair(p) is a row and a component. Lanes run over units, and
  // four pairs go side by side, so that none waits for its own sum.
  template <bool Rectified, class Pair, class Give>
  PYIG_INLINE void score(int64_t begin, int64_t end, Pair pair, Give give) const {
    for (int64_t p = begin; p < end; p += 4) {
      const T* x[4];
      int64_t k[4];
      Form form = kPlain;
      PYIG_UNROLL for (int j = 0; j < 4; j++) std::tie(x[j], k[j]) = pair(std::min(p + j, end - 1)),
                                                             form = std::max(form, form_[k[j]]);
      double costs[4] = {};
      with_form<Rectified>(form, [&](auto F) __attribute__((always_inline)) { add_costs<Rectified, F>(x, k, costs); });
      PYIG_UNROLL for (int j = 0; j < 4; j++) give(std::min(p + j, end - 1), peak_[k[j]] - costs[j]);
    }
  }

  // Writes scores[k * kScoreStride + row]. Lanes run over rows, so any K and D fill them, and each parameter that
  // is loaded serves several vectors.
  template <bool Rectified>
  void score_all(const Tile<T>& x, double* scores) const {
    score_some<Rectified>(x, every_, scores);
  }

  template <bool Rectified>
  void score_some(const Tile<T>& x, const std::vector<int32_t>& components, double* scores) const {
    if (x.rows < kLanes<T> / 2) {
      for (int i = 0; i < x.rows; i++)
        score<Rectified>(
            0, components.size(), [&](int64_t p) { return std::pair(x.row(i), int64_t{components[p]}); },
            [&](int64_t p, double score) { scores[components[p] * kScoreStride + i] = score; });
      return;
    }
    for (int first = 0; first < x.rows; first += kStrip * kLanes<T>)
      with_count<kStrip>(ceil_div(x.rows - first, kLanes<T>),
                         [&]<int V>() { score_strip<Rectified, V>(x, first, components, scores + first); });
  }

 private:
  static constexpr int kFields = 4, kStrip = kRegisters / 4;
  // (K, 4, width): scale, low, toll and mean. Scale and low are negated where the toll is for firing.
  Buffer<T> table_;
  Buffer<double> peak_;
  Buffer<Form> form_;
  std::vector<int32_t> every_;

  template <bool Rectified, class F>
  static PYIG_INLINE void with_form(Form form, F f) {
    if (form == kPlain) return f(std::integral_constant<Form, kPlain>{});
    if constexpr (Rectified)
      if (form == kTwoSided) return f(std::integral_constant<Form, kTwoSided>{});
    f(std::integral_constant<Form, kFar>{});
  }

  template <bool Rectified, Form F>
  PYIG_INLINE void add_costs(const T* const* x, const int64_t* k, double* costs) const {
    constexpr int W = kLanes<T>, kStep = kUnitsPerSum * W / 4;
    for (int64_t first = 0; first < width; first += kStep) {
      Vec<T> sum[4] = {};
      for (int64_t d = first; d < std::min(first + kStep, width); d += W)
        PYIG_UNROLL for (int j = 0; j < 4; j++) sum[j] =
            unit<F>(k[j], d, load<T>).template add_cost<Rectified>(sum[j], load(x[j] + d));
      const auto totals = sums_of_four(sum);
      PYIG_UNROLL for (int j = 0; j < 4; j++) costs[j] += totals[j];
    }
  }

  template <bool Rectified>
  bool pack(const Components& c, int64_t k) {
    const int64_t w = width, n = D;
    T* out = table_ + k * kFields * w;
    for (int field = 0; field < kFields; field++) std::fill_n(out + field * w + n, w - n, T(0));
    const double *mean = c.mean + k * n, *std = c.std + k * n;
    double base = 0, faults = 0, extremes = 0, offsets = 0, tolls = 0;
#pragma omp simd reduction(+ : base, faults, extremes, offsets, tolls)
    for (int64_t d = 0; d < n; d++) {
      const UnitTerms terms = unit_terms<Rectified>(mean[d], std[d]);
      const T scale = T((mean[d] > 0 ? kSqrtHalf : -kSqrtHalf) / std[d]);
      const double offset = mean[d] * scale;
      out[d] = scale, out[w + d] = T(offset), out[2 * w + d] = T(terms.toll), out[3 * w + d] = 0;
      offsets += offset * offset;
      tolls += mean[d] > 0 ? std::fabs(terms.toll) : 0.0;
      base += terms.base;
      faults += unit_in_range<T>(mean[d], std[d]) ? 0.0 : 1.0;
      extremes += ((std::fabs(mean[d]) < 1e20) & (std[d] < 1e20) & (std[d] > 1e-20)) ? 0.0 : 1.0;
    }
    if (extremes > 0) moderate = false;
    // Below this, rounding the offsets moves a typical row's score by under 1.5e-4 nats, and mostly by far less.
    form_[k] = !(offsets < std::min(1e7 / n, 4e4)) ? kFar : tolls < kMostCancelled ? kPlain : kTwoSided;
    if (Rectified && form_[k] == kPlain) {
#pragma omp simd reduction(+ : base)
      for (int64_t d = 0; d < n; d++) {
        const T sign = out[d] > 0 ? -1 : 1;
        base += out[d] > 0 ? out[2 * w + d] : 0;
        out[d] *= sign, out[w + d] *= sign, out[2 * w + d] *= sign;
      }
    }
    if (form_[k] == kFar) PYIG_VECTORISE for (int64_t d = 0; d < n; d++) {
        out[3 * w + d] = T(mean[d]), out[w + d] = T((mean[d] - double(T(mean[d]))) * out[d]);
      }
    peak_[k] = c.log_weight[k] - base;
    return faults == 0 && c.log_weight[k] < kInfinity;
  }

  template <bool Rectified, int Vectors>
  void score_strip(const Tile<T>& x, int first_row, const std::vector<int32_t>& components, double* scores) const {
    constexpr int W = kLanes<T>;
    Vec<T> columns[kUnitsPerSum][Vectors];
    for (int64_t first = 0; first < D; first += kUnitsPerSum) {
      const int n = int(std::min<int64_t>(kUnitsPerSum, D - first));
      const Tile<T> strip{x.row(first_row) + first, x.stride, n, std::min(Vectors * W, x.rows - first_row)};
      strip.transpose_into(reinterpret_cast<T*>(columns), Vectors * W);
      for (const int64_t k : components) {
        for (int field = 0; field < kFields - (form_[k] != kFar); field++)
          prefetch(table_ + ((k + 2) * kFields + field) * width + first, n);
        Vec<T> sum[Vectors] = {};
        with_form<Rectified>(form_[k], [&](auto F) __attribute__((always_inline)) {
          constexpr bool kChosen = Rectified && F != kPlain;
          T on[kUnitsPerSum], off[kUnitsPerSum];  // chosen ahead, or the choice becomes a branch that is never foreseen
          for (int d = 0; kChosen && d < n; d += W) {
            const auto u = unit(k, first + d, load<T>);
            store(on + d, u.on), store(off + d, u.off);
          }
          for (int d = 0; d < n; d++) {
            auto u = unit<F>(k, first + d, [](const T* p) { return splat(*p); });
            if constexpr (kChosen) u.on = splat(on[d]), u.off = splat(off[d]);
            PYIG_UNROLL for (int v = 0; v < Vectors; v++) sum[v] =
                u.template add_cost<Rectified>(sum[v], columns[d][v]);
          }
        });
        T costs[Vectors * W];
        PYIG_UNROLL for (int v = 0; v < Vectors; v++) store(costs + v * W, sum[v]);
        double *out = scores + k * kScoreStride, peak = peak_[k];
        if (first == 0) std::fill_n(out, Vectors * W, peak);
        PYIG_VECTORISE for (int i = 0; i < Vectors * W; i++) out[i] -= costs[i];
      }
    }
  }
};

}  // namespace pyig
