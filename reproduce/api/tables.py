"""The commands that build tables, figures and the report, as Python functions."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, TypedDict, Unpack

from reproduce.api import arguments
from reproduce.api.arguments import AnyPath
from reproduce.commands.session import Request
from reproduce.jobs.launch import ExecutorOptions
from reproduce.jobs.outcome import Unfinished
from reproduce.search.selectors import MAX_CANDIDATE_COUNT

__all__ = ["compare", "figure", "report", "table"]


class Options(TypedDict, total=False):
    """The keywords that `table`, `compare` and `figure` share. `_run_command` gives their defaults."""

    profile: str
    tasks: Sequence[str] | None
    rows: Sequence[str] | None
    seeds: Sequence[int] | None
    methods: Sequence[AnyPath]
    settings: Mapping[str, Any] | None
    sweep: Mapping[str, Sequence[Any]] | None
    params: AnyPath | None
    style: str
    title: bool
    stored: bool
    dry_run: bool
    reuse_outdated: bool
    yes: bool
    data: AnyPath | None
    workdir: AnyPath | None
    out: AnyPath | None
    device: str


def table(number: int | str, *, paper: str = "ucat", **options: Unpack[Options]) -> dict[str, Any]:
    """Train what a table needs, write its files, and return it as `reproduce table --json` prints it."""
    return _run_command({"command": "table", "subject": str(number), "paper": paper}, **options)


def figure(number: int | str, *, paper: str = "ucat", **options: Unpack[Options]) -> dict[str, Any]:
    """Train what a figure needs, draw it, and return what `reproduce figure --json` prints."""
    return _run_command({"command": "figure", "subject": str(number), "paper": paper}, **options)


def compare(
    benchmark: AnyPath,
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    backbone: str | None = None,
    search: int | None = None,
    select: str | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Train the rows under one protocol, write the files, and return what `reproduce compare --json` prints."""
    fields: dict[str, Any] = {"eps": None if eps is None else str(eps), "norm": norm, "backbone": backbone}
    fields |= {"search": arguments.to_integer(search, "search", 1, MAX_CANDIDATE_COUNT), "select": select}
    return _run_command({"command": "compare", "subject": str(benchmark), **fields}, **options)


def report(
    *, source: AnyPath | None = None, out: AnyPath | None = None, workdir: AnyPath | None = None
) -> dict[str, Any]:
    """Write the report page, and return what `reproduce report --json` prints. `source` is `--from`."""
    from reproduce.commands.report import run

    return run(arguments.resolve_workdir(workdir), arguments.to_optional_path(source), arguments.to_optional_path(out))


def _run_command(
    fields: dict[str, Any],
    *,
    profile: str = "paper",
    tasks: Sequence[str] | None = None,
    rows: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    methods: Sequence[AnyPath] = (),
    settings: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    params: AnyPath | None = None,
    style: str = "full",
    title: bool = True,
    stored: bool = False,
    dry_run: bool = False,
    reuse_outdated: bool = False,
    yes: bool = False,
    data: AnyPath | None = None,
    workdir: AnyPath | None = None,
    out: AnyPath | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    sweep_lists = arguments.format_assignments({key: arguments.to_list(each) for key, each in (sweep or {}).items()})
    request = Request(
        profile=profile,
        tasks=arguments.join_with_commas(tasks),
        rows=arguments.join_with_commas(rows),
        seeds=arguments.join_with_commas(seeds),
        methods=list(map(arguments.to_path, arguments.to_list(methods))),
        assignments=arguments.format_assignments(settings),
        sweeps=[text.replace("=[", "=", 1).removesuffix("]") for text in sweep_lists],
        params=arguments.to_optional_path(params),
        style=style,
        no_title=not title,
        stored=stored,
        dry_run=dry_run,
        reuse_outdated=reuse_outdated,
        data=arguments.resolve_data_directory(data),
        workdir=arguments.resolve_workdir(workdir),
        out=arguments.to_optional_path(out),
        executor=ExecutorOptions(device, yes=yes, unattended=True),
        **fields,
    )
    document, outcome = import_module(f"reproduce.commands.{request.command}").run(request, lambda document: None)
    if outcome.exit_status:
        raise Unfinished(outcome)
    return dict(document)
