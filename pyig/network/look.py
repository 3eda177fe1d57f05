"""How a network's inputs look: the way back from a tensor to a picture in natural colours."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from pyig.network.geometry import Pair

Levels = tuple[tuple[float, ...], tuple[float, ...]]

_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_THUMBNAIL_SIDE = 32
_THUMBNAIL_VALUES = 4096
_LOSSLESS_PIXELS = 96 * 96


@dataclass(frozen=True)
class Look:
    """The form of one input: `kind` is "image", "signal" (channels along time) or "vector" (anything else).

    `axes` are the axes of `shape` that hold height and width, or time. It is empty for a vector, and for an image
    that the network takes flattened. `black` and `white` are an image's input values for them, per channel.
    """

    kind: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    black: tuple[float, ...] = ()
    white: tuple[float, ...] = ()

    @property
    def extent(self) -> Pair:
        """The input's height and width."""
        _, _, height, width = self.planes(torch.empty(0, *self.shape)).shape
        return height, width

    def planes(self, inputs: Tensor) -> Tensor:
        """A batch of inputs as (B, C, H, W). A signal or a vector has height 1."""
        if len(self.axes) == 2:
            moved = inputs.movedim([axis + 1 for axis in self.axes], [-2, -1])
            return moved.reshape(len(inputs), math.prod(moved.shape[1:-2]), *moved.shape[-2:])
        if self.axes:
            moved = inputs.movedim(self.axes[0] + 1, -1)
            return moved.reshape(len(inputs), math.prod(moved.shape[1:-1]), 1, moved.shape[-1])
        size = math.prod(inputs.shape[1:])
        height = math.isqrt(size) if self.kind == "image" else 1
        return inputs.reshape(len(inputs), 1, height, size // height)

    def between(self, levels: Levels) -> "Look":
        """The same look, with other values for black and white."""
        return Look(self.kind, self.shape, self.axes, *levels)

    def holds(self, inputs: Tensor) -> bool:
        """Whether all of a batch lies between black and white, give or take an overshoot from resizing."""
        black, white = torch.tensor(self.black), torch.tensor(self.white)
        planes = self.planes(inputs)[:, : len(black)].float()
        ends = (torch.stack([planes.amin((0, 2, 3)), planes.amax((0, 2, 3))]) - black) / (white - black)
        return bool(((ends - 0.5).abs() <= 0.51).all())

    def thumbnails(self, inputs: Tensor) -> Tensor:
        """A batch as small float32 planes, for averaging."""
        planes = self.planes(inputs).float()
        _, channels, height, width = planes.shape
        if self.kind == "image":
            scale = min(_THUMBNAIL_SIDE / max(height, width), 1)
            planes, size = planes[:, :3], (max(round(height * scale), 1), max(round(width * scale), 1))
        else:
            size = 1, min(width, max(_THUMBNAIL_VALUES // channels, _THUMBNAIL_SIDE))
        return planes if size == (height, width) else functional.adaptive_avg_pool2d(planes, size)

    def show(self, planes: Tensor) -> Image.Image | np.ndarray:
        """One input's (C, H, W) planes as an RGB picture, or, if it is no image, as a (channels, length) array."""
        values = planes.detach().float().cpu().numpy()
        if self.kind != "image":
            return values[:, 0]
        levels = zip(values, self.black, self.white, strict=False)
        bands = [np.rint((band - black) * (255 / (white - black))).clip(0, 255) for band, black, white in levels]
        return Image.merge("RGB", [Image.fromarray(band.astype(np.uint8)) for band in bands] * (3 // len(bands)))

    def picture(self, example: Tensor) -> Image.Image | np.ndarray:
        """`show` for one input as the network takes it, without a batch axis."""
        return self.show(self.planes(example[None])[0])

    def encode(self, example: Tensor) -> bytes:
        """One input's picture, compactly. Photos become JPEG without colour subsampling; small pictures stay exact."""
        picture = self.picture(example)
        if isinstance(picture, np.ndarray):
            return picture.astype("<f4").tobytes()
        buffer = io.BytesIO()
        if picture.width * picture.height <= _LOSSLESS_PIXELS:
            picture.save(buffer, "PNG", compress_level=1)
        else:
            picture.save(buffer, "JPEG", quality=92, subsampling=0)
        return buffer.getvalue()

    def decode(self, data: bytes) -> Image.Image | np.ndarray:
        """The picture that `encode` kept."""
        if self.kind == "image":
            return Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]).convert("RGB")
        return np.frombuffer(data, "<f4").reshape(-1, self.extent[1])


def find_look(inputs: Tensor, axes: tuple[int, ...]) -> Look:
    """Work out the look of a batch of inputs from their values.

    An image's levels are those of the tightest customary scaling that holds all values, or else each channel's range.
    """
    shape = tuple(inputs.shape[1:])
    if len(axes) == 1:
        return Look("signal", shape, axes)
    if not axes and not _is_flat_image(inputs):
        return Look("vector", shape, axes)
    look = Look("image", shape, axes)
    planes = look.planes(inputs).float()
    planes = planes[:, : 3 if planes.shape[1] >= 3 else 1]
    low, high = planes.amin((0, 2, 3)), planes.amax((0, 2, 3))
    one = torch.ones_like(low)
    scalings = [(0 * one, one), (-one, one)]
    if len(one) == 3:
        scalings.append((-_IMAGENET_MEAN / _IMAGENET_STD, (1 - _IMAGENET_MEAN) / _IMAGENET_STD))
    if high.max() > 127:
        scalings.append((0 * one, 255 * one))
    scalings.append((low, torch.where(high > low, high, low + 1)))
    looks = [look.between((tuple(black.tolist()), tuple(white.tolist()))) for black, white in scalings]
    return next((look for look in looks if look.holds(inputs)), looks[-1])


def _is_flat_image(inputs: Tensor) -> bool:
    """Whether vectors are square pictures laid out row by row: each value then resembles the one a row below."""
    size = math.prod(inputs.shape[1:])
    side = math.isqrt(size)
    if side < 8 or side * side != size:
        return False
    centred = inputs.reshape(-1, size).float()
    centred = centred - centred.mean(0)
    return bool((centred[:, side:] * centred[:, :-side]).mean() > 0.3 * centred.square().mean())


def levels_of(look: Look, transform: Callable[[Image.Image], Tensor]) -> Levels | None:
    """What a transform makes of a black and of a white picture, if it treats them the same way each time."""
    height, width = look.extent
    pictures = [Image.new("RGB", (2 * width, 2 * height), colour) for colour in ("black", "white") * 2]
    planes = look.planes(torch.stack([transform(picture) for picture in pictures])).float()
    levels = planes[:, range(len(look.black))].flatten(2).median(2).values
    if not torch.allclose(levels[:2], levels[2:]) or not (levels[0] != levels[1]).all():
        return None
    return tuple(levels[0].tolist()), tuple(levels[1].tolist())
