"""The explorer in Chromium, from its file. What it shows is checked against what the atlas itself answers."""

import base64
import io
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import pyig
from pyig.atlas import report
from pyig.render.explorer import pictures

SVG = "{http://www.w3.org/2000/svg}"
NEAR_ITS_START = """(path) => {
    path.scrollIntoView();
    const { x, y } = path.getPointAtLength(4).matrixTransform(path.getScreenCTM());
    return [x, y];
}"""


def keys(atlas, graph):
    return [f"{atlas.layers.index(node.layer)}.{node.word}" for node in graph.nodes]


def expect_graph(page, atlas, graph, side=0):
    cards = page.locator(".side").nth(side).locator(".word")
    wanted = keys(atlas, graph)
    assert wanted or side  # a true class may have no word in its favour
    expect(cards).to_have_count(len(wanted))
    assert cards.evaluate_all("(cards) => cards.map((card) => card.dataset.word)") == wanted
    expect(page.locator(".side").nth(side).locator(".edge")).to_have_count(len(graph.edges))


def choose(page, group, option):
    control = page.get_by_role("group", name=group, exact=True).get_by_text(option, exact=True)
    control.click()
    expect(control).to_have_attribute("aria-current", "true")


def number(text):
    return float(text.replace("−", "-").rstrip("%"))


def test_the_overview_searches_classes_and_opens_confusions(visit, case):
    page = visit()
    expect(page.locator("#classes tbody tr")).to_have_count(10)
    expect(page.locator("#classes img").first).to_have_js_property("naturalWidth", 244)
    confusions = Counter(f"{found.label_name} → {found.prediction_name}" for found in case.mistakes)
    counts = [int(text) for text in page.locator("#confusions td:last-child").all_inner_texts()]
    assert counts == sorted(confusions.values(), reverse=True)
    commonest = page.locator("#confusions tbody a").first.inner_text()
    assert confusions[commonest] == counts[0]
    page.get_by_role("searchbox").fill("CRANE")
    expect(page.locator("#classes tbody a")).to_have_text(["crane (8)", "crane (9)"])
    page.get_by_role("link", name="crane (9)").click()
    expect_graph(page, case.atlas, case.atlas.class_graph(9))
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("CRANE")
    page.get_by_role("searchbox").fill("")
    page.locator("#confusions tbody a").first.click()
    expect(page.locator("h1")).to_contain_text(commonest.replace("→", "beside"))


def test_a_class_graph_changes_rank_size_and_rival(visit, case):
    page, atlas = visit("view=class&class=1"), case.atlas
    for rank, n in [("likelihood", 3), ("likelihood", 5), ("effect", 5), ("effect", 1), ("effect", 3)]:
        choose(page, "Rank", rank)
        choose(page, "Words", str(n))
        expect_graph(page, atlas, atlas.class_graph(1, n, rank))
    own = set(keys(atlas, atlas.class_graph(1)))
    rival = max(range(2, 10), key=lambda other: len(own & set(keys(atlas, atlas.class_graph(other)))))
    page.get_by_label("Compare with").select_option(str(rival))
    expect_graph(page, atlas, atlas.class_graph(rival), side=1)
    shared = own & set(keys(atlas, atlas.class_graph(rival)))
    marked = page.locator(".word", has_text="shared").evaluate_all("(cards) => cards.map((card) => card.dataset.word)")
    assert shared
    assert sorted(marked) == sorted(2 * [*shared])


