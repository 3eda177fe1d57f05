"""Settling how a fit's inputs were made, so that later images are made the same way and all are shown naturally."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pyig.network.images import Reader
from pyig.network.look import Look, find_look, levels_of
from pyig.network.sources import Folder, Source, dataset_transform

_VALUES = 1 << 23  # of the inputs that are looked at
_TRIALS = 24  # so that a transform which flips a coin is all but sure to show it


def settle(
    data: Any, source: Source, example: Tensor, axes: tuple[int, ...], reader: Reader, given: bool
) -> tuple[Look, Reader]:
    """The inputs' look, and the reader for later images. `given` says that the user gave `reader` its transform.

    Otherwise a Dataset's own transform overrules the model's configuration. Where that one augments, the
    configuration serves only if it scales colours in the same way.
    """
    count = 1 if isinstance(source, Folder) else min(max(_VALUES // example.numel(), 2), 256)
    size = source.size if source.repeatable else min(count, source.size)
    ids = torch.linspace(0, size - 1, count, dtype=torch.float64).long().unique()
    inputs = torch.cat([example[None], *(batch.inputs for batch in source.batches([ids]) if batch)])
    look = find_look(inputs, axes)
    if look.kind != "image":
        return look, reader
    own = Reader(dataset_transform(data), reader.grey or len(look.black) == 1)
    of_dataset, of_reader = (_tried(levels_of, look, candidate) for candidate in (own, reader))
    if of_dataset or (of_reader and (given or isinstance(source, Folder))):
        look = look.between(of_dataset or of_reader)
    elif of_reader and inputs.min() < 0 and look.between(of_reader).holds(inputs):
        look = look.between(of_reader)
    if given or own.transform is None:
        return look, reader
    if _tried(_always_gives, example.shape, own):
        return look, own
    agree = of_reader and (not of_dataset or torch.allclose(torch.tensor(of_dataset), torch.tensor(of_reader)))
    return look, reader if agree else Reader(None)


def _tried(probe: Callable[[Any, Reader], Any], argument: Any, reader: Reader) -> Any:
    try:
        return probe(argument, reader)
    except Exception:  # a transform that was not meant for pictures may fail in any way
        return None


def _always_gives(shape: torch.Size, reader: Reader) -> bool:
    noise = torch.randint(256, (64, 80, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    inputs = (reader(Image.fromarray(noise.numpy())) for _ in range(_TRIALS))
    return all(one.shape == shape and torch.equal(one, other) for one, other in pairwise(inputs))
