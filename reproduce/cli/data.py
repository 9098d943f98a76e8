"""The options of `data`."""

from pathlib import Path
from typing import Annotated

import typer

from reproduce.cli.options import WORKDIR, AsJson, Assignments, ParamsFile, RawData, Workdir


def prepare_data(
    name: Annotated[str, typer.Argument(help="mnist, usps, mnist-m, office31, office-home, pacs, visda or weights.")],
    copies: Annotated[
        list[Path] | None, typer.Option("--from", exists=True, help="Your own copy: a directory, archive or list file.")
    ] = None,
    splits: Annotated[Path | None, typer.Option(file_okay=False, help="Write the splits here as list files.")] = None,
    profile: Annotated[str, typer.Option(help="The profile whose image sizes and weights to prepare.")] = "paper",
    assignments: Assignments = None,
    params: ParamsFile = None,
    data: RawData = None,
    workdir: Workdir = WORKDIR,
    as_json: AsJson = False,
) -> None:
    """Fetch, check and prepare a data set, or fetch the pretrained weights."""
    from reproduce.commands import data as command
    from reproduce.settings.params import Params
    from robustcore.data.paths import DataPaths

    command.run(name, copies or [], splits, profile, Params(params, assignments), DataPaths(workdir, data), as_json)
