"""From an explorer's contents to its file: compact JSON, set in the page beside the style and the scripts.

A layer is named by its place, from the input up, and the classes stand in the place after the last layer.
"""

import base64
import hashlib
import html
import json
from collections.abc import Iterator, Mapping
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
import torch

from pyig.effects.choice import best
from pyig.graph import describe
from pyig.graph.parts import ClassMix, Edge, Graph, Node, Path
from pyig.render import tiles
from pyig.render.explorer.contents import Case, Contents, Neighbour
from pyig.render.explorer.pictures import Album

_SCRIPTS = ("base.js", "figure.js", "graph.js", "path.js", "panel.js", "lists.js", "views.js", "main.js")
_TIPPING = 3  # words, for each of a mistake's two classes
_EFFECTS = 5  # classes, for each word
_LEVELS = "0123456789abcdef"  # of a heat map
_INPUT_SIDE, _MEAN_SIDE = 128, 40


def page(contents: Contents, title: str) -> str:
    """Give the whole file. Its policy lets the browser run this one script, and fetch nothing."""

    def source(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    script = '"use strict";\n' + "\n".join(map(source, _SCRIPTS))
    packer = _Packer(contents)
    data = json.dumps(packer.pack() | {"title": title}, separators=(",", ":"))
    return Template(source("page.html")).substitute(
        title=html.escape(title.encode(errors="replace").decode()),
        style=source("page.css"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # so that no name can end the element
        pictures="".join(f'<data value="{picture}"></data>' for picture in packer.album.sources),
    )


class _Packer:
    def __init__(self, contents: Contents) -> None:
        self.contents, self.tables = contents, contents.tables
        self.album = Album(self.tables)
        self.places = {layer.name: place for place, layer in enumerate(self.tables.layers)}
        self.indices = {name: index for index, name in enumerate(self.tables.class_names)}
        # The highest layer whose words have places in the input says most about a mistake.
        self.telling = min(reversed(self.tables.layers), key=lambda layer: layer.dense).name
        self.heats: dict[str, list[Any]] = {}
        self.drawn: dict[tuple[int, int], None] = {}  # the words of the graphs, in order of need

    def pack(self) -> dict[str, Any]:
        contents, tables = self.contents, self.tables
        mistakes = None if contents.mistakes is None else [self._case(case) for case in contents.mistakes]
        graphs = {
            target: {rank: self._graphs(sized) for rank, sized in found.graphs.items()}
            for target, found in contents.classes.items()
        }
        layers = [self._layer(place) for place in range(len(tables.layers))]
        wholes = self.album.wholes(self._wanted(layers))
        label, prediction, count = tables.confusions.T
        totals, right = (label.bincount(n, len(tables.class_names)) for n in (count, count * (label == prediction)))
        sizes = zip(tables.class_sizes.tolist(), totals.tolist(), right.tolist(), strict=True)
        return {
            "headline": contents.headline,
            "warnings": contents.warnings,
            "budget": [
                *contents.budget,
                f"Examples: crops for every word, {2 * self.album.crop_side} pixels a side. Whole inputs for "
                f"{len(wholes):,} of {len(tables.gallery.ids):,}, those of the graphs' words first.",
            ],
            "names": tables.class_names,
            "classes": [[size, int(total), _short(hits / total) if total else None] for size, total, hits in sizes],
            "confusions": contents.confusions,
            "telling": self.places[self.telling],
            "labelled": bool(len(count)),
            "layers": layers,
            "sizes": contents.sizes,
            "size": contents.usual_size,
            "graphs": graphs,
            "mistakes": mistakes,
            "heats": self.heats,
            "palette": _palette(),
            "frame": self.album.frame,
            "wholes": wholes,
        }

    def _wanted(self, layers: list[dict[str, Any]]) -> Iterator[int]:
        others = [(place, word) for place, layer in enumerate(layers) for word in range(len(layer["words"]))]
        for place, word in [*self.drawn, *reversed(others)]:
            yield from (example[0] for example in layers[place]["words"][word]["examples"])

    def _layer(self, place: int) -> dict[str, Any]:
        layer, neighbours = self.tables.layers[place], self.contents.neighbours
        measured = {
            target: found.effects[layer.name] for target, found in self.contents.classes.items() if found.effects
        }
        effects = torch.zeros(layer.n_words, len(measured))
        for column, values in enumerate(measured.values()):
            effects[: len(values), column] = values
        targets, mixes, frequencies = list(measured), layer.mixes, layer.frequencies.tolist()
        words = [
            {
                **examples,
                "frequency": _short(frequencies[word]),
                "mix": self._mix(describe.class_mix(self.tables, mixes[word])),
                "effects": [[targets[c], _short(effects[word, c])] for c in best(effects[word].abs(), _EFFECTS)],
                "above": _neighbours(neighbours[place].above[word]),
                "below": _neighbours(neighbours[place - 1].below[word]) if place else [],
            }
            for word, examples in enumerate(self.album.examples(layer))
        ]
        return {"name": layer.name, "grid": layer.grid, "dense": layer.dense, "words": words}

    def _mix(self, classes: ClassMix) -> list[list[Any]]:
        return [[self.indices[name], _short(share)] for name, share in classes]

    def _graphs(self, sized: Mapping[int, Graph]) -> dict[int, dict[str, Any]]:
        return {n: self._graph(graph) for n, graph in sized.items()}

    def _graph(self, graph: Graph) -> dict[str, Any]:
        """A node is [layer, word, score]. An edge is [layer, lower word, upper word, share, log-ratio, effect]."""
        nodes = [[*self._word(node), _short(node.score)] for node in graph.nodes]
        self.drawn |= dict.fromkeys(map(self._word, graph.nodes))
        packed = {"images": graph.n_images, "nodes": nodes, "edges": [self._edge(edge) for edge in graph.edges]}
        return packed if graph.image is None else packed | {"probability": graph.image.probability}

    def _word(self, node: Node) -> tuple[int, int]:
        return self.places[node.layer], node.word

    def _edge(self, edge: Edge) -> list[Any]:
        ends = *self._word(edge.lower), edge.upper.word
        if (key := ".".join(map(str, ends))) not in self.heats:
            peak = float(edge.heat.max())
            levels = np.rint(edge.heat.flatten() * ((len(_LEVELS) - 1) / (peak or 1))).astype(int)
            self.heats[key] = [edge.heat.shape[1], _short(peak), "".join(_LEVELS[level] for level in levels.tolist())]
        return [*ends, _short(edge.share), _short(edge.log_ratio), None if edge.effect is None else _short(edge.effect)]

    def _case(self, case: Case) -> dict[str, Any]:
        packed: dict[str, Any] = {
            "name": case.name,
            "label": case.label,
            "prediction": case.prediction,
            "confidence": case.confidence,
        }
        if not case.graphs:
            return packed if case.picture is None else packed | {"picture": self.album.thumbnail(case.picture)}
        image = case.graphs["predicted"].image
        assert image is not None
        return packed | {
            "picture": self.album.add(case.picture, _INPUT_SIDE),
            "unusualness": [_short(image.unusualness[name]) for name in self.places],
            "graphs": {question: self._graph(graph) for question, graph in case.graphs.items()},
            "maps": [_map(case.words[name]) for name in self.places],
            "found": [_found(case.words[name], case.leads[name]) for name in self.places],
            "tipping": [best(sign * case.leads[self.telling], _TIPPING) for sign in (1, -1)],
            "path": case.path and self._path(case.path),
        }

    def _path(self, path: Path) -> dict[str, Any]:
        junctions = [
            {
                "layer": self.places[layer],
                "state": junction.state,
                "clusters": [[c.state, self.album.add(c.mean, _MEAN_SIDE)] for c in junction.clusters],
                "branches": [
                    [b.to, _short(b.probability), self._mix(b.classes), self.album.add(b.mean, _MEAN_SIDE)]
                    for b in junction.branches
                ],
            }
            for layer, junction in zip(path.layers, path.junctions, strict=True)
        ]
        return {"sentence": path.sentence, "flaw": path.flawed_step, "junctions": junctions}


def _short(value: Any) -> float | None:
    """Keep four digits. JSON has no NaN, which a network's gradient may hold."""
    return float(f"{float(value):.4g}") if np.isfinite(float(value)) else None


def _neighbours(found: list[Neighbour]) -> list[list[Any]]:
    return [[word, _short(share), _short(ratio)] for word, share, ratio in found]


def _map(words: np.ndarray) -> str:
    """Give a map of words row by row, in base 64, with the fewest bytes a word that hold the greatest."""
    kind = np.min_scalar_type(words.max()).newbyteorder("<")
    return base64.b64encode(words.astype(kind).tobytes()).decode()


def _found(words: np.ndarray, leads: torch.Tensor) -> dict[int, list[Any]]:
    """Give each word that occurs in a map its count and its lead."""
    found, counts = np.unique(words, return_counts=True)
    return {word: [count, _short(leads[word])] for word, count in zip(found.tolist(), counts.tolist(), strict=True)}


def _palette() -> list[str]:
    """The colours that the figures give a heat map's levels."""
    ramp = tiles.heat_map(np.linspace(0, 1, len(_LEVELS))[None], len(_LEVELS))
    return [f"#{bytes(colour).hex()}" for colour in np.asarray(ramp)[0, :: ramp.width // len(_LEVELS)]]
