"""Fit an atlas of VGG-16 on a folder of photos, and draw why it sees zebras and tractors.

python examples/vgg16_graphs.py photos/ figures/

photos/ has a folder for each ImageNet class, named by its synset, with zebras and tractors among them. The atlas is
kept in figures/vgg16.atlas, and a second run uses it.
"""

import sys
from pathlib import Path

import timm
from torchvision import transforms

import pyig

ZEBRA, TRACTOR = "n02391049", "n04465501"


def vgg16_atlas(photos: Path, out: Path) -> pyig.Atlas:
    model = timm.create_model("vgg16.tv_in1k", pretrained=True)
    transform = transforms.Compose(
        [
            transforms.Resize(224),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    out.mkdir(parents=True, exist_ok=True)
    stored = out / "vgg16.atlas"
    if stored.exists():
        return pyig.load(stored, model, photos, transform)
    atlas = pyig.fit(model, photos, transform=transform)
    atlas.save(stored)
    return atlas


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    photos, out = map(Path, sys.argv[1:])
    atlas = vgg16_atlas(photos, out)
    for name in ("zebra", "tractor"):
        graph = atlas.class_graph(name)
        graph.save(out / f"{name}.svg")
        print(graph, graph.ablation(), sep="\n")
    atlas.image_graph(min((photos / ZEBRA).glob("*.jpg"))).save(out / "one-zebra.svg")
