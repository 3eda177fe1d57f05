"""A layer: one call of one module, and the way from its output to a map of rows and back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyig.network.geometry import Pair


@dataclass(frozen=True)
class Layer:
    """`layout` is "first" or "last", for where the channels are, or "tokens" for a flattened grid of patches."""

    name: str  # the module's, followed by #1, #2 and so on if the network calls it more than once
    module: str
    call: int
    layout: str
    grid: Pair
    units: int
    prefix: int = 0  # class and register tokens, which stand before the patches

    @property
    def dense(self) -> bool:
        return self.grid == (1, 1)

    def view(self, output: Tensor, extent: Pair) -> Tensor:
        """The module's output as (B, H, W, C), sharing its memory where possible. `extent` is the input's size."""
        if self.layout == "tokens":
            return output[:, self.prefix :].unflatten(1, self._token_grid(output.shape[1] - self.prefix, extent))
        if output.ndim == 1:  # `squeeze()` took the batch axis of a single input
            return output[None, None, None]
        moved = output.movedim(1, -1) if self.layout == "first" else output
        while moved.ndim < 4:
            moved = moved.unsqueeze(1)
        return moved

    def replaced(self, output: Tensor, rows: Tensor, extent: Pair) -> Tensor:
        """A new output with the given (B, H, W, C) map in it. The network may overwrite it in place."""
        fresh = output.clone() if self.prefix else torch.empty_like(output)
        self.view(fresh, extent).copy_(rows)
        return fresh

    def _token_grid(self, count: int, extent: Pair) -> Pair:
        heights = (height for height in range(1, count + 1) if count % height == 0)
        height = min(heights, key=lambda height: abs(math.log(height * height / count * extent[1] / extent[0])))
        return height, count // height
