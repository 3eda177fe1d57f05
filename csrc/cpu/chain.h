// What forward-backward and Viterbi share. A tile of rows goes layer by layer.
#pragma once

#include <cfloat>

#include "cpu/rows.h"

namespace pyig {

constexpr int kChainRows = 48, kChainStrip = 4;

// The step into one layer. The first layer is entered from a single state, by the initial probabilities.
struct Step {
  int64_t from, K, from_width, width;
  const double* log_transition;  // (from, K)
  bool repeats;                  // the last step's matrix, as a time series does

  Step(const Chain& chain, size_t l, int lanes)
      : from(l ? chain.log_emissions[l - 1].cols : 1),
        K(chain.log_emissions[l].cols),
        from_width(round_up(from, std::max(lanes, kChainStrip))),
        width(round_up(K, std::max(lanes, kChainStrip))),
        log_transition(l ? chain.log_transitions[l - 1] : chain.log_initial),
        repeats(l > 1 && log_transition == chain.log_transitions[l - 2] && from == K &&
                chain.log_emissions[l - 2].cols == K) {}

  // The largest log-transition, or +inf if one is NaN.
  double top() const {
    Vec<double> most = splat(-DBL_MAX);
    const auto take = [&](Vec<double> some) { most = larger(most, smaller(some, splat(kInfinity))); };
    int64_t i = 0;
    for (; i + kLanes<double> <= from * K; i += kLanes<double>) take(load(log_transition + i));
    for (; i < from * K; i++) take(splat(log_transition[i]));
    return max_of(most);
  }
};

template <class T>
std::vector<Step> steps_of(const Chain& chain) {
  std::vector<Step> steps;
  for (size_t l = 0; l < chain.log_emissions.size(); l++) steps.emplace_back(chain, l, kLanes<T>);
  return steps;
}

// Runs f on parts of the chain's rows. False if it does, or if a transition is NaN or +inf.
template <class F>
bool each_part(const Context& context, const Chain& chain, F f) {
  double cycles = 0;
  for (const Step& s : steps_of<double>(chain)) {
    if (!s.repeats && s.top() == kInfinity) return false;
    cycles += 30 + s.from * s.width / 8;
  }
  const int64_t N = chain.log_emissions[0].rows;
  return parallel(count_parts(context, N, cycles), N, f);
}

// One thread's emissions for a tile, as (kChainRows, width) for each layer with -inf after K.
template <class T>
class Emissions {
 public:
  const std::vector<Step> steps;

  explicit Emissions(const Chain& chain) : steps(steps_of<T>(chain)), chain_(chain) {
    for (const Step& step : steps) values_.emplace_back(kChainRows * step.width, -T(kInfinity));
  }

  // False for NaN or +inf.
  bool read(int64_t begin, int rows) {
    constexpr int W = kLanes<T>;
    unsigned good = (1 << W) - 1;
    for (size_t l = 0; l < steps.size(); l++) {
      const Matrix m = chain_.log_emissions[l];
      with_elements(m, [&](const auto* data) {
        for (int i = 0; i < rows; i++) {
          T* out = row(l, i);
          const auto* in = data + (begin + i) * m.row_stride;
          if (m.col_stride == 1)
            copy_row(in, m.cols, out), prefetch<false>(in + rows * m.row_stride, m.cols);
          else
            for (int64_t k = 0; k < m.cols; k++) out[k] = T(in[k * m.col_stride]);
        }
      });
      for (int64_t k = 0; k < rows * steps[l].width; k += W)
        good &= at_most(load(row(l, 0) + k), splat(std::numeric_limits<T>::max()));
    }
    return good == (1 << W) - 1;
  }
  T* row(size_t l, int i) const { return values_[l] + i * steps[l].width; }

  // Calls f(k, a bit for each state from k on that is not -inf) along a row.
  template <class F>
  PYIG_INLINE void each_possible(size_t l, int i, F f) const {
    const T* values = row(l, i);
    for (int32_t k = 0, width = int32_t(steps[l].width); k < width; k += kLanes<T>)
      f(k, at_most(splat(std::numeric_limits<T>::lowest()), load(values + k)));
  }

  // Writes those states, and gives how many. `out` needs room for a vector more than all.
  int list_possible(size_t l, int i, int32_t* out) const {
    int n = 0;
    each_possible(l, i, [&](int32_t k, unsigned bits) { n += compress_range(out + n, k, bits); });
    return n;
  }

 private:
  const Chain& chain_;
  std::vector<Buffer<T>> values_;
};

}  // namespace pyig
