"""Image files come out as a viewer shows them, and inputs go back to natural colours."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from pyig.network.images import Reader, UnreadableImage, read_image
from pyig.network.look import find_look, levels_of
from tests.specimens import as_picture, pictures

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.stack([GREY, 255 - GREY, GREY // 2], 2)
TURNS = Image.Transpose


def reread(image, path, **options):
    image.save(path, **options)
    return np.asarray(read_image(path)).astype(int)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"],
            2,
        )
    ),
)
def test_exif_rotation(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (reread(Image.fromarray(RGB).transpose(TURNS[stored]), tmp_path / "a.png", exif=exif) == RGB).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [("a.png", GREY), ("a.png", GREY.astype(np.uint16) * 257), ("a.tif", (GREY / 255).astype(np.float32))],
)
def test_grey_of_any_depth(tmp_path, name, values):
    assert (reread(Image.fromarray(values), tmp_path / name) == GREY[..., None]).all()


def test_palette_and_cmyk(tmp_path):
    indexed = Image.fromarray(GREY // 10)
    indexed.putpalette(RGB.tobytes())
    assert (reread(indexed, tmp_path / "a.png") == RGB).all()
    cmyk = Image.fromarray(RGB).convert("CMYK")
    assert abs(reread(cmyk, tmp_path / "a.jpg", quality=100) - RGB).max() <= 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_are_white(tmp_path, mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 255))
    image.putpixel((1, 0), (0, 0, 0, 0))
    assert reread(image.convert(mode), tmp_path / "a.png").tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("size", "reason"), [((10_000, 10_000), "limit"), ((1, 50_000), "strip")])
def test_huge_images_are_refused_before_they_are_decoded(tmp_path, size, reason):
    (tmp_path / "a.pgm").write_bytes(b"P5 %d %d 255 " % size)
    with pytest.raises(UnreadableImage, match=reason):
        read_image(tmp_path / "a.pgm")


def test_images_without_known_preprocessing_are_an_error():
    with pytest.raises(ValueError, match="Pass `transform`"):
        Reader(None)(Image.new("RGB", (4, 4)))


@pytest.mark.parametrize(
    ("mean", "std"), [(0, 1), (0.5, 0.5), (0, 1 / 255), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (0.4, 0.1)]
)
def test_normalised_tensors_show_in_natural_colours(mean, std):
    images = pictures(6)[0]
    images[0, :, 0, :2] = torch.tensor([0.0, 1.0])
    inputs = transforms.Normalize(mean, std)(images)
    look = find_look(inputs, (1, 2))
    assert look.decode(look.encode(inputs[3])).tobytes() == as_picture(images[3]).tobytes()


def test_a_transform_tells_its_own_black_and_white():
    transform = transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor(), transforms.Normalize(0.25, 0.5)])
    assert levels_of(find_look(torch.rand(2, 3, 8, 8), (1, 2)), transform) == ((-0.5,) * 3, (1.5,) * 3)


def test_flattened_pictures_are_told_from_tables():
    assert find_look(pictures(30)[0][:, 0].flatten(1), ()).kind == "image"
    assert find_look(torch.rand(30, 256, generator=torch.Generator().manual_seed(0)), ()).kind == "vector"


@pytest.mark.skipif("PYIG_DATA" not in os.environ, reason="needs PYIG_DATA")
def test_published_suites_of_formats():
    formats = Path(os.environ["PYIG_DATA"], "formats")
    upright = [np.asarray(read_image(path)).astype(float) for path in sorted(formats.glob("exif/*.jpg"))]
    assert len(upright) == 8
    assert all(abs(picture - upright[0]).mean() < 5 for picture in upright)
    suite = {path.stem: np.asarray(read_image(path)) for path in formats.glob("pngsuite/*.png")}
    assert len(suite) == 161
    assert all((suite[name] == suite[f"basi{name[4:]}"]).all() for name in suite if name.startswith("basn"))
    assert 100 < suite["basn0g16"].mean() < 170


def test_damage_of_any_kind_makes_an_image_unreadable(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.avif")
    whole = (tmp_path / "a.avif").read_bytes()
    start = whole.index(b"mdat") + 4
    (tmp_path / "a.avif").write_bytes(whole[:start].ljust(len(whole), b"\0"))
    with pytest.raises(UnreadableImage, match=r"a\.avif"):
        read_image(tmp_path / "a.avif")
