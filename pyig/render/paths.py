"""The dense layers, from left to right: one example's path, and the map of all clusters."""

import matplotlib
from matplotlib.colors import to_hex

from pyig.graph.parts import INPUT, Branch, Cluster, ClusterMap, Path
from pyig.render import tiles
from pyig.render.drawing import Drawing, Point
from pyig.render.labels import (
    BLUE,
    GREY,
    INK,
    PALE_BLUE,
    PAPER,
    RED,
    RULE,
    beside,
    card,
    cell,
    class_mix,
    paragraph,
    percent,
    shorten,
    table,
    text,
)

# All in points.
_MARGIN, _MEAN, _MEMBER = 7, 64, 31
_CLUSTER, _BRANCH, _END = 2 * _MEAN + 6, 112, 104  # inner widths
_ROW_PITCH = 132
_TO_BRANCH, _LAYER_PITCH = 176, 366
_SMALL, _SMALL_TEXT, _MAP_ROW, _MAP_COLUMN = 36, 104, 46, 290


def draw_path(path: Path) -> Drawing:
    """Draw the clusters of a path in full blue, each among its neighbours and opened into its sub-clusters."""
    drawing = Drawing()
    rows = max(len(path.junctions[0].clusters), *(len(junction.branches) for junction in path.junctions))
    half = rows * _ROW_PITCH / 2
    left, right = -_CLUSTER / 2 - _END / 2 - 70, len(path.layers) * _LAYER_PITCH - 15

    start = (left, _spread(len(path.junctions[0].clusters))[_own_row(path)])
    shown = drawing.picture(tiles.tile(path.picture, _END), _END, _END)
    drawing.node(INPUT, card([shown], _MARGIN, BLUE, BLUE), start)
    _heading(drawing, "input_name", "input", left, -half - 44, _END)
    _heading(drawing, "output_name", "prediction", right, -half - 44, _END)

    sources = {path.states[0]: (INPUT, (left + _END / 2 + _MARGIN, start[1]))}
    for depth, (layer, junction) in enumerate(zip(path.layers, path.junctions, strict=True)):
        x = depth * _LAYER_PITCH
        _heading(drawing, f"layer{depth}", layer, x + _TO_BRANCH / 2 - 5, -half - 44, _TO_BRANCH + _CLUSTER)
        drawing.node(f"clusters{depth}", text("clusters", 12, GREY), (x, -half - 12))
        drawing.node(f"branches{depth}", text(f"inside #{junction.state}", 12, GREY), (x + _TO_BRANCH, -half - 12))
        heights = dict(zip((c.state for c in junction.clusters), _spread(len(junction.clusters)), strict=True))
        for cluster in junction.clusters:
            name, own = f"layer{depth}_cluster{cluster.state}", cluster.state == junction.state
            drawing.node(name, _cluster(drawing, cluster, own), (x, heights[cluster.state]))
            if cluster.state in sources:
                tip = (x - _CLUSTER / 2 - _MARGIN, heights[cluster.state])
                _step(drawing, sources[cluster.state], (name, tip), own, own and path.flawed_step == depth)
        opened = (f"layer{depth}_cluster{junction.state}", (x + _CLUSTER / 2 + _MARGIN, heights[junction.state]))
        sources = {}
        for branch, y in zip(junction.branches, _spread(len(junction.branches)), strict=True):
            name, own = f"layer{depth}_to{branch.to}", branch.to == [*path.states, path.predicted][depth + 1]
            drawing.node(name, _branch(drawing, branch, own), (x + _TO_BRANCH, y))
            _step(drawing, opened, (name, (x + _TO_BRANCH - _BRANCH / 2 - _MARGIN, y)), own, False)
            sources[branch.to] = (name, (x + _TO_BRANCH + _BRANCH / 2 + _MARGIN, y))

    for target, source in sources.items():
        name, own, y = f"class{target}", target == path.predicted, source[1][1]
        words = shorten(path.class_names[target], 3.5 * _END, 15, own)  # so that the box keeps to its row
        lines = paragraph(words, _END, 15, "white" if own else INK, own, "CENTER")
        drawing.node(name, card(lines, _MARGIN, BLUE if own else RULE, BLUE if own else PAPER), (right, y))
        _step(
            drawing, source, (name, (right - _END / 2 - _MARGIN, y)), own, own and path.flawed_step == len(path.layers)
        )

    width = right - left + _END
    key = (
        "The example's path is in full blue. A cluster shows its share of the data, its mean input, four typical "
        "members and its classes. A pale blue box is a sub-cluster: the members of the blue cluster that go on to the "
        "same next one, with their mean input and the probability of that step."
    )
    caption = paragraph(path.sentence, width, 18, INK if path.flawed_layer is None else RED)
    caption += [cell("", height=6), *paragraph(key, width, 13, GREY)]
    drawing.node("caption", table(caption), ((left + right) / 2, half + 24 + 10 * len(caption)))
    return drawing


