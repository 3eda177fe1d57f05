"""Finding a class or a layer by the name that a user typed."""

import difflib
import operator
import unicodedata
from collections.abc import Iterable, Sequence
from typing import SupportsIndex


def nearest(name: str, known: Iterable[str]) -> str:
    """The known names that are most like a mistyped one, as text for a message."""
    known = list(dict.fromkeys(known))
    containing = [other for other in known if name and name.casefold() in other.casefold()]
    similar = difflib.get_close_matches(name, known, n=5, cutoff=0.5) or difflib.get_close_matches(name, known, 5, 0)
    return ", ".join(f"'{other}'" for other in list(dict.fromkeys(containing[:3] + similar))[:5])


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, underscores, spacing, the encoding of accents."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def classes_named(name: str, class_names: Sequence[str]) -> list[int]:
    """The classes that a name can mean. A class called "tench, Tinca tinca" answers to either part."""
    folded = fold(name)
    return (
        [index for index, other in enumerate(class_names) if other == name]
        or [index for index, other in enumerate(class_names) if fold(other) == folded]
        or [index for index, other in enumerate(class_names) if folded in map(fold, other.split(","))]
    )


def class_index(target: str | SupportsIndex, class_names: Sequence[str]) -> int:
    """The index of a class that is given by name or index. Digits that are no class's name count as an index."""
    if isinstance(target, str):
        matches = classes_named(target, class_names)
        if len(matches) == 1:
            return matches[0]
        if matches:
            listed = ", ".join(f"{index} ('{class_names[index]}')" for index in matches)
            raise ValueError(f"'{target}' names {len(matches)} classes: {listed}. Give the index of the one you mean.")
        if not target.isdecimal():
            raise ValueError(f"There is no class '{target}'. The nearest names are {nearest(target, class_names)}.")
        target = int(target)
    index = operator.index(target)
    if not 0 <= index < len(class_names):
        raise ValueError(f"There is no class {index}: the network's classes are 0 to {len(class_names) - 1}.")
    return index
