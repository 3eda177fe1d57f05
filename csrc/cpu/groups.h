// Weighted sums over a group of rows, in T and about a centre. Only a whole group's result touches the float64 totals.
#pragma once

#include "common/update.h"
#include "cpu/rows.h"

namespace pyig {

constexpr int kQueue = 4 * kTileRows, kQueueStride = kQueue + kInts;

// One component's sums for a block of units.
template <class T, int Units>
struct alignas(64) Block {
  T centre[Units], zeros[Units], positives[Units], first[Units], second[Units];

  template <bool Rectified>
  PYIG_INLINE Sums at(int i, double weight) const {
    const double off = Rectified ? zeros[i] : 0.0;
    return {off, Rectified && off != 0 ? positives[i] : weight, first[i], second[i]};  // the total is more exact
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

// `size` rows, seen through a few components from k on, and through n units from `unit` on. Each kind of group has
// sum(blocks, begin, end), which sums that range of units about each block's centres.
template <class T, bool Rectified, int MostComponents, int MostUnits>
struct Group {
  static constexpr int kComponents = MostComponents, kUnits = MostUnits;
  static constexpr bool kRectified = Rectified;
  using Blocks = std::array<Block<T, kUnits>, kComponents>;

  int64_t k, unit;
  int components, n, size;
  const double* totals;  // of each component's weights

  // Calls f(block, its place in a (K, D) table, its total weight) for each component.
  template <class F>
  PYIG_INLINE void each(Blocks& blocks, int64_t D, F f) const {
    for (int c = 0; c < (kComponents > 1 ? components : 1); c++) f(blocks[c], (k + c) * D + unit, totals[c]);
  }

  // Starts to fetch what the next group will use of a (K, D) table.
  void prefetch_next(const double* table, int64_t D) const {
    for (int c = 0; kComponents > 1 && c < components; c++) prefetch<false>(table + (k + components + c) * D + unit, n);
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

// Rows that count for all components. Several share each load, as in a matrix product, and where their centres are
// equal they share the squares too.
template <class T, bool Rectified>
struct Common : Group<T, Rectified, 3 * kRegisters / 8, 64> {
  using typename Common::Group::Blocks;
  const Vec<T>* columns;  // (vector of units, row)
  const T* weights;       // [c * kQueueStride + row]

  void sum(Blocks& blocks, int begin, int end) const {
    const int components = this->components;
    for (int d = begin; d < end; d += kLanes<T>) {
      unsigned apart = components <= 2;
      for (int c = 1; c < components; c++) apart |= nonzero(load(blocks[c].centre + d) - load(blocks[0].centre + d));
      if (!apart) with_count<Common::kComponents>(components, [&]<int C>() { sum_together<C>(blocks, d); });
      for (int c = 0; apart && c < components; c += kApart)
        with_count<kApart>(components - c, [&]<int C>() { sum_apart<C>(blocks, c, d); });
    }
  }

 private:
  static constexpr int kApart = kRegisters / (Rectified ? 8 : 4);

  // Calls f(begin, end) for each run of rows. In one long run, equal rows would all round the same way.
  template <class F>
  PYIG_INLINE void each_run(F f) const {
    for (int begin = 0; begin < this->size; begin += kTileRows) f(begin, std::min(begin + kTileRows, this->size));
  }

  static PYIG_INLINE void add_run(int begin, T* total, Vec<T> sum) { store(total, begin ? load(total) + sum : sum); }

  template <int C>
  void sum_apart(Blocks& blocks, int first, int d) const {
    const Vec<T>* column = columns + d / kLanes<T> * this->size;
    const T* own = weights + first * kQueueStride;
    each_run([&](int begin, int end) __attribute__((always_inline)) {
      Lanes<T, Rectified> sums[C] = {};
      PYIG_UNROLL for (int c = 0; c < C; c++) sums[c].centre = load(blocks[first + c].centre + d);
      for (int i = begin; i < end; i++)
        PYIG_UNROLL for (int c = 0; c < C; c++) sums[c].add(column[i], splat(own[c * kQueueStride + i]));
      PYIG_UNROLL for (int c = 0; c < C; c++) {
        auto& block = blocks[first + c];
        if constexpr (Rectified)
          add_run(begin, block.zeros + d, sums[c].zeros), add_run(begin, block.positives + d, sums[c].positives);
        add_run(begin, block.first + d, sums[c].first), add_run(begin, block.second + d, sums[c].second);
      }
    });
  }

  template <int C>
  void sum_together(Blocks& blocks, int d) const {
    using Block = typename Blocks::value_type;
    const Vec<T>*column = columns + d / kLanes<T> * this->size, centre = load(blocks[0].centre + d);
    const auto multiply = [&](auto one, auto other, auto features) __attribute__((always_inline)) {
      each_run([&](int begin, int end) __attribute__((always_inline)) {
        Vec<T> sums[C][2] = {};
        for (int64_t i = begin; i < end; i++) {
          const auto [a, b] = features(column[i]);
          PYIG_UNROLL for (int c = 0; c < C; c++) {
            const Vec<T> weight = splat(weights[c * kQueueStride + i]);
            sums[c][0] += weight * a, sums[c][1] += weight * b;
          }
        }
        PYIG_UNROLL for (int c = 0; c < C; c++) add_run(begin, blocks[c].*one + d, sums[c][0]),
            add_run(begin, blocks[c].*other + d, sums[c][1]);
      });
    };
    multiply(&Block::first, &Block::second, [=](Vec<T> x) {
      const Vec<T> u = Rectified ? x > 0 ? x - centre : Vec<T>{} : x - centre;
      return std::array{u, u * u};
    });
    if constexpr (Rectified)
      multiply(&Block::positives, &Block::zeros, [](Vec<T> x) {
        const Vec<T> on = x > 0 ? splat(T(1)) : Vec<T>{};
        return std::array{on, Vec<T>(Ints(on) ^ Ints(splat(T(1))))};
      });
  }
};

}  // namespace pyig
