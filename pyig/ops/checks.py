"""Checks of the ops' arguments. Shapes are checked before a kernel runs; a bad value is located after it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyig.ops.backend import DTYPES

MOST_COMPONENTS = 65_536
LARGEST = 1e72  # kLargest<double> in csrc/common/types.h
LIVE_MARGIN = 16.2  # kLiveMargin there


def check_shape(name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device | None = None) -> None:
    """Check a tensor's kind, device and shape. A letter in `shape` stands for any size."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense torch tensor, not {getattr(tensor, 'layout', type(tensor).__name__)}.")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which the kernels do not read. Convert it with .float().")
    sizes = tensor.shape
    if sizes != shape and not (len(sizes) == len(shape) and all(map(_fits, sizes, shape))):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), but has {tuple(sizes)}.")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} and the other arguments on {device}. Move it with .to().")
    if tensor.is_neg() or (tensor.numel() and not tensor.data_ptr()):
        raise ValueError(f"{name} does not hold its values in memory. Pass {name}.clone().")


def _fits(size: int, wanted: int | str) -> bool:
    return type(wanted) is str or size == wanted


def check_size(K: int, D: int = 1) -> None:
    if not 0 < K <= MOST_COMPONENTS or D < 1:
        raise ValueError(f"There must be 1 to {MOST_COMPONENTS:,} components and at least 1 unit, not {K} and {D}.")


def refuse(name: str, tensor: Tensor, good: Callable[[Tensor], Tensor], rule: str, first_row: int = 0) -> None:
    """Raise for the first entry that is not `good`. Reads a block of rows at a time."""
    step = max(1, 2**20 // max(1, math.prod(tensor.shape[1:])))
    for begin in range(0, len(tensor), step):
        block = tensor[begin : begin + step].detach().double()
        if len(bad := (~good(block)).nonzero()):
            row, *rest = bad[0].tolist()
            value = str(block[row, *rest].item()).replace("nan", "NaN")
            raise ValueError(f"{name}[{', '.join(map(str, [first_row + begin + row, *rest]))}] is {value}. {rule}")


def check_finite(name: str, tensor: Tensor, first_row: int = 0) -> None:
    rule = f"Values must be finite and within ±{LARGEST:g}: drop or mend it."
    refuse(name, tensor, lambda t: t.abs() <= LARGEST, rule, first_row)


def check_rows(x: Tensor, rectified: bool, name: str = "x", first_row: int = 0) -> None:
    check_finite(name, x, first_row)
    if rectified:
        rule = "Negative values in data cannot come from a ReLU: use the Gaussian family."
        refuse(name, x, lambda t: t >= 0, rule, first_row)


def check_weights(name: str, weights: Tensor) -> None:
    refuse(name, weights, lambda t: (t >= 0) & (t <= LARGEST), f"Weights must lie between 0 and {LARGEST:g}.")


def check_logarithms(name: str, tensor: Tensor) -> None:
    refuse(name, tensor, lambda t: t < math.inf, "A log-probability may be -inf, but not NaN or +inf.")


def check_deviations(name: str, std: Tensor) -> None:
    rule = f"Deviations must lie between {1 / LARGEST:g} and {LARGEST:g}."
    refuse(name, std, lambda t: (t >= 1 / LARGEST) & (t <= LARGEST), rule)


def check_normals(mean: Tensor, std: Tensor) -> None:
    check_finite("mean", mean)
    check_deviations("std", std)


def unexplained() -> ValueError:
    """The error for a kernel's refusal when every value is good on a second look."""
    return ValueError("An argument changed while the op was reading it.")
