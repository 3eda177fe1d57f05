import os
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pyig
from bench.explorer import LAPTOP, chromium, find_chromium
from pyig.demo.training import train

NAMES = ["<b>", "a:b", '"x"', "$y$", "back\\slash", "</script>", "<!--<script>", "&amp;", "crane", "crane"]
LAYERS = ["<b>", "a:b\\N", '"x"$y$', "</script>"]


def network():
    stages = [nn.Sequential(nn.Conv2d(before, 8, 3, 2, 1), nn.ReLU()) for before in (3, 8)]
    stages += [nn.Sequential(nn.Flatten(), nn.Linear(before, 32), nn.ReLU()) for before in (8 * 4 * 6, 32)]
    return nn.Sequential(OrderedDict(zip(LAYERS, stages, strict=True), head=nn.Linear(32, len(NAMES))))


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """An atlas of two spatial and two dense layers, and its page. Five inputs are blends, and are mistaken."""
    generator = torch.Generator().manual_seed(0)
    classes = torch.arange(400) % len(NAMES)
    patterns = nn.functional.interpolate(torch.rand(len(NAMES), 3, 2, 3, generator=generator), (16, 24))
    images = 0.85 * patterns[classes] + 0.15 * torch.rand(400, 3, 16, 24, generator=generator)
    labels = classes.clone()
    labels[[0, 10, 20, 1, 2]] = torch.tensor([5, 5, 5, 4, 3])
    data = images + 0.3 * (patterns[labels] - patterns[classes]), labels
    atlas = pyig.fit(train(network, images, classes, 15), data, LAYERS, n_words=12, class_names=NAMES)
    report = atlas.report(tmp_path_factory.mktemp("explorer") / "<i>&.html", data)
    return SimpleNamespace(atlas=atlas, data=data, report=report, mistakes=atlas.mistakes(data))


@pytest.fixture(scope="session")
def browser():
    if find_chromium() is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("There is no Chromium on PATH. Run scripts/install-chromium, or name a browser in PYIG_CHROMIUM.")
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, case):
    """Opens a page's file. The test fails on any message in the console, and on any request beyond that file."""
    trouble, opened = [], set()
    with browser.new_context(viewport=LAPTOP) as context:
        page = context.new_page()
        page.set_default_timeout(10_000)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        requests = []
        context.on("request", lambda request: requests.append(request.url))

        def visit(fragment="", path=case.report.path):
            opened.add(path.as_uri())
            page.goto("about:blank")
            page.goto(f"{path.as_uri()}#{fragment}")
            return page

        visit.trouble = trouble
        yield visit
    assert not trouble
    assert {url.split("#")[0] for url in requests if not url.startswith(("data:", "blob:"))} <= opened
