// Forward-backward and Viterbi, in float64, with lanes over a layer's states.
//
// Forward-backward runs on scaled probabilities, where a step is a small matrix product. A row for which
// that cannot be trusted (see kTiny) is done again in logarithms.
#include <cfloat>

#include "cpu/rows.h"

namespace pyig {
namespace {

constexpr int kRows = 32, kStrip = 4, W = kLanes<double>;
using Doubles = Vec<double>;

// out (M, width) += a · b, where a's entry (i, j) is a[i * down + j * across], b is (inner, width), and M is a
// multiple of kStrip.
void add_product(const double* a, int64_t down, int64_t across, const double* b, int64_t M, int64_t inner,
                 int64_t width, double* out) {
  constexpr int kMost = kRegisters / 16 * 3;
  for (int64_t first = 0; first < width; first += kMost * W)
    with_count<kMost>((width - first) / W, [&]<int V>() {
      for (int64_t i = 0; i < M; i += kStrip) {
        Doubles sum[kStrip][V];
        double* corner = out + i * width + first;
        PYIG_UNROLL for (int n = 0; n < kStrip * V; n++) sum[n / V][n % V] = load(corner + n / V * width + n % V * W);
        for (int64_t j = 0; j < inner; j++)
          PYIG_UNROLL for (int r = 0; r < kStrip; r++) PYIG_UNROLL for (int v = 0; v < V; v++) sum[r][v] +=
              a[(i + r) * down + j * across] * load(b + j * width + first + v * W);
        PYIG_UNROLL for (int n = 0; n < kStrip * V; n++) store(corner + n / V * width + n % V * W, sum[n / V][n % V]);
      }
    });
}

double largest(const double* values, int64_t width) {
  Doubles top = load(values);
  for (int64_t k = W; k < width; k += W) top = larger(top, load(values + k));
  return max_of(top);
}

double log_sum_exp(const double* values, int64_t n) {
  const double top = *std::max_element(values, values + n);
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t k = 0; k < n; k++) sum += exponential(values[k] - top);
  return top == -kInfinity ? top : top + std::log(sum);
}

// The step into one layer. The first layer is entered from a single state, by the initial probabilities.
struct Step {
  int64_t from, K, from_width, width;
  const double* log_transition;  // (from, K)
  double top;                    // the largest of those
  Buffer<double> padded;         // (from, width) with -inf after K

  Step(const Chain& chain, size_t l)
      : from(l ? chain.log_emissions[l - 1].cols : 1),
        K(chain.log_emissions[l].cols),
        from_width(round_up(from, std::max(W, kStrip))),
        width(round_up(K, std::max(W, kStrip))),
        log_transition(l ? chain.log_transitions[l - 1] : chain.log_initial),
        top(std::max(*std::max_element(log_transition, log_transition + from * K), -DBL_MAX)),
        padded(from * width, -kInfinity) {
    for (int64_t j = 0; j < from; j++) std::copy_n(log_transition + j * K, K, padded + j * width);
  }

  bool valid() const {
    return std::all_of(log_transition, log_transition + from * K, [](double value) { return value < kInfinity; });
  }
};

// One thread's emissions for a tile, as (kRows, width) for each layer with -inf after K.
class Emissions {
 public:
  Emissions(const Chain& chain, const std::vector<Step>& steps) : chain_(chain), steps_(steps) {
    for (const Step& step : steps) values_.emplace_back(kRows * step.width, -kInfinity);
  }

  // False for NaN or +inf.
  bool read(int64_t begin, int rows) {
    int faults = 0;
    for (size_t l = 0; l < steps_.size(); l++) {
      const Matrix m = chain_.log_emissions[l];
      with_elements(m, [&](const auto* data) {
        for (int i = 0; i < rows; i++) {
          double* out = row(l, i);
          const auto* in = data + (begin + i) * m.row_stride;
          if (m.col_stride == 1)
            std::copy_n(in, m.cols, out);
          else
            for (int64_t k = 0; k < m.cols; k++) out[k] = double(in[k * m.col_stride]);
        }
      });
      for (int64_t k = 0; k < rows * steps_[l].width; k += W)
        faults |= at_most(load(row(l, 0) + k), splat(DBL_MAX)) ^ ((1 << W) - 1);
    }
    return !faults;
  }
  double* row(size_t l, int i) const { return values_[l] + i * steps_[l].width; }

 private:
  const Chain& chain_;
  const std::vector<Step>& steps_;
  std::vector<Buffer<double>> values_;
};

// A step's probabilities over its largest, raised to kTiny, both ways round.
struct Scaled {
  Buffer<double> forward, backward;

