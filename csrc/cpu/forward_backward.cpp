// Forward-backward on scaled probabilities, where a step is a small matrix product.
//
// Float32 emissions are tried in float32. A tile with a row for which that cannot be trusted (see kTiny) is done again
// in float64, and a row that still cannot, in logarithms.
#include <optional>

#include "cpu/chain.h"

namespace pyig {
namespace {

constexpr int kRows = kChainRows, kStrip = kChainStrip;

// out (M, width) = a · b, where a's entry (i, j) is a[i * down + j * across], b is (inner, width), and M is a
// multiple of kStrip.
template <class T>
void multiply(const T* a, int64_t down, int64_t across, const T* b, int64_t M, int64_t inner, int64_t width, T* out) {
  constexpr int kMost = kRegisters / 16 * 3, W = kLanes<T>;
  for (int64_t first = 0; first < width; first += kMost * W)
    with_count<kMost>((width - first) / W, [=]<int V>() {
      for (int64_t i = 0; i < M; i += kStrip) {
        Vec<T> sum[kStrip * V] = {};
        for (int64_t j = 0; j < inner; j++) PYIG_UNROLL for (int n = 0; n < kStrip * V; n++) {
            sum[n] += a[(i + n / V) * down + j * across] * load(b + j * width + first + n % V * W);
          }
        PYIG_UNROLL for (int n = 0; n < kStrip * V; n++) store(out + (i + n / V) * width + first + n % V * W, sum[n]);
      }
    });
}

double log_sum_exp(const double* values, int64_t n) {
  const double top = *std::max_element(values, values + n);
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t k = 0; k < n; k++) sum += exponential(values[k] - top);
  return top == -kInfinity ? top : top + std::log(sum);
}

// One thread's passes in T, and its sums of pair posteriors.
template <class T>
class Smoother {
 public:
  explicit Smoother(const Chain& chain) : emissions_(chain), steps_(emissions_.steps) {
    int64_t largest = 0;
    for (const Step& s : steps_) {
      layers_.emplace_back(s);
      largest = std::max(largest, s.from_width * s.width);
    }
    product_ = Buffer<T>(largest);
  }

  // False for a bad emission, or in float32 for a row that cannot be trusted. Nothing is then added to the sums.
  bool run(int64_t begin, int rows, const double* weight, double* log_likelihood,
           const std::vector<Matrix>& posteriors) {
    if (!emissions_.read(begin, rows)) return false;
    forward(rows, log_likelihood);
    bool trusted[kRows];
    backward(rows, trusted);
    if (sizeof(T) == 4 && std::count(trusted, trusted + rows, false)) return false;
    add_pairs(rows, weight, trusted);
    if constexpr (sizeof(T) == 8)
      for (int i = 0; i < rows; i++)
        if (!trusted[i]) log_likelihood[i] = in_logarithms(i, weight ? weight[i] : 1.0);
    for (size_t l = 0; l < steps_.size(); l++)
      for (int i = 0; i < rows; i++) write_row(posteriors[l], begin + i, layers_[l].beta + i * steps_[l].width);
    return true;
  }

