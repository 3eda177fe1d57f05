// The gradients of log_prob. Those of the parameters are the statistics again, with the incoming gradient for
// weights and the current mean for a centre.
#include "cuda/dense.cuh"
#include "cuda/gather.cuh"

namespace pyig {
namespace {

constexpr int kRows = 16;
using Sheet = double[kWarp][kRows + 2];  // the incoming gradient of a warp's rows, for 32 components

// A thread takes one unit of one component.
__global__ void __launch_bounds__(kThreads)
    parameter_gradient(const Components c, const Stats gathered, const Stats dense, const bool* redo, double* grad_mean,
                       double* grad_std) {
  for (int64_t i = grid_thread(); i < c.K * c.D; i += grid_threads()) {
    const Moments m = !redo || redo[i / c.D] ? gathered.get(i) : dense.get(i);
    const UnitGradient g = unit_gradient({m.zeros, m.positives, m.mean, m.scatter}, c.mean[i], c.std[i], c.rectified);
    const bool good = unit_in_range<double>(c.mean[i], c.std[i]);
    grad_mean[i] = good ? g.mean : not_a_number(), grad_std[i] = good ? g.std : not_a_number();
  }
}

// A thread takes one unit of one component.
__global__ void __launch_bounds__(kThreads) invert_variances(const Components c, double* precision) {
  for (int64_t i = grid_thread(); i < c.K * c.D; i += grid_threads())
    precision[i] = unit_in_range<double>(c.mean[i], c.std[i]) ? 1 / (c.std[i] * c.std[i]) : not_a_number();
}

// A warp takes 16 rows and 32 units through all components. Lanes run over the units, so each parameter that is
// read serves 16 rows, and the incoming gradient is broadcast from shared memory.
__global__ void __launch_bounds__(kThreads)
    input_gradient(const Components c, const double* precision, const Matrix x, const Matrix grad, const Matrix out) {
  Sheet& sheet = shared_memory<Sheet>()[warp()];
  const int64_t slabs = ceil_div(c.D, kWarp), tasks = ceil_div(x.rows, kRows) * slabs;
  for (int64_t task = grid_thread() / kWarp; task < tasks; task += grid_threads() / kWarp) {
    const int64_t first_row = task / slabs * kRows, d = task % slabs * kWarp + lane();
    double value[kRows], sum[kRows] = {};
    read_down(x, first_row, d, value);
    for (int64_t first = 0; first < c.K; first += kWarp) {
      double incoming[kRows];
      read_down(grad, first_row, first + lane(), incoming);
      __syncwarp();
      PYIG_UNROLL
      for (int i = 0; i < kRows; i++) sheet[lane()][i] = incoming[i];
      __syncwarp();
      for (int k = 0; k < kWarp && first + k < c.K && d < c.D; k++) {
        const double mean = c.mean[(first + k) * c.D + d], scale = precision[(first + k) * c.D + d];
        PYIG_UNROLL
        for (int i = 0; i < kRows; i++) sum[i] += sheet[k][i] * ((mean - value[i]) * scale);
      }
    }
    PYIG_UNROLL
    for (int i = 0; i < kRows; i++) {
      const double slope = c.rectified && value[i] == 0 ? 0.0 : sum[i];
      if (d < c.D && first_row + i < x.rows)
        write(out, first_row + i, d, in_range(value[i], c.rectified) ? slope : not_a_number());
    }
  }
}

}  // namespace

bool log_prob_backward(const Context& context, Mixture& mixture, Matrix x, Matrix grad, Matrix grad_x,
                       double* grad_mean, double* grad_std) {
  Launcher launch(context);
  const Components c = mixture;
  if (grad_mean) {
    // The product takes more launches, which a small problem does not repay.
    const bool large = double(x.rows) * c.K * c.D >= 0x1p19 * launch.multiprocessors() && c.K >= 8;
    const auto packing = large && fits_float(x.dtype) && fits_float(grad.dtype) ? packing_of(launch, mixture) : nullptr;
    const auto new_sums = [&] {
      return Stats{launch.scratch<double>(c.K), launch.scratch<double>(4 * c.K * c.D), c.K, c.D};
    };
    const Stats gathered = new_sums(), dense = packing ? new_sums() : Stats{};
    bool* redo = packing ? launch.scratch<bool>(c.K) : nullptr;
    if (packing) dense_sums(launch, c, packing->tables, x, grad, dense, redo);
    gather_all(launch, x, grad, gathered, c.rectified, c.mean, redo);
    launch(parameter_gradient, launch.over(c.K * c.D), c, gathered, dense, redo, grad_mean, grad_std);
  }
  if (grad_x.data) {
    double* precision = launch.scratch<double>(c.K * c.D);
    launch(invert_variances, launch.over(c.K * c.D), c, precision);
    const int64_t blocks = launch.over(ceil_div(x.rows, kRows) * round_up(c.D, kWarp)).blocks;
    launch(input_gradient, {blocks, kThreads, kWarps * sizeof(Sheet)}, c, precision, x, grad, grad_x);
  }
  return true;
}

}  // namespace pyig