def test_a_word_shows_its_details_and_leads_on(visit, case):
    page, atlas = visit("view=class&class=1"), case.atlas
    node = next(node for node in atlas.class_graph(1).nodes if node.layer == atlas.layers[1])
    page.locator(f'#figure [data-word="1.{node.word}"]').click()
    details = page.locator("#details")
    expect(details.locator("h2")).to_have_text(f"word {node.word} of {node.layer}")
    frequency, effect = map(number, details.locator("dd").all_inner_texts())
    assert frequency == pytest.approx(100 * node.frequency, abs=0.51)
    assert effect == pytest.approx(node.score, abs=0.01)
    name, share = details.locator("table").first.locator("td").all_inner_texts()[:2]
    assert name.startswith(node.classes[0][0])
    assert number(share) == pytest.approx(100 * node.classes[0][1], abs=0.51)
    expect(details.locator("table", has_text="Logits an input")).to_contain_text("a:b")

    expect(page.locator("#examples image")).to_have_count(1)
    choose(page, "Examples", "whole")
    expect(page.locator("#examples .field")).to_have_count(len(node.examples))

    counts = atlas.counts(node.layer)[node.word].numpy()
    row = page.locator("#below tbody tr").first
    lower = int(row.locator("a").get_attribute("data-word").split(".")[1])
    assert number(row.locator("td").nth(1).inner_text()) == pytest.approx(100 * counts[lower] / counts.sum(), abs=0.51)
    row.locator("a").click()
    expect(details.locator("h2")).to_have_text(f"word {lower} of <b>")
    page.locator("#above a").first.click()
    expect(details.locator("h2")).to_contain_text(f" of {node.layer}")


def test_an_edge_shows_its_numbers_and_heat_map(visit, case):
    page, atlas = visit("view=class&class=1"), case.atlas
    edge = [edge for edge in atlas.class_graph(1).edges if edge.lower.layer == atlas.layers[0]][-1]
    line = page.locator(f'[data-edge="0.{edge.lower.word}.{edge.upper.word}"] .reach')
    page.mouse.click(*line.evaluate(NEAR_ITS_START))
    expect(page.locator("#heat rect")).to_have_count(edge.heat.size)
    share, ratio, effect = map(number, page.locator("#details dd").all_inner_texts())
    assert share == pytest.approx(100 * edge.share, abs=0.51)
    assert (ratio, effect) == pytest.approx((edge.log_ratio, edge.effect), abs=0.01)
    fills = page.locator("#heat rect").evaluate_all("(cells) => cells.map((cell) => cell.getAttribute('fill'))")
    brightness = np.array([sum(bytes.fromhex(fill[1:])) for fill in fills])
    assert brightness[edge.heat.argmax()] == brightness.max()
    assert brightness[edge.heat.argmin()] == brightness.min()


def test_a_mistake_shows_both_graphs_and_where_a_word_occurs(visit, case):
    page, atlas = visit("view=mistakes"), case.atlas
    expect(page.locator("#explained .faint")).to_contain_text([f"input {found.index}" for found in case.mistakes])
    page.get_by_label("True class").select_option("5")
    expect(page.locator("#explained .tile")).to_have_count(3)
    page.locator("#explained a").first.click()
    mistake = next(found for found in case.mistakes if found.label == 5)
    graphs = atlas.mistake_graphs(mistake.input, mistake.label)
    expect_graph(page, atlas, graphs.predicted)
    expect_graph(page, atlas, graphs.true, side=1)

    node = graphs.predicted.nodes[-1]
    page.locator(f'#figure [data-word="0.{node.word}"]').first.hover()
    expect(page.locator("#input")).to_contain_text(f"{node.occurrences.sum()} of {node.occurrences.size} positions")
    cells = re.findall(r"M(\d+) (\d+)", page.locator("#input .cells").get_attribute("d"))
    assert [[int(row), int(column)] for column, row in cells] == np.argwhere(node.occurrences).tolist()

    choose(page, "Show", "The difference")
    difference = atlas.image_graph(mistake.input, versus=mistake.label)
    expect_graph(page, atlas, difference)
    # A dense layer has one word, so the graph passes the whole gradient down to the highest spatial layer.
    strongest = next(node for node in difference.nodes if node.layer == atlas.layers[1])
    row = page.locator("#details tr", has=page.locator(f'[data-word="1.{strongest.word}"]'))
    assert number(row.locator("td").last.inner_text()) == pytest.approx(strongest.score, abs=0.01)

    present = atlas.words(mistake.input[None])[atlas.layers[1]]
    usual = [node.word for node in atlas.class_graph(mistake.label).nodes if node.layer == atlas.layers[1]]
    absent = page.locator(".absent a").evaluate_all("(links) => links.map((link) => link.dataset.word)")
    assert absent == [f"1.{word}" for word in usual if word not in present]


