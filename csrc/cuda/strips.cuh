// How a block holds a tile of a chain's rows. A lane has R rows and a warp owns every n-th strip of 8 states, so one
// broadcast of a transition serves 32 R rows.
#pragma once

#include "cuda/steps.cuh"

namespace pyig {

// The tile lives in shared memory, or in scratch when the chain is too large for that.
template <class Line>
struct Lodging {
  Grid grid;
  Line* spill;  // or null
  int64_t lines;

  template <bool Shared>
  PYIG_DEVICE Line* own() const {
    return Shared ? shared_memory<Line>() : spill + blockIdx.x * lines;
  }
};

template <class T>
struct Strips {
  static constexpr int R = 8 / sizeof(T), kRows = kWarp * R;
  using Cell = Pack<T, R>;
  using Line = Cell[kWarp + 1];  // a number for each row. The odd length spreads reads across states over the banks.

  // In memory a row's states are neighbours, so for reads and writes eight lanes span a strip, and four the rows.
  static constexpr int kRowStep = kWarp / kStrip;

  static PYIG_DEVICE int first_strip() { return warp() * kStrip; }
  static PYIG_DEVICE int strip_step() { return blockDim.x / kWarp * kStrip; }

  // For a tile of so many lines and a strip more for each warp, with at most `resident` warps on a multiprocessor.
  static Lodging<Line> lodge(Launcher& launch, const Steps& steps, int64_t lines, int resident) {
    const int warps = std::min(steps.widest / kStrip, kWarps);
    lines += warps * kStrip;
    const int64_t bytes = lines * sizeof(Line), room = launch.most_shared_bytes() / bytes;
    const int64_t each = std::min<int64_t>(resident / warps, room ? room : kWarps);
    const int64_t blocks = std::min({ceil_div(steps.N, kRows), each * launch.multiprocessors(), launch.budget(bytes)});
    return {{blocks, warps * kWarp, room ? bytes : 0}, room ? nullptr : launch.scratch<Line>(blocks * lines), lines};
  }

  // Fills the warp's own strips of a layer, with -inf outside the matrix.
  static PYIG_DEVICE void read_emissions(const Step& s, int64_t first_row, Line* states) {
    for (int strip = first_strip(); strip < s.width; strip += strip_step()) {
      const int k = strip + lane() % kStrip, row = lane() / kStrip;
      T values[kRows / kRowStep];
      const int count = read_down<kRowStep>(s.emissions, first_row + row, k, values);
      Cell* line = states[s.first_state + k] + row / R;
      PYIG_UNROLL
      for (int i = 0; i < kRows / kRowStep; i++)
        line[i * kRowStep / R].at[row % R] = i < count ? values[i] : T(-kInfinity);
    }
  }
};

}  // namespace pyig
