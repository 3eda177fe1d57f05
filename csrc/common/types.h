// Plain views of memory that the host and a device can both hold.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PYIG_INLINE __host__ __device__ __forceinline__
#else
#define PYIG_INLINE inline __attribute__((always_inline))
#endif

namespace pyig {

// A posterior this many nats below its row's best (under 1e-7) counts as zero.
constexpr double kLiveMargin = 16.2;

// Forward-backward raises scaled probabilities under kTiny to it, so nothing underflows and the result can only be
// too large, by at most kTiny times the largest backward factor. That is trusted until a factor reaches kTrusted.
constexpr double kTiny = 1e-100, kTrusted = 1e80;

// In the order of DTYPES in pyig/ops/backend.py.
enum class Dtype { f32, f64, f16, bf16, u8, i8, u16, i16, u32, i32, u64, i64 };

struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows, cols, row_stride, col_stride;  // strides in elements
};

struct Components {
  const double *log_weight, *mean, *std;  // (K), (K, D), (K, D)
  int64_t K, D;
  bool rectified;
};

// What one component has seen of one unit. For the Gaussian family every value counts as a positive.
struct Moments {
  double zeros, positives, mean, scatter;
};

struct Stats {
  double *count, *moments;  // (K), and (4, K, D) in the order of Moments
  int64_t K, D;

  PYIG_INLINE Moments get(int64_t i) const {
    const int64_t n = K * D;
    return {moments[i], moments[n + i], moments[2 * n + i], moments[3 * n + i]};
  }
  PYIG_INLINE void set(int64_t i, Moments m) const {
    const int64_t n = K * D;
    moments[i] = m.zeros, moments[n + i] = m.positives, moments[2 * n + i] = m.mean, moments[3 * n + i] = m.scatter;
  }
};

// How to run an M-step. A strength of 0 turns the prior off; its two arrays are read all the same.
struct Update {
  bool exact;
  double min_std, strength;
  const double *variance, *rate;  // (D)
};

struct Maximum {
  double *log_weight, *mean, *std, *log_prior;  // (K), (K, D), (K, D), and one number
};

// Momentum: where the parameters were, and by what share of their move since then they go on.
struct Momentum {
  const double *mean, *std;  // (K, D)
  double share;
};

struct WordMap {
  const int64_t* data;  // (B, H, W)
  int64_t H, W, words;
};

// A receptive field along one axis: upper position i sees `size` lower positions from offset + i * stride.
struct Span {
  int64_t size, stride, offset;

  PYIG_INLINE int64_t begin(int64_t i, int64_t extent) const { return clip(offset + i * stride, extent); }
  PYIG_INLINE int64_t end(int64_t i, int64_t extent) const { return clip(offset + i * stride + size, extent); }
  static PYIG_INLINE int64_t clip(int64_t i, int64_t extent) { return i < 0 ? 0 : i > extent ? extent : i; }
};

template <class To, class From>
PYIG_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Bfloat16 {
  uint16_t bits;
  PYIG_INLINE operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;
  PYIG_INLINE operator float() const {
    const uint32_t magnitude = bits & 0x7fffu, sign = uint32_t(bits & 0x8000u) << 16;
    const uint32_t scaled = bits_as<uint32_t>(bits_as<float>(magnitude << 13) * 0x1p112f);
    return bits_as<float>(sign | scaled | (magnitude >= 0x7c00u ? 0x7f800000u : 0u));
  }
};

// Calls f with the matrix's data as a pointer of its own element type.
template <class F>
PYIG_INLINE auto with_elements(const Matrix& m, F f) {
  switch (m.dtype) {  // clang-format off
    case Dtype::f64: return f(static_cast<const double*>(m.data));
    case Dtype::f16: return f(static_cast<const Half*>(m.data));
    case Dtype::bf16: return f(static_cast<const Bfloat16*>(m.data));
    case Dtype::u8: return f(static_cast<const uint8_t*>(m.data));
    case Dtype::i8: return f(static_cast<const int8_t*>(m.data));
    case Dtype::u16: return f(static_cast<const uint16_t*>(m.data));
    case Dtype::i16: return f(static_cast<const int16_t*>(m.data));
    case Dtype::u32: return f(static_cast<const uint32_t*>(m.data));
    case Dtype::i32: return f(static_cast<const int32_t*>(m.data));
    case Dtype::u64: return f(static_cast<const uint64_t*>(m.data));
    case Dtype::i64: return f(static_cast<const int64_t*>(m.data));
    default: return f(static_cast<const float*>(m.data));
  }  // clang-format on
}

// Whether float32 holds every value of the type exactly.
PYIG_INLINE bool fits_float(Dtype dtype) { return dtype != Dtype::f64 && dtype < Dtype::u32; }

// The largest |value| and 1 / deviation that arithmetic in T takes: their product, squared, stays finite
// when summed over any number of units. Work that exceeds float's limit is done in double.
template <class T>
constexpr double kLargest = sizeof(T) == 4 ? 1e8 : 1e72;

}  // namespace pyig
