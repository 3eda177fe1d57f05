"""The ablation test of class graphs by both ranks, on photos that the atlas never saw.

python -m bench.ablation vgg16.tv_in1k photos/ [--keep held-out.atlas]

The last 30 photos of each class of 100 or more are held out, and the atlas is fitted on the others with default
settings. Each graph is tested on the last 10 of its class's held-out photos. Intervals are 95%, over the classes.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
from torch.utils.data import Subset

import pyig
from bench.photos import network_and_photos
from pyig.effects.ablation import margin

HELD_OUT, TESTED = 30, 10


def main(name: str, folder: str, kept: str | None) -> None:
    model, photos = network_and_photos(name, folder)
    members = {synset: np.flatnonzero(np.equal(photos.targets, c)) for synset, c in photos.class_to_idx.items()}
    large = {synset: ids for synset, ids in members.items() if len(ids) >= 100}
    seen = Subset(photos, [index for ids in large.values() for index in ids[:-HELD_OUT]])
    if kept and Path(kept).exists():
        atlas = pyig.load(kept, model, seen)
    else:
        atlas = pyig.fit(model, seen)
        if kept:
            atlas.save(kept)

    synsets = timm.data.ImageNetInfo().label_names()
    print(f"{name}: {len(large)} classes, {TESTED} held-out photos each, 3 words a layer")
    print("| rank | layer | drop | control | drop − control | drop / control | masked |\n" + "|---" * 7 + "|")
    for rank in ("effect", "likelihood"):
        tests = [
            atlas.class_graph(synsets.index(synset), rank=rank)
            .ablation([photos[index][0] for index in ids[-TESTED:]])
            .layers
            for synset, ids in large.items()
        ]
        for rows in zip(*tests, strict=True):
            drops, controls, masked = np.array([(row.drop, row.control, row.masked) for row in rows]).T
            means = " | ".join(f"{x.mean():.2f} ± {margin(x):.2f}" for x in (drops, controls, drops - controls))
            ratio = f"{drops.mean() / controls.mean():.1f}" if controls.mean() > 0 else "∞"
            print(f"| {rank} | {rows[0].layer} | {means} | {ratio} | {masked.mean():.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of a timm model")
    parser.add_argument("folder", metavar="photos")
    parser.add_argument("--keep", dest="kept", metavar="FILE", help="store the atlas here, or read it if it exists")
    main(**vars(parser.parse_args()))
