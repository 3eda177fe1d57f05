// Weighted sums over rows. A group of rows is summed in registers, in T and about a centre, and only that
// block's result touches the float64 totals.
//
// Posteriors are mostly sparse, so rows wait in a bucket per component. Where clusters overlap, rows wait in one
// queue with all their weights, and several components share each load, as in a matrix product.
#pragma once

#include "common/update.h"
#include "cpu/rows.h"

namespace pyig {

// One component's sums for a block of units.
template <class T, int Units>
struct Block {
  T centre[Units], zeros[Units], positives[Units], first[Units], second[Units];

  template <bool Rectified>
  PYIG_INLINE Sums at(int i, double weight) const {
    return {Rectified ? zeros[i] : 0.0, Rectified ? positives[i] : weight, first[i], second[i]};
  }
};

// `size` rows, seen through components k to k + C and through n <= V vectors' worth of units from `unit` on.
template <class T, bool Rectified, int C, int V, class Row>
struct Group {
  static constexpr int kComponents = C, W = kLanes<T>;
  static constexpr bool kRectified = Rectified;
  using Blocks = std::array<Block<T, V * W>, C>;

  int64_t k, unit;
  int n, size;
  Row row;           // from i to that row's first unit
  const T* weights;  // [c * stride + i]
  int64_t stride;
  const double* totals;  // of each component's weights

  // Starts to fetch what the next group will use of a (K, D) table.
  void prefetch_next(const double* table, int64_t D) const {
    for (int c = 0; c < C; c++) prefetch<false>(table + (k + c) * D + unit + (C > 1 ? C * D : n), V * W);
  }

  // Sums about each block's centre. With Shared the centres must be equal, which halves the work for many components.
  template <bool Shared = false>
  void sum(Blocks& blocks) const {
    Vec<T> centre[C * V], zeros[C * V] = {}, positives[C * V] = {}, first[C * V] = {}, second[C * V] = {};
    PYIG_UNROLL for (int j = 0; j < C * V; j++) centre[j] = load(blocks[j / V].centre + j % V * W);
    for (int i = 0; i < size; i++) {
      const T* values = row(i);
      PYIG_UNROLL for (int j = 0; j < C * V; j++) {
        const Vec<T> x = load(values + j % V * W), weight = splat(weights[j / V * stride + i]);
        Vec<T> u = x - centre[Shared ? j % V : j];
        if constexpr (Rectified) {
          u = x > 0 ? u : Vec<T>{};
          zeros[j] = x > 0 ? zeros[j] : zeros[j] + weight;  // not a difference: it must be 0 if no zero is seen
          positives[j] = x > 0 ? positives[j] + weight : positives[j];
        }
        first[j] += weight * u;
        second[j] += Shared && C > 1 ? weight * (u * u) : weight * u * u;
      }
    }
    PYIG_UNROLL for (int j = 0; j < C * V; j++) {
      auto& block = blocks[j / V];
      const int at = j % V * W;
      if constexpr (Rectified) store(block.zeros + at, zeros[j]), store(block.positives + at, positives[j]);
      store(block.first + at, first[j]), store(block.second + at, second[j]);
    }
  }
};

// Whether so many live pairs are summed faster as a matrix, in cycles per pair.
inline bool crowded(int64_t pairs, int64_t rows, int64_t K, int64_t vectors) {
  return pairs * (12 + 3.0 * vectors) > rows * K * (1.5 + 1.3 * vectors);
}

// Reads one thread's rows and holds them until they are worth summing. Drain is called with each Group.
template <class T, class Drain>
class Buckets {
 public:
  static constexpr int kQueue = 4 * kTileRows, kQueueStride = kQueue + kInts;

  Buckets(const Matrix& x, int64_t K, bool rectified, Drain drain)
      : K_(K),
        D_(x.cols),
        rectified_(rectified),
        reader_(x, std::max<int64_t>({kQueue, 8 * K, kWindowBytes / (round_up(x.cols, kInts) * int(sizeof(T)))})),
        rows_(K * kStride),
        weights_(K * kStride),
        sizes_(K, 0),
        drain_(drain) {}

  Tile<T> read(int64_t begin, int rows) {
    if (reader_.would_wrap(rows)) drain_all();
    return reader_.read(begin, rows);
  }

  // Keeps the row if `keep`, without a branch on it.
  PYIG_INLINE void add(int64_t k, const T* row, T weight, bool keep = true) {
    rows_[k * kStride + sizes_[k]] = row, weights_[k * kStride + sizes_[k]] = weight;
    if ((sizes_[k] += keep) == kCapacity) drain_bucket(k);
  }

