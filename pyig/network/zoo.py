"""Models by name, with a user's own weights, and what a model's configuration says about its inputs and classes."""

import os
import pickle
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from pyig.network.classes import imagenet_names
from pyig.network.hooks import unwrap
from pyig.network.images import Transform
from pyig.network.names import nearest

Weights = dict[str, Tensor]

_PACKAGES = {"timm": "timm", "torchvision": "torchvision", "hf": "transformers"}
_STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")


class Loaded(NamedTuple):
    """A model, with its preprocessing and class names where they are known."""

    model: nn.Module
    transform: Transform | None
    class_names: tuple[str, ...] | None


@dataclass(frozen=True)
class Recipe:
    """How to get a model again: `timm:NAME`, `torchvision:NAME`, `hf:NAME` or `file.py:function`, and its weights."""

    name: str
    weights: str | None = None

    @classmethod
    def of(cls, name: str, weights: str | os.PathLike[str] | None) -> "Recipe":
        """A recipe that holds in any working directory."""
        for prefix in ("hf:", "timm:local-dir:"):
            if name.startswith(prefix) and os.path.isdir(folder := name.removeprefix(prefix)):
                name = prefix + os.path.abspath(folder)
        return cls(name, None if weights is None else os.path.abspath(weights))

    @property
    def runs_a_file(self) -> bool:
        """Whether loading runs a user's Python file."""
        return self.name.partition(":")[0] not in _PACKAGES

    def load(self, device: str | torch.device = "cpu") -> Loaded:
        """Build the model, in eval mode. Without `weights`, a named one has its published weights."""
        library, _, name = self.name.partition(":")
        weights = _read_weights(Path(self.weights)) if self.weights else None
        if not self.runs_a_file and not find_spec(_PACKAGES[library]):
            raise ValueError(f"{self.name} needs {_PACKAGES[library]}: pip install 'inference-graphs[models]'.")
        builders = {"timm": _timm, "torchvision": _torchvision, "hf": _transformers}
        with torch.random.fork_rng([]):
            loaded = _from_file(self.name) if self.runs_a_file else builders[library](name, weights is None)
            if weights is not None:
                _load_strictly(loaded.model, weights, f"{self.weights} does not fit {self.name}")
        loaded.model.to(device).eval()
        return loaded


def check_unnamed(weights: str | os.PathLike[str] | None, device: str | torch.device) -> None:
    """Refuse, for a model that is given as a module, the options that only a name takes."""
    if weights is not None or str(device) != "cpu":
        raise ValueError("`weights` and `device` go with a model's name. Load and move a module yourself.")


