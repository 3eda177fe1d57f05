"""Inference graphs: the class on top, a row of words for each layer, and a heat map midway along each edge."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pyig.graph.parts import Edge, Graph, Node
from pyig.render import tiles
from pyig.render.drawing import Drawing, Point
from pyig.render.labels import (
    BLUE,
    GREEN,
    GREY,
    INK,
    PALE_BLUE,
    beside,
    card,
    cell,
    class_mix,
    counted,
    line_height,
    paragraph,
    percent,
    shorten,
    table,
    text,
    wrap,
)

# All in points.
_TILE, _GAP, _MARGIN = 66, 2, 7
_SHEET = (3 * _TILE + 2 * _GAP, 2 * _TILE + _GAP)
_HEAT, _NUMBERS = 38, 46
_HEAT_PITCH = _HEAT + _NUMBERS + 8
_HEADER, _FOOTER = 22, 17
_CARD_HEIGHT = _HEADER + _SHEET[1] + 3 + 2 * _FOOTER + 2 * _MARGIN
_ABOVE_HEAT, _BELOW_HEAT = 24, 62
_ROW_PITCH = _CARD_HEIGHT + _ABOVE_HEAT + _HEAT + _BELOW_HEAT
_GUTTER = 132  # for the layers' names
_TITLE_WIDTH = 440


def draw_graphs(graphs: Sequence[Graph], whole_images: bool) -> Drawing:
    """Draw graphs of the same layers side by side, over one legend."""
    drawing = Drawing()
    left = 0.0
    for index, graph in enumerate(graphs):
        panel = _Panel(drawing, graph, f"g{index}", left, whole_images)
        panel.draw()
        left += panel.width + 70
    _layer_names(drawing, graphs[0])
    _legend(drawing, graphs, left - 70, whole_images)
    return drawing


class _Panel:
    """One graph, from `left` on. The foot of the class's box is at y = 0."""

    def __init__(self, drawing: Drawing, graph: Graph, prefix: str, left: float, whole_images: bool) -> None:
        self.drawing, self.graph, self.prefix, self.whole_images = drawing, graph, prefix, whole_images
        self.inner = _SHEET[0] + (_SHEET[1] + 6 if graph.image else 0)
        rows = [[node for node in graph.nodes if node.layer == layer] for layer in reversed(graph.layers)]
        fans = Counter(edge.upper for edge in graph.edges if edge.upper is not graph.target)
        pitch = max(self.inner + 2 * _MARGIN + 26, max(fans.values(), default=0) * _HEAT_PITCH + 8)
        self.width = max(pitch * max(map(len, rows)), _TITLE_WIDTH + 220)
        self.middle = left + self.width / 2
        self.places: dict[Node, Point] = {
            node: (self.middle + (column - (len(row) - 1) / 2) * pitch, _row_middle(depth))
            for depth, row in enumerate(rows)
            for column, node in enumerate(row)
        }

    def draw(self) -> None:
        self._title()
        for node, place in self.places.items():
            self.drawing.node(self._name(node), self._card(node), place)
        for depth, layer in enumerate(reversed(self.graph.layers)):
            if all(node.layer != layer for node in self.places):
                note = text("No word here has a positive score.", 13, GREY)
                self.drawing.node(f"{self.prefix}_none{depth}", note, (self.middle, _row_middle(depth)))
        for edge in self.graph.edges:
            self._edge(edge)

    def _name(self, node: Node) -> str:
        if node is self.graph.target:
            return f"{self.prefix}_class"
        return f"{self.prefix}_layer{self.graph.layers.index(node.layer)}_word{node.word}"

    def _title(self) -> None:
        graph, image = self.graph, self.graph.image
        notes = [f"rather than {graph.versus_name}"] if graph.versus_name is not None else []
        if image is None:
            notes.append(f"Class graph by {graph.rank}, from {counted(graph.n_images, 'image')} predicted as it")
        else:
            verdict = "The predicted class" if image.predicted == graph.target.word else "Not the predicted class"
            notes.append(f"{verdict}, with probability {percent(image.probability)}")
            notes.append(f"Graph of this one image, by {graph.rank}")
            notes.append(f"The atlas has {counted(image.n_class_images, 'image')} predicted as this class")
        heading = paragraph(graph.class_name, _TITLE_WIDTH, 24, BLUE, bold=True)
        lines = [row for note in notes for row in paragraph(note, _TITLE_WIDTH, 14)]
        height = len(heading) * line_height(24) + len(lines) * line_height(14)
        content = f"<TD>{table(heading + lines)}</TD>"
        if image is not None:
            side = 150
            content = self.drawing.picture(tiles.tile(image.picture, side), side, side) + cell("", 14)
            blank = [cell("", height=(side - height) // 2)] if height < side else []
            content += f"<TD>{table(blank + heading + lines + blank)}</TD>"
            height = max(height, side)
        label = card([content], 10, BLUE, PALE_BLUE)
        self.drawing.node(self._name(graph.target), label, (self.middle, -height / 2 - 10))

    def _card(self, node: Node) -> str:
        examples = [tiles.example(example, _TILE, self.whole_images) for example in node.examples]
        pictures = self.drawing.picture(tiles.montage(examples, 3, 2, _TILE, _GAP), *_SHEET)
        how_often = f"{percent(node.frequency)} of all positions"
        if self.graph.image is not None and node.occurrences is not None:
            side = _SHEET[1]
            here = tiles.marked(self.graph.image.picture, node.occurrences, side)
            pictures = self.drawing.picture(here, side, side) + cell("", 6) + pictures
            how_often = f"{node.occurrences.sum():,} of {node.occurrences.size:,} here; {how_often}"
        score = f"effect {_effect(node.score)}" if self.graph.rank == "effect" else f"score {_compact(node.score)}"
        heading = cell(text(f"word {node.word}", 14, bold=True), 98, _HEADER)
        heading += cell(text(score, 14, BLUE), self.inner - 98, _HEADER, "RIGHT")
        rows = [
            beside(heading),
            beside(pictures),
            cell("", height=3),
            cell(text(class_mix(node.classes, self.inner, 12), 12), self.inner, _FOOTER),
            cell(text(shorten(how_often, self.inner, 12), 12, GREY), self.inner, _FOOTER),
        ]
        return card(rows, _MARGIN)

    def _edge(self, edge: Edge) -> None:
        """Join a lower card to a heat map under the upper card, and that to the upper card."""
        x, y = self.places[edge.lower]
        start = y - _CARD_HEIGHT / 2
        level = start - _BELOW_HEAT - _HEAT / 2
        tip = level - _HEAT / 2 - _ABOVE_HEAT
        if edge.upper is self.graph.target:
            below, level = x, level + 32
            goal = self.middle + (x - self.middle) / self.width * _TITLE_WIDTH
        else:
            incoming = [other for other in self.graph.edges if other.upper is edge.upper]
            outgoing = [other for other in self.graph.edges if other.lower is edge.lower]
            slot = _offset(edge, sorted(incoming, key=lambda other: self.places[other.lower]))
            below = goal = self.places[edge.upper][0] + slot * _HEAT_PITCH - _NUMBERS / 2
            x += 14 * _offset(edge, sorted(outgoing, key=lambda other: self.places[other.upper]))
        colour = GREEN if edge.log_ratio > 1 else INK if edge.log_ratio > 0 else GREY
        style = {"color": colour, "penwidth": f"{self._pen(edge):.1f}"}
        if edge.log_ratio <= 0:
            style["style"] = "dashed"
        numbers = [
            cell(text(f" {number}", 12, colour), _NUMBERS, _HEAT / 2)
            for number in (percent(edge.share).replace("<0.1", "0.0"), _signed(edge.log_ratio, 1))
        ]
        if edge.heat.size > 1:
            square = self.drawing.picture(tiles.heat_map(edge.heat, _HEAT), _HEAT, _HEAT)
            stops = [(x, start), (below, level + _HEAT / 2 - 7)]
        else:  # a field of one position has nothing to map, so the line runs through
            square = cell("", _HEAT, _HEAT)
            stops = [(x, start), (below, level + _HEAT / 2), (below, level - _HEAT / 2 - 7)]
        label = table([f"{square}<TD>{table(numbers)}</TD>"])
        lower, upper = self._name(edge.lower), self._name(edge.upper)
        heat = f"{lower}_to_{upper}"
        self.drawing.node(heat, label, (below + _NUMBERS / 2, level))
        self.drawing.edge(lower, heat, stops, True, arrowhead="none", **style)
        self.drawing.edge(heat, upper, [(below, level - _HEAT / 2), (goal, tip)], True, **style)

    def _pen(self, edge: Edge) -> float:
        if edge.effect is None:
            return 1.6
        greatest = max(other.effect or 0 for other in self.graph.edges if other.lower.layer == edge.lower.layer)
        return 0.8 + 2.4 * edge.effect / greatest


def _layer_names(drawing: Drawing, graph: Graph) -> None:
    width = _GUTTER - 8
    for depth, layer in enumerate(reversed(graph.layers)):
        rows = paragraph(layer, width, 15, bold=True)
        if graph.image is not None:
            rows += paragraph(f"more unusual than {graph.image.unusualness[layer]:.0%} of images", width, 12, GREY)
        drawing.node(f"layer{depth}", table(rows), (-_GUTTER / 2, _row_middle(depth)))


def _legend(drawing: Drawing, graphs: Sequence[Graph], right: float, whole_images: bool) -> None:
    shown = "with the receptive field outlined" if whole_images else "cut to the receptive field or its centre"
    word = f"Six examples from different inputs, {shown}. Under them: the classes in which it occurs."
    if graphs[0].image is not None:
        word += " Yellow marks it in this input."
    entries = [(text("word", 12, bold=True), word)]
    by_effect = any(graph.rank == "effect" for graph in graphs)
    if by_effect:
        meaning = "The logits that the word adds to the class through the words above. A thicker edge carries more."
        entries.append((text("effect", 12, BLUE), meaning))
    if any(graph.rank == "likelihood" for graph in graphs):
        meaning = "The word's count in the fields of the words above, times its log-ratio there, in bits."
        entries.append((text("score", 12, BLUE), meaning))
    y, x = np.mgrid[-2:3, -2:3]
    heat = table([drawing.picture(tiles.heat_map(np.exp(-(x**2 + y**2) / 3), 28), 28, 28)])
    meaning = "Where the lower word lies in the upper word's field (brighter is more often), its share of that field, "
    entries.append((heat, meaning + "and its log-ratio: log₂ of how much likelier it is there than anywhere."))
    entries.append((text("━━━▶", 12, GREEN), "Log-ratio above 1: over twice as likely."))
    entries.append((text("━━━▶", 12), "Log-ratio between 0 and 1."))
    if any(edge.log_ratio <= 0 for graph in graphs for edge in graph.edges):
        entries.append((text("╍╍╍▶", 12, GREY), "Log-ratio of 0 or less, yet the network uses the link."))
    width = right + _GUTTER - 110
    rows, height = [], 20
    for key, meaning in entries:
        high = max(len(wrap(meaning, width, 12)) * line_height(12), 28 if key is heat else 0) + 4
        rows.append(cell(key, 70, high, "CENTER") + f"<TD>{table(paragraph(meaning, width))}</TD>")
        height += high
    top = _row_middle(len(graphs[0].layers) - 1) + _CARD_HEIGHT / 2 + 24
    drawing.node("legend", card(rows, 10, fill="white"), ((right - _GUTTER) / 2 - 6, top + height / 2))


def _row_middle(depth: int) -> float:
    return (depth + 1) * _ROW_PITCH - _CARD_HEIGHT / 2


def _offset(edge: Edge, among: list[Edge]) -> float:
    return among.index(edge) - (len(among) - 1) / 2


def _signed(value: float, digits: int = 2) -> str:
    return (f"{value:+.{digits}f}" if abs(value) < 100 else f"{value:+.0f}").replace("-", "−")


def _effect(value: float) -> str:
    """Round an effect, but never a small one to nothing."""
    return "<.001" if value < 0.001 else _signed(value, 3).replace("0.", ".", 1) if value < 0.01 else _signed(value)


def _compact(value: float) -> str:
    for limit, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= limit:
            return _compact(value / limit) + unit
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"
