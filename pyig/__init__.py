"""Inference paths and graphs: see how a PyTorch network reached a decision."""

from importlib import import_module
from typing import Any

# Names load on first use, so that users of the kernels never pay for scikit-learn or plotting.
_HOMES = {
    "GaussianMixture": "pyig.models",
    "LayerHMM": "pyig.models",
    "RectifiedMixture": "pyig.models",
    "histogram_accuracy": "pyig.models.discriminative",
    "Atlas": "pyig.atlas",
    "fit": "pyig.atlas",
    "layers": "pyig.network.listing",
    "load": "pyig.atlas",
}
_MODULES = ("ops", "reference")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"pyig.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'pyig' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
