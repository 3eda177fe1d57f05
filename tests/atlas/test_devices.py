"""The model's device is used."""

import copy

import pytest
import torch

import pyig
from tests.specimens import pictures

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("kernels", [True, False])
def test_a_model_on_a_gpu(trained, tmp_path, monkeypatch, kernels):
    if kernels and not pyig.ops.has_kernels(torch.device("cuda")):
        pytest.skip("needs a CUDA build")
    monkeypatch.setattr(pyig.ops, "has_kernels", lambda device: kernels or device.type == "cpu")
    images, labels = pictures(60)
    atlas = pyig.fit(copy.deepcopy(trained).cuda(), (images, labels), ["2", "5", "9"], 4, training="discriminative")
    assert ("words come from the CPU" in repr(atlas)) != kernels
    assert atlas.fitted.tables.accuracy == 1
    assert atlas.receptive_field("5").size == (10, 10)
    assert atlas.class_graph(0).nodes
    assert atlas.image_graph(images[0]).nodes
    assert atlas.path(images[0], 0).flawed_layer is None
    assert atlas.mistakes((images, labels)) == []
    atlas.save(tmp_path / "a.atlas")
    on_gpu, on_cpu = atlas.words(images.cuda()), pyig.load(tmp_path / "a.atlas", trained).words(images)
    assert all(on_gpu[name].is_cuda and (on_gpu[name].cpu() == on_cpu[name]).float().mean() > 0.97 for name in on_cpu)
