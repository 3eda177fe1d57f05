"""The time to choose and draw graphs from a fitted atlas, beside one forward-and-backward pass of its network.

python bench/graphs.py vgg16.atlas zebra photo.jpg

The atlas must remember its model and its photos, as one from `pyig fit` does.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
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


def main(stored: str, target: str, photo: str) -> None:
    atlas = pyig.load(stored)
    print("| | first | median |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("svg", "pdf", "png"):
            out = Path(folder, f"graph.{kind}")
            report(
                f"class graph by likelihood, to {kind}", lambda: atlas.class_graph(target, rank="likelihood").save(out)
            )  # noqa: B023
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
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
