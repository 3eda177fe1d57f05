"""Gradients that see through normalisations of single positions, as in transformers and ConvNeXt.

Such a layer gives the same output for a and for any multiple of a, so the true g · a is zero however much the network
needs that position. With the spread held constant the layer is affine, and g · a is again what zeroing a takes away.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ConstantSpread(TorchFunctionMode):
    """Leaves the outputs of `layer_norm` and `rms_norm` as they are, and passes no gradient through their divisors."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func not in _AFFINE or not output.requires_grad:
            return output
        affine = _AFFINE[func](*args, **(kwargs or {}))
        return output.detach() + (affine - affine.detach()).to(output.dtype)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    squares = input.detach().float().square().mean(_axes(normalized_shape), keepdim=True)
    scaled = input * (squares + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return scaled if weight is None else scaled * weight


def _layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _rms_norm(input - input.mean(_axes(normalized_shape), keepdim=True), normalized_shape, weight, eps)


def _axes(normalized_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(-len(normalized_shape), 0))


_AFFINE: dict[Callable, Callable[..., Tensor]] = {functional.layer_norm: _layer_norm, functional.rms_norm: _rms_norm}
