"""`make gpu-check`: every row, CUDA graphs, resume, the attacks and the benchmarks on one GPU. Needs no network.

    python -m tests.checks.gpu [--device cuda] [--output FILE] [--only CHECK]...

Each check's result is written to the output file as soon as it finishes. `--device cpu` tests the check itself.
"""

import json
import os
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer

from reproduce.jobs.provenance import describe_software
from robustcore import load_model
from robustcore.data import cache, catalog, splits
from robustcore.data.paths import DataPaths
from robustcore.evaluation.evaluator import Evaluator
from robustcore.runtime import devices
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.training.method import RunContext
from robustcore.training.step import StepRunner
from robustmethods.registry import METHODS
from tests.methods import build_method, plan_training_jobs
from tests.support import CPU, have_equal_weights, read_model_bytes, start_cli, wait_for_json

TABLE = ["table", 1, "--profile", "demo", "--tasks", "Hand:Print", "--json"]
ROWS_THAT_MUST_LEARN = ("ucat-srdc", "both", "tuned", "supervised")
MIN_ROBUST_ACCURACY = 30
ATTACK_IMAGE_COUNTS = {"pgd-20": 400, "bim-20": 400, "cw-20": 400, "fab-10": 100, "apgd": 50}
MAX_ACCURACY_DIFFERENCE = 4  # In points: rounding and random starts decide a few images.
BENCHMARK_ROUNDS = {"step": 3, "evaluate": 3, "autoattack": 1}


def check_rows(device, workdir):
    """Train every registered row through the command line, with several jobs on the device."""
    options = ["--rows", ",".join(METHODS), "--jobs", min(8, devices.get_core_count()), "--device", device]
    table = wait_for_json(start_cli(*TABLE, *options, "--workdir", workdir))
    accuracies = {cell["row"]: cell["mean"] for cell in table["cells"] if cell["metric"] == "robust"}
    assert all(accuracies[row] > MIN_ROBUST_ACCURACY for row in ROWS_THAT_MUST_LEARN), accuracies
    records = [json.loads(path.read_text()) for path in workdir.glob("store/*/record.json")]
    executions = {record["name"]: record["execution"] for record in records if record["execution"]}
    eager = {name: execution for name, execution in executions.items() if execution["mode"] != "cuda-graph"}
    assert device == CPU or not eager, eager
    return {"robust_accuracy": accuracies, "graph_job_count": len(executions) - len(eager)}


def check_graphs(device, workdir):
    """Train each job with graphs and eagerly, in both precisions. The weights must be bit-identical."""
    specs = plan_training_jobs()
    for name, spec in specs.items():
        for precision in ("bf16", "fp32"):
            graphed, eager = (build_method(spec, device, precision) for _ in range(2))
            for runner in (StepRunner(graphed), StepRunner(eager, use_graphs=False)):
                for step in range(graphed.schedule.steps):
                    runner.run(step)
            assert device == CPU or graphed.execution_info["mode"] == "cuda-graph", (name, graphed.execution_info)
            assert have_equal_weights(graphed.model, eager.model), (name, precision)
    return {"bit_identical_job_count": len(specs)}


def check_resume(device, workdir):
    """Kill a command once it has a checkpoint. Its second run must give the model of an uninterrupted command."""
    step_count = 600 if device.type == "cuda" else 40
    arguments = [
        *TABLE,
        "--rows",
        "ucat-srdc",
        "--set",
        f"ucat.target.steps_per_epoch={step_count}",
        "--device",
        device,
    ]
    uninterrupted = start_cli(*arguments, "--workdir", workdir / "uninterrupted")
    setup = "from robustcore.runtime import checkpoints; checkpoints.MIN_INTERVAL_SECONDS = 1.5"
    process = start_cli(*arguments, "--workdir", workdir / "killed", before=setup)
    while not (list(workdir.glob("killed/store/*/record.json")) and list(workdir.glob("killed/store/*/checkpoint.pt"))):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)
    process.kill()
    process.communicate()
    output, messages = start_cli(*arguments, "--workdir", workdir / "killed").communicate()
    resumed = re.search(r"Resuming .* step ([\d,]+)", messages)
    assert resumed, messages
    assert read_model_bytes(json.loads(output)) == read_model_bytes(wait_for_json(uninterrupted))
    return {"resumed_at_step": resumed[1]}


def check_attacks(device, workdir, image_counts=ATTACK_IMAGE_COUNTS):
    """Compare the default search on the device with the fp32 search on the CPU."""
    table = wait_for_json(start_cli(*TABLE, "--rows", "ucat-srdc", "--device", device, "--workdir", workdir))
    domain = catalog.get_benchmark("embedded")["Print"]
    prepared = cache.read_domain(DataPaths(workdir).get_prepared_directory(domain, 20))
    data = splits.select_split(prepared, catalog.SplitSpec(domain, "test", 20, labelled=True), CPU)
    results = {}
    for attack, image_count in image_counts.items():
        results[attack] = {}
        for name, attack_device in {"device": device, "cpu_fp32": CPU}.items():
            model = load_model(table["cells"][0]["models"][0]).to(attack_device)
            run, is_default = RunContext(0, attack_device), name == "device"
            evaluator = Evaluator(model, data.sample(image_count), run, low_precision=is_default)
            results[attack][name] = evaluator.compute_scores(
                evaluator.find_robust(attack, model.threat, evaluator.find_correct())
            )["accuracy"]
        assert abs(results[attack]["device"] - results[attack]["cpu_fp32"]) <= MAX_ACCURACY_DIFFERENCE, results
    return results


def check_benchmarks(device, workdir):
    cases = {}
    for name, round_count in BENCHMARK_ROUNDS.items():
        options = ["--rounds", str(round_count), "--device", str(device), "--workdir", str(workdir), "--json"]
        process = subprocess.run([sys.executable, "-m", "benchmarks", name, *options], stdout=subprocess.PIPE)
        cases |= {f"{name} {title}": case for title, case in json.loads(process.stdout)["cases"].items()}
    assert all(case["agree"] for case in cases.values()), json.dumps(cases)
    return cases


CHECKS = {
    "rows": check_rows,
    "graphs": check_graphs,
    "resume": check_resume,
    "attacks": check_attacks,
    "benchmarks": check_benchmarks,
}


def main(
    device: str = "cuda",
    output: Path = Path("gpu-check.json"),
    only: Annotated[list[str] | None, typer.Option()] = None,
):
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch_device = devices.choose_device(device)
    document = {"hardware": devices.describe_device(torch_device), "cuda": torch.version.cuda, **describe_software()}
    checks = document["checks"] = {}
    with TemporaryDirectory() as workdir, isolate_torch_state(torch_device):
        for name in only or CHECKS:
            start_time = time.monotonic()
            try:
                checks[name] = {"passed": True, "results": CHECKS[name](torch_device, Path(workdir))}
            except Exception as error:
                traceback.print_exc()
                checks[name] = {"passed": False, "error": str(error)}
            checks[name]["seconds"] = round(time.monotonic() - start_time)
            print(
                f"{name}: {'passed' if checks[name]['passed'] else 'FAILED'} in {checks[name]['seconds']} s", flush=True
            )
            output.write_text(json.dumps(document, indent=1) + "\n")
    print(f"Wrote {output}")
    raise typer.Exit(not all(check["passed"] for check in checks.values()))


if __name__ == "__main__":
    typer.run(main)
