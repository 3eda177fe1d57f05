// A product on the tensor cores, by the four warps of a block: each has 16 × 16 halves in registers, and all have the
// same 16 × 64 in shared memory. On Hopper it runs while they go on. Elsewhere it is done at once, by multiply_add.
#pragma once

#include "cuda/instructions.cuh"

namespace pyig {

constexpr int kProductThreads = 4 * kWarp;
constexpr int kGroup = 16, kSheet = 64, kSheetGroups = kSheet / kGroup;  // columns

// The second factor. Each group of its columns is a line for load_factors.
struct alignas(16) Factor {
  Pack<uint32_t, 4> lines[kSheetGroups][kWarp];

  // Word t holds entries 4 t + 2 half and the next, of one column. The order is such that lane 4 g + t brings entries
  // 4 t to 4 t + 3 of the first factor's rows, and gets columns 4 t to 4 t + 3 of each group.
  PYIG_DEVICE Pack<uint32_t, 4>& words(int column, int half) {
    const int own = column % kGroup;
    return lines[column / kGroup][8 * ((own & 2) + half) + own / 4 * 2 + own % 2];
  }
};

// Starts the block's copy of some factors into shared memory.
template <int Count>
PYIG_DEVICE void fetch_factors(Factor* to, const Factor* from) {
  static_assert(sizeof(Factor) == kProductThreads * sizeof(uint4));
  uint4* own_to = reinterpret_cast<uint4*>(to) + threadIdx.x;
  const uint4* own_from = reinterpret_cast<const uint4*>(from) + threadIdx.x;
  PYIG_UNROLL
  for (int i = 0; i < Count; i++) fetch(own_to, own_from, i * kProductThreads);
}

// After this, all that the block has fetched has arrived, and no warp still uses what came before.
PYIG_DEVICE void await_fetched() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();  // this stage has arrived
}

// Terms are added in batches, from open() to close(). The sums may be touched only after await().
struct Product {
  float sums[kSheet / 8][4];  // each as the sum of multiply_add

  // The lane's row (0 or 1, which lie 8 apart), and its column (0 to 3) of a group.
  PYIG_DEVICE float& at(int row, int group, int column) { return sums[2 * group + column / 2][2 * row + column % 2]; }

  template <class F>
  PYIG_DEVICE void each(F f) {
    PYIG_UNROLL
    for (int i = 0; i < kSheet / 2; i++) f(sums[i / 4][i % 4], i);
  }
  PYIG_DEVICE void scale(float by) {
    each([&](float& sum, int) { sum *= by; });
  }
  PYIG_DEVICE void add(const Product& other) {
    each([&](float& sum, int i) { sum += other.sums[i / 4][i % 4]; });
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  PYIG_DEVICE void open(bool keep = true) {
    if (keep) pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }
  static PYIG_DEVICE void close() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  // Waits for all batches but the last few.
  template <int Later>
  PYIG_DEVICE void await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
    pin();
  }

  // sums = a · b[which], plus the old sums if they are kept.
  PYIG_DEVICE void multiply(const uint32_t (&a)[4], const Factor* b, int which, bool keep) {
    // Its address, and the steps between quarters of a line along each axis, in 16 bytes.
    const unsigned address = unsigned(__cvta_generic_to_shared(b)) / 16 + which * kProductThreads;
    const uint64_t where = (address + (8 << 16)) | uint64_t{16} << 32;
#define PYIG_FOUR(c, i) c(sums[i][0]), c(sums[i][1]), c(sums[i][2]), c(sums[i][3])
#define PYIG_PRODUCT(c, kept)                                                                                       \
  asm volatile(                                                                                                     \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, " \
      "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, " \
      "%34, %35}, %36, %37, 1, 1, 0;"                                                                               \
      : PYIG_FOUR(c, 0), PYIG_FOUR(c, 1), PYIG_FOUR(c, 2), PYIG_FOUR(c, 3), PYIG_FOUR(c, 4), PYIG_FOUR(c, 5),       \
        PYIG_FOUR(c, 6), PYIG_FOUR(c, 7)                                                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(where), "n"(kept))
    if (keep)
      PYIG_PRODUCT("+f", 1);
    else
      PYIG_PRODUCT("=f", 0);
  }

 private:
  // Keeps the compiler from moving a use of the sums across this point.
  PYIG_DEVICE void pin() {
    each([](float& sum, int) { asm volatile("" : "+f"(sum)); });
  }
#else
  PYIG_DEVICE void open(bool = true) {}
  static PYIG_DEVICE void close() { __syncwarp(); }  // or the compiler loads so far ahead that it spills
  template <int Later>
  PYIG_DEVICE void await() {}

  PYIG_DEVICE void multiply(const uint32_t (&a)[4], const Factor* b, int which, bool keep) {
    if (!keep) *this = {};
    PYIG_UNROLL
    for (int group = 0; group < kSheetGroups; group++) {
      const uint4 line = load_factors(b[which].lines[group]);
      multiply_add(sums[2 * group], a, line.x, line.y), multiply_add(sums[2 * group + 1], a, line.z, line.w);
    }
  }
#endif
};

}  // namespace pyig
