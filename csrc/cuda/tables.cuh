// A mixture's parameters, laid out for scoring in two ways.
//
// For the tensor cores, a unit's cost is a sum over its features. That sum cancels where a component is narrow and far
// from t = 0. So each component knows how far from 0 a score must be for the tolerance to cover its error, and any
// other score is done again in float64, about the mean.
#pragma once

#include "cuda/features.cuh"

namespace pyig {

constexpr int kStageUnits = 16;    // the units of one product
constexpr int kStagesPerSum = 32;  // a longer float32 sum would lose too much

PYIG_INLINE constexpr int parts_of(bool rectified) { return rectified ? 6 : 4; }

struct Tables {
  int K, groups, sheets, stages;
  int64_t D;

  float *centre, *scale;  // (stages × kStageUnits)
  Factor* coefficients;   // (stages, sheets, Part), and a spare sheet. Groups past the last are not written
  // Each (groups × kGroup). A score is start - factor · cost, and is trusted if its size is `least` or more.
  float *start, *factor, *least;

  // The exact score is peak, less ((x - mean) · inverse width)² for each unit, or `silence` for a rectified zero.
  double* peak;              // (groups × kGroup); NaN after a bad parameter
  Pack<double, 2>* normals;  // (groups × kGroup, D): mean and inverse width
  double* silence;           // the same shape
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
