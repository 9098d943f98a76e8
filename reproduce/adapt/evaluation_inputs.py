"""Open the model and the labelled images of `reproduce evaluate`, and match the model's outputs to the classes."""

import copy
import json
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import torch
from torch import nn

from reproduce.adapt import listings
from reproduce.adapt.class_names import parse_class_names
from reproduce.adapt.onnx_model import OnnxModel
from reproduce.jobs import scripts
from robustcore import load_model
from robustcore.attacks.pgd import Model
from robustcore.config import Threat
from robustcore.data import cache, catalog, decoding, prepare, splits
from robustcore.data.catalog import Domain, SplitSpec
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.data.paths import DataPaths
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.evaluation import masking
from robustcore.models import backbones, external
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.runtime.terminal import log_message

_CPU = torch.device("cpu")
_PROBED_IMAGES = 16
_DIGIT_SIZE = 28


@dataclass(frozen=True)
class ModelSpec:
    """A frozen model to evaluate, with its metadata."""

    model: nn.Module
    device: torch.device
    classes: tuple[str, ...] | None
    preprocessing: Preprocessing | None  # None if the model does not store one.
    backbone: nn.Module  # The timm network inside the model, or else the model.
    threat: Threat | None = None


@dataclass(frozen=True)
class NamedDataset(LabelledDataset):
    names: list[str]  # Each image's file, or `SPLIT/INDEX` in a data set that has no image files.


def is_onnx_path(model: object) -> bool:
    return isinstance(model, str | Path) and Path(model).suffix.lower() == ".onnx"


@contextmanager
def import_model(model: str | nn.Module) -> Iterator[Path | nn.Module]:
    """Yield a model file's path, a copy of a module, or the module of `file.py:function` with its imports active."""
    file, _, function = model.rpartition(":") if isinstance(model, str) else ("", "", "")
    if isinstance(model, str) and model.endswith(".py"):
        raise UserError(f"Name the function that returns the model, as in {model}:build.")
    if isinstance(model, str) and not file.endswith(".py"):
        yield Path(model)
        return
    with ExitStack() as stack:
        try:
            with isolate_torch_state(_CPU):  # The user's file may change the grad mode or the backend flags.
                if file:
                    module = stack.enter_context(scripts.Script.read(Path(file)).import_definition(function))()
                else:
                    module = copy.deepcopy(model)
        except UserError:
            raise
        except (Exception, SystemExit) as error:  # The user's code can raise any exception type.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            action = f"Building {model}" if file else "Copying the model"
            raise UserError(f"{action} raised {error!r} at {frame.filename}:{frame.lineno}.") from error
        if not isinstance(module, nn.Module):
            raise UserError(f"The model must be a torch.nn.Module, not a value of type {type(module).__name__}.")
        yield module


def open_model(
    model: str | Path | nn.Module, device: torch.device, classes: tuple[str, ...] | None = None
) -> ModelSpec:
    """Open a model file or an ONNX file, or freeze a module in place. `classes` overrides the model's class names."""
    if not isinstance(model, nn.Module) and is_onnx_path(model):
        if not (path := Path(model)).is_file():
            raise UserError(f"{path} is not a file.")
        exported = OnnxModel(path.read_bytes(), path)
        return ModelSpec(exported, device, classes or _read_class_attribute(exported), exported.preprocessing, exported)
    module = model if isinstance(model, nn.Module) else load_model(model)
    module = module.module if isinstance(module, nn.DataParallel) else module
    external.freeze_module(module, device)
    classes = classes or _read_class_attribute(module)
    if type(module) is Classifier:
        return ModelSpec(FrozenView(module), device, classes, module.architecture.preprocessing, module, module.threat)
    stored = (part.architecture.preprocessing for part in module.modules() if isinstance(part, Classifier))
    backbone = next(filter(backbones.get_pretrained_config, module.modules()), module)
    return ModelSpec(module, device, classes, next(stored, None), backbone)


def _read_class_attribute(module: nn.Module) -> tuple[str, ...] | None:
    for attribute in ("classes", "class_to_idx"):
        value = getattr(module, attribute, None)
        if value is not None and not isinstance(value, Integral | nn.Module):  # An integer is a class count.
            return parse_class_names(value, f"The model's attribute `{attribute}`")
    return None


