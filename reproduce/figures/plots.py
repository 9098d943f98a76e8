"""One function for each kind of figure. `definitions.py` says which figure uses which."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import StatisticsError, correlation, fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reproduce.experiment import Experiment
from reproduce.figures.definitions import Series
from reproduce.figures.style import (
    BLUE,
    COLOURS,
    DASHES,
    GREEN,
    VERMILION,
    create_panels,
    scatter,
    scatter_classes,
)
from reproduce.tables.grid import AUDIT_NAMES

_SAMPLE_CLASS_COUNT = 8


def _get_result(experiment: Experiment, series: Series, job_name: str) -> dict[str, Any]:
    return experiment.plan.get_result(series.jobs[0][job_name])


def _read_curve(experiment: Experiment, series: Series, name: str) -> tuple[list[float], list[float]]:
    """Return the epochs and the values of a logged scalar, which are empty if the row does not log it."""
    job = series.models[0].job
    rows = [row for row in experiment.plan.store.read_history(job.key) if name in row]
    return [row["step"] / _get_schedule(series)["steps_per_epoch"] for row in rows], [row[name] for row in rows]


def _get_schedule(series: Series) -> dict[str, Any]:
    return dict(series.models[0].job.description["settings"]["schedule"])


def _compute_mean_accuracy(experiment: Experiment, series: Series, job_name: str, score_name: str) -> float:
    return fmean(experiment.plan.get_result(jobs[job_name])["scores"][score_name]["accuracy"] for jobs in series.jobs)


def _plot_accuracy_curves(axes: Axes, experiment: Experiment, series: Series) -> None:
    axes.plot(*_read_curve(experiment, series, "target/clean"), "o-", color=BLUE, markersize=4, label="clean")
    axes.plot(
        *_read_curve(experiment, series, "target/robust"), "s--", color=VERMILION, markersize=4, label="under PGD-20"
    )
    attack = series.models[0].settings.evaluation.audit_attack
    accuracy, label = _compute_mean_accuracy(experiment, series, "audit", attack), f"under {AUDIT_NAMES[attack]}"
    axes.plot([_get_schedule(series)["epochs"]], [accuracy], "^", color=GREEN, label=label)
    axes.set(xlabel="Epoch", ylabel="Target accuracy (%)", ylim=(-2, 102))


def plot_curves_and_features(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    for (top, bottom), series in zip(create_panels(figure, 2, len(all_series)).T, all_series, strict=True):
        _plot_accuracy_curves(top, experiment, series)
        top.set_title(series.display_name)
        groups = _get_result(experiment, series, "projection")["groups"]
        scatter(bottom, groups["other"], marker="s", facecolors="none", edgecolors=GREEN, label="source")
        scatter(bottom, groups["clean"], color=BLUE, label="target")
        scatter(bottom, groups["adversarial"], marker="x", color=VERMILION, label="target, adversarial")


def _iterate_analyses(
    figure: Figure, experiment: Experiment, all_series: list[Series]
) -> Iterator[tuple[Axes, dict[str, Any]]]:
    """Yield a panel for each row, and the QUAPL analysis of its model."""
    for axes, series in zip(create_panels(figure, 1, len(all_series), 4.2).flat, all_series, strict=True):
        axes.set_title(series.display_name)
        yield axes, _get_result(experiment, series, "quapl")


def plot_quality_and_quantity(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    for axes, result in _iterate_analyses(figure, experiment, all_series):
        quality, quantity = np.array(result["quality"][0]), np.array(result["quantity"][0])
        thresholds, best = np.arange(len(quality)) / len(quality), result["source_thresholds"][0]
        axes.plot(thresholds, quantity, "--", color=BLUE, label="quantity")
        axes.plot(thresholds, quality, "-.", color=GREEN, label="quality")
        axes.plot(thresholds, quality * quantity, color=VERMILION, label="score Q")
        axes.axvline(best, color="gray", linestyle=":", label="selected")
        axes.set(xlabel=f"Pseudo-label threshold (selected: {best:.2f})", ylabel="Value on the source's test split")


def plot_scores(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    for axes, result in _iterate_analyses(figure, experiment, all_series):
        for label, curve in enumerate(np.array(result["quality"]) * np.array(result["quantity"])):
            colour, name = COLOURS[label % len(COLOURS)], f"class {result['classes'][label]}"
            thresholds, selected = np.arange(len(curve)) / len(curve), result["source_thresholds"][label]
            axes.plot(thresholds, curve, DASHES[label // len(COLOURS)], color=colour, label=name)
            axes.plot(selected, curve.max(), "o", color=colour, markersize=5, label=f"_{name}, selected")
        axes.set(xlabel="Pseudo-label threshold (dots: the one selected)", ylabel="Quality-quantity score Q")


def plot_three_classes(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    rows = 2 if len(all_series) > 2 and len(all_series) % 2 == 0 else 1
    for axes, series in zip(create_panels(figure, rows, len(all_series) // rows).flat, all_series, strict=True):
        groups = _get_result(experiment, series, "projection")["groups"]
        labels = sorted(set(groups["clean"]["labels"]))
        for label, colour in zip(labels, COLOURS, strict=False):
            scatter(
                axes, groups["other"], label, marker="s", facecolors="none", edgecolors=colour, label=f"source {label}"
            )
            scatter(axes, groups["clean"], label, color=colour, s=6, label=f"target {label}")
        scatter(axes, groups["adversarial"], labels[0], marker="^", color="black", label=f"adversarial {labels[0]}")
        axes.set_title(series.display_name)


def plot_switch(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    terms = {"loss/total": "total loss", "loss/sal": "SAL", "loss/kl": "KL term"}
    for (left, right), series in zip(create_panels(figure, len(all_series), 2), all_series, strict=True):
        for (name, label), colour, dashes in zip(terms.items(), ("black", GREEN, COLOURS[3]), DASHES, strict=False):
            if (curve := _read_curve(experiment, series, name))[0]:
                left.plot(*curve, dashes, color=colour, label=label)
        left.set(xlabel="Epoch", ylabel="Training loss")
        _plot_accuracy_curves(right, experiment, series)
        for axes in (left, right):
            axes.set_title(series.display_name)
            if sal := series.models[0].job.description["settings"].get("sal"):
                epoch = sal["switch_at"] * _get_schedule(series)["epochs"]
                axes.axvline(epoch, color="gray", linestyle=":", label="switch")


def plot_clean_and_adversarial(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    for panels, series in zip(create_panels(figure, len(all_series), 2, 4), all_series, strict=True):
        for axes, group in zip(panels, ("clean", "adversarial"), strict=True):
            scatter_classes(axes, _get_result(experiment, series, "projection"), group)
            axes.set_title(f"{series.display_name}: {group} source images")


def _plot_features(figure: Figure, experiment: Experiment, all_series: list[Series], group: str) -> None:
    for axes, series in zip(create_panels(figure, 1, len(all_series), 4).flat, all_series, strict=True):
        scatter_classes(axes, _get_result(experiment, series, "projection"), group)
        axes.set_title(series.display_name)


def plot_thresholds(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    grid = create_panels(figure, len(all_series), 1, 2.8)
    for axes, series in zip(grid.flat, all_series, strict=True):
        result = _get_result(experiment, series, "quapl")
        source, target = np.array(result["source_thresholds"]), np.array(result["target_thresholds"])
        order = source.argsort(kind="stable")
        names = [result["classes"][label] for label in order]
        axes.plot(names, source[order], "o-", color=BLUE, label="on the source")
        axes.plot(names, target[order], "s--", color=VERMILION, label="on the target (oracle)")
        axes.tick_params("x", labelrotation=90 if max(map(len, names)) > 2 else 0, labelsize=8)
        try:
            agreement = f"Pearson r = {correlation(source.tolist(), target.tolist()):.2f}"
        except StatisticsError:
            agreement = "no correlation is defined"
        axes.set(title=f"{series.display_name} on {series.task}: {agreement}", xlabel="Class", ylabel="Threshold")


def _plot_grid(axes: Axes, experiment: Experiment, line: list[Series], ticks: list[str], xlabel: str) -> None:
    """Plot mean accuracy against a setting. A row that is no point of the grid is drawn as a horizontal line."""
    settings, grid = line[0].models[0].settings.evaluation, [series for series in line if series.is_grid_point]
    scores = [("evaluation", "clean"), ("evaluation", f"pgd-{settings.steps}"), ("audit", settings.audit_attack)]
    ticks = ticks or ["-"]
    rows = [grid] * bool(grid) + [[series] * len(ticks) for series in line if not series.is_grid_point]
    for index, points in enumerate(rows):
        for (job_name, score), dashes, marker in zip(scores, DASHES, "os^", strict=False):
            values = [_compute_mean_accuracy(experiment, series, job_name, score) for series in points]
            label = f"{points[0].display_name}: {score if score == 'clean' else score.upper()}" + ", on a sample" * (
                job_name == "audit"
            )
            axes.plot(ticks, values, marker + dashes, color=COLOURS[index % len(COLOURS)], label=label)
    axes.set(title=line[0].task, xlabel=xlabel, ylabel="Target accuracy (%)")


def _group_by_task(all_series: list[Series]) -> list[list[Series]]:
    return [
        [series for series in all_series if series.task == task] for task in dict.fromkeys(s.task for s in all_series)
    ]


def plot_relabelling(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    lines, xlabel = _group_by_task(all_series), "Epochs between selections"
    for (top, bottom), line in zip(create_panels(figure, 2, len(lines)).T, lines, strict=True):
        grid = [series for series in line if series.is_grid_point]
        ticks = [
            f"{fraction * _get_schedule(series)['epochs']:.3g}"
            if (fraction := series.models[0].settings.ucat.relabel_every)
            else "twice only"
            for series in grid
        ]
        _plot_grid(top, experiment, line, ticks, xlabel)
        seconds = [
            fmean(experiment.plan.get_result(model.job)["pseudo_labels/seconds"] for model in s.models) for s in grid
        ]
        bottom.bar(ticks, seconds, color="gray", label="_seconds")
        bottom.set(xlabel=xlabel, ylabel="Time spent selecting (s)")


def plot_margins(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    lines = _group_by_task(all_series)
    for axes, line in zip(create_panels(figure, 1, len(lines)).flat, lines, strict=True):
        ticks = [f"{series.models[0].settings.ucat.margin:g}" for series in line if series.is_grid_point]
        _plot_grid(axes, experiment, line, ticks, "Margin m")


def plot_samples(figure: Figure, experiment: Experiment, all_series: list[Series]) -> None:
    """Plot one image of each of up to eight classes, in every domain of the benchmark."""
    from robustcore.data import cache, catalog, prepare

    task = next(iter(experiment.tasks_used))
    domains = catalog.get_benchmark(task.partition("/")[0]).values()
    size = experiment.resolve_settings(task).get_networks()[experiment.protocol_name].size
    prepare.ensure_prepared([(domain, size) for domain in domains], experiment.data_paths)
    classes = next(iter(domains)).classes
    labels = np.unique(np.linspace(0, len(classes) - 1, _SAMPLE_CLASS_COUNT).round().astype(int))
    figure.set_size_inches(1.4 * len(labels), 1.4 * len(domains) + 0.8)
    for row, domain in zip(figure.subplots(len(domains), len(labels)), domains, strict=True):
        prepared = cache.read_domain(experiment.data_paths.get_prepared_directory(domain, size))
        for axes, label in zip(row, labels, strict=True):
            axes.imshow(prepared.pixels[np.flatnonzero(prepared.labels == label)[:1]][0], cmap="gray", vmin=0, vmax=255)
            axes.set(xticks=[], yticks=[])
            if axes.get_subplotspec().is_last_row():
                axes.set_xlabel(classes[label])
        row[0].set_ylabel(domain.name)


PLOTS: dict[str, Callable[[Figure, Experiment, list[Series]], None]] = {
    "adversarial_features": partial(_plot_features, group="adversarial"),
    "clean_and_adversarial": plot_clean_and_adversarial,
    "clean_features": partial(_plot_features, group="clean"),
    "curves_and_features": plot_curves_and_features,
    "margins": plot_margins,
    "quality_and_quantity": plot_quality_and_quantity,
    "relabelling": plot_relabelling,
    "samples": plot_samples,
    "scores": plot_scores,
    "switch": plot_switch,
    "three_classes": plot_three_classes,
    "thresholds": plot_thresholds,
}
