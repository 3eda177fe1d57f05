"""Keeping a long fit's progress on disk, so that an interrupted run goes on where it stopped."""

import os
import time
import warnings
from pathlib import Path
from typing import Any

from pyig import store
from pyig.atlas import storage
from pyig.atlas.passes import from_all, team

_LEAST_SECONDS = 5
_TIME_SHARE = 1 / 40  # spent on writing, at most


class Checkpoint:
    """One file for each process. `job` tells this fit from others: a file from another job is written over."""

    def __init__(self, path: str | os.PathLike[str] | None, job: str) -> None:
        rank, size = team()
        self.path = None if path is None else Path(f"{os.fspath(path)}.{rank}" if rank else path)
        self.job = f"{job} {rank}/{size}"
        self._next = 0.0

    def read(self) -> dict[str, Any] | None:
        """What an earlier run of this job left, if it left something for every process."""
        parts = None
        if self.path:
            store.check_writable(self.path)
        if self.path and self.path.exists():
            stored = store.read(self.path)
            if stored.kind != "checkpoint":
                raise FileExistsError(f"{self.path} exists, and is no checkpoint. Move it, or choose another name.")
            parts = storage.unpack(stored, self.path)
        if all(list(from_all(parts is not None and parts["job"] == self.job))):
            return parts
        if parts is not None:
            warnings.warn(
                f"{self.path} is from a fit with other data, weights, settings or processes. This fit starts anew, and "
                "replaces it once its words are fitted.",
                stacklevel=4,
            )
        return None

    @property
    def due(self) -> bool:
        return self.path is not None and time.monotonic() >= self._next

    def write(self, **parts: Any) -> None:
        assert self.path is not None
        start = time.monotonic()
        storage.write(self.path, "checkpoint", {"job": self.job, **parts}, overwrite=True)
        self._next = time.monotonic() + max(_LEAST_SECONDS, (time.monotonic() - start) / _TIME_SHARE)

    def remove(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
