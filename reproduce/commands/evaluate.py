"""`reproduce evaluate`: run the evaluation and print its result."""

import json
from typing import Any

from rich import box
from rich.table import Table

from reproduce.adapt.evaluation import EvaluationOptions, compute_evaluation
from reproduce.output import make_output_console
from robustcore.data.paths import DataPaths
from robustcore.errors import escape_control_characters, format_count
from robustcore.runtime import distributed


def run(
    model: str, images: str, options: EvaluationOptions, data_paths: DataPaths, device_name: str, as_json: bool
) -> None:
    result = distributed.run_on_all_ranks(compute_evaluation, model, images, options, data_paths, device_name)
    print(json.dumps(result)) if as_json else _print_result(result)


def _print_result(result: dict[str, Any]) -> None:
    console = make_output_console()
    threat = f", {result['norm']} epsilon {result['eps']:.4g}" if result["norm"] else ""
    console.print(format_count(result["n"], "image") + threat + ", targeted" * result["targeted"], style="bold")
    console.print(_build_class_table(result))
    table = Table("", "Accuracy", "95% interval", "Class mean", box=box.HORIZONTALS, pad_edge=False)
    for name, interval in result["intervals"].items():
        accuracy, class_mean = (result | result["robust"])[name], result["class_means"][name]
        table.add_row(
            name.replace("_", " "), f"{accuracy:.1f}", "[{:.1f}, {:.1f}]".format(*interval), f"{class_mean:.1f}"
        )
    console.print(table)
    for point in result["curve"]:
        console.print(f"Worst case at epsilon {point['eps']:.4g}: {point['robust']:.1f}")
    for warning in result["warnings"]:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _build_class_table(result: dict[str, Any]) -> Table:
    """Return the accuracies of each class that has images."""
    columns = {name: values for name, values in result["by_class"].items() if name not in result["robust"]}
    headers = [name.replace("_", " ").capitalize() for name in columns]
    table = Table("Class", "Images", *headers, box=box.HORIZONTALS, pad_edge=False)
    for name, size, *accuracies in zip(result["classes"], result["class_sizes"], *columns.values(), strict=True):
        if size:
            table.add_row(escape_control_characters(name), f"{size:,}", *(f"{value:.1f}" for value in accuracies))
    return table
