// The mixture kernels read four units with one instruction, and their scratch must not grow with N. So they take the
// rows a chunk at a time, as float32 or float64 in aligned fours. Any other matrix is copied into that form.
// A chunk's sizes and stride fit an int.
#pragma once

#include "cuda/launch.cuh"

namespace pyig {

constexpr int kWordRows = 64;  // a chunk is a whole number of these, which one word of marks covers

template <class X>
PYIG_DEVICE const X* row_of(const Matrix& chunk, int row) {
  return static_cast<const X*>(chunk.data) + uint64_t{unsigned(row)} * unsigned(chunk.row_stride);
}

class Chunks {
 public:
  // The caller needs `row_bytes` of scratch for each row of a chunk.
  Chunks(Launcher&, const Matrix& x, int64_t row_bytes);

  int64_t size() const { return size_; }

  // The chunk that starts at this row. It replaces the one before. Units past the last read as 0.
  Matrix from(int64_t first, int64_t most = INT64_MAX) const;

 private:
  const Launcher& launch_;
  Matrix x_, copy_ = {};
  int64_t size_;
};

}  // namespace pyig
