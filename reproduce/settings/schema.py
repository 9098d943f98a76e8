"""The typed settings of one task. `params.py` builds them from params.yaml."""

import math
import re
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, create_model

from robustcore.config import Compute, Config, Count, Network, PixelDistance
from robustcore.data.catalog import Domain
from robustcore.errors import UserError
from robustcore.jobs import EvaluationSplit
from robustcore.protocol import BenchmarkProtocol, Trial
from robustmethods.registry import PROTOCOLS
from sourcefree.config import SourceFreeSettings
from ucat.config import UcatSettings


class Evaluation(Config):
    steps: Count
    audit_attack: Literal["apgd", "autoattack"]
    audit_images: Count
    attack_images: Count | None
    curve_images: Count
    figure_images: Count


def _parse_minutes(value: object) -> object:
    """Parse Slurm's H:MM:SS and D-H[:MM[:SS]], rounded up to minutes. A plain number is minutes."""
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+)-(\d+)(?::(\d\d))?(?::(\d\d))?|()(\d+):(\d\d):(\d\d)", value)):
        raise ValueError("expected minutes, H:MM:SS or D-H:MM:SS")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups()[0 if match[1] else 4 :][:4])
    return (days * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


class Slurm(Config):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # Account names are often numbers.

    partition: str | None
    account: str | None
    # Slurm signals a job 90 seconds before its time limit, so the limit must be longer.
    time: Annotated[int, BeforeValidator(_parse_minutes), Field(ge=3, strict=True)]
    gpus: Annotated[int, Field(ge=0, le=1, strict=True)]
    cpus: Count
    memory_gb: Count | None
    options: tuple[str, ...]  # Additional sbatch options, such as qos=long.


class Settings(Config):
    """The general settings and the block of each protocol. `build_schema` adds the block of each method."""

    seeds: Annotated[tuple[Annotated[int, Field(ge=0, strict=True)], ...], Field(min_length=1)]
    evaluate_on: EvaluationSplit
    mnist_m: Literal["auto", "ganin", "generated"]
    usps_resize: Literal["bilinear", "bicubic", "nearest"]
    compute: Compute
    evaluation: Evaluation
    slurm: Slurm
    ucat: UcatSettings
    sourcefree: SourceFreeSettings

    def get_block(self, key: str) -> Any:
        return dict(self)[key]

    def get_networks(self) -> dict[str, Network]:
        """Return the network of each block that has one."""
        return {key: block.network for key, block in self if isinstance(getattr(block, "network", None), Network)}

    def build_protocol(self, name: str, source: Domain, target: Domain, seed: int) -> BenchmarkProtocol:
        block, curve_images = self.get_block(name), self.evaluation.curve_images
        trial = Trial(source, target, seed, block.network.size, self.compute, self.evaluate_on, curve_images)
        return replace(PROTOCOLS[name].build(block, trial), settings_blocks=dict(self))

    def apply_usps_resize(self, domain: Domain) -> Domain:
        """Return the variant of `domain` that `usps_resize` selects."""
        is_variant = domain.dataset == "usps" and self.usps_resize != "bilinear"
        return replace(domain, variant=self.usps_resize) if is_variant else domain


@cache
def build_schema(blocks: tuple[tuple[str, type[Config]], ...]) -> type[Settings]:
    """Return `Settings` with one more field for each (key, settings class) in `blocks`."""
    fields: dict[str, Any] = {key: (block_type, Field(default_factory=block_type)) for key, block_type in blocks}
    return create_model("Settings", __base__=Settings, **fields)


def list_networks(settings: Settings, benchmark: str) -> list[Network]:
    """Return every network that a row on `benchmark` may train or use as its teacher."""
    networks = settings.get_networks()
    networks["robust"] = settings.sourcefree.network.copy_with(weights=settings.sourcefree.robust_weights)
    # No table runs the source-free protocol on digits, where its block keeps the network for photos.
    unused = ("sourcefree", "robust") if benchmark == "digits" else ()
    return list(dict.fromkeys(network for key, network in networks.items() if key not in unused))


def format_validation_error(error: ValidationError) -> str:
    return error.errors()[-1]["msg"].removeprefix("Value error, ")


def parse_pixel_distance(value: float | str | None, option: str, norm: str = "linf") -> float | None:
    """Parse an epsilon or a step size, such as `8/255`. `option` names it in the error message."""
    try:
        return None if value is None else TypeAdapter(PixelDistance).validate_python(value, context={"norm": norm})
    except ValidationError as error:
        raise UserError(f"{option} {value}: {format_validation_error(error)}") from error
