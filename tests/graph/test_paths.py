from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import pyig
from pyig.demo.training import train
from pyig.graph.paths import flawed_step

LAYERS = ["fc1", "fc2", "fc3"]


def mlp():
    hidden = {name: nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for name in LAYERS}
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), **hidden, head=nn.Linear(64, 10)))


@pytest.fixture(scope="module")
def case():
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    model = train(mlp, images[:500], labels[:500], 4)
    atlas = pyig.fit(model, (images, labels), LAYERS, n_words=[16, 14, 12])
    words = atlas.words(images)
    chains = torch.stack([*(words[name] for name in LAYERS), model(images).argmax(1)], 1)
    return atlas, images, labels, chains


@pytest.mark.parametrize(
    ("dominant", "expected"),
    [
        ([9, 9, 4], "fc2"),
        ([9, 4, 4], "fc1"),
        ([4, 4, 4], "input"),
        ([9, 9, 9], "fc3"),
        ([4, 9, 4], "fc2"),
        ([9, 4, 9], "fc3"),
        ([9, None, 7], "fc1"),
    ],
)
def test_the_flawed_decision_leaves_the_last_cluster_of_the_true_class(dominant, expected):
    assert ["input", *LAYERS][flawed_step(dominant, 9)] == expected


def test_mistakes_name_their_flawed_layer(case):
    atlas, images, labels, chains = case
    seen = set()
    for index in (chains[:, -1] != labels).nonzero()[:60, 0].tolist():
        expected = "input"
        for depth, name in enumerate(LAYERS):
            if labels[chains[:, depth] == chains[index, depth]].bincount().argmax() == labels[index]:
                expected = name
        path = atlas.path(images[index], label=labels[index])
        assert path.states == chains[index, :-1].tolist()
        assert path.flawed_layer == expected
        assert f"“{labels[index]}” is taken for “{chains[index, -1]}”" in repr(path)
        seen.add(expected)
    assert len(seen) >= 3


def test_right_and_unlabelled_examples_have_no_flaw(case):
    atlas, images, labels, chains = case
    right, wrong = (int(((chains[:, -1] == labels) == wanted).nonzero()[0]) for wanted in (True, False))
    assert atlas.path(images[right], label=labels[right]).flawed_layer is None
    assert atlas.path(images[wrong]).flawed_layer is None


def test_junctions_describe_their_members(case):
    atlas, images, labels, chains = case

    def check(group, members):
        assert dict(group.classes) == pytest.approx(
            {str(c): n / int(members.sum()) for c, n in Counter(sorted(labels[members].tolist())).most_common(5)}
        )
        assert np.abs(group.mean[..., 0] - 255 * images[members].mean(0)[0].numpy()).max() <= 1

    for index in range(0, 200, 20):
        for depth, junction in enumerate(atlas.path(images[index]).data.junctions):
            assert junction.state in [cluster.state for cluster in junction.clusters]
            assert chains[index, depth + 1] in [branch.to for branch in junction.branches]
            for cluster in junction.clusters:
                members = chains[:, depth] == cluster.state
                assert cluster.share == pytest.approx(float(members.float().mean()))
                check(cluster, members)
            inside = chains[:, depth] == junction.state
            for branch in junction.branches:
                members = inside & (chains[:, depth + 1] == branch.to)
                assert branch.probability == pytest.approx(float(members.sum() / inside.sum()))
                check(branch, members)


def test_the_map_has_every_cluster_and_each_main_transition(case):
    atlas, _, _, chains = case
    found = atlas.cluster_map().data
    expected = {}
    for depth, name in enumerate(LAYERS):
        sizes = Counter(chains[:, depth].tolist())
        assert sorted(cluster.state for cluster in found.clusters[name]) == sorted(sizes)
        for (state, to), size in Counter(map(tuple, chains[:, depth : depth + 2].tolist())).items():
            if size / sizes[state] >= found.least_probability:
                expected[name, state, to] = size / sizes[state]
    assert {step[:3]: step.probability for step in found.transitions} == pytest.approx(expected)


def test_dense_layers_have_graphs_but_no_ablation(case):
    atlas, images, _, chains = case
    graph = atlas.image_graph(images[0])
    assert [node.word for node in reversed(graph.nodes)] == chains[0, :-1].tolist()
    with pytest.raises(ValueError, match="dense layers"):
        graph.ablation()


def test_an_unknown_label_gets_the_nearest_names(case):
    with pytest.raises(ValueError, match="no class 'nine'"):
        case[0].path(case[1][0], label="nine")


@pytest.fixture(scope="module")
def partly_labelled():
    """Three far groups, of which the last has no labels, through a layer that is named "input"."""
    labels = torch.arange(30) % 3
    inputs = torch.eye(3)[labels] + 0.01 * torch.rand(30, 3, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(OrderedDict(input=nn.ReLU(), head=nn.Identity()))
    labels = torch.tensor([1, 0, -1])[labels]
    return pyig.fit(model, (inputs, labels), ["input"], 3, announce=False), inputs


def test_clusters_without_labelled_members_are_drawn(partly_labelled):
    atlas, inputs = partly_labelled
    assert "(no labels)" in repr(atlas.path(inputs[2], 0))
    assert "no labels" in atlas.cluster_map().drawing.dot.source


def test_a_layer_named_input_is_not_the_input(partly_labelled):
    atlas, inputs = partly_labelled
    last, first = atlas.path(inputs[0], 1), atlas.path(inputs[0], 2)
    assert "the very last" in repr(last)
    assert "the very first" in repr(first)
    assert [path.drawing.dot.source.count(">flaw<") for path in (last, first)] == [1, 1]
