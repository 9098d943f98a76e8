"""Each figure as data: its tasks, its rows and the jobs that they need. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from reproduce.experiment import Experiment, PlannedModel, get_task_name
from reproduce.figures.config import ProjectionConfig
from reproduce.jobs.estimate import CURVE_ATTACK
from reproduce.jobs.plan import Job
from reproduce.settings.params_file import FlatSettings
from reproduce.tables.cells import add_pseudo_label_analysis
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.jobs import Stage

JobPlanner = Callable[[Experiment, PlannedModel], dict[str, Job]]
# A method, and a function that returns its fixed settings.
Row = tuple[str, Callable[[Experiment, str], FlatSettings] | None]

# The papers do not state their grids, so these values are our assumption.
RELABEL_FRACTIONS = (0.0125, 0.05, 0.125, 0.25, None)
MARGIN_FACTORS = (0.2, 0.5, 1, 2, 4)


@dataclass(frozen=True)
class Series:
    task: str  # Without the benchmark, such as M:U.
    row: str
    display_name: str
    is_grid_point: bool  # True if the row is one value of the setting that the figure varies.
    models: list[PlannedModel]
    jobs: list[dict[str, Job]]  # For each seed, the evaluation jobs by name.


@dataclass(frozen=True)
class Figure:
    title: str
    tasks: list[str]
    draw: str  # A key of plots.PLOTS.
    rows: dict[str, Row] = field(default_factory=dict)
    plan_jobs: JobPlanner = lambda experiment, model: {}
    all_seeds: bool = False
    note: str = ""
    has_curves: bool = False

    def plan_series(self, experiment: Experiment, tasks: list[str] | None, rows: list[str] | None) -> list[Series]:
        """Plan `rows`, which may be any registered rows, or the figure's own rows."""
        available = self.rows | _make_rows(*experiment.params.methods)
        if rows and not self.rows:
            raise UserError("This figure shows images and no models, so it takes no --rows or --method.")
        for row in rows or []:
            if row not in available:
                raise make_unknown_name_error("row of this figure", row, available)
        series = []
        for task in experiment.choose_tasks(self.tasks, tasks):
            seeds = experiment.resolve_settings(task).seeds[: None if self.all_seeds else 1]
            experiment.tasks_used[task] = None
            for row in dict.fromkeys(rows or self.rows):
                method, get_settings = available[row]
                fixed, name = (get_settings(experiment, task), f"{method}-{row}") if get_settings else (None, None)
                models = [experiment.add_model(task, method, seed, name, fixed) for seed in seeds]
                spec, jobs = (
                    experiment.params.find_method(method),
                    [self.plan_jobs(experiment, each) for each in models],
                )
                display_name = spec.display_name + " (oracle)" * spec.is_oracle
                series.append(Series(get_task_name(task), row, display_name, bool(fixed), models, jobs))
        return series

    def list_attacks(self, all_series: list[Series]) -> list[str]:
        """Return the attacks behind the figure's curves, projections and scores."""
        attacks = []
        for series in all_series:
            evaluation, jobs = series.models[0].settings.evaluation, series.jobs[0]
            attacks += [CURVE_ATTACK] * self.has_curves
            attacks += [f"pgd-{evaluation.steps}"] * ("projection" in jobs or "evaluation" in jobs)
            attacks += [evaluation.audit_attack] * ("audit" in jobs)
        return attacks


def _plan_projection(
    experiment: Experiment, model: PlannedModel, classes: tuple[int, ...] = (), on_source: bool = False
) -> dict[str, Job]:
    trial, evaluation = model.trial, model.settings.evaluation
    attack = model.protocol.attack.copy_with(name="pgd", steps=evaluation.steps)
    config = ProjectionConfig(images=evaluation.figure_images, classes=classes, attack=attack)
    data = {"attacked": trial.get_held_out_split(trial.source if on_source else trial.target)}
    data |= (
        {"other": trial.get_held_out_split(trial.source)} if not model.protocol.is_source_free and not on_source else {}
    )
    stage = Stage("figures/projection", "reproduce.figures.projection:project")
    return {"projection": experiment.plan.add_evaluation(model.job, model.task, "t-sne", stage, config, data)}


def _plan_quapl_analysis(experiment: Experiment, model: PlannedModel) -> dict[str, Job]:
    return {"quapl": add_pseudo_label_analysis(experiment, model)}


def _plan_evaluations(experiment: Experiment, model: PlannedModel) -> dict[str, Job]:
    attack = f"pgd-{model.settings.evaluation.steps}"
    return {"evaluation": experiment.add_evaluation(model, attack)} | _plan_audit(experiment, model)


