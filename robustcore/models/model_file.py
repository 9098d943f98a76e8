"""The model file: one safetensors file whose metadata describes the network and its preprocessing."""

import json
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize

from robustcore.config import NORM_NAMES, ImportedModelConfig, Threat
from robustcore.errors import UserError
from robustcore.models import backbones
from robustcore.models.classifier import Architecture, Classifier
from robustcore.runtime.files import atomic_write

FORMAT_VERSION = 2
# safetensors writes metadata keys in random order. With a single key, equal models give identical files.
_METADATA_KEY = "robust-uda"


def save_model(model: Classifier, path: Path) -> None:
    threat = model.threat
    description = {
        "format_version": FORMAT_VERSION,
        "architecture": model.architecture.model_dump(),
        "threat": threat and {"norm": NORM_NAMES[threat.norm], "eps": threat.eps, "step_size": threat.step_size},
    }
    tensors = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(serialize(tensors, {_METADATA_KEY: json.dumps(description)}))


def import_model(config: ImportedModelConfig, run: object) -> Classifier:
    """The entry point of the job that imports a user's source model."""
    return load_model(config.network.weights)


def is_model_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _METADATA_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def load_model(path: str | PathLike[str]) -> Classifier:
    try:
        with safe_open(Path(path), "pt") as file:
            description = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError) as error:
        cause = "it has no robust-uda metadata" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a model.safetensors file written by robust-uda: {cause}.") from error
    if description["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer robust-uda. Upgrade to open it.")
    format_defaults = {"resize_mode": "stretch"} if description["format_version"] == 1 else {}
    architecture = Architecture(**(format_defaults | description["architecture"]))
    with torch.random.fork_rng(devices=[]):  # Preserve the caller's random state.
        model = Classifier(architecture, backbones.build_backbone(architecture.backbone, architecture.backbone_size))
    model.load_state_dict(tensors)
    if threat := description["threat"]:
        model.threat = Threat(norm=threat["norm"].lower(), eps=threat["eps"], step_size=threat["step_size"])
    return model.eval()
