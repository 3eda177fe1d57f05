"""Fitting an atlas: words from a bounded sample of rows, then one survey of all the data."""

import hashlib
import operator
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from pyig.atlas import sample, summary
from pyig.atlas.atlas import Atlas
from pyig.atlas.checkpoint import Checkpoint
from pyig.atlas.fitted import Fitted
from pyig.atlas.passes import check_finite, from_all, from_rank, join_team, passing, progress, team
from pyig.atlas.subject import Origin, Subject, signature
from pyig.atlas.survey import Level, Survey
from pyig.atlas.vocabulary import Vocabulary, clustering_device
from pyig.network import classes, fields
from pyig.network.choice import default_layers, named_layers
from pyig.network.geometry import Field
from pyig.network.images import Reader, Transform, takes_grey
from pyig.network.layers import Layer
from pyig.network.look import Look
from pyig.network.network import Network, Outline, Run
from pyig.network.preparing import settle
from pyig.network.sources import Batch, Folder, Source, open_source
from pyig.network.trace import trace
from pyig.network.zoo import Recipe, check_unnamed, configured


@dataclass(frozen=True)
class _Job:
    network: Network
    source: Source
    labelling: classes.Labelling
    plan: sample.Plan


def fit(
    model: nn.Module | str,
    data: Any,
    layers: Sequence[str] | None = None,
    n_words: int | Sequence[int] | None = None,
    transform: Transform | None = None,
    class_names: classes.ClassNames | None = None,
    family: str = "auto",
    training: str = "generative",
    random_state: int = 0,
    *,
    weights: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    announce: bool = True,
) -> Atlas:
    """Cluster a network's layers into words, and gather how these follow one another in the data.

    Args:
        model: A module, which runs on its own device and is left as it was. Or a name, which the atlas remembers:
            `timm:NAME`, `torchvision:NAME`, `hf:NAME` or `file.py:function`.
        data: A folder of images, a Dataset, a DataLoader, a tensor, or (inputs, labels).
        layers: Module names, as `pyig.layers` lists them. By default the ends of the last five spatial stages, or
            the hidden layers of a network that has none.
        n_words: One number, or one for each of `layers`.
        transform: From a PIL image to an input. A timm or Hugging Face model brings its own.
        class_names: A list, or a file with one name a line. By default the model's own, or else the data's.
        family: "rectified", "gaussian", or "auto": rectified for layers that are never negative and have zeros.
        training: "generative", or "discriminative" to tune spatial layers' words to tell the classes apart.
        random_state: Seeds every random choice. The global random state is left alone.
        weights: For a model given by name: a file with its state_dict.
        device: For a model given by name: where it runs.
        checkpoint: A file to keep progress in. The same call then resumes an interrupted fit. It stays afterwards.
        announce: Whether to print the accuracy at the end, and warn of skipped files. `print(atlas)` shows both.

    Under `torchrun` every process must make this call. Each takes a share of the data, and all get the whole atlas.
    """
    _check_choice("family", family, ("auto", "rectified", "gaussian"))
    _check_choice("training", training, ("generative", "discriminative"))
    if not isinstance(random_state, Integral) or random_state < 0:
        raise ValueError(f"`random_state` must be a whole number of 0 or more, not {random_state!r}.")
    if not isinstance(model, str):
        check_unnamed(weights, device)
    recipe = Recipe.of(model, weights) if isinstance(model, str) else None
    loaded = recipe.load(device) if recipe else configured(model)
    names = [layers] if isinstance(layers, str) else None if layers is None else list(layers)
    join_team()
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(int(random_state))  # for datasets that shuffle or augment
        reader = Reader(transform or loaded.transform, takes_grey(loaded.model))
        source = open_source(data, reader)
        if not source.repeatable and (checkpoint is not None or team()[1] > 1):
            raise ValueError("Checkpoints and torchrun need data that can be indexed, such as a folder or a Dataset.")
        example = source.first()
        traced = trace(loaded.model, example)
        chosen = default_layers(loaded.model, traced, example) if names is None else named_layers(traced, names)
        network = Network(loaded.model, Outline.of(traced, chosen))
        labelling = classes.label(source, traced.n_classes, class_names, loaded.class_names)
        counts = _word_counts(n_words, chosen, names, source.size, len(source.classes or labelling.names))
        plan = sample.Plan(counts, family, training == "discriminative", int(random_state))
        job = _Job(network, source, labelling, plan)
        notes = [labelling.complaint] if labelling.complaint else []
        if clustering_device(network.device) != network.device:
            notes.append(
                f"pyig has no kernels for {network.device}: the network runs there, and words come from the CPU."
            )
        for note in notes:
            warnings.warn(note, stacklevel=2)
        look, reader = settle(data, source, example, traced.axes, reader, transform is not None)
        weights_seen = signature(loaded.model)
        about = repr((plan, labelling, source.fingerprint, network.batch_size))
        digest = hashlib.sha256(about.encode() + _bytes(weights_seen[0]) + _bytes(example)).hexdigest()
        if len(set(from_all(digest))) > 1:
            raise ValueError(
                "Every process must pass the same model, settings and whole data. pyig shares the data out."
            )
        vocabulary, survey = _gather(job, look, Checkpoint(checkpoint, digest))
    folder = source.where if isinstance(source, Folder) else None
    own = reader.transform is not loaded.transform
    origin = Origin(
        network.outline, *weights_seen, recipe, own, folder, source.fingerprint, source.skipped, (*notes,), reader.grey
    )
    subject = Subject(origin, loaded.model, data, reader.transform)
    subject.source, subject.reader = source, reader
    fitted = Fitted(survey.tables(), vocabulary, subject)
    if announce and team()[0] == 0:
        print(f"pyig: {summary.headline(fitted.tables)}", file=sys.stderr)
        for note in summary.notes(fitted)[len(notes) :]:
            warnings.warn(note, stacklevel=2)
    return Atlas(fitted)


