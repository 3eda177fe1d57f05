"""The CUDA kernels against the matrix-product baseline, in one run: python -m bench.gpu

It needs no data. Rows are drawn with the share of non-zeros of VGG-16's pool1, pool3 and pool5, from a continuous
distribution, so that the clusters fitted to them overlap. Each baseline is timed at its best chunk size.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from bench import baseline
from pyig import RectifiedMixture, check, ops, reference

LAYERS = [(64, 64, 0.63), (256, 256, 0.33), (512, 512, 0.15)]  # D, K, the share of non-zeros
CHUNKS = [2**15, 2**17, 2**20]
CHECKED_ROWS = 8192
PASSES = 20


def milliseconds(work: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """The median, from the call until the device is idle, after one run that is not counted."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize(device)
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times[1:])


def activations(N: int, D: int, density: float, device: torch.device) -> Tensor:
    """Rectified mixes of a few causes, with noise, in rows of uneven strength and units of uneven firing rate."""
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    y = torch.addmm(normal(N, D), normal(N, 12), normal(12, D), beta=0.5, alpha=12**-0.5).add_(0.4 * normal(D))
    return y.sub_(y[:1000].quantile(1 - density)).relu_().mul_((0.3 * normal(N, 1)).exp())


@contextmanager
def products(precision: str) -> Iterator[None]:
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def variants(function: Callable[..., Any], compiled: bool) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each form of a baseline, with its precision in force while the caller holds it."""
    for name, precision in (("float32", "highest"), ("TF32", "high")):
        with products(precision):
            yield name, function
            if compiled:
                torch.compiler.reset()
                yield f"{name}, torch.compile", torch.compile(function, dynamic=False)


def show(name: str, taken: float, ours: float, error: str) -> None:
    print(f"| {name} | {taken:.2f} | {taken / ours:.1f}× | {error} |", flush=True)


def heading(title: str, error: str) -> None:
    print(f"\n{title}\n\n| | ms | over pyig's | {error} |\n|---|---|---|---|")


def time_mixture_stats(x: Tensor, model: RectifiedMixture, compiled: bool) -> None:
    mixture, some = (model.weights_.log(), model.means_, model.stds_, True), x[:CHECKED_ROWS]
    joint = mixture[0] + reference.log_prob(some, *mixture[1:])
    wanted, live = joint.softmax(1).sum(0), (joint.softmax(1) > 1e-7).sum(1).double().mean()

    def error(stats: Any) -> str:
        nats = (stats.log_likelihood - joint.logsumexp(1).sum()).abs() / len(some)
        return f"{(stats.count - wanted).abs().max():.1e} rows, {nats:.1e} nats a row"

    shape = f"N = {len(x):,}, D = {x.shape[1]}, K = {len(wanted)}"
    heading(
        f"mixture_stats: {shape}; {(some > 0).float().mean():.0%} non-zero, {live:.1f} live posteriors a row", "error"
    )
    ours = milliseconds(partial(ops.mixture_stats, x, *mixture), x.device)
    verdict = "within" if check.mixture_stats_error(some, *mixture) <= 1 else "OUTSIDE"
    show("pyig", ours, ours, f"{error(ops.mixture_stats(some, *mixture))}; {verdict} the tolerance")
    chunk = best_chunk(x, mixture)
    for name, function in variants(mixture_baseline, compiled):
        taken = milliseconds(partial(function, x, mixture, chunk), x.device)
        show(name, taken, ours, error(function(some, mixture, chunk)))


def mixture_baseline(x: Tensor, mixture: tuple[Any, ...], chunk: int) -> baseline.Sums:
    return baseline.mixture_stats(x, *mixture, chunk)


def best_chunk(x: Tensor, mixture: tuple[Any, ...]) -> int:
    return min(CHUNKS, key=lambda chunk: milliseconds(partial(mixture_baseline, x, mixture, chunk), x.device, 3))


def time_fit(x: Tensor, start: RectifiedMixture) -> None:
    """Both go on from one start for the same number of passes. The baseline has the paper's update."""
    given = {"weights_init": start.weights_, "means_init": start.means_, "stds_init": start.stds_}
    model = RectifiedMixture(start.n_components, max_iter=PASSES, tol=0, **given)
    mixture = start.weights_.log(), start.means_, start.stds_, True
    chunk, reached = best_chunk(x, mixture), []

    def fit_baseline() -> None:
        now = mixture
        for _ in range(PASSES):
            count, sums, _ = mixture_baseline(x, now, chunk)
            now = *baseline.paper_update(count.double(), sums.double(), *now[1:]), True
        reached[:] = now

    heading(f"A whole fit of {PASSES} passes", "log-likelihood a row")
    ours = milliseconds(partial(model.fit, x), x.device, 1)
    show("pyig", ours, ours, f"{model.score(x[:CHECKED_ROWS]):.2f}")
    taken = milliseconds(fit_baseline, x.device, 1)
    show("float32", taken, ours, f"{reference.assign(x[:CHECKED_ROWS], *reached).log_likelihood.mean():.2f}")


def time_forward_backward(N: int, device: torch.device, compiled: bool) -> None:
    chain = check.draw_chain(N, [40] * 4, device)
    wanted = reference.forward_backward([e[:CHECKED_ROWS] for e in chain[0]], *chain[1:])

    def error(result: Any) -> str:
        return f"{(result[0][:CHECKED_ROWS] - wanted.log_likelihood).abs().max():.1e} nats"

    heading(f"forward_backward: N = {N:,}, L = 4, K = 40", "worst error")
    ours = milliseconds(partial(ops.forward_backward, *chain), device)
    show("pyig", ours, ours, error(ops.forward_backward(*chain)))
    for name, function in variants(baseline.forward_backward, compiled):
        show(name, milliseconds(partial(function, *chain), device), ours, error(function(*chain)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu tries out this script")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="torch.compile too")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU", "torch", torch.__version__)
    for D, K, density in LAYERS:
        x = activations(args.rows, D, density, args.device)
        model = RectifiedMixture(K, max_iter=5, random_state=0).fit(x)
        time_mixture_stats(x, model, args.compile)
        time_fit(x, model)
    time_forward_backward(args.rows, args.device, args.compile)


if __name__ == "__main__":
    main()
