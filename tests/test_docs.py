"""The code in the README and the docs runs as it is printed."""

import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import pyig
from pyig.cli import main
from tests.specimens import as_picture, pictures, trained_cnn

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NEED_INPUTS = {"docs/explaining.md", "docs/reading-graphs.md"}


def blocks(page):
    """Give each fenced block's language, and its text with as many blank lines before it as keep its line numbers."""
    text = PAGES[page].read_text("utf-8")
    found = re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [(block[1], "\n" * text.count("\n", 0, block.start(2)) + block[2]) for block in found]


def run_page(page, commands=False, **names):
    """Run a page's Python blocks in order, and if asked its `pyig` commands too. Give the names that they leave."""
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, PAGES[page], "exec"), names)
        elif commands:
            for command in re.findall("^pyig (.*)", text, re.MULTILINE):
                assert main(shlex.split(command, comments=True)) == 0, command
    return names


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in NEED_INPUTS and any(kind == "python" for kind, _ in blocks(page))]
)
def test_pages_that_need_nothing(page):
    assert run_page(page).keys() > {"__builtins__"}


def test_the_tutorial(monkeypatch, capsys):
    colours = {"church": "white", "gas pump": "red", "parachute": "blue", "tench": "black", "tractor": "lime"}
    for part, numbers in (("train", range(1, 33)), ("val", range(101, 103))):
        for name, colour in colours.items():
            Path(part, name).mkdir(parents=True)
            for number, image in zip(numbers, pictures(len(numbers))[0], strict=True):
                picture = Image.blend(as_picture(image), Image.new("RGB", image.shape[1:], colour), 0.9)
                picture.save(Path(part, name, f"{number:04}.jpg"))
    Path("val/tractor/0101.jpg").replace("val/gas pump/0101.jpg")

    def small(name, pretrained, create=timm.create_model, **options):
        """Stands in for the download: a narrow ResNet for small pictures, which learns in a few steps."""
        sizes = {"channels": (32,) * 4, "pretrained_cfg_overlay": {"input_size": (3, 64, 64)}}
        return create(name, norm_layer=partial(nn.BatchNorm2d, momentum=0.5), **sizes, **options)

    monkeypatch.setattr(timm, "create_model", small)
    names = run_page("docs/explaining.md", commands=True)
    assert "val/gas pump/0101.jpg: gas pump taken for tractor" in capsys.readouterr().out
    assert all(name in Path("why.svg").read_text("utf-8") for name in (names["worst"].label_name, "layer4"))
    assert names["atlas"].class_graph("tractor").n_images == 16


def test_reading_graphs():
    class Named(torch.utils.data.TensorDataset):
        classes = ("snowplow", "tractor", "zebra")

    names = run_page("docs/reading-graphs.md", pyig=pyig, model=trained_cnn(), data=Named(*pictures(12)), layers=["2"])
    assert names["atlas"].dictionaries["2"].means_.shape == (500, 6)
    assert Image.open("tractor.png").getpixel((0, 0))[3] == 0
