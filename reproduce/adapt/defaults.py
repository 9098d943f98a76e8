"""Propose the networks and budgets that suit a user's images, in `adapt` and in `compare DIR`."""

import math
from collections.abc import Iterable
from statistics import median
from typing import Any

from reproduce.adapt import listings
from reproduce.settings.params_file import FlatSettings
from reproduce.settings.schema import Settings, parse_pixel_distance
from robustcore.config import NORM_NAMES, Budget, Config, Network
from robustcore.data.catalog import OWN_PHOTOS, OWN_SMALL
from robustcore.errors import UserError, make_unknown_name_error
from robustmethods.registry import PROTOCOLS

_MAX_SMALL_SIDE = 48  # pixels
_MIN_SIZE, _MIN_PRETRAINED_SIZE, _MAX_SMALL_NETWORK_SIZE = 16, 32, 64
_MAX_PASSES, _MIN_STEPS, _MIN_BATCH_SIZE = 100, 150, 16
_MIN_IMAGES_FOR_HOLD_OUT, _MAX_HELD_OUT = 100, 1000


def compute_median_side(files: list[str]) -> int:
    """Return the median side length of about 100 of the files."""
    sample = files[:: max(1, len(files) // 100)]
    sides = [math.sqrt(width * height) for width, height in listings.read_image_sizes(sample)]
    return max(_MIN_SIZE, round(median(sides))) if sides else listings.PHOTO_SIZES[1]


def get_dataset_name(side: int) -> str:
    """Return the data set name, and block of params.yaml, for images with this side length."""
    return OWN_SMALL if side <= _MAX_SMALL_SIDE else OWN_PHOTOS


def count_held_out(image_count: int) -> int:
    """Return how many target images `adapt` holds out, because stability is inflated on training images."""
    return min(_MAX_HELD_OUT, image_count // 10) if image_count >= _MIN_IMAGES_FOR_HOLD_OUT else 0


def choose_network_fields(default: Network, side: int | None, backbone: str | None, size: int | None) -> dict[str, Any]:
    """Return the fields of `default` that `--backbone`, `--size` and the side length of small images replace."""
    fields: dict[str, Any] = {"size": side} if side and get_dataset_name(side) == OWN_SMALL else {}
    if backbone:
        from robustcore.models.backbones import SMALL_NETWORKS, TORCHVISION

        is_small, default_size = backbone in SMALL_NETWORKS, fields.get("size", default.size)
        fields = {
            "backbone": backbone,
            "weights": "none" if is_small or backbone.startswith(TORCHVISION) else "imagenet",
            "size": min(default_size, _MAX_SMALL_NETWORK_SIZE) if is_small else max(default_size, _MIN_PRETRAINED_SIZE),
        }
    return fields | ({"size": size} if size else {})


def propose_network(fields: dict[str, Any], blocks: Iterable[str]) -> FlatSettings:
    proposals = {f"{block}.network.{name}": value for block in blocks for name, value in fields.items()}
    # The profile's robust weights only fit the profile's backbone.
    return proposals | ({"sourcefree.robust_weights": fields["weights"]} if "weights" in fields else {})


def propose_threat(eps: float | str | None, norm: str | None) -> FlatSettings:
    """Return the settings for `--eps` and `--norm`, in every protocol."""
    if norm not in (None, *NORM_NAMES):
        raise make_unknown_name_error("norm", str(norm), NORM_NAMES)
    if norm == "l2" and eps is None:
        raise UserError("--norm l2 needs --eps, such as --eps 0.5: the default epsilons are L-inf distances.")
    fields = {"eps": parse_pixel_distance(eps, "--eps", norm or "linf"), "norm": norm}
    return {f"{name}.attack.{key}": value for name in PROTOCOLS for key, value in fields.items() if value is not None}


def propose_budgets(settings: Settings, source_count: int, target_count: int) -> FlatSettings:
    """Reduce the batch size and epochs of each budget for which there are too few images."""
    proposals: FlatSettings = {}
    for key, block in settings:
        for name, budget in block if isinstance(block, Config) else ():
            if isinstance(budget, Budget):
                image_count = source_count if name.endswith("source") else target_count
                limits = {"batch_size": (batch_size := min(budget.batch_size, max(_MIN_BATCH_SIZE, image_count)))}
                if budget.steps_per_epoch:
                    step_count = max(_MIN_STEPS, _MAX_PASSES * image_count / batch_size)
                    limits["epochs"] = math.ceil(step_count / budget.steps_per_epoch)
                proposals |= {
                    f"{key}.{name}.{field}": limit for field, limit in limits.items() if limit < getattr(budget, field)
                }
    return proposals
