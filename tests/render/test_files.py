"""Figures as files: complete, legible, and with users' text as typed."""

import base64
import html
import io
import json
import re
import sys
from collections import OrderedDict
from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pygraphviz
import pytest
import torch
from PIL import Image
from torch import nn

import pyig
from pyig.demo.training import train
from pyig.graph.parts import Example
from pyig.render import labels, tiles
from pyig.render.drawing import Drawing
from pyig.render.graphs import draw_graphs
from pyig.render.plots import plot_ablation

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = ["<b>", "a:b", '"x"', "$y$", "back\\slash", "</script>", "\\N\\G\\n", "&amp;", "é 'ü'", "a  b]"]
LAYERS = ["<b>", "a:b\\N", '"x"$y$', "</script>"]


def network():
    stages = [nn.Sequential(nn.Conv2d(before, 8, 3, 2, 1), nn.ReLU()) for before in (3, 8)]
    stages += [nn.Sequential(nn.Flatten(), nn.Linear(before, 32), nn.ReLU()) for before in (8 * 4 * 6, 32)]
    return nn.Sequential(OrderedDict(zip(LAYERS, stages, strict=True), head=nn.Linear(32, len(AWKWARD))))


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    labels = torch.arange(400) % len(AWKWARD)
    patterns = nn.functional.interpolate(torch.rand(len(AWKWARD), 3, 2, 3), (16, 24))
    images = 0.8 * patterns[labels] + 0.2 * torch.rand(400, 3, 16, 24)
    atlas = pyig.fit(train(network, images, labels, 15), (images, labels), LAYERS, n_words=12, class_names=AWKWARD)
    return atlas, images, labels


VIEWS = {
    "class": lambda atlas, _, label: atlas.class_graph(label, n=5, rank="likelihood"),
    "image": lambda atlas, image, _: atlas.image_graph(image, whole_images=True),
    "mistake": lambda atlas, image, label: atlas.mistake_graphs(image, (label + 1) % 10, n=4),
    "path": lambda atlas, image, label: atlas.path(image, (label + 1) % 10),
    "map": lambda atlas, *_: atlas.cluster_map(),
}


@pytest.fixture(params=VIEWS)
def view(case, request):
    atlas, images, labels = case
    return VIEWS[request.param](atlas, images[0], int(labels[0]))