def open_data(
    name: str, spec: ModelSpec, size: int | None, limit: int | None, data_paths: DataPaths, temporary_directory: Path
) -> NamedDataset:
    """Return the images of a directory, a list file or a test split, labelled by the model's output indices."""
    if (
        isinstance(spec.model, FrozenView | OnnxModel)
        and spec.preprocessing
        and size not in (None, spec.preprocessing.size)
    ):
        raise UserError(f"The model stores the input size {spec.preprocessing.size}. Remove --size {size}.")
    if not Path(name).exists():
        return _open_test_split(name, spec, size, limit, data_paths)
    listing = listings.read_listing(Path(name))
    inferred = listings.infer_preprocessing(listing.files)
    preprocessing = _choose_preprocessing(spec, size, inferred.size if inferred.size == inferred.resize else None)
    labels, classes = _match_classes(listing, spec, preprocessing.size)
    decoded = decoding.decode_images(listing.files, labels, preprocessing, name, limit=limit)
    cache.write_domain(temporary_directory, decoded)
    prepared = cache.read_domain(temporary_directory)
    images = ImageDataset(prepared.pixels, torch.arange(len(prepared.labels)), preprocessing.size)
    return NamedDataset(images, torch.from_numpy(prepared.labels), classes, decoded.names)


def _open_test_split(
    name: str, spec: ModelSpec, size: int | None, limit: int | None, data_paths: DataPaths
) -> NamedDataset:
    domains: dict[str, Domain] = {}
    for benchmark in catalog.BENCHMARKS:
        for abbreviation, domain in catalog.get_benchmark(benchmark, data_paths.choose_mnist_m_form("auto")).items():
            domains[f"{benchmark}:{abbreviation}"] = domain
            domains |= {domain.dataset: domain} if benchmark == "digits" else {}
    if name not in domains:
        raise make_unknown_name_error("directory, list file or test split", name, domains)
    domain = domains[name]
    preprocessing = _choose_preprocessing(spec, size, None if domain.is_photos else _DIGIT_SIZE)
    size = preprocessing.size
    if spec.preprocessing or backbones.get_pretrained_config(spec.backbone):  # Otherwise the benchmark's own applies.
        domain = preprocessing.apply_to_domain(domain)
    class_indices, classes = _match_classes(
        listings.Listing(Path(name), list(domain.classes), list(domain.classes)), spec, size
    )
    prepare.ensure_prepared([(domain, size)], data_paths)
    prepared = cache.read_domain(data_paths.get_prepared_directory(domain, size))
    split = splits.select_split(prepared, SplitSpec(domain, "test", size, labelled=True), _CPU)
    assert isinstance(split, LabelledDataset)
    data, files, first_row = split.sample(limit), json.loads(prepared.names.read_text()), int(split.images.rows[0])
    names = [files[row] if files else f"{name}/{row - first_row:05}" for row in data.images.rows.tolist()]
    return NamedDataset(data.images, torch.tensor(class_indices)[data.labels], classes, names)


def _choose_preprocessing(spec: ModelSpec, size: int | None, small_side: int | None) -> Preprocessing:
    """Return the first of: the stored preprocessing, `--size`, the small images' own side, and that for photos."""
    if spec.preprocessing and size in (None, spec.preprocessing.size):
        return spec.preprocessing
    config = backbones.get_pretrained_config(spec.backbone)
    if small_side:
        patch_embedding = getattr(spec.backbone, "patch_embed", None) if config.get("fixed_input_size") else None
        size = size or (getattr(patch_embedding, "img_size", None) or [small_side])[0]
    if size and (small_side or not config):
        return Preprocessing(size, size)
    return backbones.get_preprocessing(spec.backbone, size)


def _match_classes(listing: listings.Listing, spec: ModelSpec, size: int) -> tuple[list[int], tuple[str, ...]]:
    output_count = external.count_outputs(spec.model, size, spec.device)
    if spec.classes and output_count != len(spec.classes):
        raise UserError(
            f"The model has {output_count} outputs, and `classes` or --classes has {len(spec.classes)} names."
        )
    labels, classes = listings.match_classes(listing, spec.classes or output_count)
    if not spec.classes:
        log_message(
            f"The model has no class names. Assumed output order: {', '.join(classes)}. --classes overrides it."
        )
    return labels, classes


def prepare_model(spec: ModelSpec, data: LabelledDataset, threat: Threat | None) -> tuple[Model, list[str]]:
    """Return the model as the attacks call it, and warnings about its behaviour on a sample of `data`."""
    if isinstance(spec.model, FrozenView | OnnxModel):
        return spec.model, []
    sample = data.images.sample(_PROBED_IMAGES)
    images = sample.batch(torch.arange(len(sample)), spec.device)
    model = external.wrap_module(spec.model, images)
    warnings = masking.check_logits(model, images)
    if model.is_grayscale and threat and threat.norm == "l2":
        warnings.append(
            f"The model takes 1 channel, and eps={threat.eps:.4g} is an L2 distance between RGB images. It allows a "
            f"distance of at most {external.LUMA_L2_GAIN * threat.eps:.4g} between the model's grayscale inputs."
        )
    if type(spec.model).__module__.startswith(("timm.models.", "torchvision.models.")):
        warnings.append(
            "The model is a timm or torchvision network that receives pixels in [0, 1]. If it was trained on "
            "normalised images, return nn.Sequential(Normalize(mean, std), network)."
        )
    return model, warnings
