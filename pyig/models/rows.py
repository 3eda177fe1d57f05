"""Users' data as batches of tensors, whether it is in memory, memory-mapped or streamed. Nothing is copied whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.utils import check_array
from torch import Tensor

from pyig.models.transfer import send
from pyig.ops import checks

Array = np.ndarray | Tensor
_FEW_ROWS, _JOINED_ROWS = 500, 4096  # a call on fewer costs more than copying them into a larger batch does


class Batch(NamedTuple):
    layers: list[Tensor]
    weight: Tensor | None


def as_matrix(x: Any, name: str) -> Array:
    """Leave tensors and real arrays as they are, and let scikit-learn read, or refuse, anything else."""
    if isinstance(x, Tensor):
        x = x.detach()
        checks.check_shape(name, x, ("N", "D"))
        if x.shape[1] == 0:
            raise ValueError(f"{name} has no columns.")
        return x
    if np.ma.is_masked(x):
        raise ValueError(f"{name} has masked entries, which pyig cannot leave out. Drop or fill them.")
    if isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[1] and x.dtype.kind in "biuf":
        return np.asarray(x)
    return check_array(x, ensure_all_finite=False, input_name=name)


def as_tensor(x: Array) -> Tensor:
    """View a block of rows as a tensor, copying only what torch cannot address."""
    if isinstance(x, Tensor):
        return x
    if x.dtype.itemsize > 8 or not x.dtype.isnative or not x.flags.aligned:
        x = x.astype(np.float64)
    elif any(stride < 0 or stride % x.itemsize for stride in x.strides):
        x = x.copy()
    return torch.from_numpy(x) if x.flags.writeable else torch.from_dlpack(x)


def _is_stream(data: Any, layered: bool) -> bool:
    if hasattr(data, "__array__") or issparse(data) or isinstance(data, str) or not isinstance(data, Iterable):
        return False
    if not isinstance(data, list | tuple):
        return True
    depth, first = 0, data
    while isinstance(first, list | tuple) and first:
        depth, first = depth + 1, first[0]
    return depth + getattr(first, "ndim", 0) > 2 + layered


def prime_from(least: int) -> int:
    """A stride for taking every n-th row. A prime cannot fall in step with data that repeats its classes in a cycle."""
    return next(n for n in count(max(1, least)) if all(n % d for d in range(2, int(n**0.5) + 1)))


class Rows:
    """One matrix per layer, with the same rows, or a source of batches of those.

    With `layered`, the data (or each batch) is a list of matrices. Without, it is one, or (matrix, labels).
    """

    def __init__(self, data: Any, layered: bool, sample_weight: Any = None, device: Any = None) -> None:
        self._layered, self._streamed = layered, _is_stream(data, layered)
        if self._streamed and isinstance(data, Iterator):
            raise TypeError(
                "X can be read only once. Pass an array, or a source that starts again for each pass "
                "(a list or a DataLoader), or call partial_fit on each batch."
            )
        self._data = data if self._streamed else self._matrices(data)
        first = next(self._blocks(), None)
        if first is None:
            raise ValueError("X has no batches.")
        self.widths = [x.shape[1] for x in first]
        self.home = first[0].device if isinstance(first[0], Tensor) else None  # None for NumPy
        self.device = torch.empty(0, device=device).device if device else self.home or torch.device("cpu")
        self.size = None if self._streamed else len(first[0])  # rows of any weight; None for a stream
        self._weight = None if sample_weight is None else self._checked_weight(sample_weight)

    def _name(self, layer: int) -> str:
        return f"X[{layer}]" if self._layered else "X"

    def _matrices(self, data: Any) -> list[Array]:
        if self._layered and not (isinstance(data, list | tuple) and data):
            raise TypeError(f"X must be a list with one (N, D) matrix for each layer, not {type(data).__name__}.")
        if self._streamed and not self._layered and isinstance(data, list | tuple) and np.ndim(data[0]) == 2:
            data = data[0]
        matrices = [as_matrix(x, self._name(i)) for i, x in enumerate(data if self._layered else [data])]
        if len({len(x) for x in matrices}) > 1:
            raise ValueError(f"Every layer must have the same rows, but they have {[len(x) for x in matrices]}.")
        return matrices

    def _checked_weight(self, sample_weight: Any) -> Tensor:
        if self.size is None:
            raise ValueError("sample_weight needs X as an array. With batches, pass it to partial_fit.")
        if not isinstance(sample_weight, Tensor):
            sample_weight = torch.from_numpy(np.array(sample_weight, dtype=np.float64))
        weight = sample_weight.detach().to("cpu", torch.float64)
        weight = weight.expand(self.size) if weight.ndim == 0 else weight
        checks.check_shape("sample_weight", weight, (self.size,))
        checks.check_weights("sample_weight", weight)
        return weight

    def _blocks(self) -> Iterator[list[Array]]:
        if not self._streamed:
            yield self._data
            return
        for index, block in enumerate(map(self._matrices, self._data)):
            widths = [x.shape[1] for x in block]
            if widths != getattr(self, "widths", widths):
                raise ValueError(f"Batch {index} of X has widths {widths}, but the first has {self.widths}.")
            yield block

    def _cut(self, block: list[Array], rows: slice | np.ndarray) -> Batch:
        weight = None if self._weight is None else send(self._weight[rows], self.device)
        return Batch([send(as_tensor(x[rows]), self.device) for x in block], weight)

    def batches(self, most: int, first: int = 0, step: int = 1) -> Iterator[Batch]:
        """Rows `first::step` in order, at most `most` at a time. Empty data gives one empty batch."""
        pieces = (
            self._cut(block, slice(begin, begin + most * step, step))
            for block in self._blocks()
            for begin in range(first, max(first + 1, len(block[0])), most * step)
        )
        return _joined(pieces, min(most, _JOINED_ROWS)) if self._streamed else pieces

    def mixed_batches(self, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """A stream's own batches, or batches that each draw evenly on the whole of an array."""
        if self.size is None:
            yield from (self._cut(block, slice(None)) for block in self._blocks() if len(block[0]))
            return
        n = prime_from(self.size // size)
        for first in rng.permutation(n):
            yield self._cut(self._data, slice(first, None, n))

    def count(self) -> int:
        """The number of rows that have weight. A stream is read to find out."""
        if self._weight is not None:
            return int(self._weight.count_nonzero())
        return sum(len(block[0]) for block in self._blocks())

    def total_weight(self) -> float:
        return self.count() if self._weight is None else float(self._weight.sum())

    def scale_weights(self, factor: float) -> None:
        if self._weight is not None:
            self._weight = self._weight * factor

    def take(self, indices: np.ndarray) -> Batch:
        """Some of the rows that `count` counts, by their ascending indices."""
        if self._weight is not None:
            return self._cut(self._data, self._weight.nonzero()[:, 0].numpy()[indices])
        if len(indices) == self.size:
            return self._cut(self._data, slice(None))
        parts: list[Batch] = []
        begin = 0
        for block in self._blocks():
            low, high = np.searchsorted(indices, [begin, begin + len(block[0])])
            if high > low or not parts:
                parts.append(self._cut(block, indices[low:high] - begin))
            begin += len(block[0])
        return concatenate(parts)

    @contextmanager
    def explained(self, rectified: Sequence[bool]) -> Iterator[None]:
        """Replace a complaint about a batch by one that gives the place in the user's own data."""
        try:
            yield
        except ValueError:
            begin = 0
            for batch in self.batches(65_536):
                for layer, x in enumerate(batch.layers):
                    try:
                        checks.check_rows(x, rectified[layer], self._name(layer), begin)
                    except ValueError as located:
                        raise located from None
                begin += len(batch.layers[0])
            raise

    def give_back(self, result: Tensor) -> Any:
        """NumPy in, NumPy out; tensors in, tensors out on their device."""
        return result.cpu().numpy() if self.home is None else result.to(self.home)


def _joined(batches: Iterable[Batch], most: int) -> Iterator[Batch]:
    """Join small neighbours of one dtype, to at most `most` rows."""
    held, rows = list[Batch](), 0
    for batch in batches:
        n = len(batch.layers[0])
        unlike = held and any(a.dtype != b.dtype for a, b in zip(held[0].layers, batch.layers, strict=True))
        if held and (unlike or n >= _FEW_ROWS or rows + n > most):
            yield concatenate(held)
            held, rows = [], 0
        if n >= _FEW_ROWS:
            yield batch
        else:
            held.append(Batch([x.clone() for x in batch.layers], None))  # a source may fill one buffer again
            rows += n
    if held:
        yield concatenate(held)


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    weights = [batch.weight for batch in batches if batch.weight is not None]
    layers = [torch.cat(parts) for parts in zip(*(batch.layers for batch in batches), strict=True)]
    return Batch(layers, torch.cat(weights) if weights else None)
