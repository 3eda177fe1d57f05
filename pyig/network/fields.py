"""Measuring receptive fields by running the network.

A NaN spreads to exactly the outputs that depend on it, whatever the weights, through ReLU and max-pooling alike. So
one line of NaN across a map shows which positions above see that line, and one line for each phase of the stride
gives a field's exact ends. Probes are long and thin: long enough to hold a field that is larger than the input.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pyig.network.geometry import Field, Pair
from pyig.network.look import Look
from pyig.network.network import Network

# Added to the input's side. Multiples of the usual strides, so that the growth of a map gives its stride exactly.
_GROWTH = (384, 1152, 2304, 4224)
_PROBE_PIXELS = 1 << 17  # in one batch


class _Span(NamedTuple):
    size: int
    stride: int
    offset: int


def measure(network: Network, look: Look, layers: Sequence[str], within: str | None = None) -> list[Field]:
    """The fields of some layers, in the input or in positions of a lower layer."""
    extent = network.layers[within].grid if within else look.extent
    spans: list[dict[str, _Span]] = [{}, {}]
    for axis in (0, 1):
        spatial = [name for name in layers if network.layers[name].grid[axis] > 1]
        if spatial and extent[axis] > 1 and (within or look.axes):
            # A model that looks its inputs up in a table takes no NaN, and its layers count as seeing everything.
            with _OnlyNaN(), suppress(*[RuntimeError] * network.outline.whole_numbers):
                spans[axis] = _Probe(network, look, axis, within).spans(spatial)
    fields = []
    for name in layers:
        down, across = (spans[axis].get(name, _Span(extent[axis], 0, 0)) for axis in (0, 1))
        fields.append(Field((down.size, across.size), (down.stride, across.stride), (down.offset, across.offset)))
    return fields


class _OnlyNaN(TorchFunctionMode):
    """Stands in for convolutions and linear maps, working out only where their outputs would be NaN.

    That is far less work. It is also exact, whereas Winograd, FFT and half-precision kernels smear a NaN.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv1d, torch.conv2d):
            return self._convolve(func, *args, **(kwargs or {}))
        if func is functional.linear and len(args) >= 2:
            return 0 * args[0].amax(-1, keepdim=True) + args[1].amax(-1)
        return func(*args, **(kwargs or {}))

    @staticmethod
    def _convolve(
        func: Callable,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        marked = input.unflatten(1, (groups, -1)).amax(2).isnan().float()
        reached = func(marked, marked.new_ones(groups, 1, *weight.shape[2:]), None, stride, padding, dilation, groups)
        # Each unit gets some value of its own, which is NaN if its weights were made from the input.
        values = weight.flatten(1).amax(1).view(groups, -1, *[1] * (input.ndim - 2))
        return (torch.where(reached > 0.5, math.nan, 0).to(values.dtype).unsqueeze(2) + values).flatten(1, 2)


class _Probe:
    """Lines of NaN along one axis of one source, which is the input or a layer."""

    def __init__(self, network: Network, look: Look, axis: int, source: str | None) -> None:
        self.network, self.look, self.axis, self.source = network, look, axis, source
        self.whole: set[str] = set()
        self.native = network.layers[source].grid[axis] if source else look.extent[axis]

    def spans(self, layers: list[str]) -> dict[str, _Span]:
        """The spans of those layers that do not see the whole source."""
        found: dict[str, _Span] = {}
        pending = list(layers)
        involved = [self.network.layers[name] for name in [*layers, self.source] if name]
        # The grid of tokens is told from the input's shape, and their position codes fit one size.
        resizable = self.look.axes and all(layer.layout != "tokens" for layer in involved)
        across = self.look.extent[1 - self.axis]
        thin = -(-across // min(layer.grid[1 - self.axis] for layer in involved))
        widths = list(dict.fromkeys((thin, min(2 * thin, across), across))) if resizable else []
        for growth in _GROWTH:
            while widths and pending:
                length = self.look.extent[self.axis] + growth
                try:
                    found |= self._spans_at((length, widths[0]) if self.axis == 0 else (widths[0], length), pending)
                except Exception:  # models refuse other sizes with errors of every type
                    widths.pop(0)
                    continue
                pending = [name for name in pending if name not in found and name not in self.whole]
                break
        return found | self._spans_at(self.look.extent, pending) if pending and not widths else found

    def _spans_at(self, size: Pair, layers: list[str]) -> dict[str, _Span]:
        length, hits = self._hits(size, layers, [0])
        strides = {}
        for name, hit in hits.items():
            more = hit.shape[1] - self.network.layers[name].grid[self.axis]
            ratio = length / hit.shape[1] if size == self.look.extent else (length - self.native) / (more or math.inf)
            if ratio >= 1 and not hit[0, 0] and not hit[0, -1]:
                strides[name] = round(ratio)
        if not strides:
            return {}
        # Windowed attention has no field that moves along with its position, and so counts as seeing everything.
        steps = sorted(set(strides.values()))
        moved = self._hits(size, list(strides), steps)[1]
        for name, stride in list(strides.items()):
            if not torch.equal(moved[name][steps.index(stride)], hits[name][0].roll(1)):
                del strides[name]
                self.whole.add(name)
        if not strides:
            return {}
        shifts = range(-(max(strides.values()) // 2), (max(strides.values()) + 1) // 2)
        step = max(_PROBE_PIXELS // math.prod(size), 1)
        parts = [self._hits(size, list(strides), shifts[at : at + step])[1] for at in range(0, len(shifts), step)]
        spans = {}
        for name, stride in strides.items():
            hit = torch.cat([part[name] for part in parts])
            line, position = hit.nonzero().T
            if len(line):
                reach = length // 2 + shifts[0] + line - position * stride
                spans[name] = _Span(int(reach.max() - reach.min()) + 1, stride, int(reach.min()))
        return spans

    def _hits(self, size: Pair, layers: list[str], shifts: Sequence[int]) -> tuple[int, dict[str, Tensor]]:
        """The source's length, and per layer, (lines, positions): who sees a line at each shift from its middle."""
        length = 0

        def mark(rows: Tensor) -> Tensor:
            nonlocal length
            length = rows.shape[self.axis + 1]
            for index, shift in enumerate(shifts):
                rows[index].select(self.axis, min(max(length // 2 + shift, 0), length - 1)).fill_(math.nan)
            return rows

        shape = list(self.look.shape)
        for axis, side in zip(self.look.axes[::-1], size[::-1], strict=False):
            shape[axis] = side
        # Noise, because a layer that divides by its own spread would turn a constant input into NaN.
        inputs = torch.rand(len(shifts), *shape, generator=torch.Generator().manual_seed(0))
        if not self.source:
            mark(self.look.planes(inputs).movedim(1, -1))
        maps = self.network.maps(inputs, layers, {self.source: mark} if self.source else None)
        return length, {name: rows.amax((3, 2 - self.axis)).isnan().cpu() for name, rows in maps.items()}