def _bytes(values: Tensor) -> bytes:
    return values.double().numpy().tobytes()


def _check_choice(argument: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _word_counts(
    n_words: Any, layers: list[Layer], names: list[str] | None, n_inputs: int, n_classes: int
) -> dict[Layer, int]:
    if n_words is None:
        return {layer: sample.default_n_words(layer, n_inputs, n_classes) for layer in layers}
    names = names or [layer.name for layer in layers]
    counts = list(n_words) if isinstance(n_words, Iterable) else [n_words] * len(names)
    if len(counts) != len(names):
        raise ValueError(f"`n_words` has {len(counts)} numbers for the {len(names)} layers {', '.join(names)}.")
    if not all(isinstance(count, Integral) and 1 <= int(count) <= sample.MOST_WORDS for count in counts):
        raise ValueError(f"`n_words` must be whole numbers from 1 to {sample.MOST_WORDS:,}, not {n_words!r}.")
    return {layer: operator.index(counts[names.index(layer.name)]) for layer in layers}


def _gather(job: _Job, look: Look, checkpoint: Checkpoint) -> tuple[Vocabulary, Survey]:
    """Fit the words and survey the data, or finish doing so."""
    saved = checkpoint.read()
    vocabulary, levels = (saved["vocabulary"], saved["levels"]) if saved else _learn(job, look)
    survey = Survey(levels, look, job.labelling.names, job.plan.seed)
    after = saved["after"] if saved else -1
    if saved:
        survey.merge(saved.pop("survey"))
        job.source.skipped |= saved["skipped"]
        print(f"pyig: resuming from {checkpoint.path}", file=sys.stderr)

    def keep() -> None:
        if checkpoint.due:
            skipped = dict(job.source.skipped)
            checkpoint.write(vocabulary=vocabulary, levels=levels, survey=survey.state(), after=after, skipped=skipped)

    keep()
    for batch, run in _runs(job, torch.arange(job.source.size), "Counting words", after):
        survey.add(batch, run.maps, vocabulary.read(run.maps), run.logits.argmax(1).cpu())
        after = int(batch.ids[-1])
        keep()
    if team()[1] > 1:
        shard, survey = survey, Survey(levels, look, job.labelling.names, job.plan.seed)
        for state, skipped in from_all((shard.state(), job.source.skipped)):
            survey.merge(state)
            job.source.skipped |= skipped
    return vocabulary, survey


def _learn(job: _Job, look: Look) -> tuple[Vocabulary, list[Level]]:
    """Fit the words on a sample, and measure the fields."""
    source, network = job.source, job.network
    n_classes = len(source.classes or job.labelling.names)
    ids = sample.choose_inputs(source.size, source.labels, n_classes, job.plan)
    parts = {}
    for batch, run in _runs(job, ids, "Sampling rows"):
        labels = torch.where(batch.labels >= 0, batch.labels, run.logits.argmax(1).cpu())
        first = int(batch.ids[0])
        parts[first] = sample.take_rows(run.maps, labels, job.plan, len(ids), sample.seeded(job.plan.seed, first, 1))
    parts = {first: part for shard in from_all(parts) for first, part in shard.items()}
    if team()[0] > 0:
        return from_rank(0, None)
    rows, device = sample.Sample.join([parts[first] for first in sorted(parts)]), clustering_device(network.device)
    with progress("Fitting words", len(job.plan.n_words), " layers") as bar:
        vocabulary = sample.fit_vocabulary(rows, job.plan, device, bar.update)
    means = sample.word_means(rows, vocabulary, device)
    del rows
    layers = list(job.plan.n_words)
    in_input = fields.measure(network, look, list(network.layers))
    above = [fields.measure(network, look, [upper.name], lower.name)[0] for lower, upper in pairwise(layers)]
    above.append(Field.whole(layers[-1].grid))
    levels = [
        Level(layer.name, layer.grid, field, field_above, means[layer.name])
        for layer, field, field_above in zip(layers, in_input, above, strict=True)
    ]
    return from_rank(0, (vocabulary, levels))


def _runs(job: _Job, ids: Tensor, description: str, after: int = -1) -> Iterator[tuple[Batch, Run]]:
    """This process's share of some inputs, each batch with the network's run on it."""
    rank, size = team()
    for batch in passing(job.source, ids.split(job.network.batch_size)[rank::size], job.labelling, description, after):
        run = job.network.run(batch.inputs)
        check_finite(job.source, batch, run)
        yield batch, run
