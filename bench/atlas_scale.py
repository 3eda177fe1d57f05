"""Fit 1,000 drawn classes with 512 words in each of five layers: time, peak memory and file size, at two sizes.

python -m bench.atlas_scale [--images 5000] [--exact]

With --exact, the larger fit is made once more with no budget on the counts by class, and its class graphs by
likelihood are compared with those of the budgeted fit.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

import pyig
from pyig.atlas import survey

CLASSES, WORDS, SIDE = 1000, 512, 64
WIDTHS = (3, 16, 32, 64, 96, 128)


class Drawn(torch.utils.data.Dataset):
    """A class is a mosaic of sixteen colours. Its pictures are shifted and noisy, and sorted by class."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.mosaics = torch.rand(CLASSES, 3, 4, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label, generator = index * CLASSES // self.size, torch.Generator().manual_seed(index)
        picture = self.mosaics[label].repeat_interleave(SIDE // 4, 1).repeat_interleave(SIDE // 4, 2)
        picture = picture.roll(torch.randint(-3, 4, (2,), generator=generator).tolist(), (1, 2))
        return 0.8 * picture + 0.2 * torch.rand(3, SIDE, SIDE, generator=generator), label


@torch.no_grad()
def network() -> nn.Module:
    """Random convolutions, under a head that picks the class with the nearest mean."""
    torch.manual_seed(0)
    stages = pairwise(WIDTHS)
    body = nn.Sequential(*(nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in stages), nn.Flatten())
    features = torch.cat([body(inputs) for inputs, _ in torch.utils.data.DataLoader(Drawn(4 * CLASSES), 100)])
    means, centre = features.view(CLASSES, 4, -1).mean(1), features.mean(0)
    head = nn.Linear(means.shape[1], CLASSES)
    head.weight.copy_(means - centre)
    head.bias.copy_(-(head.weight * (means + centre)).sum(1) / 2)
    return body.append(head)


def fit(images: int, path: Path, budget: int) -> str:
    survey.CLASS_ENTRIES = budget
    model, start = network(), time.perf_counter()
    tables = (atlas := pyig.fit(model, Drawn(images), n_words=WORDS, announce=False)).fitted.tables
    atlas.save(path)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"{tables.n_inputs:,} images in {int(tables.class_sizes.count_nonzero())} predicted classes, "
        f"{len(tables.layers)} layers: {seconds:.0f} s, peak memory {peak / 1e9:.2f} GB, "
        f"file {path.stat().st_size / 1e6:.0f} MB"
    )


def in_a_new_process(images: int, path: Path, budget: int) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(fit, images, path, budget).result(), flush=True)


def compare(budgeted: Path, exact: Path) -> None:
    atlases = [pyig.load(path) for path in (budgeted, exact)]
    shared = dict.fromkeys(atlases[0].layers, 0)
    chosen = dict(shared)
    for target in atlases[1].fitted.tables.class_sizes.nonzero()[::10, 0].tolist():
        graphs = (atlas.class_graph(target, rank="likelihood") for atlas in atlases)
        found, true = ({(node.layer, node.word) for node in graph.nodes} for graph in graphs)
        for layer, word in true:
            chosen[layer] += 1
            shared[layer] += (layer, word) in found
    print("words of the exact graphs that the budgeted ones have too, over every tenth class, from the input up:")
    print("  ".join(f"{shared[layer]}/{chosen[layer]}" for layer in chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="of the smaller fit; the larger has ten times as many")
    parser.add_argument("--exact", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, large, exact = (Path(folder, name) for name in ("small", "large", "exact"))
        in_a_new_process(args.images, small, survey.CLASS_ENTRIES)
        in_a_new_process(10 * args.images, large, survey.CLASS_ENTRIES)
        if args.exact:
            in_a_new_process(10 * args.images, exact, CLASSES * WORDS * WORDS)
            compare(large, exact)


if __name__ == "__main__":
    main()