  explicit Scaled(const Step& s) : forward(s.from * s.width, 0.0), backward(s.K * s.from_width, 0.0) {
    for (int64_t j = 0; j < s.from; j++)
      for (int64_t k = 0; k < s.K; k++)
        forward[j * s.width + k] = backward[k * s.from_width + j] =
            larger(exponential(s.log_transition[j * s.K + k] - s.top), kTiny);
  }
};

// One thread's forward-backward passes, and its sums of pair posteriors.
class Smoother {
 public:
  Smoother(const std::vector<Step>& steps, const std::vector<Scaled>& scaled) : steps_(steps), scaled_(scaled) {
    for (const Step& s : steps) {
      const int64_t size = kRows * s.width;
      layers_.push_back({Buffer<double>(size, 0.0),
                         Buffer<double>(size, 0.0),
                         Buffer<double>(size, 0.0),
                         Buffer<double>(s.from_width * s.width, 0.0),
                         Buffer<double>(s.from * s.K, 0.0),
                         {}});
    }
  }

  void run(const Emissions& emissions, int rows, const double* weight, double* log_likelihood) {
    forward(emissions, rows, log_likelihood);
    bool trusted[kRows];
    backward(rows, trusted);
    for (size_t l = 1; l < steps_.size(); l++) {
      const Step& s = steps_[l];
      for (int i = 0; i < rows; i++) {
        double *ahead = layers_[l].ahead + i * s.width, w = weight ? weight[i] : 1.0;
        if (weight) PYIG_VECTORISE for (int64_t k = 0; k < s.width; k++) ahead[k] *= w;
        if (trusted[i]) continue;
        std::fill_n(ahead, s.width, 0.0);
        std::fill_n(layers_[l - 1].alpha + i * s.from_width, s.from_width, 0.0);
      }
      add_product(layers_[l - 1].alpha, 1, s.from_width, layers_[l].ahead, s.from_width, rows, s.width,
                  layers_[l].outer);
    }
    for (int i = 0; i < rows; i++)
      if (!trusted[i]) log_likelihood[i] = in_logarithms(emissions, i, weight ? weight[i] : 1.0);
  }

  const double* posterior(size_t l, int i) const { return layers_[l].beta + i * steps_[l].width; }

  void add_pair_counts(size_t l, double* out) const {
    const Step& s = steps_[l];
    for (int64_t j = 0; j < s.from; j++)
      for (int64_t k = 0; k < s.K; k++)
        out[j * s.K + k] += layers_[l].pairs[j * s.K + k] +
                            layers_[l].outer[j * s.width + k] * exponential(s.log_transition[j * s.K + k] - s.top);
  }

 private:
  struct Layer {
    // (kRows, width). `ahead` is the emission, and then emission · beta / total. `beta` ends as the posterior.
    Buffer<double> alpha, beta, ahead;
    Buffer<double> outer, pairs;  // pair sums: of trusted rows, before the transitions' factor; and of the others
    std::array<double, kRows> inverse_total;
  };
  const std::vector<Step>& steps_;
  const std::vector<Scaled>& scaled_;
  std::vector<Layer> layers_;

  void forward(const Emissions& emissions, int rows, double* log_likelihood) {
    std::fill_n(log_likelihood, rows, 0.0);
    const std::array<double, kRows> ones = [] {
      std::array<double, kRows> all;
      return all.fill(1), all;
    }();
    for (size_t l = 0; l < steps_.size(); l++) {
      const Step& s = steps_[l];
      const int64_t width = s.width;
      double *alpha = layers_[l].alpha, *ahead = layers_[l].ahead, *inverse = layers_[l].inverse_total.data();
      double top[kRows], total[kRows];
      for (int i = 0; i < rows; i++) {
        const double* in = emissions.row(l, i);
        top[i] = larger(largest(in, width), -DBL_MAX);
        for (int64_t k = 0; k < width; k += W) store(ahead + i * width + k, load(in + k) - top[i]);
      }
      PYIG_VECTORISE for (int64_t n = 0; n < rows * width; n++) ahead[n] =
          ahead[n] == -kInfinity ? 0.0 : larger(exponential(ahead[n]), kTiny);
      std::fill_n(alpha, kRows * width, 0.0);
      add_product(l ? layers_[l - 1].alpha : ones.data(), l ? s.from_width : 1, 1, scaled_[l].forward,
                  round_up(rows, kStrip), s.from, width, alpha);
      for (int i = 0; i < rows; i++) {
        Doubles sum{};
        for (int64_t n = i * width; n < (i + 1) * width; n += W) sum += load(alpha + n) * load(ahead + n);
        total[i] = sum_of(sum);
      }
      PYIG_VECTORISE for (int i = 0; i < rows; i++) inverse[i] = 1 / total[i],
                                                    log_likelihood[i] += logarithm(total[i]) + top[i] + s.top;
      for (int i = 0; i < rows; i++)
        for (int64_t n = i * width; n < (i + 1) * width; n += W)
          store(alpha + n, load(alpha + n) * load(ahead + n) * inverse[i]);
    }
  }

