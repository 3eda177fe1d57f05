// Reads and writes of a matrix of any dtype and strides.
#pragma once

#include <type_traits>

#include "cuda/threads.cuh"

namespace pyig {

PYIG_DEVICE int64_t place(const Matrix& m, int64_t row, int64_t col) { return row * m.row_stride + col * m.col_stride; }

PYIG_DEVICE double read(const Matrix& m, int64_t row, int64_t col) {
  return with_elements(m, [at = place(m, row, col)](const auto* data) { return double(data[at]); });
}

PYIG_INLINE int element_bytes(const Matrix& m) {
  return with_elements(m, [](const auto* data) { return int(sizeof *data); });
}

// N elements of a matrix whose values T holds. Loading and converting are apart, each under one switch on the
// dtype, so that the loads are in flight together and other work can hide them.
template <class T, int N>
class Elements {
 public:
  // offset(i) is the place of element i. Those from `count` on are not read, and give 0.
  template <class Offset>
  PYIG_DEVICE void load(const Matrix& m, int count, Offset offset) {
    const auto load_from = [&](const auto* data) {
      PYIG_UNROLL
      for (int i = 0; i < N; i++) bits_[i] = i < count ? Bits(data[offset(i)]) : 0;
    };
    const int bytes = element_bytes(m);
    if (bytes == 1) return load_from(static_cast<const uint8_t*>(m.data));
    if (bytes == 2) return load_from(static_cast<const uint16_t*>(m.data));
    if (bytes == 4 && sizeof(T) > 4) return load_from(static_cast<const uint32_t*>(m.data));
    load_from(static_cast<const Bits*>(m.data));
  }

  // One column, at rows first, first + Step, ... Gives how many of them lie inside the matrix.
  template <int Step = 1>
  PYIG_DEVICE int load_down(const Matrix& m, int64_t first, int64_t col) {
    const int count = col < m.cols ? (int(smaller<int64_t>(m.rows - first, N * Step)) + Step - 1) / Step : 0;
    load(m, count, [&, at = place(m, first, col)](int i) { return at + i * Step * m.row_stride; });
    return count;
  }

  PYIG_DEVICE void convert(const Matrix& m, T (&out)[N]) const {
    with_elements(m, [&]<class Element>(const Element*) {
      PYIG_UNROLL
      for (int i = 0; i < N; i++) {
        Element element = {};
        if constexpr (sizeof element <= sizeof(T)) memcpy(&element, bits_ + i, sizeof element);
        out[i] = T(element);
      }
    });
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  Bits bits_[N];
};

template <int Step = 1, class T, int N>
PYIG_DEVICE int read_down(const Matrix& m, int64_t first, int64_t col, T (&out)[N]) {
  Elements<T, N> elements;
  const int count = elements.template load_down<Step>(m, first, col);
  elements.convert(m, out);
  return count;
}

// Results are float32 or float64.
template <class T>
PYIG_DEVICE void write(const Matrix& m, int64_t row, int64_t col, T value) {
  if (m.dtype == Dtype::f64)
    static_cast<double*>(m.data)[place(m, row, col)] = value;
  else
    static_cast<float*>(m.data)[place(m, row, col)] = float(value);
}

// Whether arithmetic in float64 takes the value. False for NaN.
template <class T>
PYIG_DEVICE bool in_range(T value, bool non_negative) {
  constexpr T kMost = sizeof(T) == 4 ? FLT_MAX : kLargest<double>;
  return (non_negative ? value >= 0 : true) & (std::fabs(value) <= kMost);
}

inline Matrix rows_of(Matrix m, int64_t first, int64_t most) {
  m.data = static_cast<char*>(m.data) + first * m.row_stride * element_bytes(m);
  m.rows = smaller(most, m.rows - first);
  return m;
}

}  // namespace pyig
