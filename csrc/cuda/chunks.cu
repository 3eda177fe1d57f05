#include "cuda/chunks.cuh"

namespace pyig {
namespace {

// A thread takes four units of one row.
template <class X>
__global__ void __launch_bounds__(kThreads) copy_rows(const Matrix from, const Matrix to) {
  const int64_t fours = to.row_stride / 4;
  for (int64_t i = grid_thread(); i < from.rows * fours; i += grid_threads()) {
    const int64_t unit = i % fours * 4, at = place(from, i / fours, unit);
    Elements<X, 4> elements;
    elements.load(from, int(smaller<int64_t>(from.cols - unit, 4)), [&](int j) { return at + j * from.col_stride; });
    Pack<X, 4> values;
    elements.convert(from, values.at);
    static_cast<Pack<X, 4>*>(to.data)[i] = values;
  }
}

}  // namespace

Chunks::Chunks(Launcher& launch, const Matrix& x, int64_t row_bytes) : launch_(launch), x_(x) {
  const Matrix form{nullptr, fits_float(x.dtype) ? Dtype::f32 : Dtype::f64, 0, x.cols, round_up(x.cols, 4), 1};
  if (x.cols > 1 << 30) throw std::runtime_error("The CUDA kernels take at most 2^30 units.");
  const int bytes = element_bytes(form);
  const bool in_form = x.dtype == form.dtype && x.col_stride == 1 && x.cols == form.row_stride &&
                       x.row_stride <= INT32_MAX && (uintptr_t(x.data) | uintptr_t(x.row_stride * bytes)) % 16 == 0;
  size_ = launch.budget(std::max<int64_t>(1, row_bytes + (in_form ? 0 : form.row_stride * bytes)));
  // If possible, whole waves of the scoring kernel's tiles.
  for (const int64_t wave : {768 * launch.multiprocessors(), 256 * launch.multiprocessors(), kWordRows})
    if (size_ >= wave) size_ -= size_ % wave;
  size_ = round_up(std::clamp<int64_t>(x.rows, 1, std::min<int64_t>(size_, 1 << 30)), kWordRows);
  if (!in_form) copy_ = form, copy_.data = launch.scratch<char>(size_ * form.row_stride * bytes);
}

Matrix Chunks::from(int64_t first, int64_t most) const {
  const Matrix rows = rows_of(x_, first, std::min(most, size_));
  if (!copy_.data) return rows;
  Matrix copy = copy_;
  copy.rows = rows.rows;
  launch_(copy.dtype == Dtype::f32 ? copy_rows<float> : copy_rows<double>,
          launch_.over(copy.rows * copy.row_stride / 4), rows, copy);
  return copy;
}

}  // namespace pyig
