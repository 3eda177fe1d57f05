// Every component's score for float32 rows that are mostly zeros. A score starts as that of the all-zero row, and each
// unit that is not zero adds a quadratic. Lanes run over components.
//
// That cancels where a component lies many deviations from zero, so those are left to Exact.
#pragma once

#include "cpu/exact.h"

namespace pyig {

class Sparse {
 public:
  explicit Sparse(const Components&);

  // Whether a tile is scored faster here.
  static bool suits(const Tile<float>&, int64_t K, bool rectified);

  // Like Exact::score_all.
  void score_all(const Exact<float>&, const Tile<float>&, double* scores) const;

 private:
  int64_t K_, width_;
  int fields_, panel_;        // a panel's components are scored side by side
  Buffer<float> table_;       // (panel, unit, field, the panel's components): the factors of x², x and 1
  Buffer<double> start_;      // (K)
  std::vector<int32_t> far_;  // the components that are left to Exact

  struct Stretch;
  template <bool Rectified>
  bool pack(const Components&, int64_t k);
  template <bool Rectified, int Vectors>
  void add_panel(const Stretch&, int64_t first_component, double* scores) const;
};

}  // namespace pyig
