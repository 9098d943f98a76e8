"""Build a table's JSON document from the store: means, intervals, verdicts and the audit."""

from itertools import groupby
from statistics import fmean, stdev

from reproduce.experiment import Experiment, Selection
from reproduce.jobs.plan import Job, Plan
from reproduce.search.selectors import ORACLE
from reproduce.tables import terms
from reproduce.tables.cells import Cell, Measure
from reproduce.tables.definitions import Table
from reproduce.tables.grid import format_row_label
from reproduce.tables.terms import Json
from robustcore.evaluation import intervals

FORMAT_VERSION = 4
AVERAGE = "Avg"

_MIN_CLASS_SIZE = 5  # A smaller class often has no correct prediction by chance.


def build_outline(table: Table, experiment: Experiment, cells: list[Cell]) -> Json:
    """Return the document without measured values, for a dry run."""
    entries = [_describe_cell(table, experiment, group) for group in _group_cells(table, experiment, cells)]
    return _build_document(table, experiment, cells, entries)


def build_filled_document(table: Table, experiment: Experiment, cells: list[Cell]) -> Json:
    plan, entries = experiment.plan, []
    is_finished = not plan.list_pending_jobs()  # Read first, because another command may finish a job meanwhile.
    for group in _group_cells(table, experiment, cells):
        entry = _describe_cell(table, experiment, group)
        entry |= _compute_statistics(plan, [(cell, cell.measure) for cell in group])
        has_verdict = entry["published"] is not None and entry["interval"]
        entry["verdict"] = (
            intervals.compare_with_reference(entry["interval"], entry["published"]) if has_verdict else None
        )
        if audits := [(cell, cell.audit) for cell in group if cell.audit]:
            audit: Json = {"attack": audits[0][1].jobs[0].spec.name, **_compute_statistics(plan, audits)}
            by_seed = dict(zip(entry["finished_seeds"], entry["values"], strict=True))
            values = [by_seed[seed] for seed in audit["finished_seeds"] if seed in by_seed]
            # The audit is untargeted, so it is no check on the accuracy under a targeted attack.
            mean = round(fmean(values), 4) if values and audit["interval"] and not table.target_draws else None
            has_gap = mean is not None and intervals.compare_with_reference(audit["interval"], mean) != "consistent"
            is_lower = mean is not None and round(audit["mean"], 1) < round(mean, 1)
            entry["audit"] = audit | {"gap": has_gap, "lower": is_lower}
        entries.append(entry | _describe_training(plan, group))
    document = _build_document(table, experiment, cells, entries)
    return document | {"finished": is_finished, "provenance": terms.build_provenance(experiment)}


def _describe_training(plan: Plan, group: list[Cell]) -> Json:
    """Return the files, precisions and cost of the cell's finished models, and the seeds that collapsed."""
    pairs = [pair for cell in group for pair in zip(cell.models, cell.measure.jobs, strict=True)]
    evaluated = {job: model.job for model, job in pairs if not model.is_placeholder}
    models = list(filter(plan.is_finished, dict.fromkeys(evaluated.values())))
    records = [
        [(job, plan.store.read_record(job.key)) for job in collect_lineage(model) if plan.is_finished(job)]
        for model in models
    ]
    scores = [(job.spec.seed, plan.get_result(job).get("scores")) for job in filter(plan.is_finished, evaluated)]
    seconds = [sum(record["seconds"] for _, record in lineage) for lineage in records]
    return {
        "models": [str(plan.store.get_model_path(job.key)) for job in models],
        "precisions": sorted(
            {record["precision"] for each in records for job, record in each if hasattr(job.spec.config, "schedule")}
        ),
        "training_seconds": round(fmean(seconds), 1) if seconds else None,
        "outdated": any(job.reused for cell in group for job in cell.list_jobs()),
        "collapsed": sorted({seed for seed, score in scores if score and is_collapsed(score["clean"])}),
    }


def is_collapsed(clean_score: Json) -> bool:
    """Return whether the class mean is not significantly above chance, or most classes have no correct prediction."""
    sizes = clean_score["class_sizes"]
    lower_bound, _ = intervals.compute_wilson_interval(clean_score["class_mean"], sum(sizes))
    recalls = zip(clean_score["by_class"], sizes, strict=True)
    lost_class_count = sum(recall == 0 and size >= _MIN_CLASS_SIZE for recall, size in recalls)
    return bool(lower_bound <= 100 / len(sizes) or 2 * lost_class_count > sum(map(bool, sizes)))


def collect_lineage(job: Job) -> set[Job]:
    return {job}.union(*map(collect_lineage, job.parents.values()))


