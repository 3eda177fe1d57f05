"""A pretrained ImageNet network, and photos prepared for it."""

import timm
from torch import nn
from torchvision import datasets, transforms


def network_and_photos(name: str, folder: str) -> tuple[nn.Module, datasets.ImageFolder]:
    """The short side is resized to 224, and the centre is cropped."""
    model = timm.create_model(name, pretrained=True).eval()
    scale = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    transform = transforms.Compose([transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor(), scale])
    return model, datasets.ImageFolder(folder, transform)