  void backward(int rows, bool* trusted) {
    std::fill_n(trusted, rows, true);
    std::fill_n(&*layers_.back().beta, kRows * steps_.back().width, 1.0);
    for (size_t l = steps_.size(); l-- > 0;) {
      const Step& s = steps_[l];
      double *alpha = layers_[l].alpha, *beta = layers_[l].beta, *ahead = layers_[l].ahead;
      for (int i = 0; i < rows; i++) {
        unsigned small = (1 << W) - 1;
        for (int64_t n = i * s.width; n < (i + 1) * s.width; n += W) {
          const Doubles factor = load(beta + n) * layers_[l].inverse_total[i];
          const Doubles posterior = load(alpha + n) * load(beta + n);
          small &= at_most(factor, splat(kTrusted));
          store(ahead + n, load(ahead + n) * factor);
          // What only the raising to kTiny put there is given back as zero.
          store(beta + n, posterior > kTiny * kTrusted ? posterior : Doubles{});
        }
        trusted[i] &= small == (1 << W) - 1;
      }
      if (l == 0) break;
      std::fill_n(&*layers_[l - 1].beta, kRows * s.from_width, 0.0);
      add_product(ahead, s.width, 1, scaled_[l].backward, round_up(rows, kStrip), s.K, s.from_width,
                  layers_[l - 1].beta);
    }
  }

  // The textbook recursions for row i. Here `alpha` and `beta` hold logarithms.
  double in_logarithms(const Emissions& emissions, int i, double weight) {
    const auto alpha = [&](size_t l) { return layers_[l].alpha + i * steps_[l].width; };
    const auto beta = [&](size_t l) { return layers_[l].beta + i * steps_[l].width; };
    const size_t L = steps_.size();
    std::vector<double> terms;
    for (size_t l = 0; l < L; l++) {
      const Step& s = steps_[l];
      terms.resize(std::max({terms.size(), size_t(s.from), size_t(s.K)}));
      for (int64_t k = 0; k < s.K; k++) {
        for (int64_t j = 0; j < s.from; j++) terms[j] = (l ? alpha(l - 1)[j] : 0.0) + s.log_transition[j * s.K + k];
        alpha(l)[k] = log_sum_exp(terms.data(), s.from) + emissions.row(l, i)[k];
      }
    }
    const double total = log_sum_exp(alpha(L - 1), steps_.back().K);
    const double shift = total == -kInfinity ? 0.0 : total;  // an impossible row has posteriors of 0
    std::fill_n(beta(L - 1), steps_.back().K, 0.0);
    for (size_t l = L; l-- > 0;) {
      const Step& s = steps_[l];
      for (int64_t j = 0; l && j < s.from; j++) {
        double *pairs = layers_[l].pairs + j * s.K, before = alpha(l - 1)[j] - shift;
        for (int64_t k = 0; k < s.K; k++)
          terms[k] = s.log_transition[j * s.K + k] + emissions.row(l, i)[k] + beta(l)[k];
        beta(l - 1)[j] = log_sum_exp(terms.data(), s.K);
        PYIG_VECTORISE for (int64_t k = 0; k < s.K; k++) pairs[k] += weight * exponential(before + terms[k]);
      }
      for (int64_t k = 0; k < s.K; k++) beta(l)[k] = exponential(alpha(l)[k] + beta(l)[k] - shift);
    }
    return total;
  }
};

struct Plan {
  std::vector<Step> steps;
  int64_t N;
  int parts;
  bool valid = true;

