"""Watching a model run, and leaving it as it was found."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every submodule once, under the name that it would have without any wrapper."""
    found: dict[nn.Module, str] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if (child := unwrap(child)) not in found:
                found[child] = prefix + name
                visit(child, f"{prefix}{name}.")

    visit(unwrap(model), "")
    return {name: module for module, name in found.items()}


def placed(inputs: Tensor, model: nn.Module) -> Tensor:
    """A copy of the inputs on the model's device, with real numbers in the model's precision."""
    weights = (t for t in itertools.chain(model.parameters(), model.buffers()) if t.is_floating_point())
    first = next(weights, inputs)
    return inputs.detach().to(first.device, first.dtype if inputs.is_floating_point() else inputs.dtype, copy=True)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[ExitStack]:
    """Put a model in eval mode, uncompiled, on one device and without gradients. The stack is for hooks."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.DataParallel):  # its replicas would each run the hooks on part of a batch
                stack.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = module.device_ids[:1]
        stack.callback(_restore_buffers, [*_buffers(model)])
        if training := [module for module in model.modules() if module.training]:
            stack.callback(_restore_modes, model, model.training, set(training))
            model.eval()
        if "torch._dynamo" in sys.modules:  # importing it takes seconds, and without it nothing is compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield stack


def _buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor, int, Tensor]]:
    """Observers and counters change their buffers in eval mode too."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_inference() and not nn.parameter.is_lazy(buffer):
                yield module, name, buffer, buffer._version, buffer.detach().clone()


def _restore_buffers(saved: list[tuple[nn.Module, str, Tensor, int, Tensor]]) -> None:
    for module, name, buffer, version, values in saved:
        module._buffers[name] = buffer
        if buffer._version != version:
            buffer.data = values


def _restore_modes(model: nn.Module, mode: bool, training: set[nn.Module]) -> None:
    model.train(mode)  # some modules do more in `train` than set their flag
    for module in model.modules():
        module.training = module in training


class Squashing(TorchFunctionMode):
    """Notes what went into the last sigmoid or softmax. Saturated probabilities have lost both size and gradient."""

    _last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("sigmoid", "sigmoid_", "softmax", "log_softmax") or not args:
            return func(*args, **(kwargs or {}))
        self._last = args[0].clone(), func(*args, **(kwargs or {}))
        return self._last[1]

    def logits(self, scores: Tensor) -> Tensor:
        """The logits behind a model's scores, which are the scores themselves unless they were squashed."""
        if self._last and (self._last[1].data_ptr(), self._last[1].numel()) == (scores.data_ptr(), scores.numel()):
            return self._last[0].reshape(scores.shape)
        return scores


class Recording(TorchFunctionMode):
    """Carries an autograd graph on through a model's own `no_grad`, such as one around a frozen backbone."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled() and any(
            isinstance(value, Tensor) and value.grad_fn is not None for value in pytree.tree_leaves((args, kwargs))
        ):
            with torch.enable_grad():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def first_tensor(output: Any) -> Tensor | None:
    """A module's main output, whether it comes bare or in a tuple, a dict or a Hugging Face object."""
    return next((leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)), None)


def with_first_tensor(output: Any, tensor: Tensor) -> Any:
    """The same output with its main tensor replaced."""
    old = first_tensor(output)
    return pytree.tree_map(lambda leaf: tensor if leaf is old else leaf, output)


def class_scores(output: Any, size: int) -> Tensor:
    """The (B, M) scores among what a model returned for a batch of `size`."""
    named = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    tensors = [leaf for leaf in pytree.tree_leaves(output if named is None else named) if isinstance(leaf, Tensor)]
    if size == 1 and tensors and all(tensor.ndim < 2 for tensor in tensors):  # `squeeze()` took the batch axis too
        tensors = [tensor[None] for tensor in tensors]
    for tensor in tensors:
        if tensor.ndim and tensor.is_floating_point() and tensor.shape[2:].numel() == 1:
            return tensor.reshape(len(tensor), -1)
    raise ValueError(
        f"The model must return class scores of shape (batch, classes), but its tensors have shapes "
        f"{[tuple(tensor.shape) for tensor in tensors]}. Wrap it in a module that returns the scores."
    )