def configured(model: nn.Module) -> Loaded:
    """A model with the preprocessing and class names of its timm or Hugging Face configuration."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"The model must be a torch.nn.Module that takes hooks, not a {type(model).__name__}.")
    inner: Any = unwrap(model)
    if isinstance(config := getattr(inner, "pretrained_cfg", None), dict) and config:
        names = config.get("label_names")
        if names is None and "in1k" in (config.get("tag") or "") and getattr(inner, "num_classes", 0) == 1000:
            names = imagenet_names()
        return Loaded(model, _Lazy(lambda: _timm_transform(inner)), tuple(names) if names else None)
    if labels := getattr(getattr(inner, "config", None), "id2label", None):
        names = None if labels.get(0) == "LABEL_0" else tuple(labels[index] for index in sorted(labels))
        return Loaded(model, _Lazy(lambda: _processor(inner.name_or_path)) if inner.name_or_path else None, names)
    return Loaded(model, None, None)


class _Lazy:
    """A transform that is made on first use, since that may need a download which tensors as data never do."""

    def __init__(self, make: Callable[[], Transform]) -> None:
        self.make = make
        self.made: Transform | None = None

    def __call__(self, picture: Any) -> Any:
        self.made = self.made or self.make()
        return self.made(picture)


def _timm_transform(model: Any) -> Transform:
    from timm.data import create_transform, resolve_model_data_config

    return create_transform(**resolve_model_data_config(model))


def _processor(name: str) -> Transform:
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        raise ValueError(f"{name} has no image processor, so its preprocessing is unknown. Pass `transform`.") from None
    return lambda picture: processor(images=picture, return_tensors="pt")["pixel_values"][0]


def _timm(name: str, pretrained: bool) -> Loaded:
    import timm

    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) and not timm.is_model(name):
        raise ValueError(f"timm has no model '{name}'. The nearest names are {nearest(name, timm.list_models())}.")
    return configured(timm.create_model(name, pretrained=pretrained))


def _torchvision(name: str, pretrained: bool) -> Loaded:
    from torchvision import models

    architecture, _, tag = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise ValueError(f"torchvision has no classifier '{architecture}'. The nearest are {nearest(name, known)}.")
    versions = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in versions:
        raise ValueError(f"torchvision's {architecture} has no weights '{tag}', only {', '.join(versions)}.")
    published = versions[tag]
    model = models.get_model(architecture, weights=published if pretrained else None)
    return Loaded(model, published.transforms(), tuple(published.meta["categories"]))


def _transformers(name: str, pretrained: bool) -> Loaded:
    from transformers import AutoConfig, AutoModelForImageClassification

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not pretrained:
        return configured(AutoModelForImageClassification.from_config(config, trust_remote_code=False))
    model, report = AutoModelForImageClassification.from_pretrained(
        name, config=config, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"hf:{name} has no trained {min(report['missing_keys'])}. Give a classifier, or --weights.")
    return configured(model)


def _from_file(spec: str) -> Loaded:
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(f"'{spec}' names no model. Write timm:NAME, torchvision:NAME, hf:NAME or file.py:function.")
    if not os.path.isfile(file):
        raise FileNotFoundError(f"There is no file {file}.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))  # as for a script, so that it finds its neighbours
    defined = runpy.run_path(file, run_name=Path(file).stem)
    if not callable(defined.get(function)):
        functions = [name for name, value in defined.items() if callable(value)]
        raise ValueError(f"{file} has no function '{function}'. The nearest names are {nearest(function, functions)}.")
    result = defined[function]()
    model, transform = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{spec} must return a model or (model, transform), not a {type(model).__name__}.")
    loaded = configured(model)
    return loaded._replace(transform=transform or loaded.transform)


def _read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of weights {path}. Name it with --weights.")
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError, OSError):
        state = None
    if isinstance(state, Mapping):
        state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not state or not all(isinstance(t, Tensor) for t in state.values()):
        raise ValueError(
            f"{path} is damaged, or holds more than weights, and pyig loads nothing that could run code. "
            "Save it with torch.save(model.state_dict(), path)."
        )
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}


def _resize_head(model: nn.Module, weights: Weights) -> None:
    """Give the last layer, and any auxiliary head like it, as many outputs as the weights have."""
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    widths = {name: len(layer.weight) for name, layer in layers.items()}
    for name, layer in layers.items():
        weight = weights.get(f"{name}.weight", layer.weight)
        if widths[name] == [*widths.values()][-1] != len(weight) and weight.shape[1:] == layer.weight.shape[1:]:
            layer.weight = nn.Parameter(layer.weight.new_empty(weight.shape))
            layer.bias = None if layer.bias is None else nn.Parameter(layer.bias.new_empty(len(weight)))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(weight))


def _load_strictly(model: nn.Module, weights: Weights, complaint: str) -> None:
    model = unwrap(model)
    own = model.state_dict()
    for prefix in ("module.", "model.", "net."):  # left by DataParallel, or by a training framework
        if not own.keys() & weights.keys() and all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    _resize_head(model, weights)
    own = model.state_dict()
    faults = {
        "missing": [name for name in own if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in own],
        "of another shape": [name for name in own if name in weights and weights[name].shape != own[name].shape],
    }
    if listed := [f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names]:
        raise ValueError(
            f"{complaint}. Its tensors: {'; '.join(listed)}. For a changed architecture, give file.py:function."
        )
    model.load_state_dict(weights)
