"""`reproduce list`."""

import json
from pathlib import Path

from rich import box
from rich.table import Table

from reproduce.inventory import plan_everything
from reproduce.output import make_output_console
from reproduce.settings.params import Params
from reproduce.settings.params_file import PROFILES
from robustcore.data.paths import DataPaths


def run(params: Path | None, data: Path | None, workdir: Path, as_json: bool) -> None:
    entries = []
    table = Table(
        "Paper", "What", "Title", *PROFILES, box=box.HORIZONTALS, pad_edge=False, caption="finished jobs / all jobs"
    )
    for item in plan_everything(Params(params), DataPaths(workdir, data)):
        profiles = {}
        for name, plan in item.plans.items():
            # A figure of sample images has no jobs, and is finished once it is drawn.
            is_drawn = (workdir / "figures" / name / f"{item.paper}-figure-{item.number}.json").exists()
            done_count = len(plan.jobs) - len(plan.list_pending_jobs())
            is_finished = done_count == len(plan.jobs) if plan.jobs else is_drawn
            profiles[name] = {"done": done_count, "steps": len(plan.jobs), "finished": is_finished}
        states = ("done" if state["finished"] else "{done}/{steps}".format(**state) for state in profiles.values())
        table.add_row(item.paper, f"{item.kind} {item.number}", item.title, *states)
        entries.append({"paper": item.paper, item.kind: item.number, "title": item.title, "profiles": profiles})
    if as_json:
        print(json.dumps({f"{kind}s": [entry for entry in entries if kind in entry] for kind in ("table", "figure")}))
    else:
        make_output_console().print(table)
