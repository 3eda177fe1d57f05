"""What a network gets wrong."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyig.atlas.fitted import Fitted
from pyig.atlas.passes import check_finite, passing, skipped_note
from pyig.network.classes import match
from pyig.network.sources import Source, open_source

_HELD_BYTES = 1 << 28  # of mistaken inputs; the rest are read again when they are asked for


@dataclass(frozen=True)
class Mistake:
    """`index` is the input's place in the data, `name` its file if known, `confidence` the prediction's probability."""

    index: int
    name: str | None
    label: int
    prediction: int
    label_name: str
    prediction_name: str
    confidence: float
    _origin: Tensor | Source = field(repr=False, compare=False)

    @property
    def input(self) -> Tensor:
        """The input, for `Atlas.image_graph`, `Atlas.mistake_graphs` or `Atlas.path`."""
        if isinstance(self._origin, Tensor):
            return self._origin
        batch = next(self._origin.batches([torch.tensor([self.index])])) if self._origin.repeatable else None
        if batch is None:
            raise ValueError(f"Input {self.index} cannot be read again. Pass the data as a folder or a Dataset.")
        return batch.inputs[0]

    def __str__(self) -> str:
        where = self.name or f"input {self.index}"
        return f"{self.confidence:4.0%}  {where}: {self.label_name} taken for {self.prediction_name}"


def mistakes(fitted: Fitted, data: Any) -> list[Mistake]:
    """Run the network over labelled data, and list its mistakes, the most confident first."""
    network, names = fitted.network, fitted.tables.class_names
    source = open_source(data, fitted.subject.reader)
    labelling = match(source, names)
    unlabelled = ValueError(
        labelling.complaint or "The data has no labels. Pass (inputs, labels), or a folder with a subfolder a class."
    )
    if source.labels is not None and (labelling(source.labels) < 0).all():
        raise unlabelled
    found, held, labelled = [], 0, False
    for batch in passing(
        source, torch.arange(source.size).split(network.batch_size), labelling, "Looking for mistakes"
    ):
        fitted.check_shape(batch.inputs.shape[1:], "Each input of the data")
        run = network.run(batch.inputs, [])
        check_finite(source, batch, run)
        logits = run.logits.cpu().double()
        predictions = logits.argmax(1)
        # Log-odds, since probabilities reach 1 and then tie.
        odds = logits.amax(1) - logits.scatter(1, predictions[:, None], -torch.inf).logsumexp(1)
        labelled |= bool((batch.labels >= 0).any())
        for row in ((predictions != batch.labels) & (batch.labels >= 0)).nonzero()[:, 0].tolist():
            index, label, prediction = int(batch.ids[row]), int(batch.labels[row]), int(predictions[row])
            held += batch.inputs[row].nbytes
            origin = batch.inputs[row].clone() if held <= _HELD_BYTES else source
            about = index, source.name(index), label, prediction, names[label], names[prediction]
            found.append((float(odds[row]), Mistake(*about, float(odds[row].sigmoid()), origin)))
    if not labelled:
        raise unlabelled
    for note in filter(None, (labelling.complaint, skipped_note(source.skipped))):
        warnings.warn(note, stacklevel=3)
    return [mistake for _, mistake in sorted(found, key=lambda pair: -pair[0])]
