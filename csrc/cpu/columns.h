// The gradient's sums where most of its weights count. Each unit lists its float32 values that are not zero, and
// lanes run over components.
//
// Sums are about zero, so that all components share each value and its square. That cancels where a mean lies many
// deviations away, and those few (component, unit) are summed one by one, about their own mean.
#pragma once

#include "common/unit.h"
#include "cpu/rows.h"

namespace pyig {

class Columns {
 public:
  explicit Columns(const Components&);

  bool pays() const { return c_.K >= 2 * kInts && 4 * int64_t(far_.size()) < c_.K * c_.D; }

  // Writes the Sums of some rows about the means, as (4, K, D). False for a value out of float32's range.
  bool sum(const Matrix& x, const Matrix& weights, Part, double* out) const;

 private:
  const Components& c_;
  int64_t panels_;
  int panel_;                          // components that are summed side by side
  std::vector<int64_t> far_, begins_;  // the far components of each (panel, unit), and where those begin

  template <bool Rectified, int Vectors>
  class Summer;
};

}  // namespace pyig
