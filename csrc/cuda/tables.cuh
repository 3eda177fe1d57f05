// A mixture's parameters, laid out for the scoring kernel.
//
// A row starts from the cost of all zeros, and each non-zero unit adds (a x + b) x + toll, so zeros are free.
// That sum cancels for a unit that is always on and far from zero. Such units are marked `centred`, and every
// row pays for them in the form of common/unit.h.
#pragma once

#include "cuda/launch.cuh"

namespace pyig {

constexpr int kStageUnits = 16;  // units whose coefficients are in shared memory together
constexpr int kUnitFields = 5;   // of Unit

// A stage is made of lines, each with one number for every component of a panel: first the cost of the stage's
// zeros, and then a, b and (if rectified) toll for each unit.
PYIG_INLINE constexpr int unit_lines(bool rectified) { return rectified ? 3 : 2; }
PYIG_INLINE constexpr int stage_lines(bool rectified) { return 1 + kStageUnits * unit_lines(rectified); }

// A panel is 32 × per_lane components. Its component 32 c + i is at place per_lane × i + c of a line, so that
// lane i reads all of its own at once.
template <class T>
struct Tables {
  int per_lane, panels;
  int64_t stages;
  T* coefficients;    // (panels, stages, stage_lines, line)
  T* units;           // (panels, stages × kStageUnits, kUnitFields, line), written for centred units alone
  double* peak;       // (panels × line): a score is this less the costs; NaN if a parameter is out of T's range
  unsigned* centred;  // (stages): a bit for each unit
};

struct Packing {
  cudaStream_t stream;
  Tables<float> narrow;
  Tables<double> wide;
  std::vector<std::shared_ptr<void>> memory;
};

// Packs on first use, and again on another stream, which would not wait for the first.
// Call it before taking any scratch from the launcher.
std::shared_ptr<const Packing> packing_of(Launcher&, Mixture&);

}  // namespace pyig
