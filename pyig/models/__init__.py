"""The estimators: one EM loop over statistics that merge."""

from typing import Any

from torch import Tensor

from pyig.models.hmm import LayerHMM
from pyig.models.mixture import GaussianMixture, Mixture, RectifiedMixture

__all__ = ["GaussianMixture", "LayerHMM", "Mixture", "RectifiedMixture", "from_state"]


def from_state(meta: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    """Rebuild the estimator whose `to_state` gave these."""
    classes: dict[str, Any] = {cls.__name__: cls for cls in (GaussianMixture, LayerHMM, RectifiedMixture)}
    return classes[meta["class"]]._from_state(meta, tensors)
