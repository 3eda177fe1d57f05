"""The EM loop, in batch and online form."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from operator import add

import numpy as np
import torch
from torch import Tensor

from pyig.models.chain import Chain, Evidence
from pyig.models.ranks import Ranks
from pyig.models.rows import Batch, Rows
from pyig.models.rule import Rule, reseed

_DECAY, _PATIENCE = 0.6, 5  # after t batches, the step is (1 + (t - 1) / patience) ** -decay
_MOST_BATCHES = 512  # in a pass over an array. More steps cost more than they gain, once they have decayed
_CREEP, _MOMENTUM = 0.25, 0.9  # momentum sets in when a step gains this share of the last one's gain, and grows to this
_FAR = 10  # a leap pays if a step gains this many times the least, and this many passes are left
_LEAST_TOLERANCE, _OF_CHANCE = 1e-3, 0.02
_MANY_ROWS = 50_000  # passes over fewer are cheap, and their EM often rests on a plateau
_MOST_RESEEDS = 5  # a component that keeps dying is left so: the data has no use for it

Leap = Callable[[Chain, Evidence], Iterator[Chain]]


@dataclass(frozen=True)
class Average:
    """Online EM's running mean of the evidence per row."""

    evidence: Evidence
    seen: float  # rows so far
    full: float  # rows in a full batch

    def include(self, evidence: Evidence, n: float, step_size: float | None) -> "Average":
        seen, full = self.seen + n, max(self.full, n)
        step = step_size or (1 + (seen / full - 1) / _PATIENCE) ** -_DECAY
        step *= n / full  # a short batch counts for its size
        mean = self.evidence * (1 - step) + evidence * (step / n)
        return Average(mean, seen, full)


def expect(chain: Chain, batches: Iterable[Batch], rows: Rows, ranks: Ranks, checked: bool = False) -> Evidence:
    """The E-step over every rank's batches. If an earlier pass has `checked` them, it does not wait for a GPU."""
    with ranks.failing_together(), rows.explained(chain.rectified):
        evidence = reduce(add, (chain.expect(*batch) for batch in batches))
        if not (checked or math.isfinite(evidence.log_likelihood)):  # how a GPU reports a bad value
            raise ValueError("The log-likelihood of X is not finite.")
    return ranks.merge(evidence)


@dataclass
class Fit:
    """A chain on its way to the maximum. Each kind of pass yields the objective per row, before its updates."""

    chain: Chain
    rule: Rule
    average: Average | None = None
    unsettled: bool = False  # the last objective says nothing of convergence: in a leap, or after re-seeding

    def default_tolerance(self, rows: int) -> float:
        """Chance alone gives each parameter half a nat, over all rows. Far smaller gains do little for other rows."""
        each, units = _OF_CHANCE / max(rows, _MANY_ROWS), 0  # a unit of a component has two parameters
        if each * sum(mean.numel() for mean in self.chain.means) > _LEAST_TOLERANCE:
            for mean, std, prior in zip(self.chain.means, self.chain.stds, self.rule.priors, strict=True):
                varied = ((mean - mean[0]).abs() > 1e-3 * std).any(0) & (prior.rate > 0.01)
                units += len(mean) * int(varied.sum())
        return max(_LEAST_TOLERANCE, each * units)

    def batch_passes(
        self, rows: Rows, ranks: Ranks, most: int, least_gain: float, leaps: list[Leap]
    ) -> Iterator[float]:
        """Where EM creeps, each step starts ahead of the last one's result, if that gains more than `least_gain`.

        While it has far to go, a step starts where the next of `leaps` lands, on the same condition. A leap's own
        passes do not measure the objective, and repeat the last one.
        """

        def measure(chain: Chain, log_prior: Tensor | None) -> tuple[Chain, Evidence, float]:
            evidence = expect(chain, rows.batches(chain.batch_rows()), rows, ranks)
            log_prior = self.rule.log_prior(chain) if log_prior is None else log_prior
            return chain, evidence, float(evidence.log_likelihood + log_prior) / float(evidence.weight)

        before, log_prior, last, gain = self.chain, None, -math.inf, math.inf
        landing: Chain | None = None
        reseeds = run = 0  # `run` counts the steps with momentum
        indices = iter(range(most))
        for index in indices:
            gained = False
            if run:
                share = min(run / (run + 1), _MOMENTUM)
                ahead = (landing, None) if landing else self.rule.ahead(before, self.chain, share)
                start, evidence, objective = measure(*ahead)
                gained = objective - last > least_gain
                run = run + 1 if gained and not landing else 0
            if not gained:
                start, evidence, objective = measure(self.chain, log_prior)
                run = int(objective - last > max(_CREEP * gain, least_gain))
            gain, last = objective - last, objective
            split = reseeds < _MOST_RESEEDS and index + 2 < most and reseed(evidence, start.rectified, index)
            self.unsettled = bool(split)
            if split:
                reseeds, run, last, gain = reseeds + 1, 0, -math.inf, math.inf
            before, (self.chain, log_prior) = self.chain, self.rule.maximize(split or evidence, start)
            yield objective
            due = (run or landing) and not split and gain > _FAR * least_gain and most - index > _FAR
            landing = None
            while due and leaps and not landing:
                for chain in islice(leaps.pop(0)(self.chain, evidence), most - index - 3):
                    next(indices)
                    landing, run, self.unsettled = chain, 1, True
                    yield objective

    def online_passes(
        self, rows: Rows, ranks: Ranks, most: int, step_size: float | None, rng: np.random.Generator
    ) -> Iterator[float]:
        size = max(1024, 16 * max(map(len, self.chain.means)))
        if not step_size:
            size = max(size, min((rows.size or 0) // _MOST_BATCHES, self.chain.batch_rows()))
        nothing = Batch([torch.empty(0, D, device=rows.device) for D in rows.widths], None)
        for _ in range(most):
            batches, total, weight = rows.mixed_batches(size, rng), 0.0, 0.0
            # A rank whose shard has run out goes on with empty batches.
            while True:
                batch = next(batches, None)
                if not any(ranks.gather(batch is not None)):
                    break
                evidence = expect(self.chain, [batch or nothing], rows, ranks)
                total, weight = total + float(evidence.log_likelihood), weight + float(evidence.weight)
                self.online_step(evidence, step_size)
            yield total / weight

    def online_step(self, evidence: Evidence, step_size: float | None) -> None:
        n = float(evidence.weight)
        if n == 0:
            return
        if self.average is None:
            average = Average(evidence * (1 / n), n, n)
        else:
            average = self.average.include(evidence, n, step_size)
        # The prior weighs against all rows so far, or against those that a constant step remembers.
        rows = min(average.seen, 2 * average.full / step_size) if step_size else average.seen
        held = average.evidence * rows
        split = reseed(held, self.chain.rectified, int(average.seen))
        self.chain, _ = self.rule.maximize(split or held, self.chain)
        self.average = replace(average, evidence=split * (1 / rows)) if split else average
