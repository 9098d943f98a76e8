"""The preprocessing contract: how a decoded image becomes the square 8-bit RGB input of a model."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from robustcore.data.catalog import OWN_PHOTOS, OWN_SMALL, PHOTO_DATASETS, Domain

PixelArray = NDArray[np.uint8]
ResizeMode = Literal["shorter_side", "stretch"]
Resample = Literal["bilinear", "bicubic", "nearest"]

LARGE_IMAGE_PIXELS = 1 << 24  # A larger image is downsampled before any conversion copies it.
LIGHT_FOREGROUND_LEVEL = 204  # A foreground with a higher mean level is composited on black, any other on white.
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AMBIGUOUS_RANGE = "do not identify the white level. Scale the image to the full range of 8 or 16 bits"


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize` pixels, then crop `size` x `size` pixels at the centre.

    `shorter_side` keeps the aspect ratio, as torchvision and timm do. `stretch` resizes both sides.
    """

    resize: int
    size: int
    resize_mode: ResizeMode = "shorter_side"
    resample: Resample = "bilinear"

    @classmethod
    def from_domain(cls, domain: Domain, size: int) -> "Preprocessing":
        """Return how `domain` is prepared for a model with input `size`. `domain.variant` overrides the defaults."""
        options = domain.variant.split("-")
        resize_mode = next((name for name in ("shorter_side", "stretch") if name in options), _get_default_mode(domain))
        resample = next((name for name in ("bicubic", "nearest") if name in options), "bilinear")
        return cls(domain.stored_side(size), size, cast(ResizeMode, resize_mode), cast(Resample, resample))

    def apply_to_domain(self, domain: Domain) -> Domain:
        """Return the variant of `domain` that is prepared with this preprocessing."""
        is_square = domain.dataset not in (*PHOTO_DATASETS, OWN_PHOTOS, OWN_SMALL)
        options = [domain.variant.partition("-")[0]] if domain.dataset == "mnist-m" else []
        options += [] if is_square or self.resize_mode == _get_default_mode(domain) else [self.resize_mode]
        options += [] if self.resample == "bilinear" else [self.resample]
        return replace(domain, side=self.resize, variant="-".join(options))

    def resize_image(self, image: Image.Image) -> PixelArray:
        """Return the [resize, resize, 3] pixels of the upright image, before the final crop."""
        image, side = _convert_to_upright_rgb(image), self.resize
        box = [0.0, 0.0, *image.size]
        if self.resize_mode == "shorter_side":
            # Resample only the central square of the resized image, whose longer side could be huge.
            axis, length = int(image.height > image.width), max(image.size)
            resized_length = side * length // min(image.size)
            start = round((resized_length - side) / 2)
            box[axis], box[axis + 2] = start * length / resized_length, (start + side) * length / resized_length
        left, top, right, bottom = box
        resample = Image.Resampling[self.resample.upper()]
        return np.asarray(image.resize((side, side), resample, (left, top, right, bottom)))


def centre_crop(pixels: PixelArray, size: int) -> PixelArray:
    """Return the central [N, size, size, C] pixels of square images."""
    start = (pixels.shape[1] - size) // 2
    return pixels[:, start : start + size, start : start + size]


def _get_default_mode(domain: Domain) -> ResizeMode:
    """The photo benchmarks are stretched to a square. A user's images keep their aspect ratio."""
    return "stretch" if domain.dataset in PHOTO_DATASETS else "shorter_side"


def _convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    is_truncated_to_8_bits = image.mode == "RGB" and re.search(r"RGB;16[BLN]", str(getattr(image, "tile", "")))
    image.load()
    transposition = None
    with suppress(Exception):  # Viewers ignore malformed EXIF data, for which Pillow raises many exception types.
        transposition = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if (factor := math.ceil(math.sqrt(image.width * image.height / LARGE_IMAGE_PIXELS))) > 1:
        image = image.resize((math.ceil(image.width / factor), math.ceil(image.height / factor)), Image.Resampling.BOX)
    if transposition is not None:
        image = image.transpose(transposition)
    if is_truncated_to_8_bits and 0 < (maximum := int(np.asarray(image).max())) < 64:
        raise ValueError(f"16-bit values below {256 * (maximum + 1)} {_AMBIGUOUS_RANGE}")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = _remove_transparency(image.convert("RGBA"))
    return image.convert("RGB")


def _scale_to_8_bits(values: NDArray[np.number]) -> PixelArray:
    """Scale by a white level of 1, 255 or 65,535. A file does not state it, and 12-bit data resembles a dark image."""
    minimum, maximum = float(values.min()), float(values.max())
    for white_level, lowest_maximum in ((1, 0), (255, 64), (65_535, 16_384)):
        is_widened_8_bit = white_level == 65_535 and not (values % 257).any()
        is_in_range = minimum >= -0.01 * white_level and maximum <= 1.01 * white_level
        if is_in_range and (maximum >= lowest_maximum or is_widened_8_bit):
            return (values.astype(np.float32) * (255 / white_level)).round().clip(0, 255).astype(np.uint8)
    raise ValueError(f"values from {minimum:g} to {maximum:g} {_AMBIGUOUS_RANGE}")


def _remove_transparency(image: Image.Image) -> Image.Image:
    premultiplied = np.asarray(image.convert("RGBa")).sum(axis=(0, 1), dtype=np.int64)
    is_light = 255 * premultiplied[:3].mean() > LIGHT_FOREGROUND_LEVEL * premultiplied[3]
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
