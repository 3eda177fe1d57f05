// What the tensor cores multiply. Features and their factors are each split into two float16, which hold 22 bits.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/product.cuh"

namespace pyig {

using Four = Pack<float, 4>;
constexpr float kLowScale = 2048;  // lifts the second float16 clear of the denormals

// The power of two to divide by, so that values up to this one fit float16.
PYIG_DEVICE double divisor_for(double largest) {
  return bits_as<double>(bits_as<uint64_t>(larger(largest, 0x1p-100)) & uint64_t{0x7ff} << 52) / 0x1p14;
}

// Two neighbouring values, each high + low / kLowScale. One that overflows float16 makes every sum NaN.
struct Split {
  uint32_t high, low;

  Split() = default;
  PYIG_DEVICE Split(float first, float second) : high(to_halves(first, second)) {
    const Pack<float, 2> kept = from_halves(high);
    low = to_halves((first - kept.at[0]) * kLowScale, (second - kept.at[1]) * kLowScale);
  }
};

// Units `first` to `first` + 3 of a chunk's row. Past the ends they are some others, which must then count for nothing.
PYIG_DEVICE const Four* four_of(const Matrix& chunk, int row, int first) {
  const float* values = row_of<float>(chunk, smaller(row, int(chunk.rows) - 1));
  return reinterpret_cast<const Four*>(values + unsigned(first < int(chunk.cols) ? first : 0));
}

// A unit is scaled to t = (x - centre) · scale. Its features are t², t and, if it is rectified, whether it fired.
enum Part { kSquareHigh, kSquareLow, kLinearHigh, kLinearLow, kFiredHigh, kFiredLow };

// The centres and scales of four units. A rectified centre is 0.
template <bool Rectified>
struct Scaling {
  Four centre, scale;

  PYIG_DEVICE float operator()(float x, int unit) const {
    return (Rectified ? x : x - centre.at[unit]) * scale.at[unit];
  }
};

// The features of a lane's 8 values, as the first factors of products.
template <bool Rectified>
struct Features {
  uint32_t of[kFiredHigh + 1][4];

  // Takes the two values of one register, and their t.
  PYIG_DEVICE void put(int slot, float x, float y, float s, float t) {
    const Split linear(s, t), square(s * s, t * t);
    of[kSquareHigh][slot] = square.high, of[kSquareLow][slot] = square.low;
    of[kLinearHigh][slot] = linear.high, of[kLinearLow][slot] = linear.low;
    // 1 if it fired, and -inf for a negative value, so that no sum of its row is finite.
    const auto fired = [](float value) { return fminf(value * 0x1p100f * 0x1p100f, 1); };
    if (Rectified) of[kFiredHigh][slot] = to_halves(fired(x), fired(y));
  }
};

}  // namespace pyig
