"""Layers, grids and receptive fields, found by running the model."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import pyig
from pyig.network.choice import default_layers, named_layers
from pyig.network.fields import measure
from pyig.network.geometry import Field
from pyig.network.look import find_look
from pyig.network.network import Network, Outline
from pyig.network.trace import trace


def network_of(model, shape, names=None):
    example = torch.rand(shape)
    traced = trace(model, example)
    layers = named_layers(traced, names) if names else default_layers(model, traced, example)
    return Network(model, Outline.of(traced, layers)), find_look(example[None], traced.axes)


def fields_of(model, shape, names=None):
    network, look = network_of(model, shape, names)
    return dict(zip(network.layers, measure(network, look, list(network.layers)), strict=True))


class Head(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.fc = body, nn.LazyLinear(3)

    def forward(self, x):
        return self.fc(self.body(x).flatten(2).mean(2))


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Conv2d(3, 2, 3, padding=1), nn.Conv2d(3, 2, 5, padding=2)

    def forward(self, x):
        return torch.cat([self.small(x), self.large(x)], 1)


def test_vgg16_is_modelled_at_its_pools():
    widths = [4, 4, "M", 4, 4, "M", *[4, 4, 4, "M"] * 3]
    fields = fields_of(Head(torchvision.models.vgg.make_layers(widths)), (3, 64, 64))
    assert {name: field.size[0] for name, field in fields.items()} == {
        **{"body.4": 6, "body.9": 16, "body.16": 44},
        **{"body.23": 100, "body.30": 212},
    }


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (torchvision.models.resnet18, [11, 43, 99, 211, 435]),
        (lambda: timm.create_model("resnet18"), [11, 43, 99, 211, 435]),  # its blocks start out adding nothing
        (lambda: timm.create_model("resnet50", channels=(8, 8, 8, 8)), [11, 35, 91, 267, 427]),
    ],
)
def test_resnet_fields_are_found_though_larger_than_the_input(make, sizes):
    fields = fields_of(make(), (3, 64, 96))
    assert list(fields) == ["maxpool", "layer1", "layer2", "layer3", "layer4"]
    for field, size, stride in zip(fields.values(), sizes, (4, 4, 8, 16, 32), strict=True):
        assert field == Field((size, size), (stride, stride), (-(size // 2), -(size // 2)))


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (Parallel(), Field((5, 5), (1, 1), (-2, -2))),
        (nn.Conv2d(3, 4, 3, dilation=2, padding=2), Field((5, 5), (1, 1), (-2, -2))),
        (nn.Conv2d(3, 4, (7, 1), stride=(3, 2)), Field((7, 1), (3, 2), (0, 0))),
        (nn.Sequential(nn.Conv2d(3, 4, 5), nn.MaxPool2d(2), nn.Conv2d(4, 4, 5)), Field((14, 14), (2, 2), (0, 0))),
        (nn.Sequential(nn.Conv2d(3, 4, 1), torchvision.ops.SqueezeExcitation(4, 2)), Field.whole((20, 24))),
    ],
)
def test_fields_of_single_blocks(body, field):
    assert fields_of(Head(body), (3, 20, 24), ["body"])["body"] == field


def test_a_field_within_a_layer_is_what_gradients_reach():
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, (3, 4), (2, 3), (1, 0)), nn.AvgPool2d(3, 2, 1))
    network, look = network_of(Head(body), (3, 21, 40), ["body.0", "body.2"])
    (field,) = measure(network, look, ["body.2"], "body.0")
    lower, upper = network.run(torch.rand(1, 3, 21, 40), grad=True).maps.values()
    for position in [(0, 0), (2, 3), (4, 5)]:
        (gradient,) = torch.autograd.grad(upper[0][position].sum(), lower, retain_graph=True)
        rows, columns = gradient[0].abs().sum(2).nonzero().T
        assert field.box(position, (19, 38)) == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


@pytest.mark.parametrize("field", [Field.whole((224, 224)), Field((435, 435), (32, 32), (-217, -217))])
def test_crops_stay_local_when_the_field_does_not(field):
    boxes = [field.crop(position, (7, 7), (224, 224)) for position in [(0, 0), (3, 3), (6, 0)]]
    assert all(right - left == bottom - top == 90 for left, top, right, bottom in boxes)
    assert boxes[0][:2] == (0, 0)
    assert boxes[1][0] < 100 < boxes[1][2]
    assert (boxes[2][0], boxes[2][3] > 224 - 32) == (0, True)


def small_hf_vit():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=(32, 48), patch_size=8, **sizes))


def small_timm_vit():
    sizes = {"embed_dim": 16, "depth": 3, "num_heads": 2}
    return timm.models.VisionTransformer((32, 48), 8, reg_tokens=4, num_classes=3, **sizes)


@pytest.mark.parametrize(("make", "prefix"), [(small_hf_vit, 1), (small_timm_vit, 5)])
def test_tokens_lie_on_their_grid_without_class_or_register_tokens(make, prefix):
    model = make().eval()
    network, look = network_of(model, (3, 32, 48))
    # The last block's patches never reach a head that reads the class token.
    assert [name.rpartition(".")[2] for name in network.layers] == ["0", "1"]
    name, seen, inputs = next(iter(network.layers)), [], torch.rand(2, 3, 32, 48)
    model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[2]))
    found = network.run(inputs).maps[name]
    assert found.shape == (2, 4, 6, 16)
    assert torch.equal(found[:, 1, 2], seen[0][:, prefix + 1 * 6 + 2])
    assert measure(network, look, [name]) == [Field.whole((32, 48))]


def test_swin_maps_have_their_channels_last():
    model = torchvision.models.SwinTransformer([4, 4], 8, [2, 2, 2], [1, 1, 1], [4, 4], num_classes=3)
    network, _ = network_of(model, (3, 32, 64))  # the first stage is 8 high and has 8 channels
    shapes = [tuple(found.shape[1:]) for found in network.run(torch.rand(1, 3, 32, 64)).maps.values()]
    assert shapes == [(8, 16, 8), (4, 8, 16), (2, 4, 32)]


@pytest.mark.parametrize("name", ["densenet121", "mobilenet_v3_small", "convnext_tiny"])
def test_default_layers_cover_the_stages(name):
    network, _ = network_of(torchvision.models.get_model(name), (3, 64, 64))
    sides = [layer.grid[0] for layer in network.layers.values()]
    assert 4 <= len(sides) <= 5
    assert list(dict.fromkeys(sides))[-4:] == [16, 8, 4, 2]


def test_signals_have_height_one():
    body = nn.Sequential(nn.Conv1d(2, 4, 5), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(4, 6, 3, padding=1), nn.ReLU())
    fields = fields_of(Head(body), (2, 40))
    assert fields == {"body.2": Field((1, 6), (0, 2), (0, 0)), "body.4": Field((1, 10), (0, 2), (0, -2))}


def test_an_mlp_is_modelled_after_each_activation():
    blocks = [module for _ in range(3) for module in (nn.Linear(5, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout())]
    network, _ = network_of(nn.Sequential(nn.Flatten(), *blocks, nn.Linear(5, 2), nn.LogSoftmax(1)), (5,))
    assert list(network.layers) == ["3", "7", "11"]


def test_an_activation_is_chosen_though_it_leaves_the_example_as_it_is():
    model = nn.Sequential(nn.Linear(5, 2), nn.ReLU(), nn.Dropout(), nn.Linear(2, 3))
    nn.init.constant_(model[0].bias, 10)
    assert list(network_of(model, (5,))[0].layers) == ["1"]


def test_each_call_of_a_module_has_a_name():
    model, example = torchvision.models.resnet18().eval(), torch.rand(3, 32, 32)
    with pytest.raises(ValueError, match=r"'layer1.0.relu#1', 'layer1.0.relu#2'"):
        trace(model, example).layer("layer1.0.relu")
    network, _ = network_of(model, example.shape, ["layer1.0.relu#1", "layer1.0.relu#2", "layer1.0"])
    first, second, block = network.run(example[None]).maps.values()
    assert torch.equal(second, block)
    assert not torch.equal(first, block)


def test_a_mistyped_layer_gets_the_nearest_names():
    with pytest.raises(ValueError, match=r"no layer 'layr3'.*'layer3'"):
        trace(torchvision.models.resnet18(), torch.rand(3, 32, 32)).layer("layr3")


def test_listing_shows_shapes_fields_and_defaults():
    listing = pyig.layers(Head(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2))), torch.rand(3, 10, 12))
    assert [line.split() for line in repr(listing).splitlines()[1:]] == [
        ["body.0", "8", "x", "10", "4", "3", "x", "3"],
        ["body.1", "8", "x", "10", "4", "3", "x", "3"],
        ["body.2", "4", "x", "5", "4", "4", "x", "4"],
        ["body", "4", "x", "5", "4", "4", "x", "4", "*"],
        ["fc", "dense", "3", "all"],
    ]
