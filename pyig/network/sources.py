"""Data of every kind behind one face: a known number of inputs, any of which can be read by its place."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from pyig.network.images import FORMATS, Reader, UnreadableImage, as_tensor

NOT_AN_IMAGE = "its name is not that of an image"

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_INPUT_KEYS = ("pixel_values", "image", "img", "input", "inputs", "x")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_HELD_BYTES = 2 << 30  # of data that can be read only once
_MOST_DECODERS = 16


class Batch(NamedTuple):
    """Inputs with their places in the data, and labels in the data's own numbering, -1 for none."""

    ids: Tensor
    inputs: Tensor
    labels: Tensor


class Source(ABC):
    """`classes` names the data's labels, and `labels` lists them all, where the data says so beforehand."""

    size: int
    classes: list[str] | None = None
    labels: Tensor | None = None
    repeatable = True  # whether a place is the same input each time

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}  # unreadable files, each with the reason

    @abstractmethod
    def _read(self, groups: Sequence[Tensor]) -> Iterator[Batch | None]: ...

    def batches(self, groups: Sequence[Tensor]) -> Iterator[Batch | None]:
        """One batch for each group of ascending places, or None if none of it is readable. Reading runs ahead."""
        reading = self._read(groups)
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(next, reading, None)
            for _ in groups:
                batch = ahead.result()
                ahead = pool.submit(next, reading, None)
                yield batch

    def first(self) -> Tensor:
        """The first readable input."""
        for index in range(self.size):
            if batch := next(self._read([torch.tensor([index])])):
                return batch.inputs[0]
        reasons = "".join(f" {name}: {reason}." for name, reason in list(self.skipped.items())[:3])
        raise ValueError(f"The data holds no readable input.{reasons}")

    def name(self, index: int) -> str | None:
        """The file that an input came from, if that is known."""
        return None

    @cached_property
    def fingerprint(self) -> str:
        """Tells this data, in this order, from other data."""
        digest = hashlib.sha256(str(self.size).encode())
        for part in self._marks():
            digest.update(part)
        return digest.hexdigest()

    def _marks(self) -> Iterator[bytes]:
        if self.repeatable:
            for batch in filter(None, self._read([torch.arange(0, self.size, -(-self.size // 8))])):
                yield batch.inputs.double().numpy().tobytes() + batch.labels.numpy().tobytes()


class Folder(Source):
    """Image files at any depth. The first level of subfolders names their classes."""

    def __init__(self, root: Path, reader: Reader) -> None:
        super().__init__()
        if not root.is_dir():
            raise FileNotFoundError(f"There is no folder {root}. The data must be a folder of images.")
        self.root, self.reader = root, reader
        self.where = os.path.abspath(root)  # the working directory may change
        extensions = {end for end, kind in Image.registered_extensions().items() if kind in FORMATS}
        self.files = []
        for file in _walk(root, "", (root.resolve(),)):
            if os.path.splitext(file)[1].lower() in extensions:
                self.files.append(file)
            else:
                self.skipped[file] = NOT_AN_IMAGE
        if not self.files:
            raise ValueError(f"There are no images in {root}. The formats that are read: {', '.join(FORMATS)}.")
        self.size = len(self.files)
        self.classes = sorted({file.partition("/")[0] for file in self.files if "/" in file})
        order = {name: index for index, name in enumerate(self.classes)}
        self.labels = torch.tensor([order.get(file.partition("/")[0], -1) for file in self.files])

    def name(self, index: int) -> str:
        return str(self.root / self.files[index])

    def _marks(self) -> Iterator[bytes]:
        for file in self.files:
            path = os.path.join(self.where, file)
            yield os.fsencode(f"{file}/{os.path.getsize(path) if os.path.exists(path) else -1}/")

    def _decode(self, index: int) -> Tensor | None:
        try:
            return self.reader(os.path.join(self.where, self.files[index]))
        except UnreadableImage as error:
            self.skipped[self.files[index]] = error.reason
            return None

    def _read(self, groups: Sequence[Tensor]) -> Iterator[Batch | None]:
        assert self.labels is not None
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_DECODERS)) as pool:
            for group in groups:
                ids = group.tolist()
                read = {i: x for i, x in zip(ids, pool.map(self._decode, ids), strict=True) if x is not None}
                kept = torch.tensor(list(read), dtype=torch.int64)
                yield Batch(kept, _stacked(list(read.values())), self.labels[kept]) if read else None


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Relative names of files in sorted order, following links, without hidden files and system clutter."""
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if not entry.is_dir():
            yield prefix + entry.name
        elif (target := Path(entry).resolve()) not in above:
            yield from _walk(target, f"{prefix}{entry.name}/", (*above, target))


class Arrays(Source):
    """Inputs along the first axis of a tensor or an array, which may be memory-mapped."""

    def __init__(self, inputs: Any, labels: Any = None) -> None:
        super().__init__()
        self.inputs, self.size = inputs, len(inputs)
        if labels is not None and self.size and isinstance(next(iter(labels)), str):
            names, labels = np.unique(labels, return_inverse=True)
            self.classes = names.tolist()
        self.labels = _labels(labels, self.size)

    def _read(self, groups: Sequence[Tensor]) -> Iterator[Batch]:
        assert self.labels is not None
        for ids in groups:
            yield Batch(ids, as_tensor(self.inputs[ids.numpy()]).cpu(), self.labels[ids])


class Indexed(Source):
    """A Dataset or a list, or what a DataLoader draws from one: each input once, in the dataset's order."""

    def __init__(self, data: Any, reader: Reader) -> None:
        super().__init__()
        self.reader = reader
        self.loader = data if isinstance(data, DataLoader) else None
        self.dataset = data if self.loader is None else data.dataset
        if self.loader is not None and not isinstance(data.sampler, DistributedSampler):
            with torch.random.fork_rng([]):
                drawn = torch.tensor(sorted({int(index) for index in data.sampler}), dtype=torch.int64)
            self.dataset = self.dataset if len(drawn) == len(self.dataset) else Subset(self.dataset, drawn.tolist())
        self.size = len(self.dataset)
        self.base, self.places = self.dataset, torch.arange(self.size)
        while isinstance(self.base, Subset):
            self.base, self.places = self.base.dataset, torch.as_tensor(self.base.indices)[self.places]
        self.classes = _classes(self.base)
        targets = getattr(self.base, "targets", None)
        if self.classes and targets is not None and len(targets) == len(self.base):
            self.labels = _labels(targets, len(targets))[self.places]

    def name(self, index: int) -> str | None:
        items = self.base if isinstance(self.base, list) else getattr(self.base, "samples", None)
        file = _split(items[self.places[index]])[0] if isinstance(items, list) else None
        return str(file) if isinstance(file, str | os.PathLike) else None

    def _collate(self, items: list[Any]) -> tuple[Tensor, Any]:
        inputs, labels = zip(*map(_split, items), strict=True)
        known = None if labels[0] is None else torch.stack([_numbers(label) for label in labels])
        return _stacked([self.reader(example) for example in inputs]), known

    def _read(self, groups: Sequence[Tensor]) -> Iterator[Batch]:
        theirs = self.loader
        loader = DataLoader(
            self.dataset,
            batch_sampler=(ids.tolist() for ids in groups),
            collate_fn=self._collate if theirs is None else theirs.collate_fn,
            num_workers=0 if theirs is None else min(theirs.num_workers, len(groups) - 1),
            worker_init_fn=None if theirs is None else theirs.worker_init_fn,
            generator=torch.Generator().manual_seed(0),
        )
        for ids, (inputs, labels) in zip(groups, map(_batch, loader), strict=False):
            yield Batch(ids, inputs, labels)


class Stream(Source):
    """Batches that can be read again from the start, but not by index."""

    repeatable = False

    def __init__(self, data: Iterable[Any]) -> None:
        super().__init__()
        self.data = data
        self.classes = _classes(getattr(data, "dataset", data))
        with torch.random.fork_rng([]):
            self.labels = torch.cat([torch.empty(0, dtype=torch.int64), *(_batch(batch)[1] for batch in data)])
        self.size = len(self.labels)

    def _read(self, groups: Sequence[Tensor]) -> Iterator[Batch]:
        stream, start = map(_batch, self.data), 0
        held: deque[Batch] = deque()
        for ids in groups:
            while start <= ids[-1]:
                inputs, labels = next(stream, (None, None))
                if inputs is None or labels is None:
                    raise ValueError(
                        f"The data gave {self.size} inputs, and only {start} when it was read again. It is read more "
                        "than once, so pass a Dataset, or iter(data) to have it held in memory."
                    )
                if start + len(inputs) > ids[0]:
                    held.append(Batch(torch.arange(start, start + len(inputs)), inputs, labels))
                start += len(inputs)
            parts = [[part[torch.isin(batch.ids, ids)] for part in batch] for batch in held]
            while held and held[0].ids[-1] <= ids[-1]:
                held.popleft()
            yield Batch(*(torch.cat(column) for column in zip(*parts, strict=True)))


def open_source(data: Any, reader: Reader) -> Source:
    """Wrap a folder, a Dataset, a DataLoader or other iterable of batches, an array, or (inputs, labels)."""
    if isinstance(data, str | os.PathLike):
        return Folder(Path(data), reader)
    if isinstance(data, Tensor | np.ndarray):
        return Arrays(data)
    if isinstance(data, tuple | list) and len(data) == 2 and (isinstance(data, tuple) or _is_labelling(*data)):
        if data[1] is not None and len(data[0]) != len(data[1]):
            raise ValueError(f"There are {len(data[0])} inputs but {len(data[1])} labels.")
        return (
            Arrays(*data) if isinstance(data[0], Tensor | np.ndarray) else Indexed([*zip(*data, strict=True)], reader)
        )
    if isinstance(data, IterableDataset):
        return Stream(DataLoader(data, 32, collate_fn=Indexed([], reader)._collate))
    if isinstance(data, DataLoader):
        plain = type(data).__iter__ is DataLoader.__iter__ and data.batch_size is not None
        return Indexed(data, reader) if plain and not isinstance(data.dataset, IterableDataset) else Stream(data)
    if isinstance(data, Iterator):
        return Stream(_held(data))
    if isinstance(data, list) and data and _is_batch(data[0]):
        return Stream(data)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, Mapping):
        return Indexed(data, reader)
    if isinstance(data, Iterable) and not isinstance(data, Mapping):
        return Stream(data)
    raise TypeError(
        f"The data must be a folder, Dataset, DataLoader, tensor or (inputs, labels), not a {type(data).__name__}."
    )


def dataset_transform(data: Any) -> Callable[[Any], Any] | None:
    """The `transform` of a Dataset, or of the one inside a DataLoader or a Subset."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    transform = getattr(data, "transform", None)
    return transform if callable(transform) else None


def _is_labelling(inputs: Any, labels: Any) -> bool:
    if not isinstance(inputs, Tensor | np.ndarray) or isinstance(labels, tuple):
        return False
    return np.shape(labels)[:1] == inputs.shape[:1] and np.ndim(labels) < inputs.ndim


def _is_batch(item: Any) -> bool:
    inputs, labels = _split(item)
    return getattr(inputs, "ndim", 0) == 4 or (labels is not None and _is_labelling(inputs, labels))


def _held(batches: Iterator[Any]) -> list[tuple[Tensor, Tensor]]:
    held, size = [], 0
    for inputs, labels in map(_batch, batches):
        held.append((inputs.clone(), labels.clone()))  # a loader may fill the same buffer again
        if (size := size + inputs.nbytes) > _HELD_BYTES:
            raise ValueError(
                f"The data can be read only once, and is more than the {_HELD_BYTES >> 30} GB that is held in memory. "
                "Pass the DataLoader or Dataset itself."
            )
    return held


def _classes(dataset: Any) -> list[str] | None:
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    if not isinstance(names, Iterable) or getattr(dataset, "target_transform", None):
        return None
    return [str(name[0] if isinstance(name, tuple) else name) for name in names]


def _split(item: Any) -> tuple[Any, Any]:
    """The input and the label, or None, of one item or one batch."""
    if isinstance(item, Mapping):
        key = next((key for key in _INPUT_KEYS if key in item), None)
        if key is None:
            raise ValueError(f"The data's items have the keys {list(item)}; the input must be one of {_INPUT_KEYS}.")
        return item[key], next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _batch(batch: Any) -> tuple[Tensor, Tensor]:
    inputs, labels = _split(batch)
    if not isinstance(inputs, Tensor | np.ndarray) or inputs.ndim < 2:
        raise TypeError("A loader must give batches of inputs, as tensors. Pass single inputs as a list or a Dataset.")
    return as_tensor(inputs).cpu(), _labels(labels, len(inputs))


def _numbers(labels: Any) -> Tensor:
    try:
        return as_tensor(labels).cpu()
    except (TypeError, ValueError):
        raise TypeError(f"Labels must be class indices, but the data gives {str(labels)[:60]}.") from None


def _labels(labels: Any, count: int) -> Tensor:
    """Class indices, from indices of any type or from one-hot rows."""
    if labels is None or not count:
        return torch.full((count,), -1)
    values = _numbers(labels)
    if values.shape[:1] != (count,):
        raise ValueError(f"A batch of {count} inputs came with labels of shape {tuple(values.shape)}.")
    values = values.reshape(count, -1)
    if values.shape[1] > 1:
        return values.float().argmax(1)
    if values.is_floating_point() and (values != values.round()).any():
        raise ValueError("Labels must be class indices, but some are not whole numbers.")
    return values[:, 0].long().clamp(min=-1)


def _stacked(inputs: list[Tensor]) -> Tensor:
    if len(shapes := {tuple(example.shape) for example in inputs}) > 1:
        raise ValueError(f"Inputs must have one shape, but there are {sorted(shapes)[:3]}. Resize and crop them.")
    return torch.stack(inputs)
