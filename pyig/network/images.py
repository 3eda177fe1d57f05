"""From an image file to the picture that a viewer shows, and on to a network's input."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor, nn

Transform = Callable[[Image.Image], Any]

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
_LONGEST_ASPECT = 200  # resizing the short side of a longer strip would take gigabytes


class UnreadableImage(ValueError):
    """A file that is no image, is damaged, or is too large."""

    def __init__(self, path: str | os.PathLike[str], reason: object) -> None:
        super().__init__(f"Cannot read the image {path}: {reason}.")
        self.reason = str(reason)


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Open a file as an upright RGB picture."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            width, height = image.size
            if width * height > (limit := Image.MAX_IMAGE_PIXELS or width * height):
                raise ValueError(f"{width} × {height} pixels are more than the limit of {limit:,}")
            if max(width, height) > _LONGEST_ASPECT * min(width, height):
                raise ValueError(f"{width} × {height} pixels are a strip longer than {_LONGEST_ASPECT} to 1")
            return as_seen(image)
    except Image.UnidentifiedImageError:
        raise UnreadableImage(path, f"it is none of {', '.join(FORMATS)}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow meets damage with errors of every type
        raise UnreadableImage(path, getattr(error, "strerror", None) or error) from None


def as_seen(image: Image.Image) -> Image.Image:
    """Turn a picture upright, bring it to 8 bits of RGB, and lay it on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255 rather than scale them
        values = np.asarray(image)
        white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255) if values.max() <= w), 65535)
        grey = np.where(values == image.info.get("transparency", np.nan), 255, values * (255 / white))
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), _srgb(), outputMode="RGB") or image
        except ImageCms.PyCMSError:
            image = image.convert("RGB")  # viewers too ignore a profile that they cannot use
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _srgb() -> ImageCms.ImageCmsProfile:
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def as_tensor(values: Any) -> Tensor:
    """A tensor of an array of numbers, which may be read-only or have any strides."""
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def takes_grey(model: nn.Module) -> bool:
    """Whether a model's first layer with weights is a convolution over one channel."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None)
    return getattr(first, "in_channels", 0) == 1


@dataclass(frozen=True)
class Reader:
    """Makes one input, on the CPU, of a file, a PIL image or an array. `grey` is for networks of one channel."""

    transform: Transform | None
    grey: bool = False

    def __call__(self, example: Any) -> Tensor:
        if not isinstance(example, str | os.PathLike | Image.Image):
            return as_tensor(example).cpu()
        if self.transform is None:
            raise ValueError(
                "Images need the preprocessing that the network was trained with, and none is known. Pass "
                "`transform`, from a PIL image to an input tensor. On the command line, have the model's function "
                "return (model, transform)."
            )
        picture = as_seen(example) if isinstance(example, Image.Image) else read_image(example)
        result = self.transform(picture.convert("L") if self.grey else picture)
        if not isinstance(result, Tensor | np.ndarray):
            raise TypeError(f"`transform` must return a tensor, not a {type(result).__name__}. End it with ToTensor().")
        return as_tensor(result).cpu()