  void add_pair_counts(size_t l, double* out) const {
    const Step& s = steps_[l];
    for (int64_t j = 0; j < s.from; j++)
      for (int64_t k = 0; k < s.K; k++)
        out[j * s.K + k] += layers_[l].pairs[j * s.K + k] +
                            layers_[l].outer[j * s.width + k] * exponential(s.log_transition[j * s.K + k] - s.top);
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr T kFloor = sizeof(T) == 4 ? 1e-18 : kTiny, kMostFactor = sizeof(T) == 4 ? 1e9 : kTrusted;

  struct Layer {
    Buffer<T> out_of, into;  // the step's probabilities over its largest, both ways round
    // (kRows, width). `ahead` is the emission, and then emission · beta / total. `beta` ends as the posterior.
    Buffer<T> alpha, beta, ahead;
    Buffer<double> outer, pairs;  // pair sums: of trusted rows, before the transitions' factor; and of the others
    T inverse_total[kRows];

    explicit Layer(const Step& s)
        : out_of(s.from * s.width, 0),
          into(s.K * s.from_width, 0),
          alpha(kRows * s.width, 0),
          beta(kRows * s.width, 0),
          ahead(kRows * s.width, 0),
          outer(s.from * s.width, 0),
          pairs(s.from * s.K, 0) {
      for (int64_t j = 0; j < s.from; j++)
        for (int64_t k = 0; k < s.K; k++)
          out_of[j * s.width + k] = into[k * s.from_width + j] =
              larger(T(exponential(s.log_transition[j * s.K + k] - s.top)), kFloor);
    }
  };
  Emissions<T> emissions_;
  const std::vector<Step>& steps_;
  std::vector<Layer> layers_;
  Buffer<T> product_;

  // So that no product of two is denormal.
  static Vec<T> raised(Vec<T> p) { return p > 0 ? larger(p, splat(kFloor)) : p; }

  void forward(int rows, double* log_likelihood) {
    std::fill_n(log_likelihood, rows, 0.0);
    const T one = 1;
    for (size_t l = 0; l < steps_.size(); l++) {
      const Step& s = steps_[l];
      const int64_t width = s.width;
      T *alpha = layers_[l].alpha, *ahead = layers_[l].ahead, *inverse = layers_[l].inverse_total;
      T top[kRows], total[kRows];
      for (int i = 0; i < rows; i++) {
        const T* in = emissions_.row(l, i);
        Vec<T> most = splat(std::numeric_limits<T>::lowest());
        for (int64_t k = 0; k < width; k += W) most = larger(most, load(in + k));
        top[i] = max_of(most);
        for (int64_t k = 0; k < width; k += W) store(ahead + i * width + k, load(in + k) - top[i]);
      }
      PYIG_VECTORISE for (int64_t n = 0; n < rows * width; n++) {
        ahead[n] = ahead[n] == -T(kInfinity) ? 0 : larger(exponential(ahead[n]), kFloor);
      }
      multiply<T>(l ? layers_[l - 1].alpha : &one, l ? s.from_width : 0, 1, layers_[l].out_of, round_up(rows, kStrip),
                  s.from, width, alpha);
      for (int i = 0; i < rows; i++) {
        Vec<T> sum{};
        for (int64_t n = i * width; n < (i + 1) * width; n += W) sum += load(alpha + n) * load(ahead + n);
        total[i] = sum_of(sum);
      }
      PYIG_VECTORISE for (int i = 0; i < rows; i++) {
        inverse[i] = 1 / total[i], log_likelihood[i] += logarithm(total[i]) + top[i] + s.top;
      }
      for (int i = 0; i < rows; i++)
        for (int64_t n = i * width; n < (i + 1) * width; n += W)
          store(alpha + n, raised(load(alpha + n) * load(ahead + n) * inverse[i]));
    }
  }

  void backward(int rows, bool* trusted) {
    std::fill_n(trusted, rows, true);
    std::fill_n(&*layers_.back().beta, rows * steps_.back().width, T(1));
    for (size_t l = steps_.size(); l-- > 0;) {
      const Step& s = steps_[l];
      const int64_t width = s.width;
      T *alpha = layers_[l].alpha, *beta = layers_[l].beta, *ahead = layers_[l].ahead;
      for (int i = 0; i < rows; i++) {
        const T inverse = layers_[l].inverse_total[i];
        unsigned small = (1 << W) - 1;
        for (int64_t n = i * width; n < (i + 1) * width; n += W) {
          const Vec<T> factor = load(beta + n) * inverse, posterior = load(alpha + n) * load(beta + n);
          small &= at_most(factor, splat(kMostFactor));
          store(ahead + n, raised(load(ahead + n) * factor));
          // What only the raising to the floor put there is given back as zero.
          store(beta + n, posterior > kFloor * kMostFactor ? posterior : Vec<T>{});
        }
        trusted[i] &= small == (1 << W) - 1;
      }
      if (l)
        multiply<T>(ahead, width, 1, layers_[l].into, round_up(rows, kStrip), s.K, s.from_width, layers_[l - 1].beta);
    }
  }

  void add_pairs(int rows, const double* weight, const bool* trusted) {
    double scale = weight ? DBL_MIN : 1;  // brings the weights into T's range
    for (int i = 0; weight && i < rows; i++) scale = larger(scale, std::fabs(weight[i]));
    for (size_t l = 1; l < steps_.size(); l++) {
      const Step& s = steps_[l];
      T *before = layers_[l - 1].alpha, *product = product_;
      for (int i = 0; i < rows; i++) {
        T *ahead = layers_[l].ahead + i * s.width, w = weight ? T(weight[i] / scale) : 1;
        for (int64_t k = 0; weight && k < s.width; k += W) store(ahead + k, load(ahead + k) * w);
        if (trusted[i]) continue;
        std::fill_n(ahead, s.width, T(0));
        std::fill_n(before + i * s.from_width, s.from_width, T(0));
      }
      multiply<T>(before, 1, s.from_width, layers_[l].ahead, round_up(s.from, kStrip), rows, s.width, product);
      double* outer = layers_[l].outer;
      PYIG_VECTORISE for (int64_t n = 0; n < s.from * s.width; n++) outer[n] += scale * product[n];
    }
  }

  // The textbook recursions for row i. Here `alpha` and `beta` hold logarithms.
  double in_logarithms(int i, double weight) {
    const auto alpha = [&](size_t l) { return layers_[l].alpha + i * steps_[l].width; };
    const auto beta = [&](size_t l) { return layers_[l].beta + i * steps_[l].width; };
    const size_t L = steps_.size();
    std::vector<double> terms;
    for (size_t l = 0; l < L; l++) {
      const Step& s = steps_[l];
      terms.resize(std::max({terms.size(), size_t(s.from), size_t(s.K)}));
      for (int64_t k = 0; k < s.K; k++) {
        for (int64_t j = 0; j < s.from; j++) terms[j] = (l ? alpha(l - 1)[j] : 0.0) + s.log_transition[j * s.K + k];
        alpha(l)[k] = log_sum_exp(terms.data(), s.from) + emissions_.row(l, i)[k];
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
          terms[k] = s.log_transition[j * s.K + k] + emissions_.row(l, i)[k] + beta(l)[k];
        beta(l - 1)[j] = log_sum_exp(terms.data(), s.K);
        PYIG_VECTORISE for (int64_t k = 0; k < s.K; k++) pairs[k] += weight * exponential(before + terms[k]);
      }
      for (int64_t k = 0; k < s.K; k++) beta(l)[k] = exponential(alpha(l)[k] + beta(l)[k] - shift);
    }
    return total;
  }
};

struct Smoothers {
  std::optional<Smoother<float>> narrow;
  std::optional<Smoother<double>> wide;
};

}  // namespace

bool forward_backward(const Context& context, const Chain& chain, const double* row_weight, double* log_likelihood,
                      const std::vector<Matrix>& posteriors, const std::vector<double*>& pair_counts) {
  const bool narrow = std::ranges::all_of(chain.log_emissions, fits_float, &Matrix::dtype);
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
  for (size_t l = 1; l < chain.log_emissions.size(); l++) {
    std::fill_n(pair_counts[l - 1], chain.log_emissions[l - 1].cols * chain.log_emissions[l].cols, 0.0);
    for (const Smoothers& thread : threads) {
      if (thread.narrow) thread.narrow->add_pair_counts(l, pair_counts[l - 1]);
      if (thread.wide) thread.wide->add_pair_counts(l, pair_counts[l - 1]);
    }
  }
  return ok;
}

}  // namespace pyig
