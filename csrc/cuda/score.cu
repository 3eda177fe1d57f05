#include "cuda/exact.cuh"

namespace pyig {
namespace {

constexpr int kTileRows = kProductThreads;

// A panel is one sheet wide, or two. The wide one reads the rows and makes their features half as often.
template <int Sheets>
constexpr int kResident = Sheets == 1 ? 3 : 2;  // blocks on a multiprocessor

// What a block reads at a time. Lane 4 g + t has units 4 t to 4 t + 3, in every 8th of its warp's rows from g on.
template <int Sheets, bool Rectified>
struct Stage {
  Factor coefficients[Sheets * parts_of(Rectified)];
  Four values[4][kTileRows];
  Four centres[4], scales[4];
};
using Tile = Sheet<float>::Rows[kTileRows / kWarp];

// Turing has no room for a second stage, and could not copy one while it works.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kHeldStages = 1;
#else
constexpr int kHeldStages = 2;
#endif

template <int Sheets, bool Rectified>
constexpr int kSharedBytes = sizeof(Tile) + kHeldStages * sizeof(Stage<Sheets, Rectified>);

// A lane's part of the costs of 32 rows under one sheet, in two sets of 16 rows.
struct Costs {
  Product sets[2];

  // Calls f(cost, its cell of the sheet, its column among the lane's four) through one group.
  template <class F>
  PYIG_DEVICE void each(Sheet<float>::Rows& rows, int group, F f) {
    PYIG_UNROLL
    for (int row = 0; row < 4; row++) {
      Four &place = rows[8 * row + lane() / 4].scores[group * (kGroup / 4) + lane() % 4], four = place;
      PYIG_UNROLL
      for (int c = 0; c < 4; c++) f(sets[row / 2].at(row % 2, group, c), four.at[c], c);
      place = four;
    }
  }

  // Adds what this lane has parked in the sheet, if anything, and then parks the total there, if asked to.
  PYIG_DEVICE void exchange(Sheet<float>::Rows& rows, bool take, bool park) {
    PYIG_UNROLL
    for (int group = 0; group < kSheetGroups; group++)
      each(rows, group, [&](float& cost, float& cell, int) {
        if (take) cost += cell;
        if (park) cell = cost, cost = 0;
      });
  }

  // Writes the scores, with NaN for those that cannot be trusted. False if there are any.
  PYIG_DEVICE bool write(const Sheet<float>& sheet, const Tables& tables) {
    bool all = true;
    PYIG_UNROLL
    for (int group = 0; group < kSheetGroups; group++) {
      if (group * kGroup >= sheet.width) break;
      const auto four = [&](const float* table) {
        return reinterpret_cast<const Four*>(table + sheet.first + group * kGroup)[lane() % 4];
      };
      const Four start = four(tables.start), factor = four(tables.factor), least = four(tables.least);
      each(sheet.rows, group, [&](float sum, float& cell, int c) {
        const float cost = factor.at[c] * sum, score = start.at[c] - cost;
        const bool trusted = std::fabs(score) + 0 * cost >= least.at[c];  // never, if the cost is not finite
        cell = trusted ? score : float(not_a_number()), all &= trusted;
      });
    }
    return all;
  }
};

// Adds one stage to one set of rows. The tensor cores round toward zero, so they sum it alone, starting from its
// smallest terms. In a wide panel they work on one sheet while the lanes work on the other.
template <int Sheets, bool Rectified>
PYIG_DEVICE void add_stage(Costs (&costs)[Sheets], int set, const Features<Rectified>& features,
                           const Factor* coefficients) {
  constexpr int kParts = parts_of(Rectified);
  Product stage[Sheets];
  const auto term = [&](int s, Part a, Part b, bool keep = true) {
    stage[s].multiply(features.of[a], coefficients, s * kParts + b, keep);
  };
  PYIG_UNROLL
  for (int s = 0; s < Sheets; s++) {
    stage[s].open(false), term(s, kSquareHigh, kSquareLow, false), term(s, kLinearHigh, kLinearLow);
    if (Rectified) term(s, kFiredHigh, kFiredLow);
    term(s, kSquareLow, kSquareHigh), term(s, kLinearLow, kLinearHigh), stage[s].close();
  }
  PYIG_UNROLL
  for (int s = 0; s < Sheets; s++) {
    stage[s].template await<Sheets - 1>();
    stage[s].scale(1 / kLowScale);
    stage[s].open(), term(s, kSquareHigh, kSquareHigh), term(s, kLinearHigh, kLinearHigh);
    if (Rectified) term(s, kFiredHigh, kFiredHigh);
    stage[s].close();
  }
  stage[0].template await<Sheets - 1>(), costs[0].sets[set].add(stage[0]);
  if constexpr (Sheets > 1) stage[1].template await<0>(), costs[1].sets[set].add(stage[1]);
}

// Where a block stands in its work. It takes each tile of rows from sheet `begin` to `end`, a panel at a time.
template <int Sheets>
struct Cursor {
  int begin, end, step;
  int tile_row, sheet = begin, stage = 0;

