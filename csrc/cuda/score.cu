#include <cuda_pipeline.h>

#include "cuda/exact.cuh"

namespace pyig {
namespace {

constexpr int kSheetGroups = kSheet / kGroup;

// A lane's part of the costs of 32 rows under one group.
struct Costs {
  float of[2][2][4];  // (set of rows, half of the group, as the sum of multiply_add)

  template <class F>
  PYIG_DEVICE void each(F f) {
    PYIG_UNROLL
    for (int i = 0; i < 16; i++) f(i / 8, i / 4 % 2, i % 4);
  }

  // The tensor cores round toward zero, so they sum one stage alone, starting from its smallest terms.
  template <bool Rectified>
  PYIG_DEVICE void add(const Features<Rectified>& features, const Line* piece) {
    float stage[2][2][4] = {};
    const auto product = [&](Part feature, const uint4& b) {
      PYIG_UNROLL
      for (int set = 0; set < 2; set++) {
        multiply_add(stage[set][0], features.of[feature][set], b.x, b.y);
        multiply_add(stage[set][1], features.of[feature][set], b.z, b.w);
      }
    };
    const auto line = [&](Part part) { return piece[part][lane()]; };
    product(kSquareHigh, line(kSquareLow)), product(kLinearHigh, line(kLinearLow));
    if (Rectified) product(kFiredHigh, line(kFiredLow));
    const uint4 square = line(kSquareHigh), linear = line(kLinearHigh);
    product(kSquareLow, square), product(kLinearLow, linear);
    each([&](int i, int j, int k) { stage[i][j][k] *= 1 / kLowScale; });
    product(kSquareHigh, square), product(kLinearHigh, linear);
    if (Rectified) product(kFiredHigh, line(kFiredHigh));
    each([&](int i, int j, int k) { of[i][j][k] += stage[i][j][k]; });
  }

  // Adds what this lane has parked in the sheet, if anything, and then parks the total there, if asked to.
  PYIG_DEVICE void exchange(Sheet<float>::Rows& rows, int group, bool take, bool park) {
    each([&](int set, int half, int i) {
      float& cell =
          rows[16 * set + i / 2 * 8 + lane() / 4].scores[group * (kGroup / 4) + lane() % 4].at[2 * half + i % 2];
      if (take) of[set][half][i] += cell;
      if (park) cell = of[set][half][i], of[set][half][i] = 0;
    });
  }

  // Writes the scores of a sheet's group, with NaN for those that cannot be trusted. False if there are any.
  PYIG_DEVICE bool write(const Sheet<float>& sheet, int group, const Tables& tables) const {
    const int at = group * (kGroup / 4) + lane() % 4;
    const auto four = [&](const float* table) { return reinterpret_cast<const Four*>(table + sheet.first)[at]; };
    const Four start = four(tables.start), factor = four(tables.factor), least = four(tables.least);
    bool all = true;
    PYIG_UNROLL
    for (int row = 0; row < 4; row++) {
      Four scores;
      PYIG_UNROLL
      for (int c = 0; c < 4; c++) {
        const float cost = factor.at[c] * of[row / 2][c / 2][row % 2 * 2 + c % 2], score = start.at[c] - cost;
        const bool trusted = std::fabs(score) + 0 * cost >= least.at[c];  // never, if the cost is not finite
        scores.at[c] = trusted ? score : float(not_a_number()), all &= trusted;
      }
      sheet.rows[8 * row + lane() / 4].scores[at] = scores;
    }
    return all;
  }
};

// A panel is one sheet wide, or two. The wide one has a large tile too, and so half the traffic.
template <int Groups>
constexpr int kTileRows = Groups == kSheetGroups ? 128 : 256;
template <int Groups>
constexpr int kResident = Groups == kSheetGroups ? 3 : 1;  // blocks on a multiprocessor

// Where a block stands in its work: it takes a tile of rows through all components, a panel of groups at a time.
template <int Groups>
struct Cursor {
  int tile_row = blockIdx.x * kTileRows<Groups>;
  int first_group = 0, stage = 0;

  PYIG_DEVICE int first_row() const { return tile_row + warp() * kWarp; }
  PYIG_DEVICE int groups(const Tables& tables) const { return smaller(Groups, tables.groups - first_group); }

  PYIG_DEVICE void advance(const Tables& tables) {
    stage = stage + 1 < tables.stages ? stage + 1 : 0;
    if (!stage) first_group += Groups;
    if (first_group >= tables.groups) first_group = 0, tile_row += gridDim.x * kTileRows<Groups>;
  }

