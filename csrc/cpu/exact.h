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

constexpr int kScoreStride = kTileRows + 8;  // not a power of two, which would crowd one cache set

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
        far_(K),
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

  // One unit, or one vector of units, by what `get` makes of a pointer. Without Far, its mean must be 0.
  template <bool Far = true, class Get>
  PYIG_INLINE auto unit(int64_t k, int64_t d, Get get) const {
    using V = decltype(get(table_));
    const T* p = table_ + k * kFields * width + d;
    const V scale = get(p), toll = get(p + 2 * width);
    return Unit<V>{Far ? get(p + 3 * width) : V{}, scale, get(p + width), scale > 0 ? V{} : toll,
                   scale > 0 ? toll : V{}};
  }

  // Lanes run over units.
  template <bool Rectified>
  PYIG_INLINE double score(const T* x, int64_t k) const {
    return peak_[k] - (far_[k] ? cost<Rectified, true>(x, k) : cost<Rectified, false>(x, k));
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
      for (const int64_t k : components)
        for (int i = 0; i < x.rows; i++) scores[k * kScoreStride + i] = score<Rectified>(x.row(i), k);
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
  // Whether a component's means lie so many deviations from zero that they must be taken off before scaling.
  // Otherwise they are all in `low`, which saves a load and a subtraction.
  Buffer<bool> far_;
  std::vector<int32_t> every_;

  template <bool Rectified, bool Far>
  PYIG_INLINE double cost(const T* x, int64_t k) const {
    constexpr int W = kLanes<T>, kStep = kUnitsPerSum * W / 4;
    double total = 0;
    for (int64_t first = 0; first < width; first += kStep) {
      Vec<T> sum{};
      for (int64_t d = first; d < std::min(first + kStep, width); d += W)
        sum = unit<Far>(k, d, load<T>).template add_cost<Rectified>(sum, load(x + d));
      total += sum_of(sum);
    }
    return total;
  }

  template <bool Rectified>
  bool pack(const Components& c, int64_t k) {
    const int64_t w = width, n = D;
    T* out = table_ + k * kFields * w;
    for (int field = 0; field < kFields; field++) std::fill_n(out + field * w + n, w - n, T(0));
    const double *mean = c.mean + k * n, *std = c.std + k * n;
    double base = 0, faults = 0, extremes = 0, offsets = 0;
#pragma omp simd reduction(+ : base, faults, extremes, offsets)
    for (int64_t d = 0; d < n; d++) {
      const UnitTerms terms = unit_terms<Rectified>(mean[d], std[d]);
      const T scale = T((mean[d] > 0 ? kSqrtHalf : -kSqrtHalf) / std[d]);
      const double offset = mean[d] * scale;
      out[d] = scale, out[w + d] = T(offset), out[2 * w + d] = T(terms.toll), out[3 * w + d] = 0;
      offsets += offset * offset;
      base += terms.base;
      faults += unit_in_range<T>(mean[d], std[d]) ? 0.0 : 1.0;
      extremes += ((std::fabs(mean[d]) < 1e20) & (std[d] < 1e20) & (std[d] > 1e-20)) ? 0.0 : 1.0;
    }
    if (extremes > 0) moderate = false;
    // Below this, rounding the offsets moves a typical row's score by under 1.5e-4 nats, and mostly by far less.
    far_[k] = !(offsets < std::min(1e7 / n, 4e4));
    if (far_[k]) PYIG_VECTORISE for (int64_t d = 0; d < n; d++) {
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
        for (int field = 0; field < kFields - !far_[k]; field++)
          prefetch(table_ + ((k + 2) * kFields + field) * width + first, n);
        Vec<T> sum[Vectors] = {};
        T on[kUnitsPerSum], off[kUnitsPerSum];  // chosen ahead, or the choice becomes a branch that is never foreseen
        for (int d = 0; Rectified && d < n; d += W) {
          const auto u = unit(k, first + d, load<T>);
          store(on + d, u.on), store(off + d, u.off);
        }
        with_flag(far_[k], [&](auto far) __attribute__((always_inline)) {
          for (int d = 0; d < n; d++) {
            auto u = unit<far>(k, first + d, [](const T* p) { return splat(*p); });
            if constexpr (Rectified) u.on = splat(on[d]), u.off = splat(off[d]);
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