  // Queues a tile for every component. The caller writes its weights to [k * kQueueStride + row].
  T* enqueue(const Tile<T>& x) {
    if (queued_ + kTileRows > kQueue) drain_queue();
    if (!queue_weights_) queue_weights_ = Buffer<T>(round_up(K_, kInts) * kQueueStride);
    for (int i = 0; i < x.rows; i++) queue_[queued_ + i] = x.row(i);
    return queue_weights_ + std::exchange(queued_, queued_ + x.rows);
  }

  // Adds each row of x to every component where its weight is not zero.
  void add_all(const Tile<T>& x, const Tile<T>& weights) {
    if (crowded(weights.nonzeros(x.rows), x.rows, K_, x.width / W))
      return weights.transpose_into(enqueue(x), kQueueStride);
    for (int i = 0; i < x.rows; i++)
      for (int64_t k = 0; k < weights.width; k += W)
        for (unsigned live = nonzero(load(weights.row(i) + k)); live; live &= live - 1)
          add(k + __builtin_ctz(live), x.row(i), weights.row(i)[k + __builtin_ctz(live)]);
  }

  void drain_all() {
    if (queued_) drain_queue();
    for (int64_t k = 0; k < K_; k++)
      if (sizes_[k]) drain_bucket(k);
  }

 private:
  // Waiting rows should still be in a near cache when they are summed, unless that leaves each bucket too few.
  static constexpr int64_t kWindowBytes = 1 << 20;
  static constexpr int W = kLanes<T>, kCapacity = 128, kAhead = 16;
  static constexpr int kStride = kCapacity + kAhead;  // not a power of two, which would crowd one cache set
  int64_t K_, D_;
  bool rectified_;
  Reader<T> reader_;
  Buffer<const T*> rows_;
  Buffer<T> weights_, queue_weights_;
  Buffer<int> sizes_;
  const T* queue_[kQueue];
  int queued_ = 0;
  Drain drain_;

  static double total(const T* weights, int n) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < n; i++) sum += weights[i];
    return sum;
  }

  __attribute__((noinline)) void drain_bucket(int64_t k) {
    constexpr int kMost = kRegisters / 8;
    const int size = std::exchange(sizes_[k], 0);
    const T **rows = rows_ + k * kStride, *weights = weights_ + k * kStride;
    // The rows lie scattered in a far cache. Each fetches one a few places on, and the last ones the next units.
    const int ahead = std::min(size, kAhead);
    for (int i = 0; i < ahead; i++) prefetch(rows[i], kMost * W), rows[size + i] = rows[i] + kMost * W;
    const double weight = total(weights, size);
    with_flag(rectified_, [&](auto rectified) {
      for (int64_t unit = 0; unit < D_; unit += kMost * W) {
        const int n = int(std::min<int64_t>(kMost * W, D_ - unit));
        const auto row = [=](int i) { return prefetch(rows[i + ahead] + unit, kMost * W), rows[i] + unit; };
        with_count<kMost>(ceil_div(n, W), [&]<int V>() {
          drain_(Group<T, rectified, 1, V, decltype(row)>{k, unit, n, size, row, weights, 0, &weight});
        });
      }
    });
  }

  __attribute__((noinline)) void drain_queue() {
    const int size = std::exchange(queued_, 0);
    const Buffer<double> totals(K_);
    for (int64_t k = 0; k < K_; k++) totals[k] = total(queue_weights_ + k * kQueueStride, size);
    with_flag(rectified_, [&](auto rectified) {
      constexpr int kMost = kRegisters / (decltype(rectified)::value ? 8 : 4);
      Vec<T> column[kQueue];  // side by side, so that it stays in L1 while all components pass
      const auto row = [&](int i) { return reinterpret_cast<const T*>(column + i); };
      for (int64_t unit = 0; unit < D_; unit += W) {
        const int n = int(std::min<int64_t>(W, D_ - unit));
        for (int i = 0; i < size; i++) column[i] = load(queue_[i] + unit), prefetch<false>(queue_[i] + unit + W, W);
        for (int64_t k = 0; k < K_;)
          with_flag(K_ - k >= kMost, [&](auto full) {
            constexpr int C = full ? kMost : 1;
            const T* weights = queue_weights_ + k * kQueueStride;
            drain_(Group<T, rectified, C, 1, decltype(row)>{k, unit, n, size, row, weights, kQueueStride, totals + k});
            k += C;
          });
      }
    });
  }
};

}  // namespace pyig
