// exp(x) for x <= 0, to the precision that a posterior of that type needs.
#pragma once

#include "cuda/instructions.cuh"

namespace pyig {

PYIG_DEVICE float soft_exp(float x) { return quick_exp(x); }
PYIG_DEVICE double soft_exp(double x) { return std::exp(x); }

}  // namespace pyig
