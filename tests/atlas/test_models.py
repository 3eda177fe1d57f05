"""`pyig.fit` on networks as people have them."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import pyig
from tests.specimens import cnn, pictures

IMAGES, LABELS = pictures(30)


class Wrapped(nn.Module):
    def __init__(self, net, finish):
        super().__init__()
        self.net, self.finish = net, finish

    def forward(self, x):
        return self.finish(self.net(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.fails_at = None

    def forward(self, x):
        self.calls += 1
        if len(x) == self.fails_at:
            raise RuntimeError("a fault of the model's own")
        return x


def snapshot(model):
    modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    gradients = [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()]
    return modules, gradients, {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def test_a_layer_is_read_before_an_in_place_relu_changes_it():
    model = cnn()
    atlas = pyig.fit(model, IMAGES, ["0", "1"], 4)
    assert [type(mixture) for mixture in atlas.dictionaries.values()] == [pyig.GaussianMixture, pyig.RectifiedMixture]
    rows = model[0](IMAGES).detach().permute(0, 2, 3, 1)
    assert torch.equal(atlas.words(IMAGES)["0"].flatten(), atlas.dictionaries["0"].predict(rows.flatten(0, 2)))


def test_the_model_is_left_as_found_also_when_it_raises():
    model = nn.Sequential(Counting(), nn.BatchNorm2d(3), nn.Dropout(), cnn()).train()
    model[3][0].eval().requires_grad_(False)
    model(IMAGES).sum().backward()
    before = snapshot(model)
    atlas = pyig.fit(model, IMAGES, n_words=4)
    atlas.image_graph(IMAGES[0])
    assert snapshot(model) == before
    assert torch.equal(atlas.counts("3.5"), pyig.fit(copy.deepcopy(model).eval(), IMAGES, n_words=4).counts("3.5"))
    for size in (2, 30):
        model[0].fails_at = size
        with pytest.raises(RuntimeError, match="model's own"):
            pyig.fit(model, IMAGES, n_words=4)
        assert snapshot(model) == before


def test_the_same_seed_gives_the_same_atlas_and_leaves_the_global_state(trained):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, again, other = (pyig.fit(trained, IMAGES, random_state=seed).counts("5") for seed in (1, 1, 2))
    assert states() == before
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    "wrap",
    [nn.DataParallel, lambda m: torch.compile(m, backend="eager"), lambda m: copy.deepcopy(m).requires_grad_(False)],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_wrappers_and_modes_change_nothing(trained, wrap, mode):
    plain, model = pyig.fit(trained, IMAGES, n_words=4), wrap(trained)
    model(IMAGES)
    with mode():
        atlas = pyig.fit(model, IMAGES.clone(), n_words=4)
        nodes = [(node.layer, node.word, node.score) for node in atlas.class_graph(1).nodes]
    assert atlas.layers == plain.layers == ["2", "5"]
    assert nodes == [(node.layer, node.word, node.score) for node in plain.class_graph(1).nodes] != []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(trained, dtype):
    atlas = pyig.fit(copy.deepcopy(trained).to(dtype), (IMAGES, LABELS), n_words=4)
    assert atlas.fitted.tables.accuracy == 1
    assert atlas.receptive_field("5").size == (10, 10)
    assert atlas.image_graph(IMAGES[0]).nodes


@pytest.mark.parametrize(
    "finish",
    [lambda z: (z, None), lambda z: {"hidden": z[:, :2], "logits": z}, lambda z: z.softmax(1), nn.LogSoftmax(1)],
)
def test_outputs_in_tuples_dicts_or_probabilities(trained, finish):
    atlas = pyig.fit(Wrapped(trained, finish), (IMAGES, LABELS), n_words=4)
    logits = atlas.fitted.read(IMAGES).logits
    torch.testing.assert_close(logits, trained(IMAGES))


@pytest.mark.parametrize("finish", [lambda z: z[:, None], lambda z: z.squeeze(), lambda z: z[:, None].sigmoid()])
def test_one_logit_is_two_classes(trained, finish):
    model = Wrapped(trained, lambda z: finish(z[:, 2] - z[:, :2].amax(1)))
    atlas = pyig.fit(model, (IMAGES, (LABELS == 2).float()), n_words=4, class_names=["other", "red"])
    assert atlas.fitted.tables.class_sizes.tolist() == [20, 10]
    assert atlas.mistakes((IMAGES, LABELS == 2)) == []
    assert atlas.image_graph(IMAGES[0], "other").nodes


def test_convolutional_and_dense_layers_mix_in_any_order(trained):
    atlas = pyig.fit(trained, (IMAGES, LABELS), ["9", "2", "6"], [3, 5, 4])
    assert {name: tuple(words.shape) for name, words in atlas.words(IMAGES).items()} == {
        "2": (30, 8, 8),
        "6": (30,),
        "9": (30,),
    }
    assert [tuple(atlas.counts(name).shape) for name in ("6", "9", "output")] == [(4, 5), (3, 4), (3, 3)]
    assert {node.layer for node in atlas.class_graph(0, rank="likelihood").nodes} == {"2", "6", "9"}
    assert atlas.path(IMAGES[0], label=0).flawed_layer is None


def test_signals_and_token_ids(tmp_path):
    body = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(4, 4, 3), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    lookup = Wrapped(nn.Embedding(9, 2), lambda x: x.transpose(1, 2))
    for model, inputs in [((body, head), torch.randn(20, 2, 30)), ((lookup, body, head), torch.randint(9, (20, 30)))]:
        atlas = pyig.fit(nn.Sequential(*model), inputs, n_words=4)
        assert atlas.words(inputs)[atlas.layers[-1]].shape == (20, 1, 12)
        atlas.image_graph(inputs[0]).save(tmp_path / "graph.svg")


def test_a_model_that_was_trained_on_since_is_refused(trained):
    model = copy.deepcopy(trained)
    atlas = pyig.fit(model, IMAGES, n_words=4)
    atlas.words(IMAGES)
    model[0].weight.data += 0.01
    with pytest.raises(ValueError, match="another model"):
        atlas.words(IMAGES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["2", "2"]}, "only once"),
        ({"n_words": [4]}, "1 numbers for the 2 layers"),
        ({"n_words": 0}, "from 1 to"),
        ({"layers": ["9"], "n_words": 31}, "30 rows for 31 words"),
        ({"layers": ["0"], "family": "rectified"}, "'0' has negative values"),
        ({"training": "other"}, "`training` must be"),
        ({"device": "cuda"}, "move a module yourself"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pyig.fit(cnn(), IMAGES, **options)


def test_nan_is_traced_to_its_input():
    images = IMAGES.clone()
    images[17, 0, 3, 3] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity for input 17"):
        pyig.fit(cnn(), images)
    with pytest.raises(ValueError, match="NaN or infinity for input 17"):
        pyig.fit(cnn(), IMAGES, n_words=4).mistakes((images, LABELS))


def test_a_model_that_flattens_with_view_gives_the_same_words():
    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    body, head = cnn()[:6], nn.Linear(8 * 4 * 4, 3)
    viewing, plain = (nn.Sequential(*body, flatten, head) for flatten in (Viewing(), nn.Flatten()))
    ours, theirs = (pyig.fit(model, IMAGES, layers=["2", "5"], n_words=4).words(IMAGES) for model in (viewing, plain))
    assert all((ours[layer] == theirs[layer]).float().mean() > 0.99 for layer in ("2", "5"))


class Joined(nn.Module):
    def __init__(self, net, join):
        super().__init__()
        self.body, self.head, self.join = net[:7], net[8:], join

    def forward(self, x):
        return self.head(self.join(self.body, x))


@pytest.mark.parametrize(
    "join", [lambda body, x: body(x).squeeze(), torch.no_grad()(lambda body, x: body(x).flatten(1))]
)
def test_a_squeezed_batch_or_a_frozen_backbone_changes_no_graph(trained, join):
    models = (Joined(trained, how) for how in (join, lambda body, x: body(x).flatten(1)))
    ours, plain = (
        pyig.fit(model, IMAGES, ["body.2", "body.5", "head.9"], 4).image_graph(IMAGES[-1]) for model in models
    )
    assert repr(ours) == repr(plain)
    assert (ours.data.target.word, len({node.layer for node in ours.nodes})) == (2, 3)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_cut_gradient_is_reported(trained, frozen):
    model = Joined(copy.deepcopy(trained).requires_grad_(not frozen), lambda body, x: body(x).flatten(1).detach())
    with pytest.warns(UserWarning, match="No gradient reaches 'body.5'"):
        assert pyig.fit(model, IMAGES, n_words=4).image_graph(IMAGES[0]).nodes == []


def test_gradients_pass_recurrent_layers_without_cudnn():
    recurrent, seen = nn.LSTM(2, 4, batch_first=True), []
    model = nn.Sequential(nn.Linear(2, 2), Wrapped(recurrent, lambda out: out[0][:, -1]), nn.Linear(4, 2))
    inputs = torch.randn(20, 30, 2)
    atlas = pyig.fit(model, inputs, ["0"], 2)
    with recurrent.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.enabled)):
        atlas.image_graph(inputs[0])
    assert (seen, torch.backends.cudnn.enabled) == ([False], True)


def test_a_model_keeps_its_own_backward_pass_and_its_own_no_grad(trained):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    def join(body, x):
        features = body(x).flatten(1)
        with torch.no_grad():
            body[0].bias.clamp_(-100, 100)
        return Doubled.apply(features)

    models = Joined(copy.deepcopy(trained), join), Joined(trained, lambda body, x: body(x).flatten(1))
    ours, plain = (pyig.fit(model, IMAGES, n_words=4).image_graph(IMAGES[0]).nodes[0].score for model in models)
    assert ours == pytest.approx(2 * plain)
