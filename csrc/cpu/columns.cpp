#include "cpu/columns.h"

#include "cpu/groups.h"

namespace pyig {
namespace {

// A tile's weights for a panel stay in L1 while a block of units passes. Sums leave float32 after a few tiles.
constexpr int kPanelVectors = 4, kBlock = 64, kTiles = 4, kRows = kTiles * kTileRows, kStride = kRows + kInts;
constexpr double kFar = 3.5;  // deviations

// For each tile and each unit of a block, the values that are not zero, and where their rows' weights are.
struct Lists {
  static constexpr int kRoom = kTiles * kBlock * kTileRows + kInts;
  int ends[kTiles * kBlock + 1] = {};
  Buffer<int32_t> values{kRoom}, places{kRoom};
  Buffer<float> columns{kBlock * kStride};  // all values, by unit

  void fill(const Tile<float>& x, int row_bytes) {
    for (int first = 0, list = 0, n = 0; first < x.rows; first += kTileRows) {
      const int rows = std::min(kTileRows, x.rows - first);
      Tile<float>{x.row(first), x.stride, x.width, rows}.transpose_into(columns + first, kStride);
      for (int d = 0; d < x.width; d++, ends[++list] = n)
        for (int i = 0; i < rows; i += kInts) {
          const Vec<float> some = load(columns + d * kStride + first + i);
          const unsigned listed = nonzero(some) & ((1u << std::min(rows - i, kInts)) - 1);
          compress(places + n, (iota() + first + i) * row_bytes, listed);
          n += compress(values + n, Ints(some), listed);
        }
    }
  }
};

}  // namespace

// One thread's sums.
template <bool Rectified, int Vectors>
class Columns::Summer {
 public:
  explicit Summer(const Columns& columns)
      : of_(columns),
        D_(columns.c_.D),
        weights_(of_.panels_ * kRows * kWidth, 0.0f),
        near_(of_.panels_ * D_ * kFields * kWidth, 0.0),
        totals_(of_.panels_ * kWidth, 0.0),
        by_component_(of_.far_.empty() ? 0 : of_.panels_ * kWidth * kStride),
        far_(of_.far_.size()) {}

  void add(const Tile<float>& x, const Tile<float>& weights) {
    for (int i = 0; i < x.rows; i++) {
      const float* row = weights.row(i);
      double* totals = totals_;
      for (int64_t k = 0; k < weights.width; k += kInts)
        store(weights_ + (k / kWidth * kRows + i) * kWidth + k % kWidth, load(row + k));
      PYIG_VECTORISE for (int64_t k = 0; k < weights.width; k++) totals[k] += row[k];
    }
    if (by_component_) {
      weights.transpose_into(by_component_, kStride);
      for (int64_t k = 0; k < weights.width; k++) store(by_component_ + k * kStride + x.rows, Vec<float>{});
    }
    for (int64_t first = 0; first < D_; first += kBlock) {
      const int units = int(std::min<int64_t>(kBlock, D_ - first)), tiles = int(ceil_div(x.rows, kTileRows));
      lists_.fill({x.data + first, x.stride, units, x.rows}, kWidth * sizeof(float));
      for (int64_t panel = 0; panel < of_.panels_; panel++)
        add_near(panel, first, units, tiles), add_far(panel, first, units, x.rows);
    }
  }

  void write(double* out) const {
    const int64_t K = of_.c_.K, size = K * D_;
    const auto put = [=](int64_t i, Sums s) {
      out[i] = s.zeros, out[size + i] = s.positives, out[2 * size + i] = s.first, out[3 * size + i] = s.second;
    };
    for (int64_t first = 0; first < D_; first += 16)
      for (int64_t k = 0; k < K; k++)
        for (int64_t d = first; d < std::min(first + 16, D_); d++) {
          const double* s = near_ + (k / kWidth * D_ + d) * kFields * kWidth + k % kWidth;
          const double positives = Rectified ? s[2 * kWidth] : totals_[k];
          put(k * D_ + d, recentred({totals_[k] - positives, positives, s[0], s[kWidth]}, of_.c_.mean[k * D_ + d]));
        }
    for (int64_t list = 0; list < of_.panels_ * D_; list++)
      for (int64_t j = of_.begins_[list]; j < of_.begins_[list + 1]; j++) {
        const int64_t i = of_.far_[j] * D_ + list % D_;
        Sums s = far_[j];
        if (!Rectified) s.positives = totals_[of_.far_[j]];
        put(i, recentred(s, of_.c_.mean[i] - float(of_.c_.mean[i])));
      }
  }

