#include "cpu/sparse.h"

namespace pyig {
namespace {

// A panel's factors for a block of units stay in L1 while all rows pass. Sums leave float32 after a stretch of units.
constexpr int kPanelVectors = std::min(64 / kInts, 8), kBlock = 32, kBlocks = 8, kStretch = kBlock * kBlocks;

}  // namespace

bool Sparse::suits(const Tile<float>& x, int64_t K, bool rectified) {
  const int rows = std::min(x.rows, 8);  // the first rows speak for the tile
  return K >= 32 && x.width >= kBlock && x.nonzeros(rows) < (rectified ? 0.7 : 0.55) * rows * x.width;
}

// False for a component that is too far from zero.
template <bool Rectified>
bool Sparse::pack(const Components& c, int64_t k) {
  const double *mean = c.mean + k * c.D, *std = c.std + k * c.D;
  float* out = table_ + k / panel_ * width_ * fields_ * panel_ + k % panel_;
  double start = c.log_weight[k], cancelled = 0;
  for (int64_t first = 0; first < c.D; first += 64) {
    const int n = int(std::min<int64_t>(64, c.D - first));
    float factors[3][64];
#pragma omp simd reduction(+ : start, cancelled)
    for (int i = 0; i < n; i++) {
      const double m = mean[first + i], square = 0.5 / (std[first + i] * std[first + i]), offset = square * m * m;
      const UnitTerms terms = unit_terms<Rectified>(m, std[first + i]);
      const double off = !Rectified ? offset : m > 0 ? terms.toll : 0.0, on = m > 0 ? 0.0 : terms.toll;
      factors[0][i] = float(square), factors[1][i] = float(-2 * square * m), factors[2][i] = float(on + offset - off);
      start -= terms.base + off;
      cancelled += !Rectified ? offset : m > 0 ? offset + std::fabs(off) : 0.0;
    }
    for (int i = 0; i < n; i++)
      for (int field = 0; field < 2 + Rectified; field++)
        out[((first + i) * (2 + Rectified) + field) * panel_] = factors[field][i];
  }
  start_[k] = start;
  return cancelled < kMostCancelled;
}

Sparse::Sparse(const Components& c) : K_(c.K), width_(round_up(c.D, kInts)), fields_(2 + c.rectified), start_(K_) {
  int64_t panels;
  std::tie(panels, panel_) = panels_of(K_, kPanelVectors);
  table_ = Buffer<float>(panels * width_ * fields_ * panel_, 0.0f);
  for (int32_t k = 0; k < K_; k++)
    if (!(c.rectified ? pack<true>(c, k) : pack<false>(c, k))) far_.push_back(k);
}

// One stretch of a tile's units, with a bit for each value that is not zero.
struct Sparse::Stretch {
  const Tile<float>& x;
  const int64_t first_unit;
  const int units = int(std::min<int64_t>(kStretch, x.width - first_unit));
  uint32_t listed[kBlocks][kTileRows] = {};

  Stretch(const Tile<float>& x, int64_t first_unit) : x(x), first_unit(first_unit) {
    for (int i = 0; i < x.rows; i++)
      for (int first = 0; first < units; first += kBlock) {
        uint32_t bits = 0;
        for (int d = 0; d < std::min(kBlock, units - first); d += kInts)
          bits |= nonzero(load(x.row(i) + first_unit + first + d)) << d;
        listed[first / kBlock][i] = bits;
      }
  }
};

template <bool Rectified, int Vectors>
void Sparse::add_panel(const Stretch& stretch, int64_t first_component, double* scores) const {
  constexpr int kWidth = Vectors * kInts, kUnitStride = (2 + Rectified) * kWidth;
  const int rows = stretch.x.rows;
  const int64_t stride = stretch.x.stride;
  alignas(64) float costs[kTileRows][kWidth], by_component[kWidth][kTileRows];
  for (int block = 0; block * kBlock < stretch.units; block++) {
    const int64_t first = stretch.first_unit + block * kBlock;
    const float *factors = table_ + (first_component / kWidth * width_ + first) * kUnitStride,
                *row = stretch.x.data + first;
    for (int i = 0; i < rows; i++, row += stride) {
      prefetch(row + 2 * stride, kBlock + 1);
      Vec<float> sum[Vectors] = {};
      each_bit(stretch.listed[block][i], [&](int64_t d) {
        const float* unit = factors + d * kUnitStride;
        const Vec<float> x = splat(row[d]);
        PYIG_UNROLL for (int v = 0; v < Vectors; v++) {
          const Vec<float> slope = load(unit + v * kInts) * x + load(unit + kWidth + v * kInts);
          sum[v] += Rectified ? slope * x + load(unit + 2 * kWidth + v * kInts) : slope * x;
        }
      });
      PYIG_UNROLL for (int v = 0; v < Vectors; v++)
          store(costs[i] + v * kInts, block ? sum[v] + load(costs[i] + v * kInts) : sum[v]);
    }
  }
  Tile<float>{costs[0], kWidth, kWidth, rows}.transpose_into(by_component[0], kTileRows);
  for (int64_t k = first_component; k < std::min(first_component + kWidth, K_); k++) {
    double *out = scores + k * kScoreStride, start = start_[k];
    const float* cost = by_component[k - first_component];
    if (stretch.first_unit == 0) std::fill_n(out, rows, start);
    PYIG_VECTORISE for (int i = 0; i < rows; i++) out[i] -= cost[i];
  }
}

void Sparse::score_all(const Exact<float>& exact, const Tile<float>& x, double* scores) const {
  with_flag(exact.rectified, [&](auto rectified) {
    if (int64_t(far_.size()) > K_ / 3) return exact.score_all<rectified>(x, scores);
    for (int64_t first = 0; first < width_; first += kStretch) {
      const Stretch stretch(x, first);
      with_count<kPanelVectors>(panel_ / kInts, [&]<int V>() {
        for (int64_t k = 0; k < K_; k += panel_) add_panel<rectified, V>(stretch, k, scores);
      });
    }
    if (!far_.empty()) exact.score_some<rectified>(x, far_, scores);
  });
}

}  // namespace pyig
