"""`python -m benchmarks.selection`: how many points each selector of `compare --search` loses to the oracle.

All selectors choose among the same trained candidates. Accuracies are those of the validation part, so that choosing
a selector by this output does not tune on a test split.
"""

import json
from itertools import product
from statistics import fmean, stdev
from typing import Annotated, Any

import typer

from benchmarks import subjects
from benchmarks.comparison import Options
from reproduce.cli.options import WORKDIR, AsJson, Assignments, Profile, RawData, Workdir
from reproduce.cli.tables import Devices, JobCount
from reproduce.experiment import Experiment
from reproduce.jobs import launch
from reproduce.search.candidates import Search
from reproduce.search.selectors import DEFAULT_SELECTOR, ORACLE, SELECTORS
from reproduce.tables.definitions import COMPARISON_PROTOCOL


def measure_losses(experiment: Experiment, candidate_count: int, task: str, row: str, seed: int) -> dict[str, float]:
    """Return the points lost by each selector, by the first candidate, and on average by a random choice."""
    selections = {
        name: Search(candidate_count, name).add_model(experiment, task, row, seed).selection for name in SELECTORS
    }
    oracle = selections.pop(ORACLE)
    assert oracle
    if not all(selection and selection.scores for selection in (oracle, *selections.values())):
        raise SystemExit(f"The search of {row} on {task} is unfinished. Run the command again.")
    # A candidate whose training failed has no model, which counts as an accuracy of 0.
    accuracies = [oracle.scores.get(job, 0) for job in oracle.jobs]
    chosen = {name: accuracies[selection.index or 0] for name, selection in selections.items() if selection}
    chosen |= {"no search": accuracies[0], "random": fmean(oracle.scores.values())}
    return {name: max(accuracies) - accuracy for name, accuracy in chosen.items()}


def summarize_losses(losses: list[float]) -> dict[str, Any]:
    standard_error = stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else 0
    return {"mean": fmean(losses), "standard_error": standard_error, "max": max(losses), "losses": losses}


def main(
    tasks: Annotated[str, typer.Option(help="Such as digits/M:U,office31/A:W.")],
    rows: Annotated[str, typer.Option(help="Such as dart,tuned.")],
    search: Annotated[int, typer.Option(min=2, help="Candidates for each row, task and seed.")] = 5,
    profile: Profile = "demo",
    assignments: Assignments = None,
    data: RawData = None,
    workdir: Workdir = WORKDIR,
    device: Devices = "auto",
    jobs: JobCount = None,
    as_json: AsJson = False,
) -> None:
    options = Options(device, 1, workdir, data)
    experiment = subjects.create_experiment(COMPARISON_PROTOCOL, profile, assignments or [], options)
    experiment.is_strict = True
    cases = [
        (task, row, seed)
        for task, row in product(tasks.split(","), rows.split(","))
        for seed in experiment.resolve_settings(task).seeds
    ]
    for case, selector in product(cases, (DEFAULT_SELECTOR, ORACLE)):  # The label-free selectors share their jobs.
        Search(search, selector).add_model(experiment, *case)
    executor_options = launch.ExecutorOptions(device, jobs, yes=True)
    launch.execute_plan(
        experiment.plan,
        experiment.data_paths,
        executor_options,
        lambda job: experiment.resolve_settings(job.task),
        "",
        lambda: None,
    )
    losses = [measure_losses(experiment, search, *case) for case in cases]
    summaries = {name: summarize_losses([each[name] for each in losses]) for name in losses[0]}
    if as_json:
        print(json.dumps({"searches": cases, "candidates": search, "selectors": summaries}))
        return
    print(f"Points lost to the oracle in {len(cases)} searches of {search} candidates: mean ± standard error, maximum")
    for name, summary in sorted(summaries.items(), key=lambda item: item[1]["mean"]):
        print("{:12} {mean:5.1f} ± {standard_error:3.1f} {max:5.1f}".format(name, **summary))


if __name__ == "__main__":
    typer.run(main)
