// Stands in for CUDA's header of this name, so that a host compiler builds csrc/cuda unchanged. Tests only.
//
// Each thread of a block is a fibre, which runs until it must wait for others. One warp runs as far ahead as it
// can before the next starts, and so does one lane within it, so a missing barrier gives a wrong result.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct CUstream_st*;
using cudaError_t = const char*;  // its own description
constexpr cudaError_t cudaSuccess = nullptr;
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {
  int ptxVersion = 90;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulation {

enum class Meeting { block, warp, shuffle, ballot, product };

// What a lane brings to a product, by its address. See csrc/cuda/instructions.cuh.
struct Operands {
  float* sum;
  const uint32_t* a;
  uint32_t b[2];
  bool tf32 = false;
};
void multiply(const uint64_t* brought);

// Waits until the whole block or warp has come to the same kind of meeting. Gives what each lane brought.
const uint64_t* meet(Meeting, unsigned lanes, uint64_t brought);
cudaError_t launch(const cudaLaunchConfig_t&, const void* kernel, const std::function<void()>& body);
cudaError_t allow_shared(const void* kernel, int bytes);

}  // namespace emulation

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulation::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments... given) {
  const std::tuple<Parameters...> arguments(given...);
  return emulation::launch(*config, reinterpret_cast<const void*>(kernel), [&] { std::apply(kernel, arguments); });
}

inline void __syncthreads() { emulation::meet(emulation::Meeting::block, ~0u, 0); }
inline void __syncwarp() { emulation::meet(emulation::Meeting::warp, ~0u, 0); }

inline unsigned __ballot_sync(unsigned lanes, int vote) {
  return unsigned(*emulation::meet(emulation::Meeting::ballot, lanes, vote != 0));
}

template <class T>
T __shfl_sync(unsigned lanes, T value, int from) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  const uint64_t* all = emulation::meet(emulation::Meeting::shuffle, lanes, bits);
  memcpy(&value, all + from % 32, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int flip) {
  return __shfl_sync(lanes, value, int(threadIdx.x) ^ flip);
}

// Fibres change only at meetings, so any update is atomic.
template <class T>
void atomicAdd(T* at, T value) {
  *at += value;
}
template <class T>
void atomicMax(T* at, T value) {
  if (value > *at) *at = value;
}
template <class T>
void atomicOr(T* at, T value) {
  *at |= value;
}

template <class T>
T __ldg(const T* at) {
  return *at;
}
inline float __fdividef(float a, float b) { return a / b; }
inline int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }
inline int __ffsll(uint64_t bits) { return __builtin_ffsll(int64_t(bits)); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
