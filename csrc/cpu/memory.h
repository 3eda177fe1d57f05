// Scratch memory, and hints about how memory will be used.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "common/types.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace pyig {

// Asks for huge pages under n values, as NumPy does. Faulting in small ones can take longer than the kernel.
template <class T>
void will_fill([[maybe_unused]] T* data, [[maybe_unused]] int64_t n) {
#ifdef __linux__
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHuge - 1) & -kHuge, end = uintptr_t(data + n) & -kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Starts to fetch n values into the L1 cache, or with Near = false into the L2. The address need not be valid.
template <bool Near = true, class T>
PYIG_INLINE void prefetch(const T* p, int n) {
  for (int i = 0; i < n; i += 64 / sizeof(T)) __builtin_prefetch(p + i, 0, Near ? 3 : 2);
}

// Uninitialised memory on a cache line's boundary.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t n = 0) : data_(n ? static_cast<T*>(::operator new(n * sizeof(T), kLine)) : nullptr) {
    will_fill(data_.get(), n);
  }
  Buffer(int64_t n, T value) : Buffer(n) { std::fill_n(data_.get(), n, value); }
  operator T*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(T* p) const { ::operator delete(p, kLine); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace pyig
