"""The model and the data that an atlas describes. It may have them at hand, know where they were, or lack them."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pyig.network import hooks
from pyig.network.images import Reader, Transform
from pyig.network.network import Network, Outline
from pyig.network.sources import Source, open_source
from pyig.network.zoo import Loaded, Recipe, configured

_SIGNED_VALUES = 16  # of each tensor
_WITHOUT = "Class graphs by likelihood (rank='likelihood', --rank likelihood) need neither model nor images."


@dataclass(frozen=True)
class Origin:
    """What an atlas remembers of its model and data."""

    outline: Outline
    signature: Tensor  # a few of each tensor's weights
    precision: float  # of those weights
    recipe: Recipe | None
    own_transform: bool  # whether inputs were prepared otherwise than the model's configuration says
    folder: str | None
    fingerprint: str  # of the data
    skipped: dict[str, str]  # files, each with the reason
    notes: tuple[str, ...]
    grey: bool = False  # whether pictures are made grey before the transform


def signature(model: nn.Module) -> tuple[Tensor, float]:
    """Evenly spaced values from each of a model's weights and running statistics, and their relative precision."""
    tensors = [t.detach() for t in hooks.unwrap(model).state_dict().values() if isinstance(t, Tensor)]
    tensors = [t for t in tensors if t.is_floating_point() and t.numel()]
    spaced = (t.flatten()[:: -(-t.numel() // _SIGNED_VALUES)].float() for t in tensors)
    precision = max((torch.finfo(t.dtype).eps for t in tensors), default=0.0)
    return torch.cat([torch.empty(0), *(values.cpu() for values in spaced)]), precision


class Subject:
    """Makes the network, the image reader and the data on first use, from what was given or is remembered."""

    def __init__(
        self,
        origin: Origin,
        model: nn.Module | Recipe | None,
        data: Any,
        transform: Transform | None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.origin, self.model, self.transform, self.device = origin, model, transform, device
        self.data = origin.folder if data is None else data

    @property
    def has_data(self) -> bool:
        return os.path.isdir(self.data) if isinstance(self.data, str | os.PathLike) else self.data is not None

    @cached_property
    def _loaded(self) -> Loaded:
        if self.model is None:
            made = f" It came from {self.origin.recipe.name}, which is never run unasked." if self.origin.recipe else ""
            raise ValueError(
                f"This needs the model, and an atlas does not hold it.{made} Give it with pyig.load(path, model=...) "
                f"or --model. {_WITHOUT}"
            )
        if isinstance(self.model, Recipe) and self.model.weights and not os.path.isfile(self.model.weights):
            raise ValueError(
                f"This needs the model's weights, and there is no file {self.model.weights}. Give them with --weights, "
                f"or pyig.load(path, model=...). {_WITHOUT}"
            )
        return self.model.load(self.device) if isinstance(self.model, Recipe) else configured(self.model)

    @property
    def network(self) -> Network:
        """The network, checked each time: the user may have gone on training it."""
        model = self._loaded.model
        values, precision = signature(model)
        tolerance = max(precision, self.origin.precision)
        same = values.shape == self.origin.signature.shape and torch.allclose(
            values, self.origin.signature, rtol=tolerance, atol=1e-7, equal_nan=True
        )
        if not same or not {layer.module for layer in self.origin.outline.layers} <= hooks.named_modules(model).keys():
            fitted = f" It was fitted on {self.origin.recipe.name}." if self.origin.recipe else ""
            raise ValueError(
                f"The atlas belongs to another model: this one's weights or layers differ.{fitted} "
                "Give the model that it was fitted on, or fit a new atlas."
            )
        return Network(model, self.origin.outline)

    @cached_property
    def reader(self) -> Reader:
        configuration = None if self.origin.own_transform else self._loaded.transform
        return Reader(self.transform or configuration, self.origin.grey)

    @cached_property
    def source(self) -> Source:
        if not self.has_data:
            where = f" They were in {self.data}." if self.data is not None else ""
            raise ValueError(
                f"This needs the images, and an atlas holds only examples.{where} Give them with "
                f"pyig.load(path, data=...) or --data. {_WITHOUT}"
            )
        return open_source(self.data, self.reader)
