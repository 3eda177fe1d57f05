"""Fitting in scikit-learn's conventions, shared by the mixtures and the layer HMM."""

import math
import os
import warnings
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import validate_data
from torch import Tensor

from pyig import ops, store
from pyig.models import start
from pyig.models.chain import Chain, Evidence
from pyig.models.em import Average, Fit, expect
from pyig.models.fitted import Fitted, as_parameter, generator_of
from pyig.models.leaps import Leaps
from pyig.models.ranks import Ranks
from pyig.models.rows import Rows
from pyig.models.rule import Rule
from pyig.ops.backend import backend_for
from pyig.ops.checks import LARGEST, MOST_COMPONENTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SETTINGS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_iter": (lambda v: isinstance(v, Integral) and int(v) >= 1, "a positive integer"),
    "n_init": (lambda v: isinstance(v, Integral) and int(v) >= 1, "a positive integer"),
    "tol": (lambda v: v is None or (isinstance(v, Real) and float(v) >= 0), "None or a number, 0 or more"),
    "prior": (lambda v: v is None or (isinstance(v, Real) and 0 <= float(v) < math.inf), "a strength, 0 or more"),
    "min_std": (lambda v: isinstance(v, Real) and 0 <= float(v) <= LARGEST, f"a number from 0 to {LARGEST:g}"),
    "step_size": (lambda v: v is None or (isinstance(v, Real) and 0 < float(v) <= 1), "None or a number in (0, 1]"),
    "update": (lambda v: v in ("exact", "paper"), "'exact' or 'paper'"),
    "algorithm": (lambda v: v in ("batch", "online"), "'batch' or 'online'"),
}
_RESULTS = ("converged_", "n_iter_", "history_", "lower_bound_", "n_features_in_", "feature_names_in_", "_rows_seen")


