"""Time `pyig.fit` against one bare forward pass over the same photos, and give its peak memory.

python -m bench.atlas_fit PHOTOS [--model vgg16.tv_in1k]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import timm
import torch
from torchvision import datasets

import pyig

BATCH_SIZES = (4, 8, 16, 32)
CHUNK = 64


def bare_pass(model: torch.nn.Module, photos: datasets.ImageFolder) -> tuple[float, torch.Tensor]:
    """Seconds in the model alone, at its best batch size, and its predictions. Decoding is not counted."""

    def timed(inputs: torch.Tensor, size: int) -> tuple[float, torch.Tensor]:
        start = time.perf_counter()
        predictions = torch.cat([model(batch).argmax(1) for batch in inputs.split(size)])
        return time.perf_counter() - start, predictions

    with torch.inference_mode():
        trial = torch.stack([photos[index][0] for index in range(min(max(BATCH_SIZES), len(photos)))])
        timed(trial[:2], 2)
        size = min(BATCH_SIZES, key=lambda size: timed(trial, size)[0])
        runs = [timed(inputs, size) for inputs, _ in torch.utils.data.DataLoader(photos, CHUNK)]
    return sum(seconds for seconds, _ in runs), torch.cat([predictions for _, predictions in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--model", default="vgg16.tv_in1k", help="a timm name")
    args = parser.parse_args()
    model, fit = timm.create_model(args.model, pretrained=True).eval(), pyig.fit
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        atlas = fit(model, args.photos, checkpoint=Path(folder, "checkpoint"))
        atlas.save(Path(folder, "atlas"))
        seconds, size = time.perf_counter() - start, Path(folder, "atlas").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    bare, predictions = bare_pass(model, datasets.ImageFolder(args.photos, transform))
    tables = atlas.fitted.tables
    moved = int((predictions.bincount(minlength=len(tables.class_sizes)) - tables.class_sizes).abs().sum()) // 2
    if tables.n_inputs != len(predictions) or moved > len(predictions) // 200:
        raise SystemExit(f"The atlas and the bare pass disagree on {moved} of {len(predictions)} photos.")
    print(atlas)
    print(f"bare pass {bare:.1f} s, fit and save {seconds:.1f} s: {seconds / bare:.2f} times as long")
    print(f"peak memory {peak / 1e9:.2f} GB, file {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
