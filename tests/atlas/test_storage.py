"""Stored atlases, and checkpoints."""

import copy
import shutil
from collections import OrderedDict
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file

import pyig
from pyig.atlas import checkpoint, survey
from pyig.network import network
from tests.specimens import TRANSFORM, cnn, pictures, write_folder

IMAGES, LABELS = pictures(30)


@pytest.fixture
def stored(trained, tmp_path):
    atlas = pyig.fit(trained, write_folder(tmp_path / "photos"), ["2", "5", "9"], 3, TRANSFORM)
    atlas.save(tmp_path / "a.atlas")
    return atlas, tmp_path / "a.atlas"


def drawn(graph, path):
    graph.save(path)
    return path.read_bytes()


def test_an_atlas_draws_by_likelihood_with_neither_model_nor_photos(stored, tmp_path):
    atlas, path = stored
    shutil.rmtree(tmp_path / "photos")
    loaded = pyig.load(path)
    assert repr(loaded) == repr(atlas)
    one, other = (drawn(a.class_graph("red", rank="likelihood"), tmp_path / "g.svg") for a in (atlas, loaded))
    assert one == other
    with pytest.raises(ValueError, match=r"needs the model.*--model.*--rank likelihood"):
        loaded.class_graph("red")


def test_what_needs_the_images_or_their_preprocessing_says_so(stored, trained, tmp_path):
    atlas, path = stored
    moved = (tmp_path / "photos").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"needs the images.*--data.*--rank likelihood"):
        pyig.load(path, trained).class_graph("red")
    with pytest.raises(ValueError, match="Pass `transform`"):
        pyig.load(path, trained, moved).class_graph("red")
    loaded = pyig.load(path, trained, moved, TRANSFORM)
    assert loaded.class_graph("red").n_images == 10
    assert all(torch.equal(words, atlas.words(IMAGES)[name]) for name, words in loaded.words(IMAGES).items())


def test_other_data_of_the_same_size_is_searched_for_the_class(trained, tmp_path):
    pyig.fit(trained, IMAGES, n_words=3).save(tmp_path / "a.atlas")
    inputs = pyig.load(tmp_path / "a.atlas", trained, IMAGES.flip(0)).fitted.class_inputs(0, 16)
    assert trained(inputs).argmax(1).tolist() == [0] * 10


def test_another_model_is_refused_but_not_another_precision(stored, trained):
    for other in (cnn(), cnn(outputs=4), torch.nn.Sequential(trained)):
        with pytest.raises(ValueError, match="another model"):
            pyig.load(stored[1], other)
    assert pyig.load(stored[1], copy.deepcopy(trained).half()).words(IMAGES)["9"].shape == (30,)


def test_an_atlas_is_not_overwritten_by_accident(stored, trained):
    _, path = stored
    before, other = path.read_bytes(), pyig.fit(trained, IMAGES, n_words=2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        other.save(path)
    assert path.read_bytes() == before
    other.save(path, overwrite=True)
    assert pyig.load(path).layers == ["2", "5"]


def test_damaged_files(stored):
    _, path = stored
    whole = path.read_bytes()
    for content in (whole[:-1], whole[:100], b"", whole.replace(b"Gallery", b"compile")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"cut short|damaged"):
            pyig.load(path)


def test_load_opens_an_estimator(stored, tmp_path):
    mixture = stored[0].dictionaries["2"]
    mixture.save(tmp_path / "words")
    assert torch.equal(pyig.load(tmp_path / "words").means_, mixture.means_)


@pytest.mark.parametrize("entries", [survey.CLASS_ENTRIES, 800])
def test_an_interrupted_fit_resumes_to_the_same_atlas(trained, tmp_path, monkeypatch, entries):
    monkeypatch.setattr(network, "_LARGEST_BATCH", 4)
    monkeypatch.setattr(survey, "CLASS_ENTRIES", entries)
    monkeypatch.setattr(checkpoint.Checkpoint, "due", property(lambda self: self.path is not None))
    add, added = survey.Survey.add, []

    def interrupted_add(self, batch, *rest):
        add(self, batch, *rest)
        added.append(int(batch.ids[0]))
        if len(added) == 6:
            raise KeyboardInterrupt

    def fit(seed=0, **options):
        return pyig.fit(trained, (IMAGES, LABELS), ["2", "5", "9"], [40, 40, 3], random_state=seed, **options)

    whole = fit()
    whole.save(tmp_path / "whole")
    assert bool(whole.fitted.tables.links[0].exact.all()) == (entries > 800)
    monkeypatch.setattr(survey.Survey, "add", interrupted_add)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "progress")
    fit(checkpoint=tmp_path / "progress").save(tmp_path / "resumed")
    assert added[6:] == [20, 24, 28]
    torch.testing.assert_close(load_file(tmp_path / "resumed"), load_file(tmp_path / "whole"), rtol=0, atol=0)
    with pytest.warns(UserWarning, match="starts anew"):
        fit(seed=1, checkpoint=tmp_path / "progress")
    assert added[9:] == list(range(0, 30, 4))


def test_a_checkpoint_never_replaces_another_file(stored, trained):
    with pytest.raises(FileExistsError, match="no checkpoint"):
        pyig.fit(trained, IMAGES, checkpoint=stored[1])


def test_awkward_names_are_stored_and_drawn_as_typed(trained, tmp_path):
    layers, classes = ["output", "a/b:<i>", "back\\slash"], ["<b>", '"x" $y$', "</script>"]
    model = torch.nn.Sequential(
        OrderedDict(zip([*layers, "head"], [trained[:3], trained[3:6], trained[6:10], trained[10]], strict=True))
    )
    pyig.fit(model, (IMAGES, LABELS), layers, 3, class_names=classes).save(tmp_path / "a.atlas")
    atlas = pyig.load(tmp_path / "a.atlas", model)
    assert (atlas.layers, atlas.class_names) == (layers, classes)
    svg = ElementTree.fromstring(drawn(atlas.image_graph(IMAGES[-1], rank="likelihood"), tmp_path / "g.svg"))
    assert {*layers, "</script>"} <= {text.strip() for text in svg.itertext()}


def test_a_place_that_cannot_be_written_is_named(stored, trained, tmp_path, monkeypatch):
    with pytest.raises(IsADirectoryError, match="photos: it is a folder"):
        stored[0].save(tmp_path / "photos", overwrite=True)
    monkeypatch.delattr(pyig.atlas.sample, "fit_vocabulary")  # the fit must stop before it gets there
    with pytest.raises(FileNotFoundError, match="no folder"):
        pyig.fit(trained, IMAGES, checkpoint=tmp_path / "nowhere" / "progress")


def test_options_for_a_named_model_are_not_ignored_beside_a_module(stored, trained):
    for options in ({"weights": "best.pt"}, {"device": "cuda"}):
        with pytest.raises(ValueError, match="move a module yourself"):
            pyig.load(stored[1], trained, **options)
    assert pyig.load(stored[1], trained, device=torch.device("cpu")).layers == stored[0].layers
