"""An atlas as JSON values and tensors. Only the record types listed here are ever built from a file."""

import dataclasses
import os
from typing import Any

import torch
from torch import Tensor

from pyig import models, store
from pyig.atlas.fitted import Fitted
from pyig.atlas.subject import Origin
from pyig.atlas.survey import Level
from pyig.atlas.vocabulary import Vocabulary
from pyig.graph.tables import Gallery, Groups, LayerTable, Link, Tables
from pyig.network.geometry import Field
from pyig.network.layers import Layer
from pyig.network.look import Look
from pyig.network.network import Outline
from pyig.network.zoo import Recipe

_RECORDS = {
    record.__name__: record
    for record in (Field, Gallery, Groups, Layer, LayerTable, Level, Link, Look, Origin, Outline, Recipe, Tables)
} | {"Vocabulary": Vocabulary}


def save(fitted: Fitted, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write an atlas whole or not at all."""
    parts = {"tables": fitted.tables, "vocabulary": fitted.vocabulary, "origin": fitted.subject.origin}
    write(path, "atlas", parts, overwrite)


def write(path: str | os.PathLike[str], kind: str, parts: dict[str, Any], overwrite: bool) -> None:
    tensors: dict[str, Tensor] = {}
    store.write(path, kind, _pack(parts, "", tensors), tensors, overwrite)


def unpack(stored: store.Stored, path: str | os.PathLike[str]) -> dict[str, Any]:
    """The parts that `write` was given."""
    try:
        return _unpack(stored.meta, stored.tensors)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged. Copy or fit it again. ({error!r})") from None


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    def each(items: Any) -> dict[str, Any]:
        return {key: _pack(item, f"{name}/{key}", tensors) for key, item in items}

    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return list(each(enumerate(value)).values())
    if isinstance(value, Tensor):
        tensors[name] = _narrowed(value) if value.dtype == torch.int64 else value
        return {"counts" if value.dtype == torch.int64 else "tensor": name}
    if isinstance(value, dict):
        return {"dict": each(value.items())}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: each((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))}
    meta, own = value.to_state()
    return {"estimator": [meta, each(own.items())]}


def _narrowed(counts: Tensor) -> Tensor:
    largest = int(counts.abs().max()) if counts.numel() else 0
    return counts.to(
        next(t for t in (torch.int8, torch.int16, torch.int32, torch.int64) if largest <= torch.iinfo(t).max)
    )


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(_unpack(item, tensors) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "counts":
        return tensors[content].long()
    if kind == "estimator":
        return models.from_state(content[0], _unpack({"dict": content[1]}, tensors))
    items = {key: _unpack(item, tensors) for key, item in content.items()}
    return items if kind == "dict" else _RECORDS[kind](**items)
