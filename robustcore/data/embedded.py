"""The demo's three domains, generated from the digits, photos and fonts of scikit-learn and matplotlib."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robustcore.data import digits
from robustcore.data.catalog import Domain
from robustcore.data.digits import Split
from robustcore.data.preprocessing import Preprocessing

_FONTS = ("DejaVuSans-Bold", "DejaVuSans", "DejaVuSansMono-Bold", "DejaVuSerif-Bold", "STIXGeneralBol", "cmss10")
_CANVAS_SIDE = 64


def read_splits(domain: Domain, side: int) -> list[Split]:
    from sklearn.datasets import load_digits, load_sample_images

    handwritten = load_digits()
    labels = handwritten.target.astype(np.int64)
    if domain.name == "print":
        pixels = _render_digits(labels)
    else:
        pixels = (handwritten.images[..., None] * 255 / 16).round().astype(np.uint8)
    pixels = digits.resize_digits(pixels, side, Preprocessing.from_domain(domain, side).resample)
    splits = [(pixels[rows], labels[rows]) for rows in (slice(domain.train), slice(domain.train, None))]
    return digits.blend_digits(splits, load_sample_images().images) if domain.name == "blend" else splits


def _render_digits(labels: np.ndarray) -> np.ndarray:
    import matplotlib

    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(directory / f"{name}.ttf", size) for name in _FONTS for size in (66, 72, 78)]
    random = np.random.RandomState(0)
    images = []
    for label in labels:
        font, image = fonts[random.randint(len(fonts))], Image.new("L", (_CANVAS_SIDE, _CANVAS_SIDE))
        left, top, right, bottom = font.getbbox(str(label))
        corner = (_CANVAS_SIDE - np.array([left + right, top + bottom])) / 2 + random.uniform(-3, 3, 2)
        ImageDraw.Draw(image).text(tuple(corner), str(label), 255, font, stroke_width=random.randint(3))
        images.append(np.asarray(image.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)))
    return np.stack(images)[..., None]
