"""`pyig.fit` on data as people have it."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset
from torchvision import datasets, transforms

import pyig
from pyig.atlas import sample
from pyig.network.layers import Layer
from tests.specimens import TRANSFORM, as_picture, cnn, pictures, write_folder

IMAGES, LABELS = pictures(30)
PAIRS = TensorDataset(IMAGES, LABELS)


class Flowing(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


class Shifting(Dataset):
    """Never gives the same input twice."""

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index].roll(torch.randint(16, (2,)).tolist(), (1, 2)), LABELS[index]


class Once:
    def __init__(self):
        self.batches = iter(DataLoader(PAIRS, 7))

    def __iter__(self):
        return self.batches


@pytest.fixture(scope="module")
def plain(trained):
    return pyig.fit(trained, (IMAGES, LABELS), n_words=4)


@pytest.mark.parametrize(
    "make",
    [
        lambda root: write_folder(root),
        lambda root: datasets.ImageFolder(write_folder(root)),
        lambda root: datasets.ImageFolder(write_folder(root), TRANSFORM),
        lambda root: PAIRS,
        lambda root: DataLoader(PAIRS, 7, shuffle=True, drop_last=True),
        lambda root: DataLoader(PAIRS, batch_sampler=[range(11), range(11, 30)]),
        lambda root: DataLoader(PAIRS, 64, drop_last=True),
        lambda root: iter(DataLoader(PAIRS, 7)),
        lambda root: list(DataLoader(PAIRS, 7)),
        lambda root: Flowing(),
        lambda root: [{"pixel_values": image, "label": int(label)} for image, label in PAIRS],
        lambda root: (IMAGES.double().numpy(), LABELS.tolist()),
        lambda root: (IMAGES, torch.eye(3)[LABELS]),
        lambda root: ([as_picture(image) for image in IMAGES], LABELS),
    ],
)
def test_every_form_of_the_same_data_gives_the_same_atlas(trained, plain, tmp_path, make):
    atlas = pyig.fit(trained, make(tmp_path), n_words=4, transform=TRANSFORM)
    assert torch.equal(atlas.counts("5"), plain.counts("5"))
    assert torch.equal(atlas.fitted.tables.confusions, plain.fitted.tables.confusions)
    assert (trained(atlas.fitted.class_inputs(2, 4).float()).argmax(1) == 2).tolist() == [True] * 4


def test_a_loader_keeps_its_sampler_and_its_workers(trained):
    loader = DataLoader(PAIRS, 4, sampler=SubsetRandomSampler(range(5, 22)), num_workers=1)
    assert pyig.fit(trained, loader, n_words=4).fitted.tables.class_sizes.tolist() == [5, 10, 2]


@pytest.mark.parametrize("wrap", [lambda loader: loader, iter])
def test_examples_show_the_very_pixels_that_gave_the_word(trained, wrap):
    atlas = pyig.fit(trained, wrap(DataLoader(Shifting(), 7, shuffle=True)), n_words=5)
    tables = atlas.fitted.tables
    words = atlas.words([TRANSFORM(tables.picture(i)) for i in range(len(tables.gallery.ids))])
    for layer in tables.layers:
        for word, examples in enumerate(layer.examples):
            shown = examples[examples[:, 0] >= 0]
            assert len(shown[:, 0].unique()) == len(shown) > 0
            assert (words[layer.name][*shown.T] == word).all()


def test_data_that_turns_out_to_be_readable_only_once(trained):
    with pytest.raises(ValueError, match="30 inputs, and only 0 when it was read again"):
        pyig.fit(trained, Once())


def test_an_untidy_folder(trained, tmp_path):
    root = write_folder(tmp_path / "mes photos")
    good = (root / "red/0029.png").read_bytes()
    for name in (".ipynb_checkpoints/a.png", "red/.ipynb_checkpoints/a.png", "__MACOSX/a.png", "red/._a.png"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(good)
    (root / ".DS_Store").write_bytes(b"\0")
    (root / "red/été 2/deeper").mkdir(parents=True)
    (root / "red/été 2/loop").symlink_to(root)
    as_picture(IMAGES[-1]).save(root / "red/été 2/deeper/A B.JPG", "JPEG")
    (root / "blue/0000 cut.png").write_bytes(good[: len(good) // 2])
    (root / "green/text.jpg").write_text("not a picture")
    (root / "notes.txt").write_text("nor this")
    with pytest.warns(
        UserWarning, match=r"Skipped 3 files:\n  blue/0000 cut.png: .*\n  green/text.jpg: .*\n  notes.txt"
    ):
        atlas = pyig.fit(trained, root, n_words=4, transform=TRANSFORM)
    assert atlas.class_names == ["blue", "green", "red"]
    assert atlas.fitted.tables.confusions.tolist() == [[0, 0, 10], [1, 1, 10], [2, 2, 11]]


def test_a_flat_folder_needs_no_labels(trained, tmp_path):
    atlas = pyig.fit(trained, write_folder(tmp_path, names=("", "", "")), ["5", "9"], 3, TRANSFORM)
    assert "without labels" in repr(atlas)
    assert atlas.class_graph(1).n_images == 10
    assert len(atlas.path(tmp_path / "0000.png").states) == 1
    with pytest.raises(ValueError, match="no labels"):
        atlas.mistakes(tmp_path)


def test_a_labelled_fit_reports_its_accuracy_and_flags_chance(trained, capsys, recwarn):
    pyig.fit(trained, PAIRS, n_words=4)
    assert "accuracy 100.0%" in capsys.readouterr().err
    assert not recwarn.list
    for labels in (torch.arange(30) % 3, (LABELS + 1) % 3):
        with pytest.warns(UserWarning, match="near chance"):
            pyig.fit(trained, (IMAGES, labels), n_words=4)


def test_unmatched_folders_are_reported_and_left_unlabelled(trained, tmp_path):
    with pytest.warns(UserWarning, match="unlabelled: 'blue'"):
        atlas = pyig.fit(trained, write_folder(tmp_path), None, 4, TRANSFORM, ["navy", "green", "red"])
    assert atlas.fitted.tables.confusions.tolist() == [[1, 1, 10], [2, 2, 10]]


def test_a_model_brings_its_own_preprocessing(tmp_path):
    settings = {"input_size": (3, 32, 32), "crop_pct": 1.0, "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.5, 0.5)}
    model = timm.create_model("resnet10t", num_classes=3, channels=(8, 8, 8, 8), pretrained_cfg_overlay=settings)
    atlas = pyig.fit(model, write_folder(tmp_path), ["layer1"], 4, announce=False)
    expected = torch.tensor([-0.2, -0.4, -0.6])[:, None, None].expand(3, 32, 32)
    torch.testing.assert_close(atlas.fitted.input(Image.new("RGB", (50, 40))), expected)
    assert atlas.fitted.tables.look.black == pytest.approx((-0.2, -0.4, -0.6))
    with pytest.raises(ValueError, match="Pass `transform`"):
        pyig.fit(cnn(), tmp_path)


def test_a_dataset_lends_its_transform_unless_that_augments(trained, tmp_path):
    file = write_folder(tmp_path) / "blue/0000.png"
    atlas = pyig.fit(trained, datasets.ImageFolder(tmp_path, TRANSFORM), n_words=4)
    assert torch.equal(atlas.fitted.input(file), IMAGES[0])
    flipping = transforms.Compose([transforms.RandomHorizontalFlip(), TRANSFORM])
    with pytest.raises(ValueError, match="Pass `transform`"):
        pyig.fit(trained, datasets.ImageFolder(tmp_path, flipping), n_words=4).image_graph(file)


def test_mistakes_come_most_confident_first(trained, plain):
    labels = LABELS.clone()
    labels[[3, 14, 25]] = torch.tensor([1, 2, 0])
    found = plain.mistakes((IMAGES, labels))
    confidence = trained(IMAGES).detach().double().softmax(1).amax(1)
    assert [m.index for m in found] == sorted([3, 14, 25], key=lambda index: -confidence[index])
    for m in found:
        assert (m.label, m.prediction) == (labels[m.index], LABELS[m.index])
        assert m.confidence == pytest.approx(confidence[m.index])
        assert torch.equal(m.input, IMAGES[m.index])


def test_the_sample_is_bounded_and_covers_rare_classes_in_sorted_data():
    labels = torch.cat([torch.zeros(1_000_000, dtype=torch.int64), torch.arange(1, 1000)])
    layer = Layer("a", "a", 0, "first", (7, 7), 512)
    ids = sample.choose_inputs(len(labels), labels, 1000, sample.Plan({layer: 512}, "auto", False, 0))
    assert len(ids.unique()) == 4000
    assert len(labels[ids].unique()) == 1000
    assert 450_000 < ids[labels[ids] == 0].double().mean() < 550_000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS[:5]), "30 inputs but 5 labels"),
        ((list(IMAGES), LABELS[:5]), "30 inputs but 5 labels"),
        ((IMAGES, LABELS + 1), "label 3.*0 to 2"),
        ((IMAGES, LABELS + 0.5), "whole numbers"),
        (IMAGES[:0], "no readable input"),
        ([IMAGES[0], IMAGES[1, :, :8], IMAGES[2]], "one shape"),
        (np.float32(3), "must be a folder"),
        ("no such folder", "no folder"),
    ],
)
def test_bad_data(trained, data, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        pyig.fit(trained, data)


def test_a_class_that_nothing_was_predicted_as(trained):
    atlas = pyig.fit(trained, IMAGES[:17], n_words=4, class_names=["blue", "green", "red"])
    with pytest.raises(ValueError, match=r"'blue' \(10\), 'green' \(7\)"):
        atlas.class_graph("red")
    assert atlas.class_graph("green").n_images == 7
