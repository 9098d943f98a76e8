"""The options of `evaluate`, `predict` and `export`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from reproduce.cli.options import WORKDIR, AsJson, Device, ModelFile, RawData, Workdir


def evaluate(
    model: Annotated[str, typer.Argument(help="A model.safetensors, an exported .onnx file, or file.py:function.")],
    images: Annotated[
        str, typer.Argument(metavar="DATA", help="A directory of class directories, a list file, or office31:W.")
    ],
    attack: Annotated[
        list[str] | None,
        typer.Option(help="pgd-N, bim-N, cw-N, fab-N, apgd, square, autoattack or none. Default: pgd-20 and apgd."),
    ] = None,
    norm: Annotated[str | None, typer.Option(help="linf or l2. Default: the model's training norm, or linf.")] = None,
    eps: Annotated[str | None, typer.Option(help="Such as 8/255. Default: the model's training epsilon.")] = None,
    step_size: Annotated[
        str | None, typer.Option(help="Of PGD, BIM and CW. Default: as in training, or eps/4.")
    ] = None,
    targeted: Annotated[bool, typer.Option("--targeted", help="Assign each class a random target class.")] = False,
    curve: Annotated[str | None, typer.Option(help="Also score at these epsilons, such as 2/255,4/255.")] = None,
    certify: Annotated[bool, typer.Option("--certify", help="Also prove robustness, with interval bounds.")] = False,
    per_image: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write each image's verdicts.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score a fixed sample of this size.")] = None,
    size: Annotated[int | None, typer.Option(min=2, max=1024, help="The input size of a file.py:function.")] = None,
    classes: Annotated[
        str | None,
        typer.Option(help="The model's class names in output order: cat,dog or a file with one on each line."),
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: by the image size.")] = None,
    data: RawData = None,
    workdir: Workdir = WORKDIR,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Clean, robust and certified accuracy of any model, with a check for gradient masking."""
    from reproduce.adapt.evaluation import EvaluationOptions
    from reproduce.commands import evaluate as command
    from robustcore.data.paths import DataPaths

    options = EvaluationOptions(
        attack, eps, step_size, targeted, curve, limit, size, batch_size, classes, norm, certify, per_image
    )
    command.run(model, images, options, DataPaths(workdir, data), device, as_json)


def predict(
    model: ModelFile,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or directory trees of images.")],
    reference: Annotated[
        Path | None, typer.Option(help="Images of the known classes, such as the target. Adds the column `unfamiliar`.")
    ] = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """The class and confidence of each image, as CSV."""
    from reproduce.commands import predict as command

    command.run(model, paths, device, as_json, reference)


def export(
    model: ModelFile, onnx: Annotated[Path, typer.Option(help="The file to write.")], as_json: AsJson = False
) -> None:
    """Write a model as ONNX, with its classes, preprocessing and measured accuracies in the metadata."""
    from reproduce.adapt.export import export_onnx

    difference = export_onnx(model, onnx)
    print(json.dumps({"path": str(onnx), "largest_difference": difference}) if as_json else onnx)