  // Finding this again takes fewer registers than keeping it.
  PYIG_DEVICE Cursor panel_before(const Tables& tables) const {
    if (first_group) return {tile_row, first_group - Groups};
    return {tile_row - int(gridDim.x * kTileRows<Groups>), (tables.groups - 1) / Groups * Groups};
  }
};

template <int Groups, bool Rectified>
using Stage = Line[Groups][piece_lines(Rectified)];

// A warp has 32 rows of the block's tile, and keeps their costs under one panel in registers, so the N × K scores never
// reach memory unless they are the result. The next stage's coefficients and values are on their way while this
// one's are used, also from one tile to the next.
template <int Groups, bool Rectified>
__global__ void __launch_bounds__(kTileRows<Groups>, kResident<Groups>)
    score_by_products(const Matrix x, const Tables tables, const Scores out, int* beyond_float) {
  auto* stages = shared_memory<Stage<Groups, Rectified>>();
  auto& rows = reinterpret_cast<Sheet<float>::Rows*>(stages + 2)[warp()];
  Cursor<Groups> next;
  Patch<8> values;  // lane 4 g + t has units 4 t to 4 t + 3 of the stage, in every 8th row from g on
  const auto unit = [&] { return next.stage * kStageUnits + lane() % 4 * 4; };
  const auto read = [&] { values.read(x, next.first_row() + lane() / 4, int(x.rows), unit(), load_streaming); };
  int buffer = 0;
  const auto fetch = [&] {
    const uint4* from =
        tables.pieces[(int64_t{next.stage} * tables.groups + next.first_group) * piece_lines(Rectified)];
    const int count = next.tile_row < x.rows ? next.groups(tables) * piece_lines(Rectified) * kWarp : 0;
    PYIG_UNROLL
    for (int first = 0; first < Groups * piece_lines(Rectified) * kWarp; first += kTileRows<Groups>)
      if (const int i = first + threadIdx.x; i < count)
        __pipeline_memcpy_async(reinterpret_cast<uint4*>(stages + buffer) + i, from + i, sizeof(uint4));
    __pipeline_commit();
  };
  read(), fetch();

  while (next.tile_row < x.rows) {
    Costs costs[Groups] = {};
    do {
      PYIG_ROLLED
      for (int left = smaller(tables.stages - next.stage, kStagesPerSum); left; left--) {
        Features<Rectified> features;
        const Scaling<Rectified> scaled = tables.scaling<Rectified>(unit());
        PYIG_UNROLL
        for (int i = 0; i < 8; i++) {
          const int row = i / 2, u = i % 2 * 2;
          const float one = values.rows[row].at[u], other = values.rows[row].at[u + 1];
          features.put(row / 2, row % 2 + u, one, other, scaled(one, u), scaled(other, u + 1));
        }
        const int groups = next.groups(tables);
        next.advance(tables), read();
        __pipeline_wait_prior(0);
        __syncthreads();  // this stage has arrived, and the other buffer is free
        const auto& pieces = stages[buffer];
        buffer ^= 1, fetch();
        PYIG_UNROLL
        for (int group = 0; group < Groups; group++)
          if (group < groups) costs[group].add(features, pieces[group]);
      }
      PYIG_UNROLL
      for (int group = 0; group < kSheetGroups; group++)
        if (Groups == kSheetGroups && tables.stages > kStagesPerSum)
          costs[group].exchange(rows, group, next.stage != kStagesPerSum, next.stage);
    } while (next.stage);

    const Cursor<Groups> now = next.panel_before(tables);
    const int groups = now.groups(tables);
    if (now.first_row() >= round_up(x.rows, kWordRows)) continue;
    PYIG_ROLLED
    for (int first = 0; first < groups; first += kSheetGroups) {
      const int count = smaller(kSheetGroups, groups - first);
      const Sheet<float> sheet{rows, now.first_row(), (now.first_group + first) * kGroup, count * kGroup};
      bool trusted = true;
      __syncwarp();
      PYIG_UNROLL
      for (int group = 0; group < kSheetGroups; group++) {
        if (group < count) trusted &= costs[group].write(sheet, group, tables);
        if constexpr (Groups > kSheetGroups) costs[group] = costs[group + kSheetGroups];
      }
      __syncwarp();
      if (__ballot_sync(kAllLanes, !trusted)) {
        Exact<float, Rectified>{x, tables, beyond_float}.mend(sheet);
        __syncwarp();
      }
      deliver(sheet, int(x.rows), tables.K, out);
    }
  }
}

// A warp takes 32 rows through all components. For float32 rows it follows the kernel above on the stream, and returns
// at once unless that met a score beyond float32's range.
template <class X, bool Rectified>
__global__ void __launch_bounds__(kWordRows, 6)
    score_exactly(const Matrix x, const Tables tables, const Scores out, int* beyond_float) {
  if (sizeof(X) == 4 && !*beyond_float) return;
  Sheet<double> sheet{shared_memory<Sheet<double>::Rows>()[warp()], int(grid_thread()) - lane(), 0, 0};
  for (; sheet.first_row < round_up(x.rows, kWordRows); sheet.first_row += int(grid_threads()))
    for (sheet.first = 0; sheet.first < tables.K; sheet.first += kSheet) {
      sheet.width = smaller(kSheet, tables.groups * kGroup - sheet.first);
      Exact<X, Rectified>{x, tables, beyond_float}.fill(sheet, true);
      __syncwarp();
      deliver(sheet, int(x.rows), tables.K, out);
    }
}

}  // namespace

Scorer::Scorer(Launcher& launch, Mixture& mixture)
    : launch_(launch),
      packing_(packing_of(launch, mixture)),
      rectified_(mixture.rectified),
      beyond_float_(launch.zeros<int>(1)) {}

// False if the device has too little shared memory. Every device has enough for the narrow panel.
template <int Groups, bool Rectified>
bool Scorer::multiply(const Matrix& chunk, const Scores& out) const {
  const int64_t bytes = 2 * sizeof(Stage<Groups, Rectified>) + kTileRows<Groups> / kWarp * sizeof(Sheet<float>::Rows);
  if (bytes > launch_.most_shared_bytes()) return false;
  const int64_t blocks =
      std::min<int64_t>(ceil_div(chunk.rows, kTileRows<Groups>), kResident<Groups> * launch_.multiprocessors());
  launch_(score_by_products<Groups, Rectified>, {blocks, kTileRows<Groups>, bytes}, chunk, packing_->tables, out,
          beyond_float_);
  return true;
}

template <bool Rectified>
void Scorer::run(const Matrix& chunk, const Scores& out) const {
  const Tables& tables = packing_->tables;
  const bool single = chunk.dtype == Dtype::f32;
  if (single) {
    // A wide panel cannot park its sums, and needs enough rows to fill the device.
    const bool wide =
        tables.groups > kSheetGroups && tables.stages <= kStagesPerSum && chunk.rows > 128 * launch_.multiprocessors();
    if (!wide || !multiply<2 * kSheetGroups, Rectified>(chunk, out)) multiply<kSheetGroups, Rectified>(chunk, out);
  }
  const int64_t blocks = std::min<int64_t>(ceil_div(chunk.rows, kWordRows), 6 * launch_.multiprocessors());
  launch_(single ? score_exactly<float, Rectified> : score_exactly<double, Rectified>,
          {blocks, kWordRows, kWordRows / kWarp * sizeof(Sheet<double>::Rows)}, chunk, tables, out, beyond_float_);
}

void Scorer::operator()(const Matrix& chunk, const Scores& out) const {
  rectified_ ? run<true>(chunk, out) : run<false>(chunk, out);
}

// Every entry is exact, whatever the margin: leaving some out would save nothing here.
bool log_prob(const Context& context, Mixture& mixture, Matrix x, double, Matrix out) {
  Launcher launch(context);
  const Scorer score(launch, mixture);
  const Chunks chunks(launch, x, 0);
  for (int64_t first = 0; first < x.rows; first += chunks.size()) {
    Scores scores = {};
    scores.all = rows_of(out, first, chunks.size());
    score(chunks.from(first), scores);
  }
  return true;
}

bool assign(const Context& context, Mixture& mixture, Matrix x, int64_t* index, double* log_likelihood) {
  Launcher launch(context);
  const Scorer score(launch, mixture);
  const Chunks chunks(launch, x, 0);
  for (int64_t first = 0; first < x.rows; first += chunks.size()) {
    Scores scores = {};
    scores.index = index + first, scores.log_likelihood = log_likelihood + first;
    score(chunks.from(first), scores);
  }
  return true;
}

}  // namespace pyig
