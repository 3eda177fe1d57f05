// A cheap upper bound on every component's score, so that only a few per row need the exact one.
//
// Each unit is scaled to t in [-1, 1]. A component's cost there is a quadratic in t, which one 16-bit dot
// product with (t, t²) gives for a whole vector of components, and a row pays only for its non-zero units.
// The rectified family adds a 16-bit toll for firing. Every shortcut errs toward a lower cost, so the bound holds
// for any input, and a loose one costs time alone:
//  - t is clamped, which moves it toward every mean;
//  - a component too narrow for 16 bits is widened, at the same height;
//  - roundings go down, or their worst case is taken off;
//  - true sums are never negative, so wrapping around 2³² can only lower them.
#pragma once

#include "cpu/exact.h"

namespace pyig {

class Screen {
 public:
  template <class T>
  Screen(const Context&, const Components&, const Exact<T>&);

  // Whether screening can pay for its overhead per row.
  static bool suits(int64_t K, int64_t D) { return K >= 12 && K * D >= 1024 && K <= 65536 && D <= 16384; }

  // One thread's bounds for one tile.
  class Bounds {
   public:
    explicit Bounds(const Screen&);

    template <class T>
    void compute(const Tile<T>&);

    // The component with about the highest bound.
    int favourite(int row) const;
    // Whether a component's bound lies over `margin` above its true score. It is then no longer the favourite.
    bool dismiss(int row, int component, double score, double margin);
    // Writes row << 16 | component for each pair that may score within `margin` of its row's `best`, but for the
    // pairs given. Returns how many. Neighbours in the list share a few components, which stay in L1.
    int64_t reaching(int rows, const double* best, double margin, int64_t given, const int32_t* row,
                     const int32_t* component, int32_t* out);

   private:
    const Screen& screen_;
    // For one block of units: each row's (t, t²), and a bit for each that is not zero.
    Buffer<int32_t> features_;
    uint64_t listed_[kTileRows];
    int64_t stride_;               // not a large power of two, which would crowd one cache set
    Buffer<uint32_t> costs_;       // (row, padded K)
    Vec<float> slack_[kTileRows];  // a row's bound is the ceiling and the sum of these, less cost / per_nat

    // The highest cost at which a row's bound reaches a score.
    double cost_of(int row, double score) const {
      return (screen_.ceiling_ + sum_of(slack_[row]) - score) * screen_.per_nat_ + 1;
    }
    template <bool Rectified, class T>
    void list(const Tile<T>&, int64_t first_unit);
    template <bool Rectified, bool Dense, int Vectors, class T>
    void add_block(const Tile<T>&, int64_t first_component, int64_t block);
  };

 private:
  int64_t K_, width_, padded_;
  bool rectified_;
  int panel_;  // components screened side by side
  double per_nat_, ceiling_;
  Buffer<double> centre_;
  Buffer<float> inverse_reach_, steps_, common_toll_;  // (width)
  Buffer<int32_t> weights_;                            // (panel, unit, the panel's weights and then its tolls)
  Buffer<uint32_t> start_;                             // (padded K)

  int64_t unit_stride() const { return rectified_ ? panel_ + round_up(panel_ / 2, kInts) : panel_; }
  void choose_scales(const Components&);
  template <bool Rectified, class T>
  std::pair<double, double> pack(const Components&, const Exact<T>&, int64_t k);
};

}  // namespace pyig
