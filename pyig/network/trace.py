"""Learning a model's layers and their grids by running it once."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyig.network import hooks
from pyig.network.geometry import Pair
from pyig.network.layers import Layer
from pyig.network.names import nearest

_BATCH = 2
_MOST_EXTRA_TOKENS = 16


@dataclass(frozen=True)
class Call:
    """One finished call of a module. Calls are numbered as they finish, and `start` is the first one inside it."""

    index: int
    start: int
    module: nn.Module
    layer: Layer
    weighted: bool  # whether the module multiplies by weights of its own
    checksum: tuple[int, ...]  # the same for calls that pass their input on, rearranged or not


@dataclass(frozen=True)
class Trace:
    """What one run showed: each call whose output can be modelled, and the form of the input and the head."""

    calls: tuple[Call, ...]
    others: dict[str, str]  # why each remaining module cannot be modelled
    axes: tuple[int, ...]  # of one input: height and width, or time, or none
    n_classes: int
    squashing: bool  # whether the model ends in a sigmoid or a softmax
    widest: int  # values per input in the largest activation
    whole_numbers: bool  # whether the inputs are

    def layer(self, name: str) -> Layer:
        """Look up a layer by name."""
        layers = {call.layer.name: call.layer for call in self.calls}
        if name in layers:
            return layers[name]
        if repeats := [f"'{layer.name}'" for layer in layers.values() if layer.module == name]:
            raise ValueError(f"The network calls '{name}' more than once. Name one call: {', '.join(repeats)}.")
        if name in self.others:
            raise ValueError(f"Layer '{name}' cannot be modelled: {self.others[name]}. `pyig.layers` lists the rest.")
        raise ValueError(f"The model has no layer '{name}'. The nearest names are {nearest(str(name), layers)}.")


class _Output(NamedTuple):
    name: str
    start: int
    shape: tuple[int, ...]
    weighted: bool
    checksum: tuple[int, ...]


def trace(model: nn.Module, example: Tensor) -> Trace:
    """Run a model on one input, given without a batch axis."""
    model, modules = hooks.unwrap(model), hooks.named_modules(model)
    outputs: list[_Output] = []
    starts: list[int] = []

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        tensor = hooks.first_tensor(output)
        if tensor is None or not tensor.is_floating_point() or tensor.is_nested:
            tensor = torch.empty(0)
        start = starts.pop()
        weighted = _has_weights(module, start == len(outputs))
        # A residual block may add exactly nothing, and a ReLU may find nothing negative in this one input.
        changes = weighted or type(module).__module__ == nn.ReLU.__module__
        depth = changes + (outputs[-1].checksum[0] if outputs else 0)
        # A sum of bit patterns is exact, so it does not depend on the order of the values.
        checksum = depth, tensor.numel(), int(tensor.float().view(torch.int32).sum())
        outputs.append(_Output(name, start, tuple(tensor.shape), weighted, checksum))

    with hooks.evaluating(model) as stack, hooks.Squashing() as squashing:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(len(outputs))))
            stack.enter_context(module.register_forward_hook(partial(record, name)))
        try:
            scores = hooks.class_scores(model(hooks.placed(torch.stack([example] * _BATCH), model)), _BATCH)
        except Exception as error:
            error.add_note(f"The model was given a batch of inputs of shape {tuple(example.shape)}, {example.dtype}.")
            raise
    axes = _input_axes(tuple(example.shape), outputs, modules)
    extent = (example.shape[axes[0]], example.shape[axes[1]]) if len(axes) == 2 else None
    calls = tuple(_calls(outputs, modules, extent))
    others = dict.fromkeys(modules, "the network never calls it") | {
        output.name: f"its output has shape {output.shape}, for a batch of {_BATCH}" for output in outputs
    }
    widest = max([example.numel(), *(math.prod(output.shape) // _BATCH for output in outputs)])
    squashing_ends = squashing.logits(scores) is not scores
    return Trace(calls, others, axes, max(scores.shape[1], 2), squashing_ends, widest, not example.is_floating_point())


def _has_weights(module: nn.Module, calls_no_other: bool) -> bool:
    matrices = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    return isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d) or (calls_no_other and matrices)


def _input_axes(shape: tuple[int, ...], outputs: list[_Output], modules: dict[str, nn.Module]) -> tuple[int, ...]:
    ranks = {len(output.shape) for output in outputs}
    if len(shape) == 3:
        return (0, 1) if shape[0] > 4 >= shape[2] else (1, 2)
    if len(shape) == 2:
        along_time = any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in modules.values())
        if min(shape) >= 8 and not along_time:
            return 0, 1
        first = next((module for module in modules.values() if isinstance(module, nn.Conv1d | nn.RNNBase)), None)
        channels = getattr(first, "in_channels", getattr(first, "input_size", min(shape)))
        return (1,) if shape[0] == channels else (0,)
    return (0,) if len(shape) == 1 and 3 in ranks and 4 not in ranks else ()


def _calls(outputs: list[_Output], modules: dict[str, nn.Module], extent: Pair | None) -> Iterator[Call]:
    totals = Counter(output.name for output in outputs)
    seen: Counter[str] = Counter()
    channels: dict[int, tuple[int, int]] = {}  # by rank: the channel axis and width of the last module that says so
    grid, tokens = None, 0  # of the last convolution, and of the last weights if they worked on tokens
    for index, (name, start, shape, weighted, checksum) in enumerate(outputs):
        module, call = modules[name], seen[name]
        seen[name] += 1
        if not 2 <= len(shape) <= 4 or shape[0] != _BATCH:
            continue
        if axis := _channel_axis(module, shape):
            channels[len(shape)] = axis, shape[axis]
        axis, width = channels.get(len(shape), (-1 if len(shape) == 3 and extent else 1, 0))
        if shape[axis] != width == shape[-axis]:  # permuted since
            axis = -axis
        rest = shape[2:] if axis == 1 else shape[1:-1]
        layout, cells, prefix = "first" if axis == 1 else "last", (1, 1, *rest)[-2:], 0
        if weighted:
            tokens = rest[0] if len(rest) == 1 and axis == -1 else 0
        if len(rest) == 2 and tokens and tokens in shape[1:] and math.prod(rest) > tokens:
            continue  # attention's heads, which are no map
        if isinstance(module, nn.Conv2d) and rest != (1, 1):
            grid = rest[0], rest[1]
        elif len(rest) == 1 and rest[0] > 1 and extent and axis == -1 and (patches := _patches(rest[0], grid, extent)):
            layout, cells, prefix = "tokens", patches, rest[0] - math.prod(patches)
        full_name = name if totals[name] == 1 else f"{name}#{call + 1}"
        layer = Layer(full_name, name, call, layout, (cells[0], cells[1]), shape[axis], prefix)
        yield Call(index, start, module, layer, weighted, checksum)


def _channel_axis(module: nn.Module, shape: tuple[int, ...]) -> int:
    """1 or -1 where a module's kind and width tell which axis holds its channels, else 0."""
    if isinstance(module, nn.Linear | nn.Embedding | nn.RNNBase):
        return -1
    if isinstance(module, nn.LayerNorm):  # a subclass may normalise channels-first maps
        return -1 if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 else 0
    return int(getattr(module, "out_channels", getattr(module, "num_features", None)) == shape[1] and _is_leaf(module))


def _is_leaf(module: nn.Module) -> bool:
    return not module._modules or bool(module._parameters)


def _patches(count: int, last_grid: Pair | None, extent: Pair) -> Pair | None:
    """The grid behind `count` tokens: that of the last map, perhaps merged, or else of square patches of the input."""
    merged = [(-(-last_grid[0] // step), -(-last_grid[1] // step)) for step in (1, 2, 4, 8, 16)] if last_grid else []
    cut = [(extent[0] // side, extent[1] // side) for side in range(1, min(extent) + 1)]
    even = [grid for grid in cut if extent[0] % grid[0] == 0 == extent[1] % grid[1]]
    return next((grid for grid in merged + even + cut if 0 <= count - math.prod(grid) <= _MOST_EXTRA_TOKENS), None)
