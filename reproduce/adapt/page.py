"""The HTML page of an `adapt` run: one file, with its thumbnails embedded."""

import base64
import io
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from PIL import Image

from reproduce.adapt.check import format_score
from reproduce.adapt.report import format_threat
from robustcore.data import decoding
from robustcore.data.preprocessing import Preprocessing

GENERATOR_TAG = '<meta name="generator" content="robust-uda adapt">'
_THUMBNAIL = Preprocessing(96, 96)
_IMAGES_PER_CLASS, _UNCERTAIN_IMAGE_COUNT = 10, 30


class _Entry(NamedTuple):
    confidence: float
    label: str
    file: str


def render_page(report: dict[str, Any], predicted: dict[str, Any], target_files: list[str]) -> str:
    """`predicted` is the last model's result of `compute_predictions`, whose rows index `target_files`."""
    columns = zip(predicted["confidences"], predicted["predictions"], predicted["rows"], strict=True)
    entries = sorted(
        _Entry(confidence, report["classes"][label], target_files[row]) for confidence, label, row in columns
    )
    by_class: dict[str, list[_Entry]] = {name: [] for name in report["classes"]}
    for entry in reversed(entries):
        by_class[entry.label].append(entry)
    sheets = {name: _sample_evenly(members, _IMAGES_PER_CLASS) for name, members in by_class.items()}
    uncertain = entries[:_UNCERTAIN_IMAGE_COUNT]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["score"] = format_score
    page = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        report=report,
        generator_tag=GENERATOR_TAG,
        role=list(report["models"])[-1],
        threat=format_threat(report["eps"], report["norm"]),
        format_threat=format_threat,
        sheets=sheets,
        uncertain=uncertain,
        thumbnails=_encode_thumbnails({entry.file for sheet in (uncertain, *sheets.values()) for entry in sheet}),
    )
    return page.encode(errors="replace").decode()  # A file name may not be valid UTF-8.


def _sample_evenly(entries: list[_Entry], count: int) -> list[_Entry]:
    if len(entries) <= count:
        return entries
    return [entries[index * (len(entries) - 1) // (count - 1)] for index in range(count)]


def _encode_thumbnails(paths: set[str]) -> dict[str, str]:
    """Return a base64 JPEG of each readable file."""
    thumbnails = {}
    for names, pixels in decoding.read_in_chunks(paths, _THUMBNAIL, []):
        for name, image in zip(names, pixels, strict=True):
            Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=80)
            thumbnails[name] = base64.b64encode(buffer.getvalue()).decode()
    return thumbnails
