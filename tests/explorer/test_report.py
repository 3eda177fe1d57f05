"""Writing the explorer. These need no browser."""

import pytest
import torch

import pyig
from pyig.atlas import report
from pyig.cli import main
from tests.specimens import TRANSFORM, trained_cnn, write_folder


@pytest.mark.parametrize(
    ("options", "message"),
    [({"classes": ["back slash"]}, "nearest"), ({"data": torch.zeros(2, 3, 16, 24)}, "no labels")],
)
def test_an_error_leaves_the_old_page(case, tmp_path, options, message):
    (tmp_path / "a.html").write_text("old")
    with pytest.raises(ValueError, match=message):
        case.atlas.report(tmp_path / "a.html", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_name_must_be_a_page_s(case, tmp_path):
    with pytest.raises(ValueError, match=r"ends in \.html"):
        case.atlas.report(tmp_path / "a.atlas")


def test_every_class_has_a_mistake_explained_before_any_has_two(case, monkeypatch):
    monkeypatch.setattr(report, "EXPLAINED_MISTAKES", 3)
    cases = report.gather(case.atlas.fitted, case.data, []).mistakes
    first = {mistake.label: f"input {mistake.index}" for mistake in reversed(case.mistakes)}
    assert {found.label: found.name for found in cases if found.graphs} == first


def test_a_word_s_effect_in_the_top_layer_is_its_score_in_the_graph(case):
    found = report.gather(case.atlas.fitted, None, [1]).classes[1]
    top = case.atlas.class_graph(1).nodes[0]
    assert float(found.effects[top.layer][top.word]) == pytest.approx(top.score)


def test_the_page_names_files_but_not_their_folders(tmp_path):
    folder = write_folder(tmp_path / "private")
    (folder / "red/0029.png").rename(folder / "blue/is red.png")
    atlas = pyig.fit(trained_cnn(), folder, n_words=4, transform=TRANSFORM)
    page = atlas.report(tmp_path / "a.html", folder).path.read_text("utf-8")
    assert '"is red.png"' in page
    assert "private" not in page


def test_the_command_covers_the_classes_that_it_is_given(case, tmp_path, capsys):
    case.atlas.save(tmp_path / "a.atlas")
    command = ["report", str(tmp_path / "a.atlas"), "-o", str(tmp_path / "a.html"), "--class"]
    assert main([*command, "crane"]) == 1
    assert "crane" in capsys.readouterr().err
    assert not main([*command, "a:b"])
    assert "10 of the 10 classes" in (tmp_path / "a.html").read_text("utf-8")


def test_confusions_are_those_of_the_data_if_any_is_given(case):
    images, labels = case.data
    own, given = (report.gather(case.atlas.fitted, data, []) for data in (None, (images[33:34], labels[37:38])))
    assert sum(count for _, _, count in own.confusions) == len(case.mistakes)
    assert given.confusions == [(7, 3, 1)]
