// Scoring rows under every component: the part that log_prob, assign and mixture_stats share.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/tables.cuh"

namespace pyig {

// A row after one sheet: its best score so far, its sum of exp(score - best), and a bit for each of the sheet's
// components that may be live.
struct Softmax {
  double best, total;
  uint64_t live;
};

// Where a chunk's results go. One of `all.data`, `index` and `softmax` is set.
struct Scores {
  Matrix all;  // (N, K)

  int64_t* index;  // (N)
  double* log_likelihood;

  Softmax* softmax;  // (sheets, pitch)
  // (K, pitch): posteriors as they stand after their own sheet, written only where they may be live. They are float32
  // if the chunk is.
  void* posteriors;
  int64_t pitch;
};

// A row with a bad value scores NaN, as does a component with a bad parameter.
class Scorer {
 public:
  Scorer(Launcher&, Mixture&);

  // No chunk may be larger than one before it.
  void operator()(const Matrix& chunk, const Scores& out);

 private:
  Launcher& launch_;
  std::shared_ptr<const Packing> packing_;
  bool rectified_;
  int* beyond_float_;
  float* held_ = nullptr;  // all scores of a chunk that has few rows

  template <int Sheets, bool Rectified>
  void multiply(const Matrix& chunk, const Scores& out, bool apart) const;
  template <bool Rectified>
  void run(const Matrix& chunk, const Scores& out);
};

}  // namespace pyig
