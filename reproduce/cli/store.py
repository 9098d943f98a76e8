"""The options of `import` and `prune`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from reproduce.cli.options import WORKDIR, AsJson, ParamsFile, RawData, Workdir, Yes


def import_workdir(
    source: Annotated[
        Path, typer.Argument(metavar="WORKDIR", exists=True, file_okay=False, help="The work directory to read.")
    ],
    workdir: Workdir = WORKDIR,
    as_json: AsJson = False,
) -> None:
    """Verify the finished jobs of another work directory, and add them to this store. Safe to repeat."""
    from reproduce.jobs import merge

    result = merge.import_workdir(source, workdir)
    summary = ", ".join(f"{len(result[name])} {name}" for name in merge.STATUSES if result[name] or name == "imported")
    if result["outdated"]:
        summary += f". Other code produced {len(result['outdated'])} of them, which tables use with --reuse-outdated"
    print(json.dumps(result) if as_json else f"Jobs of {source}: {summary}.")
    raise typer.Exit(1 if result["damaged"] else 0)


def prune(
    unused: Annotated[bool, typer.Option("--unused", help="Also delete jobs that no table or report uses.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the jobs, and delete nothing.")] = False,
    yes: Yes = False,
    params: ParamsFile = None,
    data: RawData = None,
    workdir: Workdir = WORKDIR,
    as_json: AsJson = False,
) -> None:
    """Delete stored jobs whose code has been edited since. Lists them and asks first."""
    from reproduce.commands import prune as command

    command.prune_store(unused, dry_run, yes, params, data, workdir, as_json)