def test_a_click_on_the_input_lists_the_words_there(visit, case):
    page = visit("view=mistake&mistake=0")
    side = page.locator("#input svg").bounding_box()["width"]
    # The input is 16 × 24, so its grid of 8 × 12 begins two cells down the square.
    page.locator("#input svg").click(position={"x": 9.5 * side / 12, "y": (2 + 6.5) * side / 12})
    word = int(case.atlas.words(case.mistakes[0].input[None])["<b>"][0, 6, 9])
    expect(page.locator("#details tbody tr").last.locator("td")).to_have_text(["<b>", f"word {word}"])


def test_a_path_opens_its_junctions(visit, case):
    page, mistake = visit("view=mistake&mistake=0"), case.mistakes[0]
    path = case.atlas.path(mistake.input, mistake.label).data
    choose(page, "Show", "Path")
    expect(page.locator(".work > p")).to_have_text(path.sentence)
    expect(page.locator(".junction")).to_contain_text([f"cluster {state} " for state in path.states])
    expect(page.locator("text.flaw")).to_have_count(1)
    for depth, junction in enumerate(path.junctions):
        page.locator(".junction").nth(depth).click()
        expect(page.locator(".junction").nth(depth)).to_have_attribute("aria-expanded", "true")
        expect(page.locator(".branch")).to_have_count(len(junction.branches))
        expect(page.locator(".branch.own")).to_have_count(1)
    page.locator(".junction").last.click()
    expect(page.locator(".branch")).to_have_count(0)


def test_a_layer_lists_its_words(visit, case):
    page = visit("view=words")
    choose(page, "Layer", "<b>")
    expect(page.locator("#words .tile")).to_have_count(12)
    page.locator("#words a").first.click()
    commonest = int(case.atlas.fitted.tables.layers[0].frequencies.argmax())
    expect(page.locator("#details h2")).to_have_text(f"word {commonest} of <b>")


def test_the_address_holds_the_view(visit):
    page = visit("view=class&class=2")
    choose(page, "Rank", "likelihood")
    page.locator("#figure .word").last.click()
    expect(page.locator("#examples")).to_be_visible()
    shown, fragment = page.inner_text("main"), page.url.split("#")[1]
    page.go_back()
    expect(page.locator("#examples")).to_have_count(0)
    page.go_back()
    expect(page.locator("#figure")).to_contain_text("by effect")
    assert visit(fragment).inner_text("main") == shown


@pytest.mark.parametrize("fragment", ["view=constructor", "view=class&class=99", "view=class&class=1&word=7.7"])
def test_an_address_from_elsewhere_is_explained(visit, fragment):
    expect(visit(fragment).locator("h1")).to_contain_text("no such view")
    assert len(visit.trouble) == 1  # the warning for developers
    visit.trouble.clear()


