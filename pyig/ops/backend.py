"""Which extension module serves a device, and how tensors are described to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The codes of Dtype in csrc/common/types.h.
_ORDER = "float32 float64 float16 bfloat16 uint8 int8 uint16 int16 uint32 int32 uint64 int64"
DTYPES = {getattr(torch, name): code for code, name in enumerate(_ORDER.split())}
DTYPES[torch.bool] = DTYPES[torch.uint8]

_chosen: ContextVar[str | None] = ContextVar("pyig_backend", default=os.environ.get("PYIG_CPU") or None)


class Backend(NamedTuple):
    """An extension module, and the Context of csrc/common/ops.h that its ops take first."""

    kernels: ModuleType
    context: tuple[Any, ...]


def backends() -> list[str]:
    """List the CPU back ends that this machine can run, fastest first."""
    return import_module("pyig.ops._portable").instruction_sets()


@cache
def _cpu_kernels(name: str | None) -> ModuleType:
    if name is not None and name not in backends():
        raise ValueError(f"This machine has no CPU back end {name!r}. Choose from {', '.join(backends())}.")
    return import_module(f"pyig.ops._{name or backends()[0]}")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on CPU tensors through one of `backends()`."""
    _cpu_kernels(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def has_kernels(device: torch.device | str) -> bool:
    """Tell whether the ops run on this device."""
    return torch.device(device).type == "cpu"


def backend_for(device: torch.device) -> Backend:
    if not has_kernels(device):
        raise RuntimeError(f"This build of pyig has no kernels for {device}. Move the data with .cpu().")
    return Backend(_cpu_kernels(_chosen.get()), (torch.get_num_threads(), 0, 0, None))


def matrix(tensor: Tensor) -> tuple[int, ...]:
    """Describe a 2-D tensor as a Matrix. The caller keeps the tensor alive."""
    return (tensor.data_ptr(), DTYPES[tensor.dtype], *tensor.shape, *tensor.stride())


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def doubles(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64).contiguous()


def result_dtype(*inputs: Tensor) -> torch.dtype:
    """Results for each row are float64 if any input is, and otherwise float32."""
    return torch.float64 if any(t.dtype == torch.float64 for t in inputs) else torch.float32
