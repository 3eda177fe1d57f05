"""The processes that fit one model together. Alone, every method gives back what it was given."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add
from typing import TypeVar

import torch
import torch.distributed as dist

from pyig.models.chain import Evidence

T = TypeVar("T")


class Ranks:
    def __init__(self, distributed: bool) -> None:
        if distributed and not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "distributed=True needs torch.distributed.init_process_group() first, as under torchrun."
            )
        self.together = distributed
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in order."""
        values = [value] * self.size
        if self.together:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise one rank's bad input on all of them, where they would otherwise wait for it."""
        failure = None
        try:
            yield
        except (ValueError, TypeError) as error:
            if not self.together:
                raise
            failure = str(error)
        for rank, message in enumerate(self.gather(failure)):
            if message is not None:
                raise ValueError(f"On rank {rank}: {message}")

    def merge(self, evidence: Evidence) -> Evidence:
        """Merge in the order of the ranks, so that each gets the same bits. Plain sums would cancel."""
        if not self.together:
            return evidence
        own = evidence.flatten()
        flat = torch.cat([tensor.flatten() for tensor in own])
        gathered = [torch.empty_like(flat) for _ in range(self.size)]
        dist.all_gather(gathered, flat)
        split = (zip(theirs.split([t.numel() for t in own]), own, strict=True) for theirs in gathered)
        return reduce(add, (Evidence.unflatten([part.view_as(t) for part, t in parts]) for parts in split))
