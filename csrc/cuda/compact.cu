// Forward-backward on the tensor cores, for layers of up to 64 states. All are padded to the widest.
//
// A warp keeps a layer of its 16 rows in registers, where one product's result is the next one's factor. So warps meet
// only for the pair sums.
#include <array>

#include "cuda/smoothing.cuh"

namespace pyig {
namespace {

constexpr int kMostStrips = 8, kTileWarps = 4, kWarpRows = 16, kTileRows = kTileWarps * kWarpRows;
PYIG_INLINE constexpr int resident(int strips) { return strips < 6 ? 3 : 2; }  // blocks on a multiprocessor
using Two = Pack<float, 2>;

// Values as the sum of two TF32, which hold 21 bits.
template <int N>
struct Halved {
  // Rounding gives the first factor registers of its own, which the compiler would otherwise fill anew for each
  // product.
  static constexpr uint32_t kHalfStep = N == 4 ? 0x1000 : 0;
  float high[N], low[N];

  PYIG_DEVICE Halved(Pack<float, N> values) {
    PYIG_UNROLL
    for (int i = 0; i < N; i++) {
      high[i] = bits_as<float>((bits_as<uint32_t>(values.at[i]) + kHalfStep) & 0xffffe000u);
      low[i] = values.at[i] - high[i];
    }
  }
};

PYIG_DEVICE void add_product(float (&sum)[4], const Halved<4>& a, const Halved<2>& b) {
  multiply_add(sum, a.low, b.high), multiply_add(sum, a.high, b.low), multiply_add(sum, a.high, b.high);
}

// The transitions as the lanes read them: (step, forward or backward, strip in, strip out, lane).
__global__ void __launch_bounds__(kThreads) arrange(const Steps steps, int strips, Two* out) {
  for (int64_t i = grid_thread(); i < int64_t{steps.L - 1} * 2 * strips * strips * kWarp; i += grid_threads()) {
    const int square = int(i / kWarp), matrix = square / (strips * strips);
    const Step& s = steps.at[1 + matrix / 2];
    PYIG_UNROLL
    for (int c = 0; c < 2; c++) {
      const int in = square / strips % strips * kStrip + lane() % 4 * 2 + c, to = square % strips * kStrip + lane() / 4;
      const int j = matrix % 2 ? to : in, k = matrix % 2 ? in : to;
      out[i].at[c] = j < s.from && k < s.K ? static_cast<const float*>(s.forward)[j * s.width + k] : 0;
    }
  }
}

// Lane 4 g + t has states 2 t and 2 t + 1 of each strip, in rows g and g + 8 of the warp's.
template <int Strips>
struct Layer {
  float at[Strips][4];

  static PYIG_DEVICE int first() { return lane() % 4 * 2; }

  // Calls f(their row, 0 or 1; how far they lie past first(); two values).
  template <class F>
  PYIG_DEVICE void each_two(F f) {
    PYIG_UNROLL
    for (int i = 0; i < 2 * Strips; i++) {
      float* own = at[i % Strips] + i / Strips * 2;
      f(i / Strips, i % Strips * kStrip, own[0], own[1]);
    }
  }

  // Calls f(its row, its value, and the same state's in each of the others).
  template <class F, class... Others>
  PYIG_DEVICE void each(F f, Others&... others) {
    PYIG_UNROLL
    for (int i = 0; i < 4 * Strips; i++) f(i / 2 % 2, at[i / 4][i % 4], others.at[i / 4][i % 4]...);
  }

  // Past the last row, that one repeats.
  PYIG_DEVICE void read(const Matrix m, int64_t row) {
    const float* data = static_cast<const float*>(m.data);
    const float* line[] = {data + place(m, smaller(row, m.rows - 1), first()),
                           data + place(m, smaller(row + 8, m.rows - 1), first())};
    const int left = int(m.cols) - first();
    each([](int, float& value) { value = float(-kInfinity); });
    if (m.col_stride == 1 && (m.cols | m.row_stride | uintptr_t(data) / sizeof(float)) % 2 == 0)
      each_two([&](int r, int k, float& one, float& other) {
        if (k < left) read_once(line[r] + k, one, other);
      });
    else
      each_two([&](int r, int k, float& one, float& other) {
        if (k < left) one = __ldg(line[r]);
        if (k + 1 < left) other = __ldg(line[r] + m.col_stride);
        line[r] += kStrip * m.col_stride;
      });
  }

  PYIG_DEVICE void write(const Matrix m, int64_t row) {
    const int K = int(m.cols), left[] = {row < m.rows ? K - first() : 0, row + 8 < m.rows ? K - first() : 0};
    float *own = static_cast<float*>(m.data) + row * K + first(), *const line[] = {own, own + 8 * K};
    if (K % 2 == 0)
      each_two([&](int r, int k, float one, float other) {
        if (k < left[r]) write_once(line[r] + k, one, other);
      });
    else
      each_two([&](int r, int k, float one, float other) {
        if (k < left[r]) line[r][k] = one;
        if (k + 1 < left[r]) line[r][k + 1] = other;
      });
  }

