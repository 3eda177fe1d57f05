"""The demo's two stories."""

import os
from collections import OrderedDict
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from pyig.atlas import Atlas, fit
from pyig.atlas.views import View
from pyig.demo.shapes import MARKED, NAMES, draw_shapes, small_cnn
from pyig.demo.training import share_right, train

_TRAINING_DIGITS = 1400


def run(folder: str | os.PathLike[str] = "pyig-demo") -> None:
    """Train three small networks, explain them, and write pictures and explorers to `folder`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    digits, shortcut = _misread_digit(folder), _shortcut(folder)
    print(f"\nThe pictures are in {folder}, each as PNG and SVG. Start with {folder / 'shortcut-graph.png'}.")
    print(f"Then explore the networks and their mistakes in a browser: {shortcut} and {digits}")


def shapes_atlas(marked: tuple[int, ...]) -> tuple[nn.Module, Atlas]:
    """Train a CNN on pictures in which the `marked` classes bear a mark, and fit its atlas."""
    images, labels, _, _ = draw_shapes(1600, marked, seed=0)
    model = train(small_cnn, images, labels, epochs=6)
    layers = ["stage1", "stage2", "stage3"]
    return model, fit(model, (images[:800], labels[:800]), layers, n_words=32, class_names=NAMES, announce=False)


def _misread_digit(folder: Path) -> Path:
    print("1. Where does an MLP go wrong on a digit?")
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    seen, unseen = ((images[part], labels[part]) for part in (slice(_TRAINING_DIGITS), slice(_TRAINING_DIGITS, None)))
    atlas = fit(train(_mlp, *seen, epochs=8), seen, ["fc1", "fc2", "fc3"], n_words=20, announce=False)
    paths = [atlas.path(mistake.input, mistake.label) for mistake in atlas.mistakes(unseen)]
    path = max(paths, key=lambda path: path.flawed_layer in atlas.layers[:-1])
    print(f"It misreads {len(paths)} of {len(unseen[1])} new digits. {path}")
    _save(path, folder / "digit-path")
    _save(atlas.cluster_map(), folder / "digit-clusters")
    return atlas.report(folder / "digits.html", unseen).path


def _shortcut(folder: Path) -> Path:
    name = NAMES[MARKED]
    print(f"\n2. Two CNNs learn four shapes. In the first one's pictures, every {name} comes with a small red mark.")
    atlases, graphs = {}, {}
    for kind, marked in (("shortcut", (MARKED,)), ("honest", ())):
        model, atlases[kind] = shapes_atlas(marked)
        like, every = (draw_shapes(400, which, seed=1)[:2] for which in (marked, tuple(range(len(NAMES)))))
        print(
            f"The {kind} network is right on {share_right(model, *like):.0%} of new pictures like its own, "
            f"and on {share_right(model, *every):.0%} when every shape has the mark."
        )
        graphs[kind] = atlases[kind].class_graph(name)
        _save(graphs[kind], folder / f"{kind}-graph")
    atlas = atlases["shortcut"]
    ablation = graphs["shortcut"].ablation()
    print(f"Their graphs show what each looks at. Without its graph's words, the shortcut network loses:\n{ablation}")
    _save(ablation, folder / "shortcut-ablation")
    fooled = atlas.mistakes(every)[0]
    _save(atlas.mistake_graphs(fooled.input, fooled.label, n=2), folder / "shortcut-mistake")
    return atlas.report(folder / "shortcut.html", every).path


def _mlp() -> nn.Module:
    hidden = {f"fc{i}": nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for i in (1, 2, 3)}
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), **hidden, head=nn.Linear(64, 10)))


def _save(view: View, stem: Path) -> None:
    for suffix in (".png", ".svg"):
        view.save(stem.with_suffix(suffix))
