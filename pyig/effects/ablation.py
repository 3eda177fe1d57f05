"""The ablation test: does the logit fall further without a graph's words than without as many other positions?"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import special
from torch import Tensor

from pyig.network.network import Network


@dataclass(frozen=True, eq=False)
class LayerAblation:
    """The test in one layer, with a value for each image."""

    layer: str
    drops: np.ndarray  # of the logit, when the words' positions are set to zero
    controls: np.ndarray  # the same, with the mask rolled by half the map's height and width
    shares: np.ndarray  # of the positions that are masked

    @property
    def drop(self) -> float:
        """The mean drop of the logit without the words."""
        return float(self.drops.mean())

    @property
    def control(self) -> float:
        """The mean drop without as many positions elsewhere."""
        return float(self.controls.mean())

    @property
    def masked(self) -> float:
        """The mean share of the positions that the words cover."""
        return float(self.shares.mean())


@dataclass(frozen=True, eq=False)
class Ablation:
    """The test in every layer that has positions, from the input up."""

    title: str
    n_images: int
    layers: list[LayerAblation]


def margin(values: np.ndarray) -> float:
    """Give half the width of the 95% interval of a mean, which one value does not have."""
    if len(values) < 2:
        return math.nan
    return float(special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values)))


def ablate(
    network: Network,
    batches: Iterable[Tensor],
    words_of: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
    chosen: Mapping[str, list[int]],
    target: int,
    versus: int | None,
) -> list[LayerAblation]:
    """Measure what the class's logit, or its lead over `versus`, loses without each layer's `chosen` words."""

    def lead(logits: Tensor) -> Tensor:
        return (logits[:, target] - (0 if versus is None else logits[:, versus])).cpu()

    measured: dict[str, list[Tensor]] = {layer: [] for layer in chosen}
    for inputs in batches:
        run = network.run(inputs, list(chosen))
        words = words_of(run.maps)
        for layer, kept in chosen.items():
            mask = torch.isin(words[layer].cpu(), torch.tensor(kept, dtype=torch.int64))
            rolled = mask.roll((mask.shape[1] // 2, mask.shape[2] // 2), (1, 2))
            after = [network.run(inputs, [layer], edit={layer: partial(_zeroed, m)}).logits for m in (mask, rolled)]
            drops = [lead(run.logits) - lead(logits) for logits in after]
            measured[layer].append(torch.stack([*drops, mask.float().mean((1, 2))]))
    return [LayerAblation(layer, *torch.cat(parts, 1).double().numpy()) for layer, parts in measured.items()]


def _zeroed(mask: Tensor, columns: Tensor) -> Tensor:
    return columns.masked_fill(mask.to(columns.device)[..., None], 0)
