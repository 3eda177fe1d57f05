// Every component's score for float32 rows that are short or mostly zeros. A score starts as that of the all-zero row,
// and each unit that is not zero adds a quadratic. Lanes run over components.
//
// That cancels where a component lies many deviations from zero, so those are left to Exact.
#pragma once

#include "cpu/exact.h"

namespace pyig {

class Sparse {
 public:
  explicit Sparse(const Components&);

  // Whether a tile is scored faster here, if few components are far. `by_row` is for write_all.
  static bool suits(const Tile<float>&, int64_t K, bool rectified, bool by_row);
  bool few_are_far() const { return int64_t(far_.size()) <= K_ / 3; }

  // Like Exact::score_all.
  void score_all(const Exact<float>&, const Tile<float>&, double* scores) const;
  // Writes out[row * K + k] for rows that are not long, with as much scratch as score_all fills.
  template <class Out>
  void write_all(const Exact<float>&, const Tile<float>&, double* scratch, Out* out) const;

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
  void cost_panel(const Stretch&, int64_t first_component, float* costs) const;
  template <class Take>
  void each_panel(const Exact<float>&, const Tile<float>&, Take) const;
  void score_far(const Exact<float>&, const Tile<float>&, double* scores) const;
};

}  // namespace pyig
