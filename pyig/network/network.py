"""A model together with the layers that are modelled: run it, read their maps, and edit them in flight."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyig.network import hooks
from pyig.network.geometry import Pair
from pyig.network.layers import Layer
from pyig.network.norms import ConstantSpread
from pyig.network.trace import Trace

Edit = Callable[[Tensor], Tensor]

_BATCH_VALUES = 1 << 25  # in the widest activation of a batch, on the CPU
_LARGEST_BATCH = 1024


class Run(NamedTuple):
    """Float32 results on the model's device: a (B, H, W, C) map per layer, 1 × 1 if dense, and (B, M) logits."""

    maps: dict[str, Tensor]
    logits: Tensor


@dataclass(frozen=True)
class Outline:
    """What must be known of a model to run it, in a form that an atlas can store."""

    layers: tuple[Layer, ...]
    axes: tuple[int, ...]
    squashing: bool
    widest: int
    whole_numbers: bool = False

    @classmethod
    def of(cls, trace: Trace, layers: Sequence[Layer]) -> "Outline":
        return cls(tuple(layers), trace.axes, trace.squashing, trace.widest, trace.whole_numbers)


class _Enough(Exception):
    """Ends a forward pass once every wanted map is at hand."""


class Network:
    """Runs a model in eval mode on its own device. Hooks are on it only during a run."""

    def __init__(self, model: nn.Module, outline: Outline) -> None:
        self.model = hooks.unwrap(model)
        self.outline = outline
        self.layers = {layer.name: layer for layer in outline.layers}
        self._modules = hooks.named_modules(model)
        self._takes_channels_last = True  # until it has refused

    @property
    def device(self) -> torch.device:
        return hooks.placed(torch.empty(0), self.model).device

    @property
    def batch_size(self) -> int:
        """How many inputs to run at a time."""
        fitting = _BATCH_VALUES // self.outline.widest
        # On the CPU, large activations are mapped and zeroed anew for each batch, and small batches reread the weights.
        wanted = max(fitting // 4, min(fitting, 16)) if self.device.type == "cpu" else 8 * fitting
        return min(max(wanted, 1), _LARGEST_BATCH)

    def run(
        self,
        inputs: Tensor,
        layers: Iterable[str] | None = None,
        grad: bool = False,
        edit: Mapping[str, Edit] | None = None,
    ) -> Run:
        """Run a batch, and keep the maps of `layers` (all, by default).

        With `grad`, the maps are part of the autograd graph, so that logits and upper maps can be differentiated by
        lower ones, under `ConstantSpread`. `edit` replaces a layer's map with a function of it before the network goes
        on.
        """
        maps: dict[str, Tensor] = {}
        squashing = hooks.Squashing()
        with squashing if self.outline.squashing else nullcontext():
            output = self._forward(
                inputs, set(self.layers if layers is None else layers), maps, grad, edit or {}, False
            )
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            logits = squashing.logits(hooks.class_scores(output, len(inputs))).float()
            if grad and not logits.requires_grad:  # the model cuts its own gradients, so every effect is zero
                logits = logits.clone().requires_grad_()
            return Run(maps, torch.cat([-logits / 2, logits / 2], 1) if logits.shape[1] == 1 else logits)

    def maps(self, inputs: Tensor, layers: Iterable[str], edit: Mapping[str, Edit] | None = None) -> dict[str, Tensor]:
        """Like `run`, but stop at the highest of `layers`."""
        maps: dict[str, Tensor] = {}
        self._forward(inputs, set(layers), maps, False, edit or {}, True)
        return maps

    def _forward(
        self, inputs: Tensor, keep: set[str], maps: dict[str, Tensor], grad: bool, edit: Mapping[str, Edit], stop: bool
    ) -> Any:
        inputs = hooks.placed(inputs, self.model)
        # CPU convolutions are about a third faster in this layout, but a model that calls `view` may refuse it.
        if self._takes_channels_last and inputs.is_cpu and self.outline.axes == (1, 2):
            with suppress(RuntimeError):
                return self._watch(inputs.clone(memory_format=torch.channels_last), keep, maps, grad, edit, stop)
            self._takes_channels_last = False
            maps.clear()
        return self._watch(inputs, keep, maps, grad, edit, stop)

    def _watch(
        self, inputs: Tensor, keep: set[str], maps: dict[str, Tensor], grad: bool, edit: Mapping[str, Edit], stop: bool
    ) -> Any:
        sides = [inputs.shape[axis + 1] for axis in self.outline.axes]
        extent: Pair = (sides[0], sides[1]) if len(sides) == 2 else (1, 1)

        def visit(layer: Layer, calls: Any, module: nn.Module, args: Any, output: Any) -> Any:
            if next(calls) != layer.call:
                return None
            tensor = hooks.first_tensor(output)
            assert tensor is not None
            # A copy, because an in-place ReLU or += may follow.
            rows = layer.view(tensor, extent).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            if grad:  # at every layer, since the end of a model's own no_grad turns it off again
                torch.set_grad_enabled(True)
                rows.requires_grad_()
            if layer.name in edit:
                rows = edit[layer.name](rows)
            if layer.name in keep:
                maps[layer.name] = rows
            if stop and len(maps) == len(keep):
                raise _Enough
            if grad or layer.name in edit:
                return hooks.with_first_tensor(output, layer.replaced(tensor, rows, extent))
            return None

        output = None
        # The autograd graph starts at the lowest map that is kept, so the wide layers under it hold no memory.
        with hooks.evaluating(self.model) as stack:
            for name in keep | set(edit):
                layer = self.layers[name]
                hook = partial(visit, layer, itertools.count())
                stack.enter_context(self._modules[layer.module].register_forward_hook(hook))
            if grad:
                stack.enter_context(ConstantSpread())
                stack.enter_context(hooks.Recording())
                if any(isinstance(module, nn.RNNBase) for module in self._modules.values()):
                    # cuDNN's recurrent layers have no backward pass in eval mode.
                    stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                    torch.backends.cudnn.enabled = False
            with suppress(_Enough):
                output = self.model(inputs)
        if missing := keep - set(maps):
            raise ValueError(
                f"The network did not call '{min(missing)}' for these inputs. Choose layers that it always runs."
            )
        return output
