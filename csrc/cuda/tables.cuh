// A mixture's parameters, laid out for scoring in two ways.
//
// For the tensor cores, a unit's cost is a sum over its features. That sum cancels where a component is narrow and far
// from t = 0. So each component knows how far from 0 a score must be for the tolerance to cover its error, and any
// other score is done again in float64, about the mean.
#pragma once

#include "cuda/features.cuh"

namespace pyig {

constexpr int kStageUnits = 16, kGroup = 16;  // the units and the components of one piece of the coefficients
constexpr int kStagesPerSum = 32;             // a longer float32 sum would lose too much

// A piece has a line for each Part of the coefficients. In a line, each lane has the b of two multiply_add. They are
// ordered so that lane 4 g + t brings units 4 t to 4 t + 3, and gets the sums of components 4 t to 4 t + 3.
using Line = uint4[kWarp];
PYIG_INLINE constexpr int piece_lines(bool rectified) { return rectified ? 6 : 4; }

struct Tables {
  int K, groups, stages;
  int64_t D;

  float *centre, *scale;  // (stages × kStageUnits)
  Line* pieces;           // (stages, groups, piece_lines)
  // Each (groups × kGroup). A score is start - factor · cost, and is trusted if its size is `least` or more.
  float *start, *factor, *least;

  // The exact score is peak, less ((x - mean) · inverse width)² for each unit, or `silence` for a rectified zero.
  double* peak;              // (groups × kGroup); NaN after a bad parameter
  Pack<double, 2>* normals;  // (groups × kGroup, D): mean and inverse width
  double* silence;           // the same shape

  template <bool Rectified>
  PYIG_DEVICE Scaling<Rectified> scaling(int64_t unit) const {
    return {Rectified ? Four{} : *reinterpret_cast<const Four*>(centre + unit),
            *reinterpret_cast<const Four*>(scale + unit)};
  }
};

struct Packing {
  cudaStream_t stream;
  Tables tables;
  std::vector<std::shared_ptr<void>> memory;
};

// Packs on first use, and again on another stream, which would not wait for the first.
// Call it before taking any scratch from the launcher.
std::shared_ptr<const Packing> packing_of(Launcher&, Mixture&);

}  // namespace pyig
