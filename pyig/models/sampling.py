"""Drawing rows from a chain. NumPy's normals take half the time of torch's."""

from collections.abc import Callable

import numpy as np

from pyig.models.chain import Chain

_CACHED_VALUES = 2**14


def draw(chain: Chain, n: int, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
    """Give each layer's rows, and their states (n, L)."""
    layers, states = [], np.empty((n, len(chain.means)), np.int64)
    for layer, given in enumerate(zip([chain.weights[None], *chain.transitions], chain.means, chain.stds, strict=True)):
        step, mean, std = (t.cpu().numpy() for t in given)
        choose, rows = _chooser(step, n), np.empty((n, mean.shape[1]))
        size = max(1, _CACHED_VALUES // mean.shape[1])
        for first in range(0, n, size):
            some, y = slice(first, first + size), rows[first : first + size]
            states[some, layer] = state = choose(states[some, layer - 1] if layer else 0, rng.random(len(y)))
            rng.standard_normal(out=y)
            y *= std.take(state, 0)
            y += mean.take(state, 0)
            if chain.rectified[layer]:
                np.maximum(y, 0, out=y)
        layers.append(rows)
    return layers, states


def _chooser(step: np.ndarray, n: int) -> Callable[[np.ndarray | int, np.ndarray], np.ndarray]:
    """From lower states and uniform numbers to the states that follow, in the way that is fastest for n rows."""
    J, K = step.shape
    # Row j of the step covers [j, j + 1), so that one search serves every lower state.
    edges = (step.cumsum(1) / step.sum(1, keepdims=True) + np.arange(J)[:, None]).ravel()

    def search(lower: np.ndarray | int, uniform: np.ndarray) -> np.ndarray:
        return np.minimum(edges.searchsorted(lower + uniform, "right") - lower * K, K - 1)

    cells = 32 << K.bit_length()
    if n < 4 * J * cells + 1000:
        return search
    ends = search(np.arange(J)[:, None], np.arange(cells + 1) / cells)
    table = np.where(ends[:, :-1] == ends[:, 1:], ends[:, 1:], -1)  # -1 where a cell holds an edge

    def look_up(lower: np.ndarray | int, uniform: np.ndarray) -> np.ndarray:
        states = table.take((uniform * cells).astype(np.int64) + lower * cells)
        unsure = np.flatnonzero(states < 0)
        states[unsure] = search(np.broadcast_to(lower, len(states))[unsure], uniform[unsure])
        return states

    return look_up
