// What every kernel shares: where a thread stands, and reductions.
// Grids and blocks have one dimension, and a block is a whole number of warps.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>

#include "common/special.h"

#define PYIG_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define PYIG_UNROLL _Pragma("unroll")
#define PYIG_ROLLED _Pragma("unroll 1")
#else
#define PYIG_UNROLL
#define PYIG_ROLLED
#endif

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

// N values that one instruction moves.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
  T at[N];
};

// clang-format off
struct Add { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return a + b; } };
struct Times { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return a * b; } };
struct Max { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return larger(a, b); } };
struct Min { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return smaller(a, b); } };
struct Or { template <class T> PYIG_DEVICE T operator()(T a, T b) const { return a | b; } };
// clang-format on

// Gives every lane the result over its group of `Lanes` neighbours.
template <int Lanes = kWarp, class T, class Op>
PYIG_DEVICE T across_lanes(T value, Op op) {
  PYIG_UNROLL
  for (int step = Lanes / 2; step; step /= 2) value = op(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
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

// For kernels of kThreads whose only use of shared memory, kReductionBytes of it, is this.
constexpr int kReductionBytes = kThreads * sizeof(double);
template <class Op>
PYIG_DEVICE double across_block(double value, Op op) {
  return across_lanes(across_warps(value, op, shared_memory<double>()), op);
}

}  // namespace pyig
