"""Plan a table's cells: the jobs of each, and the function that reads their results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from reproduce.experiment import Experiment, PlannedModel, get_task_name
from reproduce.jobs.plan import Job
from reproduce.search.candidates import Search
from reproduce.settings.params_file import FlatSettings
from reproduce.tables.definitions import MAIN_ROWS, Table
from ucat.rows import PSEUDO_LABEL_ANALYSIS

# Maps a job's result to a value (None if it is based on no images) and its image count.
Reader = Callable[[dict[str, Any]], tuple[float | None, int]]


@dataclass(frozen=True)
class Measure:
    jobs: list[Job]  # One for each seed.
    read: Reader
    score_name: str | None = None  # The score that the cell shows, if it covers all classes.


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    metric: str
    test_set: str  # Cells with the same test set have correlated sampling errors.
    models: list[PlannedModel]
    measure: Measure
    audit: Measure | None = None

    @property
    def variant(self) -> FlatSettings:
        return self.models[0].variant

    def list_jobs(self, with_placeholders: bool = True) -> list[Job]:
        """Return the evaluations of the cell's models, and the validations of their searches."""
        jobs = [job for model in self.models if model.selection for job in model.selection.required_jobs]
        for measure in filter(None, [self.measure, self.audit]):
            pairs = zip(measure.jobs, self.models, strict=True)
            jobs += [job for job, model in pairs if with_placeholders or not model.is_placeholder]
        return jobs


def plan_cells(
    table: Table,
    experiment: Experiment,
    task_names: list[str] | None,
    variants: dict[str, list[FlatSettings]] | None = None,
    search: Search | None = None,
) -> list[Cell]:
    """Add the table's jobs to the plan, the papers' own methods first, and return its cells in the table's order.

    `variants` holds the combinations of swept values of each row.
    """
    tasks = experiment.choose_tasks(table.tasks, task_names)
    add_model = partial(search.add_model, experiment) if search else experiment.add_model
    cells: dict[str, list[Cell]] = {name: [] for name in table.rows}
    for name, row in sorted(table.rows.items(), key=lambda item: item[0] not in MAIN_ROWS):
        for variant, task in product(variants[name] if variants else [{}], tasks):
            method, label = row.method or name, name if row.set else None
            models = [
                add_model(task, method, seed, label, row.set, variant)
                for seed in experiment.resolve_settings(task).seeds
            ]
            cells[name] += _LAYOUTS[table.columns](table, experiment, name, models)
    return [cell for row_cells in cells.values() for cell in row_cells]


def _plan_task_cells(table: Table, experiment: Experiment, row: str, models: list[PlannedModel]) -> Iterator[Cell]:
    for metric in table.metrics:
        yield _plan_accuracy_cell(
            table, experiment, row, get_task_name(models[0].task), metric, models, table.rows[row].attack
        )


def _plan_class_cells(table: Table, experiment: Experiment, row: str, models: list[PlannedModel]) -> Iterator[Cell]:
    for label, name in enumerate(models[0].trial.target.classes):
        yield _plan_accuracy_cell(table, experiment, row, name, table.metrics[0], models, None, label)


def _plan_attack_cells(table: Table, experiment: Experiment, row: str, models: list[PlannedModel]) -> Iterator[Cell]:
    for attack in table.attacks:
        yield _plan_accuracy_cell(table, experiment, row, attack, "robust", models, attack)


def _plan_accuracy_cell(
    table: Table,
    experiment: Experiment,
    row: str,
    column: str,
    metric: str,
    models: list[PlannedModel],
    attack: str | None,
    label: int | None = None,
) -> Cell:
    """Plan one accuracy. Without `attack`, robust accuracy is measured under the papers' PGD."""
    settings = models[0].settings.evaluation
    limit = settings.attack_images if attack else None
    attack = attack or (f"pgd-{settings.steps}" if "robust" in table.metrics else None)
    jobs = [experiment.add_evaluation(model, attack, limit, table.target_draws) for model in models]
    test_set = models[0].trial.target.name if label is None else column

    def build_measure(jobs: list[Job], name: str) -> Measure:
        return Measure(jobs, partial(_read_accuracy, name, label), name if label is None else None)

    if metric == "clean":
        return Cell(row, column, metric, test_set, models, build_measure(jobs, "clean"))
    audit = build_measure([experiment.add_audit(model) for model in models], settings.audit_attack)
    return Cell(row, column, metric, test_set, models, build_measure(jobs, str(attack)), audit)


def _read_accuracy(name: str, label: int | None, result: dict[str, Any]) -> tuple[float | None, int]:
    score = result["scores"][name]
    return (
        (score["accuracy"], result["n"]) if label is None else (score["by_class"][label], score["class_sizes"][label])
    )


def add_pseudo_label_analysis(experiment: Experiment, model: PlannedModel) -> Job:
    trial = model.trial
    experiment.keys_read.add("ucat.pseudo_labels.bins")
    data = {
        "calibration": trial.get_held_out_split(trial.source),
        "target": trial.get_training_split(trial.target, labelled=True),
    }
    config = model.settings.ucat.pseudo_labels.copy_with(threshold="quapl")
    name = f"quapl-on-{trial.target.name}"
    return experiment.plan.add_evaluation(model.job, model.task, name, PSEUDO_LABEL_ANALYSIS, config, data)


def _plan_pseudo_label_cells(
    table: Table, experiment: Experiment, row: str, models: list[PlannedModel]
) -> Iterator[Cell]:
    metric, rule = row.split("-")
    jobs = [add_pseudo_label_analysis(experiment, model) for model in models]
    for label, name in enumerate(models[0].trial.target.classes):
        yield Cell(row, name, metric, name, models, Measure(jobs, partial(_read_selection, metric, rule, label)))


def _read_selection(metric: str, rule: str, label: int, result: dict[str, Any]) -> tuple[float | None, int]:
    """`ratio` is valid over predicted pseudo-labels of a class; `accuracy` is correct over valid ones."""
    if metric == "threshold":
        return result["source_thresholds"][label], 0
    numerator, denominator = (result["counts"][rule][name][label] for name in _COUNT_NAMES[metric])
    return 100 * numerator / denominator if denominator else None, denominator


_COUNT_NAMES = {"ratio": ("valid", "predicted"), "accuracy": ("right", "valid")}
_LAYOUTS = {
    "tasks": _plan_task_cells,
    "classes": _plan_class_cells,
    "attacks": _plan_attack_cells,
    "pseudo-labels": _plan_pseudo_label_cells,
}