def texts(svg):
    return [element.text.replace("\xa0", " ") for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def assert_nothing_overlaps(drawing, folder):
    (folder / "laid-out.dot").write_bytes(drawing.export(folder / "pictures"))
    graph = pygraphviz.AGraph(folder / "laid-out.dot")
    graph.graph_attr["imagepath"] = str(folder / "pictures")
    graph.layout("nop2")
    boxes = {
        node: (
            np.array(node.attr["pos"].split(","), float),
            36 * np.array([node.attr["width"], node.attr["height"]], float),
        )
        for node in graph.nodes()
    }
    for (a, (centre_a, half_a)), (b, (centre_b, half_b)) in combinations(boxes.items(), 2):
        assert (np.abs(centre_a - centre_b) >= half_a + half_b).any(), (a, b)


def test_an_svg_holds_all_its_pictures(view, tmp_path):
    view.save(tmp_path / "figure.svg")
    assert [path.name for path in tmp_path.iterdir()] == ["figure.svg"]
    images = list(ElementTree.parse(tmp_path / "figure.svg").iter(f"{SVG}image"))
    assert len(images) == view.drawing.dot.source.count("<IMG") > 5
    for image in images:
        head, contents = image.get("{http://www.w3.org/1999/xlink}href").split(",")
        assert head == "data:image/png;base64"
        Image.open(io.BytesIO(base64.b64decode(contents))).load()


def test_nothing_overlaps(view, tmp_path):
    assert_nothing_overlaps(view.drawing, tmp_path)


def test_the_other_formats(view, tmp_path):
    for kind in ("PNG", "pdf", "json", "dot"):
        view.save(tmp_path / f"figure.{kind}")
    assert min(Image.open(tmp_path / "figure.PNG").size) > 500
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
    assert json.loads((tmp_path / "figure.json").read_text())
    source = (tmp_path / "figure.dot").read_text("utf-8")
    assert 'imagepath="figure-pictures"' in source
    assert set(re.findall('SRC="(.*?)"', source)) == {path.name for path in (tmp_path / "figure-pictures").iterdir()}
    assert view._repr_html_().startswith("<img")


def test_json_has_the_graphs_numbers(case, tmp_path):
    graph = case[0].image_graph(case[1][0])
    graph.save(tmp_path / "graph.json")
    saved = json.loads((tmp_path / "graph.json").read_text())
    assert [(n["layer"], n["word"], n["score"]) for n in saved["nodes"]] == [
        (n.layer, n.word, n.score) for n in graph.nodes
    ]
    assert [(e["lower"]["word"], e["share"]) for e in saved["edges"]] == [(e.lower.word, e.share) for e in graph.edges]


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_as_typed(case, name):
    atlas, images, _ = case
    assert {name, *LAYERS} <= set(texts(atlas.image_graph(images[0], name).drawing.render("svg")))


def test_names_stay_as_typed_in_paths_and_plots(case, tmp_path):
    atlas, images, _ = case
    assert set(AWKWARD + LAYERS[2:]) <= set(texts(atlas.cluster_map().drawing.render("svg")))
    assert any("“\\N\\G\\n”" in line for line in texts(atlas.path(images[0], AWKWARD[6]).drawing.render("svg")))
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # letters as text, which a test can read
        atlas.image_graph(images[0], "$y$").ablation().save(tmp_path / "ablation.svg")
    assert any(line.startswith("$y$, by effect") for line in texts((tmp_path / "ablation.svg").read_text("utf-8")))


def test_edges_are_coloured_by_their_log_ratio(case):
    seen = set()
    for label in range(4):
        graph = case[0].class_graph(label, n=5, rank="likelihood")
        arrows = re.findall(r'_to_\w+ -> \w+ \[color="(#\w+)"', graph.drawing.dot.source)
        expected = sorted(labels.GREEN if edge.log_ratio > 1 else labels.INK for edge in graph.edges)
        assert sorted(arrows) == expected
        seen.update(expected)
    assert len(seen) == 2


def test_only_fields_of_several_positions_have_heat_maps(case):
    graph = case[0].class_graph(0, rank="likelihood")
    spatial = [edge for edge in graph.edges if edge.lower.layer in LAYERS[:2]]
    assert 0 < len(spatial) < len(graph.edges)
    assert graph.drawing.dot.source.count("<IMG") == len(graph.nodes) + len(spatial) + 1  # the legend has one


@pytest.mark.parametrize(("effect", "shown"), [(0.0004, "<.001"), (0.0042, "+.004"), (0.25, "+0.25"), (250, "+250")])
def test_small_effects_are_not_rounded_to_nothing(case, effect, shown):
    graph = case[0].class_graph(0, n=1).data
    alone = replace(graph, nodes=[replace(graph.nodes[0], score=effect)], edges=[])
    assert f"effect {html.escape(shown)}<" in draw_graphs([alone], False).dot.source


def test_a_drawing_can_be_restyled(case, tmp_path):
    graph = case[0].class_graph(0, rank="likelihood")
    graph.drawing.dot.graph_attr["bgcolor"] = "#123456"
    graph.save(tmp_path / "graph.png")
    assert Image.open(tmp_path / "graph.png").convert("RGB").getpixel((1, 1)) == (0x12, 0x34, 0x56)


def test_a_failed_save_keeps_the_old_file(case, tmp_path):
    graph = case[0].class_graph(0, rank="likelihood")
    (tmp_path / "graph.svg").write_text("old")
    graph.drawing.pictures.popitem()
    with pytest.raises(RuntimeError, match="could not draw"):
        graph.save(tmp_path / "graph.svg")
    with pytest.raises(ValueError, match=r"\.svg, \.png"):
        graph.save(tmp_path / "graph.jpg")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_text_needs_no_system_fonts(monkeypatch):
    def drawn():
        drawing = Drawing()
        drawing.node("words", labels.text("Hamburg 1.0", 20), (0, 0))
        return drawing.render("pdf")

    monkeypatch.setattr("pyig.render.drawing._FONTS", "<fontconfig><dir>{}</dir></fontconfig>")
    assert b"DejaVuSans" in drawn()


def test_long_names_wrap_whole():
    name = "encoder.layers.11.a_very_long_module_name_without_any_break and a few words"
    lines = labels.wrap(name, 120, 15)
    assert "".join(lines).replace(" ", "") == name.replace(" ", "")
    assert max(labels.width_of(line, 15) for line in lines) <= 120


@pytest.mark.parametrize("shape", [(5,), (2, 40)])
def test_inputs_that_are_not_images(shape, tmp_path):
    torch.manual_seed(0)
    first = nn.Linear(5, 8) if len(shape) == 1 else nn.Conv1d(2, 4, 5, 2)
    top = nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.ReLU())
    model = nn.Sequential(OrderedDict(low=nn.Sequential(first, nn.ReLU()), top=top, head=nn.Linear(8, 2)))
    inputs = torch.randn(200, *shape)
    model(inputs)
    atlas = pyig.fit(model, inputs, ["low", "top"], n_words=4)
    for view in (atlas.path(inputs[0]), atlas.image_graph(inputs[0]), atlas.image_graph(inputs[0], whole_images=True)):
        view.save(tmp_path / "figure.png")
        assert_nothing_overlaps(view.drawing, tmp_path)
    bars = np.asarray(tiles.tile(np.array([1.0, -1.0]), 50))
    assert [tuple(bars[y, x]) for y, x in ((25, 25), (75, 25), (75, 75))] == [(21, 88, 176), (255,) * 3, (207, 34, 46)]


def test_crops_and_marks_lie_where_they_should():
    picture = np.zeros((20, 40, 3), np.uint8)
    picture[:10, 30:] = (200, 0, 0)
    box = (0.75, 0, 1, 0.5)
    assert (np.asarray(tiles.example(Example(picture, box, box), 10, whole=False)) == (200, 0, 0)).all()
    occurrences = np.zeros((2, 4), bool)
    occurrences[0, 3] = True
    marked = np.asarray(tiles.marked(np.full_like(picture, 200), occurrences, 40))
    assert [bool((marked[y, x] == 200).all()) for y, x in ((30, 70), (50, 70), (30, 10))] == [True, False, False]


def test_a_path_object_among_the_imports_does_no_harm(case, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert AWKWARD[0] in texts(case[0].class_graph(0, rank="likelihood").drawing.render("svg"))


def test_a_plot_takes_names_that_xml_cannot_hold(case):
    ablation = replace(case[0].image_graph(case[1][0]).ablation().data, title="a\x01b\udce9c")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert "a b c, on 1 image" in texts(plot_ablation(ablation, "svg"))
