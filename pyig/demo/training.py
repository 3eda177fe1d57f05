"""Training the demo's small networks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

_BATCH = 32


def train(build: Callable[[], nn.Module], inputs: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    """Build a classifier and train it, the same way each time, and without touching the global random state."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = build()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * math.ceil(len(inputs) / _BATCH))
        for _ in range(epochs):
            for batch in torch.randperm(len(inputs)).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimizer.step()
                schedule.step()
    return model.eval()


@torch.no_grad()
def share_right(model: nn.Module, inputs: Tensor, labels: Tensor) -> float:
    """The model's accuracy."""
    return float((model(inputs).argmax(1) == labels).float().mean())
