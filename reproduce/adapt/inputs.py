"""Read and validate the images and the source model that a user gave to `adapt`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from reproduce.adapt import defaults, domains, listings, source_model
from reproduce.adapt.domains import ImageFiles
from reproduce.adapt.source_model import StateDictOptions
from robustcore.data.catalog import OWN_SMALL
from robustcore.errors import UserError, format_count
from robustcore.models.classifier import Classifier
from robustcore.runtime.terminal import log_message


@dataclass(frozen=True)
class AdaptOptions:
    target: Path
    source: Path | None
    source_model: Path | None
    description: StateDictOptions
    test: Path | None
    method: str
    backbone: str | None
    size: int | None
    eps: float | str | None
    norm: str | None = None
    until: str | None = None
    labels: Path | None = None

    def __post_init__(self) -> None:
        if (self.source is None) == (self.source_model is None):
            raise UserError("Give either --source, with labelled images, or --source-model, with a trained model.")
        if self.source and self.description != source_model.StateDictOptions():
            raise UserError("--architecture, --classes, --mean and --std describe a --source-model, and there is none.")
        if self.until not in (None, "teacher"):
            raise UserError(f"--until {self.until}: the only stage at which `adapt` can stop is 'teacher'.")
        for path in filter(None, (self.target, self.source, self.source_model, self.test, self.labels)):
            if not path.exists():
                raise UserError(f"{path} does not exist.")


@dataclass(frozen=True)
class AdaptInputs:
    target: ImageFiles
    source: ImageFiles | None
    test: ImageFiles | None
    labels: ImageFiles | None  # Labelled target images for training.
    model: Classifier | None
    side: int  # The model's input size, or else the median side of the target images.
    overlap_counts: dict[str, int]  # Training images, by option, that were excluded because they are in `test`.


def read_inputs(options: AdaptOptions) -> AdaptInputs:
    target = domains.read_unlabelled_images(options.target, _find_nested_inputs(options.target, options))
    source = test = labels = model = source_classes = None
    if options.source:
        listing = listings.read_listing(options.source, _find_nested_inputs(options.source, options))
        source_classes = listings.define_classes(listing)
        source = domains.label_images(listing, tuple(source_classes.values()), source_classes)
    elif options.source_model:
        model = _open_source_model(options.source_model, options, defaults.compute_median_side(target.files))
    classes = source.classes if source else tuple(model.classes if model else ())
    overlap_counts = {"source": 0, "target": 0}

    def read_labelled_target(path: Path) -> ImageFiles:
        return domains.label_images(
            listings.read_listing(path, _find_nested_inputs(path, options)), classes, source_classes
        )

    if options.labels:
        labels = read_labelled_target(options.labels)
    if options.test:
        test = read_labelled_target(options.test)
        test_digests = set(test.compute_pixel_digests().values())
        target, overlap_counts["target"] = _exclude_test_images(target, test_digests, "--target")
        if source:
            source, overlap_counts["source"] = _exclude_test_images(source, test_digests, "--source")
        if labels:
            kept = labels.exclude(test_digests)
            labels, overlap_counts["labels"] = kept, len(labels.files) - len(kept.files)
    if labels:  # Otherwise a corrected image would also train on its wrong pseudo-label.
        target = target.exclude(set(labels.compute_pixel_digests().values()))
        if not labels.files or len(target.files) < 2:
            raise UserError("--labels must hold an image that is not in --test, and leave two of --target unlabelled.")
    side = model.architecture.size if model else defaults.compute_median_side(target.files)
    return AdaptInputs(replace(target, classes=classes), source, test, labels, model, side, overlap_counts)


def _find_nested_inputs(root: Path, options: AdaptOptions) -> list[Path]:
    """Return the other input directories inside `root`, which are neither its classes nor its images."""
    nested = []
    for name in ("source", "target", "test", "labels"):
        option, path = f"--{name}", getattr(options, name)
        if path and path.is_dir() and not path.samefile(root):
            lexical_parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
            if root.resolve() in (*path.resolve().parents, *map(Path.resolve, lexical_parents)):
                log_message(f"{option} {path} is inside {root}, and is not read as part of it.")
                nested.append(path)
    return nested


def _exclude_test_images(images: ImageFiles, test_digests: set[int], option: str) -> tuple[ImageFiles, int]:
    """Return `images` without the test images, and the number excluded."""
    kept = images.exclude(test_digests)
    excluded_count = len(images.files) - len(kept.files)
    if len(kept.files) < 2 or set(kept.labels) != set(images.labels):
        raise UserError(
            f"--test holds {format_count(excluded_count, 'image')} of {option}. Excluding test images from "
            "training leaves too few images or an empty class. Give a separate sample as --test."
        )
    return kept, excluded_count


def _open_source_model(path: Path, options: AdaptOptions, side: int) -> Classifier:
    """A state dict gets small images at their own size, and photos with its library's preprocessing."""
    description = replace(options.description, architecture=options.description.architecture or options.backbone)
    small_side = side if defaults.get_dataset_name(side) == OWN_SMALL else None
    return source_model.open_source_model(path, description, options.size, small_side)
