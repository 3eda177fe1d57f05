"""Small networks and drawn pictures that the tests of the network, the atlas and the command line share."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

SIDE = 16
COLOURS = {"blue": (0.1, 0.2, 0.9), "green": (0.1, 0.8, 0.2), "red": (0.9, 0.1, 0.1)}
TRANSFORM = transforms.Compose([transforms.Resize((SIDE, SIDE)), transforms.ToTensor()])


def pictures(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """A square in the colour of its class on dark noise, in 8-bit steps and sorted by class."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) * len(COLOURS) // count
    images = 0.3 * torch.rand(count, 3, SIDE, SIDE, generator=generator)
    corners = torch.randint(SIDE - 7, (count, 2), generator=generator)
    for image, label, (top, left) in zip(images, labels, corners, strict=True):
        image[:, top : top + 8, left : left + 8] = torch.tensor([*COLOURS.values()][label])[:, None, None]
    return (images * 255).round() / 255, labels


def as_picture(image: Tensor) -> Image.Image:
    return Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy())


def write_folder(root: Path, count: int = 30, names: tuple[str, ...] = tuple(COLOURS), seed: int = 0) -> Path:
    for index, (image, label) in enumerate(zip(*pictures(count, seed), strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        as_picture(image).save(root / names[label] / f"{index:04}.png")
    return root


def cnn(outputs: int = 3, seed: int = 0) -> nn.Sequential:
    """Untrained. Its stages end at 2 and 5, and its hidden dense layer at 9."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(
            *(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, outputs)),
        ).eval()


def trained_cnn() -> nn.Sequential:
    model, (images, labels) = cnn(), pictures(30)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    model.zero_grad()
    return model
