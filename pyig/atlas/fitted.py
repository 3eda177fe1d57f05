"""A fitted atlas's parts together, and the basic questions that need more than one of them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from pyig.atlas.subject import Subject
from pyig.atlas.vocabulary import Vocabulary
from pyig.graph.tables import OUTPUT, Tables
from pyig.network import fields
from pyig.network.classes import match
from pyig.network.geometry import Field
from pyig.network.images import as_tensor
from pyig.network.names import nearest
from pyig.network.network import Network, Run


class Reading(NamedTuple):
    """Per layer, (B, H, W) words and log-likelihoods, with the (B, M) logits."""

    words: dict[str, Tensor]
    log_likelihood: dict[str, Tensor]
    logits: Tensor


@dataclass(frozen=True)
class Fitted:
    """What the data showed, the estimators that give words, and the model and data themselves."""

    tables: Tables
    vocabulary: Vocabulary
    subject: Subject

    @property
    def layer_names(self) -> list[str]:
        return [layer.name for layer in self.tables.layers]

    @property
    def network(self) -> Network:
        return self.subject.network

    @property
    def has_model(self) -> bool:
        return self.subject.model is not None

    @property
    def has_data(self) -> bool:
        return self.subject.has_data

    def input(self, example: Any) -> Tensor:
        """One input on the CPU, from a file, a PIL image, or an array without a batch axis."""
        result = self.subject.reader(example)
        self.check_shape(result.shape, "One input, without a batch axis,")
        return result

    def check_shape(self, shape: torch.Size, what: str) -> None:
        if shape != self.tables.look.shape:
            raise ValueError(f"{what} must have the atlas's shape {self.tables.look.shape}, not {tuple(shape)}.")

    def words_of(self, maps: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.vocabulary.read(maps).words

    def read_run(self, run: Run) -> Reading:
        return Reading(*self.vocabulary.read(run.maps), run.logits.detach())

    def read(self, inputs: Tensor) -> Reading:
        return self.read_run(self.network.run(inputs))

    def words(self, inputs: Any) -> dict[str, Tensor]:
        """The words of a batch, or of a list of images, on the device that the batch is on."""
        if isinstance(inputs, str | os.PathLike | Image.Image):
            inputs = [inputs]
        batch = torch.stack([self.input(x) for x in inputs]) if isinstance(inputs, list | tuple) else as_tensor(inputs)
        if batch.ndim != len(self.tables.look.shape) + 1 or not len(batch):
            raise ValueError(
                f"`inputs` must be a batch of inputs like {self.tables.look.shape}, not {tuple(batch.shape)}."
            )
        network = self.network
        parts = [self.words_of(network.maps(part, network.layers)) for part in batch.split(network.batch_size)]
        words = {name: torch.cat([part[name] for part in parts]).to(batch.device) for name in self.layer_names}
        return {name: found.flatten() if name in self.vocabulary.dense else found for name, found in words.items()}

    def class_inputs(self, target: int, n: int, skip: int = 0) -> Tensor:
        """Up to `n` inputs that the network predicts as a class, after the first `skip`, in a fixed random order."""
        network, source = self.network, self.subject.source
        members = self.tables.members[target]
        # A loader may shuffle, and other data has other places: there the class must be looked for.
        if source.repeatable and source.fingerprint == self.subject.origin.fingerprint:
            ids = members[members >= 0][skip : skip + n].sort().values
            found = [batch.inputs for batch in source.batches([ids] if len(ids) else []) if batch]
        else:
            found = []
            for batch in source.batches(self._likely_first(target)):
                if batch:
                    self.check_shape(batch.inputs.shape[1:], "Each input of the data")
                    found.append(batch.inputs[network.run(batch.inputs, []).logits.argmax(1).cpu() == target])
                if sum(map(len, found)) >= skip + n:
                    break
            found = [torch.cat(found)[skip : skip + n]] if found else []
        if not found or not len(found[0]):
            raise ValueError(
                f"The data has no more images that are predicted as '{self.tables.class_names[target]}'. Give other "
                "images with pyig.load(path, data=...) or --data, or use rank='likelihood' (--rank likelihood)."
            )
        self.check_shape(found[0].shape[1:], "Each input of the data")
        return found[0]

    def _likely_first(self, target: int) -> list[Tensor]:
        source, size = self.subject.source, min(self.network.batch_size, 32)
        ids = torch.arange(source.size)
        if source.labels is None or not source.repeatable:
            return list(ids.split(size))
        own = match(source, self.tables.class_names)(source.labels) == target
        return [part for part in (*ids[own].split(size), *ids[~own].split(size)) if len(part)]

    def receptive_field(self, layer: str, within: str | None = None) -> Field:
        index = self._index(layer)
        if within is None:
            return self.tables.layers[index].field
        if (lower := self._index(within)) >= index:
            raise ValueError(f"`within` must be a layer below '{layer}', and '{within}' is not.")
        if lower + 1 == index:
            return self.tables.links[lower].field
        return fields.measure(self.network, self.tables.look, [layer], within)[0]

    def counts(self, upper: str) -> Tensor:
        names = self.layer_names
        index = len(names) if upper in (OUTPUT, "output") and upper not in names else self._index(upper)
        if index == 0:
            raise ValueError(f"'{upper}' is the lowest modelled layer, so no words lie below it.")
        return self.tables.links[index - 1].counts.clone()

    def _index(self, layer: str) -> int:
        names = self.layer_names
        if layer not in names:
            raise ValueError(f"The atlas has no layer '{layer}'. The nearest names are {nearest(str(layer), names)}.")
        return names.index(layer)
