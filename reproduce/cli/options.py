"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Profile = Annotated[str, typer.Option(help="paper: the full protocol. quick: real data, small budget. demo: no data.")]
Assignments = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
ParamsFile = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="Default: ./params.yaml, else the one shipped.")
]
RawData = Annotated[
    Path | None,
    typer.Option(
        envvar="REPRODUCE_DATA", exists=True, file_okay=False, help="Searched for raw data before any download."
    ),
]
Workdir = Annotated[
    Path, typer.Option(envvar="REPRODUCE_WORKDIR", file_okay=False, help="Holds runs, prepared data and outputs.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan, and run nothing.")]
ModelFile = Annotated[Path, typer.Argument(help="A model.safetensors.")]
WORKDIR = Path("work")
