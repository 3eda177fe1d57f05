#include "common/unit.h"
#include "cuda/tables.cuh"

namespace pyig {
namespace {

// Every component lies, to four deviations, within this t. A value 8 times as far overflows float16 when squared.
constexpr double kReach = 32;

struct Extent {
  double low, high, precision, pull;
};

// A block takes 32 units, and its warps share out the components. The centre is the one about which they cancel least.
__global__ void __launch_bounds__(kThreads, 1) choose_scales(const Components c, const Tables tables) {
  const auto join = [](Extent a, Extent b) {
    return Extent{smaller(a.low, b.low), larger(a.high, b.high), a.precision + b.precision, a.pull + b.pull};
  };
  const int64_t d = int64_t{blockIdx.x} * kWarp + lane();
  Extent all{kInfinity, -kInfinity, 0, 0};
  PYIG_UNROLL_BY(4)
  for (int64_t k = d < c.D ? warp() : c.K; k < c.K; k += kWarps) {
    const double mean = c.mean[k * c.D + d], std = c.std[k * c.D + d];
    const double precision = c.rectified ? 0.0 : 1 / (std * std), top = c.rectified ? larger(mean, 0.0) : mean;
    all = join(all, {mean - 4 * std, top + 4 * std, precision, precision * mean});
  }
  all = across_warps(all, join, shared_memory<Extent>());
  if (warp() || d >= int64_t{tables.stages} * kStageUnits) return;
  const float centre = c.rectified || d >= c.D ? 0.0f : float(all.pull / all.precision);
  const double reach = c.rectified ? all.high : larger(all.high - centre, centre - all.low);
  tables.centre[d] = centre;
  // Scales that differ keep the roundings of units that are alike from falling in step.
  const double stir = 1 - 0x1p-34 * (unsigned(d) * 0x9e3779b9u);
  tables.scale[d] = float(stir * smaller(larger(kReach / reach, 0x1p-100), 0x1p100));
}

// One unit of one component, in both forms.
struct Terms {
  double mean = 0, inverse_width = 0, on = 0, off = 0;  // `on` is the cost at the mean, and `off` where t = 0
  double square = 0, linear = 0, toll = 0;
  double cancelled = 0;  // how many nats a row at the mean adds, and takes away again