def _build_document(table: Table, experiment: Experiment, cells: list[Cell], entries: list[Json]) -> Json:
    title = f"{table.name}: {table.title} ({experiment.profile} profile)"
    if experiment.profile == "demo" and not experiment.user_domains:
        title = f"Demo of {table.name if table.paper else 'a comparison'} on embedded digits "
        title += "(Hand: handwritten, Print: printed, Blend: on photos)"
    models = [(format_row_label(cell.row, cell.variant), model) for cell in cells for model in cell.models]
    specs = {name: experiment.params.find_method(row.method or name) for name, row in table.rows.items()}
    return {
        "format_version": FORMAT_VERSION,
        "paper": table.paper,
        "table": table.number,
        "benchmark": table.benchmark,
        "profile": experiment.profile,
        "title": title,
        **terms.build_terms(experiment, models, (entry["attack"] for entry in entries if entry["attack"])),
        **({"departures": {}} if table.columns == "pseudo-labels" else {}),
        "rows": {
            name: {"display_name": table.rows[name].display_name or spec.display_name, "description": spec.description}
            for name, spec in specs.items()
        },
        "cells": entries,
    }


def _group_cells(table: Table, experiment: Experiment, cells: list[Cell]) -> list[list[Cell]]:
    """Return one group for each cell, and after each row one with all its cells if the table has an average."""
    has_all_tasks = len(experiment.tasks_used) == len(experiment.choose_tasks(table.tasks, None))
    groups = []
    for _, row_cells in groupby(cells, key=lambda cell: (cell.row, cell.variant)):
        members = list(row_cells)
        groups += [[cell] for cell in members]
        if table.average and has_all_tasks and members[0].metric != "threshold":
            groups.append(members)
    return groups


def _describe_cell(table: Table, experiment: Experiment, group: list[Cell]) -> Json:
    first, row = group[0], table.rows[group[0].row]
    column = first.column if len(group) == 1 else AVERAGE
    is_comparable = experiment.profile != "demo" and first.models[0].trial.evaluate_on == "test" and not first.variant
    is_comparable = is_comparable and first.models[0].protocol.attack.norm == "linf"
    eps_values = {cell.models[0].protocol.attack.eps for cell in group}
    selections = [model.selection for model in first.models if model.selection]
    is_oracle = row.oracle or experiment.params.find_method(row.method or first.row).is_oracle
    return {
        "row": first.row,
        "sweep": first.variant,
        "column": column,
        "metric": first.metric,
        "oracle": is_oracle or any(selection.selector == ORACLE for selection in selections),
        "selections": list(map(_describe_selection, selections)),
        "extra": row.extra,
        "norm": first.models[0].protocol.attack.norm,
        "eps": eps_values.pop() if len(eps_values) == 1 else None,
        "attack": first.measure.jobs[0].spec.name if first.metric == "robust" else None,
        "backbone": first.models[0].job.spec.network.backbone,
        "seeds": [model.trial.seed for model in first.models],
        "published": table.get_published_value(first.row, column, first.metric) if is_comparable else None,
    }


def _describe_selection(selection: Selection) -> Json:
    candidates = [
        {"settings": draw, "score": selection.scores.get(job), "failed": job not in selection.required_jobs}
        for draw, job in zip(selection.draws, selection.jobs, strict=True)
    ]
    return {"selected": selection.index, "candidates": candidates}


def _compute_statistics(plan: Plan, members: list[tuple[Cell, Measure]]) -> Json:
    """Return the statistics of one cell over its finished seeds, or of the average of several cells."""
    seed_indices = [
        index
        for index in range(min(len(measure.jobs) for _, measure in members))
        if all(plan.is_finished(each.jobs[index]) and not cell.models[index].is_placeholder for cell, each in members)
    ]
    readings = [
        [measure.read(plan.get_result(measure.jobs[index])) for _, measure in members] for index in seed_indices
    ]
    first_measure = members[0][1]
    values = {
        first_measure.jobs[index]: fmean(known)
        for index, line in zip(seed_indices, readings, strict=True)
        if (known := [value for value, _ in line if value is not None])
    }
    score_name = first_measure.score_name if len(members) == 1 else None
    # A targeted attack has one entry for each draw of targets, and results of 0.3.1 have none.
    draws = [plan.get_result(job).get("verdicts", {}).get(score_name, []) for job in values]
    parts, image_count = [], 0
    for index, (cell, _) in enumerate(members):
        if counted := [line[index] for line in readings if line[index][1]]:
            mean, count = fmean(value or 0 for value, _ in counted), round(fmean(count for _, count in counted))
            parts.append((cell.test_set, mean, intervals.compute_wilson_interval(mean, count)))
            image_count += count
    return {
        "finished_seeds": [job.spec.seed for job in values],
        "values": [round(value, 4) for value in values.values()],
        "correct": [each[0] for each in draws] if draws and all(len(each) == 1 for each in draws) else None,
        "mean": round(fmean(values.values()), 4) if values else None,
        "std": round(stdev(values.values()), 4) if len(values) > 1 else None,
        "n": image_count,
        "interval": [round(bound, 4) for bound in intervals.compute_average_interval(parts)] if parts else None,
    }
