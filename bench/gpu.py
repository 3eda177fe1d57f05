"""The CUDA kernels against the matrix-product baseline, in one run: python -m bench.gpu

Without --data, rows are drawn with the share of non-zeros of VGG-16's pool1, pool3 and pool5, from a continuous
distribution, so that the clusters fitted to them overlap. Each baseline is timed at its best chunk size.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

import pyig
from bench import baseline, data, kernels
from bench.kernels import FAMILY, require
from bench.timing import Call
from pyig import check, ops

DRAWN = [(64, 64, 0.63), (256, 256, 0.33), (512, 512, 0.15)]  # D, K, the share of non-zeros
CHUNKS = [2**15, 2**17, 2**20]
ROWS, CHECKED_ROWS, PASSES = 1_000_000, 4096, 20
Race = tuple[str, Call, Callable[..., object], list[tuple[Any, ...]]]  # a name, ours, theirs, and ways to call theirs


def milliseconds(work: Call, repeats: int = 7) -> float:
    """The median, from the call until the device is idle, after one run that is not counted."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times[1:])


@contextmanager
def tensor_float_32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def drawn(D: int, density: float) -> Tensor:
    """Rectified mixes of a few causes, with noise, in rows of uneven strength and units of uneven firing rate."""
    normal = partial(torch.randn, generator=torch.Generator("cuda").manual_seed(0), device="cuda")
    y = torch.addmm(normal(ROWS, D), normal(ROWS, 12), normal(12, D), beta=0.5, alpha=12**-0.5).add_(0.4 * normal(D))
    return y.sub_(y[:1000].quantile(1 - density)).relu_().mul_((0.3 * normal(ROWS, 1)).exp())


def repeated(x: Tensor) -> Tensor:
    return x.cuda().repeat(ROWS // len(x), 1)


@cache
def cases(folder: Path | None) -> list[tuple[str, Tensor, tuple[Any, ...]]]:
    if folder:
        layers = [(layer.name, layer.K, repeated(layer.x)) for layer in data.layers(folder)]
    else:
        layers = [("drawn", K, drawn(D, density)) for D, K, density in DRAWN]
    found = []
    for name, K, x in layers:
        for rectified in (True, False) if x.min() >= 0 else (False,):
            mixture = kernels.fitted(data.Layer(name, K, x[: data.ROWS], x[:0]), rectified)
            found.append((f"{name} D={x.shape[1]} K={K} {FAMILY[rectified]}", x, mixture))
    return found


def chunked(*arguments: Any) -> list[tuple[Any, ...]]:
    return [(*arguments, chunk) for chunk in CHUNKS]


def iteration(folder: Path | None) -> Iterator[Race]:
    """One whole EM iteration on a million rows: pyig's exact M-step against the baseline's closed form"""
    for name, x, mixture in cases(folder):
        require(check.mixture_stats_error(x[:CHECKED_ROWS], *mixture) <= 1, name)
        ours, theirs = ops.mixture_stats(x, *mixture), baseline.mixture_stats(x, *mixture, CHUNKS[0])
        require((ours.count - theirs.count).abs().sum() < 0.01 * len(x), f"{name}: the baseline's counts")
        call = partial(kernels.our_iteration, x, mixture, kernels.prior_of(x))
        yield name, call, kernels.their_iteration, chunked(x, *mixture)
    xs = [repeated(layer.x) for layer in data.dense_layers(folder)]
    call, chain = kernels.our_hmm_iteration(xs)
    yield "LayerHMM 4 x (D=512 K=40)", call, kernels.their_hmm_iteration, chunked(xs, *chain)


def fit(folder: Path | None) -> Iterator[Race]:
    """A whole fit of 20 passes, with pyig's own start. The baseline is given its start"""

    def theirs(x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool, chunk: int) -> None:
        now: Any = log_weight, mean, std
        for _ in range(PASSES):
            now = kernels.their_iteration(x, *now, rectified, chunk)

    for name, x, mixture in cases(folder):
        if mixture[3]:
            model = pyig.RectifiedMixture(len(mixture[0]), max_iter=PASSES, tol=0, random_state=0)
            yield name, partial(model.fit, x), theirs, [(x, *mixture, CHUNKS[-1])]


def chains(_: Path | None) -> Iterator[Race]:
    """A million chains of L = 4 and K = 40"""
    chain = check.draw_chain(ROWS, [40] * 4, torch.device("cuda"))
    few = [e[:CHECKED_ROWS] for e in chain[0]], *chain[1:]
    require(max(check.forward_backward_error(*few), check.viterbi_error(*few)) <= 1, "the chain ops")
    yield "forward_backward", partial(ops.forward_backward, *chain), baseline.forward_backward, [tuple(chain)]
    yield "viterbi", partial(ops.viterbi, *chain), baseline.viterbi, chunked(*chain)


def gradient(folder: Path | None) -> Iterator[Race]:
    """log_prob and its backward pass to mean and std, on 200,000 rows with a dense incoming gradient"""
    for name, x, mixture in cases(folder):
        x, grad = x[:200_000], torch.randn(200_000, len(mixture[0]), device="cuda")
        require(check.gradient_error(x[:100], *mixture[1:], grad[:100]) <= 1, name)
        ours, theirs = (partial(kernels.gradients, f) for f in (ops.log_prob, baseline.log_prob))
        yield name, partial(ours, x, mixture, grad), theirs, [(x, mixture, grad)]


def shapes(_: Path | None) -> Iterator[Race]:
    """mixture_stats on drawn rows of many shapes, in separate and in wholly overlapping clusters"""
    for name, *arguments in kernels.drawn_shapes():
        x, *mixture = (t.cuda() if isinstance(t, Tensor) else t for t in arguments)
        require(check.mixture_stats_error(x[:130], *mixture) <= 1, name)
        yield name, partial(ops.mixture_stats, x, *mixture), baseline.mixture_stats, chunked(x, *mixture)


def rivals(function: Callable[..., object], ways: list[tuple[Any, ...]], compiled: bool, repeats: int) -> list[float]:
    """The baseline's times in float32 and TF32, and then the same under torch.compile."""
    way = min(ways, key=lambda way: milliseconds(partial(function, *way), 2)) if len(ways) > 1 else ways[0]
    times = []
    for form in [function, torch.compile(function, dynamic=False)] if compiled else [function]:
        torch.compiler.reset()
        times.append(milliseconds(partial(form, *way), repeats))
        with tensor_float_32():
            times.append(milliseconds(partial(form, *way), repeats))
    return times


def main() -> None:
    sections = {function.__name__: function for function in (iteration, fit, chains, gradient, shapes)}
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)}; by default, all")
    parser.add_argument("--data", type=Path, help="as for python -m bench; each layer's rows are repeated to a million")
    parser.add_argument("--compile", action="store_true", help="also the baseline under torch.compile, which is slow")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}")
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", "TensorFloat32")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    forms = ["float32", "TF32"] + ["float32, compiled", "TF32, compiled"] * arguments.compile
    for section in arguments.sections or sections:
        print(f"\n{section}: {sections[section].__doc__}.\n")
        print(f"| case | pyig | {' | '.join(forms)} |\n{'|---' * (2 + len(forms))}|")
        for name, ours, theirs, ways in sections[section](arguments.data):
            repeats = 1 if section == "fit" else 7
            own, times = milliseconds(ours, repeats), rivals(theirs, ways, arguments.compile, repeats)
            print(f"| {name} | {own:.2f} ms | {' | '.join(f'{t / own:.1f}×' for t in times)} |", flush=True)


if __name__ == "__main__":
    main()