  Plan(const Context& context, const Chain& chain) : N(chain.log_emissions[0].rows) {
    double cycles = 0;
    for (size_t l = 0; l < chain.log_emissions.size(); l++) {
      const Step& step = steps.emplace_back(chain, l);
      valid &= step.valid();
      cycles += 30 + step.from * step.width / 8;
    }
    parts = count_parts(context, N, cycles);
  }
};

// best[k] = emission[k] + max over j of (before[j] + log_transition[j, k])
void best_step(const Step& s, const double* before, double* best) {
  for (int64_t first = 0; first < s.width; first += 8 * W)
    with_count<8>((s.width - first) / W, [&]<int V>() {
      Doubles top[V];
      PYIG_UNROLL for (int v = 0; v < V; v++) top[v] = splat(-kInfinity);
      for (int64_t j = 0; j < s.from; j++)
        PYIG_UNROLL for (int v = 0; v < V; v++) top[v] =
            larger(top[v], before[j] + load(s.padded + j * s.width + first + v * W));
      PYIG_UNROLL for (int v = 0; v < V; v++) store(best + first + v * W, top[v] + load(best + first + v * W));
    });
}

// The lowest index of the largest a[j] + b[j].
int64_t first_largest(const double* a, const double* b, int64_t width) {
  Doubles top = splat(-kInfinity);
  for (int64_t j = 0; j < width; j += W) top = larger(top, load(a + j) + load(b + j));
  top = splat(max_of(top));
  int64_t found = 0;
  for (int64_t j = width - W; j >= 0; j -= W) {
    const unsigned hits = at_most(top, load(a + j) + load(b + j));
    found = hits ? j + __builtin_ctz(hits | 1 << W) : found;
  }
  return found;
}

}  // namespace

bool forward_backward(const Context& context, const Chain& chain, const double* row_weight, double* log_likelihood,
                      const std::vector<Matrix>& posteriors, const std::vector<double*>& pair_counts) {
  const Plan plan(context, chain);
  if (!plan.valid) return false;
  const std::vector<Step>& steps = plan.steps;
  const std::vector<Scaled> scaled(steps.begin(), steps.end());
  std::vector<std::unique_ptr<Smoother>> smoothers(plan.parts);
  const bool ok = parallel(plan.parts, plan.N, [&](Part part) {
    Smoother& smoother = *(smoothers[part.index] = std::make_unique<Smoother>(steps, scaled));
    Emissions emissions(chain, steps);
    const auto tile = [&](int64_t begin, int rows) {
      if (!emissions.read(begin, rows)) return false;
      smoother.run(emissions, rows, row_weight ? row_weight + begin : nullptr, log_likelihood + begin);
      for (size_t l = 0; l < steps.size(); l++)
        for (int i = 0; i < rows; i++) write_row(posteriors[l], begin + i, smoother.posterior(l, i));
      return true;
    };
    return each_tile(part, tile, kRows);
  });
  for (size_t l = 1; l < steps.size(); l++) {
    std::fill_n(pair_counts[l - 1], steps[l].from * steps[l].K, 0.0);
    for (const auto& smoother : smoothers) smoother->add_pair_counts(l, pair_counts[l - 1]);
  }
  return ok;
}

bool viterbi(const Context& context, const Chain& chain, int64_t* states, double* log_joint) {
  const Plan plan(context, chain);
  if (!plan.valid) return false;
  const std::vector<Step>& steps = plan.steps;
  const size_t L = steps.size();
  // No pointers back are stored. The way back recomputes one column of each step, from these transposes.
  std::vector<Buffer<double>> into;
  for (const Step& s : steps) {
    double* out = into.emplace_back(s.K * s.from_width, -kInfinity);
    for (int64_t j = 0; j < s.from; j++)
      for (int64_t k = 0; k < s.K; k++) out[k * s.from_width + j] = s.log_transition[j * s.K + k];
  }
  const Buffer<double> zeros(steps.back().width, 0.0);
  return parallel(plan.parts, plan.N, [&](Part part) {
    Emissions best(chain, steps);
    const auto tile = [&](int64_t begin, int rows) {
      if (!best.read(begin, rows)) return false;
      for (size_t l = 0; l < L; l++)
        for (int i = 0; i < rows; i++) best_step(steps[l], l ? best.row(l - 1, i) : zeros, best.row(l, i));
      for (size_t l = L; l-- > 0;)
        for (int i = 0; i < rows; i++) {
          int64_t* path = states + (begin + i) * L;
          const double* onward = l + 1 < L ? into[l + 1] + path[l + 1] * steps[l].width : zeros;
          path[l] = first_largest(best.row(l, i), onward, steps[l].width);
        }
      for (int i = 0; i < rows; i++) log_joint[begin + i] = best.row(L - 1, i)[states[(begin + i + 1) * L - 1]];
      return true;
    };
    return each_tile(part, tile, kRows);
  });
}

}  // namespace pyig
