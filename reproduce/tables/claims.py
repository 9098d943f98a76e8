"""Test the papers' claims in claims.yaml on the JSON documents of tables. Needs no store."""

import math
from collections import Counter
from pathlib import Path
from statistics import fmean

from reproduce.experiment import get_task_name
from reproduce.settings.strict_yaml import read_yaml
from reproduce.tables.grid import AUDIT_NAMES, Grid
from reproduce.tables.terms import Json
from robustcore.config import Config
from robustcore.evaluation import intervals

PUBLISHED = "published"
METHOD_NOTE = (
    "A difference is in points, with its 95% interval over test images and seeds. A claim is confirmed if the "
    "interval lies above its margin and contradicted if it lies below. Two models trained with one seed leave it "
    "undecided, because the variation between seeds is unknown. The intervals are not corrected for multiple tests."
)


class Claim(Config):
    id: str
    text: str
    paper: str
    tables: tuple[int, ...]
    pairs: tuple[tuple[str, str], ...]
    metrics: tuple[str, ...] = ("robust",)
    margin: float = 0


def load_claims() -> list[Claim]:
    return [Claim(**entry) for entry in read_yaml(Path(__file__).with_name("claims.yaml"))]


def evaluate_claims(documents: dict[str, Json]) -> list[Json]:
    """Return each claim with one result for each table that tests it. `documents` are keyed by `PROFILE/NAME`."""
    claims = []
    for claim in load_claims():
        results = []
        for name, document in documents.items():
            is_relevant = document["paper"] == claim.paper and document.get("table") in claim.tables
            if is_relevant and (comparisons := _list_comparisons(claim, document)):
                verdicts = {comparison["verdict"] for comparison in comparisons}
                verdict = next(each for each in ("contradicted", "undecided", "confirmed") if each in verdicts)
                results.append({"table": name, "verdict": verdict, "comparisons": comparisons})
        claims.append({"id": claim.id, "text": claim.text, "margin": claim.margin, "results": results})
    return claims


def _list_comparisons(claim: Claim, document: Json) -> list[Json]:
    tasks = set(map(get_task_name, document["tasks"]))
    cells = {
        (cell["row"], cell["column"], cell["metric"]): cell
        for cell in document["cells"]
        if cell["column"] in tasks and cell["metric"] in claim.metrics and not cell.get("sweep")
    }
    comparisons = []
    for row, baseline in claim.pairs:
        for (name, task, metric), cell in cells.items():
            other = cells.get((baseline, task, metric))
            if name == row and (other or (baseline == PUBLISHED and cell["published"] is not None)):
                comparison = {"task": task, "metric": metric, "row": row, "baseline": baseline}
                comparisons.append(comparison | _compare_cells(cell, other, claim.margin))
    return comparisons


def _compare_cells(cell: Json, other: Json | None, margin: float) -> Json:
    """Compare `cell` with `other`, or with its published value. Their audits are compared in the same way."""
    is_one_model = other is None or cell["models"] == other["models"]
    baseline = other or {"values": [cell["published"]] * len(cell["values"]), "interval": [0, 0]}
    result = compute_difference(cell, baseline, margin, is_one_model)
    if "audit" in cell and not (other and is_one_model):
        audit = compute_difference(cell["audit"], baseline.get("audit", baseline), margin, is_one_model)
        result["audit"] = {"attack": cell["audit"]["attack"], **audit}
    return result


def compute_difference(left: Json, right: Json, margin: float, is_one_model: bool) -> Json:
    """Return the mean difference of two cells, its interval and its verdict. Both must have the same seeds."""
    differences = [a - b for a, b in zip(left["values"], right["values"], strict=True)]
    if is_paired := bool(left.get("correct") and right.get("correct") and left["n"] == right["n"]):
        left_masks, right_masks = ([int(text, 16) for text in cell["correct"]] for cell in (left, right))
        image_error = intervals.compute_paired_half_width(left_masks, right_masks, left["n"])
    else:
        image_error = math.hypot(*((cell["interval"][1] - cell["interval"][0]) / 2 for cell in (left, right)))
    mean, half_width = fmean(differences), math.hypot(image_error, intervals.compute_seed_half_width(differences))
    interval = max(-100, mean - half_width), min(100, mean + half_width)
    position = intervals.compare_with_reference(interval, -margin) if is_one_model or len(differences) > 1 else None
    return {
        "difference": round(mean, 4),
        "interval": [round(bound, 4) for bound in interval],
        "seed_count": len(differences),
        "paired": is_paired,
        "verdict": {"above": "confirmed", "below": "contradicted"}.get(position or "", "undecided"),
    }


def build_summary_grid(claims: list[Json]) -> Grid:
    rows = []
    for claim in claims:
        for result in claim["results"]:
            counts = Counter(comparison["verdict"] for comparison in result["comparisons"])
            tally = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
            rows.append([[claim["text"]], [result["table"]], [result["verdict"]], [tally]])
        rows += [] if claim["results"] else [[[claim["text"]], ["none yet"], ["undecided"], [""]]]
    return Grid(["Claim", "Table", "Verdict", "Comparisons"], rows)


def build_evidence_grid(claim: Json) -> Grid:
    rows = []
    for result in claim["results"]:
        for each in result["comparisons"]:
            audit = each.get("audit")
            texts = [result["table"], f"{each['task']} {each['metric']}", f"{each['row']} minus {each['baseline']}"]
            texts += [str(each["seed_count"]), _format_difference(each), each["verdict"]]
            texts += [
                f"{AUDIT_NAMES[audit['attack']]} {_format_difference(audit)}: {audit['verdict']}" if audit else ""
            ]
            rows.append([[text] for text in texts])
    return Grid(["Table", "Task", "Comparison", "Seeds", "Difference", "Verdict", "Under the audit"], rows)


def _format_difference(result: Json) -> str:
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(result["difference"], *result["interval"])
