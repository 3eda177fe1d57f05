"""Naming a model's classes, and matching the data's folders or labels to them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from pyig.network.names import classes_named, fold
from pyig.network.sources import Arrays, Folder, Source

ClassNames = Sequence[str] | Mapping[int, str] | str | os.PathLike[str]

_SYNSET = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Labelling:
    """The names of the model's classes, and the model's class for each of the data's."""

    names: tuple[str, ...]
    mapping: tuple[int, ...] | None  # None where the data's labels are the model's already; -1 for no class
    unmatched: tuple[str, ...] = ()

    def __call__(self, labels: Tensor) -> Tensor:
        """The data's labels as the model's classes."""
        count = len(self.names if self.mapping is None else self.mapping)
        if len(labels) and labels.max() >= count:
            raise ValueError(f"The data has the label {int(labels.max())}, but the classes are 0 to {count - 1}.")
        return labels if self.mapping is None else torch.tensor([*self.mapping, -1])[labels]

    @property
    def complaint(self) -> str | None:
        """What to tell the user about the data's classes that match none of the model's."""
        if not self.unmatched:
            return None
        listed = ", ".join(f"'{name}'" for name in self.unmatched[:10]) + ", ..." * (len(self.unmatched) > 10)
        return (
            f"These of the data's classes match no single one of the model's {len(self.names)}, so their inputs count "
            f"as unlabelled: {listed}. Rename them, or give the model's class names (class_names, --class-names)."
        )


def given_names(names: ClassNames, n_classes: int) -> tuple[str, ...]:
    """Class names from a list, a dict by index, or a UTF-8 file with one name a line."""
    where = "`class_names`"
    if isinstance(names, str | os.PathLike):
        where, names = str(names), _read_names(Path(names))
    elif isinstance(names, Mapping):
        if sorted(names) != list(range(len(names))):
            raise ValueError("`class_names` as a dict must map the indices 0, 1, ... to names.")
        names = [names[index] for index in range(len(names))]
    if len(names) != n_classes:
        raise ValueError(f"{where} has {len(names)} names, but the model has {n_classes} classes. Give one for each.")
    return tuple(map(str, names))


def _read_names(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, with one class name a line.")
    return [line.strip() for line in text.split("\n") if line.strip()]


@cache
def _imagenet() -> dict[str, tuple[int, list[str]]]:
    """The index and the names of each of ImageNet's 1,000 synsets. The list comes with timm."""
    if not find_spec("timm"):
        return {}
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {
        synset: (index, info.index_to_description(index).split(", ")) for index, synset in enumerate(info.label_names())
    }


def imagenet_names() -> tuple[str, ...]:
    """The first name of each ImageNet class."""
    return tuple(lemmas[0] for _, lemmas in _imagenet().values())


def _is_imagenet(names: Sequence[str]) -> bool:
    """Whether names are ImageNet's, in its order. Published lists spell a few differently."""
    if len(names) != 1000:
        return False
    pairs = zip(names, _imagenet().items(), strict=False)
    return sum(name.startswith(synset) or fold(lemmas[0]) in fold(name) for name, (synset, (_, lemmas)) in pairs) > 500


def match(source: Source, names: Sequence[str]) -> Labelling:
    """Match the data's classes to known class names, by name or by ImageNet synset."""
    if source.classes is None:
        return Labelling(tuple(names), None)
    exact: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        exact.setdefault(name, []).append(index)
    imagenet = _is_imagenet(names)
    lemmas = [", ".join(lemmas) for _, lemmas in _imagenet().values()] if imagenet else []

    def find(name: str) -> list[int]:
        if name in exact:
            return exact[name]
        if (synset := _SYNSET.match(name)) and synset[0] in _imagenet():
            index, spellings = _imagenet()[synset[0]]
            return [index] if imagenet else sorted({i for lemma in spellings for i in classes_named(lemma, names)})
        return classes_named(name, names) or classes_named(name, lemmas)

    mapping = tuple(found[0] if len(found := find(name)) == 1 else -1 for name in source.classes)
    if list(names) == source.classes or (
        max(mapping, default=0) < 0 and len(mapping) == len(names) and not isinstance(source, Folder | Arrays)
    ):
        return Labelling(tuple(names), None)  # a Dataset that numbers the classes as the model does
    return Labelling(tuple(names), mapping, tuple(n for n, i in zip(source.classes, mapping, strict=True) if i < 0))


def label(source: Source, n_classes: int, given: ClassNames | None, configured: Sequence[str] | None) -> Labelling:
    """Name the model's classes: as given, as its configuration has them, or after the data."""
    if given is not None:
        return match(source, given_names(given, n_classes))
    classes = source.classes or []
    if configured is None and n_classes == 1000 and classes and all(map(_SYNSET.match, classes)):
        configured = imagenet_names()
    if configured and len(configured) == n_classes:
        labelling = match(source, configured)
        # A head that was trained again on as many other classes keeps its old configuration.
        if len(classes) != n_classes or (labelling.mapping and len(labelling.unmatched) < n_classes / 2):
            return labelling
        if list(configured) == classes:
            return labelling
    if len(classes) != n_classes:
        return match(source, [str(index) for index in range(n_classes)])
    if isinstance(source, Folder) and classes != (by_number := sorted(classes, key=_numbers_by_value)):
        one, other = next(pair for pair in zip(classes, by_number, strict=True) if pair[0] != pair[1])
        raise ValueError(
            f"The folders do not tell the order of the classes: ImageFolder puts '{one}' before '{other}', but "
            "counting does not. Give the class names in the order of the outputs (class_names, --class-names)."
        )
    return Labelling(tuple(classes), None)


def _numbers_by_value(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
