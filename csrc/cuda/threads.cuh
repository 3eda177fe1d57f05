// What every kernel shares: where a thread stands, and reductions.
// Grids and blocks have one dimension, and a block is a whole number of warps.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>

#include "common/special.h"

#define PYIG_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define PYIG_PRAGMA(text) _Pragma(#text)
#else
#define PYIG_PRAGMA(text)
#endif
#define PYIG_UNROLL PYIG_PRAGMA(unroll)
#define PYIG_UNROLL_BY(n) PYIG_PRAGMA(unroll(n))
#define PYIG_ROLLED PYIG_UNROLL_BY(1)

extern __shared__ uint4 block_memory[];

namespace pyig {

constexpr int kWarp = 32, kThreads = 256, kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffffu;
template <class T>
constexpr T kLowest = T(sizeof(T) == 4 ? -FLT_MAX : -DBL_MAX);

PYIG_INLINE int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
PYIG_INLINE int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }
PYIG_INLINE double not_a_number() { return bits_as<double>(uint64_t{0x7ff8} << 48); }

template <class T>
PYIG_DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(block_memory);
}

PYIG_DEVICE int lane() { return threadIdx.x % kWarp; }
PYIG_DEVICE int warp() { return threadIdx.x / kWarp; }
PYIG_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
PYIG_DEVICE int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

// N values that the widest instructions move.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T at[N];
};

// clang-format off
struct Add { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return a + b; } };
struct Times { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return a * b; } };
struct Max { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return larger(a, b); } };
struct Min { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return smaller(a, b); } };
struct Or { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return a | b; } };
// clang-format on

// The value of the lane whose number differs from this one's by the bits of `step`.
template <class T>
PYIG_DEVICE T from_lane_across(T value, int step) {
  struct Words {
    unsigned at[sizeof(T) / 4];
  } words = bits_as<Words>(value);
  PYIG_UNROLL
  for (unsigned& word : words.at) word = __shfl_xor_sync(kAllLanes, word, step);
  return bits_as<T>(words);
}

// Gives every lane the result over its group of `Lanes` neighbours.
template <int Lanes = kWarp, class T, class Op>
PYIG_DEVICE T across_lanes(T value, Op op) {
  PYIG_UNROLL
  for (int step = Lanes / 2; step; step /= 2) value = op(value, from_lane_across(value, step));
  return value;
}

// The sum over this lane and those before it.
PYIG_DEVICE int up_to_lane(int value) {
  PYIG_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const int earlier = __shfl_sync(kAllLanes, value, (lane() + kWarp - step) % kWarp);
    value += lane() >= step ? earlier : 0;
  }
  return value;
}

// Swaps lanes and bits: bit j of lane i becomes bit i of lane j.
PYIG_DEVICE unsigned transposed(unsigned bits) {
  PYIG_UNROLL
  for (unsigned step = kWarp / 2, low = 0xffff; step; step /= 2, low ^= low << step) {
    const unsigned theirs = __shfl_xor_sync(kAllLanes, bits, step);
    bits = lane() & step ? (bits & ~low) | (theirs >> step & low) : (bits & low) | (theirs & low) << step;
  }
  return bits;
}

// Gives every thread the result over the same lane of all warps. `room` has a place for each thread.
template <class T, class Op>
PYIG_DEVICE T across_warps(T value, Op op, T* room) {
  room[threadIdx.x] = value;
  __syncthreads();
  value = room[lane()];
  for (unsigned i = lane() + kWarp; i < blockDim.x; i += kWarp) value = op(value, room[i]);
  __syncthreads();
  return value;
}

// For kernels whose only use of shared memory is this. It takes a T for each thread.
constexpr int kReductionBytes = kThreads * sizeof(double);
template <class T, class Op>
PYIG_DEVICE T across_block(T value, Op op) {
  return across_lanes(across_warps(value, op, shared_memory<T>()), op);
}

}  // namespace pyig
