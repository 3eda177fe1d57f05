"""Published architectures, from a name and a folder to a graph, with no layer named."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torchvision

import pyig
from tests.specimens import pictures

pytestmark = pytest.mark.slow

ZEBRA = "n02391049"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Ten photos each of zebras, tractors and churches, and a zebra that is not among them."""
    if "PYIG_DATA" not in os.environ:
        pytest.skip("needs the photos in PYIG_DATA")
    root, source = tmp_path_factory.mktemp("photos"), Path(os.environ["PYIG_DATA"], "photos")
    for synset in (ZEBRA, "n04465501", "n03028079"):
        (root / synset).mkdir()
        for file in sorted((source / synset).iterdir())[:10]:
            shutil.copy(file, root / synset)
    return root, source / ZEBRA / "zebra_032.jpg"


@pytest.mark.parametrize(
    ("name", "grids", "top_field"),
    [
        ("timm:resnet50.a1_in1k", [56, 56, 28, 14, 7], 427),
        ("hf:microsoft/resnet-50", [56, 56, 28, 14, 7], 427),
        ("hf:google/vit-base-patch16-224", [14] * 5, 224),
    ],
)
def test_pretrained_models(name, grids, top_field, photos, tmp_path):
    folder, zebra = photos
    atlas = pyig.fit(name, folder)
    assert [words.shape[1:] for words in atlas.words(zebra).values()] == [(side, side) for side in grids]
    assert atlas.receptive_field(atlas.layers[-1]).size == (top_field, top_field)
    assert atlas.fitted.tables.accuracy > 0.6  # many tractors are taken for other farm machines
    graph = atlas.image_graph(zebra)
    print(atlas, graph, sep="\n")
    assert graph.data.class_name == "zebra"
    assert {node.layer for node in graph.nodes} == set(atlas.layers)
    assert graph.nodes[0].classes[0][0] == "zebra"
    assert graph.nodes[0].score > 0.1
    graph.save(tmp_path / "zebra.png")


@pytest.mark.parametrize("name", ["resnet34", "densenet121", "mobilenet_v3_small", "convnext_tiny", "swin_t"])
def test_torchvision_models_with_random_weights(name):
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(pictures(12)[0], 64)
    model = torchvision.models.get_model(name, num_classes=3)
    with torch.no_grad():
        for _ in range(3):  # without running statistics, a deep network's activations die away
            model(images)
    atlas = pyig.fit(model, images, n_words=8)
    assert {words.shape[1] for words in atlas.words(images).values()} >= {8, 4, 2}
    graph = atlas.image_graph(images[0])
    print(graph)
    assert {node.layer for node in graph.nodes} == set(atlas.layers)
    assert graph.drawing.render("svg").count(b"<image") > len(graph.nodes)