  PYIG_DEVICE int first_row() const { return tile_row + warp() * kWarp; }

  PYIG_DEVICE void advance(const Tables& tables) {
    stage = stage + 1 < tables.stages ? stage + 1 : 0;
    if (!stage) sheet += Sheets;
    if (sheet >= end) sheet = begin, tile_row += step;
  }

  // Finding this again takes fewer registers than keeping it.
  PYIG_DEVICE Cursor panel_before() const {
    if (sheet > begin) return {begin, end, step, tile_row, sheet - Sheets};
    return {begin, end, step, tile_row - step, (end - 1) / Sheets * Sheets};
  }
};

// A warp has 32 rows of the block's tile, and keeps their costs under one panel in registers, so the N × K scores never
// reach memory unless they are the result. The next stage's coefficients and values are on their way while this
// one's are used, also from one tile to the next. Narrow panels go to `ways` blocks: all to one, or each to its own.
template <int Sheets, bool Rectified>
__global__ void __launch_bounds__(kTileRows, kResident<Sheets>)
    score_by_products(const Matrix x, const Tables tables, const Scores out, int ways, int* beyond_float) {
  constexpr int kParts = parts_of(Rectified);
  auto& rows = (*shared_memory<Tile>())[warp()];
  auto* stages = reinterpret_cast<Stage<Sheets, Rectified>*>(shared_memory<Tile>() + 1);
  if (Sheets > 1) ways = 1;
  const int begin = blockIdx.x % ways;
  Cursor<Sheets> next{begin, ways > 1 ? begin + 1 : tables.sheets, int(gridDim.x / ways * kTileRows),
                      int(blockIdx.x / ways * kTileRows)};
  const auto unit = [&] { return next.stage * kStageUnits + lane() % 4 * 4; };
  int buffer = 0;
  const auto fetch_next = [&] {
    const Factor* from = tables.coefficients + (int64_t{next.stage} * tables.sheets + next.sheet) * kParts;
    PYIG_UNROLL
    for (int i = 0; i < 4; i++)
      fetch(&stages[buffer].values[i][threadIdx.x], four_of(x, next.first_row() + 8 * i + lane() / 4, unit()));
    if (const int t = threadIdx.x; t < 4) {
      if (!Rectified) fetch(stages[buffer].centres + t, reinterpret_cast<const Four*>(tables.centre + unit()));
      fetch(stages[buffer].scales + t, reinterpret_cast<const Four*>(tables.scale + unit()));
    }
    fetch_factors<Sheets * kParts>(stages[buffer].coefficients, from);
  };
  fetch_next();

  while (next.tile_row < x.rows) {
    Costs costs[Sheets] = {};
    do {
      do {
        const auto& stage = stages[buffer];
        next.advance(tables), await_fetched();
        if (kHeldStages > 1) buffer ^= 1, fetch_next();
        PYIG_UNROLL
        for (int set = 0; set < 2; set++) {
          const Four values[] = {stage.values[2 * set][threadIdx.x], stage.values[2 * set + 1][threadIdx.x]};
          const Scaling<Rectified> scaled{stage.centres[lane() % 4], stage.scales[lane() % 4]};
          Features<Rectified> features;
          PYIG_UNROLL
          for (int slot = 0; slot < 4; slot++) {
            const int u = slot & 2;
            const float one = values[slot % 2].at[u], other = values[slot % 2].at[u + 1];
            features.put(slot, one, other, scaled(one, u), scaled(other, u + 1));
          }
          add_stage<Sheets>(costs, set, features, stage.coefficients);
        }
        if (kHeldStages == 1) __syncthreads(), fetch_next();
      } while (Sheets == 1 ? next.stage % kStagesPerSum : next.stage);
      if (Sheets == 1 && tables.stages > kStagesPerSum)
        costs[0].exchange(rows, next.stage != kStagesPerSum, next.stage);
    } while (next.stage);

    const Cursor<Sheets> now = next.panel_before();
    PYIG_ROLLED
    for (int first = now.sheet * kSheet; first < smaller(tables.K, (now.sheet + Sheets) * kSheet); first += kSheet) {
      const Sheet<float> sheet{rows, now.first_row(), first, smaller(kSheet, tables.groups * kGroup - first)};
      __syncwarp();
      const bool trusted = costs[0].write(sheet, tables);
      costs[0] = costs[Sheets - 1];
      __syncwarp();
      if (__ballot_sync(kAllLanes, !trusted)) {
        Exact<float, Rectified>{x, tables, beyond_float}.mend(sheet);
        __syncwarp();
      }
      deliver<float>(sheet, int(x.rows), tables.K, out);
    }
  }
  await_fetched();
}

// A warp takes 32 rows of scores that are already in memory.
__global__ void __launch_bounds__(kWordRows) deliver_held(const Matrix held, const Scores out) {
  const int N = int(held.rows), K = int(held.cols);
  Sheet<float> sheet{shared_memory<Sheet<float>::Rows>()[warp()], int(grid_thread()) - lane(), 0, 0};
  for (; sheet.first < K; sheet.first += kSheet) {
    sheet.width = smaller(kSheet, int(round_up(K, kGroup)) - sheet.first);
    __syncwarp();
    PYIG_UNROLL
    for (int i = 0; i < 2 * kWarp; i++) {
      const int row = sheet.first_row + i / 2, own = i % 2 * kWarp + lane(), k = sheet.first + own;
      sheet.at(i / 2, own) = row < N && k < K ? __ldg(row_of<float>(held, row) + k) : float(-kInfinity);
    }
    __syncwarp();
    deliver<float>(sheet, N, K, out);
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
      deliver<X>(sheet, int(x.rows), tables.K, out);
    }
}

}  // namespace

Scorer::Scorer(Launcher& launch, Mixture& mixture)
    : launch_(launch),
      packing_(packing_of(launch, mixture)),
      rectified_(mixture.rectified),
      beyond_float_(launch.zeros<int>(1)) {}

template <int Sheets, bool Rectified>
void Scorer::multiply(const Matrix& chunk, const Scores& out, bool apart) const {
  const int64_t tiles = ceil_div(chunk.rows, kTileRows), most = kResident<Sheets> * launch_.multiprocessors();
  const int ways = apart ? packing_->tables.sheets : 1;
  const int bytes = std::min(kSharedBytes<Sheets, Rectified>, launch_.most_shared_bytes());
  launch_(score_by_products<Sheets, Rectified>, {std::min(tiles, most) * ways, kTileRows, bytes}, chunk,
          packing_->tables, out, ways, beyond_float_);
}

template <bool Rectified>
void Scorer::run(const Matrix& chunk, const Scores& out) {
  const Tables& tables = packing_->tables;
  const bool single = chunk.dtype == Dtype::f32;
  // Where rows alone do not fill the device, each sheet has its own blocks, and the softmax comes afterwards.
  const bool few = tables.sheets > 1 && chunk.rows <= kTileRows * launch_.multiprocessors() &&
                   chunk.rows <= launch_.budget(tables.K * sizeof(float));
  // A wide panel cannot park its sums, and half of an odd one is wasted.
  const bool wide = tables.stages <= kStagesPerSum && (tables.sheets % 2 == 0 || tables.sheets > 6) &&
                    kResident<2> * kSharedBytes<2, Rectified> <= launch_.most_shared_bytes();
  if (single && few && !out.all.data) {
    if (!held_) held_ = launch_.scratch<float>(chunk.rows * tables.K);
    Scores all = {};
    all.all = {held_, Dtype::f32, chunk.rows, tables.K, tables.K, 1};
    multiply<1, Rectified>(chunk, all, true);
    launch_(deliver_held, {ceil_div(chunk.rows, kWordRows), kWordRows, kWordRows / kWarp * sizeof(Sheet<float>::Rows)},
            all.all, out);
  } else if (single) {
    wide && !few ? multiply<2, Rectified>(chunk, out, false) : multiply<1, Rectified>(chunk, out, few);
  }
  const int64_t blocks = std::min<int64_t>(ceil_div(chunk.rows, kWordRows), 6 * launch_.multiprocessors());
  launch_(single ? score_exactly<float, Rectified> : score_exactly<double, Rectified>,
          {blocks, kWordRows, kWordRows / kWarp * sizeof(Sheet<double>::Rows)}, chunk, tables, out, beyond_float_);
}

void Scorer::operator()(const Matrix& chunk, const Scores& out) {
  rectified_ ? run<true>(chunk, out) : run<false>(chunk, out);
}

// Every entry is exact, whatever the margin: leaving some out would save nothing here.
bool log_prob(const Context& context, Mixture& mixture, Matrix x, double, Matrix out) {
  Launcher launch(context);
  Scorer score(launch, mixture);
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
  Scorer score(launch, mixture);
  const Chunks chunks(launch, x, 0);
  for (int64_t first = 0; first < x.rows; first += chunks.size()) {
    Scores scores = {};
    scores.index = index + first, scores.log_likelihood = log_likelihood + first;
    score(chunks.from(first), scores);
  }
  return true;
}

}  // namespace pyig
