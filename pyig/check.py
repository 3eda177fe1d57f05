"""Each op against its twin in `pyig.reference`, for `pyig check` and for the tests.

Every function gives the worst error as a share of its tolerance: at most 1 passes, and NaN never does.
Log-likelihoods must agree within 1e-3 nats + 1e-5 of the value, and the rest within what that implies.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyig import ops, reference
from pyig.ops.backend import is_built, obstacle
from pyig.ops.checks import LIVE_MARGIN


def _tolerance(log_likelihood: Tensor) -> Tensor:
    return 1e-3 + 1e-5 * log_likelihood.abs().nan_to_num(posinf=0)


def _worst(*comparisons: tuple[Tensor, Tensor, Tensor | float]) -> float:
    """Each comparison is (got, wanted, allowed)."""
    shares = [0.0]
    for got, wanted, allowed in comparisons:
        if got.shape != wanted.shape:
            return math.inf
        share = torch.where(got == wanted, 0, (got.double() - wanted).abs() / allowed)
        shares += [share.nan_to_num(math.inf, math.inf).max().item()] if share.numel() else []
    return max(shares)


def log_prob_error(x: Tensor, mean: Tensor, std: Tensor, rectified: bool) -> float:
    wanted = reference.log_prob(x, mean, std, rectified)
    return _worst((ops.log_prob(x, mean, std, rectified), wanted, _tolerance(wanted)))


def gradient_error(x: Tensor, mean: Tensor, std: Tensor, rectified: bool, grad: Tensor) -> float:
    """A gradient is a sum of terms of either sign, so it may be off by 1e-4 of the terms' sizes."""

    def gradients(log_prob: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [t.detach().requires_grad_() for t in inputs]
        out = log_prob(*leaves, rectified)
        return torch.autograd.grad(out, leaves, grad.to(out.dtype))

    got, wanted = gradients(ops.log_prob, x, mean, std), gradients(reference.log_prob, x.double(), mean, std)
    sizes: list[Any] = [0, [], []]
    for m, s, g in zip(mean.double(), std.double(), grad.double().abs().T, strict=True):
        z = ((x - m) / s).abs() + 1
        sizes[0] += g[:, None] * z / s
        sizes[1].append(g @ z / s)
        sizes[2].append(g @ z**2 / s)
    allowed = 1e-4 * sizes[0], 1e-4 * torch.stack(sizes[1]), 1e-4 * torch.stack(sizes[2])
    return _worst(*zip(got, wanted, allowed, strict=True))


def assign_error(x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool) -> float:
    """The index may differ from the twin's only on a tie within the tolerance."""
    got, joint = (
        ops.assign(x, log_weight, mean, std, rectified),
        log_weight + reference.log_prob(x, mean, std, rectified),
    )
    total, chosen = joint.logsumexp(1), joint.gather(1, got.index[:, None])[:, 0]
    return _worst((got.log_likelihood, total, _tolerance(total)), (chosen, joint.amax(1), _tolerance(total)))


def stats_error(got: ops.Stats, x: Tensor, weights: Tensor, slack: Tensor, rectified: bool) -> float:
    """Compare with the statistics of (N, K) `weights`, each of which may be off by `slack`."""
    wanted, x = reference.weighted_stats(x, weights, rectified), x.double()
    on = (x > 0).double() if rectified else torch.ones_like(x)
    slack = slack + 2e-5 * weights
    first, second = torch.zeros_like(wanted.mean), torch.zeros_like(wanted.mean)
    for k, centre in enumerate(wanted.mean):
        distance = on * ((x - centre).abs() + 1e-6 * centre.abs())
        first[k], second[k] = slack[:, k] @ distance, slack[:, k] @ distance**2
    shift = got.mean - wanted.mean
    return _worst(
        (got.count, wanted.count, slack.sum(0)),
        (got.zeros, wanted.zeros, slack.T @ (1 - on)),  # so a unit that is never zero must count exactly none
        (got.positives, wanted.positives, slack.T @ on),
        (got.positives * shift, torch.zeros_like(shift), first),
        (got.scatter + got.positives * shift**2, wanted.scatter, second),
    )


def weighted_stats_error(x: Tensor, weights: Tensor, rectified: bool) -> float:
    exact = weights.double()
    return stats_error(ops.weighted_stats(x, weights, rectified), x, exact, torch.zeros_like(exact), rectified)


def mixture_stats_error(
    x: Tensor, log_weight: Tensor, mean: Tensor, std: Tensor, rectified: bool, row_weight: Tensor | None = None
) -> float:
    got = ops.mixture_stats(x, log_weight, mean, std, rectified, row_weight)
    joint = log_weight + reference.log_prob(x, mean, std, rectified)
    total, r = joint.logsumexp(1), joint.softmax(1)
    weight = torch.ones_like(total) if row_weight is None else row_weight.double()
    slack = 2 * _tolerance(total)[:, None] * r * (1 - r) + r.clamp(1e-200, 2e-7)  # the twin's denormals are rough
    r = r * (joint >= joint.amax(1, keepdim=True) - LIVE_MARGIN)
    of_total = _worst((got.log_likelihood, weight @ total, weight @ _tolerance(total)))
    return max(of_total, stats_error(got, x, weight[:, None] * r, weight[:, None] * slack, rectified))


def maximize_error(stats: ops.Stats, mean: Tensor, std: Tensor, *options: Any) -> float:
    got, wanted = ops.maximize(stats, mean, std, *options), reference.maximize(stats, mean, std, *options)
    return _worst(
        (got.log_weight, wanted.log_weight, 1e-9),
        (got.mean, wanted.mean, 1e-6 * wanted.std + 1e-9 * wanted.mean.abs()),
        (got.std, wanted.std, 1e-6 * wanted.std),
        (got.log_prior, wanted.log_prior, 1e-6 * mean.numel()),
    )


def forward_backward_error(
    log_emissions: Sequence[Tensor], log_initial: Tensor, log_transitions: Sequence[Tensor], row_weight: Any = None
) -> float:
    chain = log_emissions, log_initial, log_transitions
    got, wanted = ops.forward_backward(*chain, row_weight), reference.forward_backward(*chain, row_weight)
    sizes = reference.forward_backward(*chain, None if row_weight is None else row_weight.abs()).pair_counts
    return _worst(
        (got.log_likelihood, wanted.log_likelihood, _tolerance(wanted.log_likelihood)),
        *((a, b, 1e-7 + 1e-3 * b) for a, b in zip(got.posteriors, wanted.posteriors, strict=True)),
        *((a, b, 1e-7 + 1e-3 * size) for a, b, size in zip(got.pair_counts, wanted.pair_counts, sizes, strict=True)),
    )


def viterbi_error(log_emissions: Sequence[Tensor], log_initial: Tensor, log_transitions: Sequence[Tensor]) -> float:
    chain = log_emissions, log_initial, log_transitions
    got, best = ops.viterbi(*chain), reference.viterbi(*chain).log_joint
    states = got.states.T
    joint = log_initial[states[0]].double()
    joint = joint + sum(e.double().gather(1, s[:, None])[:, 0] for e, s in zip(log_emissions, states, strict=True))
    joint = joint + sum(t[a, b] for t, a, b in zip(log_transitions, states[:-1], states[1:], strict=True))
    return _worst((got.log_joint, best, _tolerance(best)), (joint, best, _tolerance(best)))


def cooccurrence_error(*arguments: Any) -> float:
    return _worst((ops.cooccurrence(*arguments), reference.cooccurrence(*arguments), 0.5))


def draw_mixture(N: int, D: int, K: int, rectified: bool, apart: float = 1.0, seed: int = 0) -> list[Tensor]:
    """Draw (x, log_weight, mean, std): float32 rows from a float64 mixture whose means spread by `apart`."""
    options: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    log_weight = torch.randn(K, **options).log_softmax(0)
    mean, std = apart * torch.randn(K, D, **options) - 0.3, (0.3 * min(apart, 1) * torch.randn(K, D, **options)).exp()
    k = torch.randint(K, (N,), generator=options["generator"])
    y = (mean[k] + std[k] * torch.randn(N, D, **options)).float()
    return [y.clamp_min(0) if rectified else y, log_weight, mean, std]


def draw_chain(N: int, K: Sequence[int], device: torch.device, seed: int = 0) -> list[Any]:
    """Draw (log_emissions, log_initial, log_transitions)."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return 3 * torch.randn(shape, generator=generator).to(device)

    transitions = [normal(*K[i : i + 2]).double().log_softmax(1) for i in range(len(K) - 1)]
    return [[normal(N, k) for k in K], normal(K[0]).double().log_softmax(0), transitions]


def errors(device: torch.device) -> Iterator[tuple[str, float]]:
    """Try every op at odd sizes. An op appears once for each of its cases."""
    cases = [(301, 67, 37, True, 1.0), (301, 67, 37, False, 1.0), (301, 67, 37, True, 0.05)]
    if device.type == "cuda":  # where many rows, many units and far clusters each take a path of their own
        for rectified in (True, False):
            cases += [(50_001, 40, 70, rectified, 1.0), (301, 530, 37, rectified, 1.0), (301, 67, 37, rectified, 30.0)]
    for N, D, K, rectified, apart in cases:
        x, log_weight, mean, std = (t.to(device) for t in draw_mixture(N, D, K, rectified, apart))
        weights = (log_weight + reference.log_prob(x, mean, std, rectified)).softmax(1).float()
        weights = weights * (weights > 1e-7)
        stats, prior = reference.weighted_stats(x, weights, rectified), ops.Prior(std[0] ** 2, std[0].sigmoid())
        yield "log_prob", log_prob_error(x, mean, std, rectified)
        yield "log_prob's gradients", gradient_error(x, mean, std, rectified, weights - 0.01)
        yield "assign", assign_error(x, log_weight, mean, std, rectified)
        yield "mixture_stats", mixture_stats_error(x, log_weight, mean, std, rectified)
        yield "weighted_stats", weighted_stats_error(x, weights, rectified)
        for update in ("exact", "paper"):
            yield "maximize", maximize_error(stats, mean, std, rectified, update, prior)
    chain = draw_chain(301, [5, 37, 18], device)
    yield "forward_backward", forward_backward_error(*chain)
    yield "viterbi", viterbi_error(*chain)
    words = torch.randint(11, (3, 14, 9), generator=torch.Generator().manual_seed(0)).to(device)
    yield "cooccurrence", cooccurrence_error(words[:, ::2, ::2] % 7, words, 7, 11, (5, 3), (2, 2), (-2, -1))


def report() -> tuple[str, bool]:
    """Give a table of each op's worst error on each back end, and whether all pass."""
    worst: dict[str, dict[str, float]] = {}

    def run(backend: str, device: torch.device) -> None:
        for op, error in errors(device):
            row = worst.setdefault(op, {})
            row[backend] = max(row.get(backend, 0.0), error)

    for backend in ops.backends():
        with ops.use_backend(backend):
            run(backend, torch.device("cpu"))
    notes = []
    for device in [torch.device("cuda", i) for i in range(torch.cuda.device_count())] or [torch.device("cuda")]:
        if reason := obstacle(device):
            notes.append(f"{device} is {'built, but not checked' if is_built('cuda') else 'not built'}: {reason}")
        else:
            run(str(device), device)
    names = list(worst["log_prob"])
    lines = ["Worst error against the float64 reference, as a share of the tolerance:", ""]
    lines.append(" " * 22 + "".join(f"{name:>14}" for name in names))
    for op, row in worst.items():
        lines.append(f"{op:22}" + "".join(f"{'' if e <= 1 else 'FAILED ':>7}{e:7.3f}" for e in row.values()))
    passed = all(error <= 1 for row in worst.values() for error in row.values())
    return "\n".join([*lines, "", *notes, "Every op passed." if passed else "Some ops FAILED."]), passed
