// How the marked pairs of a chunk are shared out. Its rows are cut into equal parts, and a cell is one component's
// marks in one part. Components differ tenfold in how many they have, so a heavy cell is cut further, into pieces.
#pragma once

#include "cuda/chunks.cuh"

namespace pyig {

// Bit i of words[k * pitch + j] stands for row 64 j + i of component k.
struct Marks {
  const uint64_t* words;
  int64_t pitch;
  int rows, K;
  const bool* only;  // (K), or null. The others' words are not written.

  PYIG_INLINE int used_words() const { return (rows + kWordRows - 1) / kWordRows; }
};

// Cells are numbered part * K + k, and their pieces in that order. An empty cell has none.
struct Pieces {
  int parts, spare;  // there are at most parts * K + spare pieces
  int* first;        // of each cell, and then their number
  int* cell;         // of each piece

  // So many pieces are `wanted` to fill the device.
  Pieces(Launcher&, int64_t most_rows, int64_t K, int64_t wanted);

  void cut(const Launcher&, const Marks&) const;

  PYIG_INLINE int most(int64_t K) const { return int(parts * K + spare); }

  // The words of a part run from this to the next part's.
  PYIG_DEVICE int first_word(const Marks& marks, int part) const {
    return smaller(part * ((marks.used_words() + parts - 1) / parts), marks.used_words());
  }

  // A cell's pieces take its rows in turns, so that all pass through them together. By the whole warp.
  PYIG_DEVICE uint64_t bits_of(int piece, int own_cell) const {
    const int turn = piece - first[own_cell], n = first[own_cell + 1] - first[own_cell];
    return __ballot_sync(kAllLanes, lane() % n == turn) |
           uint64_t{__ballot_sync(kAllLanes, (lane() + kWarp) % n == turn)} << kWarp;
  }
};

}  // namespace pyig
