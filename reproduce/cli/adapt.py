"""The options of `adapt`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from reproduce.cli.options import (
    WORKDIR,
    AsJson,
    Assignments,
    Device,
    DryRun,
    ParamsFile,
    Workdir,
    Yes,
)
from robustcore.errors import UserError


def adapt(
    target: Annotated[
        list[Path], typer.Option(file_okay=False, help="Any directory tree of images. No name is read as a label.")
    ],
    out: Annotated[Path, typer.Option(help="The directory for model.safetensors, its teacher and the report.")],
    source: Annotated[list[Path] | None, typer.Option(help="A directory of class directories, or a list file.")] = None,
    source_model: Annotated[
        list[Path] | None,
        typer.Option(dir_okay=False, help="In place of --source: a model.safetensors, or a state dict."),
    ] = None,
    architecture: Annotated[str | None, typer.Option(help="A state dict's name in timm or torchvision.")] = None,
    classes: Annotated[
        str | None, typer.Option(help="A state dict's classes: cat,dog or a file with one on each line.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(help="Such as 0.5,0.5,0.5. Default: the checkpoint's, or the architecture's.")
    ] = None,
    std: Annotated[str | None, typer.Option(help="As --mean.")] = None,
    test: Annotated[
        list[Path] | None, typer.Option(help="A small labelled sample of the target, excluded from training.")
    ] = None,
    labels: Annotated[
        list[Path] | None, typer.Option(help="A few labelled or corrected target images to train on.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(help="'teacher' stops with the label-free check, before the student.")
    ] = None,
    method: Annotated[str, typer.Option(help="A row id such as tuned, ucat-srdc or both, or a FILE.py.")] = "tuned",
    backbone: Annotated[str | None, typer.Option(help="convnet, lenet or a timm name. Default: by the images.")] = None,
    size: Annotated[int | None, typer.Option(min=16, max=1024, help="The input size of the model.")] = None,
    eps: Annotated[str | None, typer.Option(help="Default: 4/255 for photos, 8/255 for small images.")] = None,
    norm: Annotated[
        str | None, typer.Option(help="linf, or l2 with an --eps over all 3 channels at the input size.")
    ] = None,
    profile: Annotated[str | None, typer.Option(help="The budget. Default: paper on a GPU, quick on a CPU.")] = None,
    assignments: Assignments = None,
    params: ParamsFile = None,
    workdir: Workdir = WORKDIR,
    device: Device = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another model in OUT.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Train a robust classifier for your own unlabelled images."""
    from reproduce.adapt import adaptation, report
    from reproduce.adapt.class_names import parse_class_names
    from reproduce.adapt.inputs import AdaptOptions
    from reproduce.adapt.source_model import StateDictOptions
    from reproduce.jobs.launch import ExecutorOptions
    from reproduce.settings.params import Params

    description = StateDictOptions(architecture, parse_class_names(classes) if classes else None, mean, std)
    paths = {"--target": target, "--source": source, "--source-model": source_model, "--test": test, "--labels": labels}
    for option, values in paths.items():
        if values and len(values) > 1:
            raise UserError(f"{option} is given {len(values)} times. Give one path.")
    source_path, model_path, test_path, labels_path = (
        values[0] if values else None for values in (source, source_model, test, labels)
    )
    options = AdaptOptions(
        target[0],
        source_path,
        model_path,
        description,
        test_path,
        method,
        backbone,
        size,
        eps,
        norm,
        until,
        labels_path,
    )
    executor_options = ExecutorOptions(device, yes=yes)
    result = adaptation.adapt(
        options, out, Params(params, assignments, [method]), profile, workdir, executor_options, overwrite, dry_run
    )
    if as_json:
        print(json.dumps(result))
    elif not dry_run:
        report.print_report(result)
