"""`reproduce report`."""

import json
import re
from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from reproduce.commands import figure
from reproduce.jobs.store import Store
from reproduce.settings.params_file import PROFILES
from reproduce.tables import claims, fill, grid, notes, render
from reproduce.tables.definitions import PAPERS
from robustcore.errors import UserError
from robustcore.runtime.files import write_text

_TEMPLATE = Path(__file__).parent.with_name("report.html")
_SIGNATURE = b"<title>robust-uda report</title>"
_SAMPLES_PER_TABLE = 3


def run(workdir: Path, source: Path | None, out: Path | None) -> dict[str, Any]:
    """Write the page, and return its path, the anchors of its sections and the verdicts on the claims."""
    out = out or workdir / "report.html"
    if out.exists() and _SIGNATURE not in out.read_bytes():
        raise UserError(f"{out} exists and is not a report of robust-uda. Move it, or choose another --out.")
    directories = [source] if source else [workdir / "tables", workdir / "figures"]
    files = [file for directory in directories for profile in PROFILES for file in (directory / profile).glob("*.json")]
    store = Store(workdir)
    sections = [section for file in files if (section := _build_section(file, store))]
    if not sections:
        raise UserError(
            f"No finished table or figure is in {source or workdir}. Make one first: reproduce table 1 --profile demo"
        )
    sections.sort(key=lambda section: section["order"])
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    results = claims.evaluate_claims({section["path"]: section["document"] for section in sections})
    write_text(out, template.render(sections=sections, gap=grid.GAP, results=results, claims=claims))
    return {
        "path": str(out),
        "sections": [section["anchor"] for section in sections],
        "claims": results,
        "markdown": render.render_claims_markdown(results),
    }


def _build_section(file: Path, store: Store) -> dict[str, Any] | None:
    try:
        document = json.loads(file.read_bytes())
        kind = "table" if "cells" in document else "figure"
        paper, profile, number = document["paper"], document["profile"], document[kind]
        keys, version = document["provenance"]["keys"], document["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is not a table or figure of robust-uda. Move it, or make it again.") from error
    if version > (fill.FORMAT_VERSION if kind == "table" else figure.FORMAT_VERSION):
        raise UserError(f"{file} was written by a newer robust-uda. Upgrade to read it.")
    if not document["finished"]:
        return None
    is_table = kind == "table"
    anchor, name = f"{profile}-{file.stem}", f"{document.get('benchmark')} comparison"
    variant = "".join(re.findall(r"-([0-9a-f]{8})$", file.stem))
    if paper:
        anchor, name = (
            "-".join(filter(None, [profile, paper, kind, str(number), variant])),
            f"{PAPERS[paper]} {kind} {number}",
        )
    return {
        "document": document,
        "order": (PROFILES.index(profile), [*PAPERS, None].index(paper), not is_table, number or 0, file.stem),
        "path": f"{profile}/{file.stem}",
        "anchor": anchor,
        "name": f"{name} ({variant})" if variant else name,
        "grid": grid.build_grid(document) if is_table else None,
        "picture": None
        if is_table and not document.get("sweep")
        else _encode_data_url(file.with_suffix(".png").read_bytes()),
        "notes": notes.list_notes(document)
        if is_table
        else filter(None, [document["note"], *notes.describe_protocols(document), notes.describe_provenance(document)]),
        "overviews": _list_overviews(document) if not paper else [],
        "changed": sorted({module for key in keys for module in store.list_changed_modules(key)}),
        "samples": _collect_samples(keys, store) if is_table else {},
    }


def _list_overviews(document: dict[str, Any]) -> list[dict[str, Any]]:
    from reproduce.figures.overview import build_overviews

    terms = notes.summarize_terms(document) if "seeds" in document else " ".join(notes.describe_protocols(document))
    return [vars(each) | {"picture": _encode_data_url(each.png), "terms": terms} for each in build_overviews(document)]


def _collect_samples(keys: list[str], store: Store) -> dict[str, str]:
    """Return the sample images of the plan's first jobs, which belong to the paper's own method."""
    paths = {key: store.get_directory(key) / "samples.png" for key in keys}
    available = [key for key, path in paths.items() if path.exists() and store.is_finished(key)]
    return {
        store.read_record(key)["name"]: _encode_data_url(paths[key].read_bytes())
        for key in available[:_SAMPLES_PER_TABLE]
    }


def _encode_data_url(png: bytes) -> str:
    return "data:image/png;base64," + b64encode(png).decode()
