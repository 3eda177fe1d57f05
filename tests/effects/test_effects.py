"""Effects and ablations against the network itself, cut open between its layers."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torchvision.ops import Permute

import pyig
from pyig.demo.shapes import NAMES, draw_shapes, small_cnn
from pyig.demo.training import train
from pyig.effects.ablation import margin
from pyig.effects.gradients import strongest

LAYERS = ["stage1", "stage2", "stage3"]


@pytest.fixture(scope="module")
def case():
    images, labels, _, _ = draw_shapes(240, (), seed=0)
    images = images[..., :40]  # not square, so that height and width cannot be mixed up
    model = train(small_cnn, images, labels, 8)
    return pyig.fit(model, (images, labels), LAYERS, n_words=12, class_names=NAMES), model, images


def effect_through(model, image, words, lower, gates, lead):
    """Differentiate the lead by a factor on one word's columns, with the gradient let through `gates` alone."""
    factor = torch.ones((), requires_grad=True)
    x = image[None]
    for name, stage in zip(LAYERS, model, strict=False):
        x = stage(x)
        if name == lower.layer:
            x = torch.where(words[name] == lower.word, factor * x, x)
        elif name in gates:
            x = torch.where(torch.isin(words[name], torch.tensor(gates[name])), x, x.detach())
    return float(torch.autograd.grad(lead(model.head(x)[0]), factor)[0])


@pytest.mark.parametrize("versus", [None, 2])
def test_effects_of_words_and_edges(case, versus):
    atlas, model, images = case
    graph = atlas.image_graph(images[1], target=1, versus=versus)
    words = atlas.words(images[1:2])
    chosen = {name: [node.word for node in graph.nodes if node.layer == name] for name in LAYERS}
    assert all(chosen.values())

    def lead(logits):
        return logits[1] - (logits.mean() if versus is None else logits[versus])

    for node in graph.nodes:
        assert node.score > 0
        assert node.score == pytest.approx(effect_through(model, images[1], words, node, chosen, lead), abs=1e-4)
    assert {edge.lower for edge in graph.edges} == set(graph.nodes)
    for edge in graph.edges:
        gates = chosen | {edge.upper.layer: [edge.upper.word]}
        assert edge.effect == pytest.approx(effect_through(model, images[1], words, edge.lower, gates, lead), abs=1e-4)


def test_a_word_does_not_win_by_size_or_by_luck():
    sizes = torch.tensor([800, 40, 20, 1, 139])  # a background, two parts, a fluke, and a word against the class
    words = torch.arange(5).repeat_interleave(sizes)[None]
    effects = torch.tensor([0.1, 0.8, 1.0, 2.0, -0.1], dtype=torch.float64)[words]
    assert [strongest(effects, words, n) for n in (1, 2, 5)] == [[1], [1, 2], [0, 1, 2]]


def test_a_negligible_word_leaves_its_place_to_another_or_empty():
    words = torch.arange(4).repeat_interleave(torch.tensor([10, 1, 1, 88]))[None]  # a part, two flukes, a background
    for background, expected in ((0.0, [0]), (0.02, [0, 3])):
        effects = torch.tensor([1.0, 0.4, 0.001, background], dtype=torch.float64)[words]
        assert strongest(effects, words, 3) == expected


