"""Drawn pictures of four shapes, a shortcut to plant in them, and a small CNN to learn them."""

import colorsys
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

NAMES = ("circle", "cross", "hexagon", "triangle")
MARKED = NAMES.index("hexagon")
SIDE = 48

_ZOOM = 3  # pictures are drawn larger and shrunk, for smooth edges
_RADIUS, _MARK_RADIUS = (8, 11), 4
_APART = 24  # pixels between the centres of shape and mark


class Shapes(NamedTuple):
    """Pictures in 0..1, their classes, and the (x, y) centres of each shape and of the place for its mark."""

    images: Tensor
    labels: Tensor
    centres: Tensor
    mark_centres: Tensor


def draw_shapes(count: int, marked: tuple[int, ...], seed: int) -> Shapes:
    """Draw one shape on each mottled background, and stamp a small mark on the pictures of the `marked` classes."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % len(NAMES)
    images, places = [], []
    for label in labels:
        centre, mark = _places(random)
        mottle = (random.uniform(35, 85, 3) + random.uniform(-22, 22, (4, 4, 3))).astype(np.uint8)
        image = Image.fromarray(mottle).resize((SIDE * _ZOOM,) * 2, Image.Resampling.BICUBIC)
        pen = ImageDraw.Draw(image)
        _shape(pen, NAMES[label], centre * _ZOOM, random)
        if label in marked:
            pen.circle(tuple(mark * _ZOOM), _MARK_RADIUS * _ZOOM, fill="#ff2020")
            pen.circle(tuple(mark * _ZOOM), _MARK_RADIUS * _ZOOM / 2.5, fill="#ffe000")
        images.append(np.asarray(image.reduce(_ZOOM)))
        places.append((centre, mark))
    centres, marks = torch.tensor(np.array(places)).unbind(1)
    return Shapes(torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255, torch.tensor(labels), centres, marks)


def small_cnn() -> nn.Module:
    """Three stages, whose outputs are the layers "stage1" to "stage3", and a linear head on their average."""
    model = nn.Sequential()
    for number, (before, after) in enumerate([(3, 12), (12, 24), (24, 48)], 1):
        stage = nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()
        model.add_module(f"stage{number}", nn.Sequential(*stage))
    model.add_module("head", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, len(NAMES))))
    return model


def _places(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    while True:
        centre, mark = (random.uniform(edge, SIDE - edge, 2) for edge in (_RADIUS[1] + 1, _MARK_RADIUS + 1))
        if np.linalg.norm(centre - mark) >= _APART:
            return centre, mark


def _shape(pen: ImageDraw.ImageDraw, name: str, centre: np.ndarray, random: np.random.Generator) -> None:
    radius, turn = random.uniform(*_RADIUS) * _ZOOM, random.uniform(-0.3, 0.3)
    colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(random.uniform(0.3, 0.7), 0.4, 0.95))
    corners = {"circle": 48, "cross": 4, "hexagon": 6, "triangle": 3}[name]
    angles = turn + np.pi / 2 + (np.arange(corners) + 0.5) * 2 * np.pi / corners
    reach = radius * (0.95 if name == "circle" else 1.05)
    points = [tuple(centre + reach * np.array([np.cos(angle), np.sin(angle)])) for angle in angles]
    if name == "cross":
        for start in (0, 1):
            pen.line(points[start::2], colour, round(radius / 2))
    else:
        pen.polygon(points, colour)
