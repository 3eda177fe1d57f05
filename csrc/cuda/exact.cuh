// Scores in float64, about each mean: for float64 rows, and where the tensor cores cannot be trusted.
#pragma once

#include "cuda/sheet.cuh"

namespace pyig {

// A team of 8 lanes runs along the units, and serves the 8 rows of its own lanes.
template <class X, bool Rectified>
struct Exact {
  static constexpr int kTeam = 8, kSide = 4;
  const Matrix& x;
  const Tables& tables;
  int* beyond_float;  // set when a float32 sheet cannot hold a score

  // Fills the whole sheet, or only its NaNs.
  template <class T>
  PYIG_DEVICE void fill(const Sheet<T>& sheet, bool all) const {
    __syncwarp();
    PYIG_ROLLED
    for (int patch = 0; patch < kTeam / kSide * sheet.width / kSide; patch++) {
      const int row = lane() / kTeam * kTeam + patch % (kTeam / kSide) * kSide, i = patch / (kTeam / kSide) * kSide;
      put<kSide, kTeam>(sheet, row, i, lane() % kTeam == 0, all);
    }
  }

  // Replaces the sheet's NaNs: one by one, unless there are many.
  PYIG_DEVICE void mend(const Sheet<float>& sheet) const {
    uint64_t left = sheet.scan([](int, float score) { return score != score; });
    if (sheet.first_row + lane() >= x.rows) left = 0;
    if (__ballot_sync(kAllLanes, across_lanes<kTeam>(__popcll(left), Add{}) > 2 * sheet.width))
      return fill(sheet, false);
    // The whole block waits for this, so a long row gets all lanes.
    tables.D > 16 * kTeam ? mend_each<kWarp>(sheet, left) : mend_each<kTeam>(sheet, left);
  }

  template <int Team>
  PYIG_DEVICE void mend_each(const Sheet<float>& sheet, uint64_t left) const {
    const int team = lane() / Team * Team;
    while (const unsigned waiting = __ballot_sync(kAllLanes, left != 0)) {
      const int row = team + larger(__ffs(waiting >> team & kAllLanes >> (kWarp - Team)) - 1, 0);
      const int i = __shfl_sync(kAllLanes, larger(__ffsll(left) - 1, 0), row);
      put<1, Team>(sheet, row, i, lane() == row && left, false);
      if (lane() == row) left &= left - 1;
    }
  }

  // The team scores a square of S rows and S components, and one lane of it may write them.
  template <int S, int Team, class T>
  PYIG_DEVICE void put(const Sheet<T>& sheet, int row, int i, bool writes, bool all) const {
    const int64_t D = tables.D, k = sheet.first + i;
    const X* rows[S];
    PYIG_UNROLL
    for (int r = 0; r < S; r++) rows[r] = row_of<X>(x, smaller(sheet.first_row + row + r, int(x.rows) - 1));
    double cost[S][S] = {};
    PYIG_UNROLL_BY(S == 1 ? 8 : 1)
    for (int64_t d = lane() % Team; d < D; d += Team) {
      double value[S];
      PYIG_UNROLL
      for (int r = 0; r < S; r++) value[r] = in_range(rows[r][d], Rectified) ? rows[r][d] : not_a_number();
      PYIG_UNROLL
      for (int c = 0; c < S; c++) {
        const Pack<double, 2> normal = tables.normals[(k + c) * D + d];
        const double silence = Rectified ? tables.silence[(k + c) * D + d] : 0.0;
        PYIG_UNROLL
        for (int r = 0; r < S; r++) {
          const double z = (value[r] - normal.at[0]) * normal.at[1];
          cost[r][c] += Rectified && value[r] == 0 ? silence : z * z;
        }
      }
    }
    PYIG_UNROLL
    for (int j = 0; j < S * S; j++) {
      const double score = tables.peak[k + j % S] - across_lanes<Team>(cost[j / S][j % S], Add{});
      if (!writes) continue;
      T& cell = sheet.at(row + j / S, i + j % S);
      if (all || cell != cell) cell = T(score);
      if (sizeof(T) == 4 && std::fabs(score) > 1e37 && score > -kInfinity) *beyond_float = 1;
    }
  }
};

}  // namespace pyig
