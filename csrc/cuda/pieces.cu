#include "cuda/pieces.cuh"

namespace pyig {
namespace {

constexpr int kMostParts = 2048, kFewestRows = 256, kCutWarps = 16;

// A warp takes one cell.
__global__ void __launch_bounds__(kThreads) count_marks(const Marks marks, const Pieces pieces) {
  const int cell = int(grid_thread() / kWarp), k = cell % marks.K, part = cell / marks.K;
  if (part >= pieces.parts) return;
  const int end = !marks.only || marks.only[k] ? pieces.first_word(marks, part + 1) : 0;
  int count = 0;
  PYIG_UNROLL_BY(4)
  for (int word = pieces.first_word(marks, part) + lane(); word < end; word += kWarp)
    count += __popcll(marks.words[k * marks.pitch + word]);
  count = across_lanes(count, Add{});
  if (lane() == 0) pieces.first[cell] = count;
}

// One block turns the counts into the first pieces. A warp takes a range of cells, 32 at a time.
__global__ void __launch_bounds__(kCutWarps* kWarp) cut_cells(int cells, const Pieces pieces) {
  const int range = int(round_up(ceil_div(cells, kCutWarps), kWarp)), begin = warp() * range;
  const auto each = [&](auto f) {
    PYIG_UNROLL_BY(4)
    for (int cell = begin + lane(); cell < begin + range; cell += kWarp) f(cell, cell < cells ? pieces.first[cell] : 0);
  };
  int64_t total = 0;
  each([&](int, int count) { total += count; });
  // A quarter over an even share, so that like components stay whole.
  const int64_t fair = across_block(total, Add{}) * 5 / (4 * pieces.spare) + 1;
  const int size = int(smaller<int64_t>(larger<int64_t>(fair, kFewestRows), 1 << 30));
  const auto pieces_for = [=](int count) { return smaller((count + size - 1) / size, kWordRows); };

  int own = 0, next = 0, *of_warp = shared_memory<int>();
  each([&](int, int count) { own += pieces_for(count); });
  own = across_lanes(own, Add{});
  if (lane() == 0) of_warp[warp()] = own;
  __syncthreads();  // every warp has counted its pieces
  for (int other = 0; other < warp(); other++) next += of_warp[other];
  each([&](int cell, int count) {
    const int n = pieces_for(count), end = next + up_to_lane(n);
    if (cell < cells) pieces.first[cell] = end - n;
    for (int piece = end - n; piece < end; piece++) pieces.cell[piece] = cell;
    next = __shfl_sync(kAllLanes, end, kWarp - 1);
  });
  if (threadIdx.x == blockDim.x - 1) pieces.first[cells] = next;
}

}  // namespace

Pieces::Pieces(Launcher& launch, int64_t most_rows, int64_t K, int64_t wanted)
    : parts(int(std::min<int64_t>({ceil_div(wanted, K), ceil_div(most_rows, kFewestRows), kMostParts}))),
      spare(int(std::min(wanted, parts * K))),
      first(launch.scratch<int>(parts * K + 1)),
      cell(launch.scratch<int>(most(K))) {}

void Pieces::cut(const Launcher& launch, const Marks& marks) const {
  const int cells = parts * marks.K;
  launch(count_marks, {ceil_div(cells, kWarps)}, marks, *this);
  launch(cut_cells, {1, kCutWarps * kWarp, kCutWarps * kWarp * sizeof(int64_t)}, cells, *this);
}

}  // namespace pyig
