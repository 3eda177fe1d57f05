#include "cpu/screen.h"

#include <bit>

namespace pyig {
namespace {

constexpr double kTop = 32767;
constexpr int kTollsPerNat = 32;
// A panel of components and a block of units share the L1 cache.
constexpr int kPanelVectors = 8, kBlock = 64;
constexpr uint32_t kNever = 0xffffffff;

}  // namespace

// Picks each unit's centre and reach, and the integer steps per nat.
void Screen::choose_scales(const Components& c) {
  const int64_t D = c.D;
  Buffer<double> low(D, kInfinity), high(D, -kInfinity), precision(D, 0.0), slope(D, 0.0);
  for (int64_t k = 0; k < K_; k++) {
    if (c.log_weight[k] == -kInfinity) continue;
    const double *mean = c.mean + k * D, *std = c.std + k * D;
    PYIG_VECTORISE for (int64_t d = 0; d < D; d++) {
      low[d] = smaller(low[d], mean[d] - 5 * std[d]);
      high[d] = larger(high[d], (rectified_ ? larger(mean[d], 0.0) : mean[d]) + 5 * std[d]);
      precision[d] += 0.5 / (std[d] * std[d]);
    }
  }
  double curvature = 0;
  for (int64_t d = 0; d < D; d++) {
    // Zero is the centre wherever it is in range, because a value at the centre costs nothing to screen.
    centre_[d] = rectified_ || (low[d] < 0 && high[d] > 0) ? 0.0 : double(float(0.5 * (low[d] + high[d])));
    const double reach = 1.001 * (rectified_ ? high[d] : std::max(high[d] - centre_[d], centre_[d] - low[d]));
    inverse_reach_[d] = float(1 / reach);
    common_toll_[d] = float(std::log(reach));
    curvature += std::log(precision[d] / K_ * reach * reach) / D;
  }
  // Finer steps tighten the bound, but widen more components and wrap sooner.
  const double steps = kTop * kTop / (std::exp(curvature) * std::max(48.0, D / 32.0));
  per_nat_ = std::exp2(std::round(std::clamp(std::log2(steps), 10.0, std::min(19.0, 26 - std::log2(D)))));
  const double most = kTop * kTop / per_nat_;
  for (int64_t k = 0; k < K_; k++) {
    const double *mean = c.mean + k * D, *std = c.std + k * D;
    PYIG_VECTORISE for (int64_t d = 0; d < D; d++) slope[d] =
        larger(slope[d], std::fabs(mean[d] - centre_[d]) / (std[d] * std[d] * inverse_reach_[d]));
  }
  // The steps of t: few keep its weight precise, and more are needed for a steep one to fit.
  for (int64_t d = 0; d < D; d++) steps_[d] = float(std::clamp(kTop * slope[d] / most, 4096.0, kTop));
}

// Writes one component's weights. Returns, in nats, its cost before any unit is listed and its lowest possible cost.
template <bool Rectified, class T>
std::pair<double, double> Screen::pack(const Components& c, const Exact<T>& exact, int64_t k) {
  const int64_t D = c.D, stride = unit_stride(), lane = k % panel_;
  const double *mean = c.mean + k * D, *std = c.std + k * D, per_nat = per_nat_, nats = 1 / per_nat;
  const double toll_limit = (kTop / kBlock - 1) / kTollsPerNat;  // a block's tolls must sum within 16 bits
  int32_t* out = weights_ + k / panel_ * width_ * stride;
  double start = -exact.peak(k), dip = 0;
  for (int64_t first = 0; first < D; first += 64) {
    const int n = int(std::min<int64_t>(64, D - first));
    int32_t pairs[64], tolls[64];
#pragma omp simd reduction(+ : start, dip)
    for (int i = 0; i < n; i++) {
      const int64_t d = first + i;
      const double at = (mean[d] - centre_[d]) * inverse_reach_[d], width = std[d] * inverse_reach_[d];
      const double steepest = (kTop - 1) * nats * smaller(kTop, 0.5 * steps_[d] / (std::fabs(at) + 1e-30));
      const double curve = smaller(0.5 / (width * width), steepest);  // the cost is curve · (t - at)²
      const double linear = -2 * curve * at * per_nat / steps_[d], rest = curve * at * at;
      pairs[i] = int32_t(curve * per_nat * (1 / kTop)) * 65536 + ((int32_t(linear + 32768.5) - 32768) & 0xffff);
      const double rounding = 0.52 * std::fabs(linear) * nats;  // of t, to its steps
      if constexpr (Rectified) {
        const Unit<T> u = exact.unit(k, d, [](const T* p) { return *p; });
        const double firing = u.on + rest - rounding - common_toll_[d];
        const double off = smaller<double>(u.off, firing + toll_limit), toll = smaller(firing - off, toll_limit);
        tolls[i] = int32_t(toll * kTollsPerNat + 32768) - 32768;
        start += off;
        dip += smaller(toll - (at > 0 ? rest : 0.0) - 1.0 / kTollsPerNat, 0.0);
      } else {
        start += rest - rounding;
        dip -= rest;
      }
    }
    for (int i = 0; i < n; i++) {
      int32_t* unit = out + (first + i) * stride;
      unit[lane] = pairs[i];
      // A 32-bit lane holds the tolls of the same lane in two neighbouring vectors.
      const int16_t toll = Rectified ? int16_t(tolls[i]) : 0;
      if constexpr (Rectified)
        memcpy(
            reinterpret_cast<char*>(unit + panel_ + lane / (2 * kInts) * kInts + lane % kInts) + lane / kInts % 2 * 2,
            &toll, 2);
    }
  }
  return {start, start + dip - 3 * kTop * D * nats};  // no unit's roundings lose more than 3 · kTop steps
}

template <class T>
Screen::Screen(const Context& context, const Components& c, const Exact<T>& exact)
    : K_(c.K),
      width_(exact.width),
      rectified_(c.rectified),
      centre_(width_, 0.0),
      inverse_reach_(width_, 0.0f),
      steps_(width_, 0.0f),
      common_toll_(width_, 0.0f) {
  int64_t panels;
  std::tie(panels, panel_) = panels_of(K_, kPanelVectors);
  padded_ = panels * panel_;
  choose_scales(c);

  const int64_t panel_size = width_ * unit_stride();
  weights_ = Buffer<int32_t>(panels * panel_size);
  std::vector<std::pair<double, double>> costs(K_, {kInfinity, kInfinity});
  parallel(count_parts(context, panels, panel_size * 4), panels, [&](Part part) {
    std::fill(weights_ + part.begin * panel_size, weights_ + part.end * panel_size, 0);
    for (int64_t k = part.begin * panel_; k < std::min(part.end * panel_, K_); k++)
      if (c.log_weight[k] > -kInfinity) costs[k] = rectified_ ? pack<true>(c, exact, k) : pack<false>(c, exact, k);
    return true;
  });
  double lowest = kInfinity;
  for (const auto& cost : costs) lowest = std::min(lowest, cost.second);
  ceiling_ = -lowest + 0.05;  // for the float32 roundings here and in the exact score
  start_ = Buffer<uint32_t>(padded_, kNever);
  for (int64_t k = 0; k < K_; k++)
    if (costs[k].first < kInfinity)
      start_[k] = uint32_t(uint64_t(std::min((costs[k].first - lowest) * per_nat_, 1e18)));
}

Screen::Bounds::Bounds(const Screen& screen)
    : screen_(screen), features_(kBlock * (kTileRows + 4)), stride_(screen.padded_ | 16), costs_(kTileRows * stride_) {}

template <bool Rectified, class T>
void Screen::Bounds::list(const Tile<T>& x, int64_t first) {
  using Floats = Vec<float>;
  const Screen& s = screen_;
  const int width = int(std::min<int64_t>(kBlock, s.width_ - first));
  // Here t runs to ±kRoot, so that its square lands in the upper half of a lane.
  const double kRoot = std::sqrt((kTop - 0.05) * 65536), half_step = 0.501 / s.per_nat_;
  alignas(64) T centre[kBlock];
  alignas(64) float scale[kBlock], steps[kBlock], error[kBlock], fixed[kBlock];
  for (int d = 0; d < width; d++) {
    centre[d] = T(s.centre_[first + d]), scale[d] = float(s.inverse_reach_[first + d] * kRoot);
    steps[d] = float(s.steps_[first + d] / kRoot), error[d] = float(steps[d] * half_step);
    fixed[d] = float(half_step - s.common_toll_[first + d]);
  }
  const Floats most = splat(float(kRoot));
  int32_t* features = features_;
  for (int i = 0, rows = x.rows; i < rows; i++) {
    const T* row = x.row(i) + first;
    prefetch(row + 2 * x.stride + kLanes<T> - 1, kBlock);
    Floats slack = first ? slack_[i] : splat(Rectified ? 0.0f : float(half_step * s.width_ / kInts));
    uint64_t listed = 0;
    for (int d = 0; d < width; d += kInts) {
      Floats u;
      if constexpr (sizeof(T) == 4) {
        u = Rectified ? load(row + d) : load(row + d) - load(centre + d);
      } else {
        // A positive too small for float32 has still fired.
        float narrow[kInts];
        PYIG_VECTORISE for (int j = 0; j < kInts; j++) narrow[j] =
            float(Rectified && row[d + j] > 0 ? larger(row[d + j], 1e-30) : row[d + j] - centre[d + j]);
        u = load(narrow);
      }
      Floats t = smaller(u * load(scale + d), most);
      if constexpr (!Rectified) t = larger(t, -most);
      const Ints nearest = Ints(t * load(steps + d) + 0x1.8p23f), square = __builtin_convertvector(t * t, Ints);
      store(features + i * kBlock + d, halves(nearest, square));
      listed |= uint64_t{nonzero(u)} << d;
      // For the linear weights' rounding
      slack += Rectified ? u != 0 ? t * load(error + d) + load(fixed + d) : Floats{}
                         : Floats(Ints(t) & 0x7fffffff) * load(error + d);
    }
    listed_[i] = listed, slack_[i] = slack;
  }
}

// One panel of components and one block of units, whose weights stay in L1 while every row passes.
// Dense rows all need the same weights, so several share each load.
template <bool Rectified, bool Dense, int Vectors, class T>
void Screen::Bounds::add_block(const Tile<T>& x, int64_t first_component, int64_t block) {
  constexpr int kTollVectors = (Vectors + 1) / 2;
  constexpr int R = Dense ? std::clamp<int>(std::bit_floor(3u * kRegisters / 4 / Vectors), 1, 4) : 1;
  const Screen& s = screen_;
  const int64_t first = block * kBlock, padded = stride_;
  const int32_t* features = features_;
  const int32_t* weights = s.weights_ + (first_component / s.panel_ * s.width_ + first) * s.unit_stride();
  constexpr int kShare = kBlock * (Vectors + Rectified * kTollVectors) * kInts / kTileRows;
  const int32_t* next = first_component + s.panel_ < s.padded_ ? weights + s.width_ * s.unit_stride()
                                                               : s.weights_ + (first + kBlock) * s.unit_stride();
  const int32_t per_toll = int32_t(s.per_nat_ / kTollsPerNat);
  const uint32_t* start = s.start_ + first_component;
  uint32_t* costs = costs_ + first_component;
  // The next tile is fetched meanwhile: in the order of memory, if its rows lie side by side.
  const bool adjacent = x.stride == x.width;
  const T* coming = x.row(x.rows) + (adjacent ? first * x.rows : first);
  const int64_t step = adjacent ? kBlock : x.stride;
  for (int64_t i = 0, rows = x.rows; i < rows; i += R, costs += R * padded) {
    for (int64_t j = i; first_component == 0 && j < i + R; j++) prefetch<false>(coming + j * step, kBlock);
    prefetch<false>(next + i * kShare, R * kShare);
    Vec<uint32_t> sum[R * Vectors];
    Vec<uint16_t> tolls[kTollVectors] = {};
    const auto at = [=](int j) { return j / Vectors * padded + j % Vectors * kInts; };
    PYIG_UNROLL for (int j = 0; j < R * Vectors; j++) sum[j] =
        load(block ? costs + at(j) : start + j % Vectors * kInts);
    if constexpr (Dense) {
      const int n = int(std::min<int64_t>(kBlock, x.width - first));
      for (int d = 0; d < n; d++) {
        const int32_t* unit = weights + d * Vectors * kInts;
        PYIG_UNROLL for (int j = 0; j < R * Vectors; j++) {
          sum[j] += dot_pairs(splat(features[(i + j / Vectors) * kBlock + d]), load(unit + j % Vectors * kInts));
        }
      }
    } else {
      prefetch(features + (i + 2) * kBlock, kBlock);
      each_bit(listed_[i], [&](int64_t d) {
        const int32_t* unit = weights + d * (Vectors + Rectified * kTollVectors) * kInts;
        const Ints feature = splat(features[i * kBlock + d]);
        PYIG_UNROLL for (int v = 0; v < Vectors; v++) sum[v] += dot_pairs(feature, load(unit + v * kInts));
        if constexpr (Rectified)
          PYIG_UNROLL for (int v = 0; v < kTollVectors; v++) tolls[v] +=
              Vec<uint16_t>(load(unit + (Vectors + v) * kInts));
      });
    }
    PYIG_UNROLL for (int j = 0; j < R * Vectors; j++) {
      if constexpr (Rectified) sum[j] += dot_pairs(Ints(tolls[j / 2]), splat(per_toll << j % 2 * 16));
      store(costs + at(j), sum[j]);
    }
  }
}

template <class T>
void Screen::Bounds::compute(const Tile<T>& x) {
  const auto run = [&]<bool Rectified, bool Dense>() {
    for (int64_t block = 0; block * kBlock < screen_.width_; block++) {
      list<Rectified>(x, block * kBlock);
      with_count<kPanelVectors>(screen_.panel_ / kInts, [&]<int V>() {
        for (int64_t k = 0; k < screen_.padded_; k += screen_.panel_) add_block<Rectified, Dense, V>(x, k, block);
      });
    }
  };
  if (screen_.rectified_) return run.template operator()<true, false>();
  const int rows = std::min(x.rows, 4);  // the first rows speak for the tile
  const bool dense = x.nonzeros(rows) > 0.67 * rows * x.width;
  dense ? run.template operator()<false, true>() : run.template operator()<false, false>();
}

int Screen::Bounds::favourite(int row) const {
  // The index rides in the low bits. Any choice is right; a good one is only faster.
  const uint32_t* costs = costs_ + row * stride_;
  const uint32_t low_bits = kNever >> __builtin_clz(uint32_t(screen_.padded_ - 1));
  Vec<uint32_t> best = splat(kNever), index = Vec<uint32_t>(iota());
  for (int64_t k = 0; k < screen_.padded_; k += kInts, index += kInts)
    best = smaller(best, (load(costs + k) & ~low_bits) | index);
  return int(min_of(best) & low_bits);
}

bool Screen::Bounds::dismiss(int row, int component, double score, double margin) {
  uint32_t& cost = costs_[row * stride_ + component];
  return cost < cost_of(row, score + margin) && (cost = kNever, true);
}

int64_t Screen::Bounds::reaching(int rows, const double* best, double margin, int64_t given, const int32_t* row,
                                 const int32_t* component, int32_t* out) {
  const int64_t padded = stride_, K = screen_.K_;
  uint32_t most[kTileRows], *costs = costs_;
  for (int i = 0; i < rows; i++) {
    const double limit = cost_of(i, best[i] - margin);
    most[i] = uint32_t(std::clamp(limit, 0.0, kNever - 1.0));
    if (limit >= kNever - 1.0) std::fill_n(costs + i * padded, K, 0);
  }
  for (int64_t p = 0; p < given; p++) costs[row[p] * padded + component[p]] = kNever;
  int64_t n = 0;
  for (int64_t k = 0; k < screen_.padded_; k += kInts)
    for (int i = 0; i < rows; i++)
      n += compress_range(out + n, int32_t(i << 16 | k), at_most(load(costs + i * padded + k), splat(most[i])));
  return n;
}

template Screen::Screen(const Context&, const Components&, const Exact<float>&);
template Screen::Screen(const Context&, const Components&, const Exact<double>&);
template void Screen::Bounds::compute(const Tile<float>&);
template void Screen::Bounds::compute(const Tile<double>&);

}  // namespace pyig
