// Forward-backward on scaled probabilities, where a step is a small matrix product. Lanes run over rows.
//
// Float32 emissions are tried in float32. A tile with a row for which that cannot be trusted (see kTiny) is done again
// in float64, and a row that still cannot, in logarithms. So is a tile in which few states are possible.
#include <optional>

#include "cpu/logarithms.h"

namespace pyig {
namespace {

constexpr int kRows = kChainRows, kStrip = kChainStrip;

// out (M, width) = a · b, where a's entry (i, j) is a[i * down + j * across], b is (inner, width), and M is a
// multiple of kStrip. The rows of b and out lie `stride` apart.
template <class T>
void multiply(const T* a, int64_t down, int64_t across, const T* b, int64_t stride, int64_t M, int64_t inner,
              int64_t width, T* out) {
  constexpr int kMost = kRegisters / 16 * 3, W = kLanes<T>;
  for (int64_t first = 0; first < width; first += kMost * W)
    with_count<kMost>(ceil_div(width - first, W), [=]<int V>() {
      for (int64_t i = 0; i < M; i += kStrip) {
        Vec<T> sum[kStrip * V] = {};
        for (int64_t j = 0; j < inner; j++) PYIG_UNROLL for (int n = 0; n < kStrip * V; n++) {
            sum[n] += a[(i + n / V) * down + j * across] * load(b + j * stride + first + n % V * W);
          }
        PYIG_UNROLL for (int n = 0; n < kStrip * V; n++) store(out + (i + n / V) * stride + first + n % V * W, sum[n]);
      }
    });
}

// One thread's passes in T, and its sums of pair posteriors.
template <class T>
class Smoother {
 public:
  explicit Smoother(const Chain& chain) : emissions_(chain), steps_(emissions_.steps) {
    int64_t largest = 0, widest = 0;
    for (const Step& s : steps_) {
      layers_.emplace_back(s, s.repeats ? &layers_.back() : nullptr);
      largest = std::max(largest, s.from_width * s.width), widest = std::max(widest, s.width);
    }
    product_ = Buffer<T>(largest), by_row_ = Buffer<T>(kRows * widest, 0);
  }

  // False for a bad emission, or in float32 for a row that cannot be trusted. Nothing is then added to the sums.
  bool run(int64_t begin, int rows, const double* weight, double* log_likelihood,
           const std::vector<Matrix>& posteriors) {
    if (!emissions_.read(begin, rows)) return false;
    uint64_t left = (uint64_t{1} << rows) - 1;  // a bit for each row
    if (!logarithms_.pays(rows)) {
      forward(rows, log_likelihood);
      left &= backward(rows);
      if (sizeof(T) == 4 && left) return false;
      add_pairs(rows, weight, left);
      for (size_t l = 0; l < steps_.size(); l++) {
        const T* posterior = by_row(steps_[l], layers_[l].beta, rows);
        for (int i = 0; i < rows; i++) write_row(posteriors[l], begin + i, posterior + i * steps_[l].width);
      }
    }
    each_bit(left,
             [&](int i) { log_likelihood[i] = logarithms_.smooth(i, weight ? weight[i] : 1, posteriors, begin + i); });
    return true;
  }

