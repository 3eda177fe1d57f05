"""Counts, scores and selection against loops over positions, with the fields worked out on paper."""

import math
from collections import Counter, OrderedDict
from itertools import product

import pytest
import torch
from torch import nn

import pyig
from pyig.graph.tables import OUTPUT

LAYERS = ["low", "mid", "top"]
N_WORDS = {"low": 5, "mid": 6, "top": 7, OUTPUT: 3}


class Residual(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(6, 6, 3, stride, 1), nn.ReLU(), nn.Conv2d(6, 6, 3, 1, 1))
        self.skip = nn.Conv2d(6, 6, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def conv(*shape):
    return nn.Sequential(nn.Conv2d(6, 6, *shape), nn.ReLU())


# Each gives the two upper layers, and their fields in the layer below as (size, stride, offset).
NETWORKS = {
    "strided": lambda: (conv(3, 2), conv(2, 2), (3, 2, 0), (2, 2, 0)),
    "padded": lambda: (conv(5, 1, 2), conv(3, 3, 2), (5, 1, -2), (3, 3, -2)),
    "residual": lambda: (Residual(2), Residual(1), (7, 2, -3), (5, 1, -2)),
}


@pytest.fixture(scope="module", params=NETWORKS)
def case(request):
    torch.manual_seed(0)
    mid, top, *fields = NETWORKS[request.param]()
    low = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
    model = nn.Sequential(OrderedDict(low=low, mid=mid, top=top, head=head))
    inputs = torch.randn(30, 3, 11, 14) + 2 * torch.randn(30, 3, 1, 1)
    with torch.no_grad():
        head[2].bias -= model(inputs).mean(0)  # so that every class is predicted
    atlas = pyig.fit(model, inputs, LAYERS, n_words=[N_WORDS[name] for name in LAYERS])
    words = {name: found.tolist() for name, found in atlas.words(inputs).items()}
    predictions = model(inputs).argmax(1).tolist()
    return atlas, inputs, words, predictions, dict(zip(["mid", "top"], fields, strict=True))


def count(words, fields, classes):
    """Count the pairs (upper word, lower word) in the images that `classes` lists, each with its class."""
    counts = {name: Counter() for name in ("mid", "top", OUTPUT)}
    for image, target in classes.items():
        counts[OUTPUT].update((target, word) for row in words["top"][image] for word in row)
        for lower, upper in (("low", "mid"), ("mid", "top")):
            below, above = words[lower][image], words[upper][image]
            size, stride, offset = fields[upper]
            for i, j, di, dj in product(range(len(above)), range(len(above[0])), range(size), range(size)):
                y, x = offset + i * stride + di, offset + j * stride + dj
                if 0 <= y < len(below) and 0 <= x < len(below[0]):
                    counts[upper][above[i][j], below[y][x]] += 1
    return counts


def log_ratio(counts, s, t, k):
    overall = (sum(c for (_, word), c in counts.items() if word == t) + 1) / (counts.total() + k)
    given = (counts[s, t] + overall) / (sum(counts[s, word] for word in range(k)) + 1)
    return math.log2(given / overall)


def expected_graph(everywhere, seen, target, n, versus=None):
    nodes, edges, selected = {}, {}, [target]
    for lower, upper in (("top", OUTPUT), ("mid", "top"), ("low", "mid")):
        k = N_WORDS[lower]
        ratios = {(s, t): log_ratio(everywhere[upper], s, t, k) for s in selected for t in range(k)}
        scores = [sum(seen[upper][s, t] * ratios[s, t] for s in selected) for t in range(k)]
        if versus is not None and upper == OUTPUT:
            rival = [seen[upper][target, t] * log_ratio(everywhere[upper], versus, t, k) for t in range(k)]
            scores = [score - other for score, other in zip(scores, rival, strict=True)]
        kept = [t for t in sorted(range(k), key=lambda t: -scores[t]) if scores[t] > 0][:n]
        nodes |= {(lower, t): scores[t] for t in kept}
        for s, t in product(selected, kept):
            if ratios[s, t] > 0:
                edges[upper, s, t] = seen[upper][s, t] / sum(seen[upper][s, word] for word in range(k)), ratios[s, t]
        selected = kept
    return nodes, edges


def assert_equal(graph, nodes, edges):
    assert len({layer for layer, _ in nodes}) == 3
    assert [(node.layer, node.word) for node in graph.nodes] == list(nodes)
    assert [node.score for node in graph.nodes] == pytest.approx(list(nodes.values()))
    found = {(edge.upper.layer, edge.upper.word, edge.lower.word): (edge.share, edge.log_ratio) for edge in graph.edges}
    assert found == {key: pytest.approx(numbers) for key, numbers in edges.items()}


def test_counts(case):
    atlas, _, words, predictions, fields = case
    for upper, counts in count(words, fields, dict(enumerate(predictions))).items():
        found = atlas.counts(upper)
        assert {(s, t): int(found[s, t]) for s, t in found.nonzero().tolist()} == counts
    assert torch.equal(atlas.counts("output"), atlas.counts(OUTPUT))


@pytest.mark.parametrize(("n", "versus"), [(1, None), (3, None), (10, None), (3, 2)])
def test_class_graph(case, n, versus):
    atlas, _, words, predictions, fields = case
    everywhere = count(words, fields, dict(enumerate(predictions)))
    for target in (0, 1):
        members = {image: target for image, predicted in enumerate(predictions) if predicted == target}
        graph = atlas.class_graph(target, n, "likelihood", versus)
        assert_equal(graph, *expected_graph(everywhere, count(words, fields, members), target, n, versus))
        assert graph.n_images == len(members)


@pytest.mark.parametrize("image", [0, 7])
def test_image_graph(case, image):
    atlas, inputs, words, predictions, fields = case
    everywhere = count(words, fields, dict(enumerate(predictions)))
    graph = atlas.image_graph(inputs[image], rank="likelihood")
    target = predictions[image]
    assert_equal(graph, *expected_graph(everywhere, count(words, fields, {image: target}), target, 3))
    for node in graph.nodes:
        assert node.occurrences.tolist() == [[word == node.word for word in row] for row in words[node.layer][image]]


def test_another_class_is_taken_to_occur(case):
    atlas, inputs, words, predictions, fields = case
    everywhere = count(words, fields, dict(enumerate(predictions)))
    target = (predictions[0] + 1) % 3
    nodes, _ = expected_graph(everywhere, count(words, fields, {0: target}), target, 3)
    graph = atlas.image_graph(inputs[0], target, rank="likelihood")
    assert graph.data.target.word == target
    assert {(node.layer, node.word): node.score for node in graph.nodes} == pytest.approx(nodes)
