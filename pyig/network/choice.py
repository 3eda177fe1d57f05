"""Choosing layers for a user who names none, from the order and shapes of a model's calls alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pyig.network.layers import Layer
from pyig.network.network import Network, Outline
from pyig.network.trace import Call, Trace

_MOST_MAPS = 5
_MOST_DENSE = 8
_SHRINK = 1.7  # a side that shrinks by less has only lost its border to a convolution without padding


def named_layers(trace: Trace, names: Sequence[str]) -> list[Layer]:
    """The layers that a user named, from the input up."""
    if not names or len(set(names)) < len(names):
        raise ValueError(f"`layers` must name at least one layer, and each only once, but it is {list(names)}.")
    wanted = {trace.layer(name) for name in names}
    return [call.layer for call in trace.calls if call.layer in wanted]


def default_layers(model: nn.Module, trace: Trace, example: Tensor) -> list[Layer]:
    """The ends of the last five spatial stages, blocks spread over a transformer, or an MLP's hidden layers."""
    maps = [call for call in trace.calls if not call.layer.dense]
    weighted = [call for call in trace.calls if call.weighted]
    if any(not call.layer.dense for call in weighted):
        first = min(call.start for call in weighted)
        chosen = _spatial([call for call in maps if call.index >= first])
        # Where a head reads only the class token, the last block's patches have no bearing on the decision.
        while len(chosen) > 1 and not _reaches_output(model, trace, chosen[-1].layer, example):
            chosen.pop()
        chosen = _spread(chosen) if chosen[-1].layer.grid == chosen[0].layer.grid else chosen[-_MOST_MAPS:]
    else:
        chosen = _between_weights(trace.calls)[:-1][-_MOST_DENSE:]
    if not chosen:
        raise ValueError("The model has no hidden layer that is a module. Name the layers to model with `layers`.")
    return [call.layer for call in chosen]


def _spatial(maps: list[Call]) -> list[Call]:
    ends = _stage_ends(maps)
    if len(ends) >= 3:
        return ends
    blocks = _repeated_blocks(maps)
    if len(blocks) > len(ends):
        return blocks
    return ends if len(ends) > 1 else _between_weights(maps) or ends


def _stage_ends(maps: list[Call]) -> list[Call]:
    """A stage ends with the pooling that shrinks its grid, or else before the block that does."""
    leaves = [call for call in maps if call.start == call.index]
    steps, smallest = [], math.inf
    for call in leaves:
        side = max(call.layer.grid)
        if side < smallest < math.inf and (smallest >= _SHRINK * side or _strided(call.module)):
            steps.append(call)
        smallest = min(smallest, side)
    ends = []
    for step in steps:
        if next(step.module.parameters(), None) is None and _strided(step.module):
            ends.append(step)
            continue
        around = [call for call in maps if call.start <= step.index <= call.index and call.start > leaves[0].index]
        alone = [call for call in around if sum(call.start <= other.index <= call.index for other in steps) == 1]
        start = min(call.start for call in alone)
        ends.append([call for call in maps if call.index < start][-1])
    return _named_well(maps, [*ends, maps[-1]])


def _strided(module: nn.Module) -> bool:
    stride = getattr(module, "stride", 1)
    return isinstance(stride, int | tuple) and (stride if isinstance(stride, int) else max(stride)) > 1


def _named_well(calls: Sequence[Call], ends: list[Call]) -> list[Call]:
    """For each distinct output, the widest module that makes it without also holding the previous one."""
    chosen: list[Call] = []
    for end in ends:
        if chosen and chosen[-1].checksum == end.checksum:
            continue
        after = chosen[-1].index if chosen else -1
        same = [call for call in calls if call.checksum == end.checksum and call.index > after] or [end]
        maker = same[0]
        holders = [call for call in same if after < call.start <= maker.index]
        chosen.append(holders[-1] if holders else maker)
    return chosen


def _repeated_blocks(maps: list[Call]) -> list[Call]:
    """The run of sibling modules of one type that does most of the work."""
    runs = defaultdict(list)
    for call in maps:
        if call.start < call.index:
            runs[call.layer.module.rpartition(".")[0], type(call.module)].append(call)
    repeated = [run for run in runs.values() if len(run) > 1]
    return max(repeated, key=lambda run: sum(call.index - call.start + 1 for call in run), default=[])


def _between_weights(calls: Sequence[Call]) -> list[Call]:
    """What each linear or convolutional module hands to the next one, after its normalisation and activation."""
    starts = [call.start for call in calls if call.weighted]
    spans = [[call for call in calls if low <= call.index < high] for low, high in pairwise([*starts, math.inf])]
    return _named_well(calls, [span[-1] for span in spans if span])


def _spread(calls: list[Call]) -> list[Call]:
    count = min(len(calls), _MOST_MAPS)
    return [calls[(step + 1) * len(calls) // count - 1] for step in range(count)]


def _reaches_output(model: nn.Module, trace: Trace, layer: Layer, example: Tensor) -> bool:
    if not layer.prefix:
        return True
    network = Network(model, Outline.of(trace, [layer]))
    run = network.run(example[None], [], edit={layer.name: lambda rows: torch.full_like(rows, math.nan)})
    return bool(run.logits.isnan().any())