def _plan_audit(experiment: Experiment, model: PlannedModel) -> dict[str, Job]:
    return {"audit": experiment.add_audit(model)}


def _fix_relabel_interval(fraction: float | None, experiment: Experiment, task: str) -> FlatSettings:
    return {"ucat.relabel_every": fraction}


def _scale_margin(factor: float, experiment: Experiment, task: str) -> FlatSettings:
    experiment.keys_read.add("ucat.margin")
    return {"ucat.margin": factor * experiment.resolve_settings(task).ucat.margin}


def _make_rows(*names: str) -> dict[str, Row]:
    return {name: (name, None) for name in names}


def _define_samples_figure(name: str, task: str) -> Figure:
    return Figure(f"Sample images of {name}", [task], "samples")


_FOUR_TASKS = ["digits/M:U", "digits/U:M", "office31/A:D", "office31/D:A"]
_CURVES_NOTE = "The curves are PGD-20 on a test sample, which training cannot read. The audit is of the last model."
_PSEUDO_LABEL_ROWS = _make_rows("no-pseudo-labels", "robust-source", "both")

FIGURES: dict[str, dict[int, Figure]] = {
    "ucat": {
        1: Figure(
            "Training curves and features under each method",
            ["office31/D:A"],
            "curves_and_features",
            _make_rows("satft-quapl-srdc", "lfat-srdc", "ucat-srdc"),
            lambda experiment, model: _plan_projection(experiment, model) | _plan_audit(experiment, model),
            note=_CURVES_NOTE,
            has_curves=True,
        ),
        3: Figure(
            "Quality, quantity and score of class 0",
            ["digits/M:U"],
            "quality_and_quantity",
            _make_rows("source"),
            _plan_quapl_analysis,
        ),
        4: Figure(
            "Features of classes 4, 5 and 9 under each method",
            ["digits/M:M-m"],
            "three_classes",
            _make_rows("satft-quapl-adda", "lfat-adda", "ucat-adda", "satft-quapl-srdc", "lfat-srdc", "ucat-srdc"),
            partial(_plan_projection, classes=(4, 5, 9)),
        ),
        5: Figure(
            "Losses and accuracies around the switch of the label generator",
            ["digits/M:U"],
            "switch",
            _make_rows("ucat-srdc"),
            _plan_audit,
            note=_CURVES_NOTE,
            has_curves=True,
        ),
        6: Figure(
            "Clean and adversarial features of source images",
            ["digits/M:U"],
            "clean_and_adversarial",
            _make_rows("source"),
            partial(_plan_projection, on_source=True),
        ),
        7: Figure(
            "The quality-quantity score of each class",
            ["digits/M:U"],
            "scores",
            _make_rows("source"),
            _plan_quapl_analysis,
        ),
        8: Figure(
            "QUAPL's thresholds on the source and on the target",
            _FOUR_TASKS,
            "thresholds",
            _make_rows("source"),
            _plan_quapl_analysis,
            note="An oracle: the target's thresholds are chosen with its labels.",
        ),
        9: Figure(
            "Selecting pseudo-labels again at intervals",
            _FOUR_TASKS,
            "relabelling",
            {
                f"every-{fraction}" if fraction else "twice": ("ucat-srdc", partial(_fix_relabel_interval, fraction))
                for fraction in RELABEL_FRACTIONS
            },
            _plan_evaluations,
            all_seeds=True,
            note="The intervals are our assumption: 1.25, 5, 12.5 and 25% of the run, after the switch.",
        ),
        10: Figure(
            "Sensitivity to the margin",
            ["digits/M:U", "office31/A:W"],
            "margins",
            {f"margin-x{factor}": ("ucat-adda", partial(_scale_margin, factor)) for factor in MARGIN_FACTORS},
            _plan_evaluations,
            all_seeds=True,
            note="The grid is our assumption: 0.2, 0.5, 1, 2 and 4 times the published margin, in both stages.",
        ),
    },
    "sourcefree": {
        1: _define_samples_figure("Office-31", "office31/A:W"),
        2: _define_samples_figure("Office-Home", "office-home/Ar:Cl"),
        3: _define_samples_figure("PACS", "pacs/A:C"),
        4: _define_samples_figure("VisDA-2017", "visda/S:R"),
        6: Figure(
            "Adversarial features by pseudo-labels",
            ["pacs/C:S"],
            "adversarial_features",
            _PSEUDO_LABEL_ROWS,
            _plan_projection,
        ),
        7: Figure(
            "Clean features by pseudo-labels", ["pacs/C:S"], "clean_features", _PSEUDO_LABEL_ROWS, _plan_projection
        ),
    },
}
