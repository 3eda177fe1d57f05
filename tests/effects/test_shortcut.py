"""A graph finds the mark that a network cheats by, and the object where there is no mark."""

import pytest
import torch

import pyig
from pyig.demo.shapes import MARKED, SIDE, draw_shapes
from pyig.demo.tour import shapes_atlas
from pyig.demo.training import share_right


@pytest.fixture(scope="module")
def pictures():
    """New pictures of the marked class, with the mark."""
    shapes = draw_shapes(200, (MARKED,), seed=5)
    return type(shapes)(*(part[shapes.labels == MARKED] for part in shapes))


def share_on_mark(atlas, graph, pictures):
    """Give the shares of the top word's occurrences that lie on the mark and on the shape."""
    top = graph.nodes[0]
    words = atlas.words(pictures.images)[top.layer]
    image, row, column = (words == top.word).nonzero().T
    assert len(image.unique()) >= 0.25 * len(words)
    places = (torch.stack([column, row], 1) + 0.5) * SIDE / words.shape[1]
    to_mark, to_shape = ((places - centres[image]).norm(dim=1) for centres in (pictures.mark_centres, pictures.centres))
    # The top field reaches 11 pixels from its centre, and the two things are 24 or more apart.
    on_mark, on_shape = (to_mark < 12) & (to_mark < to_shape), (to_shape < 16) & (to_shape < to_mark)
    return float(on_mark.float().mean()), float(on_shape.float().mean())


def test_the_top_word_lies_on_the_shortcut(pictures):
    model, atlas = shapes_atlas((MARKED,))
    assert share_right(model, *draw_shapes(200, (), seed=5)[:2]) < 0.8  # it does need the mark
    graph = atlas.class_graph(MARKED)
    assert share_on_mark(atlas, graph, pictures)[0] > 0.9
    assert min(node.score for node in graph.nodes) > 0.1  # no word of the background fills a place
    for layer in graph.ablation(pictures.images).layers:
        assert layer.drop > layer.control + 0.5


def test_without_a_shortcut_it_lies_on_the_object(pictures):
    # One atlas's share depends on whether its top word is a corner, which is seen from farther off, so five are pooled.
    model, first = shapes_atlas(())
    data = draw_shapes(800, (), seed=0)[:2]
    others = [pyig.fit(model, data, first.layers, 32, random_state=seed, announce=False) for seed in range(1, 5)]
    shares = torch.tensor([share_on_mark(atlas, atlas.class_graph(MARKED), pictures) for atlas in [first, *others]])
    assert shares[:, 1].mean() > 0.9
    assert shares[:, 0].max() < 0.1
