"""Models by name, with a user's weights."""

import os

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file

from pyig.network.zoo import Recipe


def same_weights(one, other):
    return all(torch.equal(*pair) for pair in zip(one.state_dict().values(), other.state_dict().values(), strict=True))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("timm:resnet10t", lambda: timm.create_model("resnet10t", num_classes=5)),
        ("torchvision:squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=5)),
        ("torchvision:mobilenet_v3_small", lambda: torchvision.models.mobilenet_v3_small(num_classes=5)),
    ],
)
def test_the_head_is_sized_from_the_weights(tmp_path, name, make):
    model = make()
    torch.save(model.state_dict(), tmp_path / "best.pt")
    loaded = Recipe(name, str(tmp_path / "best.pt")).load()
    assert same_weights(loaded.model, model)
    assert loaded.model(loaded.transform(Image.new("RGB", (300, 240)))[None]).shape == (1, 5)


def test_checkpoints_as_training_scripts_write_them(tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=2)
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.pth")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    for file in ("last.pth", "model.safetensors"):
        assert same_weights(Recipe("torchvision:squeezenet1_1", str(tmp_path / file)).load().model, model)


def test_weights_of_another_architecture_are_refused(tmp_path):
    torch.save(torchvision.models.squeezenet1_0().state_dict(), tmp_path / "best.pt")
    with pytest.raises(ValueError, match=r"does not fit torchvision:squeezenet1_1.*missing.*unexpected"):
        Recipe("torchvision:squeezenet1_1", str(tmp_path / "best.pt")).load()


def test_weights_never_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesFolder()}, tmp_path / "best.pt")
    with pytest.raises(ValueError, match="state_dict"):
        Recipe("torchvision:squeezenet1_1", str(tmp_path / "best.pt")).load()
    assert not (tmp_path / "ran").exists()


def test_a_hugging_face_folder_brings_its_names_and_preprocessing(tmp_path, monkeypatch):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "no", 1: "yes"})
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 20, "width": 24}).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path.parent)
    recipe = Recipe.of(f"hf:{tmp_path.name}", None)
    monkeypatch.chdir(tmp_path)  # an atlas that remembers it is opened elsewhere
    assert recipe.name == f"hf:{tmp_path}"
    loaded = recipe.load()
    assert loaded.class_names == ("no", "yes")
    assert torch.equal(loaded.transform(Image.new("RGB", (9, 9))), torch.full((3, 20, 24), -1.0))


@pytest.mark.parametrize(
    ("name", "message"),
    [("timm:resnet81", "'resnet18'"), ("torchvision:resnet81", "'resnet18'"), ("resnet18", "timm:NAME")],
)
def test_mistyped_models(name, message):
    with pytest.raises(ValueError, match=message):
        Recipe(name).load()
