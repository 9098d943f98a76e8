"""What `table`, `compare` and `figure` share: their options, output paths and the execution of their plan."""

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reproduce.experiment import Experiment
from reproduce.jobs import launch, tensorboard_links
from reproduce.jobs.outcome import Outcome
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.search.selectors import DEFAULT_SELECTOR, SELECTORS
from reproduce.settings.params import Params
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.runtime.terminal import log_message

Show = Callable[[dict[str, Any]], None]
_STYLES = ("full", "compact")


@dataclass(frozen=True)
class Request:
    """The options of `reproduce table`, `compare` and `figure`."""

    command: str
    subject: str  # The number of the table or figure, or the benchmark of a comparison.
    profile: str
    tasks: str | None
    rows: str | None
    methods: list[Path]
    assignments: list[str]
    data: Path | None
    workdir: Path
    executor: launch.ExecutorOptions
    paper: str | None = None
    seeds: str | None = None
    eps: str | None = None
    norm: str | None = None
    backbone: str | None = None
    search: int | None = None
    select: str | None = None
    sweeps: list[str] = field(default_factory=list)
    style: str = "full"
    no_title: bool = False
    stored: bool = False
    params: Path | None = None
    out: Path | None = None
    track: str | None = None
    dry_run: bool = False
    reuse_outdated: bool = False

    def __post_init__(self) -> None:
        if self.select is not None and self.select not in SELECTORS:
            raise make_unknown_name_error("selector", self.select, SELECTORS)
        if self.select and not self.search:
            raise UserError(f"--select {self.select} chooses among the candidates of a search. Add --search N.")
        if self.search:  # The recorded command names the selector, because the default may change.
            object.__setattr__(self, "select", self.select or DEFAULT_SELECTOR)
        if self.style not in _STYLES:
            raise make_unknown_name_error("style", self.style, _STYLES)
        if self.command == "figure" and (self.sweeps or self.style != "full"):
            raise UserError("--sweep and --style are options of `table` and `compare`. A sweep draws its own plot.")
        if self.track is not None and (self.command == "figure" or not re.fullmatch(r"\w[\w.-]*", self.track)):
            raise UserError("--track is for tables, and takes a name of letters, digits, dots and hyphens.")
        if self.stored and self.dry_run:
            raise UserError("--stored shows finished results and --dry-run the plan. Give one of them.")

    def create_experiment(self, protocol_name: str) -> Experiment:
        seeds = [f"seeds=[{self.seeds}]"] if self.seeds is not None else []
        params = Params(self.params, [*self.assignments, *seeds], self.methods)
        plan = Plan(Store(self.workdir), self.reuse_outdated)
        return Experiment(protocol_name, self.profile, params, DataPaths(self.workdir, self.data), plan)

    def format_command(self) -> str:
        """Return the command that gives the same result when it is run in the same directory."""
        arguments = ["reproduce", self.command, self.subject, *(["--paper", self.paper] if self.paper else [])]
        arguments += ["--profile", self.profile, *self._list_variant_arguments()]
        arguments += ["--style", self.style] * (self.style != "full") + ["--no-title"] * self.no_title
        return shlex.join(arguments + ["--reuse-outdated"] * self.reuse_outdated)

    def get_output_stem(self, directory_name: str, name: str, *identifiers: str) -> Path:
        """Return the output path without suffix. Options that change the result add their hash to `name`."""
        name = re.sub(r"[^\w-]+", "-", name)
        if variant := [*identifiers, *self._list_variant_arguments()]:
            content = json.dumps(variant).encode() + (self.params.read_bytes() if self.params else b"")
            name += f"-{hashlib.sha256(content).hexdigest()[:8]}"
        return (self.out or self.workdir / directory_name) / self.profile / name

    def _list_variant_arguments(self) -> list[str]:
        names = ("tasks", "rows", "seeds", "norm", "eps", "backbone", "search", "select", "params")
        options = [(name, getattr(self, name)) for name in names]
        options += [("method", file) for file in self.methods] + [("set", text) for text in self.assignments]
        options += [("sweep", text) for text in self.sweeps]
        return [argument for name, value in options if value is not None for argument in (f"--{name}", str(value))]


def split_names(text: str | None) -> list[str] | None:
    return [name.strip() for name in text.split(",") if name.strip()] if text else None


def check_outputs_are_replaceable(stem: Path, suffixes: Iterable[str]) -> None:
    """Refuse to replace existing files, unless the JSON file beside them is one of our documents."""
    existing = [path for suffix in suffixes if (path := stem.with_suffix(suffix)).exists()]
    try:
        is_product_file = {"format_version", "command", "provenance"} <= set(
            json.loads(stem.with_suffix(".json").read_bytes())
        )
    except (OSError, ValueError, TypeError):
        is_product_file = False
    if existing and not is_product_file:
        raise UserError(f"{existing[0]} exists and was not written by robust-uda. Move it, or choose another --out.")


def execute_experiment(
    experiment: Experiment, request: Request, stem: Path, prepare_data: Callable[[], None] = lambda: None
) -> Outcome:
    """Run the pending jobs. With --stored, run none."""
    if request.stored:
        launch.show_plan(experiment.plan)
        launch.verify_data(experiment.plan, experiment.data_paths)
        return Outcome()

    def start() -> None:
        prepare_data()
        _link_runs(experiment, stem)

    # The shipped demo is short, so it never asks for confirmation, even if a busy machine inflates its estimate.
    is_plain_demo = request.profile == "demo" and not (
        request.assignments or request.sweeps or request.search or request.params or experiment.user_domains
    )
    return launch.execute_plan(
        experiment.plan,
        experiment.data_paths,
        replace(request.executor, yes=True) if is_plain_demo else request.executor,
        lambda job: experiment.resolve_settings(job.task),
        "--profile quick, --profile demo, --tasks, --rows or --seeds",
        start,
    )


def finish_output(experiment: Experiment, outcome: Outcome, stem: Path, paths: list[Path]) -> None:
    """Protect the output's jobs from `prune --unused`, and log the failures and the written files."""
    experiment.plan.store.register_output(stem.with_suffix(".json"))
    for failure in outcome.failures:
        log_message(failure.message, "red")
    log_message(f"Wrote {', '.join(map(str, paths))}")
    _link_runs(experiment, stem)


def _link_runs(experiment: Experiment, stem: Path) -> None:
    """All variants of a table share one TensorBoard directory, so its name has no hash."""
    name = re.sub(r"-[0-9a-f]{8}$", "", stem.name)
    tensorboard_links.link_runs(experiment.plan, f"{experiment.profile}/{name}")
