"""Which extension module serves a device, and how tensors are described to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The codes of Dtype in csrc/common/types.h.
_ORDER = "float32 float64 float16 bfloat16 uint8 int8 uint16 int16 uint32 int32 uint64 int64"
DTYPES = {getattr(torch, name): code for code, name in enumerate(_ORDER.split())}
DTYPES[torch.bool] = DTYPES[torch.uint8]

# The CUDA sources built for the CPU by tests/cuda/emulation. It refuses a launch on the default device or stream,
# and its scratch starts as NaN.
EMULATED = "emulated"
_EMULATED_CONTEXT = (0, 1, 1, lambda size: torch.full((size,), 0xFF, dtype=torch.uint8, device="cpu"))

_CPU = torch.device("cpu")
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
    if name is not None and name not in backends() and not (name == EMULATED and is_built(name)):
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


@cache
def is_built(name: str) -> bool:
    return find_spec(f"pyig.ops._{name}") is not None


def obstacle(device: torch.device) -> str | None:
    """Say why the ops do not run on this device, and what to do about it. None if they do."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"pyig has no kernels for {device}. Move the data with .cpu()."
    if not is_built("cuda"):
        return (
            f"This build of pyig has no kernels for {device}. Install it again with nvcc 12 or 13 on PATH "
            "(and without pip's cache), or move the data with .cpu()."
        )
    if not torch.cuda.is_available():
        return "torch sees no CUDA device."
    return _cuda_obstacle(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _cuda_obstacle(index: int) -> str | None:
    if problem := import_module("pyig.ops._cuda").device_problem(index):
        return (
            f"pyig's kernels do not run on cuda:{index} ({problem}). Update the driver, or install pyig again with "
            "an nvcc no newer than the driver and PYIG_CUDA unset, or move the data with .cpu()."
        )
    return None


def has_kernels(device: torch.device | str) -> bool:
    """Tell whether the ops run on this device."""
    return obstacle(torch.device(device)) is None


def defers_errors(device: torch.device) -> bool:
    """Tell whether an op answers a bad value with NaN, because raising would mean waiting for the device."""
    return device.type != "cpu" or _chosen.get() == EMULATED


def kernels_for(device: torch.device) -> ModuleType:
    return _cpu_kernels(_chosen.get()) if device == _CPU or device.type == "cpu" else _cuda_parts(device)[0]


@cache
def _cuda_parts(device: torch.device) -> tuple[ModuleType, Callable[[int], Tensor]]:
    if reason := obstacle(device):
        raise RuntimeError(reason)
    return import_module("pyig.ops._cuda"), partial(torch.empty, dtype=torch.uint8, device=device)


def backend_for(device: torch.device) -> Backend:
    if device != _CPU and device.type != "cpu":  # `type` alone takes microseconds
        (kernels, empty), stream = _cuda_parts(device), torch.cuda.current_stream(device)
        return Backend(kernels, (0, stream.device_index, stream.cuda_stream, empty))
    return Backend(_cpu_kernels(EMULATED), _EMULATED_CONTEXT) if _chosen.get() == EMULATED else host_backend()


def host_backend() -> Backend:
    """The CPU back end, for work that stays on the host whatever the device."""
    name = _chosen.get()
    return Backend(_cpu_kernels(None if name == EMULATED else name), (torch.get_num_threads(), 0, 0, None))


def matrix(tensor: Tensor) -> tuple[int, ...]:
    """Describe a 2-D tensor as a Matrix. The caller keeps the tensor alive."""
    return (tensor.data_ptr(), DTYPES[tensor.dtype], *tensor.shape, *tensor.stride())


def on_host(tensor: Tensor) -> Tensor:
    """From a GPU into pinned memory, which is faster than .cpu(), unless that is too much for torch to keep."""
    if tensor.is_cpu:
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.nbytes <= 2**26).copy_(tensor)


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def doubles(tensor: Tensor) -> Tensor:
    ready = tensor.dtype is torch.float64 and tensor.is_contiguous() and not tensor.requires_grad
    return tensor if ready else tensor.detach().double().contiguous()


def result_dtype(*inputs: Tensor) -> torch.dtype:
    """Results for each row are float64 if any input is, and otherwise float32."""
    return torch.float64 if any(t.dtype == torch.float64 for t in inputs) else torch.float32
