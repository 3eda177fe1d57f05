// The gradients of log_prob. Those of the parameters are the statistics again, with the incoming gradient for
// weights and the current mean for a centre.
#include "cpu/buckets.h"
#include "cpu/scorer.h"

namespace pyig {
namespace {

// Adds a bucket to component k's sums, which are (4, K, D) in the order of Sums.
template <bool Rectified, class T>
void absorb(const Components& c, double* sums, int64_t k, const Bucket<T>& bucket) {
  const double weight = bucket.weight();
  const int64_t size = c.K * c.D;
  typename Bucket<T>::Block block{};
  for (int64_t unit = 0; unit < c.D; unit += Bucket<T>::kUnits) {
    const int n = int(std::min<int64_t>(Bucket<T>::kUnits, c.D - unit));
    std::copy_n(c.mean + k * c.D + unit, n, block.centre);
    bucket.template sum<Rectified>(unit, n, block);
    double* out = sums + k * c.D + unit;
    PYIG_VECTORISE for (int i = 0; i < n; i++) {
      const Sums s = block.template at<Rectified>(i, weight);
      out[i] += s.zeros, out[size + i] += s.positives, out[2 * size + i] += s.first, out[3 * size + i] += s.second;
    }
  }
}

// Lanes run over units, and a strip of rows shares each component's parameters.
template <class T>
void input_gradient(const Exact<T>& exact, const Tile<T>& x, const Tile<T>& grad, T* out) {
  constexpr int R = kRegisters / 4;
  for (int64_t d = 0; d < x.width; d += kLanes<T>)
    for (int first = 0; first < x.rows; first += R) {
      Vec<T> value[R], sum[R] = {};
      const T* weight[R];
      PYIG_UNROLL for (int i = 0; i < R; i++) {
        const int row = std::min(first + i, x.rows - 1);
        value[i] = load(x.row(row) + d), weight[i] = grad.row(row);
      }
      for (int64_t k = 0; k < exact.K; k++) {
        Unit<Vec<T>> u = exact.unit(k, d, load<T>);
        u.low *= u.scale, u.scale *= u.scale;
        PYIG_UNROLL for (int i = 0; i < R; i++) sum[i] += weight[i][k] * u.distance(value[i]);
      }
      PYIG_UNROLL for (int i = 0; i < R; i++)
          store(out + (first + i) * x.width + d, exact.rectified ? value[i] > 0 ? -2 * sum[i] : Vec<T>{} : -2 * sum[i]);
    }
}

}  // namespace

bool log_prob_backward(const Context& context, Mixture& mixture, Matrix x, Matrix grad, Matrix grad_x,
                       double* grad_mean, double* grad_std) {
  const int64_t K = mixture.K, size = K * mixture.D;
  const int parts = count_parts(context, x.rows, size / 8.0);
  return in_least_precision(fits_float(x.dtype) && fits_float(grad.dtype), [&]<class T>(T) {
    const Exact<T>& exact = Tables<T>::of(context, mixture, 0).exact;
    const Buffer<double> sums(grad_mean ? parts * 4 * size : 0, 0.0);
    const bool ok = exact.valid && parallel(parts, x.rows, [&](Part part) {
                      const auto drain = [&](int64_t k, const Bucket<T>& bucket) {
                        with_flag(mixture.rectified,
                                  [&](auto on) { absorb<on>(mixture, sums + part.index * 4 * size, k, bucket); });
                      };
                      Buckets<T, decltype(drain)> buckets(x, K, drain);
                      Reader<T> reader(grad, kTileRows);
                      const Buffer<T> rows_out(grad_x.data ? kTileRows * exact.width : 0);
                      return each_tile(part,
                                       [&](int64_t begin, int rows) {
                                         const Tile<T> tile = buckets.read(begin, rows),
                                                       weight = reader.read(begin, rows);
                                         // A NaN that flows back is passed on, as torch's own ops do; it only rules out
                                         // float32.
                                         if (!tile.valid(mixture.rectified) || (sizeof(T) == 4 && !weight.valid(false)))
                                           return false;
                                         if (grad_mean) buckets.add_all(tile, weight);
                                         if (!grad_x.data) return true;
                                         input_gradient<T>(exact, tile, weight, rows_out);
                                         for (int i = 0; i < rows; i++)
                                           write_row(grad_x, begin + i, rows_out + i * exact.width);
                                         return true;
                                       }) &&
                             (buckets.drain_all(), true);
                    });
    if (!ok || !grad_mean) return ok;
    return parallel(count_parts(context, size, 10), size, [&](Part part) {
      double* total = sums;
      for (int64_t field = 4; field < 4 * parts; field++)
        for (int64_t i = part.begin; i < part.end; i++) total[field % 4 * size + i] += total[field * size + i];
      const double *mean = mixture.mean, *std = mixture.std;
      PYIG_VECTORISE for (int64_t i = part.begin; i < part.end; i++) {
        const Sums s{total[i], total[size + i], total[2 * size + i], total[3 * size + i]};
        const UnitGradient g = unit_gradient(s, T(mean[i]), mean[i], std[i]);
        grad_mean[i] = g.mean, grad_std[i] = g.std;
      }
      return true;
    });
  });
}

}  // namespace pyig
