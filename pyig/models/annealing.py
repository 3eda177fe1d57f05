"""Where EM creeps on many rows: quick steps on small batches, whose noise also shakes it out of poor maxima."""

from dataclasses import dataclass, replace

import numpy as np

from pyig import ops
from pyig.models.chain import Chain, Evidence
from pyig.models.em import expect
from pyig.models.ranks import Ranks
from pyig.models.rows import Rows, prime_from
from pyig.models.rule import Rule

_ROWS_A_COMPONENT = 64  # in the first batch; with 16, wide layers lose components
_FEWEST_BATCHES = 20  # that the rows must make at that size; with 12, nothing is gained
_DOUBLING, _PASSES = 40, 5  # batches double in size every so many steps, until they have added up to so many passes
_MOMENTUM = 0.6
_ANCHOR = 4  # rows


@dataclass(frozen=True)
class Annealing:
    """Each batch is every n-th row of all the ranks' rows together. `sizes` count those that have weight."""

    rule: Rule
    rows: Rows
    ranks: Ranks
    sizes: list[int]
    rng: np.random.Generator

    def __call__(self, chain: Chain, evidence: Evidence) -> Chain | None:
        """Go on from `chain`, and the evidence of all rows that gave it. None if the rows are too few to gain."""
        entries = sum(mean.numel() for mean in chain.means)
        least = max(_ROWS_A_COMPONENT * max(map(len, chain.means)), 2**22 // (entries + 128))  # hides a step's overhead
        stride = sum(self.sizes) / least
        if stride < _FEWEST_BATCHES:
            return None
        lengths, seeds = zip(*self.ranks.gather((self.rows.size, self.rng.integers(2**63))), strict=True)
        rng, offset = np.random.default_rng(seeds[0]), sum(lengths[: self.ranks.rank])
        anchor, before, passes = self._anchor(evidence), chain, 0.0
        while passes < _PASSES:
            n = prime_from(round(stride))
            first = (int(rng.integers(n)) - offset) % n
            start = self.rule.ahead(before, chain, _MOMENTUM)
            seen = expect(start, self.rows.batches(start.batch_rows(), first, n), self.rows, self.ranks)
            before, (chain, _) = chain, self.rule.maximize(seen + anchor, start)
            passes, stride = passes + 1 / n, stride * 0.5 ** (1 / _DOUBLING)
        return chain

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
