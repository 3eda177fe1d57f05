"""The small bitmaps in a figure: examples, marked inputs, heat maps, and plots of inputs that are not images."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pyig.graph.parts import Box, Example, Picture
from pyig.render.labels import BLUE, GREEN, GREY, INK, PAPER, RED, RULE

_PIXELS = 2  # per point
_MARK = "#ffe600"
_WHOLE: Box = (0, 0, 1, 1)
_PLOT_SIDE = 384


def tile(picture: Picture | None, side: int) -> Image.Image:
    """Fit a picture in a square of `side` points."""
    if picture is None:
        return Image.new("RGB", (side * _PIXELS,) * 2, RULE)
    return _squared(_cut(picture, _WHOLE, side), side)


def montage(tiles: Sequence[Image.Image], columns: int, rows: int, side: int, gap: int) -> Image.Image:
    """Set square tiles in a grid. Places beyond the last tile stay empty."""
    pitch = (side + gap) * _PIXELS
    sheet = Image.new("RGB", (columns * pitch - gap * _PIXELS, rows * pitch - gap * _PIXELS), PAPER)
    for index, image in enumerate(tiles):
        sheet.paste(image, (index % columns * pitch, index // columns * pitch))
    return sheet


def example(shown: Example, side: int, whole: bool) -> Image.Image:
    """Show an example as its crop, or as the whole input with the field outlined."""
    if not whole:
        return _squared(_cut(shown.picture, shown.crop, side), side)
    image = _cut(shown.picture, _WHOLE, side)
    left, top, right, bottom = np.clip(shown.field, 0, 1) * np.tile(np.subtract(image.size, 1), 2)
    pen = ImageDraw.Draw(image)
    pen.rectangle((left - 3, top - 3, right + 3, bottom + 3), outline=INK, width=1)
    pen.rectangle((left - 2, top - 2, right + 2, bottom + 2), outline=_MARK, width=3)
    return _squared(image, side)


def marked(picture: Picture, occurrences: np.ndarray, side: int) -> Image.Image:
    """Dim an input, but for the cells of the layer's grid where a word occurs, and outline those."""
    image = _cut(picture, _WHOLE, side)
    mask = Image.fromarray(occurrences).convert("L").resize(image.size, Image.Resampling.NEAREST)
    result = Image.blend(image.convert("L").convert("RGB"), Image.new("RGB", image.size, INK), 0.45)
    result.paste(_MARK, mask=mask.filter(ImageFilter.BoxBlur(2)).point(lambda level: 255 * (level > 0)))
    result.paste(image, mask=mask)
    return _squared(result, side)


def heat_map(heat: np.ndarray, side: int) -> Image.Image:
    """Colour a map from zero to its own greatest value."""
    colours = matplotlib.colormaps["inferno"](heat / (heat.max() or 1), bytes=True)[..., :3]
    return Image.fromarray(colours).resize((side * _PIXELS,) * 2, Image.Resampling.NEAREST)


def _cut(picture: Picture, box: Box, side: int) -> Image.Image:
    """Cut a box out of a picture, with its longer side `side` points."""
    if picture.ndim == 3:
        image = Image.fromarray(picture)
    else:
        length = picture.shape[-1]
        start = min(round(box[0] * length), length - 1)
        image = _plot(picture[..., start : max(round(box[2] * length), start + 1)], picture)
        box = _WHOLE
    left, top, right, bottom = np.multiply(box, image.size * 2).round().astype(int).tolist()
    image = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    scale = side * _PIXELS / max(image.size)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    return image.resize(size, Image.Resampling.BICUBIC)


def _squared(image: Image.Image, side: int) -> Image.Image:
    square = Image.new("RGB", (side * _PIXELS,) * 2, PAPER)
    square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
    return square


def _plot(values: np.ndarray, whole: np.ndarray) -> Image.Image:
    """Draw features as bars, or a signal as one line a channel, on the scale of the `whole` that they are from."""
    image = Image.new("RGB", (_PLOT_SIDE,) * 2, "white")
    pen = ImageDraw.Draw(image)
    low, high = min(float(whole.min()), 0), max(float(whole.max()), 0)

    def height(value: np.ndarray | float) -> np.ndarray:
        return _PLOT_SIDE * (0.94 - 0.88 * (np.asarray(value, float) - low) / (high - low or 1))

    zero = float(height(0))
    step = _PLOT_SIDE / values.shape[-1]
    pen.line((0, zero, _PLOT_SIDE, zero), GREY, 3)
    if values.ndim == 1:
        for index, y in enumerate(height(values)):
            bar = ((index + 0.1) * step, min(y, zero), (index + 0.9) * step, max(y, zero))
            pen.rectangle(bar, BLUE if y < zero else RED)
    else:
        for index, channel in enumerate(height(values)):
            points = [((t + 0.5) * step, y) for t, y in enumerate(channel)]
            pen.line(points, (BLUE, RED, GREEN, INK)[index % 4], 6, joint="curve")
    pen.rectangle((0, 0, _PLOT_SIDE - 1, _PLOT_SIDE - 1), outline=RULE, width=4)
    return image