class Estimator(Fitted):
    n_components: Any
    max_iter: int
    tol: float | None
    n_init: int
    update: str
    prior: float | None
    min_std: float
    algorithm: str
    step_size: float | None
    warm_start: bool
    distributed: bool

    # Beside the parameters, what a later fit needs in order to go on.
    _priors: list[ops.Prior] | None = None
    _average: Average | None = None
    _average_gave = 0
    _rows_seen = 0.0

    @abstractmethod
    def _sizes(self, L: int) -> list[Any]:
        """Each layer's K."""

    def _given(self, rows: Rows) -> list[Tensor | None]:
        """The user's starting parameters, in the order of Chain.tensors."""
        return [None for _ in range(3 * len(rows.widths))]

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, callback: Callable[[], object] | None = None
    ) -> Self:
        """Fit by EM. X is an array, a tensor, a memory map, or a source of batches that can be read again and again.

        `callback` is called after each pass over the data. An error or Ctrl-C leaves the estimator as it was.
        """
        warm = self.warm_start and self.__sklearn_is_fitted__()
        rows, ranks, sizes, rng = self._prepare(X, sample_weight, warm)
        if warm and not sum(sizes):
            raise ValueError("X has no rows with weight.")
        best = None
        for _ in range(1 if warm else self.n_init):
            fit = self._resume(rows, ranks, sizes, rng) if warm else self._begin(rows, ranks, sizes, rng)
            fit.average = self._resume_average(fit.chain) if warm and self.algorithm == "online" else None
            tol = fit.default_tolerance(sum(sizes)) if self.tol is None else self.tol
            history, converged = self._run(fit, self._passes(fit, rows, ranks, sizes, rng, warm, tol), tol, callback)
            if best is None or history[-1] > best[1][-1]:
                best = fit, history, converged
        assert best is not None
        fit, history, converged = best
        if not converged and tol > 0:
            message = f"EM had not settled to tol={tol:.3g} after {self.max_iter} passes. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._keep(fit, X, rows, history, converged)
        self._rows_seen = float(sum(sizes))
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step of online EM on a batch. Batches must be shuffled, and the first sets the start."""
        warm = self.__sklearn_is_fitted__()
        rows, ranks, sizes, rng = self._prepare(X, sample_weight, warm)
        fit = self._resume(rows, ranks, sizes, rng) if warm else self._begin(rows, ranks, sizes, rng)
        fit.average = self._resume_average(fit.chain) if warm else None
        evidence = expect(fit.chain, rows.batches(fit.chain.batch_rows()), rows, ranks)
        fit.online_step(evidence, self.step_size)
        if evidence.weight > 0:
            objective = float(evidence.log_likelihood / evidence.weight)
            self._keep(fit, X, rows, [*getattr(self, "history_", []), objective], False)
        return self

    def _prepare(self, X: Any, sample_weight: Any, warm: bool) -> tuple[Rows, Ranks, list[int], np.random.Generator]:
        for name, (good, wanted) in _SETTINGS.items():
            if not good(getattr(self, name)):
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}.")
        ranks = Ranks(self.distributed)
        with ranks.failing_together():
            if warm:
                rows = self._rows_and_chain(X, sample_weight)[0]
            else:
                rows = Rows(X, self._layered, sample_weight, self.device)
            size = rows.count()
        backend_for(rows.device)  # refuses a device without kernels
        weight = size if sample_weight is None else rows.total_weight()
        seed = int(generator_of(self.random_state).integers(2**63))
        sizes, weights, widths, seeds = zip(*ranks.gather((size, weight, rows.widths, seed)), strict=True)
        if any(other != widths[0] for other in widths):
            raise ValueError(f"X must be as wide on every rank, but has widths {list(widths)}.")
        if 0 < sum(weights) < sum(sizes):  # such as weights that sum to 1, which the prior's one row would swamp
            rows.scale_weights(sum(sizes) / sum(weights))
        return rows, ranks, list(sizes), np.random.default_rng(seeds[0])

    def _rule(self, priors: list[ops.Prior]) -> Rule:
        return Rule(priors, float(self.prior or 0), self.update, float(self.min_std))

    def _begin(self, rows: Rows, ranks: Ranks, sizes: list[int], rng: np.random.Generator) -> Fit:
        L = len(rows.widths)
        K, rectified = self._sizes(L), self._families(L)
        if not all(isinstance(k, Integral) and 1 <= int(k) <= MOST_COMPONENTS for k in K):
            raise ValueError(f"n_components must be from 1 to {MOST_COMPONENTS:,}, not {self.n_components!r}.")
        K = list(map(int, K))
        if sum(sizes) < max(K):
            raise ValueError(
                f"X has {sum(sizes)} sample(s) with a weight above zero, fewer than n_components={max(K)}. "
                "Give more rows, or ask for fewer components."
            )
        given = self._given(rows)
        centres = [mean for mean in given[L : 2 * L] if mean is not None] or None
        chain, priors = start.begin(rows, ranks, sizes, K, rectified, centres, float(self.min_std), rng)
        tensors = [found if own is None else own for own, found in zip(given, chain.tensors(), strict=True)]
        return Fit(Chain.of(tensors, rectified), self._rule(priors))

    def _resume(self, rows: Rows, ranks: Ranks, sizes: list[int], rng: np.random.Generator) -> Fit:
        chain = self._chain(rows.device)
        K = list(map(len, chain.means))
        if self._sizes(len(K)) != K:
            raise ValueError(f"n_components is now {self.n_components}, but the fit to go on from has {K}. Fit anew.")
        if self._priors is None:  # the parameters were set by hand
            priors = start.begin(rows, ranks, sizes, K, chain.rectified, chain.means, 0.0, rng)[1]
        else:
            priors = [ops.Prior(p.variance.to(rows.device), p.rate.to(rows.device)) for p in self._priors]
        return Fit(chain, self._rule(priors))

    def _resume_average(self, chain: Chain) -> Average:
        average = self._average
        # The running mean speaks for the parameters that it gave, and not for ones edited since.
        if average is not None and self._average_gave == _fingerprint(chain):
            evidence = Evidence.unflatten([t.to(chain.weights.device) for t in average.evidence.flatten()])
            return Average(evidence, average.seen, average.full)
        seen = max(average.seen if average else self._rows_seen, 1024.0 if self._priors is None else 1.0)
        return Average(chain.expected_evidence(), seen, min(seen, 1024.0))

    def _passes(
        self, fit: Fit, rows: Rows, ranks: Ranks, sizes: list[int], rng: np.random.Generator, warm: bool, tol: float
    ) -> Iterator[float]:
        if self.algorithm == "online":
            return fit.online_passes(rows, ranks, self.max_iter, self.step_size, rng)
        # Who gives the parameters to start from gets EM's own steps, which can be compared with another program's.
        plain = warm or self.update == "paper" or getattr(self, "stds_init", None) is not None
        # A leap would wander from given means, and a stream cannot skip rows.
        free = getattr(self, "means_init", None) is None and None not in ranks.gather(rows.size)
        leaps = Leaps(fit.rule, rows, ranks, sizes, rng, tol)
        least_gain = math.inf if plain else max(tol, 1e-6)
        return fit.batch_passes(rows, ranks, self.max_iter, least_gain, [leaps.anneal, leaps.relay] if free else [])

    def _run(
        self, fit: Fit, passes: Iterator[float], tol: float, callback: Callable[[], object] | None
    ) -> tuple[list[float], bool]:
        history = [-math.inf]
        for objective in passes:
            history.append(objective)
            if callback is not None:
                callback()
            if abs(objective - history[-2]) < tol and not fit.unsettled:
                return history[1:], True
        return history[1:], False

    def _keep(self, fit: Fit, X: Any, rows: Rows, history: list[float], converged: bool) -> None:
        if hasattr(X, "columns") or hasattr(self, "feature_names_in_"):
            validate_data(self, X, skip_check_array=True, ensure_2d=False)
        self._put_parameters([rows.give_back(t.clone()) for t in fit.chain.tensors()])
        self._priors, self._average = fit.rule.priors, fit.average
        self._average_gave = _fingerprint(fit.chain) if fit.average else 0
        self.history_, self.lower_bound_, self.n_iter_, self.converged_ = history, history[-1], len(history), converged
        self.n_features_in_ = sum(rows.widths)

    def plot_history(self, ax: "Axes | None" = None) -> "Axes":
        """Plot `history_`: the objective per row at each pass, or at each call of partial_fit."""
        from matplotlib import pyplot
        from matplotlib.ticker import MaxNLocator

        self._chain(torch.device("cpu"))
        ax = ax or pyplot.subplots(layout="constrained")[1]
        measured = np.diff(self.history_, prepend=-np.inf) != 0
        measured[-1] = True
        ax.plot(measured.nonzero()[0] + 1, np.array(self.history_)[measured], marker=".")
        ax.set(xlabel="step of EM", ylabel="objective (nats per row)", title=type(self).__name__)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        return ax

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a safetensors file, whole or not at all, that `pyig.load` opens."""
        store.write(path, "estimator", *self.to_state(), overwrite)

    def to_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Give JSON values and named tensors, from which `pyig.models.from_state` rebuilds this estimator."""
        cpu, average = torch.device("cpu"), self._average
        groups = {
            "parameter": self._chain(cpu).tensors(),
            "prior": [t for prior in self._priors or [] for t in prior[:2]],
            "average": average.evidence.flatten() if average else [],
        }
        tensors = {f"{group}.{i}": t for group, members in groups.items() for i, t in enumerate(members)}
        settings = self.get_params()
        for name in [name for name, value in settings.items() if name.endswith("_init") and np.ndim(value)]:
            tensors[name] = as_parameter(settings.pop(name), cpu)
        settings["device"] = None  # the file may be opened on a machine without it
        if not isinstance(self.random_state, Integral):
            settings["random_state"] = None
        meta = {
            "class": next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("pyig.")),
            "settings": {name: np.asarray(value).tolist() for name, value in settings.items()},
            "results": {name: np.asarray(vars(self)[name]).tolist() for name in _RESULTS if name in vars(self)},
            "average": average and [average.seen, average.full, self._average_gave],
            "tensors": isinstance(self.weights_, Tensor),
        }
        return meta, tensors

    @classmethod
    def _from_state(cls, meta: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        def group(name: str) -> list[Tensor]:
            return [tensors[f"{name}.{i}"] for i in range(sum(key.startswith(f"{name}.") for key in tensors))]

        given = {name: tensor.numpy() for name, tensor in tensors.items() if name.endswith("_init")}
        self = cls(**meta["settings"], **given)
        self._put_parameters([t if meta["tensors"] else t.numpy() for t in group("parameter")])
        self.__dict__.update({name: meta["results"][name] for name in _RESULTS if name in meta["results"]})
        if "feature_names_in_" in vars(self):
            self.feature_names_in_ = np.array(self.feature_names_in_, dtype=object)
        self._priors = list(map(ops.Prior, group("prior")[::2], group("prior")[1::2])) or None
        if meta["average"]:
            *sizes, self._average_gave = meta["average"]
            self._average = Average(Evidence.unflatten(group("average")), *sizes)
        return self


def _fingerprint(chain: Chain) -> int:
    return zlib.crc32(torch.cat([t.flatten() for t in chain.tensors()]).cpu().numpy().data)
