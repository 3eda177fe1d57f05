"""Passing over data with a progress bar, in one process or shared among those of `torchrun`."""

import atexit
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from tqdm.auto import tqdm

from pyig.network.classes import Labelling
from pyig.network.network import Run
from pyig.network.sources import NOT_AN_IMAGE, Batch, Source

T = TypeVar("T")


def team() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def join_team() -> None:
    """Connect to the other processes, if `torchrun` started several and the program has not done so."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ and not distributed.is_initialized():
        distributed.init_process_group("gloo")
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)


def from_rank(rank: int, value: T | None) -> T:
    """One process's value, in all of them."""
    box: list[Any] = [value]
    if team()[1] > 1:
        distributed.broadcast_object_list(box, rank)
    return box[0]


def from_all(value: T) -> Iterator[T]:
    """Each process's value in turn, so that only one other is held at a time."""
    return (from_rank(rank, value) for rank in range(team()[1]))


def progress(description: str, total: int, unit: str, initial: int = 0) -> tqdm:
    """A bar with the time left. It appears once a step has taken a second, and writes seldom to a log."""
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 5
    options = {"delay": 1, "mininterval": interval, "smoothing": 0.1, "disable": team()[0] > 0}
    return tqdm(desc=description, total=total, unit=unit, initial=initial, **options)


def passing(
    source: Source, groups: Sequence[Tensor], labelling: Labelling, description: str, after: int = -1
) -> Iterator[Batch]:
    """The readable batches, labelled with the model's classes, from the first group that lies beyond place `after`."""
    left = [ids for ids in groups if len(ids) and ids[0] > after]
    total = sum(map(len, groups))
    with progress(description, total, " inputs", total - sum(map(len, left))) as bar:
        for ids, batch in zip(left, source.batches(left), strict=True):
            if batch:
                yield batch._replace(labels=labelling(batch.labels))
            bar.update(len(ids))


def check_finite(source: Source, batch: Batch, run: Run) -> None:
    """Name the first input of a batch for which the network gives NaN or infinity."""
    sums = torch.stack([values.flatten(1).sum(1) for values in (*run.maps.values(), run.logits)])
    finite = sums.isfinite().all(0)
    if not finite.all():
        place = int(batch.ids[int(finite.int().argmin())])
        raise ValueError(
            f"The network gives NaN or infinity for {source.name(place) or f'input {place}'}. "
            "Check that input, and the model's weights and precision."
        )


def skipped_note(skipped: Mapping[str, str], most: int = 20) -> str | None:
    """Lists the files that could not be read."""
    if not skipped:
        return None
    listed = sorted(skipped.items(), key=lambda item: (item[1] == NOT_AN_IMAGE, item))
    lines = [f"  {name}: {reason}" for name, reason in listed[:most]]
    if len(skipped) > most:
        lines.append(f"  and {len(skipped) - most:,} more")
    return "\n".join([f"Skipped {len(skipped):,} {'file' if len(skipped) == 1 else 'files'}:", *lines])
