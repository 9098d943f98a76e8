"""The notes below a table: its protocol, how to read its cells, and its provenance. Reads formats 1 to 4."""

from collections.abc import Callable, Iterator
from typing import Any

from reproduce.experiment import format_variant
from reproduce.jobs.estimate import format_duration
from reproduce.search.selectors import ORACLE
from reproduce.tables.grid import AUDIT_NAMES, GAP, OUTDATED, get_row_label
from reproduce.tables.terms import Json
from robustcore.errors import format_count

_AUDIT_DESCRIPTIONS = {"apgd": "APGD-CE plus APGD-T", "autoattack": "the standard version"}
_NORM_NAMES = {"linf": "L-inf", "l2": "L2"}
_PROTOCOL_FORMAT = (
    "norm {norm}, epsilon {eps:.4g}, attack step size {step_size:.4g}; backbone {backbone} at {size} pixels, "
    "initial weights {weights}; target steps {steps:,}, batch size {batch_size}"
)


def list_notes(document: Json) -> list[str]:
    cells = document["cells"]
    notes = list(describe_protocols(document))
    notes.append("Percent: the mean (± its standard deviation, with several seeds) and [the test set's 95% interval].")
    if any(cell.get("verdict") for cell in cells):
        notes.append("Below, consistent or above says where that interval lies against the paper's value.")
    if sizes := sorted({cell["audit"]["n"] for cell in cells if cell.get("audit", {}).get("n")}):
        count = str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
        attack = next(cell["audit"]["attack"] for cell in cells if "audit" in cell)
        name = AUDIT_NAMES[attack]
        is_targeted = any("targeted" in (cell.get("attack") or "") for cell in cells)
        comparison = f"{GAP} marks a cell whose own value lies outside {name}'s interval"
        notes.append(
            f"{name} is {_AUDIT_DESCRIPTIONS[attack]} on a fixed sample of {count} test images; "
            f"{'it is untargeted, and not compared with the cell' if is_targeted else comparison}."
        )
    if any(cell["oracle"] for cell in cells):
        notes.append("An oracle row reads the target's labels.")
    notes += _describe_selections(cells)
    if any(cell.get("collapsed") for cell in cells):
        notes.append(
            "A collapsed run has a clean accuracy that is not significantly above chance, or no correct prediction in "
            "most classes. It is included in the mean."
        )
    rows_by_precision: dict[str, dict[str, None]] = {}
    for cell in cells:
        for precision in cell.get("precisions", []):
            rows_by_precision.setdefault(precision, {})[cell["row"]] = None
    if len(rows_by_precision) > 1:
        parts = (f"{precision} in {', '.join(rows)}" for precision, rows in rows_by_precision.items())
        notes.append(f"This table mixes training precisions: {'; '.join(parts)}.")
    if any(cell.get("outdated") for cell in cells):
        notes.append(f"{OUTDATED} marks a result from earlier code.")
    if not document["finished"]:
        notes.append("Unfinished: the command below resumes it.")
    return [*notes, describe_provenance(document)]


def describe_protocols(document: Json) -> Iterator[str]:
    """Yield the protocol of each task, the attacks, and each row's departures from the protocol."""
    protocols = {task: _PROTOCOL_FORMAT.format(**terms) for task, terms in document.get("protocols", {}).items()}
    for text, tasks in _group_tasks(protocols).items():
        yield f"Protocol on {tasks}: {text}."
    if protocols:
        attacks = document.get("attacks") or dict.fromkeys(cell["attack"] for cell in document.get("cells", []))
        seeds = f" Seeds: {', '.join(map(str, document['seeds']))}." if "seeds" in document else ""
        yield f"Evaluation attack: {', '.join(filter(None, attacks)) or 'none'}.{seeds}"
    yield from describe_departures(document)
    yield from _describe_search(document)


def _describe_search(document: Json) -> Iterator[str]:
    if search := document.get("search"):
        yield (
            f"Search: {format_count(search['count'], 'candidate')} for each row, task and seed, selected by "
            f"{search['selector']} {'with' if search['selector'] == ORACLE else 'without'} target labels, on a "
            "validation part that they do not train on."
        )


def _describe_selections(cells: list[Json]) -> Iterator[str]:
    for cell in cells:
        for seed, selection in zip(cell["seeds"], cell.get("selections", []), strict=False):
            index, candidates = selection["selected"], selection["candidates"]
            if cell["metric"] == "robust" and index is not None:
                settings = format_variant(candidates[index]["settings"]) or "no range to search, so the only one"
                failed_count = sum(candidate["failed"] for candidate in candidates)
                failures = f" {format_count(failed_count, 'candidate')} failed to train." * bool(failed_count)
                name = f"{get_row_label(cell)} on {cell['column']}, seed {seed}"
                yield f"{name}: candidate {index} ({settings}).{failures}"


def describe_departures(document: Json) -> Iterator[str]:
    for row, by_task in document.get("departures", {}).items():
        for text, tasks in _group_tasks({task: "; ".join(items) for task, items in by_task.items()}).items():
            yield f"{row} departs from the protocol on {tasks}: {text}."


def summarize_terms(document: Json) -> str:
    """Return the norm, epsilon, attacks, backbone and seeds in one sentence, for a caption."""

    def describe_field(name: str, format_value: Callable[[Any], str] = str) -> str:
        groups = _group_tasks({task: format_value(terms[name]) for task, terms in document["protocols"].items()})
        if len(groups) == 1 or any(key.endswith(f".{name}") for key in document.get("sweep", {})):
            return ", ".join(groups)
        return ", ".join(f"{text} on {tasks}" for text, tasks in groups.items())

    seeds = document["seeds"]
    terms = (
        f"{describe_field('norm', _NORM_NAMES.__getitem__)} norm, ε = {describe_field('eps', '{:.4g}'.format)}; "
        f"attack {', '.join(document['attacks']).upper() or 'none'}; backbone {describe_field('backbone')}; "
        f"{'seeds' if len(seeds) > 1 else 'seed'} {', '.join(map(str, seeds))}."
    )
    return " ".join([terms, *_describe_search(document)])


def describe_version(document: Json) -> str:
    """Name the software that ran the document's jobs, or that wrote it if it has none."""
    provenance = document["provenance"]
    versions, commits = provenance["versions"] or [document["version"]], provenance["commits"] or [document["commit"]]
    return f"robust-uda {', '.join(versions)} at commit {', '.join(commits)}"


def _group_tasks(text_by_task: dict[str, str]) -> dict[str, str]:
    return {text: ", ".join(t for t in text_by_task if text_by_task[t] == text) for text in text_by_task.values()}


def describe_provenance(document: Json) -> str:
    provenance = document["provenance"]
    has_version = "version" in document
    software = f"with {describe_version(document)}" if has_version else f"at commit {', '.join(provenance['commits'])}"
    if not provenance["keys"]:
        return f"Made by `{document['command']}`{f' {software}' * has_version}."
    precisions = " and ".join(provenance["training_precision"])
    return (
        f"Made by `{document['command']}` {software} "
        f"on {'; '.join(provenance['hardware'])}{f', training in {precisions}' if precisions else ''}. "
        f"Its jobs took {format_duration(provenance['seconds'])} in total, "
        f"and at most {provenance['peak_memory_gb']:.1f} GB."
    )