  // To and from whole strips in memory, where the lane's two rows lie `apart`.
  PYIG_DEVICE void park(float* row, int apart) {
    each_two([=](int r, int k, float one, float other) {
      *reinterpret_cast<Two*>(row + first() + r * apart + k) = {one, other};
    });
  }
  PYIG_DEVICE void take(const float* row, int apart, int width = Strips * kStrip) {
    each_two([=](int r, int k, float& one, float& other) {
      const Two both = k < width ? *reinterpret_cast<const Two*>(row + first() + r * apart + k) : Two{};
      one = both.at[0], other = both.at[1];
    });
  }

  PYIG_DEVICE Layer times(const Two* matrices, int which, float start) const {
    const Two* matrix = matrices + which * (Strips * Strips * kWarp) + lane();
    Layer out;
    out.each([=](int, float& value) { value = start; });
    PYIG_UNROLL
    for (int in = 0; in < Strips; in++) {
      const Halved<4> a({at[in][0], at[in][2], at[in][1], at[in][3]});
      PYIG_UNROLL
      for (int to = 0; to < Strips; to++) add_product(out.at[to], a, matrix[(in * Strips + to) * kWarp]);
    }
    return out;
  }
};

// A row in shared memory: for each step the alpha below it and, above it, emission · beta / total. Then each layer's
// 1 / total. An odd number of strips spreads rows over the banks.
PYIG_INLINE int row_length(int L, int strips) {
  return (2 * (L - 1) * strips * kStrip + int(round_up(L, kStrip))) | kStrip;
}

template <int Strips>
struct Pass {
  static constexpr int kWidth = Strips * kStrip;
  const Steps& steps;
  const Two* matrices;
  const int length = row_length(steps.L, Strips), apart = 8 * length;
  float* const own = shared_memory<float>() + (warp() * kWarpRows + lane() / 4) * length;

  PYIG_DEVICE float* below(int l) const { return own + (l - 1) * 2 * kWidth; }
  PYIG_DEVICE float* above(int l) const { return below(l) + kWidth; }
  PYIG_DEVICE float& inverse_total(int l, int r) const { return below(steps.L)[r * apart + l]; }

  // From the last layer's alpha and this one's log-emissions, to its alpha.
  PYIG_DEVICE void forward(int l, Layer<Strips>& alpha, Layer<Strips> emission, double (&log_likelihood)[2]) const {
    const Step& s = steps.at[l];
    if (l)
      alpha.park(below(l), apart), alpha = alpha.times(matrices, 2 * l - 2, 0);
    else
      alpha.take(static_cast<const float*>(s.forward), 0, s.width);
    float top[] = {kLowest<float>, kLowest<float>}, total[2] = {}, inverse[2];
    emission.each([&](int r, float value) { top[r] = top_with(top[r], value); });
    PYIG_UNROLL
    for (float& each : top) each = across_lanes<4>(each, Max{});
    alpha.each([&](int r, float& a, float& e) { e = emission_of(e, top[r]), total[r] += a = joint_of(e, a); },
               emission);
    PYIG_UNROLL
    for (int r = 0; r < 2; r++) {
      total[r] = across_lanes<4>(total[r], Add{}), inverse[r] = 1 / total[r];
      log_likelihood[r] += log_term(s, top[r], total[r]);
      if (lane() % 4 == 0) inverse_total(l, r) = inverse[r];
    }
    alpha.each([&](int r, float& a, float& e) { a *= inverse[r], e *= inverse[r]; }, emission);
    if (l) emission.park(above(l), apart);
  }

  // Writes all posteriors, from the top layer's alpha. Gives a bit for each of the lane's rows that cannot be trusted.
  PYIG_DEVICE int backward(Layer<Strips> alpha, int64_t row) const {
    Layer<Strips> beta, ahead;
    beta.each([](int, float& value) { value = 1; });
    int doubted = 0;
    for (int l = steps.L - 1;; l--) {
      float most[2] = {};
      alpha.each([&](int r, float& a, float b) { a = posterior_of(a, b), most[r] = larger(most[r], b); }, beta);
      alpha.write(steps.at[l].posteriors, row);
      PYIG_UNROLL
      for (int r = 0; r < 2; r++) doubted |= is_trusted(most[r], inverse_total(l, r)) ? 0 : 1 << r;
      if (!l) return across_lanes<4>(doubted, Or{});
      ahead.take(above(l), apart);
      ahead.each([](int, float& e, float b) { e *= b; }, beta);
      ahead.park(above(l), apart);
      beta = ahead.times(matrices, 2 * l - 1, kFloor<float>), alpha.take(below(l), apart);
    }
  }

  PYIG_DEVICE void leave_out(int r) const {
    for (int k = lane() % 4; k < (steps.L - 1) * 2 * kWidth; k += 4) own[r * apart + k] = 0;
  }

