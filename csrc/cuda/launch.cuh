// The host's side of every op: its device and stream, scratch memory, and checked launches. Nothing here waits.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/ops.h"
#include "cuda/matrix.cuh"

namespace pyig {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads = kThreads;
  int64_t shared_bytes = 0;
};

// Makes the context's device current for as long as it lives, and holds the op's scratch. Torch's allocator hands
// freed memory only to later work on the same stream, so scratch may be given back while kernels still wait to run.
class Launcher {
 public:
  explicit Launcher(const Context& context) : context_(context) {
    check(cudaGetDevice(&previous_));
    if (previous_ != context.device) check(cudaSetDevice(context.device));
  }
  ~Launcher() {
    if (previous_ != context_.device) cudaSetDevice(previous_);
  }
  Launcher(const Launcher&) = delete;

  cudaStream_t stream() const { return static_cast<cudaStream_t>(context_.stream); }
  int multiprocessors() const { return attribute(cudaDevAttrMultiProcessorCount); }
  int most_shared_bytes() const { return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

  // How many things of this size a piece of scratch should hold at most, and at least one. Scratch that would
  // grow with the rows is held to 2 MiB for each multiprocessor, which is 264 MiB on an H100.
  int64_t budget(int64_t bytes) const { return std::max<int64_t>(1, (int64_t{multiprocessors()} << 21) / bytes); }

  template <class T>
  T* scratch(int64_t n) {
    const int64_t bytes = round_up(std::max<int64_t>(n, 1) * sizeof(T), kAlignment);
    // That variable is set for the sanitizers, which see only the ends of whole allocations.
    static const bool apart = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    if (apart || bytes > kPoolBytes / 4) return static_cast<T*>(allocate(std::max<int64_t>(n, 1) * sizeof(T)));
    if (bytes > pool_left_) pool_ = static_cast<char*>(allocate(pool_left_ = kPoolBytes));
    return reinterpret_cast<T*>(pool_ + (pool_left_ -= bytes));
  }

  template <class T>
  T* clear(T* data, int64_t n) const {
    if (n) check(cudaMemsetAsync(data, 0, n * sizeof(T), stream()));
    return data;
  }

  template <class T>
  T* zeros(int64_t n) {
    return clear(scratch<T>(n), n);
  }

  // Hands over the scratch taken so far, for tables that outlive the op.
  std::vector<std::shared_ptr<void>> release() {
    pool_left_ = 0;
    return std::move(held_);
  }

  // A grid for a kernel that strides over n items, with a thread for each until the device is full several times.
  Grid over(int64_t n) const { return {std::min<int64_t>(ceil_div(n, kThreads), 32 * multiprocessors())}; }

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) const {
    if (grid.blocks == 0) return;
    if (grid.blocks > INT32_MAX) throw std::runtime_error("The problem needs more blocks than CUDA can launch.");
    // Always the same limit, so that host threads that launch one kernel cannot lower it for each other.
    if (grid.shared_bytes > 48 << 10)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes()));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(grid.blocks)), config.blockDim = dim3(unsigned(grid.threads));
    config.dynamicSmemBytes = size_t(grid.shared_bytes), config.stream = stream();
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  // Each allocation is a call of Python, so small pieces share one.
  static constexpr int64_t kPoolBytes = 1 << 20, kAlignment = 256;
  const Context& context_;
  int previous_ = 0;
  std::vector<std::shared_ptr<void>> held_;
  char* pool_ = nullptr;
  int64_t pool_left_ = 0;

  void* allocate(int64_t bytes) { return held_.emplace_back(context_.allocate(bytes)).get(); }

  int attribute(cudaDeviceAttr name) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, context_.device));
    return value;
  }
};

}  // namespace pyig
