"""The explorer's size, and the time from opening its file in Chromium to each view.

python -m bench.explorer vgg16.html
python -m bench.explorer --drawn 1000.html

The first measures a page that exists. --drawn writes one first, for the 1,000 classes of bench.atlas_scale.
"""

import argparse
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

LAPTOP = {"width": 1366, "height": 768}
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
_PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"

# Each step: what is clicked, and what must then be there.
STEPS = {
    "a class graph": ("#classes tbody a", "#figure"),
    "a word": ("#figure .word", "#examples"),
    "a layer's words": ("nav a:text('Words')", "#words"),
    "the mistakes": ("nav a:text('Mistakes')", "#explained"),
    "a mistake": ("#explained a", "#input"),
}


def find_chromium() -> str | None:
    """The browser that PYIG_CHROMIUM names, or else one on PATH."""
    names = [os.environ.get("PYIG_CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, filter(None, names))), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_OFFLINE)


def write_drawn(path: Path) -> None:
    import torch

    import pyig
    from bench.atlas_scale import CLASSES, WORDS, Drawn, network

    atlas = pyig.fit(network(), Drawn(5 * CLASSES), n_words=WORDS, announce=False)
    images, labels = torch.utils.data.default_collate([Drawn(3 * CLASSES)[i] for i in range(3 * CLASSES)])
    start = time.perf_counter()
    atlas.report(path, (images.roll(6, -1), labels))  # shifted, for many mistakes
    print(f"{atlas}\nWritten in {time.perf_counter() - start:.0f} s.")


def visit(page: Page, path: Path) -> dict[str, float]:
    """Time each step until it is painted, with the driver's own delays."""

    def timed(action: Callable[[], object], result: str) -> float:
        start = time.perf_counter()
        action()
        page.wait_for_selector(result)
        page.evaluate(_PAINTED)
        return time.perf_counter() - start

    usable = timed(lambda: page.goto(path.absolute().as_uri(), wait_until="commit"), "#classes")
    complete = usable + timed(page.wait_for_load_state, "#classes img[src]")
    times = {"the overview, from opening the file": usable, "the same, with all pictures read": complete}
    for name, (control, result) in STEPS.items():
        times[name] = timed(page.locator(control).first.click, result)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="written with labelled data")
    parser.add_argument("--drawn", action="store_true")
    args = parser.parse_args()
    if args.drawn:
        write_drawn(args.page)
    with chromium() as browser:
        visits = []
        for _ in range(5):
            with browser.new_context(viewport=LAPTOP) as context:
                page = context.new_page()
                visits.append(visit(page, args.page))
                page.click("nav a:text('About')")
                budget = page.inner_text("#budget")
        print(f"{args.page.stat().st_size / 1e6:.1f} MB, in Chromium {browser.version}\n{budget}")
    print("| view | median | slowest |\n|---|---|---|")
    for name in visits[0]:
        times = [found[name] for found in visits]
        print(f"| {name} | {statistics.median(times):.2f} s | {max(times):.2f} s |")


if __name__ == "__main__":
    main()
