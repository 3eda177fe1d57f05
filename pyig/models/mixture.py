"""Diagonal mixtures: chains of one layer."""

from typing import Any, ClassVar, Self

import torch
from sklearn.utils import Tags
from torch import Tensor

from pyig import ops
from pyig.models.estimator import Estimator
from pyig.models.fitted import as_parameter
from pyig.models.rows import Rows
from pyig.ops import checks


class Mixture(Estimator):
    """The settings and methods of `RectifiedMixture` and `GaussianMixture`.

    Parameters
    ----------
    n_components : the number of components, K.
    max_iter, tol : EM stops after `max_iter` passes, or once the objective per row moves by less than `tol`.
        By default that is 0.001, or for a large model 0.02 K D / max(N, 50,000), where D counts the units that vary.
    n_init : fit this many times from different starts, and keep the best.
    update : "exact" solves each M-step; "paper" fills in the zeros with their expectations, and takes more passes.
    prior : the strength, in rows, of the prior that keeps dead and constant units finite. 0 turns it off.
    min_std : no deviation falls below this.
    algorithm : how `fit` goes: "batch" updates once a pass, "online" once a batch.
    step_size : the constant weight of a new batch in online EM. By default it decays, so that the fit converges.
    weights_init, means_init, stds_init : a start of your own, whole or in part. From given deviations, and after a
        warm start, batch EM takes its plain steps, without momentum.
    warm_start : `fit` goes on from the fitted parameters.
    random_state : the same seed gives the same bits on one machine with as many threads.
    device : where to compute. By default, where X is.
    distributed : fit the shards of all ranks of torch.distributed together.

    Attributes
    ----------
    weights_, means_, stds_ : (K,), (K, D) and (K, D), in float64; tensors if X was one.
    history_ : the objective per row at each pass. In batch EM it is log-likelihood plus log prior. On many rows,
        a slow fit takes several steps in most passes. Those do not measure it, and repeat the last value.
    lower_bound_, n_iter_, converged_ : the last objective, the number of passes, and whether `tol` was met.
    """

    _layered = False
    rectified: ClassVar[bool]

    def __init__(
        self,
        n_components: int = 1,
        *,
        max_iter: int = 100,
        tol: float | None = None,
        n_init: int = 1,
        update: str = "exact",
        prior: float | None = 1.0,
        min_std: float = 0.0,
        algorithm: str = "batch",
        step_size: float | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        stds_init: Any = None,
        warm_start: bool = False,
        random_state: Any = None,
        device: Any = None,
        distributed: bool = False,
    ) -> None:
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    weights_init: Any
    means_init: Any
    stds_init: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.rectified
        return tags

    def _families(self, L: int) -> list[bool]:
        return [self.rectified]

    def _sizes(self, L: int) -> list[Any]:
        return [self.n_components]

    def _get_parameters(self) -> list[Any]:
        return [self.weights_, self.means_, self.stds_]

    def _put_parameters(self, values: list[Any]) -> None:
        self.weights_, self.means_, self.stds_ = values

    def _given(self, rows: Rows) -> list[Tensor | None]:
        given = {name: getattr(self, name) for name in ("weights_init", "means_init", "stds_init")}
        return _checked(given, (self.n_components, rows.widths[0]), rows.device)

    def set_parameters(self, weights: Any, means: Any, stds: Any) -> Self:
        """Become the fitted mixture with these parameters."""
        device = means.device if isinstance(means, Tensor) else torch.device("cpu")
        checks.check_shape("means", shaped := as_parameter(means, device), ("K", "D"))
        tensors: Any = _checked({"weights": weights, "means": shaped, "stds": stds}, shaped.shape, device)
        self._put_parameters([t if isinstance(means, Tensor) else t.numpy() for t in tensors])
        self.n_components, self.n_features_in_ = shaped.shape
        return self

    def assign(self, X: Any) -> ops.Assignment:
        """Give `predict` and `score_samples` together, in one pass."""
        return ops.Assignment(*self._map(X, lambda chain, batch: chain.assign(batch)))

    def predict(self, X: Any) -> Any:
        """Give each row's most probable component."""
        return self.assign(X).index

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and give each row's most probable component."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict_proba(self, X: Any) -> Any:
        """Give each row's posterior over the components, as (N, K)."""
        return self._map(X, lambda chain, batch: chain.posteriors(batch))[0]

    def sample(self, n_samples: int = 1) -> tuple[Any, Any]:
        """Draw rows (N, D), and give each one's component beside them."""
        layers, states = self._sample(n_samples)
        return layers[0], states[:, 0]


class RectifiedMixture(Mixture):
    """A mixture for the outputs of ReLU units: each unit shows max(0, y), and a component makes each y normal.

    `means_` and `stds_` describe y, so a mean may be negative. See `pyig.models.Mixture` for the settings.
    """

    rectified = True


class GaussianMixture(Mixture):
    """A mixture of Gaussians with diagonal covariances. See `pyig.models.Mixture` for the settings."""

    rectified = False

    @property
    def covariances_(self) -> Any:
        """The variances, (K, D)."""
        return self.stds_**2

    @covariances_.setter
    def covariances_(self, variances: Any) -> None:
        self.stds_ = variances**0.5


def _checked(given: dict[str, Any], shape: tuple[int, ...], device: torch.device) -> list[Tensor | None]:
    """Weights, means and deviations from a user, under the names that they came by. Any may be None."""
    tensors = [None if value is None else as_parameter(value, device) for value in given.values()]
    for i, (name, tensor) in enumerate(zip(given, tensors, strict=True)):
        if tensor is not None:
            checks.check_shape(name, tensor, shape if i else shape[:1])
            (checks.check_weights, checks.check_finite, checks.check_deviations)[i](name, tensor)
            if i == 0 and abs(float(tensor.sum()) - 1) > 1e-4:
                raise ValueError(f"{name} must sum to 1, not {float(tensor.sum()):g}.")
    return tensors
