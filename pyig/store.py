"""Atomic, versioned safetensors files, for atlases and estimators alike. Nothing in them is ever run."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT_VERSION = 1


class Stored(NamedTuple):
    """What a file holds: its kind (such as "atlas"), JSON values, and named tensors."""

    kind: str
    meta: dict[str, Any]
    tensors: dict[str, Tensor]


def check_writable(path: Path) -> None:
    """Say why a file cannot be written, so that this is known before the work that is to fill it."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the folder {path.parent} is read-only. Choose another.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch path that becomes `path` once the block has written it. On an error `path` stays as it was."""
    path = Path(path)
    check_writable(path)
    scratch = path.with_name(f".{secrets.token_hex(8)}{path.suffix}")
    try:
        scratch.touch()
        mode = (path if path.exists() else scratch).stat().st_mode  # safetensors would set a mode of its own
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write(
    path: str | os.PathLike[str], kind: str, meta: Mapping[str, Any], tensors: Mapping[str, Tensor], overwrite: bool
) -> None:
    """Write a file whole or not at all."""
    if not overwrite and os.path.exists(path):
        raise FileExistsError(f"{path} exists already. Choose another name, or pass overwrite=True.")
    header = {"pyig": json.dumps({"version": FORMAT_VERSION, "kind": kind, "meta": meta})}
    # safetensors refuses tensors that share memory. Copying the others too would set the peak memory of a large fit.
    own, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        own[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    with replacing(path) as scratch:
        save_file(own, scratch, header)


def read(path: str | os.PathLike[str]) -> Stored:
    """Read a file that `write` made."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["pyig"])
            version, kind, meta = int(header["version"]), header["kind"], header["meta"]
            # Copies, because a view of the mapped file would change with it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is cut short, or pyig did not write it. Copy or fit it again. ({error})") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this pyig reads up to {FORMAT_VERSION}. Upgrade pyig.")
    return Stored(kind, meta, tensors)