  PYIG_DEVICE Terms(const Components& c, const Tables& tables, int64_t k, int64_t d) {
    if (k >= c.K || d >= c.D) return;
    const double std = c.std[k * c.D + d];
    mean = c.mean[k * c.D + d], inverse_width = kSqrtHalf / std;
    on = unit_in_range<double>(mean, std) ? logarithm(std) + kHalfLog2Pi : not_a_number();
    const double steepness = inverse_width / tables.scale[d], distance = (mean - tables.centre[d]) * inverse_width;
    const double at_centre = on + distance * distance;
    off = c.rectified ? -Tails(mean / std).log_cdf(-mean / std) : at_centre;
    square = steepness * steepness, linear = -2 * steepness * distance, toll = at_centre - off;
    cancelled = c.rectified && mean <= 0 ? 0.0 : distance * distance;
  }
};

// What a component's units add up to.
struct Totals {
  double on, off, cancelled, cancelled_squares, gained, coefficients, largest;
};

// The least size of a score whose tolerance, 1e-3 + 1e-5 of itself, covers the error of the tensor cores.
// In steps of 2⁻²², each nat that cancels loses up to 10 through roundings, of which 3 may have one sign in all units,
// and each that a narrow unit gains loses 2. An addition to a running sum loses 2e-8 of what that ends at, which is
// `off` beside the score itself. A denormal half loses 2⁻³⁶.
PYIG_DEVICE double least_trusted(const Totals& t, const Tables& tables) {
  const double running = 2e-8 * (smaller(tables.stages, kStagesPerSum) + tables.stages / kStagesPerSum);
  const double denormal = 0x1p-36 * (t.coefficients + t.largest / 0x1p14 * kReach * kReach * double(tables.D));
  const double steps = 3 * t.cancelled + 7 * std::sqrt(t.cancelled_squares) + 2 * t.gained;
  const double error = 0x1p-22 * steps + running * std::fabs(t.off) + denormal;
  const double spare = 0.9e-5 - running;
  return spare > 0 && error < 1e15 ? (error - 1e-3) / spare : not_a_number();
}

// A block takes one component, and a thread two units. Components and units past the last are written as nothing.
__global__ void __launch_bounds__(kThreads) pack(const Components c, const Tables tables) {
  const auto join = [](Totals a, Totals b) {
    return Totals{a.on + b.on,
                  a.off + b.off,
                  a.cancelled + b.cancelled,
                  a.cancelled_squares + b.cancelled_squares,
                  a.gained + b.gained,
                  a.coefficients + b.coefficients,
                  larger(a.largest, b.largest)};
  };
  const int k = blockIdx.x;
  Totals all = {};
  for (int64_t d = threadIdx.x; d < c.D; d += blockDim.x) {
    const Terms u(c, tables, k, d);
    const double size = u.square + std::fabs(u.linear);
    const double gained = c.rectified ? larger(-u.on, 0.0) : 0.0;
    all = join(all, {u.on, u.off, u.cancelled, u.cancelled * u.cancelled, gained, size, size + std::fabs(u.toll)});
    tables.normals[k * c.D + d] = {u.mean, u.inverse_width};
    if (c.rectified) tables.silence[k * c.D + d] = u.off - u.on;
  }
  all = across_block(all, join);
  if (!c.rectified) all.gained = larger(-all.on, 0.0);
  const double factor = divisor_for(all.largest);

  if (threadIdx.x == 0) {
    const double log_weight = k >= c.K ? -kInfinity : c.log_weight[k] < kInfinity ? c.log_weight[k] : not_a_number();
    const bool fits = all.on == all.on && (log_weight == -kInfinity || std::fabs(log_weight) < 1e30);
    if (fits) all.gained += larger(log_weight, 0.0);
    tables.peak[k] = log_weight - all.on;
    tables.start[k] = float(log_weight - all.off), tables.factor[k] = float(factor);
    tables.least[k] = float(fits ? least_trusted(all, tables) : not_a_number());
  }

  for (int64_t d = 2 * threadIdx.x; d < int64_t{tables.stages} * kStageUnits; d += 2 * blockDim.x) {
    const Terms first(c, tables, k, d), second(c, tables, k, d + 1);
    Factor* parts = tables.coefficients + (d / kStageUnits * tables.sheets + k / kSheet) * parts_of(c.rectified);
    const auto put = [&](Part high, double a, double b) {
      const Split split(float(a / factor), float(b / factor));
      const auto word = [&](int part) { return parts[part].words(k % kSheet, d % 4 / 2).at + d % kStageUnits / 4; };
      *word(high) = split.high, *word(high + 1) = split.low;
    };
    put(kSquareHigh, first.square, second.square), put(kLinearHigh, first.linear, second.linear);
    if (c.rectified) put(kFiredHigh, first.toll, second.toll);
  }
}

Tables make_tables(Launcher& launch, const Components& c) {
  Tables t = {};
  t.K = int(c.K), t.groups = int(ceil_div(c.K, kGroup)), t.sheets = int(ceil_div(c.K, kSheet));
  t.D = c.D, t.stages = int(ceil_div(c.D, kStageUnits));
  const int64_t padded = t.groups * kGroup, width = int64_t{t.stages} * kStageUnits;
  t.centre = launch.scratch<float>(width), t.scale = launch.scratch<float>(width);
  t.coefficients = launch.scratch<Factor>((int64_t{t.stages} * t.sheets + 1) * parts_of(c.rectified));
  for (float** each : {&t.start, &t.factor, &t.least}) *each = launch.scratch<float>(padded);
  t.peak = launch.scratch<double>(padded);
  t.normals = launch.scratch<Pack<double, 2>>(padded * c.D);
  t.silence = launch.scratch<double>(c.rectified * padded * c.D);
  launch(choose_scales, {ceil_div(width, kWarp), kThreads, kThreads * sizeof(Extent)}, c, t);
  const int threads = int(std::min<int64_t>(round_up(c.D, kWarp), kThreads));
  launch(pack, {padded, threads, kThreads * sizeof(Totals)}, c, t);
  return t;
}

}  // namespace

std::shared_ptr<const Packing> packing_of(Launcher& launch, Mixture& mixture) {
  const std::lock_guard held(mixture.lock);
  auto packing = std::static_pointer_cast<Packing>(mixture.packed);
  if (packing && packing->stream == launch.stream()) return packing;
  mixture.packed = packing =
      std::make_shared<Packing>(Packing{launch.stream(), make_tables(launch, mixture), launch.release()});
  return packing;
}

}  // namespace pyig
