"""Rows to time on: real activations, gathered once and kept, and synthetic ones that need no download."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pyig import check

ROWS, HELD_OUT = 50_000, 5000
CACHE = Path("out/activations")

# network: {name: (module, K)}
NETWORKS = {
    "vgg16.tv_in1k": {"pool1": ("features.4", 64), "pool3": ("features.16", 256), "pool5": ("features.30", 512)},
    "resnet18.a1_in1k": {"layer1": ("layer1", 64), "layer3": ("layer3", 256)},
    "vit": {"tokens": ("layernorm", 64)},
    "mlp": {f"fc{i}": (str(2 * i - 1), 40) for i in (1, 2, 3, 4)},
}
# name: (D, K, the means' offset), which makes about as many zeros as VGG-16's pools have
SYNTHETIC = {"small": (64, 64, 0.7), "medium": (256, 256, -0.2), "large": (512, 512, -0.9)}


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    K: int
    x: Tensor
    held_out: Tensor

    @property
    def relu(self) -> bool:
        return bool(self.x.min() >= 0)


def _photos(folder: Path) -> torch.utils.data.DataLoader:
    from torchvision import datasets, transforms

    steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return torch.utils.data.DataLoader(datasets.ImageFolder(folder, transforms.Compose(steps)), 16, shuffle=True)


def _trained_mlp(mnist: Path) -> tuple[nn.Module, list[tuple[Tensor, None]]]:
    digits = np.load(mnist)
    x, y = torch.tensor(digits["x_train"]).flatten(1) / 255, torch.tensor(digits["y_train"]).long()
    hidden = [module for width in (784, 512, 512, 512) for module in (nn.Linear(width, 512), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(512, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        for batch in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    return model, [(part, None) for part in x.split(1000)]


def _gather(network: str, data: Path) -> None:
    torch.manual_seed(0)
    if network == "mlp":
        model, batches = _trained_mlp(data / "mnist.npz")
    elif network == "vit":
        from transformers import ViTModel

        model = ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False)
        batches = _photos(data / "photos")
    else:
        import timm

        model = timm.create_model(network, pretrained=True).to(memory_format=torch.channels_last)
        batches = _photos(data / "photos")
    found: dict[str, list[Tensor]] = {name: [] for name in NETWORKS[network]}

    def keep(name: str, _: nn.Module, __: object, out: Tensor) -> None:
        rows = (out.movedim(1, -1) if out.ndim == 4 else out).flatten(0, -2)
        found[name].append(rows.clone() if out.ndim == 2 else rows[torch.randperm(len(rows))[: 197 * len(out)]])

    for name, (module, _) in NETWORKS[network].items():
        model.get_submodule(module).register_forward_hook(functools.partial(keep, name))
    with torch.no_grad():
        for inputs, _ in batches:
            model.eval()(inputs)
            if all(sum(map(len, parts)) >= ROWS + HELD_OUT for parts in found.values()):
                break
    CACHE.mkdir(parents=True, exist_ok=True)
    for name, parts in found.items():
        rows = torch.cat(parts)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))  # one order for dense layers
        np.save(CACHE / f"{name}.npy", rows[order[: ROWS + HELD_OUT]].numpy())


def _split(name: str, K: int, rows: Tensor, N: int = ROWS) -> Layer:
    return Layer(name, K, rows[:N], rows[N:])


def activations(network: str, data: Path) -> list[Layer]:
    if not all((CACHE / f"{name}.npy").exists() for name in NETWORKS[network]):
        print(f"Gathering activations of {network} into {CACHE}", flush=True)
        _gather(network, data)
    layers = NETWORKS[network].items()
    return [_split(name, K, torch.from_numpy(np.load(CACHE / f"{name}.npy"))) for name, (_, K) in layers]


def synthetic(name: str, D: int, K: int, offset: float | None, seed: int = 0, N: int = ROWS) -> Layer:
    """Rows of four times as many clusters as are fitted. With no offset they are signed."""
    rows = check.draw_mixture(N + N * HELD_OUT // ROWS, D, 4 * K, False, 0.7, seed)[0]
    return _split(name, K, rows if offset is None else (rows + offset).relu_(), N)


@functools.cache
def layers(data: Path | None) -> list[Layer]:
    if data is None:
        return [*(synthetic(name, *shape) for name, shape in SYNTHETIC.items()), synthetic("signed", 768, 64, None)]
    found = [layer for network in NETWORKS for layer in activations(network, data)]
    return [layer for layer in found if layer.name not in ("fc1", "fc3", "fc4")]


def dense_layers(data: Path | None) -> list[Layer]:
    return activations("mlp", data) if data else [synthetic(f"fc{i}", 512, 40, -0.2, i) for i in range(4)]
