"""The time to choose and draw graphs from a fitted atlas, beside one forward-and-backward pass of its network.

python -m bench.graphs vgg16.atlas zebra photo.jpg

The atlas must remember its model and its photos, as one from `pyig fit timm:NAME` does. Else name the model last.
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


def report(name: str, work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    print(f"| {name} | {times[0]:.2f} s | {statistics.median(times):.2f} s |", flush=True)
    return statistics.median(times)


def main(stored: str, target: str, photo: str, name: str | None = None) -> None:
    atlas = pyig.load(stored, name)
    print("| | first | median |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:

        def by_likelihood(kind: str) -> None:
            atlas.class_graph(target, rank="likelihood").save(Path(folder, f"graph.{kind}"))

        for kind in ("svg", "pdf", "png"):
            report(f"class graph by likelihood, to {kind}", partial(by_likelihood, kind))
        model, example = atlas.fitted.network.model, atlas.fitted.input(photo)

        def one_pass() -> None:
            x = example[None].requires_grad_()
            torch.autograd.grad(model(x).max(), x)

        unit = report("forward and backward, for the input's gradient alone", one_pass)
        chosen = report("image graph by effect", lambda: atlas.image_graph(photo))
        drawn = report("image graph by effect, to svg", lambda: atlas.image_graph(photo).save(Path(folder, "one.svg")))
        report("class graph by effect", lambda: atlas.class_graph(target), repeats=2)
    print(f"An image graph by effect costs {chosen / unit:.1f} such passes, and {drawn / unit:.1f} with its drawing.")


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