  // outer[j, k] += Σ over the tile's rows of below[j] · above[k], for 16 j. Lane 4 g + t gets k = t and t + 4 of a
  // strip.
  PYIG_DEVICE void add_pairs(int l, int first, const Outer& outer) const {
    const int g = lane() / 4, t = lane() % 4;
    const float* row = shared_memory<float>() + t * length + (l - 1) * 2 * kWidth;
    Layer<Strips> sums = {};
    PYIG_UNROLL_BY(2)
    for (int i = 0; i < kTileRows; i += 8, row += apart) {
      const float *lower = row + first + g, *upper = row + kWidth + g / 2 + g % 2 * 4;
      const Halved<4> a({lower[0], lower[8], lower[4 * length], lower[4 * length + 8]});
      PYIG_UNROLL
      for (int to = 0; to < Strips; to++)
        add_product(sums.at[to], a, Two{upper[to * kStrip], upper[to * kStrip + 4 * length]});
    }
    const Step& s = steps.at[l];
    const int K = s.K, j = first + g, left[] = {j < s.from ? K - t : 0, j + 8 < s.from ? K - t : 0};
    double *sum = outer.own(steps, s) + j * K + t, *const line[] = {sum, sum + 8 * K};
    sums.each_two([&](int r, int k, float one, float other) {
      if (k < left[r]) atomicAdd(line[r] + k, double(one));
      if (k + 4 < left[r]) atomicAdd(line[r] + k + 4, double(other));
    });
  }
};

// Each layer's emissions are on their way while the last one's are used, also from one tile to the next.
template <int Strips>
__global__ void __launch_bounds__(kTileWarps* kWarp, resident(Strips))
    smooth_tiles(const Steps steps, const Two* matrices, double* log_likelihood, bool* flagged, const Outer outer) {
  const Pass<Strips> pass{steps, matrices};
  const int64_t step = int64_t{gridDim.x} * kTileRows, own = warp() * kWarpRows + lane() / 4;
  Layer<Strips> coming;
  coming.read(steps.at[0].emissions, int64_t{blockIdx.x} * kTileRows + own);
  for (int64_t row = int64_t{blockIdx.x} * kTileRows + own; row - own < steps.N; row += step) {
    Layer<Strips> alpha = {};
    double total[2] = {};
    for (int l = 0; l < steps.L; l++) {
      const Layer<Strips> emissions = coming;
      const bool last = l == steps.L - 1;
      coming.read(steps.at[last ? 0 : l + 1].emissions, last ? row + step : row);
      pass.forward(l, alpha, emissions, total);
    }
    __syncwarp();
    const int doubted = pass.backward(alpha, row);
    __syncwarp();
    PYIG_UNROLL
    for (int r = 0; r < 2; r++) {
      const bool inside = row + 8 * r < steps.N, bad = doubted >> r & 1 || total[r] != total[r];
      if (inside && lane() % 4 == 0) log_likelihood[row + 8 * r] = total[r], flagged[row + 8 * r] = bad;
      if (bad || !inside) pass.leave_out(r);
    }
    __syncthreads();  // every row has been through
    constexpr int kBands = (Strips + 1) / 2;
    for (int task = warp(); task < (steps.L - 1) * kBands; task += kTileWarps)
      pass.add_pairs(1 + task / kBands, task % kBands * 2 * kStrip, outer);
    __syncthreads();  // the pairs are summed
  }
}

const auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{smooth_tiles<I + 1>...};
}(std::make_integer_sequence<int, kMostStrips>{});

int64_t shared_bytes(const Steps& steps) {
  return int64_t{row_length(steps.L, steps.widest / kStrip)} * kTileRows * sizeof(float);
}

}  // namespace

bool is_compact(const Launcher& launch, const Chain& chain, const Steps& steps) {
  cudaFuncAttributes built;
  check(cudaFuncGetAttributes(&built, arrange));
  const auto single = [](const Matrix& m) { return m.dtype == Dtype::f32; };
  return built.ptxVersion >= 80 && std::all_of(chain.log_emissions.begin(), chain.log_emissions.end(), single) &&
         steps.widest <= kMostStrips * kStrip && shared_bytes(steps) <= launch.most_shared_bytes();
}

Outer smooth_compact(Launcher& launch, const Steps& steps, double* log_likelihood, bool* flagged) {
  const int strips = steps.widest / kStrip;
  const int64_t size = int64_t{steps.L - 1} * 2 * strips * strips * kWarp, bytes = shared_bytes(steps);
  Two* matrices = launch.scratch<Two>(size);
  launch(arrange, launch.over(size), steps, strips, matrices);
  const int64_t each = std::min<int64_t>(launch.most_shared_bytes() / bytes, resident(strips));
  const int64_t blocks = std::min(ceil_div(steps.N, kTileRows), each * launch.multiprocessors());
  const Outer outer(launch, steps, blocks);
  launch(kKernels[strips - 1], {blocks, kTileWarps * kWarp, bytes}, steps, matrices, log_likelihood, flagged, outer);
  return outer;
}

}  // namespace pyig
