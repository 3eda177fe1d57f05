"""How often each word of a layer lies in the receptive field of each word of the layer above."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyig.ops import checks
from pyig.ops.backend import backend_for
from pyig.ops.library import register

_FURTHEST = 2**30  # keeps offset + position * stride within 64 bits


@register(lambda upper, lower, n_upper, n_lower, *_: upper.new_empty(n_upper, n_lower, dtype=torch.int64))
def _cooccurrence(
    upper: Tensor, lower: Tensor, n_upper: int, n_lower: int, size: list[int], stride: list[int], offset: list[int]
) -> Tensor:
    checks.check_shape("upper", upper, ("B", "H", "W"))
    checks.check_shape("lower", lower, (len(upper), "H", "W"), upper.device)
    if upper.is_floating_point() or lower.is_floating_point():
        raise TypeError(f"upper and lower must hold integers, not {upper.dtype} and {lower.dtype}.")
    checks.check_size(n_upper)
    checks.check_size(n_lower)
    for name, pair, least in (("size", size, 1), ("stride", stride, 0), ("offset", offset, -_FURTHEST)):
        if len(pair) != 2 or not least <= min(pair) <= max(pair) <= _FURTHEST:
            raise ValueError(f"{name} must be (height, width), each from {least} to {_FURTHEST}, not {pair}.")
    upper, lower = upper.long().contiguous(), lower.long().contiguous()
    counts = upper.new_empty(n_upper, n_lower)
    kernels, context = backend_for(upper.device)
    maps = [(words.data_ptr(), *words.shape[1:], n) for words, n in ((upper, n_upper), (lower, n_lower))]
    if not kernels.cooccurrence(context, len(upper), *maps, *zip(size, stride, offset, strict=True), counts.data_ptr()):
        checks.refuse("upper", upper, lambda t: (t >= 0) & (t < n_upper), f"Words run from 0 to {n_upper - 1}.")
        checks.refuse("lower", lower, lambda t: (t >= 0) & (t < n_lower), f"Words run from 0 to {n_lower - 1}.")
        raise checks.unexplained()
    return counts


def cooccurrence(
    upper: Tensor,
    lower: Tensor,
    n_upper: int,
    n_lower: int,
    size: Sequence[int],
    stride: Sequence[int],
    offset: Sequence[int],
) -> Tensor:
    """Count how often the lower word t lies in the field of the upper word s, as int64 (n_upper, n_lower).

    `upper` and `lower` are (B, H, W) maps of words. Along each axis, upper position i sees `size` lower positions
    from offset + i * stride, clipped at the borders.
    """
    return _cooccurrence(upper, lower, n_upper, n_lower, size, stride, offset)
