"""Running summaries of a stream, in bounded memory.

Each has a `state` of plain tensors that another of its kind can `merge`. That one step serves both resuming from a
checkpoint and joining the shards of several processes.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

State = dict[str, Tensor]

_FEWEST_CELLS = 256
_ENTRY = np.dtype([("cell", np.int32), ("count", np.int64)])


class Sum:
    """A dense table of counts."""

    def __init__(self, *shape: int) -> None:
        self.total = torch.zeros(shape, dtype=torch.int64)

    def state(self) -> State:
        return {"total": self.total}

    def merge(self, state: State) -> None:
        self.total += state["total"]


class Best:
    """For each key, the few items with the highest scores. An item is a tensor, and -1 fills the empty places."""

    def __init__(self, n_keys: int, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.scores = torch.full((n_keys, count), -math.inf, dtype=torch.float64)
        self.items = torch.full((n_keys, count, *shape), -1, dtype=dtype)

    def offer(self, keys: Tensor, scores: Tensor, items: Callable[[Tensor], Tensor]) -> None:
        """Offer (n,) candidates. `items` makes the items of those that get in, from their indices."""
        offers = (scores > self.scores.amin(1)[keys]).nonzero()[:, 0]
        offers = offers[scores[offers].argsort(descending=True, stable=True)]
        keys, order = keys[offers].sort(stable=True)
        rank = torch.arange(len(keys)) - torch.searchsorted(keys, keys)
        few = rank < self.scores.shape[1]
        offers, keys, rank = offers[order][few], keys[few], rank[few]
        # A key's best offer contests its worst place, its second best the second worst, and so on.
        contested, row = keys.unique_consecutive(return_inverse=True)
        places = self.scores[contested].argsort(dim=1, stable=True)[row, rank]
        wins = scores[offers] > self.scores[keys, places]
        offers, keys, places = offers[wins], keys[wins], places[wins]
        self.scores[keys, places] = scores[offers]
        self.items[keys, places] = items(offers).to(self.items.dtype)

    def ranked(self) -> Tensor:
        """Each key's items, the best first."""
        order = self.scores.argsort(dim=1, descending=True, stable=True)
        return self.items[torch.arange(len(order))[:, None], order]

    def state(self) -> State:
        keys, places = self.scores.isfinite().nonzero().T
        return {"keys": keys, "scores": self.scores[keys, places], "items": self.items[keys, places]}

    def merge(self, state: State) -> None:
        self.offer(state["keys"], state["scores"], state["items"].__getitem__)


class KeyedSums:
    """A sum of rows for each key that occurs, for the first `limit` keys."""

    def __init__(self, width: int, limit: int) -> None:
        self.limit = limit
        self.rows: dict[int, int] = {}
        self.sums = torch.zeros(0, width, dtype=torch.float64)

    def add(self, keys: Tensor, values: Tensor) -> None:
        distinct, inverse = keys.unique(return_inverse=True)
        for key in distinct.tolist():
            if len(self.rows) < self.limit:
                self.rows.setdefault(key, len(self.rows))
        if len(self.rows) > len(self.sums):
            more = min(2 * len(self.rows), self.limit) - len(self.sums)
            self.sums = torch.cat([self.sums, self.sums.new_zeros(more, self.sums.shape[1])])
        rows = torch.tensor([self.rows.get(key, -1) for key in distinct.tolist()], dtype=torch.int64)[inverse]
        kept = slice(None) if (rows >= 0).all() else rows >= 0
        self.sums.index_add_(0, rows[kept], values[kept].double())

    def state(self) -> State:
        keys, rows = torch.tensor(list(self.rows), dtype=torch.int64).sort()
        return {"keys": keys, "sums": self.sums[rows]}

    def merge(self, state: State) -> None:
        self.add(state["keys"], state["sums"])


