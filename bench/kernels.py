"""The ops against the matrix-product baseline. Both sides' results are checked before either is timed."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import pyig
from bench import baseline, data
from bench.timing import Call, Result, fastest, race
from pyig import check, ops, reference

CHUNKS = (512, 2048, 8192)
FAMILY = {True: "rectified", False: "Gaussian"}


def require(passed: Any, what: str) -> None:
    if not passed:
        raise SystemExit(f"Wrong result, so nothing is timed: {what}")


def to_numpy(value: Any) -> Any:
    return (
        list(map(to_numpy, value)) if isinstance(value, list) else value.numpy() if isinstance(value, Tensor) else value
    )


def best_baseline(
    function: Callable[..., object], *arguments: Any, chunks: tuple[int, ...] = CHUNKS
) -> tuple[str, Call]:
    libraries = {"NumPy": to_numpy(list(arguments)), "torch": arguments}
    return fastest(
        {
            f"{name}, {n} rows": functools.partial(function, *given, n)
            for name, given in libraries.items()
            for n in chunks
        }
    )


@functools.cache
def fitted(layer: data.Layer, rectified: bool) -> tuple[Tensor, Tensor, Tensor, bool]:
    Mixture = pyig.RectifiedMixture if rectified else pyig.GaussianMixture
    model = Mixture(layer.K, max_iter=10, tol=0, random_state=0).fit(layer.x)
    return model.weights_.log(), model.means_, model.stds_, rectified


def cases(folder: Path | None) -> Iterator[tuple[str, Tensor, tuple[Any, ...]]]:
    for layer in data.layers(folder):
        for rectified in (True, False) if layer.relu else (False,):
            yield (
                f"{layer.name} D={layer.x.shape[1]} K={layer.K} {FAMILY[rectified]}",
                layer.x,
                fitted(layer, rectified),
            )


def checked_race(name: str, x: Tensor, mixture: tuple[Any, ...], ours: Call, theirs: Callable[..., object]) -> Result:
    (K, D), rectified = mixture[1].shape, mixture[3]
    require(check.mixture_stats_error(x[: max(130, 2**25 // (K * D) // 4)][:5000], *mixture) <= 1, name)
    stats, sums = ops.mixture_stats(x, *mixture), baseline.mixture_stats(x, *mixture, 2048)
    require((stats.count - sums.count).abs().sum() < 0.01 * len(x), f"{name}: the baseline's counts")
    require(abs(stats.log_likelihood - sums.log_likelihood) < 0.05 * len(x), f"{name}: the baseline's log-likelihood")
    chunks = CHUNKS[:1] if len(x) <= CHUNKS[0] else CHUNKS if K * D > 1024 else (2048, 8192, 65_536)
    variant, call = best_baseline(theirs, x, *mixture, chunks=chunks)
    flops = 4.0 * len(x) * K * D * (2 + rectified)
    return Result(name, race({"pyig": ours, "baseline": call}), variant, flops, x.nbytes)


def stats_race(name: str, x: Tensor, mixture: tuple[Any, ...]) -> Result:
    return checked_race(name, x, mixture, lambda: ops.mixture_stats(x, *mixture), baseline.mixture_stats)


def mixture_stats(folder: Path | None) -> Iterator[Result]:
    """The fused E-step on 50,000 rows"""
    for case in cases(folder):
        yield stats_race(*case)


def prior_of(x: Tensor) -> ops.Prior:
    return ops.Prior(x.var(0).double() + 1e-3, (x > 0).double().mean(0) + 1e-3)


def our_iteration(x: Tensor, mixture: tuple[Any, ...], prior: ops.Prior) -> object:
    return ops.maximize(ops.mixture_stats(x, *mixture), *mixture[1:], prior=prior)


def their_iteration(x: Any, log_weight: Any, mean: Any, std: Any, rectified: bool, chunk: int) -> object:
    sums = baseline.mixture_stats(x, log_weight, mean, std, rectified, chunk)
    return baseline.paper_update(sums.count, sums.sums, mean, std, rectified)


def iteration(folder: Path | None) -> Iterator[Result]:
    """One whole EM iteration on 50,000 rows: pyig's exact M-step against the baseline's closed form"""
    for name, x, mixture in cases(folder):
        yield checked_race(name, x, mixture, functools.partial(our_iteration, x, mixture, prior_of(x)), their_iteration)
    yield _hmm_iteration([layer.x for layer in data.dense_layers(folder)])


def our_hmm_iteration(xs: list[Tensor]) -> tuple[Call, tuple[Any, ...]]:
    """One pass of a fitted LayerHMM, and its parameters as the baseline takes them."""
    model = pyig.LayerHMM(40, max_iter=10, tol=0, random_state=0, warm_start=True).fit(xs)
    chain = model.weights_.log(), [t.log() for t in model.transitions_], model.means_, model.stds_
    total = baseline.chain_stats(xs, *chain, 2048 if xs[0].is_cpu else 2**17)[0][0].log_likelihood
    require(abs(total / len(xs[0]) - model.score(xs)) < 0.05, "LayerHMM")
    return functools.partial(model.set_params(max_iter=1).fit, xs), chain


def their_hmm_iteration(xs: Any, initial: Any, transitions: Any, means: Any, stds: Any, chunk: int) -> object:
    layers, pairs = baseline.chain_stats(xs, initial, transitions, means, stds, chunk)
    new = [baseline.paper_update(*sums[:2], *old, True) for sums, *old in zip(layers, means, stds, strict=True)]
    return new, [p / p.sum(1)[:, None] for p in pairs]


def _hmm_iteration(xs: list[Tensor]) -> Result:
    ours, chain = our_hmm_iteration(xs)
    variant, call = best_baseline(their_hmm_iteration, xs, *chain)
    times = race({"pyig": ours, "baseline": call})
    return Result("LayerHMM 4 x (D=512 K=40)", times, variant, 12.0 * 40 * sum(x.numel() for x in xs), 4 * xs[0].nbytes)


def drawn_shapes() -> Iterator[tuple[Any, ...]]:
    """A name, and the arguments of mixture_stats."""
    sizes = [(1, 64, 64), (100, 512, 512), (1000, 33, 17), (10**7, 8, 2), (500_000, 8, 16), (100_000, 8, 2048)]
    sizes += [(20_000, 4096, 2), (3000, 4096, 256), (50_001, 67, 37), (10_000, 512, 512)]
    for N, D, K in sizes:
        for apart, rectified in ((3.0, True), (0.01, True), (0.01, False)):
            name = f"N={N:,} D={D} K={K} {FAMILY[rectified]}, {'separate' if apart > 1 else 'overlapping'}"
            yield name, *check.draw_mixture(N, D, K, rectified, apart), rectified


def shapes(_: Path | None) -> Iterator[Result]:
    """mixture_stats on drawn rows of many shapes, in separate and in wholly overlapping clusters"""
    for name, x, *mixture in drawn_shapes():
        yield stats_race(name, x, tuple(mixture))


def gradients(log_prob: Any, x: Tensor, mixture: tuple[Any, ...], grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [t.float().requires_grad_() for t in mixture[1:3]]
    return torch.autograd.grad(log_prob(x, *leaves, mixture[3]), leaves, grad)


def gradient(folder: Path | None) -> Iterator[Result]:
    """log_prob and its backward pass to mean and std, on 20,000 rows with a dense incoming gradient"""
    for name, x, mixture in cases(folder):
        x, grad = x[:20_000], torch.randn(20_000, len(mixture[0]), generator=torch.Generator().manual_seed(0))
        require(check.gradient_error(x[:100], *mixture[1:], grad[:100]) <= 1, name)
        functions = {"pyig": ops.log_prob, "baseline": baseline.log_prob}
        yield Result(
            name, race({who: functools.partial(gradients, f, x, mixture, grad) for who, f in functions.items()})
        )


def chains(_: Path | None) -> Iterator[Result]:
    """60,000 chains of L = 4 and K = 40"""
    from hmmlearn import _hmmc

    emissions, initial, (step, *_) = check.draw_chain(60_000, [40] * 4, torch.device("cpu"))
    chain = emissions, initial, [step] * 3  # hmmlearn has one transition matrix
    few = [e[:500] for e in emissions], *chain[1:]
    require(max(check.forward_backward_error(*few), check.viterbi_error(*few)) <= 1, "the chain ops")
    wanted, path = reference.forward_backward(*few).log_likelihood, reference.viterbi(*few).states
    require(torch.allclose(baseline.forward_backward(*few)[0].double(), wanted, atol=1e-3), "batched torch")
    require((baseline.viterbi(*few, 512) == path).float().mean() > 0.999, "batched torch's paths")
    logs, start, matrix = torch.stack(emissions, 1).double().numpy(), initial.exp().numpy(), step.exp().numpy()
    frames = np.exp(logs)
    require(np.isclose(_hmmc.forward_scaling(start, matrix, frames[0])[0], wanted[0]), "hmmlearn")

    def torch_smooth(chunk: int) -> object:
        parts = zip(*(e.split(chunk) for e in emissions), strict=True)
        return [baseline.forward_backward(part, *chain[1:]) for part in parts]

    def hmmlearn_smooth() -> None:  # its compiled core, without its Python layer
        for frame in frames:
            _, alpha, scaling = _hmmc.forward_scaling(start, matrix, frame)
            beta = _hmmc.backward_scaling(start, matrix, frame, scaling)
            _hmmc.compute_scaling_xi_sum(alpha, matrix, beta, frame)

    def hmmlearn_decode() -> object:
        return [_hmmc.viterbi(start, matrix, frame) for frame in logs]

    for op, in_torch, in_hmmlearn in (
        (ops.forward_backward, torch_smooth, hmmlearn_smooth),
        (ops.viterbi, functools.partial(baseline.viterbi, *chain), hmmlearn_decode),
    ):
        variant, call = fastest({f"{n} rows": functools.partial(in_torch, n) for n in (128, 512, 2048, 8192, 60_000)})
        calls = {"pyig": functools.partial(op, *chain), "batched torch": call, "hmmlearn": in_hmmlearn}
        yield Result(op.__name__, race(calls, rounds=3), variant)


def threads(folder: Path | None) -> Iterator[Result]:
    """One EM iteration on two threads, against one"""
    before = torch.get_num_threads()

    def on(n: int, *arguments: Any) -> None:
        torch.set_num_threads(n)
        our_iteration(*arguments)

    for name, x, mixture in cases(folder):
        calls = {who: functools.partial(on, n, x, mixture, prior_of(x)) for who, n in (("pyig", 2), ("one thread", 1))}
        yield Result(name, race(calls, rounds=3))
    torch.set_num_threads(before)
