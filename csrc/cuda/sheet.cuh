// A warp's scores for 32 rows and up to 64 components, in shared memory, and what becomes of them. A lane has a row.
#pragma once

#include "cuda/score.cuh"
#include "cuda/soft_exp.cuh"

namespace pyig {

template <class T>
struct Sheet {
  static constexpr int kPack = 16 / sizeof(T);
  // The softmax of the row's sheets so far also pads it to an odd number of packs, which spreads rows over the banks.
  struct Row {
    Pack<T, kPack> scores[kSheet / kPack];
    T best, total;
    int index, padding[sizeof(T) == 4 ? 1 : 7];
  };
  static_assert(sizeof(Row) % 32 == 16);
  using Rows = Row[kWarp];

  Rows& rows;
  int first_row;
  int first, width;  // its components, in whole groups

  PYIG_DEVICE T& at(int row, int i) const { return reinterpret_cast<T*>(rows[row].scores)[i]; }

  // Calls f(i, score) along the lane's row, and gives a bit for each answer that is true.
  template <class F>
  PYIG_DEVICE uint64_t scan(F f) const {
    uint64_t all = 0;
    PYIG_ROLLED
    for (int group = 0; group < width; group += kGroup) {
      unsigned bits = 0;
      PYIG_UNROLL
      for (int i = 0; i < kGroup; i += kPack) {
        const Pack<T, kPack> scores = rows[lane()].scores[(group + i) / kPack];
        PYIG_UNROLL
        for (int j = 0; j < kPack; j++)
          if (f(group + i + j, scores.at[j])) bits |= 1u << (i + j);
      }
      all |= uint64_t{bits} << group;
    }
    return all;
  }
};

// Lanes run along the components here, as memory does.
template <class T>
PYIG_DEVICE void write_scores(const Sheet<T>& sheet, int N, int K, const Matrix& all) {
  const int rows = smaller(N - sheet.first_row, kWarp);
  for (int i = lane(); i < smaller(kSheet, K - sheet.first); i += kWarp) {
    PYIG_UNROLL_BY(4)
    for (int row = 0; row < rows; row++) write(all, sheet.first_row + row, sheet.first + i, sheet.at(row, i));
  }
}

template <class X, class T>
PYIG_DEVICE void write_posteriors(const Sheet<T>& sheet, uint64_t live, T best, T total, const Scores& out) {
  X* own = static_cast<X*>(out.posteriors) + sheet.first * out.pitch + sheet.first_row + lane();
  const T share = 1 / total;
  PYIG_ROLLED
  for (int half = 0; half < kSheet; half += kWarp)
    for (unsigned left = unsigned(live >> half); left; left &= left - 1) {
      const int i = half + __ffs(left) - 1;
      own[uint64_t{unsigned(i)} * unsigned(out.pitch)] = X(share * soft_exp(sheet.at(lane(), i) - best));
    }
}

// Takes the rows' sheets in order, and writes what is asked for.
template <class X, class T>
PYIG_DEVICE void deliver(const Sheet<T>& sheet, int N, int K, const Scores& out) {
  if (out.all.data) return write_scores(sheet, N, K, out.all);
  auto& kept = sheet.rows[lane()];
  if (!sheet.first) kept.best = kLowest<T>, kept.total = 0, kept.index = 0;
  T best = kept.best, total = 0;
  int index = kept.index;
  sheet.scan([&](int i, T score) {
    if (out.index && score > best) index = sheet.first + i;
    best = std::fmax(best, score);
    return false;
  });
  const uint64_t live = sheet.scan([&](int, T score) {
    total += soft_exp(score - best);
    return score - best >= T(-kLiveMargin);
  });
  total += kept.total * soft_exp(kept.best - best);
  const bool last = sheet.first + kSheet >= K;
  if (last && !(total > 0)) total = T(not_a_number());  // no component has weight
  kept.best = best, kept.total = total, kept.index = index;

  const int row = sheet.first_row + lane();
  if (row >= N) return;
  if (out.softmax) {
    out.softmax[sheet.first / kSheet * out.pitch + row] = {best, total, live};
    write_posteriors<X>(sheet, live, best, total, out);
  }
  if (out.index && last) out.index[row] = index, out.log_likelihood[row] = double(best) + std::log(total);
}

}  // namespace pyig
