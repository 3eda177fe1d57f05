#include "cpu/rows.h"

namespace pyig {

template <class T>
void Tile<T>::transpose_into(T* out, int64_t out_stride) const {
  constexpr int W = kLanes<T>;
  for (int first = 0; first < rows; first += W) {
    const T* from[W];
    PYIG_UNROLL for (int i = 0; i < W; i++) from[i] = row(std::min(first + i, rows - 1));
    T* to = out + first;
    for (int64_t d = 0, n = width; d < n; d += W) {
      Vec<T> square[W];
      PYIG_UNROLL for (int i = 0; i < W; i++) square[i] = load(from[i] + d);
      transpose<T>(square);
      PYIG_UNROLL for (int i = 0; i < W; i++) store(to, square[i]), to += out_stride;
    }
  }
}

// This is where a tile is first read, so it fetches ahead.
template <class T>
bool Tile<T>::within(T low, T high) const {
  const int64_t ahead = stride == width ? 4096 / sizeof(T) : 4 * stride;
  auto inside = Vec<T>{} == 0;
  for (int i = 0; i < rows; i++)
    for (const T *at = row(i), *end = at + width; at < end; at += kLanes<T>) {
      prefetch(at + ahead, 1);
      inside &= (load(at) >= low) & (load(at) <= high);
    }
  return reduce(inside, [](auto a, auto b) { return a & b; });
}

template <class T>
int64_t Tile<T>::nonzeros(int first_rows) const {
  int64_t n = 0;
  for (int i = 0; i < first_rows; i++)
    for (int64_t d = 0; d < width; d += kLanes<T>) n += __builtin_popcount(nonzero(load(row(i) + d)));
  return n;
}

template <class T>
Reader<T>::Reader(const Matrix& matrix, int64_t window, T factor)
    : matrix_(matrix), width_(round_up(matrix.cols, kInts)), window_(std::min(window, matrix.rows)), factor_(factor) {
  const Dtype own = sizeof(T) == 4 ? Dtype::f32 : Dtype::f64;
  if (matrix.dtype != own || matrix.col_stride != 1 || matrix.cols != width_ || factor != 1)
    converted_ = Buffer<T>(window_ * width_);
}

template <class T>
Tile<T> Reader<T>::read(int64_t begin, int rows) {
  if (would_wrap(rows)) used_ = 0;
  const int64_t place = used_, D = matrix_.cols, down = matrix_.row_stride, across = matrix_.col_stride;
  used_ += rows;
  if (!converted_) return {static_cast<const T*>(matrix_.data) + begin * down, down, width_, rows};

  T* out = converted_ + place * width_;
  with_elements(matrix_, [&, width = width_, factor = factor_](const auto* data) {
    const auto* in = data + begin * down;
    for (int i = 0; i < rows; i++) std::fill_n(out + (i + 1) * width - kInts, kInts, T(0));
    if (across == 1) {
      for (int i = 0; i < rows; i++)
        PYIG_VECTORISE for (int64_t d = 0; d < D; d++) out[i * width + d] = T(in[i * down + d]) * factor;
    } else {
      // A few columns at a time, so that a transposed matrix is read along its cache lines.
      for (int64_t first = 0; first < D; first += 8)
        for (int i = 0; i < rows; i++)
          for (int64_t d = first; d < std::min(first + 8, D); d++)
            out[i * width + d] = T(in[i * down + d * across]) * factor;
    }
  });
  return {out, width_, width_, rows};
}

template struct Tile<float>;
template struct Tile<double>;
template class Reader<float>;
template class Reader<double>;

}  // namespace pyig
