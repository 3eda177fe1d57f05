// Weighted sums over a group of rows, in T and about a centre. Only a whole group's result touches the float64 totals.
#pragma once

#include "common/update.h"
#include "cpu/rows.h"

namespace pyig {

// One component's sums for a block of units.
template <class T, int Units>
struct alignas(64) Block {
  T centre[Units], zeros[Units], positives[Units], first[Units], second[Units];

  template <bool Rectified>
  PYIG_INLINE Sums at(int i, double weight) const {
    return {Rectified ? zeros[i] : 0.0, Rectified ? positives[i] : weight, first[i], second[i]};
  }
};

// One vector of a block, in registers.
template <class T, bool Rectified>
struct Lanes {
  Vec<T> centre, zeros, positives, first, second;

  // Zeros are not found by a difference: their sum must be 0 if none is seen.
  PYIG_INLINE void add(Vec<T> x, Vec<T> weight) {
    if constexpr (Rectified) {
      const Vec<T> fired = x > 0 ? weight : Vec<T>{};
      zeros += Vec<T>(Ints(weight) ^ Ints(fired)), positives += fired, weight = fired;
    }
    const Vec<T> u = x - centre;
    first += weight * u, second += weight * u * u;
  }

  template <class Block>
  PYIG_INLINE void write(Block& block, int i) const {
    if constexpr (Rectified) store(block.zeros + i, zeros), store(block.positives + i, positives);
    store(block.first + i, first), store(block.second + i, second);
  }
};

// `size` rows, seen through components k to k + C and through n <= Units units from `unit` on.
template <class T, bool Rectified, int C, int Units>
struct Group {
  static constexpr int kComponents = C, kUnits = Units;
  static constexpr bool kRectified = Rectified;
  using Blocks = std::array<Block<T, Units>, C>;

  int64_t k, unit;
  int n, size;
  const double* totals;  // of each component's weights

  // Starts to fetch what the next group will use of a (K, D) table.
  void prefetch_next(const double* table, int64_t D) const {
    for (int c = 0; c < C && C > 1; c++) prefetch<false>(table + (k + C + c) * D + unit, Units);
  }
};

template <class T>
struct Waiting {
  int32_t row;
  T weight;
};

// One component's rows, which lie scattered in a far cache. A few at a time are read from end to end.
template <class T, bool Rectified>
struct Scattered : Group<T, Rectified, 1, 512> {
  static constexpr int R = 4, kPadding = 2 * R;  // so many rows without weight must follow
  static constexpr int kLine = 64 / sizeof(T);
  const Waiting<T>* rows;
  Tile<T> x;

  template <bool = false>
  void sum(typename Scattered::Blocks& blocks, int begin, int end) const {
    auto& block = blocks[0];
    const auto add_rows = [&](const Waiting<T>* some, auto first) __attribute__((always_inline)) {
      const T *row[R], *coming[R];
      Vec<T> weight[R];
      PYIG_UNROLL for (int i = 0; i < R; i++) {
        row[i] = x.row(some[i].row) + this->unit, weight[i] = splat(some[i].weight);
        prefetch((coming[i] = x.row(some[R + i].row) + this->unit) + begin, 1);
      }
      const auto add_vector = [&](int64_t d) __attribute__((always_inline)) {
        const auto so_far = [&](const T* sums) { return first ? Vec<T>{} : load(sums + d); };
        Lanes<T, Rectified> sums{load(block.centre + d), so_far(block.zeros), so_far(block.positives),
                                 so_far(block.first), so_far(block.second)};
        PYIG_UNROLL for (int i = 0; i < R; i++) sums.add(load(row[i] + d), weight[i]);
        sums.write(block, d);
      };
      int64_t d = begin;
      for (; d + kLine <= end; d += kLine) {
        PYIG_UNROLL for (int i = 0; i < R; i++) prefetch(coming[i] + d + kLine - 1, 1);
        PYIG_UNROLL for (int j = 0; j < kLine; j += kLanes<T>) add_vector(d + j);
      }
      for (; d < end; d += kLanes<T>) add_vector(d);
    };
    add_rows(rows, std::true_type{});
    for (int i = R, size = this->size; i < size; i += R) add_rows(rows + i, std::false_type{});
  }
};

// One vector of units of rows that count for all components. Several share each load, as in a matrix product.
template <class T, bool Rectified, int C>
struct Common : Group<T, Rectified, C, kLanes<T>> {
  const Vec<T>* column;
  const T* weights;  // [c * stride + i]
  int64_t stride;

  // With Shared the centres must be equal, which halves the work.
  template <bool Shared = false>
  void sum(typename Common::Blocks& blocks, int, int) const {
    Lanes<T, Rectified> sums[C] = {};
    PYIG_UNROLL for (int c = 0; c < C; c++) sums[c].centre = load(blocks[c].centre);
    for (int i = 0; i < this->size; i++) {
      const Vec<T> x = column[i], on = x > 0 ? splat(T(1)) : Vec<T>{};
      const Vec<T> u = Rectified ? x > 0 ? x - sums[0].centre : Vec<T>{} : x - sums[0].centre;
      PYIG_UNROLL for (int c = 0; c < C; c++) {
        const Vec<T> weight = splat(weights[c * stride + i]);
        if constexpr (Shared) {
          if constexpr (Rectified) sums[c].zeros += weight * (1 - on), sums[c].positives += weight * on;
          sums[c].first += weight * u, sums[c].second += weight * (u * u);
        } else {
          sums[c].add(x, weight);
        }
      }
    }
    PYIG_UNROLL for (int c = 0; c < C; c++) sums[c].write(blocks[c], 0);
  }
};

}  // namespace pyig
