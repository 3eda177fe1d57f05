"""Generative against discriminative dictionaries on VGG-16's two lowest pools, by histogram accuracy.

python -m bench.dictionaries photos/

Each of five seeds holds out another fifth of the photos. An image's histogram counts 1,024 random positions. The
dictionaries have an atlas's default sizes, and see 256 positions of each image that is not held out.
"""

import sys

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import Tensor
from torch.utils.data import DataLoader

import pyig
from bench.photos import network_and_photos
from pyig.atlas.sample import fit_words
from pyig.effects.ablation import margin
from pyig.models.discriminative import train_dictionary

POOLS = {"pool1": (slice(0, 5), 64), "pool2": (slice(5, 10), 128)}
COUNTED, TRAINED, EM_ROWS = 1024, 256, 50_000


@torch.no_grad()
def sample_rows(folder: str) -> tuple[dict[str, Tensor], Tensor]:
    model, photos = network_and_photos("vgg16.tv_in1k", folder)
    torch.manual_seed(0)
    rows: dict[str, list[Tensor]] = {name: [] for name in POOLS}
    for x, _ in DataLoader(photos, 4):
        for name, (stage, _) in POOLS.items():
            x = model.features[stage](x.contiguous(memory_format=torch.channels_last))
            rows[name].append(x.flatten(2).mT[:, torch.randperm(x[0, 0].numel())[:COUNTED]])
    return {name: torch.cat(rows.pop(name)) for name in POOLS}, torch.tensor(photos.targets)


def main(folder: str) -> None:
    rows, labels = sample_rows(folder)
    print("| layer | generative | discriminative | gain | gain by seed |\n|---|---|---|---|---|")
    for name, (_, n_words) in POOLS.items():
        accuracies = []
        for seed, (seen, held) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels)):
            sample = rows[name][seen, :TRAINED]
            generative = fit_words(sample[:, : EM_ROWS // len(seen) + 1].flatten(0, 1), n_words, "rectified", seed)
            for mixture in (generative, train_dictionary(generative, sample, labels[seen], seed)):
                words = mixture.predict(rows[name].flatten(0, 1)).view(len(labels), -1)
                accuracies.append(pyig.histogram_accuracy(words[seen], labels[seen], words[held], labels[held]))
        before, after = np.reshape(accuracies, (-1, 2)).T
        gains = after - before
        by_seed = ", ".join(f"{gain:+.3f}" for gain in gains)
        means = f"{before.mean():.3f} | {after.mean():.3f} | {gains.mean():.3f} ± {margin(gains):.3f}"
        print(f"| {name} | {means} | {by_seed} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
