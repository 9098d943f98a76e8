"""`python -m benchmarks NAME`: our speed beside a peer's. docs/performance.md has the figures."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from benchmarks import attacks, commands, comparison, data, later, operators, step
from reproduce.cli.options import WORKDIR, AsJson, Device, Workdir
from reproduce.output import make_output_console
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.runtime import devices
from robustcore.runtime.terminal import log_message

COMPARISONS = {
    "step": step.iterate_comparisons,
    "later": later.iterate_comparisons,
    "evaluate": attacks.iterate_pgd_comparisons,
    "autoattack": attacks.iterate_autoattack_comparisons,
    "attacks": attacks.iterate_other_comparisons,
    "data": data.iterate_comparisons,
}


def main(
    name: Annotated[str, typer.Argument(help=f"{', '.join(COMPARISONS)} or commands.")],
    case: Annotated[list[str] | None, typer.Option(help="Only this case, and those that share its peer.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=40, help="Timed rounds of each side.")] = 3,
    model: Annotated[Path | None, typer.Option(exists=True, help="To attack, in place of a demo model.")] = None,
    images: Annotated[str | None, typer.Option(help="For --model, as `reproduce evaluate` takes them.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Attack so many images.")] = None,
    raw: Annotated[Path | None, typer.Option("--data", envvar="REPRODUCE_DATA", exists=True, help="Raw data.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show our time by operator, in place of the comparison.")
    ] = False,
    workdir: Workdir = WORKDIR,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Time ours and a peer alternately. The exit status is 1 if their results disagree."""
    try:
        if name not in (known := (*COMPARISONS, "commands")):
            raise make_unknown_name_error("benchmark", name, known)
        if bool(model) != bool(images):
            raise UserError("Give --model and --images together.")
        chosen = devices.choose_device(device)
        options, machine = (
            comparison.Options(str(chosen), rounds, workdir, raw, model, images, limit),
            devices.describe_device(chosen),
        )
        if name == "commands":
            commands.run(options, machine, as_json)
            return
        cases: dict[str, comparison.Result] = {}
        for each in _select_comparisons(name, case, options):
            if profile:
                print(
                    json.dumps(
                        {
                            title: operators.measure_operator_percentages(contender)
                            for title, contender in each.ours.items()
                        }
                    ),
                    flush=True,
                )
            else:
                cases |= comparison.run_comparison(each, options.rounds)
    except UserError as error:
        log_message(f"Error: {error}")
        raise typer.Exit(2) from None
    if profile:
        return
    if as_json:
        ratios = {title: round(result["ratio"], 2) for title, result in cases.items()}
        print(json.dumps({"ratios": ratios, "cases": cases, "rounds": rounds, "hardware": machine}))
    else:
        _show(f"{name} on {machine}: the median of {rounds} rounds [and their range]", cases)
    raise typer.Exit(0 if all(result["agree"] for result in cases.values()) else 1)


def _select_comparisons(
    name: str, selected: list[str] | None, options: comparison.Options
) -> Iterator[comparison.BenchmarkComparison]:
    available: list[str] = []
    for each in COMPARISONS[name](options):
        available += each.ours
        if not selected or each.ours.keys() & set(selected):
            log_message(f"Timing {', '.join(each.ours)}")
            yield each
    if missing := [title for title in selected or [] if title not in available]:
        raise make_unknown_name_error("case", missing[0], available)


def _show(title: str, cases: dict[str, Any]) -> None:
    table = Table("Case", "Ratio", "Ours", "Peer", "Results, ours / peer", title=title, box=box.HORIZONTALS)
    for name, result in cases.items():
        sides = [
            "{seconds:.3g} s [{spread[0]:.3g}, {spread[1]:.3g}]\n{peak_memory_gb:.1f} GB".format(**result[side])
            for side in ("ours", "peer")
        ]
        table.add_row(name, f"{result['ratio']:.2f}", *sides, "DISAGREE: " * (not result["agree"]) + result["evidence"])
    make_output_console().print(table)


if __name__ == "__main__":
    typer.run(main)
