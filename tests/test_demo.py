from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image

import pyig.demo

FIGURES = ["digit-clusters", "digit-path", "honest-graph", "shortcut-ablation", "shortcut-graph", "shortcut-mistake"]


def test_the_demo_draws_its_figures(tmp_path, capsys):
    state = torch.get_rng_state()
    pyig.demo.run(tmp_path / "new" / "folder")
    assert torch.equal(torch.get_rng_state(), state)
    said = capsys.readouterr().out
    assert "flawed decision" in said
    assert "shortcut.html" in said.splitlines()[-1]
    for name, shown in [("shortcut", '"hexagon"'), ("digits", '"junctions"')]:
        assert shown in (tmp_path / "new" / "folder" / f"{name}.html").read_text("utf-8")
    for name in FIGURES:
        assert np.asarray(Image.open(tmp_path / "new" / "folder" / f"{name}.png")).std() > 10
        assert ElementTree.parse(tmp_path / "new" / "folder" / f"{name}.svg").getroot().tag.endswith("svg")
