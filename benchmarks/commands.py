"""`commands`: each command as a user calls it, on a small input and on one ten times larger. These have no peer."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich import box
from rich.table import Table

from benchmarks import subjects
from benchmarks.comparison import Options
from benchmarks.footprint import Arguments, measure_command
from reproduce.output import make_output_console
from robustcore.runtime.terminal import log_message

_IMAGES = 1000  # of 32 x 32 pixels, and a fifth as many photos


def run(options: Options, machine: str, as_json: bool) -> None:
    with TemporaryDirectory() as directory:
        cases = {}
        for name, arguments, repeatable in _commands(Path(directory), options):
            log_message(f"Timing {name}")
            runs = [measure_command(arguments, Path(directory)) for _ in range(options.rounds if repeatable else 1)]
            cases[name] = runs[-1] | {"seconds": median(each["seconds"] for each in runs)}
    if as_json:
        print(json.dumps({"ratios": {}, "cases": cases, "hardware": machine}))
        return
    table = Table("Command", "Seconds", "Estimated", "Peak GB", title=f"commands on {machine}", box=box.HORIZONTALS)
    for name, case in cases.items():
        estimate = f"{case['estimated_seconds']:.0f}" if case["estimated_seconds"] else ""
        table.add_row(name, f"{case['seconds']:.2f}", estimate, f"{case['peak_memory_gb']:.2f}")
    make_output_console().print(table)


def _commands(directory: Path, options: Options) -> Iterator[tuple[str, Arguments, bool]]:
    """Each one's name, its arguments, and whether a second call would do the same work."""
    device = ["--device", options.device]
    yield "--help", ["--help"], True
    yield "list", ["list"], True
    yield "table 3 --dry-run", ["table", 3, "--dry-run"], True
    yield "table 4 --dry-run, 12 times the jobs", ["table", 4, "--dry-run"], True
    yield "data embedded", ["data", "embedded", "--profile", "demo"], False
    if options.data:
        yield "data office31", ["data", "office31", "--data", options.data.resolve()], False
    yield "table 3, demo", (table := ["table", 3, "--profile", "demo", *device]), False
    yield "table 3, finished", table, True
    yield "report", ["report"], True
    source, model = subjects.write_patches(directory / "source", _IMAGES, 32, seed=1), "out-1/model.safetensors"
    for times in (1, 10):
        images = subjects.write_patches(directory / f"small-{times}", count := times * _IMAGES, 32)
        photos = subjects.write_patches(directory / f"photos-{times}", count // 5, 400)
        adapt = ["adapt", "--source", source, "--target", images, "--out", f"out-{times}", "--profile", "demo"]
        yield f"adapt, demo budget, {count:,} images", [*adapt, *device], False
        yield f"predict, {count:,} images", ["predict", model, images, *device], False
        yield f"predict, {count // 5:,} photos", ["predict", model, photos, *device], False
        yield f"evaluate, PGD-20, {count:,} images", ["evaluate", model, images, "--attack", "pgd-20", *device], False
    yield "export", ["export", model, "--onnx", "model.onnx"], False
