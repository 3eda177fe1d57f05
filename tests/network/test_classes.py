"""Folders and labels map to the model's own classes, or are reported."""

import unicodedata

import pytest
import timm
import torch
import torchvision
from torch.utils.data import Subset

from pyig.network import classes
from pyig.network.images import Reader
from pyig.network.names import class_index
from pyig.network.sources import open_source
from pyig.network.zoo import configured
from tests.specimens import TRANSFORM, as_picture, pictures, write_folder

TORCHVISION_NAMES = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]


def folder(root, names):
    for name in names:
        (root / name).mkdir()
        as_picture(pictures(3)[0][0]).save(root / name / "a.png")
    return open_source(root, Reader(TRANSFORM))


def mapped(source, n_classes, given=None, known=None):
    labelling = classes.label(source, n_classes, given, known)
    return dict(zip(source.classes, labelling(torch.arange(len(source.classes))).tolist(), strict=True))


@pytest.mark.parametrize("known", [classes.imagenet_names(), TORCHVISION_NAMES])
def test_some_imagenet_classes_by_synset_or_name(tmp_path, known):
    expected = {"n02391049": 340, "n03126707": 517, "Golf_Ball": 574, "chainsaw": 491, "unicorn": -1}
    source = folder(tmp_path, expected)
    assert mapped(source, 1000, known=known) == expected
    assert "'unicorn'" in classes.label(source, 1000, None, known).complaint


def test_synset_folders_name_a_head_of_a_thousand(tmp_path):
    labelling = classes.label(folder(tmp_path, ["n02391049", "n04465501"]), 1000, None, None)
    assert [labelling.names[index] for index in labelling.mapping] == ["zebra", "tractor"]


def test_imagenet_names_apply_only_to_an_imagenet_head(tmp_path):
    assert configured(timm.create_model("resnet10t")).class_names[340] == "zebra"
    assert configured(timm.create_model("resnet10t", num_classes=2)).class_names is None
    source = folder(tmp_path, ["n04465501", "n02391049"])
    assert mapped(source, 2, known=TORCHVISION_NAMES) == {"n02391049": 0, "n04465501": 1}
    assert mapped(source, 3, given=["tractor", "cow", "zebra"]) == {"n02391049": 2, "n04465501": 0}
    assert mapped(source, 5) == {"n02391049": -1, "n04465501": -1}


def test_a_dataset_maps_like_its_folder(tmp_path):
    dataset = torchvision.datasets.ImageFolder(write_folder(tmp_path, 6), TRANSFORM)
    source = open_source(Subset(dataset, [5, 0]), Reader(None))
    assert classes.label(source, 4, ["red", "grey", "blue", "green"], None)(source.labels).tolist() == [0, 2]


def test_as_many_folders_as_outputs_take_the_order_of_image_folder(tmp_path):
    source = folder(tmp_path, ["b", "Z", "a b", "a", "é"])
    assert mapped(source, 5) == torchvision.datasets.ImageFolder(tmp_path).class_to_idx


def test_numbered_folders_need_names(tmp_path):
    source = folder(tmp_path, ["1", "2", "10"])
    with pytest.raises(ValueError, match=r"'10' before '2'.*--class-names"):
        mapped(source, 3)
    assert mapped(source, 3, given=["1", "2", "10"]) == {"1": 0, "2": 1, "10": 2}


def test_folders_that_match_no_name_are_never_shifted(tmp_path):
    assert mapped(folder(tmp_path, ["cats", "dogs"]), 2, given=["dog", "cat"]) == {"cats": -1, "dogs": -1}


def test_accents_match_however_the_file_system_spells_them(tmp_path):
    source = folder(tmp_path, [unicodedata.normalize("NFD", "café")])
    assert list(mapped(source, 2, given=["thé", "café"]).values()) == [1]


@pytest.mark.parametrize("content", [b"\xef\xbb\xbfa b\nc\xc3\xa9\n", b"a b\r\nc\xc3\xa9\r\n\r\n", b"a b \rc\xc3\xa9"])
def test_class_name_files_as_people_save_them(tmp_path, content):
    (tmp_path / "names.txt").write_bytes(content)
    assert classes.given_names(tmp_path / "names.txt", 2) == ("a b", "cé")


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nb\n".encode("utf-16"), "not UTF-8"), (b"a\nc\xe9\n", "not UTF-8"), (b"name\na\nb\n", "3 names.*2 classes")],
)
def test_class_name_files_that_would_mislead(tmp_path, content, message):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        classes.given_names(tmp_path / "names.txt", 2)


def test_finding_a_class():
    names = classes.imagenet_names()
    assert [class_index(target, names) for target in ("zebra", "Golf_ball", 134, "517")] == [340, 574, 134, 517]
    with pytest.raises(ValueError, match=r"134 .*517 "):
        class_index("crane", names)
    with pytest.raises(ValueError, match="nearest names are 'zebra'"):
        class_index("zebar", names)
    with pytest.raises(ValueError, match="0 to 999"):
        class_index(-1, names)
