"""Where EM starts: clusters of a bounded sample of the whole."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from pyig import ops
from pyig.models import seeds
from pyig.models.chain import Chain
from pyig.models.clusters import Sample
from pyig.models.joining import centres_of, join_down, parameters_of
from pyig.models.ranks import Ranks
from pyig.models.rows import Batch, Rows, concatenate
from pyig.ops import checks

_FEW_UNITS = 16  # with more, one row is too noisy a centre, and each moves to the mean of its nearest rows
_FEW_ROWS = 4  # with no more a centre, each row pulls its own centre so near that none would change sides


def begin(
    rows: Rows,
    ranks: Ranks,
    sizes: list[int],
    K: list[int],
    rectified: list[bool],
    centres: list[Tensor] | None,
    min_std: float,
    rng: np.random.Generator,
) -> tuple[Chain, list[ops.Prior]]:
    """Start from the rows nearest to `centres`, or from clusters of its own. `sizes` are the ranks' numbers of rows."""
    layers, weight = _draw_sample(rows, sizes, max(K), rectified, ranks, rng)
    layers = [x if x.dtype.is_signed or x.itemsize == 1 else x.double() for x in layers]  # torch cannot index those
    with rows.explained(rectified):
        samples = list(map(partial(Sample, weight=weight), layers, rectified))
        if centres is None:
            found = map(partial(_find_centres, min_std=min_std, rng=rng), samples, K)
            centres = [c.to(rows.device) for c in ranks.gather([c.cpu() for c in found])[0]]
        clusters = list(map(Sample.clusters, samples, centres))
        stats, priors = [c.stats for c in clusters], [c.prior() for c in clusters]
    fits = list(map(partial(parameters_of, min_std=min_std), stats, centres, rectified, priors))
    weights = fits[0].log_weight.exp()
    even = [weights.new_full(K[i : i + 2], 1 / K[i + 1]) for i in range(len(K) - 1)]
    return Chain(weights, even, [fit.mean for fit in fits], [fit.std for fit in fits], rectified), priors


def _draw_sample(
    rows: Rows, sizes: list[int], K: int, rectified: list[bool], ranks: Ranks, rng: np.random.Generator
) -> Batch:
    """The same rows on every rank, and the same that one process would draw from all the shards in order."""
    N, most = sum(sizes), max(8192, 32 * K)
    chosen = np.sort(rng.choice(N, most, replace=False, shuffle=False)) if most < N else np.arange(N)
    chosen -= sum(sizes[: ranks.rank])
    chosen = chosen[(chosen >= 0) & (chosen < sizes[ranks.rank])]
    if not ranks.together:
        return rows.take(chosen)
    with ranks.failing_together(), rows.explained(rectified):
        own = rows.take(chosen)
        for x, family in zip(own.layers, rectified, strict=True):  # only this rank can say where a bad value is
            checks.check_rows(x, family)
    sample = concatenate(ranks.gather(_moved(own, torch.device("cpu"))))
    return _moved(sample, rows.device)


def _moved(batch: Batch, device: torch.device) -> Batch:
    return Batch([x.to(device) for x in batch.layers], None if batch.weight is None else batch.weight.to(device))


def _find_centres(sample: Sample, K: int, min_std: float, rng: np.random.Generator) -> Tensor:
    x, weight = sample.x, sample.weight
    centres = seeds.choose_seeds(x, sample.spread, weight, K, rng)
    if len(centres) == K:
        return centres
    clusters = sample.clusters(centres)
    if x.shape[1] > _FEW_UNITS and len(x) > _FEW_ROWS * len(centres):
        centres = centres_of(clusters.stats, centres)
        clusters = sample.clusters(centres)
    return join_down(x, weight, centres, clusters.stats, K, sample.rectified, clusters.prior(), min_std)
