"""Train an MLP with four hidden layers on MNIST, and draw the path of a 9 that it takes for a 4.

python examples/mnist_path.py mnist.npz figures/

mnist.npz holds x_train, y_train, x_test and y_test, as Keras's copy does.
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn

import pyig

LAYERS = ["fc1", "fc2", "fc3", "fc4"]


def trained_mlp(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    torch.manual_seed(0)
    hidden = {name: nn.Sequential(nn.Linear(784 if name == "fc1" else 256, 256), nn.ReLU()) for name in LAYERS}
    model = nn.Sequential(OrderedDict(flatten=nn.Flatten(), **hidden, head=nn.Linear(256, 10)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        for batch in torch.randperm(len(images)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model


def draw_nine(mnist_file: Path, out: Path) -> None:
    mnist = np.load(mnist_file)
    train, test = (
        (torch.tensor(mnist[f"x_{part}"][:, None]) / 255, torch.tensor(mnist[f"y_{part}"]).long())
        for part in ("train", "test")
    )
    atlas = pyig.fit(trained_mlp(*train), train, layers=LAYERS, n_words=40)

    nines = [mistake for mistake in atlas.mistakes(test) if (mistake.label, mistake.prediction) == (9, 4)]
    paths = [atlas.path(mistake.input, label=9) for mistake in nines]
    # The most telling one starts among the nines and leaves them midway.
    path = max(paths, key=lambda path: path.flawed_layer in LAYERS[:-1])
    print(path)
    out.mkdir(parents=True, exist_ok=True)
    path.save(out / "1-nine-taken-for-four.png")
    atlas.cluster_map().save(out / "1-all-clusters.png")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw_nine(*map(Path, sys.argv[1:]))
