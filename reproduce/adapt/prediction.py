"""Predict the class of any number of images, one batch at a time."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from reproduce.adapt import domains
from robustcore import load_model
from robustcore.data import decoding, image_files
from robustcore.data.images import ImageDataset, get_inference_batch_size
from robustcore.errors import UserError, format_list
from robustcore.evaluation.novelty import NoveltyDetector
from robustcore.models.frozen import FrozenView
from robustcore.runtime import devices
from robustcore.runtime.isolation import isolate_torch_state

_MIN_REFERENCE_IMAGES, _MAX_REFERENCE_IMAGES = 20, 2000


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float  # The softmax probability, which is not calibrated.


class MarkedPrediction(NamedTuple):
    path: str
    label: str
    confidence: float
    unfamiliar: bool  # True if the image resembles no class of the reference images.


def predict(
    model: Path, paths: Iterable[Path], device: str, reference: Path | None = None
) -> Iterator[Prediction | MarkedPrediction]:
    """Yield a prediction for each readable image, then raise UserError if any image was unreadable.

    With `reference`, a directory of images of the known classes, the predictions are marked.
    """
    paths = list(paths)
    if missing := [str(path) for path in [*paths, reference] if path and not path.exists()]:
        raise UserError(f"These paths do not exist:{format_list(missing)}")
    torch_device = devices.choose_device(device)
    with isolate_torch_state(torch_device):
        view = FrozenView(load_model(model).to(torch_device))
    return _iterate_predictions(view, paths, _fit_detector(view, reference) if reference else None)


def _fit_detector(view: FrozenView, reference: Path) -> NoveltyDetector:
    files = domains.read_unlabelled_images(reference).files[:_MAX_REFERENCE_IMAGES]  # In pseudo-random order.
    if len(files) < _MIN_REFERENCE_IMAGES:
        raise UserError(f"--reference {reference} holds {len(files)} images. Give {_MIN_REFERENCE_IMAGES} or more.")
    _, features, logits = zip(*_embed_files(view, files), strict=True)
    with isolate_torch_state(view.device):
        return NoveltyDetector(torch.cat(features), torch.cat(logits).argmax(dim=1))


def _iterate_predictions(
    view: FrozenView, paths: list[Path], detector: NoveltyDetector | None
) -> Iterator[Prediction | MarkedPrediction]:
    classes, has_images = view.copy.classes, False
    files = (file for path in paths for file in ([str(path)] if path.is_file() else image_files.iterate_images(path)))
    for names, features, logits in _embed_files(view, files):
        has_images = True
        with isolate_torch_state(view.device):
            confidences, labels = (column.tolist() for column in logits.softmax(1).max(1))
            marks = detector.find_unfamiliar(features).tolist() if detector else []
        for index, name in enumerate(names):
            if math.isnan(confidences[index]):
                raise UserError(f"The model's logits for {name} are not finite.")
            prediction = Prediction(name, classes[labels[index]], round(confidences[index], 4))
            yield MarkedPrediction(*prediction, marks[index]) if detector else prediction
    if not has_images:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")


def _embed_files(view: FrozenView, files: Iterable[str]) -> Iterator[tuple[list[str], Tensor, Tensor]]:
    """Yield the names, features and logits of chunks of readable files, then raise UserError for the other files."""
    architecture, device, errors = view.copy.architecture, view.device, list[str]()
    for names, pixels in decoding.read_in_chunks(files, architecture.preprocessing, errors):
        if not names:
            continue
        with isolate_torch_state(device), torch.no_grad():  # Exited before yielding to the caller's code.
            images = ImageDataset(pixels, torch.arange(len(names)), architecture.size)
            batches = images.rows.split(get_inference_batch_size(architecture.size, device))
            features, logits = zip(*(view.embed(images.batch(rows, device)) for rows in batches), strict=True)
        yield names, torch.cat(features), torch.cat(logits)
    decoding.raise_if_unreadable(errors)