class ClassCounts:
    """A sparse table of counts for each class: exact while all of them together have at most `budget` entries.

    Past that, the fullest tables are thinned. Each count under a threshold is rounded at random to 0 or to the
    threshold, so that its expectation stays as it was. The large counts, which decide a graph, are left alone.
    """

    def __init__(self, n_classes: int, shape: tuple[int, int], budget: int) -> None:
        self.shape, self.budget = shape, budget
        # Bytes, not arrays: their small headers would pin the dense tables' freed blocks, and the heap would grow by
        # gigabytes.
        self.tables = [b""] * n_classes
        self.exact = torch.ones(n_classes, dtype=torch.bool)
        self.entries = 0
        self.most = math.prod(shape)  # entries of one class

    def add(self, target: int, counts: np.ndarray) -> None:
        """Add a dense table, which is used up."""
        counts, old = counts.reshape(-1), np.frombuffer(self.tables[target], _ENTRY)
        counts[old["cell"]] += old["count"]
        cells = np.flatnonzero(counts > 0)
        self._keep(target, cells, counts[cells])
        while self.entries > self.budget and self.most > _FEWEST_CELLS:
            self.most = min(self.most, max(map(len, self.tables)) // _ENTRY.itemsize) * 7 // 8
            for other, table in enumerate(self.tables):
                if len(old := np.frombuffer(table, _ENTRY)) > self.most:
                    self._keep(other, old["cell"], old["count"].copy())

    def _keep(self, target: int, cells: np.ndarray, counts: np.ndarray) -> None:
        if len(cells) > self.most:
            threshold, room = 1, self.most * 7 // 8
            while (needed := -(-int(np.minimum(counts, threshold).sum()) // room)) > threshold:
                threshold = needed
            kept = np.random.default_rng([target, counts.sum()]).integers(threshold, size=len(counts)) < counts
            cells, counts = cells[kept], np.maximum(counts[kept], threshold)
            self.exact[target] = False
        table = np.empty(len(cells), _ENTRY)
        table["cell"], table["count"] = cells, counts
        self.entries += len(table) - len(self.tables[target]) // _ENTRY.itemsize
        self.tables[target] = table.tobytes()

    def state(self) -> State:
        entries = np.frombuffer(b"".join(self.tables), _ENTRY)
        return {
            "ends": torch.tensor([len(table) // _ENTRY.itemsize for table in self.tables]).cumsum(0),
            "cells": torch.from_numpy(entries["cell"].copy()),
            "values": torch.from_numpy(entries["count"].copy()),
            "exact": self.exact,
            "most": torch.tensor(self.most),
        }

    def merge(self, state: State) -> None:
        self.exact &= state["exact"]
        self.most = min(self.most, int(state["most"]))
        parts = (np.split(state[name].numpy(), state["ends"][:-1].tolist()) for name in ("cells", "values"))
        for target, (cells, values) in enumerate(zip(*parts, strict=True)):
            if len(cells):
                counts = np.zeros(math.prod(self.shape), np.int64)
                counts[cells] = values
                self.add(target, counts)


class Pictures:
    """Encoded inputs by their place in the data, each with its predicted and true class."""

    def __init__(self) -> None:
        self.held: dict[int, tuple[int, int, bytes]] = {}

    def keep_only(self, ids: set[int]) -> None:
        for stale in self.held.keys() - ids:
            del self.held[stale]

    def state(self) -> State:
        held = sorted(self.held.items())
        rows = [(index, prediction, label, len(data)) for index, (prediction, label, data) in held]
        ids, predictions, labels, sizes = torch.tensor(rows, dtype=torch.int64).reshape(-1, 4).T
        joined = bytearray().join(data for _, (_, _, data) in held)
        data = torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0, dtype=torch.uint8)
        return {"ids": ids, "predictions": predictions, "labels": labels, "ends": sizes.cumsum(0), "data": data}

    def merge(self, state: State) -> None:
        columns = (state[name].tolist() for name in ("ids", "predictions", "labels"))
        for index, prediction, label, data in zip(*columns, state["data"].tensor_split(state["ends"]), strict=False):
            self.held[index] = prediction, label, data.numpy().tobytes()
