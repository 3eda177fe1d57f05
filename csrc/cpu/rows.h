// Reading a matrix of any dtype and strides a tile at a time, and writing results back.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace pyig {

constexpr int kTileRows = 128;

// Calls f(first row, rows) for each tile of a part, until it returns false.
template <class F>
bool each_tile(Part part, F f, int tile_rows = kTileRows) {
  for (int64_t begin = part.begin; begin < part.end; begin += tile_rows)
    if (!f(begin, int(std::min<int64_t>(tile_rows, part.end - begin)))) return false;
  return true;
}

inline Matrix columns_of(Matrix m, int64_t begin, int64_t end) {
  m.data = with_elements(m, [&](const auto* data) { return (void*)(data + begin * m.col_stride); });
  m.cols = end - begin;
  return m;
}

// Rows of T, each `width` long: a whole number of vectors, with zeros after the last column.
template <class T>
struct Tile {
  const T* data;
  int64_t stride, width;
  int rows;

  const T* row(int64_t i) const { return data + i * stride; }
  // Writes out[column * out_stride + row], for whole vectors of rows.
  void transpose_into(T* out, int64_t out_stride) const;
  bool within(T low, T high) const;  // false for NaN too
  bool valid(bool non_negative) const { return within(non_negative ? 0 : -kLargest<T>, kLargest<T>); }
  int64_t nonzeros(int first_rows) const;
};

// Rows that are already fit for the kernels are read in place, and others are converted into a window.
template <class T>
class Reader {
 public:
  // Tiles stay readable until `window` rows have been read. Their values are multiplied by `factor`.
  Reader(const Matrix& matrix, int64_t window, T factor = 1);
  Tile<T> read(int64_t begin, int rows);
  bool would_wrap(int rows) const { return used_ + rows > window_; }

 private:
  Matrix matrix_;
  int64_t width_, window_, used_ = 0;
  T factor_;
  Buffer<T> converted_;
};

// Calls f with the matrix's data as float* or double*.
template <class F>
void with_output(const Matrix& out, F f) {
  if (out.dtype == Dtype::f64) return f(static_cast<double*>(out.data));
  f(static_cast<float*>(out.data));
}

inline void will_fill(const Matrix& out) {
  with_output(out, [&](auto* data) { will_fill(data, out.rows * out.cols); });
}

template <class T>
void write_row(const Matrix& out, int64_t row, const T* values) {
  with_output(out, [&](auto* data) { copy_row(values, out.cols, data + row * out.row_stride); });
}

// Runs f(T{}) in float where that is exact for the input, and again in double if it meets a value out of range.
template <class F>
bool in_least_precision(bool float_will_do, F f) {
  return (float_will_do && f(float{})) || f(double{});
}

}  // namespace pyig
