// Rows that wait to be summed. Posteriors are mostly sparse, so they wait in a bucket per component. Where clusters
// overlap, they wait in one queue with all their weights.
#pragma once

#include "cpu/groups.h"

namespace pyig {

// Whether so many live pairs are summed faster as a matrix, in cycles per pair.
inline bool crowded(int64_t pairs, int64_t rows, int64_t K, int64_t vectors) {
  return pairs * (12 + 3.0 * vectors) > rows * K * (1.5 + 1.3 * vectors);
}

// Reads one thread's rows and holds them until they are worth summing. Drain is called with each Group.
template <class T, class Drain>
class Buckets {
 public:
  static constexpr int kWeightStride = kQueueStride;

  Buckets(const Matrix& x, int64_t K, bool rectified, Drain drain)
      : K_(K),
        D_(x.cols),
        rectified_(rectified),
        reader_(x, std::max<int64_t>({kQueue, 16 * K, kWindowBytes / (round_up(x.cols, kInts) * int(sizeof(T)))})),
        waiting_(K * kStride),
        ends_(K),
        drain_(drain) {
    for (int64_t k = 0; k < K; k++) ends_[k] = bucket(k);
  }

  // The next tile, which must follow the last one.
  Tile<T> read(int64_t begin, int rows) {
    if (reader_.would_wrap(rows)) drain_all();
    drain_buckets(kFull);
    const Tile<T> tile = reader_.read(begin, rows);
    if (!window_.rows) window_ = {tile.data, tile.stride, tile.width, 0};
    newest_ = std::exchange(window_.rows, window_.rows + rows);
    return tile;
  }

  // Adds n pairs of the last tile's rows and components, but for those without weight.
  template <class Weight>
  void add(int64_t n, const int32_t* row, const int32_t* component, Weight weight_of) {
    Waiting<T>** ends = ends_;
    const int32_t first = newest_;
    for (int64_t p = 0; p < n; p++) {
      const T weight = weight_of(p);
      Waiting<T>* end = ends[component[p]];
      ends[component[p]] = end + (weight != 0);
      *end = {first + row[p], weight};
    }
  }

  // Queues the last tile for every component. The caller writes its weights to [k * kWeightStride + row].
  T* enqueue(const Tile<T>& x) {
    if (queued_ + kTileRows > kQueue) drain_queue();
    if (!queue_weights_) queue_weights_ = Buffer<T>(round_up(K_, kInts) * kQueueStride);
    for (int i = 0; i < x.rows; i++) queue_[queued_ + i] = x.row(i);
    return queue_weights_ + std::exchange(queued_, queued_ + x.rows);
  }

  // Adds each row of the last tile to every component where its weight is not zero.
  void add_all(const Tile<T>& x, const Tile<T>& weights) {
    if (crowded(weights.nonzeros(x.rows), x.rows, K_, x.width / W))
      return weights.transpose_into(enqueue(x), kQueueStride);
    for (int i = 0; i < x.rows; i++)
      for (int64_t first = 0; first < weights.width; first += W)
        each_bit(nonzero(load(weights.row(i) + first)),
                 [&](int64_t k) { *ends_[first + k]++ = {newest_ + i, weights.row(i)[first + k]}; });
  }

  void drain_all() {
    if (queued_) drain_queue();
    drain_buckets(1);
    window_.rows = 0;
  }

 private:
  // Waiting rows should still be in a near cache when they are summed, unless that leaves each bucket too few.
  static constexpr int64_t kWindowBytes = 2 << 20;
  static constexpr int W = kLanes<T>, kFull = 128, kPadding = Scattered<T, true>::kPadding;
  static constexpr int kStride = kFull + kTileRows + kPadding;
  int64_t K_, D_;
  bool rectified_;
  Reader<T> reader_;
  Tile<T> window_{};    // all rows since the buckets were last emptied
  int32_t newest_ = 0;  // where the last tile begins in it
  Buffer<Waiting<T>> waiting_;
  Buffer<Waiting<T>*> ends_;
  Buffer<T> queue_weights_;
  const T* queue_[kQueue];
  int queued_ = 0;
  Drain drain_;

  Waiting<T>* bucket(int64_t k) const { return waiting_ + k * kStride; }

  template <class Weight>
  static double total(int n, Weight weight_of) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < n; i++) sum += weight_of(i);
    return sum;
  }

  __attribute__((noinline)) void drain_buckets(int least) {
    for (int64_t k = 0; k < K_; k++) {
      const Waiting<T>* rows = bucket(k);
      const int size = int(ends_[k] - rows);
      if (size < least) continue;
      std::fill_n(std::exchange(ends_[k], bucket(k)), kPadding, Waiting<T>{rows[size - 1].row, 0});
      const double weight = total(size, [=](int i) { return rows[i].weight; });
      with_flag(rectified_, [&](auto rectified) {
        using Group = Scattered<T, rectified>;
        for (int64_t unit = 0; unit < D_; unit += Group::kUnits)
          drain_(Group{{k, unit, 1, int(std::min<int64_t>(Group::kUnits, D_ - unit)), size, &weight}, rows, window_});
      });
    }
  }

  __attribute__((noinline)) void drain_queue() {
    const int size = std::exchange(queued_, 0);
    const Buffer<double> totals(K_);
    for (int64_t k = 0; k < K_; k++)
      totals[k] = total(size, [w = queue_weights_ + k * kQueueStride](int i) { return w[i]; });
    with_flag(rectified_, [&](auto rectified) {
      using Group = Common<T, rectified>;
      const Buffer<Vec<T>> columns(Group::kUnits / W * size);
      const int64_t groups = ceil_div(K_, Group::kComponents);
      for (int64_t unit = 0; unit < D_; unit += Group::kUnits) {
        const int n = int(std::min<int64_t>(Group::kUnits, D_ - unit));
        for (int i = 0; i < size; i++)
          for (int d = 0; d < n; d += W) columns[d / W * size + i] = load(queue_[i] + unit + d);
        for (int64_t group = 0; group < groups; group++) {
          const int64_t k = K_ * group / groups;
          const int components = int(K_ * (group + 1) / groups - k);
          drain_(Group{{k, unit, components, n, size, totals + k}, columns, queue_weights_ + k * kQueueStride});
        }
      }
    });
  }
};

}  // namespace pyig
