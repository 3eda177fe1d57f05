// Weighted sums over rows, for the statistics and the gradients alike. Posteriors are sparse, so a bit marks each
// (row, component) whose weight is not zero, and only those are read.
#pragma once

#include "common/update.h"
#include "cuda/pieces.cuh"

namespace pyig {

// Each piece has sums of its own, so there are no atomics and every run gives the same bits.
struct Partials {
  Stats sums;             // by piece, with their units in whole slabs and in the order of `place`
  int team;               // the lanes that share a row. They have 4 units each, which together are a slab.
  const double* centres;  // (K, D), or null
  int* fault;             // set once a bad value has been seen

  PYIG_INLINE int slabs() const { return int(sums.D) / (4 * team); }
  PYIG_DEVICE int64_t place(int64_t piece, int64_t d) const {
    const int own = int(d) & (4 * team - 1);
    return piece * sums.D + d - own + own % 4 * team + own / 4;
  }
  PYIG_DEVICE Moments join(Moments a, Moments b) const {
    return centres ? Moments{a.zeros + b.zeros, a.positives + b.positives, a.mean + b.mean, a.scatter + b.scatter}
                   : merge(a, b);
  }
};

class Gatherer {
 public:
  // Without `centres` the result is Moments, and no weight may be negative. With them, its four fields are the Sums
  // about those centres.
  Gatherer(Launcher&, const Chunks&, Stats out, bool rectified, const double* centres = nullptr);

  void add_marked(const Matrix& chunk, const Matrix& weights, const Marks&);

  // Completes the result, which is NaN throughout after a bad value.
  void finish();

  int* fault() const { return partials_.fault; }

 private:
  const Launcher& launch_;
  Stats out_;
  bool rectified_, started_ = false;
  Pieces pieces_;
  Partials partials_;

  void merge(int parts);
};

// All of the above, for weights that are given. With `only` (K), the components that it leaves out have no rows.
void gather_all(Launcher&, const Matrix& x, const Matrix& weights, Stats out, bool rectified,
                const double* centres = nullptr, const bool* only = nullptr);

}  // namespace pyig
