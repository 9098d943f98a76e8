"""The commands as Python functions. docs/extending.md describes them.

Progress goes to standard error. Invalid input raises `UserError`, and a run that does not finish raises `Unfinished`.
The functions do not depend on the caller's grad mode or autocast, and restore the random state, the thread count and
the backend flags. Importing this package does not import torch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING, Any

from reproduce.api import arguments, tables
from reproduce.api.arguments import AnyPath
from reproduce.api.tables import *  # noqa: F403
from reproduce.jobs.outcome import Unfinished
from robustcore import load_model
from robustcore.errors import UserError
from robustcore.runtime.terminal import log_progress

if TYPE_CHECKING:
    from torch import nn

    from reproduce.adapt.prediction import MarkedPrediction, Prediction

__all__ = ["Unfinished", "UserError", "adapt", "evaluate", "export_onnx", "import_workdir", "load_model", "predict"]
__all__ += tables.__all__

ClassNames = Sequence[str] | Mapping[int, str] | Mapping[str, int] | AnyPath


def adapt(
    target: AnyPath,
    out: AnyPath,
    *,
    source: AnyPath | None = None,
    source_model: AnyPath | None = None,
    architecture: str | None = None,
    classes: ClassNames | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    test: AnyPath | None = None,
    method: AnyPath = "tuned",
    backbone: str | None = None,
    size: int | None = None,
    eps: float | str | None = None,
    norm: str | None = None,
    until: str | None = None,
    labels: AnyPath | None = None,
    profile: str | None = None,
    settings: Mapping[str, Any] | None = None,
    workdir: AnyPath | None = None,
    device: str = "auto",
    overwrite: bool = False,
    dry_run: bool = False,
    yes: bool = False,
) -> dict[str, Any]:
    """Train a robust model for the images under `target`, write it to `out`, and return the report.

    A run that is estimated at more than a day raises `UserError` unless `yes` is true. `dry_run` returns the plan.
    """
    from reproduce.adapt import adaptation
    from reproduce.adapt.class_names import parse_class_names
    from reproduce.adapt.inputs import AdaptOptions
    from reproduce.adapt.source_model import StateDictOptions
    from reproduce.jobs.launch import ExecutorOptions
    from reproduce.settings.params import Params

    state_dict_options = StateDictOptions(
        architecture,
        None if classes is None else parse_class_names(classes, "classes"),
        arguments.join_with_commas(mean),
        arguments.join_with_commas(std),
    )
    options = AdaptOptions(
        arguments.to_path(target),
        arguments.to_optional_path(source),
        arguments.to_optional_path(source_model),
        state_dict_options,
        arguments.to_optional_path(test),
        str(method),
        backbone,
        arguments.to_integer(size, "size", minimum=16, maximum=1024),
        arguments.to_builtin(eps),
        norm=norm,
        until=until,
        labels=arguments.to_optional_path(labels),
    )
    params = Params(None, arguments.format_assignments(settings), [str(method)])
    executor_options = ExecutorOptions(device, yes=yes, unattended=True)
    output_directory, work_directory = arguments.to_path(out), arguments.resolve_workdir(workdir)
    with _isolate_caller():
        return adaptation.adapt(
            options, output_directory, params, profile, work_directory, executor_options, overwrite, dry_run
        )


def predict(
    model: AnyPath, *paths: AnyPath, device: str = "auto", reference: AnyPath | None = None
) -> Iterator[Prediction | MarkedPrediction]:
    """Return an iterator over the `path`, `label` and `confidence` of each image at or under `paths`.

    With `reference` images, each item also has `unfamiliar`.
    """
    from reproduce.adapt import prediction
    from robustcore.runtime.devices import choose_device
    from robustcore.runtime.isolation import isolate_torch_state

    image_paths = [arguments.to_path(path) for group in paths for path in arguments.to_list(group)]
    with _isolate_caller():
        chosen_device = choose_device(device)
        reference_path = arguments.to_optional_path(reference)
        predictions = prediction.predict(arguments.to_path(model), image_paths, device, reference_path)

    def compute_next() -> Prediction | MarkedPrediction | None:
        with isolate_torch_state(chosen_device):  # The caller's own state applies between two items.
            return next(predictions, None)

    return iter(compute_next, None)


def evaluate(
    model: AnyPath | nn.Module,
    images: AnyPath,
    *,
    attacks: Sequence[str] | None = None,
    eps: float | str | None = None,
    step_size: float | str | None = None,
    norm: str | None = None,
    targeted: bool = False,
    certify: bool = False,
    per_image: AnyPath | None = None,
    curve: Sequence[float | str] | None = None,
    limit: int | None = None,
    size: int | None = None,
    batch_size: int | None = None,
    classes: ClassNames | None = None,
    data: AnyPath | None = None,
    workdir: AnyPath | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Return the clean and robust accuracy on labelled images, as `reproduce evaluate --json` prints it.

    `model` is a model file, an exported ONNX file, `file.py:function`, or a module, of which a copy is evaluated.
    """
    from reproduce.adapt.evaluation import EvaluationOptions, compute_evaluation
    from robustcore.data.paths import DataPaths

    options = EvaluationOptions(
        attacks=arguments.to_list(attacks),
        eps=arguments.to_builtin(eps),
        step_size=arguments.to_builtin(step_size),
        targeted=bool(targeted),
        curve=arguments.join_with_commas(curve),
        limit=arguments.to_integer(limit, "limit", minimum=1),
        size=arguments.to_integer(size, "size", minimum=2, maximum=1024),
        batch_size=arguments.to_integer(batch_size, "batch_size", minimum=1),
        classes=classes,
        norm=norm,
        certify=bool(certify),
        per_image=arguments.to_optional_path(per_image),
    )
    data_paths = DataPaths(arguments.resolve_workdir(workdir), arguments.resolve_data_directory(data))
    model_or_name = str(arguments.to_path(model)) if isinstance(model, str | PathLike) else model
    with _isolate_caller():
        return compute_evaluation(model_or_name, str(arguments.to_path(images)), options, data_paths, device)


def export_onnx(model: AnyPath, path: AnyPath) -> None:
    """Write the model file `model` to `path` as ONNX."""
    from reproduce.adapt import export

    export.export_onnx(arguments.to_path(model), arguments.to_path(path))


def import_workdir(source: AnyPath, *, workdir: AnyPath | None = None) -> dict[str, Any]:
    """Add the finished jobs of the work directory `source`, and return what `reproduce import --json` prints."""
    from reproduce.jobs import merge

    return merge.import_workdir(arguments.to_path(source), arguments.resolve_workdir(workdir))


@contextmanager
def _isolate_caller() -> Iterator[None]:
    """Isolate the work on the host. A job or an evaluation also isolates the state of its own device."""
    import torch

    from robustcore.runtime.isolation import isolate_torch_state

    with isolate_torch_state(torch.device("cpu")), log_progress():
        yield
