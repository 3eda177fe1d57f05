"""Where EM creeps on many rows: two ways to take several steps a pass. Each yields the chain after every pass."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from pyig import ops
from pyig.models.chain import Chain, Evidence
from pyig.models.em import expect
from pyig.models.ranks import Ranks
from pyig.models.rows import Rows, prime_from
from pyig.models.rule import Rule

# The least that a batch must hold: rows a component, and rows times parameters, which hide a step's overhead.
_FIRST_BATCH = 64, 2**22  # with 16 rows, wide layers lose components
_FEWEST_BATCHES = 20  # that the rows must make at that size; with 12, nothing is gained
_DOUBLING, _PASSES = 40, 5  # batches double in size every so many steps, until they have added up to so many passes
_MOMENTUM = 0.6
_ANCHOR = 4  # rows

_BLOCK = 128, 2**25
# The blocks' statistics are (1 + blocks) / 2 steps old on average. A lead times its span of more than that diverges.
_BLOCKS, _LEAD, _SPAN = 3, 1.0, 2
_UNEVEN = 0.5  # by chance, a block's counts are off by under a tenth of its rows


@dataclass(frozen=True)
class Leaps:
    """Both go on from a chain and the evidence of all rows that gave it, and yield nothing if the rows are too few.

    Each batch is every n-th row of all the ranks' rows together. `sizes` count those that have weight.
    """

    rule: Rule
    rows: Rows
    ranks: Ranks
    sizes: list[int]
    rng: np.random.Generator
    tol: float

    def anneal(self, chain: Chain, evidence: Evidence) -> Iterator[Chain]:
        """Steps on small batches, whose noise also shakes EM out of poor maxima."""
        stride = self._most_batches(chain, *_FIRST_BATCH)
        if stride < _FEWEST_BATCHES:
            return
        rng = np.random.default_rng(self.ranks.gather(self.rng.integers(2**63))[0])
        anchor, before, passes = self._anchor(evidence), chain, 0.0
        for whole in range(1, _PASSES + 1):
            while passes < whole:
                n = prime_from(round(stride))
                start, _ = self.rule.ahead(before, chain, _MOMENTUM)
                seen = self._expect(start, int(rng.integers(n)), n)
                before, (chain, _) = chain, self.rule.maximize(seen + anchor, start)
                passes, stride = passes + 1 / n, stride * 0.5 ** (1 / _DOUBLING)
            yield chain

    def relay(self, chain: Chain, evidence: Evidence) -> Iterator[Chain]:
        """Incremental EM: each step renews the statistics of one block of the rows, until a pass gains little."""
        if not self.tol or self._most_batches(chain, *_BLOCK) < _BLOCKS:
            return
        blocks, chains = [evidence * (1 / _BLOCKS)] * _BLOCKS, deque([chain], _SPAN + 1)
        last, falls = -math.inf, 0
        while falls < 2:
            for block in range(_BLOCKS):
                start, _ = self.rule.ahead(chains[0], chains[-1], _LEAD)
                blocks[block] = self._expect(start, block, _BLOCKS)
                evidence = reduce(add, blocks)
                chain, log_prior = self.rule.maximize(evidence, start)
                chains.append(chain)
            yield chain
            objective = float(evidence.log_likelihood + log_prior) / float(evidence.weight)
            # Rows whose clusters repeat in step with the blocks would renew each component only once a pass.
            off = _BLOCKS * blocks[0].layers[0].count - evidence.layers[0].count
            if off.abs().sum() > _UNEVEN * evidence.weight or not abs(objective - last) > 2 * self.tol:
                return
            last, falls = objective, falls + (objective < last)

    def _most_batches(self, chain: Chain, rows_a_component: int, work: int) -> float:
        work *= 1 if all(self.ranks.gather(chain.weights.is_cpu)) else 64
        entries = sum(mean.numel() for mean in chain.means)
        return sum(self.sizes) / max(rows_a_component * max(map(len, chain.means)), work // (entries + 128))

    @cached_property
    def _offset(self) -> int:
        lengths: list[Any] = self.ranks.gather(self.rows.size)
        return sum(lengths[: self.ranks.rank])

    def _expect(self, chain: Chain, first: int, n: int) -> Evidence:
        batches = self.rows.batches(chain.batch_rows(), (first - self._offset) % n, n)
        return expect(chain, batches, self.rows, self.ranks, checked=True)

    def _anchor(self, evidence: Evidence) -> Evidence:
        """A few rows' worth of each component, which keep a rare one in place through batches that miss it."""
        few = _ANCHOR * evidence.weight / sum(self.sizes)

        def thinned(stats: ops.Stats) -> ops.Stats:
            share = (few / stats.count).clamp_max(1)
            moments = stats.moments * share[:, None]
            moments[2] = stats.mean
            return replace(stats, count=stats.count * share, moments=moments)

        pairs = [pairs * (few / pairs.sum(1, keepdim=True)).clamp_max(1) for pairs in evidence.pairs]
        return Evidence(list(map(thinned, evidence.layers)), pairs)
