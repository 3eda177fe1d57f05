// From the rows in each thread's buckets to one table of statistics.
#pragma once

#include "cpu/buckets.h"

namespace pyig {

// Merges a group into its components' statistics.
template <class T, class Group>
void absorb(const Stats stats, const Group& group) {
  constexpr bool Rectified = Group::kRectified;
  constexpr int W = kLanes<T>;
  const int n = group.n;
  for (int field = 0; field < 4; field++) group.prefetch_next(stats.moments + field * stats.K * stats.D, stats.D);
  typename Group::Blocks blocks;
  const auto each = [&](auto f) { group.each(blocks, stats.D, f); };
  const auto shift = [](const auto& block, int i, double weight) {
    const T count = Rectified ? block.positives[i] : T(weight);
    return block.first[i] / (count > 0 ? count : 1);
  };
  each([&](auto& block, int64_t at, double) {
    store(block.centre + (n - 1) / W * W, Vec<T>{});
    PYIG_VECTORISE for (int i = 0; i < n; i++) block.centre[i] = T(stats.get(at + i).mean);
    if constexpr (Group::kComponents > 1)  // the first one's centre serves if it lies within two deviations
      PYIG_VECTORISE for (int i = 0; i < n; i++) {
        const T first = blocks[0].centre[i], own = block.centre[i];
        const double gap = own - first;
        block.centre[i] = gap * gap * stats.get(at + i).positives > 4 * stats.get(at + i).scatter ? own : first;
      }
  });
  group.sum(blocks, 0, n);
  // The running mean is a poor centre when it rests on few rows. Then the squares cancel, and those units are
  // summed again about their own mean. A constant unit's roundings all fall one way, so it may need that twice.
  bool again = true;
  for (int turn = 0; turn < 2 && std::exchange(again, false); turn++) {
    T cancelled[Group::kUnits];
    std::fill_n(cancelled, round_up(n, W), T(0));
    each([&](auto& block, int64_t at, double weight) {
      PYIG_VECTORISE for (int i = 0; i < n; i++) {
        const T between = block.first[i] * shift(block, i, weight);
        cancelled[i] += between > 4 * (block.second[i] - between + T(stats.get(at + i).scatter)) ? T(1) : T(0);
      }
    });
    for (int begin = 0, end = 0; begin < n; begin = end += W) {
      while (end < n && nonzero(load(cancelled + end))) end += W;
      if (begin == end) continue;
      each([&](auto& block, int64_t, double weight) {
        PYIG_VECTORISE for (int i = begin; i < end; i++) block.centre[i] += shift(block, i, weight);
      });
      group.sum(blocks, begin, end), again = true;
    }
  }
  each([=](const auto& block, int64_t at, double weight) {
    PYIG_VECTORISE for (int i = 0; i < n; i++) stats.set(
        at + i, merge(stats.get(at + i), moments_of(block.template at<Rectified>(i, weight), block.centre[i])));
  });
  for (int c = 0; c < group.components && group.unit == 0; c++) stats.count[group.k + c] += group.totals[c];
}

// out = first + all of `others`, which is not empty. It may be `first`, or the only other.
inline void merge_all(const Context& context, const Stats first, const std::vector<Stats>& others, const Stats out) {
  const auto merge_some = [&](int64_t begin, int n) {
    Stats sum = first;
    for (const Stats more : others) {
      PYIG_VECTORISE for (int64_t i = begin; i < begin + n; i++) out.set(i, merge(sum.get(i), more.get(i)));
      for (int64_t k = begin; k < std::min(begin + n, out.K); k++) out.count[k] = sum.count[k] + more.count[k];
      sum = out;
    }
    return true;
  };
  parallel(count_parts(context, out.K * out.D, 4.0 * others.size()), out.K * out.D,
           [&](Part part) { return each_tile(part, merge_some, 1024); });
}

// Threads share out the rows, and each then needs a table of its own. Where clearing and merging those would cost more
// than to show each thread every weight, they share out the units.
inline bool shares_units(int parts, const Matrix& x, int64_t K) {
  return parts > 1 && x.cols >= 32 * parts && x.rows <= 16 * K && x.rows <= 12 * x.cols;
}

// Calls fill(buckets, rows) on each thread, and puts what the threads gathered in `out`.
template <class T, class Fill>
bool gather_stats(const Context& context, Parts parts, const Matrix& x, bool rectified, const Stats out, Fill fill) {
  const bool by_units = shares_units(parts, x, out.K);
  const int64_t K = out.K, D = out.D, size = by_units ? K : K + 4 * K * D;
  const Buffer<double> spare((parts - 1) * size);
  will_fill(out.moments, 4 * K * D);
  const auto stats_of = [&](int part) {
    if (part == 0) return out;
    double* own = spare + (part - 1) * size;
    return Stats{own, by_units ? out.moments : own + K, K, D};
  };
  const bool ok = parallel(parts, by_units ? ceil_div(D, kInts) : x.rows, [&](Part part) {
    const int64_t first = by_units ? part.begin * kInts : 0, end = by_units ? std::min(part.end * kInts, D) : D;
    Stats stats = stats_of(part.index);
    stats.moments += first;
    std::fill_n(stats.count, K, 0.0);
    for (int64_t row = 0; row < 4 * K; row++) std::fill_n(stats.moments + row * D, end - first, 0.0);
    const auto drain = [=](const auto& group) { absorb<T>(stats, group); };
    Buckets<T, decltype(drain)> buckets(columns_of(x, first, end), K, rectified, drain);
    return fill(buckets, by_units ? Part{part.index, 0, x.rows} : part) && (buckets.drain_all(), true);
  });
  std::vector<Stats> others;
  for (int part = 1; ok && !by_units && part < parts; part++) others.push_back(stats_of(part));
  if (!others.empty()) merge_all(context, out, others, out);
  return ok;
}

}  // namespace pyig
