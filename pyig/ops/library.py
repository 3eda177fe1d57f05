"""Registration with torch.library, which lets autograd and torch.compile treat a kernel as one step."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("pyig", "DEF")


def register(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn an annotated function `_name` into torch.ops.pyig.name. `fake` makes its outputs, uninitialised."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.removeprefix("_")
        _library.define(name + torch.library.infer_schema(function, mutates_args=()))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pyig::{name}", fake, lib=_library)
        return getattr(torch.ops.pyig, name).default

    return decorate
