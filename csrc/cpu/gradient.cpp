// The gradients of log_prob. Those of the parameters are the statistics again, with the incoming gradient for
// weights and the current mean for a centre.
#include "cpu/columns.h"
#include "cpu/scorer.h"

namespace pyig {
namespace {

// Adds a group to its components' sums, which are (4, K, D) in the order of Sums.
template <class T, class Group>
void absorb(const Components& mixture, double* sums, const Group& group) {
  const int64_t size = mixture.K * mixture.D;
  const int n = group.n;
  for (const double* table : {mixture.mean, mixture.std}) group.prefetch_next(table, mixture.D);
  for (int field = 0; field < 4; field++) group.prefetch_next(sums + field * size, mixture.D);
  typename Group::Blocks blocks;
  const auto each = [&](auto f) {
    group.each(blocks, mixture.D, [&](auto& block, int64_t at, double weight) {
      const double *mean = mixture.mean + at, *std = mixture.std + at;
      PYIG_VECTORISE for (int i = 0; i < n; i++) f(block, at, weight, i, mean[i], std[i]);
    });
  };
  // One centre serves all components unless the squares about it would cancel. It is the first one's mean where they
  // agree, as in a constant unit, whose roundings would all fall one way. Elsewhere it is zero.
  double common[Group::kUnits];
  std::copy_n(mixture.mean + group.k * mixture.D + group.unit, n, common);
  each([&](auto&, int64_t, double, int i, double mean, double std) {
    const bool agrees = (std::fabs(mean - common[i]) <= std) & ((mean > 0) | !Group::kRectified);
    common[i] = agrees ? common[i] : 0;
  });
  for (auto& block : blocks) store(block.centre + (n - 1) / kLanes<T> * kLanes<T>, Vec<T>{});
  each([&](auto& block, int64_t, double, int i, double mean, double std) {
    const bool far = (std::fabs(mean - common[i]) > 6 * std) & ((mean > 0) | !Group::kRectified);
    block.centre[i] = T(far ? mean : common[i]);
  });
  group.sum(blocks, 0, n);
  each([=](const auto& block, int64_t at, double weight, int i, double mean, double) {
    const Sums s = recentred(block.template at<Group::kRectified>(i, weight), mean - block.centre[i]);
    double* out = sums + at + i;
    out[0] += s.zeros, out[size] += s.positives, out[2 * size] += s.first, out[3 * size] += s.second;
  });
}

// Lanes run over units, and a strip of rows shares each component's parameters.
template <class T>
void input_gradient(const Exact<T>& exact, const Tile<T>& x, const Tile<T>& grad, T* out) {
  constexpr int R = kRegisters / 4, W = kLanes<T>;
  const Buffer<T> column(3 * W * exact.K);  // one vector of units of every component, side by side
  for (int64_t d = 0; d < x.width; d += W) {
    for (int64_t k = 0; k < exact.K; k++) {
      const Unit<Vec<T>> u = exact.unit(k, d, load<T>);
      T* to = column + 3 * W * k;
      store(to, u.mean), store(to + W, -2 * u.scale * u.scale), store(to + 2 * W, -2 * u.scale * u.low);
    }
    for (int first = 0; first < x.rows; first += R) {
      Vec<T> value[R], sum[R] = {};
      const T* weight[R];
      PYIG_UNROLL for (int i = 0; i < R; i++) {
        const int row = std::min(first + i, x.rows - 1);
        value[i] = load(x.row(row) + d), weight[i] = grad.row(row);
      }
      for (int64_t k = 0; k < exact.K; k++) {
        const T* from = column + 3 * W * k;
        const Unit<Vec<T>> slope{load(from), load(from + W), load(from + 2 * W), {}, {}};
        PYIG_UNROLL for (int i = 0; i < R; i++) sum[i] += weight[i][k] * slope.distance(value[i]);
      }
      PYIG_UNROLL for (int i = 0; i < R; i++)
          store(out + (first + i) * x.width + d, exact.rectified ? value[i] > 0 ? sum[i] : Vec<T>{} : sum[i]);
    }
  }
}

// Nothing unless they pay: the first rows speak for all.
std::optional<Columns> columns_for(const Components& mixture, const Matrix& x, const Matrix& grad, int parts) {
  const auto density = [](const Matrix& m) { return Reader<float>(m, 32).read(0, 32).nonzeros(32) / (32.0 * m.cols); };
  if (x.rows < 2 * kTileRows * parts || density(grad) < 0.25 || (!mixture.rectified && density(x) > 0.67)) return {};
  Columns columns(mixture);
  return columns.pays() ? std::optional(std::move(columns)) : std::nullopt;
}

template <class T>
bool in_range(const Components& c) {
  double faults = 0;
#pragma omp simd reduction(+ : faults)
  for (int64_t i = 0; i < c.K * c.D; i++) faults += unit_in_range<T>(c.mean[i], c.std[i]) ? 0.0 : 1.0;
  return faults == 0;
}

// One thread's rows. `sums` may be null, and so may `exact` together with the data of grad_x.
template <class T>
bool differentiate(const Components& mixture, const Exact<T>* exact, const Matrix& x, const Matrix& grad, Part part,
                   const Matrix& grad_x, double* sums) {
  if (!sums && !grad_x.data) return true;
  const auto drain = [&](const auto& group) { absorb<T>(mixture, sums, group); };
  Buckets<T, decltype(drain)> buckets(x, mixture.K, mixture.rectified, drain);
  Reader<T> reader(grad, kTileRows);
  const Buffer<T> rows_out(grad_x.data ? kTileRows * exact->width : 0);
  if (sums) std::fill_n(sums, 4 * mixture.K * mixture.D, 0.0);
  const bool ok = each_tile(part, [&](int64_t begin, int rows) {
    const Tile<T> tile = buckets.read(begin, rows), weight = reader.read(begin, rows);
    // A NaN that flows back is passed on, as torch's own ops do; it only rules out float32.
    if (!tile.valid(mixture.rectified) || (sizeof(T) == 4 && !weight.valid(false))) return false;
    if (sums) buckets.add_all(tile, weight);
    if (!grad_x.data) return true;
    input_gradient<T>(*exact, tile, weight, rows_out);
    for (int i = 0; i < rows; i++) write_row(grad_x, begin + i, rows_out + i * tile.width);
    return true;
  });
  return ok && (buckets.drain_all(), true);
}

}  // namespace

bool log_prob_backward(const Context& context, Mixture& mixture, Matrix x, Matrix grad, Matrix grad_x,
                       double* grad_mean, double* grad_std) {
  const int64_t size = mixture.K * mixture.D;
  const Parts parts = count_parts(context, x.rows, size / 8.0);
  will_fill(grad_x);
  return in_least_precision(fits_float(x.dtype) && fits_float(grad.dtype), [&]<class T>(T) {
    if (!in_range<T>(mixture)) return false;
    const Exact<T>* exact = grad_x.data ? &Tables<T>::of(context, mixture, x.rows, false).exact : nullptr;
    const Buffer<double> sums(grad_mean ? parts * 4 * size : 0);
    const auto columns = sizeof(T) == 4 && grad_mean ? columns_for(mixture, x, grad, parts) : std::nullopt;
    const bool ok = parallel(parts, x.rows, [&](Part part) {
      double* own = grad_mean ? sums + part.index * 4 * size : nullptr;
      return (!columns || columns->sum(x, grad, part, own)) &&
             differentiate(mixture, exact, x, grad, part, grad_x, columns ? nullptr : own);
    });
    if (!ok || !grad_mean) return ok;
    return parallel(count_parts(context, size, 10), size, [&](Part part) {
      const auto finish = [&](int64_t begin, int n) {
        double* total = sums;
        for (int64_t field = 4; field < 4 * parts; field++)
          PYIG_VECTORISE for (int64_t i = begin; i < begin + n; i++) total[field % 4 * size + i] +=
              total[field * size + i];
        const double *mean = mixture.mean, *std = mixture.std;
        with_flag(mixture.rectified, [=](auto rectified) {
          PYIG_VECTORISE for (int64_t i = begin; i < begin + n; i++) {
            const Sums s{total[i], total[size + i], total[2 * size + i], total[3 * size + i]};
            const UnitGradient g = unit_gradient(s, mean[i], std[i], rectified);
            grad_mean[i] = g.mean, grad_std[i] = g.std;
          }
        });
        return true;
      };
      return each_tile(part, finish, 512);
    });
  });
}

}  // namespace pyig
