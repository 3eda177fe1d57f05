"""What a fitted estimator can do. Its public attributes are the truth; the packed chain follows them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data
from torch import Tensor

from pyig.models.chain import Chain
from pyig.models.rows import Rows
from pyig.models.sampling import draw
from pyig.ops.backend import defers_errors

# Each estimator's last chain, with a copy of the attributes that it was made from. Packing costs more than a small
# call does. It is kept out here so that estimators pickle, clone and compare as plain attributes.
_chains: "WeakKeyDictionary[Fitted, tuple[list[Any], Chain]]" = WeakKeyDictionary()


def as_parameter(value: Any, device: torch.device) -> Tensor:
    tensor = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value, dtype=np.float64))
    return tensor.to(device, torch.float64, copy=True)


def generator_of(random_state: Any) -> np.random.Generator:
    """None gives fresh entropy. NumPy's global state is never used."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    return np.random.default_rng(random_state)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return type(a) is type(b) and a.device == b.device and torch.equal(a, b)
    return np.array_equal(a, b)


class Fitted(DensityMixin, BaseEstimator, ABC):
    _layered: ClassVar[bool]  # whether X is a list of layers
    random_state: Any
    device: Any
    weights_: Any

    @abstractmethod
    def _families(self, L: int) -> list[bool]:
        """Whether each layer is rectified."""

    @abstractmethod
    def _get_parameters(self) -> list[Any]:
        """The fitted attributes, in the order of Chain.tensors."""

    @abstractmethod
    def _put_parameters(self, values: list[Any]) -> None: ...

    def __sklearn_is_fitted__(self) -> bool:
        return all(hasattr(self, name) for name in ("weights_", "means_", "stds_"))

    def _chain(self, device: torch.device) -> Chain:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or partial_fit first.")
        values = self._get_parameters()
        rectified = self._families(len(values) // 3)
        known, chain = _chains.get(self, ([], None))
        current = chain and (chain.weights.device, chain.rectified) == (device, rectified)
        if not (chain and current and all(map(_same, values, known))):
            chain = Chain.of([as_parameter(value, device) for value in values], rectified)
            _chains[self] = [v.clone() if isinstance(v, Tensor) else deepcopy(v) for v in values], chain
        return chain

    def _rows_and_chain(self, X: Any, sample_weight: Any = None) -> tuple[Rows, Chain]:
        rows = Rows(X, self._layered, sample_weight, self.device)
        chain = self._chain(rows.device)
        widths = [mean.shape[-1] for mean in chain.means]
        if hasattr(X, "columns") or hasattr(self, "feature_names_in_"):
            validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        if rows.widths != widths:
            got, wanted = (w if self._layered else w[0] for w in (rows.widths, widths))
            raise ValueError(
                f"X has {got} features, but {type(self).__name__} is expecting {wanted} features as input."
            )
        return rows, chain

    def _map(self, X: Any, f: Callable[[Chain, list[Tensor]], tuple[Tensor, ...] | list[Tensor]]) -> list[Any]:
        """Join what f gives for each batch. Its last result is NaN for a bad row on a GPU."""
        rows, chain = self._rows_and_chain(X)
        with rows.explained(chain.rectified):
            parts = zip(*(f(chain, batch.layers) for batch in rows.batches(chain.batch_rows())), strict=True)
            results = [torch.cat(part) if len(part) > 1 else part[0] for part in parts]
            if defers_errors(rows.device) and results[-1].isnan().any():
                raise ValueError("The log-likelihood of X is NaN.")
        return list(map(rows.give_back, results))

    def _total(self, X: Any, sample_weight: Any = None) -> tuple[float, float]:
        """The weighted sum of the rows' log-likelihoods, and of their weights."""
        rows, chain = self._rows_and_chain(X, sample_weight)
        total: Any = 0.0
        n: Any = 0.0
        with rows.explained(chain.rectified):
            for layers, weight in rows.batches(chain.batch_rows()):
                each = chain.log_likelihood(layers)
                total = total + (each.sum() if weight is None else each @ weight)
                n = n + (len(each) if weight is None else weight.sum())
            if math.isnan(total) or n == 0:
                raise ValueError("X has no rows with weight." if n == 0 else "The log-likelihood of X is NaN.")
        return float(total), float(n)

    def score_samples(self, X: Any) -> Any:
        """Give each row's log-likelihood, in nats."""
        return self._map(X, lambda chain, batch: [chain.log_likelihood(batch)])[0]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Give the mean log-likelihood of a row."""
        total, n = self._total(X, sample_weight)
        return total / n

    def _n_parameters(self) -> int:
        values = self._get_parameters()
        transitions = values[1 : len(values) // 3]
        return sum(math.prod(v.shape) for v in values) - 1 - sum(map(len, transitions))

    def bic(self, X: Any) -> float:
        """Give the Bayesian information criterion on X. Lower is better."""
        total, n = self._total(X)
        return self._n_parameters() * math.log(n) - 2 * total

    def aic(self, X: Any) -> float:
        """Give Akaike's information criterion on X. Lower is better."""
        return -2 * self._total(X)[0] + 2 * self._n_parameters()

    def _sample(self, n_samples: int) -> tuple[list[Any], Any]:
        if not isinstance(n_samples, int | np.integer) or n_samples < 1:
            raise ValueError(f"n_samples must be a positive integer, not {n_samples!r}.")
        like = getattr(self, "weights_", None)
        device = like.device if isinstance(like, Tensor) else torch.device("cpu")
        layers, states = draw(self._chain(device), int(n_samples), generator_of(self.random_state))
        if isinstance(like, Tensor):
            return [torch.from_numpy(x).to(device) for x in layers], torch.from_numpy(states).to(device)
        return layers, states
