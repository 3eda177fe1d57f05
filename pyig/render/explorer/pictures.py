"""The page's pictures, each stored once, and within a budget."""

import base64
import io
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from pyig.graph import describe
from pyig.graph.parts import Box, Picture
from pyig.graph.tables import LayerTable, Tables
from pyig.render import tiles

T = TypeVar("T")

WHOLE_BYTES = 5_000_000
# Sides are in points, of two pixels each.
_CROP_SIDE, _WHOLE_SIDE, _THUMBNAIL_SIDE = 40, 64, 48
_CROP_POINTS = 1000 * 6 * _CROP_SIDE**2  # beyond 1,000 words the crops shrink
_QUALITY = 55
_AT_ONCE = 64


class Album:
    """Numbers the pictures that the page needs. `sources` are their data URIs."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._numbers: dict[str, int] = {}
        n_words = sum(layer.n_words for layer in tables.layers)
        self.crop_side = max(min(_CROP_SIDE, math.isqrt(_CROP_POINTS // (6 * n_words))), _CROP_SIDE // 2)
        # Where an input lies in its square tile: x, y, width and height. A plot fills it.
        extent = tables.look.extent if tables.look.kind == "image" else (1, 1)
        height, width = (side / max(extent) for side in extent)
        self.frame = [(1 - width) / 2, (1 - height) / 2, width, height]

    @property
    def sources(self) -> list[str]:
        return list(self._numbers)

    def add(self, picture: Picture | None, side: int, quality: int = 80) -> int:
        return self._number(_source(tiles.tile(picture, side), quality))

    def thumbnail(self, picture: Picture) -> int:
        return self.add(picture, _THUMBNAIL_SIDE, _QUALITY)

    def examples(self, layer: LayerTable) -> list[dict[str, Any]]:
        """Give each word's sheet of crops, three by two, and for each example its gallery index and its field."""

        def drawn(word: int) -> tuple[str, list[Box]]:
            examples = describe.examples(self._tables, layer, word)
            crops = [tiles.example(example, self.crop_side, False) for example in examples]
            sheet = tiles.montage(crops, 3, 2, self.crop_side, 1)
            return _source(sheet, _QUALITY), [example.field for example in examples]

        return [
            {
                "sheet": self._number(sheet),
                "examples": [[index, *box] for index, box in zip(indices, np.round(boxes, 3).tolist(), strict=False)],
            }
            for indices, (sheet, boxes) in zip(
                layer.examples[..., 0].tolist(), _in_threads(drawn, range(layer.n_words)), strict=True
            )
        ]

    def wholes(self, wanted: Iterable[int]) -> dict[int, int]:
        """Add these gallery entries whole, as far as the budget goes, and give their numbers."""

        def drawn(index: int) -> str:
            picture = describe.as_picture(self._tables, self._tables.picture(index))
            return _source(tiles.tile(picture, _WHOLE_SIDE), _QUALITY)

        numbers: dict[int, int] = {}
        order, left = list(dict.fromkeys(wanted)), WHOLE_BYTES
        for start in range(0, len(order), _AT_ONCE):
            part = order[start : start + _AT_ONCE]
            for index, source in zip(part, _in_threads(drawn, part), strict=True):
                if (left := left - len(source)) < 0:
                    return numbers
                numbers[index] = self._number(source)
        return numbers

    def _number(self, source: str) -> int:
        return self._numbers.setdefault(source, len(self._numbers))


def _in_threads(draw: Callable[[int], T], items: Iterable[int]) -> list[T]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(draw, items))


def _source(image: Image.Image, quality: int) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=quality, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
