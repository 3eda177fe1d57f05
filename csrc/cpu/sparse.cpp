#include "cpu/sparse.h"

namespace pyig {
namespace {

// A panel's factors for a block of units stay in L1 while all rows pass. Sums leave float32 after a stretch of units.
constexpr int kPanelVectors = std::min(64 / kInts, 8), kBlock = 32, kBlocks = 8, kStretch = kBlock * kBlocks;
constexpr int kTurning = 20;  // Exact's scores lie by component, and to turn them costs as much as so many units

}  // namespace

bool Sparse::suits(const Tile<float>& x, int64_t K, bool rectified, bool by_row) {
  const int rows = std::min(x.rows, 8);  // the first rows speak for the tile
  const double most = (rectified ? 0.7 : 0.55) * x.width + by_row * kTurning;
  return (by_row ? K >= 16 && x.width <= kStretch : K >= 32 && x.width >= kBlock) && x.nonzeros(rows) < most * rows;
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

// Writes the stretch's costs as (row, the panel's components).
template <bool Rectified, int Vectors>
void Sparse::cost_panel(const Stretch& stretch, int64_t first_component, float* costs) const {
  constexpr int kWidth = Vectors * kInts, kUnitStride = (2 + Rectified) * kWidth;
  const int rows = stretch.x.rows;
  const int64_t stride = stretch.x.stride;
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
      float* own = costs + i * kWidth;
      PYIG_UNROLL for (int v = 0; v < Vectors; v++)
          store(own + v * kInts, block ? sum[v] + load(own + v * kInts) : sum[v]);
    }
  }
}

// Calls take(costs, first component, how many, whether it is the first stretch) for each panel of each stretch.
template <class Take>
void Sparse::each_panel(const Exact<float>& exact, const Tile<float>& x, Take take) const {
  alignas(64) float costs[kTileRows * kPanelVectors * kInts];
  for (int64_t first = 0; first < width_; first += kStretch) {
    const Stretch stretch(x, first);
    for (int64_t k = 0; k < K_; k += panel_) {
      with_flag(exact.rectified, [&](auto rectified) {
        with_count<kPanelVectors>(panel_ / kInts, [&]<int V>() { cost_panel<rectified, V>(stretch, k, costs); });
      });
      take(Tile<float>{costs, panel_, panel_, x.rows}, k, int(std::min<int64_t>(panel_, K_ - k)), first == 0);
    }
  }
}

void Sparse::score_far(const Exact<float>& exact, const Tile<float>& x, double* scores) const {
  if (!far_.empty()) with_flag(exact.rectified, [&](auto rectified) { exact.score_some<rectified>(x, far_, scores); });
}

void Sparse::score_all(const Exact<float>& exact, const Tile<float>& x, double* scores) const {
  each_panel(exact, x, [&](const Tile<float>& costs, int64_t first, int n, bool fresh) {
    alignas(64) float by_component[kPanelVectors * kInts][kTileRows];
    costs.transpose_into(by_component[0], kTileRows);
    for (int k = 0, rows = x.rows; k < n; k++) {
      double* out = scores + (first + k) * kScoreStride;
      if (fresh) std::fill_n(out, rows, start_[first + k]);
      PYIG_VECTORISE for (int i = 0; i < rows; i++) out[i] -= by_component[k][i];
    }
  });
  score_far(exact, x, scores);
}

template <class Out>
void Sparse::write_all(const Exact<float>& exact, const Tile<float>& x, double* scratch, Out* out) const {
  each_panel(exact, x, [&](const Tile<float>& costs, int64_t first, int n, bool) {
    Out start[kPanelVectors * kInts];
    copy_row(start_ + first, n, start);
    for (int i = 0; i < x.rows; i++) {
      Out* row = out + i * K_ + first;
      const float* cost = costs.row(i);
      PYIG_VECTORISE for (int k = 0; k < n; k++) row[k] = start[k] - cost[k];
    }
  });
  score_far(exact, x, scratch);
  for (const int64_t k : far_)
    for (int i = 0; i < x.rows; i++) out[i * K_ + k] = Out(scratch[k * kScoreStride + i]);
}

template void Sparse::write_all(const Exact<float>&, const Tile<float>&, double*, float*) const;
template void Sparse::write_all(const Exact<float>&, const Tile<float>&, double*, double*) const;

}  // namespace pyig