@pytest.mark.parametrize("fragment", ["view=class&class=5&versus=0", "view=mistake&mistake=0&show=path&junction=0"])
def test_a_view_is_saved_as_a_complete_svg(visit, fragment):
    page = visit(fragment)
    with page.expect_download() as download:
        page.get_by_role("button", name="Save as SVG").click()
    root = ElementTree.parse(download.value.path()).getroot()
    assert [text.text for text in root.iter(f"{SVG}text")] == page.locator("#figure text").evaluate_all(
        "(texts) => texts.map((text) => text.firstChild.data)"
    )
    assert all(shape.get("fill").startswith(("rgb", "none")) for shape in root.iter(f"{SVG}rect"))
    sources = [image.get("{http://www.w3.org/1999/xlink}href") for image in root.iter(f"{SVG}image")]
    assert len(sources) == page.locator("#figure image").count() > 0
    for source in sources:
        picture = Image.open(io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,"))), "r", ["PNG"])
        assert np.asarray(picture.convert("RGB")).std() > 0


def test_awkward_names_stay_text(visit, case):
    page = visit()
    assert page.title().endswith("<i>&")
    assert set(page.locator("#classes tbody a").all_inner_texts()) > set(case.atlas.class_names[:8])
    for index, name in enumerate(case.atlas.class_names[:8]):
        page.evaluate("(index) => { location.hash = `view=class&class=${index}`; }", index)
        expect(page.locator("h1")).to_have_text(name)
        assert {name, *case.atlas.layers} <= set(page.locator("#figure text").all_text_contents())
    assert page.locator("script").count() == 2
    assert page.locator("i").count() == 0


def test_the_keyboard_reaches_a_word_and_returns(visit, case):
    page, graph = visit(), case.atlas.class_graph(4)
    page.keyboard.press("/")
    page.keyboard.type("slash")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("back\\slash")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    expect(page.locator("#figure .word").first).to_be_focused()
    page.keyboard.press("ArrowDown")
    key = page.locator(":focus").get_attribute("data-word")
    assert key.startswith("2.")
    assert key in keys(case.atlas, graph)
    page.keyboard.press("Enter")
    expect(page.locator("#details")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator(f'#figure [data-word="{key}"]')).to_be_focused()


def test_the_page_follows_the_theme_and_fits_a_laptop(visit):
    page = visit("view=mistake&mistake=0")

    def brightness():
        return np.median(Image.open(io.BytesIO(page.screenshot())).convert("L"))

    assert page.locator("#stage").evaluate("(stage) => stage.scrollWidth <= stage.clientWidth")
    choose(page, "Zoom", "fit")
    expect(page.locator("#figure")).to_be_in_viewport(ratio=1)
    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 60
    page.get_by_role("button", name="Light / dark").click()
    assert brightness() > 200


def test_it_works_inside_a_notebook(visit, case, tmp_path):
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{case.report._repr_html_()}', "utf-8")
    page = visit(path=tmp_path / "notebook.html")
    frame = page.frame_locator("iframe")
    frame.get_by_role("searchbox").fill("$y")
    frame.locator("#classes tbody a").click()
    frame.locator("#figure .word").first.click()
    expect(frame.locator("#examples")).to_be_visible()
    with page.expect_download() as download:
        frame.get_by_role("button", name="Save as SVG").click()
    assert download.value.suggested_filename.endswith(".svg")


def test_what_the_budget_leaves_out_is_said(visit, case, tmp_path, monkeypatch):
    limits = {"GRAPHED_CLASSES": 4, "SIZED_CLASSES": 2, "EXPLAINED_MISTAKES": 1, "LISTED_MISTAKES": 4}
    for name, limit in limits.items():
        monkeypatch.setattr(report, name, limit)
    monkeypatch.setattr(pictures, "WHOLE_BYTES", 0)
    path = case.atlas.report(tmp_path / "small.html", case.data, classes=["back\\slash"]).path
    budget = visit("view=about", path).inner_text("#budget")
    for words in (
        "4 of the 10 classes",
        "2 come with",
        "effect: 1 of",
        "5 found, 4 listed and 1 ex",
        "inputs for 0 of",
    ):
        assert words in budget
    expect(visit("view=class&class=9", path).locator("h1")).to_contain_text("beyond the page's budget")

    page = visit("view=class&class=2&n=5&rank=effect&whole=1&word=0.0", path)
    expect_graph(page, case.atlas, case.atlas.class_graph(2, 3, "likelihood"))
    expect(page.locator("[aria-disabled]")).to_have_text(["effect", "1", "5"])
    expect(page.locator("#details")).to_contain_text("Crops only")

    page = visit("view=mistakes", path)
    expect(page.locator("#explained a")).to_contain_text("back\\slash→")
    expect(page.locator("#listed img")).to_have_count(3)


def test_features_without_model_or_labels(visit, tmp_path):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 100))
        pyig.fit(model, 5 * torch.randn(200, 6), ["1"], n_words=4).save(tmp_path / "a.atlas")
    atlas = pyig.load(tmp_path / "a.atlas")
    page = visit(path=atlas.report(tmp_path / "a.html").path)
    expect(page.locator("main")).to_contain_text("had no labels")
    page.get_by_role("button", name="Show all 100").click()
    expect(page.locator("#classes tbody tr")).to_have_count(100)
    page.locator("#classes tbody a").first.click()
    largest = int(atlas.fitted.tables.class_sizes.argmax())
    expect_graph(page, atlas, atlas.class_graph(largest, rank="likelihood"))
    page.get_by_role("link", name="Why?").click()
    expect(page.locator("#budget")).to_contain_text("They need the model")
    page.get_by_role("link", name="Mistakes").click()
    expect(page.locator("h1")).to_contain_text("without labelled data")
