"""The one pass over all the data, which gathers counts, examples and mean inputs as the batches stream by."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyig import ops
from pyig.atlas.sample import seeded
from pyig.atlas.tallies import Best, ClassCounts, KeyedSums, Pictures, State, Sum
from pyig.atlas.vocabulary import Words
from pyig.graph.tables import OUTPUT, Gallery, Groups, LayerTable, Link, Tables
from pyig.network.geometry import Field, Pair
from pyig.network.look import Look
from pyig.network.sources import Batch

CLASS_ENTRIES = 3_000_000  # of all the classes' counts between two layers

_EXAMPLES = 6
_PATCHES = 100
_PATCH_SIDE = 15
_MEMBERS = 64
_LIKELIHOODS = 1000
_GROUP_VALUES = 1 << 23  # of one layer's sub-clusters
_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True)
class Level:
    """A modelled layer, as the survey needs it."""

    name: str
    grid: Pair
    field: Field  # in the input
    field_above: Field  # of the next layer or the output, in this one
    means: Tensor  # (K + 1, D): each word's mean row, then the layer's

    @property
    def n_words(self) -> int:
        return len(self.means) - 1


class Survey:
    """Tallies by the name of their layer and their job. What they hold does not depend on the order of the batches,
    unless a budget is reached."""

    def __init__(self, levels: Sequence[Level], look: Look, class_names: tuple[str, ...], seed: int) -> None:
        self.levels, self.look, self.class_names, self.seed = levels, look, class_names, seed
        self.n_classes = n_classes = len(class_names)
        self.thumbnail = look.thumbnails(torch.zeros(1, *look.shape)).shape[1:]
        width = self.thumbnail.numel() + n_classes + n_classes  # a mean input, and members by label and prediction
        self.pictures = Pictures()
        self.tallies: dict[str, Any] = {
            "pictures": self.pictures,
            "sizes": Sum(n_classes),
            "confusions": KeyedSums(1, n_classes * n_classes),
            "members": Best(n_classes, _MEMBERS, (), torch.int64),
            "likelihoods": Best(1, _LIKELIHOODS, (len(levels),), torch.float32),
        }
        for index, level in enumerate(levels):
            count, above = level.n_words, levels[index + 1] if index + 1 < len(levels) else None
            upper = above.n_words if above else n_classes
            patch = tuple(len(_lattice(size)) for size in level.field_above.size)
            self.tallies |= {
                f"{index}.by_prediction": Sum(count, n_classes),
                f"{index}.by_label": Sum(count, n_classes),
                f"{index}.examples": Best(count, _EXAMPLES, (3,), torch.int64),
                f"{index}.patches": Best(upper, _PATCHES, patch, torch.int16),
            }
            if above:  # the counts under the output are `by_prediction`
                self.tallies[f"{index}.counts"] = Sum(upper, count)
                self.tallies[f"{index}.classes"] = ClassCounts(n_classes, (upper, count), CLASS_ENTRIES)
            if level.grid == (1, 1):
                self.tallies[f"{index}.clusters"] = KeyedSums(width, count)
                if not above or above.grid == (1, 1):
                    self.tallies[f"{index}.subclusters"] = KeyedSums(width, _GROUP_VALUES // width)

    def add(self, batch: Batch, maps: Mapping[str, Tensor], read: Words, predictions: Tensor) -> None:
        """Take in one batch, whose labels are the model's classes."""
        tallies, generator = self.tallies, seeded(self.seed, int(batch.ids[0]))
        words = [read.words[level.name].cpu() for level in self.levels] + [predictions[:, None, None]]
        known = batch.labels >= 0
        draws = torch.rand(len(predictions), generator=generator, dtype=torch.float64)
        likelihoods = torch.stack([read.log_likelihood[level.name].mean((1, 2)).cpu() for level in self.levels], 1)
        tallies["sizes"].total += torch.bincount(predictions, minlength=self.n_classes)
        tallies["confusions"].add((batch.labels * self.n_classes + predictions)[known], torch.ones(int(known.sum()), 1))
        tallies["members"].offer(predictions, draws, batch.ids.__getitem__)
        tallies["likelihoods"].offer(torch.zeros_like(predictions), draws, likelihoods.__getitem__)
        members = self._members(batch, predictions) if any(level.grid == (1, 1) for level in self.levels) else None
        for index, level in enumerate(self.levels):
            lower, upper = words[index], words[index + 1]
            slots = (lower + torch.arange(len(lower))[:, None, None] * level.n_words).flatten()
            histograms = torch.bincount(slots, minlength=len(lower) * level.n_words).view(len(lower), -1).T
            tallies[f"{index}.by_prediction"].total.index_add_(1, predictions, histograms)
            tallies[f"{index}.by_label"].total.index_add_(1, batch.labels[known], histograms[:, known])
            self._offer_examples(index, batch.ids, maps[level.name], lower, slots, generator)
            self._offer_patches(index, upper, lower, generator)
            if f"{index}.counts" in tallies:
                self._count(index, upper, lower, predictions)
            if f"{index}.clusters" in tallies:
                tallies[f"{index}.clusters"].add(lower.flatten(), members)
            if f"{index}.subclusters" in tallies:
                n_upper = len(tallies[f"{index}.patches"].scores)
                tallies[f"{index}.subclusters"].add((lower * n_upper + upper).flatten(), members)
        shown = self._shown()
        self.pictures.keep_only(shown)
        for row, place in enumerate(batch.ids.tolist()):
            if place in shown:
                encoded = self.look.encode(batch.inputs[row])
                self.pictures.held[place] = int(predictions[row]), int(batch.labels[row]), encoded

    def _members(self, batch: Batch, predictions: Tensor) -> Tensor:
        by_label = functional.one_hot(batch.labels + 1, self.n_classes + 1)[:, 1:]
        by_prediction = functional.one_hot(predictions, self.n_classes)
        return torch.cat([self.look.thumbnails(batch.inputs).flatten(1), by_label, by_prediction], 1).double()

    def _offer_examples(
        self, index: int, ids: Tensor, rows: Tensor, words: Tensor, slots: Tensor, generator: torch.Generator
    ) -> None:
        level = self.levels[index]
        _, height, width = words.shape
        scores = _typicality(rows.flatten(0, 2), words.flatten(), level.means).double()
        scores += 1e-9 * torch.rand(len(scores), generator=generator, dtype=torch.float64)  # settles ties
        tops = scores.new_full((len(ids) * level.n_words,), -math.inf).scatter_reduce_(0, slots, scores, "amax")
        best = (scores == tops[slots]).nonzero()[:, 0]  # one position for each word in each input
        places = torch.stack([ids[best // (height * width)], best // width % height, best % width], 1)
        self.tallies[f"{index}.examples"].offer(words.flatten()[best], scores[best], places.__getitem__)

    def _offer_patches(self, index: int, upper: Tensor, lower: Tensor, generator: torch.Generator) -> None:
        field = self.levels[index].field_above

        def patches(chosen: Tensor) -> Tensor:
            height, width = upper.shape[1:]
            down, across = (
                field.offset[axis] + position[:, None] * field.stride[axis] + _lattice(field.size[axis])
                for axis, position in enumerate((chosen // width % height, chosen % width))
            )
            framed = functional.pad(lower.short(), (1, 1, 1, 1), value=-1)
            down, across = down.clamp(-1, lower.shape[1]) + 1, across.clamp(-1, lower.shape[2]) + 1
            return framed[(chosen // (height * width))[:, None, None], down[:, :, None], across[:, None]]

        draws = torch.rand(upper.numel(), generator=generator, dtype=torch.float64)
        self.tallies[f"{index}.patches"].offer(upper.flatten(), draws, patches)

    def _count(self, index: int, upper: Tensor, lower: Tensor, predictions: Tensor) -> None:
        field, total = self.levels[index].field_above, self.tallies[f"{index}.counts"].total.numpy()
        for target in predictions.unique().tolist():
            own = (predictions == target).nonzero()[:, 0]
            maps = upper.index_select(0, own), lower.index_select(0, own)
            counts = ops.cooccurrence(*maps, len(total), total.shape[1], field.size, field.stride, field.offset).numpy()
            total += counts
            self.tallies[f"{index}.classes"].add(target, counts)

    def _shown(self) -> set[int]:
        examples = [self.tallies[f"{index}.examples"].items[..., 0].flatten() for index in range(len(self.levels))]
        return set(torch.cat(examples).tolist())

    def state(self) -> dict[str, State]:
        return {name: tally.state() for name, tally in self.tallies.items()}

    def merge(self, state: Mapping[str, State]) -> None:
        """Take in what another survey has gathered."""
        for name, tally in self.tallies.items():
            tally.merge(state[name])
        self.pictures.keep_only(self._shown())

    def tables(self) -> Tables:
        gallery = Gallery(**self.pictures.state())
        pairs = self.tallies["confusions"].state()
        keys, counts = pairs["keys"], pairs["sums"][:, 0].long()
        likelihoods = self.tallies["likelihoods"].state()["items"].sort(0).values
        layers = []
        for index, level in enumerate(self.levels):
            examples = self.tallies[f"{index}.examples"].ranked()
            ids = examples[..., 0].contiguous()
            examples[..., 0] = torch.where(ids < 0, -1, torch.searchsorted(gallery.ids.contiguous(), ids))
            predicted, true = (self.tallies[f"{index}.{name}"].total for name in ("by_prediction", "by_label"))
            clusters = self._groups(f"{index}.clusters")
            layers.append(
                LayerTable(
                    level.name, level.grid, level.field, predicted, true, examples, likelihoods[:, index], clusters
                )
            )
        return Tables(
            self.look,
            self.class_names,
            self.tallies["sizes"].total,
            torch.stack([keys // self.n_classes, keys % self.n_classes, counts], 1),
            self.tallies["members"].ranked(),
            tuple(layers),
            tuple(self._link(index) for index in range(len(layers))),
            gallery,
        )

    def _link(self, index: int) -> Link:
        level = self.levels[index]
        if index + 1 < len(self.levels):
            upper, counts = self.levels[index + 1].name, self.tallies[f"{index}.counts"].total
            state = self.tallies[f"{index}.classes"].state()
            ends, cells, values, exact = (state[name] for name in ("ends", "cells", "values", "exact"))
        else:
            upper, counts = OUTPUT, self.tallies[f"{index}.by_prediction"].total.T.contiguous()
            cells = counts.flatten().nonzero()[:, 0]
            ends, values = counts.count_nonzero(1).cumsum(0), counts.flatten()[cells]
            exact = torch.ones(self.n_classes, dtype=torch.bool)
        patches, groups = self.tallies[f"{index}.patches"].ranked(), self._groups(f"{index}.subclusters")
        return Link(level.name, upper, level.field_above, counts, ends, cells.int(), values, exact, patches, groups)

    def _groups(self, name: str) -> Groups | None:
        if name not in self.tallies:
            return None
        state = self.tallies[name].state()
        sums, by_label, by_prediction = state["sums"].split([self.thumbnail.numel(), *[self.n_classes] * 2], 1)
        sizes = by_prediction.sum(1)
        means = (sums / sizes[:, None]).float().unflatten(1, self.thumbnail)
        mixes = by_label if self.tallies["confusions"].rows else by_prediction
        return Groups(state["keys"], sizes.long(), means, mixes.long())


def _lattice(size: int) -> Tensor:
    """The places along one side of a field that its patches keep."""
    count = min(size, _PATCH_SIDE)
    return (2 * torch.arange(count) + 1) * size // (2 * count)


def _typicality(rows: Tensor, words: Tensor, means: Tensor) -> Tensor:
    """The cosine between each row and its word's mean, both measured from the layer's mean.

    Posteriors saturate, and likelihood favours faint rows. This favours the rows that show their word most purely.
    """
    means = means.to(rows.device)
    directions = functional.normalize(means[:-1] - means[-1], dim=1)
    step = max(_CHUNK_VALUES // rows.shape[1], 1) if rows.device.type == "cpu" else len(rows)
    scores = []
    for part, found in zip(rows.split(step), words.to(rows.device).split(step), strict=True):
        centred = part - means[-1]
        lengths = torch.linalg.vector_norm(centred, dim=1).clamp_(min=1e-30)
        scores.append(centred.mul_(directions.index_select(0, found)).sum(1).div_(lengths))
    return torch.cat(scores).cpu()