 private:
  static constexpr int kWidth = Vectors * kInts, kFields = 2 + Rectified;
  const Columns& of_;
  const int64_t D_;
  Buffer<float> weights_;       // (panel, row, kWidth)
  Buffer<double> near_;         // (panel, unit, kFields, kWidth): the sums of x, x² and 1
  Buffer<double> totals_;       // of each component's weights
  Buffer<float> by_component_;  // the weights again, as (component, kStride)
  std::vector<Sums> far_;
  Lists lists_;

  const float* weights_at(int64_t panel, int32_t place) const {
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(weights_ + panel * kRows * kWidth) + place);
  }

  void add_near(int64_t panel, int64_t first, int units, int tiles) {
    constexpr int kSums = kFields * Vectors;
    alignas(64) float some[kBlock * kSums * kInts];
    double* out = near_ + (panel * D_ + first) * kSums * kInts;
    const int32_t *values = lists_.values, *places = lists_.places;
    for (int tile = 0, entry = 0; tile < tiles; tile++)
      for (int d = 0; d < units; d++) {
        Vec<float> sum[kSums] = {};
        for (const int end = lists_.ends[tile * units + d + 1]; entry < end; entry++) {
          const Vec<float> x = Vec<float>(splat(values[entry])), square = x * x;
          PYIG_UNROLL for (int v = 0; v < Vectors; v++) {
            const Vec<float> weight = load(weights_at(panel, places[entry]) + v * kInts);
            sum[v] += weight * x, sum[Vectors + v] += weight * square;
            if constexpr (Rectified) sum[2 * Vectors + v] += weight;
          }
        }
        float* to = some + d * kSums * kInts;
        if (tile + 1 == tiles) prefetch<false>(out + d * kSums * kInts, kSums * kInts);
        PYIG_UNROLL for (int j = 0; j < kSums; j++)
            store(to + j * kInts, tile ? sum[j] + load(to + j * kInts) : sum[j]);
      }
    PYIG_VECTORISE for (int i = 0; i < units * kSums * kInts; i++) out[i] += some[i];
  }

  // Lanes run over rows.
  void add_far(int64_t panel, int64_t first, int units, int rows) {
    for (int d = 0; d < units; d++)
      for (int64_t j = of_.begins_[panel * D_ + first + d]; j < of_.begins_[panel * D_ + first + d + 1]; j++) {
        const int64_t k = of_.far_[j];
        const float *x = lists_.columns + d * kStride, *weight = by_component_ + k * kStride;
        Lanes<float, Rectified> sums{splat(float(of_.c_.mean[k * D_ + first + d])), {}, {}, {}, {}};
        for (int i = 0; i < rows; i += kInts) sums.add(load(x + i), load(weight + i));
        const Vec<float> fields[] = {sums.zeros, sums.positives, sums.first, sums.second};
        const auto [zeros, positives, first_sum, second_sum] = sums_of_four(fields);
        far_[j] = far_[j] + Sums{zeros, positives, first_sum, second_sum};
      }
  }
};

Columns::Columns(const Components& c) : c_(c), begins_{0} {
  std::tie(panels_, panel_) = panels_of(c.K, kPanelVectors);
  for (int64_t first = 0; first < panels_ * panel_; first += panel_)
    for (int64_t d = 0; d < c.D; d++, begins_.push_back(far_.size()))
      for (int64_t k = first; k < std::min(first + panel_, c.K); k++)
        if (const double mean = c.mean[k * c.D + d]; (c.rectified ? mean : std::fabs(mean)) > kFar * c.std[k * c.D + d])
          far_.push_back(k);
}

bool Columns::sum(const Matrix& x, const Matrix& weights, Part part, double* out) const {
  bool ok = false;
  with_flag(c_.rectified, [&](auto rectified) {
    with_count<kPanelVectors>(panel_ / kInts, [&]<int V>() {
      Summer<rectified, V> summer(*this);
      Reader<float> rows_reader(x, kRows), weights_reader(weights, kRows);
      const auto add = [&](int64_t begin, int rows) {
        const Tile<float> tile = rows_reader.read(begin, rows), weight = weights_reader.read(begin, rows);
        return tile.valid(rectified) && weight.valid(false) && (summer.add(tile, weight), true);
      };
      if ((ok = each_tile(part, add, kRows))) summer.write(out);
    });
  });
  return ok;
}

}  // namespace pyig
