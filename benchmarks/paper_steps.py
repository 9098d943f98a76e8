"""A few steps of each method at its `paper` settings on Office-31 A:W: the losses and the peak memory.

    python -m benchmarks.paper_steps ucat|sourcefree DIR [KEY=VALUE]...

DIR holds Office-31. Every stage trains for two steps, with standard weights in place of the robust ones.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import subjects
from benchmarks.comparison import Options

BUDGETS = ["ucat.source", "ucat.target", *(f"sourcefree.{r}{d}" for r in ("", "robust_") for d in ("source", "target"))]


def main(paper: str, data: str, *assignments: str) -> None:
    short = [f"{budget}={{epochs: 1, steps_per_epoch: 2}}" for budget in BUDGETS]
    short += ["sourcefree.robust_weights=imagenet", "evaluation.curve_images=1", "ucat.switch_at=1"]
    with TemporaryDirectory() as workdir:
        options = Options("auto", 1, Path(workdir), Path(data))
        planned = subjects.create_experiment(paper, "paper", [*short, *assignments], options)
        planned.add_model("office31/A:W", "ucat-srdc" if paper == "ucat" else "both", seed=0)
        subjects.execute_experiment(planned, options.device)
        plan = planned.plan
        for job in plan.jobs.values():
            record, history = plan.store.read_record(job.key), plan.store.read_history(job.key)
            losses = ", ".join(f"{row['loss/total']:.2f}" for row in history)
            print(f"{job.name}: losses {losses} in {record['precision']}, peak so far {record['peak_memory_gb']} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
