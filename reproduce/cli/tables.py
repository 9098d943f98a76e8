"""The options of `table`, `compare`, `figure`, `list` and `report`."""

import json
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from reproduce.cli.options import WORKDIR, AsJson, Assignments, DryRun, ParamsFile, Profile, RawData, Workdir, Yes
from reproduce.search.selectors import DEFAULT_SELECTOR, MAX_CANDIDATE_COUNT, SELECTORS

Tasks = Annotated[str | None, typer.Option(help="Only these, such as M:U,U:M.")]
Rows = Annotated[str | None, typer.Option(help="Only these, such as ucat-srdc,both,tuned. Any registered row, or all.")]
Seeds = Annotated[str | None, typer.Option(help="Such as 0,1,2. Default: the profile's.")]
MethodFiles = Annotated[
    list[Path] | None,
    typer.Option("--method", metavar="FILE.py", exists=True, dir_okay=False, help="Add a row of your own."),
]
OutputDirectory = Annotated[Path | None, typer.Option(file_okay=False, help="Write the files to OUT/PROFILE/.")]
Devices = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, or with --jobs a list of GPUs.")]
JobCount = Annotated[int | None, typer.Option(min=1, max=1024, help="Number of jobs to run at once.")]
UseSlurm = Annotated[bool, typer.Option("--slurm", help="Submit each job to Slurm.")]
TrackName = Annotated[
    str | None, typer.Option(metavar="NAME", help="For DVC: write WORKDIR/steps/NAME/ and metrics/NAME.json.")
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option("--sweep", metavar="KEY=A,B,C", help="For tables: run each value of a setting. Repeat it for a grid."),
]
Style = Annotated[str, typer.Option(help="Of a table's LaTeX: full, or compact as in a paper.")]
NoTitle = Annotated[bool, typer.Option("--no-title", help="Omit the title of a figure or of a sweep's plot.")]
Stored = Annotated[bool, typer.Option("--stored", help="Use the finished jobs alone, and train nothing.")]
ReuseOutdated = Annotated[bool, typer.Option("--reuse-outdated", help="Keep results of edited code, and mark them.")]


def _run_request(
    context: typer.Context,
    profile: Profile = "paper",
    tasks: Tasks = None,
    rows: Rows = None,
    seeds: Seeds = None,
    methods: MethodFiles = None,
    assignments: Assignments = None,
    sweeps: Sweeps = None,
    params: ParamsFile = None,
    data: RawData = None,
    workdir: Workdir = WORKDIR,
    out: OutputDirectory = None,
    device: Devices = "auto",
    jobs: JobCount = None,
    slurm: UseSlurm = False,
    track: TrackName = None,
    style: Style = "full",
    no_title: NoTitle = False,
    stored: Stored = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    reuse_outdated: ReuseOutdated = False,
    as_json: AsJson = False,
    **command_options: Any,
) -> None:
    """Run `table`, `compare` or `figure`. The named parameters are the options that they share."""
    fields = dict(locals())
    from importlib import import_module

    from reproduce.commands.session import Request
    from reproduce.jobs.launch import ExecutorOptions
    from reproduce.tables import render

    fields = {name: value for name, value in fields.items() if name in Request.__dataclass_fields__} | command_options
    fields |= {name: fields[name] or [] for name in ("methods", "assignments", "sweeps")}
    request = Request(command=str(context.info_name), executor=ExecutorOptions(device, jobs, slurm, yes), **fields)
    show_text = _show_figure if request.command == "figure" else render.show
    show = (lambda document: print(json.dumps(document))) if as_json else show_text
    raise typer.Exit(import_module(f"reproduce.commands.{request.command}").run(request, show)[1].exit_status)


def _add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Make Typer pass the parameters of `_run_request` to the `**options` of `command`."""
    parameters = [
        parameter.replace(kind=Parameter.KEYWORD_ONLY)
        for function in (command, _run_request)
        for parameter in signature(function).parameters.values()
        if parameter.kind != Parameter.VAR_KEYWORD
    ]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command


@_add_shared_options
def table_or_figure(
    subject: Annotated[str, typer.Argument(metavar="N", help="Such as 2 or II.")],
    paper: Annotated[str, typer.Option(help="ucat or sourcefree.")] = "ucat",
    **options: Any,
) -> None:
    _run_request(subject=subject, paper=paper, **options)


@_add_shared_options
def compare(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="BENCHMARK",
            help="digits, office31, office-home, pacs, visda, embedded, or a directory of DOMAIN/CLASS/image.",
        ),
    ],
    eps: Annotated[str | None, typer.Option(help="Such as 8/255. Default: the benchmark's.")] = None,
    norm: Annotated[str | None, typer.Option(help="linf or l2, which needs --eps. Default: linf.")] = None,
    backbone: Annotated[str | None, typer.Option(help="convnet, lenet or a timm name.")] = None,
    search: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_CANDIDATE_COUNT, metavar="N", help="Train N candidates of each row, and keep one."),
    ] = None,
    select: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"For --search: {', '.join(SELECTORS)}. Default: {DEFAULT_SELECTOR}."),
    ] = None,
    **options: Any,
) -> None:
    """Train any rows under one protocol, on a listed benchmark or on your own domains."""
    _run_request(subject=subject, eps=eps, norm=norm, backbone=backbone, search=search, select=select, **options)


def _show_figure(document: dict[str, Any]) -> None:
    print("\n".join(document.get("files", [document["title"]])))


def list_everything(
    params: ParamsFile = None, data: RawData = None, workdir: Workdir = WORKDIR, as_json: AsJson = False
) -> None:
    """List every table and figure, with how many of its jobs are finished."""
    from reproduce.commands import listing

    listing.run(params, data, workdir, as_json)


def report(
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Default: WORKDIR/report.html.")] = None,
    source: Annotated[
        Path | None, typer.Option("--from", exists=True, file_okay=False, help="A directory written with --out.")
    ] = None,
    workdir: Workdir = WORKDIR,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the verdicts on the papers' claims as Markdown.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained HTML page of all finished results, with verdicts on the papers' claims."""
    from reproduce.commands import report as command

    result = command.run(workdir, source, out)
    print(json.dumps(result) if as_json else result["markdown" if markdown else "path"])