def draw_cluster_map(clusters: ClusterMap) -> Drawing:
    """Draw every cluster in its layer's column, joined by the main transitions, coloured by the commonest class."""
    drawing = Drawing()
    height = max(len(clusters.class_names), *map(len, clusters.clusters.values())) * _MAP_ROW
    half_width = (_SMALL + _SMALL_TEXT) / 2 + 3
    leading = {c: c.classes[0][0] for column in clusters.clusters.values() for c in column if c.classes}
    names = dict.fromkeys([*clusters.class_names.values(), *leading.values()])
    colours = {name: to_hex(matplotlib.colormaps["tab10"](index % 10)) for index, name in enumerate(names)}

    columns: dict[str, dict[int, tuple[str, str]]] = {
        layer: {c.state: (_small_cluster(drawing, c), colours[leading[c]] if c in leading else GREY) for c in column}
        for layer, column in clusters.clusters.items()
    }
    width = _SMALL + _SMALL_TEXT
    classes = {
        index: (cell(text(shorten(name, width, 15, True), 15, bold=True), width, _SMALL, "CENTER"), colours[name])
        for index, name in clusters.class_names.items()
    }
    places: dict[tuple[int, int], Point] = {}
    for depth, (layer, column) in enumerate([*columns.items(), ("prediction", classes)]):
        _heading(drawing, f"layer{depth}", layer, depth * _MAP_COLUMN, -28, _MAP_COLUMN - 40)
        for row, (state, (content, colour)) in enumerate(column.items()):
            place = places[depth, state] = (depth * _MAP_COLUMN, (row + 0.5) * height / len(column))
            drawing.node(f"layer{depth}_{state}", card([content], 3, colour), place)

    greatest = max((step.share for step in clusters.transitions), default=1)
    for step in clusters.transitions:
        depth = list(columns).index(step.layer)
        (x0, y0), (x1, y1) = places[depth, step.state], places[depth + 1, step.to]
        ends = f"layer{depth}_{step.state}", f"layer{depth + 1}_{step.to}"
        style = {"color": columns[step.layer][step.state][1], "penwidth": f"{0.5 + 5 * step.share / greatest:.1f}"}
        drawing.edge(*ends, [(x0 + half_width, y0), (x1 - half_width + 7, y1)], False, arrowhead="none", **style)

    key = (
        "A cluster shows its mean input, its commonest class, its number and its share of the data. A line is a "
        f"transition that at least {clusters.least_probability:.0%} of a cluster's members take; a thicker one carries "
        "more of the data, and its colour is that of the class that it comes from."
    )
    span = len(columns) * _MAP_COLUMN
    caption = paragraph(key, span + width, 14, GREY)
    drawing.node("caption", table(caption), (span / 2, height + 16 + 10 * len(caption)))
    return drawing


def _spread(count: int) -> list[float]:
    return [(row - (count - 1) / 2) * _ROW_PITCH for row in range(count)]


def _own_row(path: Path) -> int:
    return [cluster.state for cluster in path.junctions[0].clusters].index(path.states[0])


def _heading(drawing: Drawing, name: str, words: str, x: float, y: float, width: float) -> None:
    lines = paragraph(words, width, 16, bold=True, align="CENTER")
    drawing.node(name, table(lines), (x, y - 10 * (len(lines) - 1)))


def _step(drawing: Drawing, tail: tuple[str, Point], head: tuple[str, Point], own: bool, flawed: bool) -> None:
    colour = RED if flawed else BLUE if own else GREY
    drawing.edge(tail[0], head[0], [tail[1], head[1]], False, color=colour, penwidth="3" if own else "1")
    if flawed:
        x, y = (tail[1][0] + head[1][0]) / 2, head[1][1]
        drawing.node("flaw", table([cell(text("flaw", 14, RED, bold=True))]), (x, y - 17))


def _cluster(drawing: Drawing, cluster: Cluster, own: bool) -> str:
    ink = "white" if own else INK
    members = tiles.montage([tiles.tile(member, _MEMBER) for member in cluster.members], 2, 2, _MEMBER, 2)
    heading = cell(text(f"#{cluster.state}", 14, ink, bold=True), _MEAN, 20)
    heading += cell(text(percent(cluster.share), 12, ink), _CLUSTER - _MEAN, 20, "RIGHT")
    mean = drawing.picture(tiles.tile(cluster.mean, _MEAN), _MEAN, _MEAN)
    rows = [
        beside(heading),
        beside(mean, cell("", 6), drawing.picture(members, _MEAN, _MEAN)),
        cell(text(class_mix(cluster.classes, _CLUSTER, 12) or cluster.lack, 12, ink), _CLUSTER, 20),
    ]
    return card(rows, _MARGIN, BLUE if own else RULE, BLUE if own else PAPER)


def _branch(drawing: Drawing, branch: Branch, own: bool) -> str:
    share = text(percent(branch.probability), 13, BLUE if own else INK, own)
    mean = drawing.picture(tiles.tile(branch.mean, _MEAN - 6), _MEAN - 6, _MEAN - 6)
    classes = class_mix(branch.classes, _BRANCH, 11) or ("classes unknown" if branch.probability else "no members")
    rows = [beside(mean, cell(share, _BRANCH - _MEAN + 6, align="RIGHT")), cell(text(classes, 11), _BRANCH, 20)]
    return card(rows, _MARGIN, BLUE if own else RULE, PALE_BLUE)


def _small_cluster(drawing: Drawing, cluster: Cluster) -> str:
    lines = [
        cell(text(" " + (class_mix(cluster.classes[:1], _SMALL_TEXT - 4, 13) or cluster.lack), 13), _SMALL_TEXT, 18),
        cell(text(f" #{cluster.state} · {percent(cluster.share)}", 12, GREY), _SMALL_TEXT, 18),
    ]
    return drawing.picture(tiles.tile(cluster.mean, _SMALL), _SMALL, _SMALL) + f"<TD>{table(lines)}</TD>"
