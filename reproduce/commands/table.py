"""`reproduce table`, and the part of it that `compare` shares."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from reproduce.commands import session
from reproduce.commands.session import Request, Show, split_names
from reproduce.experiment import Experiment
from reproduce.jobs import launch
from reproduce.jobs.outcome import Outcome
from reproduce.jobs.plan import Job
from reproduce.search.candidates import Search
from reproduce.tables import fill, render, tracked
from reproduce.tables.cells import Cell
from reproduce.tables.definitions import Table, load_tables, parse_number
from reproduce.tables.grid import format_row_label
from reproduce.tables.sweep import parse_sweep, plan_swept_cells
from reproduce.tables.terms import Json
from robustcore.runtime.terminal import log_message


def run(request: Request, show: Show) -> tuple[Json, Outcome]:
    paper = str(request.paper)
    number = parse_number(request.subject, paper, "table", load_tables())
    stem = request.get_output_stem("tables", f"{paper}-{number}")
    return build_table(load_tables()[paper][number], request.create_experiment(paper), request, stem, show)


def build_table(
    table: Table,
    experiment: Experiment,
    request: Request,
    stem: Path,
    show: Show,
    prepare_data: Callable[[], None] = lambda: None,
) -> tuple[Json, Outcome]:
    """Plan and run the table's jobs, pass its document to `show`, and write its files at `stem`."""
    table = table.select_rows(split_names(request.rows), request.methods, experiment.params)
    task_names = split_names(request.tasks)
    sweep = parse_sweep(request.sweeps, experiment, experiment.choose_tasks(table.tasks, task_names)[0])
    search = Search(request.search, str(request.select)) if request.search else None
    variation: Json = {"sweep": sweep, "search": asdict(search) if search else None}

    def plan_table() -> list[Cell]:
        cells = plan_swept_cells(table, experiment, task_names, sweep, search)
        # Drop failed candidates, and the placeholders' evaluations, which only a dry run needs for its estimate.
        jobs = {job for cell in cells for job in cell.list_jobs(with_placeholders=request.dry_run)}
        required = set().union(*map(fill.collect_lineage, jobs))
        experiment.plan.jobs = {identity: job for identity, job in experiment.plan.jobs.items() if job in required}
        return cells

    cells = plan_table()
    experiment.warn_about_unused_overrides()
    if request.dry_run:
        jobs_by_row: dict[str, list[Job]] = defaultdict(list)
        for cell in cells:
            jobs_by_row[format_row_label(cell.row, cell.variant)] += cell.list_jobs()
        document = fill.build_outline(table, experiment, cells) | variation
        document |= launch.describe_plan(experiment.plan, experiment.data_paths, request.executor, jobs_by_row)
        show(document)
        return document, Outcome()
    suffixes = [*[render.SEEDS_SUFFIX, ".png", ".pdf"] * bool(sweep), *render.SUFFIXES]
    session.check_outputs_are_replaceable(stem, suffixes)
    outcome = session.execute_experiment(experiment, request, stem, prepare_data)
    # A selection adds the evaluation of its candidate to the plan.
    while (placeholder_count := _count_placeholders(cells)) and not (outcome.interrupted or request.stored):
        if _count_placeholders(cells := plan_table()) == placeholder_count:
            break
        trained_count, outcome = outcome.trained, session.execute_experiment(experiment, request, stem, prepare_data)
        outcome.trained += trained_count
    document = fill.build_filled_document(table, experiment, cells) | variation | {"name": stem.name}
    document |= {"style": request.style, "command": request.format_command(), "trained": outcome.trained}
    keeps_files = request.stored and not document["finished"] and _is_finished_table(stem.with_suffix(".json"))
    paths = [] if keeps_files else [stem.with_suffix(suffix) for suffix in suffixes]
    show(result := document | {"stored": request.stored, "files": list(map(str, paths))})
    if keeps_files:
        log_message(f"Wrote no files, because {stem.with_suffix('.json')} holds a finished table.")
        return result, outcome
    render.write_files(document, stem)
    if sweep:
        from reproduce.figures.canvas import save_plot
        from reproduce.figures.sweep import plot_sweep

        save_plot(partial(plot_sweep, document=document), document, stem, not request.no_title)
    session.finish_output(experiment, outcome, stem, paths)
    if request.track and document["finished"]:
        experiment.plan.store.export(document["provenance"]["keys"], request.track)
        method_files = {row: file for row, file in experiment.params.method_files.items() if row in table.rows}
        tracked.write_metrics(document, Path("metrics", request.track), method_files)
        tracked.link_method_files(Path("metrics", request.track), method_files.values())
    return result, outcome


def _count_placeholders(cells: list[Cell]) -> int:
    return sum(model.is_placeholder for cell in cells for model in cell.models)


def _is_finished_table(path: Path) -> bool:
    return path.exists() and bool(json.loads(path.read_bytes()).get("finished"))
