#include "common/unit.h"
#include "cuda/tables.cuh"

namespace pyig {
namespace {

// One unit of one component, in both forms.
struct Terms {
  UnitTerms terms;
  double at_zero, a, b, toll;
  double cancelled;  // about how many nats a likely row adds and takes away again in the uncentred form

  PYIG_DEVICE Terms(double mean, double std, bool rectified)
      : terms(rectified ? unit_terms<true>(mean, std) : unit_terms<false>(mean, std)) {
    const Unit<double> u = make_unit<double>(mean, std, terms.toll);
    const double square = u.distance(0) * u.distance(0);
    at_zero = rectified ? u.off : square;
    a = u.scale * u.scale, b = -2 * mean * a, toll = square + u.on - at_zero;
    cancelled = rectified && mean <= 0 ? 0.0 : larger(square, std::fabs(at_zero));
  }
};

// A block takes one component, and marks its units that cancel most, until the others fit a budget. With r nats
// cancelled in each, float32 loses about 5e-7 √Σr² at random and at worst 1e-7 Σr in step: 2e-4 and 4e-4 here.
__global__ void __launch_bounds__(kThreads) mark_centred(Components c, unsigned* centred) {
  constexpr double kBudget = 1 << 17;
  const double *mean = c.mean + blockIdx.x * c.D, *std = c.std + blockIdx.x * c.D;
  double limit = 256;
  for (;; limit /= 4) {
    double spent = 0;
    for (int64_t d = threadIdx.x; d < c.D; d += kThreads) {
      const double r = Terms(mean[d], std[d], c.rectified).cancelled;
      spent += r <= limit ? r * (r + 32) : 0.0;
    }
    if (across_block(spent, Add{}) <= kBudget) break;
  }
  for (int64_t d = threadIdx.x; d < c.D; d += kThreads)
    if (Terms(mean[d], std[d], c.rectified).cancelled > limit)
      atomicOr(centred + d / kStageUnits, 1u << d % kStageUnits);
}

// A block takes one component, and a thread one unit. Components and units past the last are written as nothing.
template <class T>
__global__ void __launch_bounds__(kThreads) pack(Components c, Tables<T> tables) {
  const int k = blockIdx.x, line = kWarp * tables.per_lane, panel = k / line;
  const int column = k % kWarp * tables.per_lane + k % line / kWarp;
  const int64_t D = k < c.K ? c.D : 0, width = tables.stages * kStageUnits;

  double base = 0;
  for (int64_t d = threadIdx.x; d < D; d += kThreads) {
    const double mean = c.mean[k * D + d], std = c.std[k * D + d];
    base += unit_in_range<T>(mean, std) ? Terms(mean, std, c.rectified).terms.base : not_a_number();
  }
  base = across_block(base, Add{});
  // Narrow components have a high peak, from which large costs could leave a score near 0. Each stage takes its
  // share of that peak, so the running sum is never much larger than the score, whose tolerance it must meet.
  const double share = larger(-base, 0.0) / tables.stages;

  double moved = 0;
  for (int64_t first = 0; first < width; first += kThreads) {
    const int64_t d = first + threadIdx.x, stage = d / kStageUnits;
    const int unit = d % kStageUnits;
    const double mean = d < D ? c.mean[k * D + d] : 0.0, std = d < D ? c.std[k * D + d] : 1.0;
    const Terms terms(mean, std, c.rectified);
    const bool centred = d < width && tables.centred[stage] >> unit & 1, plain = d < D && !centred;
    const double at_zero = across_lanes<kStageUnits>(plain ? terms.at_zero : 0.0, Add{});
    if (d >= width) continue;

    T* out = tables.coefficients + (panel * tables.stages + stage) * stage_lines(c.rectified) * line + column;
    if (unit == 0) {
      *out = T(at_zero - share);
      moved += *out - at_zero;
    }
    out += (1 + unit * unit_lines(c.rectified)) * line;
    out[0] = T(plain ? terms.a : 0.0), out[line] = T(plain ? terms.b : 0.0);
    if (c.rectified) out[2 * line] = T(plain ? terms.toll : 0.0);
    if (centred) {
      const Unit<T> u = make_unit<T>(mean, std, terms.terms.toll);
      out = tables.units + (panel * width + d) * kUnitFields * line + column;
      out[0] = u.mean, out[line] = u.scale, out[2 * line] = u.low, out[3 * line] = u.on, out[4 * line] = u.off;
    }
  }
  moved = across_block(moved, Add{});
  const double log_weight = k < c.K ? c.log_weight[k] : -kInfinity;
  if (threadIdx.x == 0) tables.peak[k] = log_weight < kInfinity ? log_weight - base + moved : not_a_number();
}

template <class T>
Tables<T> make_tables(Launcher& launch, const Components& c, int per_lane, unsigned* centred) {
  const int64_t padded = round_up(c.K, kWarp * per_lane), stages = ceil_div(c.D, kStageUnits);
  const Tables<T> tables{per_lane,
                         int(padded / (kWarp * per_lane)),
                         stages,
                         launch.scratch<T>(padded * stages * stage_lines(c.rectified)),
                         launch.scratch<T>(padded * stages * kStageUnits * kUnitFields),
                         launch.scratch<double>(padded),
                         centred};
  launch(pack<T>, {padded, kThreads, kReductionBytes}, c, tables);
  return tables;
}

}  // namespace

std::shared_ptr<const Packing> packing_of(Launcher& launch, Mixture& mixture) {
  const std::lock_guard held(mixture.lock);
  auto packing = std::static_pointer_cast<Packing>(mixture.packed);
  if (packing && packing->stream == launch.stream()) return packing;

  const Components c = mixture;
  unsigned* centred = launch.zeros<unsigned>(ceil_div(c.D, kStageUnits));
  launch(mark_centred, {c.K, kThreads, kReductionBytes}, c, centred);
  mixture.packed = packing =
      std::make_shared<Packing>(Packing{launch.stream(), make_tables<float>(launch, c, c.K > 64 ? 4 : 2, centred),
                                        make_tables<double>(launch, c, 1, centred), launch.release()});
  return packing;
}

}  // namespace pyig
