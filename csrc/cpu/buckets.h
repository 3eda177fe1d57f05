// Weighted sums over rows, one component at a time.
//
// Posteriors are sparse, so rows wait in a bucket per component. A full bucket is summed in registers, in T and
// about a centre, and only that block's result touches the float64 totals.
#pragma once

#include "common/update.h"
#include "cpu/rows.h"

namespace pyig {

template <class T>
struct Bucket {
  static constexpr int kCapacity = 128;
  static constexpr int kVectors = kRegisters / 8, kUnits = kVectors * kLanes<T>;  // summed side by side

  struct Entry {
    const T* row;
    T weight;
  };
  const Entry* entries;
  int size;

  double weight() const {
    double total = 0;
    for (int i = 0; i < size; i++) total += entries[i].weight;
    return total;
  }

  struct Block {
    T centre[kUnits], zeros[kUnits], positives[kUnits], first[kUnits], second[kUnits];

    template <bool Rectified>
    PYIG_INLINE Sums at(int i, double weight) const {
      return {Rectified ? zeros[i] : 0.0, Rectified ? positives[i] : weight, first[i], second[i]};
    }
  };

  // Sums n <= kUnits units from `unit` on, about block.centre.
  template <bool Rectified>
  void sum(int64_t unit, int n, Block& block) const {
    with_count<kVectors>(ceil_div(n, kLanes<T>), [&]<int V>() {
      constexpr int W = kLanes<T>;
      Vec<T> centre[V], zeros[V] = {}, positives[V] = {}, first[V] = {}, second[V] = {};
      PYIG_UNROLL for (int v = 0; v < V; v++) centre[v] = load(block.centre + v * W);
      for (int i = 0; i < size; i++) {
        const T* row = entries[i].row + unit;
        const Vec<T> weight = splat(entries[i].weight);
        PYIG_UNROLL for (int v = 0; v < V; v++) {
          __builtin_prefetch(row + kUnits + v * W, 0, 2);  // for the next block of units
          const Vec<T> x = load(row + v * W), u = x - centre[v];
          Vec<T> w = weight;
          if constexpr (Rectified) {
            w = x > 0 ? weight : Vec<T>{};
            zeros[v] += weight - w;  // exactly 0 unless a zero is seen
            positives[v] += w;
          }
          const Vec<T> wu = w * u;
          first[v] += wu;
          second[v] += wu * u;
        }
      }
      PYIG_UNROLL for (int v = 0; v < V; v++) {
        store(block.zeros + v * W, zeros[v]), store(block.positives + v * W, positives[v]);
        store(block.first + v * W, first[v]), store(block.second + v * W, second[v]);
      }
    });
  }
};

// Reads one thread's rows and sorts them into buckets. Drain is called as (k, bucket).
template <class T, class Drain>
class Buckets {
 public:
  Buckets(const Matrix& x, int64_t K, Drain drain)
      : K_(K),
        reader_(x, std::max<int64_t>(kTileRows, kWindowBytes / (round_up(x.cols, kInts) * sizeof(T)))),
        entries_(K * kStride),
        sizes_(K, 0),
        drain_(drain) {}

  Tile<T> read(int64_t begin, int rows) {
    if (reader_.would_wrap(rows)) drain_all();
    return reader_.read(begin, rows);
  }

  // Keeps the row if `keep`, without a branch on it.
  PYIG_INLINE void add(int64_t k, const T* row, T weight, bool keep = true) {
    entries_[k * kStride + sizes_[k]] = {row, weight};
    if ((sizes_[k] += keep) == Bucket<T>::kCapacity) drain(k);
  }

  // Adds each row of x to every component where its weight is not zero.
  void add_all(const Tile<T>& x, const Tile<T>& weights) {
    for (int i = 0; i < x.rows; i++)
      for (int64_t k = 0; k < weights.width; k += kLanes<T>)
        for (unsigned live = nonzero(load(weights.row(i) + k)); live; live &= live - 1)
          add(k + __builtin_ctz(live), x.row(i), weights.row(i)[k + __builtin_ctz(live)]);
  }

  void drain_all() {
    for (int64_t k = 0; k < K_; k++)
      if (sizes_[k]) drain(k);
  }

 private:
  // Waiting rows should still be in the last-level cache when they are summed.
  static constexpr int64_t kWindowBytes = 4 << 20;
  static constexpr int kStride = Bucket<T>::kCapacity + 4;  // not a power of two, which would crowd one cache set
  int64_t K_;
  Reader<T> reader_;
  Buffer<typename Bucket<T>::Entry> entries_;
  Buffer<int> sizes_;
  Drain drain_;

  __attribute__((noinline)) void drain(int64_t k) {
    drain_(k, Bucket<T>{entries_ + k * kStride, sizes_[k]});
    sizes_[k] = 0;
  }
};

}  // namespace pyig
