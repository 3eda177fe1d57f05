// The instructions that C++ has no words for. The emulation has a file of this name that stands in for it.
#pragma once

#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include "cuda/threads.cuh"

namespace pyig {

// Two float16 in one register, rounded to nearest. The first is in the low bits.
PYIG_DEVICE uint32_t to_halves(float first, float second) {
  return bits_as<uint32_t>(__half2_raw(__floats2half2_rn(first, second)));
}

PYIG_DEVICE Pack<float, 2> from_halves(uint32_t bits) {
  const float2 both = __half22float2(__half2(bits_as<__half2_raw>(bits)));
  return {both.x, both.y};
}

// sum (16 × 8) += a (16 × 16) · b (16 × 8) on the tensor cores, by the whole warp. Products are exact, and their sum
// is rounded toward zero. Lane 4 g + t holds:
//   of a, columns 2 t and 2 t + 1 of rows g and g + 8, and then the same 8 columns on;
//   of b, rows 2 t and 2 t + 1 of column g, and then the same 8 rows on;
//   of sum, columns 2 t and 2 t + 1 of row g, and then of row g + 8.
PYIG_DEVICE void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  PYIG_UNROLL
  for (int half = 0; half < 2; half++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// The same with a (16 × 8) and b (8 × 8) in TF32, which is a float32 cut to 11 bits. Turing has none. Lane 4 g + t
// holds:
//   of a, column t of rows g and g + 8, and then column t + 4;
//   of b, rows t and t + 4 of column g.
PYIG_DEVICE void multiply_add(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  const auto bits = [](float value) { return __float_as_uint(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])), "r"(bits(b[1])));
#else
  __trap();
#endif
}

// The b of two multiply_add, from 32 × 4 words in shared memory. Lane i gets word i of each quarter.
PYIG_DEVICE uint4 load_factors(const Pack<uint32_t, 4>* line) {
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(unsigned(__cvta_generic_to_shared(line + lane())))
               : "memory");
  return b;
}

// __pipeline_memcpy_async from from[at] to to[at], which also brings the rest of their line into L2.
template <class T>
PYIG_DEVICE void fetch(T* to, const T* from, int at = 0) {
  static_assert(sizeof(T) == 16);
#if __CUDA_ARCH__ >= 800
  const unsigned address = unsigned(__cvta_generic_to_shared(to)) + 16 * at;
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from + at) : "memory");
#else
  __pipeline_memcpy_async(to + at, from + at, sizeof(T));
#endif
}

// Two neighbours, which should not push anything out of the caches.
PYIG_DEVICE void read_once(const float* from, float& first, float& second) {
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.f32 {%0, %1}, [%2];" : "=f"(first), "=f"(second) : "l"(from));
}

PYIG_DEVICE void write_once(float* to, float first, float second) {
  __stcs(reinterpret_cast<float2*>(to), {first, second});
}

PYIG_DEVICE void bring_into_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// exp(x) for x <= 0, to about 2e-7 (1 - x) of itself, and 0 where that is denormal.
PYIG_DEVICE float quick_exp(float x) {
  x *= float(1 / kLog2);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace pyig
