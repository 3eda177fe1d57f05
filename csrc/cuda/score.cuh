// Scoring rows under every component: the part that log_prob, assign and mixture_stats share.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/tables.cuh"

namespace pyig {

constexpr int kSheet = 64;  // components that go through the softmax together

// A row's best score so far, and its sum of exp(score - best).
struct alignas(16) Softmax {
  double best, total;
};

// Where a chunk's results go. One of `all.data`, `index` and `marks` is set.
struct Scores {
  Matrix all;  // (N, K)

  int64_t* index;  // (N)
  double* log_likelihood;

  // Posteriors times the rows' weights, as they stand after their own sheet: only the last sheet's are final.
  // `marks` has a bit for each pair that may be live, and `weights` is written only where that bit is set.
  uint32_t* marks;           // (K, pitch / 32)
  Matrix weights;            // (N, K)
  Softmax* softmax;          // (sheets, pitch)
  const double* row_weight;  // (N), or null
  int64_t pitch;
};

// A row with a bad value scores NaN, as does a component with a bad parameter.
class Scorer {
 public:
  Scorer(Launcher&, Mixture&);

  void operator()(const Matrix& chunk, const Scores& out) const;

 private:
  const Launcher& launch_;
  std::shared_ptr<const Packing> packing_;
  bool rectified_;
  int* beyond_float_;

  template <int Groups, bool Rectified>
  bool multiply(const Matrix& chunk, const Scores& out) const;
  template <bool Rectified>
  void run(const Matrix& chunk, const Scores& out) const;
};

}  // namespace pyig
