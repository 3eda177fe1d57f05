// Stands in for the file of this name in csrc/cuda.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/threads.cuh"

namespace pyig {

inline uint32_t to_half(float value) {
  const float size = std::fabs(value);
  if (!(size < 65520)) return value != value ? 0x7fff : value < 0 ? 0xfc00 : 0x7c00;
  const float shift = 0x1p13f * larger(bits_as<float>(bits_as<uint32_t>(size) & 0x7f800000), 0x1p-14f);
  return bits_as<uint32_t>((size + shift - shift) * 0x1p-112f) >> 13 | bits_as<uint32_t>(value) >> 31 << 15;
}

inline uint32_t to_halves(float first, float second) { return to_half(first) | to_half(second) << 16; }

inline Pack<float, 2> from_halves(uint32_t bits) { return {Half{uint16_t(bits)}, Half{uint16_t(bits >> 16)}}; }

inline void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  // Memory that was never written. Whole groups are so where there are few components, and would take most of the time.
  if (b0 == ~0u && b1 == ~0u) return void(memset(sum, 0xff, sizeof sum));
  const emulation::Operands operands{sum, a, {b0, b1}};
  emulation::meet(emulation::Meeting::product, kAllLanes, uintptr_t(&operands));
}

inline void multiply_add(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  const auto bits = bits_as<Pack<uint32_t, 4>>(Pack<float, 4>{a[0], a[1], a[2], a[3]});
  const emulation::Operands operands{sum, bits.at, {bits_as<uint32_t>(b[0]), bits_as<uint32_t>(b[1])}, true};
  emulation::meet(emulation::Meeting::product, kAllLanes, uintptr_t(&operands));
}

inline uint4 load_factors(const Pack<uint32_t, 4>* line) {
  const auto* words = reinterpret_cast<const uint32_t*>(line) + lane();
  return {words[0], words[kWarp], words[2 * kWarp], words[3 * kWarp]};
}

template <class T>
void fetch(T* to, const T* from, int at = 0) {
  __pipeline_memcpy_async(to + at, from + at, sizeof(T));
}

inline void read_once(const float* from, float& first, float& second) {
  const auto both = *reinterpret_cast<const Pack<float, 2>*>(from);
  first = both.at[0], second = both.at[1];
}

inline void write_once(float* to, float first, float second) {
  *reinterpret_cast<Pack<float, 2>*>(to) = {first, second};
}

inline void bring_into_l2(const void* line) { *static_cast<const volatile char*>(line); }

inline float quick_exp(float x) { return x < -87 ? 0.0f : std::exp(x); }

}  // namespace pyig
