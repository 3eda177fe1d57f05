// What a back end defines. Kernels know pointers and sizes, not torch; pyig/ops has checked every shape.
//
// An op that returns bool gives false when it met a value that it cannot take (NaN, infinity, a negative
// activation for the rectified family, a deviation that is not positive), and Python then finds out where.
// A back end that cannot know without waiting for its device returns true and writes NaN (or counts of -1).
// Raw pointers are contiguous. Outputs arrive uninitialised.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/types.h"

namespace pyig {

struct Context {
  int threads;   // CPU
  int device;    // CUDA
  void* stream;  // CUDA
  // Device memory from torch's allocator, given back when the last pointer goes.
  std::function<std::shared_ptr<void>(int64_t bytes)> allocate;
};

// A back end may keep what it derives from the components in `packed`, under `lock`, for later calls.
struct Mixture : Components {
  explicit Mixture(const Components& components) : Components(components) {}
  std::mutex lock;
  std::shared_ptr<void> packed;
};

struct Chain {
  std::vector<Matrix> log_emissions;           // L of (N, K_l)
  const double* log_initial;                   // (K_1)
  std::vector<const double*> log_transitions;  // L - 1 of (K_{l-1}, K_l)
};

// out (N, K), float32 or float64 = log_weight + log p(x | k).
// An entry more than `margin` below the best of its row may be written as -inf.
bool log_prob(const Context&, Mixture&, Matrix x, double margin, Matrix out);

// The gradients of sum(grad * log_prob). grad_x (N, D) may have null data; grad_mean and grad_std (K, D) may
// both be null.
bool log_prob_backward(const Context&, Mixture&, Matrix x, Matrix grad, Matrix grad_x, double* grad_mean,
                       double* grad_std);

bool assign(const Context&, Mixture&, Matrix x, int64_t* index, double* log_likelihood);

// row_weight (N) may be null, and is at most 1. log_likelihood is one number: the weighted sum.
bool mixture_stats(const Context&, Mixture&, Matrix x, const double* row_weight, Stats out, double* log_likelihood);

bool weighted_stats(const Context&, Matrix x, Matrix weights, bool rectified, Stats out);

// out = a + b. It may be either of them.
void merge_stats(const Context&, Stats a, Stats b, Stats out);

// Writes the new parameters, and the log prior at them. The current log_weight is not read.
bool maximize(const Context&, Mixture& current, Stats, Update, Maximum out);

// Writes the parameters that momentum leads to, and each component's log prior at them (K).
void extrapolate(const Context&, Components now, Momentum, Update, double* mean, double* std, double* log_prior);

// row_weight (N) may be null or signed, and weighs the pair counts alone.
bool forward_backward(const Context&, const Chain&, const double* row_weight, double* log_likelihood,
                      const std::vector<Matrix>& posteriors, const std::vector<double*>& pair_counts);

bool viterbi(const Context&, const Chain&, int64_t* states, double* log_joint);

// counts is (upper.words, lower.words). False for a word outside its range.
bool cooccurrence(const Context&, int64_t B, WordMap upper, WordMap lower, Span down, Span across, int64_t* counts);

// Gives the squared distances from some rows to all N, as float32 (some, N). Their signs do not count.
using Ruler = std::function<Matrix(const std::vector<int64_t>& rows)>;

// CPU back ends alone. Chooses K of the rows, whose `weight` (N) sums to 1, and `chance` seeds its random numbers.
// `units` is (D, N): contiguous float64, or with a ruler, of no rows.
void far_apart(Matrix units, const Ruler&, const double* weight, uint64_t chance, int64_t K, int64_t* seeds);

// CPU back ends alone. Writes each unit's variance within these clusters and its firing rate, both (D). A scatter under
// `rounding` times the squares counts as none. False without any rows.
bool suggest_prior(Stats, double rounding, double* variance, double* rate);

// CPU back ends alone. Makes up to `joins` joins of clusters, in place, among those that `neighbours` (K, each)
// links. Each loses the least likelihood, where a loss weighs more in a large cluster. `usual` (D) is a prior's
// variance. `kept` (K) tells which are left, and their moments close ranks as (4, those, D).
void join_clusters(const Context&, Stats, bool rectified, const double* usual, double least_variance,
                   const int64_t* neighbours, int64_t each, int64_t joins, bool* kept);

// CUDA back ends alone: why the kernels cannot run on this device, or nothing if they can.
std::string device_problem(int device);

}  // namespace pyig
