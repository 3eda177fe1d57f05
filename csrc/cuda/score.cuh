// Scoring rows under every component: the part that log_prob, assign and mixture_stats share.
#pragma once

#include "cuda/tables.cuh"

namespace pyig {

constexpr int kWarpRows = 16, kTileRows = kWarps * kWarpRows;
constexpr int kTilesPerMultiprocessor = 2;

// Where results go. Either `all` has data, or `index` or `best` is set.
struct Scores {
  Matrix all;  // (N, K)

  int64_t* index;  // (N)
  double* log_likelihood;

  // Each row's best score and its sum of exp(score - best), and the pairs that may be live. `marks` has a bit for
  // each pair, and `marked` is written only where that bit is set.
  double *best, *total;  // (N)
  uint16_t* marks;       // (K, pitch / 16)
  double* marked;        // (K, pitch)
  int64_t pitch;         // a multiple of kTileRows
};

// A row with a bad value scores NaN, as does a component with a bad parameter.
class Scorer {
 public:
  Scorer(Launcher&, Mixture&, const Matrix& x);

  // Takes x, or some of its rows.
  void operator()(const Matrix& rows, const Scores& out) const;

 private:
  Launcher& launch_;
  std::shared_ptr<const Packing> packing_;
  int K_;
  bool rectified_;
  int64_t most_blocks_ = INT32_MAX;
  int* beyond_float_ = nullptr;
  double* carries_ = nullptr;

  template <class T, int PerLane>
  void run(const Tables<T>&, const Matrix& rows, const Scores& out) const;
};

}  // namespace pyig
