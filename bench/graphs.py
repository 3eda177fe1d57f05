"""The time to choose and draw graphs from a fitted atlas, beside one forward-and-backward pass of its network.

python -m bench.graphs vgg16.tv_in1k photos/ FILE zebra photo.jpg

FILE is the atlas that `bench.atlas_fit --keep` left for that model and those photos.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import pyig
from bench.photos import network_and_photos


def report(name: str, work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    print(f"| {name} | {times[0]:.2f} s | {statistics.median(times):.2f} s |", flush=True)
    return statistics.median(times)


def main(name: str, photos: str, stored: str, target: str, photo: str) -> None:
    model, dataset = network_and_photos(name, photos)
    load = partial(pyig.load, stored, model, photos, dataset.transform)
    print("| | first | median |\n|---|---|---|")
    report("load", load)
    atlas = load()
    with tempfile.TemporaryDirectory() as folder:
        report("save", lambda: atlas.save(Path(folder, "atlas"), overwrite=True))

        def by_likelihood(kind: str) -> None:
            atlas.class_graph(target, rank="likelihood").save(Path(folder, f"graph.{kind}"))

        for kind in ("svg", "pdf", "png"):
            report(f"class graph by likelihood, to {kind}", partial(by_likelihood, kind))
        example = atlas.fitted.input(photo)

        def one_pass() -> None:
            x = example[None].requires_grad_()
            torch.autograd.grad(model(x).max(), x)

        unit = report("forward and backward, for the input's gradient alone", one_pass)
        chosen = report("image graph by effect", lambda: atlas.image_graph(photo))
        drawn = report("image graph by effect, to svg", lambda: atlas.image_graph(photo).save(Path(folder, "one.svg")))
        report("class graph by effect", lambda: atlas.class_graph(target), repeats=2)
    print(f"An image graph by effect costs {chosen / unit:.1f} such passes, and {drawn / unit:.1f} with its drawing.")


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(*sys.argv[1:])
