// Weighted sums where every weight counts, as in a gradient: a matrix product, on the tensor cores.
#pragma once

#include "cuda/tables.cuh"

namespace pyig {

// Writes the Sums about each mean into the four fields of `out`, for x and weights that float32 holds. The product
// sums about each unit's centre, so `redo` (K) is set for a component in which that cancels or overflows, and for
// all after a bad value.
void dense_sums(Launcher&, const Components&, const Tables&, const Matrix& x, const Matrix& weights, Stats out,
                bool* redo);

}  // namespace pyig
