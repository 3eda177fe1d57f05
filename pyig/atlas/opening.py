"""Opening a stored atlas or estimator."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pyig import models, store
from pyig.atlas import storage
from pyig.atlas.atlas import Atlas
from pyig.atlas.fitted import Fitted
from pyig.atlas.subject import Subject
from pyig.network.images import Transform
from pyig.network.zoo import Recipe, check_unnamed


def load(
    path: str | os.PathLike[str],
    model: nn.Module | str | None = None,
    data: Any = None,
    transform: Transform | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
) -> Any:
    """Open an atlas, or an estimator that was saved by itself. Nothing in the file is ever run.

    By itself an atlas draws class graphs by likelihood. The rest needs `model`, and class graphs by effect need `data`
    too; an atlas that was fitted from a model's name and a folder finds them again. `weights` and `device` go with a
    model that is given or remembered by name, as in `pyig.fit`.
    """
    stored = store.read(path)
    if stored.kind == "estimator":
        return models.from_state(stored.meta, stored.tensors)
    if stored.kind != "atlas":
        raise ValueError(f"{path} is a {stored.kind}, not an atlas. Run the fit again to finish it.")
    parts = storage.unpack(stored, path)
    remembered: Recipe | None = parts["origin"].recipe
    chosen: nn.Module | Recipe | None = model if isinstance(model, nn.Module) else None
    if isinstance(model, str):
        chosen = Recipe.of(model, None)
        if remembered and (remembered.name in (model, chosen.name) or remembered.runs_a_file):
            chosen = replace(chosen, weights=remembered.weights)
    elif model is None and remembered and not remembered.runs_a_file:
        chosen = remembered
    if weights is not None and isinstance(chosen, Recipe):
        chosen = replace(chosen, weights=os.path.abspath(weights))
    subject = Subject(parts["origin"], chosen, data, transform, device)
    if isinstance(model, nn.Module):
        check_unnamed(weights, device)
        _ = subject.network  # refuses another model now, rather than at the first question
    return Atlas(Fitted(parts["tables"], parts["vocabulary"], subject))
