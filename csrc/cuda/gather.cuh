// Weighted sums over rows, for the statistics and the gradients alike. Posteriors are sparse, so a bit marks each
// (row, component) whose weight is not zero, and only those are read.
#pragma once

#include "common/update.h"
#include "cuda/launch.cuh"

namespace pyig {

// The rows are split into parts, each with sums of its own, so there are no atomics and every run gives the same bits.
struct Parts {
  Stats sums;  // of count × K components
  int count;
  int* fault;  // set once a bad value has been seen

  PYIG_DEVICE int64_t K() const { return sums.K / count; }
  PYIG_DEVICE Moments get(int part, int64_t i) const { return sums.get(part * K() * sums.D + i); }
};

class Gatherer {
 public:
  // Without `centres` the parts hold Moments, and no weight may be negative. With them (K, D), the four fields are
  // the Sums about those centres.
  Gatherer(Launcher&, int64_t N, int64_t K, int64_t D, bool rectified, const double* centres = nullptr);

  // Bit i of marks[k * words + j] stands for row 32 j + i of component k.
  void add_marked(const Matrix& x, const Matrix& weights, const uint32_t* marks, int64_t words) const;

  // Checks x and the weights, and marks those that are not zero.
  void add(const Matrix& x, const Matrix& weights) const;

  const Parts& parts() const { return parts_; }

 private:
  Launcher& launch_;
  bool rectified_;
  const double* centres_;
  int per_lane_;
  int64_t slabs_;
  Parts parts_;
};

}  // namespace pyig
