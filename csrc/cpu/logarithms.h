// Forward-backward in logarithms, a row at a time and over the states whose emission is not -inf. It is right for any
// row, and the fastest way where nearly all states are ruled out, as a fitted chain's are.
#pragma once

#include "cpu/chain.h"

namespace pyig {

template <class T>
class Logarithms {
 public:
  // Posteriors under `least` are written as zero.
  Logarithms(const Emissions<T>& emissions, double least)
      : emissions_(emissions), steps_(emissions.steps), least_(least) {}

  // Whether the tile has so few pairs of possible states that this beats matrix products.
  bool pays(int rows) const {
    int64_t pairs = 0, entries = 0;
    for (const Step& s : steps_) entries += s.from * s.K;
    for (int i = 0; i < rows; i++) {
      for (int64_t l = 0, before = 1, n = 0; l < std::ssize(steps_); l++, before = std::exchange(n, 0)) {
        emissions_.each_possible(l, i, [&](int32_t, unsigned bits) { n += __builtin_popcount(bits); });
        pairs += before * n;
      }
      if (pairs * kEntriesPerPair > entries * std::min(i + 8, rows)) return false;
    }
    return true;
  }

  // Writes the posteriors of the tile's row i, and gives its log-likelihood.
  double smooth(int i, double weight, const std::vector<Matrix>& posteriors, int64_t row) {
    while (layers_.size() < steps_.size()) layers_.emplace_back(steps_[layers_.size()]);
    for (size_t l = 0; l < steps_.size(); l++) forward(l, i);
    const double total = normalise(layers_.back().values, layers_.back().n);
    for (size_t l = steps_.size(); l-- > 0;) {
      const Layer& layer = layers_[l];
      with_output(posteriors[l], [&](auto* out) {
        std::fill_n(out += row * posteriors[l].row_stride, steps_[l].K, 0);
        for (int k = 0; k < layer.n; k++) out[layer.states[k]] = layer.values[k] > least_ ? layer.values[k] : 0;
      });
      if (l) backward(l, weight);
    }
    return total;
  }

  void add_pair_counts(size_t l, double* out) const {
    const int64_t n = layers_.empty() ? 0 : steps_[l].from * steps_[l].K;
    PYIG_VECTORISE for (int64_t i = 0; i < n; i++) out[i] += layers_[l].pairs[i];
  }

 private:
  static constexpr int kEntriesPerPair = 80;  // of a matrix, which take as long as one pair here

  struct Layer {
    int n = 0;
    Buffer<int32_t> states;  // the n possible ones
    Buffer<double> values;   // their log alpha, and then their posterior
    Buffer<double> sources;  // (n, the last layer's n): the chance that each came from each
    Buffer<double> pairs;

    explicit Layer(const Step& s)
        : states(s.width + kInts), values(s.K), sources(s.from * s.K), pairs(s.from * s.K, 0) {}
  };
  const Emissions<T>& emissions_;
  const std::vector<Step>& steps_;
  const double least_;
  std::vector<Layer> layers_;  // none until a row needs them

  // Turns logarithms into shares, which are all 0 if none is possible. Gives the logarithm of their sum.
  static PYIG_INLINE double normalise(double* values, int n) {
    if (n == 1) return std::exchange(values[0], values[0] > -kInfinity);
    double top = -DBL_MAX, sum = 0;
    for (int k = 0; k < n; k++) top = larger(top, values[k]);
#pragma omp simd reduction(+ : sum)
    for (int k = 0; k < n; k++) sum += values[k] = exponential(values[k] - top);
    if (sum == 0) return -kInfinity;
    for (int k = 0; k < n; k++) values[k] *= 1 / sum;
    return top + logarithm(sum);
  }

  void forward(size_t l, int i) {
    Layer& layer = layers_[l];
    const T* emission = emissions_.row(l, i);
    layer.n = emissions_.list_possible(l, i, layer.states);
    for (int64_t k = 0; k < layer.n; k++) {
      const double* into = steps_[l].log_transition + layer.states[k];
      double reached = *into;
      if (l) {
        const Layer& before = layers_[l - 1];
        double* sources = layer.sources + k * before.n;
        for (int j = 0; j < before.n; j++) sources[j] = before.values[j] + into[before.states[j] * steps_[l].K];
        reached = normalise(sources, before.n);
      }
      layer.values[k] = reached + emission[layer.states[k]];
    }
  }

  void backward(size_t l, double weight) {
    const Layer &layer = layers_[l], &before = layers_[l - 1];
    for (int64_t j = 0; j < before.n; j++) {
      double *pairs = layer.pairs + before.states[j] * steps_[l].K, sum = 0;
      for (int64_t k = 0; k < layer.n; k++) {
        const double both = layer.values[k] * layer.sources[k * before.n + j];
        sum += both, pairs[layer.states[k]] += weight * both;
      }
      before.values[j] = sum;
    }
  }
};

}  // namespace pyig
