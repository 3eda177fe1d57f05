// Viterbi, in float64. Lanes run over a layer's states.
// No pointers back are stored: the way back recomputes one column of each step.
#include <span>

#include "cpu/chain.h"

namespace pyig {
namespace {

constexpr int W = kLanes<double>;
using Doubles = Vec<double>;

// best[k] = emission[k] + max over j in `sources` of (before[j] + log_transition[j, k])
void best_step(const Step& s, const double* transitions, std::span<const int32_t> sources, const double* before,
               double* best) {
  for (int64_t first = 0; first < s.width; first += 8 * W)
    with_count<8>((s.width - first) / W, [&]<int V>() {
      Doubles top[V];
      PYIG_UNROLL for (int v = 0; v < V; v++) top[v] = splat(-kInfinity);
      for (const int64_t j : sources)
        PYIG_UNROLL for (int v = 0; v < V; v++) top[v] =
            larger(top[v], before[j] + load(transitions + j * s.width + first + v * W));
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

bool viterbi(const Context& context, const Chain& chain, int64_t* states, double* log_joint) {
  const std::vector<Step> steps = steps_of<double>(chain);
  const size_t L = steps.size();
  std::vector<Buffer<double>> tables;
  std::vector<const double*> out_of, into;  // each step both ways round, with -inf for padding
  for (const Step& s : steps) {
    double* both = tables.emplace_back(s.repeats ? 0 : 2 * s.from_width * s.width, -kInfinity);
    out_of.push_back(both ? both : out_of.back()), into.push_back(out_of.back() + s.from_width * s.width);
    if (s.repeats) continue;
    for (int64_t j = 0; j < s.from; j++) copy_row(s.log_transition + j * s.K, s.K, both + j * s.width);
    Tile<double>{both, s.width, s.width, int(s.from_width)}.transpose_into(both + s.from_width * s.width, s.from_width);
  }
  const Buffer<double> zeros(steps.back().width, 0.0);
  return each_part(context, chain, [&](Part part) {
    Emissions<double> best(chain);
    std::vector<int32_t> possible(std::ranges::max(steps, {}, &Step::width).width + kInts);
    const auto tile = [&](int64_t begin, int rows) {
      if (!best.read(begin, rows)) return false;
      for (size_t l = 0; l < L; l++)
        for (int i = 0; i < rows; i++) {
          possible[0] = 0;
          const size_t n = l ? best.list_possible(l - 1, i, possible.data()) : 1;
          best_step(steps[l], out_of[l], {possible.data(), n}, l ? best.row(l - 1, i) : zeros, best.row(l, i));
        }
      for (size_t l = L; l-- > 0;)
        for (int i = 0; i < rows; i++) {
          int64_t* path = states + (begin + i) * L;
          const double* onward = l + 1 < L ? into[l + 1] + path[l + 1] * steps[l].width : zeros;
          path[l] = first_largest(best.row(l, i), onward, steps[l].width);
        }
      for (int i = 0; i < rows; i++) log_joint[begin + i] = best.row(L - 1, i)[states[(begin + i + 1) * L - 1]];
      return true;
    };
    return each_tile(part, tile, kChainRows);
  });
}

}  // namespace pyig