  void add_pair_counts(size_t l, double* out) const {
    const Step& s = steps_[l];
    for (int64_t j = 0, K = s.K; j < s.from; j++) {
      const double *outer = layers_[l].outer + j * s.width, *log = s.log_transition + j * s.K, top = layers_[l].top;
      PYIG_VECTORISE for (int64_t k = 0; k < K; k++) out[j * K + k] += outer[k] * exponential(log[k] - top);
    }
    logarithms_.add_pair_counts(l, out);
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr T kFloor = sizeof(T) == 4 ? 1e-18 : kTiny, kMostFactor = sizeof(T) == 4 ? 1e9 : kTrusted;

  struct Layer {
    double top;     // the largest log-transition
    Buffer<T> own;  // empty for a step that repeats
    T* step;        // (from_width, width): the probabilities over their largest
    // (width, kRows). `ahead` is the emission, and then emission · beta / total. `beta` ends as the posterior.
    Buffer<T> alpha, beta, ahead;
    Buffer<double> outer;  // the pair sums, before the transitions' factor
    T inverse_total[kRows];

    Layer(const Step& s, const Layer* same)
        : top(same ? same->top : s.top()),
          own(same ? 0 : s.from_width * s.width, 0),
          step(same ? same->step : own),
          alpha(kRows * s.width, 0),
          beta(kRows * s.width, 0),
          ahead(kRows * s.width, 0),
          outer(s.from * s.width, 0) {
      for (int64_t j = 0, K = s.K; !same && j < s.from; j++) {
        const double *log = s.log_transition + j * s.K, most = top;
        T* out = step + j * s.width;
        PYIG_VECTORISE for (int64_t k = 0; k < K; k++) out[k] = T(larger<double>(exponential(log[k] - most), kFloor));
      }
    }
  };
  Emissions<T> emissions_;
  const std::vector<Step>& steps_;
  Logarithms<T> logarithms_{emissions_, kFloor * kMostFactor};
  std::vector<Layer> layers_;
  Buffer<T> product_, by_row_, ones_{kRows, 1};

  // So that no product of two is denormal.
  static Vec<T> raised(Vec<T> p) { return p > 0 ? larger(p, splat(kFloor)) : Vec<T>{}; }

  // As (rows, width), until the next call.
  const T* by_row(const Step& s, const T* by_state, int rows) {
    Tile<T>{by_state, kRows, rows, int(s.K)}.transpose_into(by_row_, s.width);
    return by_row_;
  }

  void forward(int rows, double* log_likelihood) {
    std::fill_n(log_likelihood, rows, 0.0);
    for (size_t l = 0; l < steps_.size(); l++) {
      const Step& s = steps_[l];
      const int64_t end = s.K * kRows;
      T *alpha = layers_[l].alpha, *ahead = layers_[l].ahead, top[kRows], total[kRows];
      Tile<T>{emissions_.row(l, 0), s.width, s.K, rows}.transpose_into(ahead, kRows);
      multiply<T>(layers_[l].step, 1, s.width, l ? layers_[l - 1].alpha : ones_, kRows, round_up(s.K, kStrip), s.from,
                  rows, alpha);
      for (int i = 0; i < rows; i += W) {
        Vec<T> most = splat(std::numeric_limits<T>::lowest()), sum{};
        for (int64_t n = i; n < end; n += kRows) most = larger(most, load(ahead + n));
        for (int64_t first = i; first < end; first += 64 * kRows) {
          Vec<T> some{};  // one long sum would lose its small terms
          for (int64_t n = first; n < std::min(first + 64 * kRows, end); n += kRows) {
            const Vec<T> log = load(ahead + n), raw = larger(exponential(log - most), splat(kFloor));
            const Vec<T> emission = log > -T(kInfinity) ? raw : Vec<T>{};
            store(ahead + n, emission), some += load(alpha + n) * emission;
          }
          sum += some;
        }
        const Vec<T> inverse = 1 / sum;
        for (int64_t n = i; n < end; n += kRows) store(alpha + n, raised(load(alpha + n) * load(ahead + n) * inverse));
        store(top + i, most), store(total + i, sum), store(layers_[l].inverse_total + i, inverse);
      }
      PYIG_VECTORISE for (int i = 0; i < rows; i++) log_likelihood[i] += logarithm(total[i]) + top[i] + layers_[l].top;
    }
  }

  // Gives a bit for each row that cannot be trusted.
  uint64_t backward(int rows) {
    uint64_t doubted = 0;
    std::fill_n(&*layers_.back().beta, kRows * steps_.back().K, T(1));
    for (size_t l = steps_.size(); l-- > 0;) {
      const Step& s = steps_[l];
      T *alpha = layers_[l].alpha, *beta = layers_[l].beta, *ahead = layers_[l].ahead;
      for (int i = 0; i < rows; i += W) {
        const Vec<T> inverse = load(layers_[l].inverse_total + i);
        Vec<T> most{};
        for (int64_t n = i, end = s.K * kRows; n < end; n += kRows) {
          const Vec<T> factor = load(beta + n) * inverse, posterior = load(alpha + n) * load(beta + n);
          most = larger(most, load(beta + n));
          store(ahead + n, raised(load(ahead + n) * factor));
          // What only the raising to the floor put there is given back as zero.
          store(beta + n, posterior > kFloor * kMostFactor ? posterior : Vec<T>{});
        }
        doubted |= uint64_t{at_most(most * inverse, splat(kMostFactor)) ^ ((1u << W) - 1)} << i;
      }
      if (l)
        multiply<T>(layers_[l].step, s.width, 1, ahead, kRows, round_up(s.from, kStrip), s.K, rows,
                    layers_[l - 1].beta);
    }
    return doubted;
  }

  void add_pairs(int rows, const double* weight, uint64_t doubted) {
    double scale = weight ? DBL_MIN : 1;  // brings the weights into T's range
    T share[kRows];
    for (int i = 0; weight && i < rows; i++) scale = larger(scale, std::fabs(weight[i]));
    for (int i = 0; weight && i < rows; i++) share[i] = T(weight[i] / scale);
    for (size_t l = 1; l < steps_.size(); l++) {
      const Step& s = steps_[l];
      T *before = layers_[l - 1].alpha, *ahead = layers_[l].ahead, *product = product_;
      for (int64_t k = 0; weight && k < s.K; k++)
        PYIG_VECTORISE for (int i = 0; i < rows; i++) ahead[k * kRows + i] *= share[i];
      each_bit(doubted, [&](int i) {
        for (int64_t k = 0; k < s.K; k++) ahead[k * kRows + i] = 0;
        for (int64_t j = 0; j < s.from; j++) before[j * kRows + i] = 0;
      });
      multiply<T>(before, kRows, 1, by_row(s, ahead, rows), s.width, round_up(s.from, kStrip), rows, s.width, product);
      double* outer = layers_[l].outer;
      PYIG_VECTORISE for (int64_t n = 0; n < s.from * s.width; n++) outer[n] += scale * product[n];
    }
  }
};

struct Smoothers {
  std::optional<Smoother<float>> narrow;
  std::optional<Smoother<double>> wide;
};

}  // namespace

bool forward_backward(const Context& context, const Chain& chain, const double* row_weight, double* log_likelihood,
                      const std::vector<Matrix>& posteriors, const std::vector<double*>& pair_counts) {
  const bool narrow = std::ranges::all_of(chain.log_emissions, [](const Matrix& m) { return fits_float(m.dtype); });
  for (const Matrix& out : posteriors) will_fill(out);
  std::vector<Smoothers> threads(context.threads);
  const bool ok = each_part(context, chain, [&](Part part) {
    int64_t rest = 0;
    const auto tile = [&](int64_t begin, int rows) {
      const auto run = [&](auto& smoother) {
        if (!smoother) smoother.emplace(chain);
        return smoother->run(begin, rows, row_weight ? row_weight + begin : nullptr, log_likelihood + begin,
                             posteriors);
      };
      if (narrow && --rest < 0) {
        if (run(threads[part.index].narrow)) return true;
        rest = 4;  // steep rows seldom come alone
      }
      return run(threads[part.index].wide);
    };
    return each_tile(part, tile, kRows);
  });
  const auto& layers = chain.log_emissions;
  const int64_t steps = layers.size() - 1;
  parallel(count_parts(context, steps, 4.0 * layers[0].cols * layers.back().cols), steps, [&](Part part) {
    for (int64_t l = part.begin + 1; l <= part.end; l++) {
      std::fill_n(pair_counts[l - 1], layers[l - 1].cols * layers[l].cols, 0.0);
      for (const Smoothers& thread : threads) {
        if (thread.narrow) thread.narrow->add_pair_counts(l, pair_counts[l - 1]);
        if (thread.wide) thread.wide->add_pair_counts(l, pair_counts[l - 1]);
      }
    }
    return true;
  });
  return ok;
}

}  // namespace pyig
