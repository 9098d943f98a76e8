"""Open a user's source model: a robust-uda model file, or a checkpoint of a timm or torchvision network."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pydantic import TypeAdapter
from torch import nn

from robustcore.config import ImportedModelConfig, Network, Number
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError, format_count, format_list
from robustcore.jobs import IMPORTED_MODEL, JobSpec
from robustcore.models import backbones, checkpoints, model_file, weights
from robustcore.models.classifier import Architecture, Classifier
from robustcore.runtime.terminal import log_message


@dataclass(frozen=True)
class StateDictOptions:
    """The properties of a model that a plain state dict does not store."""

    architecture: str | None = None
    classes: tuple[str, ...] | None = None
    mean: str | None = None
    std: str | None = None


def open_source_model(path: Path, options: StateDictOptions, size: int | None, small_side: int | None) -> Classifier:
    """Open `--source-model`. `size` is `--size`, and `small_side` is the side of the target's images if they are small.

    A state dict takes small images uncropped, and photos with the preprocessing of its library.
    """
    if not model_file.is_model_file(path):
        return _import_state_dict(path, options, size, small_side)
    if options.classes or options.mean or options.std:
        raise UserError(f"{path} stores its classes and preprocessing. Remove --classes, --mean and --std.")
    model = model_file.load_model(path)
    if size not in (None, model.architecture.size):
        raise UserError(f"{path} stores the input size {model.architecture.size}. Remove --size {size}.")
    return model


def build_import_job(model: Classifier, workdir: Path) -> JobSpec:
    """Return the job that adds the model to the store, from a copy that is named by its digest."""
    (directory := workdir / "given").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory) as temporary_directory:
        model_file.save_model(model, temporary_path := Path(temporary_directory, "model"))
        with temporary_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        path = temporary_path.replace(directory.resolve() / f"{digest}.safetensors")
    network = Network(backbone=model.architecture.backbone, weights="none", size=model.architecture.size)
    config = ImportedModelConfig(network=network.copy_with(weights=str(path)))
    return JobSpec("source", "given", IMPORTED_MODEL, config, 0, network)


def _import_state_dict(path: Path, options: StateDictOptions, size: int | None, small_side: int | None) -> Classifier:
    if not (options.architecture and options.classes):
        checkpoints.read_tensors(path)  # A file that is no checkpoint gets its own error.
        raise UserError(
            f"{path} is a plain state dict. Pass its --architecture, such as resnet50, and its --classes: "
            "the names in output order, separated by commas or in a file with one on each line."
        )
    name, size, backbone, head_tensors = _load_backbone(options.architecture, path, size, small_side)
    head_state = _convert_head(head_tensors, len(options.classes), path)
    if name in backbones.TORCHVISION_INCEPTIONS and not (options.mean and options.std):
        raise UserError(
            f"{path} does not record the transform_input argument of {name}. If it was True, as with torchvision's "
            "pretrained weights, pass --mean 0.5 --std 0.5. Otherwise pass the --mean and --std of the training."
        )
    default_mean, default_std = backbones.get_normalization(backbone)
    mean = _parse_channel_values(options.mean or ",".join(map(str, default_mean)), "--mean")
    std = _parse_channel_values(options.std or ",".join(map(str, default_std)), "--std")
    if not all(std):
        raise UserError("--std must be greater than 0.")
    preprocessing = backbones.get_preprocessing(backbone, size)
    if small_side:
        preprocessing = Preprocessing(preprocessing.size, preprocessing.size)
    architecture = Architecture(
        backbone=name,
        head="linear",
        classes=options.classes,
        pretrained=True,
        mean=mean,
        std=std,
        **asdict(preprocessing),
    )
    log_message(
        f"Reading {path} as {name}: {preprocessing.resample} resize to {preprocessing.resize}, centre crop to "
        f"{preprocessing.size}, mean {mean}, std {std}. --size, --mean and --std override these."
    )
    model = Classifier(architecture, backbone)
    if head_state["weight"].shape != model.head.weight.shape:
        raise UserError(f"The classifier in {path} does not take the {model.head.in_features} features of {name}.")
    model.head.load_state_dict(head_state)
    return model


def _load_backbone(
    architecture: str, path: Path, size: int | None, small_side: int | None
) -> tuple[str, int | None, nn.Module, weights.StateDict]:
    """Return the name, input size, backbone and classifier tensors of the first network that the checkpoint matches.

    timm and torchvision use the same names for different layouts. Without `size`, the position embeddings of a
    transformer must match either `small_side` or the library's input size, which is None here.
    """
    errors: list[UserError] = []
    for name in dict.fromkeys([architecture, backbones.TORCHVISION + architecture.removeprefix(backbones.TORCHVISION)]):
        for candidate_size in dict.fromkeys([size or small_side, size]):
            backbone = None
            try:
                backbone = backbones.create_backbone(name, "none", candidate_size)
                head_tensors = weights.load_backbone_weights(backbone, path, allow_resampling=size is not None)
                return name, candidate_size, backbone, head_tensors
            except UserError as error:  # A mismatch of weights is more specific than an unknown name.
                errors.insert(len(errors) if backbone is None else 0, error)
    raise errors[0]


def _convert_head(tensors: weights.StateDict, class_count: int, path: Path) -> weights.StateDict:
    """Return the state dict of a linear layer with `class_count` outputs that is equivalent to `tensors`."""
    state = {key.rpartition(".")[2]: value.float() for key, value in tensors.items()}
    if len(state) != len(tensors) or "weight" not in state or not state.keys() <= {"weight", "bias"}:
        raise UserError(
            f"{path} must hold exactly one linear classifier beside the backbone, and holds "
            f"{format_count(len(tensors), 'other tensor')}.{format_list(list(tensors))}"
        )
    output_count = len(state["weight"])
    state = {"weight": state["weight"].reshape(output_count, -1), "bias": state.get("bias", torch.zeros(output_count))}
    if (output_count, class_count) == (1, 2):  # The single logit of a binary model is the log-odds of class 1.
        return {key: torch.cat([torch.zeros_like(value), value]) for key, value in state.items()}
    if output_count != class_count:
        raise UserError(f"{path} has {format_count(output_count, 'output')}, and --classes names {class_count}.")
    return state


def _parse_channel_values(text: str, option: str) -> backbones.ChannelValues:
    parts = text.strip("()[] ").split(",")
    try:
        red, green, blue = TypeAdapter(list[Number]).validate_python(parts * 3 if len(parts) == 1 else parts)
    except ValueError as error:
        raise UserError(f"{option} {text}: expected one number or three, such as 0.485,0.456,0.406.") from error
    if max(red, green, blue) > 1:
        raise UserError(f"{option} {text}: pixels are in [0, 1], so pass {option} with these values divided by 255.")
    return red, green, blue