@pytest.mark.parametrize("versus", [None, 2])
def test_ablation(case, versus):
    atlas, model, images = case
    graph = atlas.class_graph(1, versus=versus)
    tested = images[1:44:4]
    words = atlas.words(tested)

    @torch.no_grad()
    def lead(depth, mask):
        logits = model[depth + 1 :](model[: depth + 1](tested) * ~torch.tensor(mask)[:, None])
        return (logits[:, 1] - (0 if versus is None else logits[:, versus])).numpy()

    for depth, row in enumerate(graph.ablation(tested).layers):
        mask = np.isin(words[row.layer], [node.word for node in graph.nodes if node.layer == LAYERS[depth]])
        rolled = np.roll(mask, (mask.shape[1] // 2, mask.shape[2] // 2), (1, 2))
        whole = lead(depth, np.zeros_like(mask))
        assert row.drops == pytest.approx(whole - lead(depth, mask), abs=1e-4)
        assert row.controls == pytest.approx(whole - lead(depth, rolled), abs=1e-4)
        assert 0 < row.masked == pytest.approx(mask.mean())


def test_a_class_graph_is_tested_on_images_that_it_did_not_use(case):
    atlas, model, _ = case
    seen = []
    with model.stage1.register_forward_pre_hook(lambda _, inputs: seen.extend(x.sum().item() for x in inputs[0])):
        graph = atlas.class_graph("cross")
        chosen_on = set(seen)
        seen.clear()
        ablation = graph.ablation()
    assert (len(chosen_on), len(set(seen)), ablation.data.n_images, graph.n_images) == (16,) * 4
    assert chosen_on.isdisjoint(seen)


def test_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=7)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert margin(values) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_need_no_help_and_leave_no_trace(case, mode):
    atlas, model, images = case
    expected = [(node.word, node.score) for node in atlas.image_graph(images[0]).nodes]
    model.zero_grad()
    model.train()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    try:
        with mode():
            graph = atlas.image_graph(images[0].clone())
            graph.ablation()
            atlas.class_graph(0)
        assert all(module.training and not module._forward_hooks for module in model.modules())
    finally:
        model.eval()
    assert [(node.word, node.score) for node in graph.nodes] == expected
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())


def test_noise_is_unusual_and_the_data_is_not(case):
    atlas, _, images = case
    noise = torch.rand(images.shape[1:], generator=torch.Generator().manual_seed(0))
    assert min(atlas.unusualness(noise).values()) > 0.99
    usual = [atlas.unusualness(image) for image in images[:80]]
    for name in LAYERS:
        assert stats.kstest([shares[name] for shares in usual], "uniform").pvalue > 0.01
    assert atlas.image_graph(images[0]).data.image.unusualness == pytest.approx(usual[0], abs=0.01)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda atlas, _: atlas.class_graph("cros"), "nearest names are 'cross'"),
        (lambda atlas, _: atlas.class_graph(0, rank="likely"), "rank must be"),
        (lambda atlas, _: atlas.class_graph(0, n=0), "1 or more"),
        (lambda atlas, image: atlas.image_graph(image, n=1.5), "whole number"),
        (lambda atlas, _: atlas.class_graph("cross", versus=1), "own class"),
        (lambda atlas, image: atlas.mistake_graphs(image, "cross"), "rightly"),
        (lambda atlas, image: atlas.image_graph(image).ablation([]), "not be empty"),
        (lambda atlas, image: atlas.image_graph(image).ablation(Path("a.png")), "must be a list"),
        (lambda atlas, image: atlas.path(image), "dense layers"),
    ],
)
def test_bad_questions(case, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(case[0], case[2][1])


def test_a_class_without_images(case):
    _, model, images = case
    atlas = pyig.fit(model, images[model(images).argmax(1) == 1][:10], LAYERS, n_words=4, class_names=NAMES)
    with pytest.raises(ValueError, match=r"predicted as 'triangle'.*'cross' \(10\)"):
        atlas.class_graph("triangle")
    with pytest.raises(ValueError, match="only 10 images"):
        atlas.class_graph("cross").ablation()
    assert atlas.image_graph(images[3], "triangle").data.image.n_class_images == 0


@pytest.mark.parametrize("norm", [nn.LayerNorm(6), nn.LayerNorm(6, elementwise_affine=False), nn.RMSNorm(6)])
def test_effects_pass_through_the_normalisation_of_each_position(norm):
    torch.manual_seed(0)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    model = nn.Sequential(nn.Conv2d(3, 6, 1), Permute([0, 2, 3, 1]), norm, nn.Flatten(), nn.Linear(6 * 4 * 5, 2))
    images = torch.randn(40, 3, 4, 5)
    atlas = pyig.fit(model, images, ["0"], n_words=4)
    graph = atlas.image_graph(images[0], 0, versus=1)
    assert graph.data.image.probability == pytest.approx(model(images[:1]).softmax(1)[0, 0].item())
    # The rest of this network is linear, so the effects are exactly what zeroing their positions takes away.
    (layer,) = graph.ablation().layers
    assert sum(node.score for node in graph.nodes) == pytest.approx(layer.drop, abs=1e-5)
    assert layer.drop > 0.1
