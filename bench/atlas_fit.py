"""Time `pyig.fit` against one bare pass over the same photos, and give its peak memory.

python -m bench.atlas_fit vgg16.tv_in1k photos/ [--copies 10] [--decoding] [--keep FILE]
"""

import argparse
import itertools
import resource
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import pyig
from bench.photos import network_and_photos
from bench.timing import once

BATCH_SIZES = (4, 8, 16, 32)
LAYOUTS = (torch.contiguous_format, torch.channels_last)


@torch.inference_mode()
def bare_pass(model: nn.Module, photos: Dataset, decoding: bool) -> tuple[float, Tensor]:
    """Seconds at the model's best batch size and memory layout, and its predictions."""
    trial, predictions = next(iter(DataLoader(photos, max(BATCH_SIZES))))[0], []

    def run(inputs: Tensor, size: int, layout: torch.memory_format) -> list[Tensor]:
        return [model(batch.contiguous(memory_format=layout)).argmax(1) for batch in inputs.split(size)]

    def tried(setting: tuple[int, torch.memory_format]) -> float:
        model.to(memory_format=setting[1])
        run(trial[: setting[0]], *setting)
        return once(lambda: run(trial, *setting))

    best = min(itertools.product(BATCH_SIZES, LAYOUTS), key=tried)
    model.to(memory_format=best[1])
    in_the_model, start = 0.0, time.perf_counter()
    for inputs, _ in DataLoader(photos, 64, num_workers=2 * decoding):
        in_the_model += once(lambda inputs=inputs: predictions.extend(run(inputs, *best)))
    return time.perf_counter() - start if decoding else in_the_model, torch.cat(predictions)


def link_copies(photos: Path, copies: int, folder: Path) -> None:
    for synset in photos.iterdir():
        (folder / synset.name).mkdir(parents=True)
        for photo, copy in itertools.product(synset.iterdir(), range(copies)):
            (folder / synset.name / f"{copy}-{photo.name}").symlink_to(photo.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a timm name")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--copies", type=int, default=1, help="use each photo this many times")
    parser.add_argument("--decoding", action="store_true", help="count decoding, by two workers, in the bare pass")
    parser.add_argument("--keep", type=Path, help="where to leave the atlas")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, stored = args.photos, args.keep or Path(scratch, "atlas")
        if args.copies > 1:
            link_copies(args.photos, args.copies, folder := Path(scratch, "photos"))
        model, photos = network_and_photos(args.model, str(folder))
        fit, start = pyig.fit, time.perf_counter()  # the first use of the name imports its modules
        atlas = fit(model, folder, transform=photos.transform, checkpoint=Path(scratch, "checkpoint"))
        atlas.save(stored)
        seconds, size = time.perf_counter() - start, stored.stat().st_size
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        bare, predictions = bare_pass(model, photos, args.decoding)
    tables = atlas.fitted.tables
    moved = int((predictions.bincount(minlength=len(tables.class_sizes)) - tables.class_sizes).abs().sum()) // 2
    if tables.n_inputs != len(predictions) or moved > len(predictions) // 200:
        raise SystemExit(f"The atlas and the bare pass disagree on {moved} of {len(predictions)} photos.")
    print(atlas)
    print(f"bare pass {bare:.1f} s, fit and save {seconds:.1f} s: {seconds / bare:.2f} times as long")
    print(f"peak memory {peak / 1e9:.2f} GB, file {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
