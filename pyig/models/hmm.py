"""The layer HMM: one hidden state per layer, in a Markov chain from the lowest layer up."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyig import ops
from pyig.models.estimator import Estimator


class LayerHMM(Estimator):
    """A chain of fixed depth, in which each layer has its own states, emissions and transitions.

    X is a list of one (N, D_l) matrix per layer. `n_components` and `family` ("rectified" or "gaussian") are one
    value, or one per layer. The other settings are those of `pyig.models.Mixture`.

    Attributes
    ----------
    weights_ : (K_1,), the first layer's probabilities.
    transitions_ : a list of (K_{l-1}, K_l), whose rows sum to 1.
    means_, stds_ : lists of (K_l, D_l).
    """

    _layered = True

    def __init__(
        self,
        n_components: int | Sequence[int] = 1,
        *,
        family: str | Sequence[str] = "rectified",
        max_iter: int = 100,
        tol: float | None = None,
        n_init: int = 1,
        update: str = "exact",
        prior: float | None = 1.0,
        min_std: float = 0.0,
        algorithm: str = "batch",
        step_size: float | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        device: Any = None,
        distributed: bool = False,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def _per_layer(self, name: str, L: int) -> list[Any]:
        value = getattr(self, name)
        values = list(value) if np.ndim(value) else [value] * L
        if len(values) != L:
            raise ValueError(f"{name} has {len(values)} entries, but there are {L} layers. Give one for each.")
        return values

    def _sizes(self, L: int) -> list[Any]:
        return self._per_layer("n_components", L)

    def _families(self, L: int) -> list[bool]:
        families = self._per_layer("family", L)
        if not set(families) <= {"rectified", "gaussian"}:
            raise ValueError(f"family must be 'rectified' or 'gaussian', not {families}.")
        return [family == "rectified" for family in families]

    def _get_parameters(self) -> list[Any]:
        return [self.weights_, *self.transitions_, *self.means_, *self.stds_]

    def _put_parameters(self, values: list[Any]) -> None:
        L = len(values) // 3
        self.weights_, self.transitions_ = values[0], values[1:L]
        self.means_, self.stds_ = values[L : 2 * L], values[2 * L :]

    def decode(self, X: Any) -> ops.Paths:
        """Give each row's most probable path (N, L), and its log-probability together with the row."""
        return ops.Paths(*self._map(X, lambda chain, batch: chain.decode(batch)))

    def predict(self, X: Any) -> Any:
        """Give each row's most probable path, as (N, L)."""
        return self.decode(X).states

    def predict_proba(self, X: Any) -> list[Any]:
        """Give each layer's posteriors, as a list of (N, K_l)."""
        return self._map(X, lambda chain, batch: chain.posteriors(batch))

    def sample(self, n_samples: int = 1) -> tuple[list[Any], Any]:
        """Draw a list of each layer's rows, and give their states (N, L) beside it."""
        return self._sample(n_samples)
