"""Render a table as LaTeX, in the full or the compact style. Both need only booktabs."""

import math
import re
from collections import defaultdict
from itertools import groupby

from reproduce.tables import notes
from reproduce.tables.grid import AUDIT_NAMES, build_grid, count_digits, get_display_name, get_row_label
from reproduce.tables.terms import Json
from robustcore.errors import format_count

COLUMNS_PER_BLOCK = 6
_MAX_COMPACT_WIDTH = 105  # Characters in \footnotesize that fit the text width of a two-column paper.
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "ε": r"$\epsilon$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "`": r"\`{}",
    "*": "{*}",  # After \\ it would be read as part of that command.
}
_GAP, _DEPARTURE, _COLLAPSED, _OUTDATED = r"$^\dagger$", r"$^\ddagger$", r"$^\circ$", r"$^\ast$"


def render_latex(document: Json) -> str:
    is_compact = document["style"] == "compact"
    caption = _escape(document["title"] + (f". {notes.summarize_terms(document)}" if is_compact else ""))
    size = r"\footnotesize" if is_compact else r"\scriptsize"
    caption = caption.replace("L-inf norm", r"$\ell_\infty$ norm").replace("L2 norm", r"$\ell_2$ norm")
    lines = [r"% Needs \usepackage{booktabs}", r"\begin{table*}", rf"\caption{{{caption}}}"]
    lines.append(r"\label{tab:" + re.sub(r"[^A-Za-z0-9-]", "-", document["name"]) + "}")
    lines += [rf"\smallskip\centering{size}\setlength{{\tabcolsep}}{{3pt}}"]
    lines += _render_compact_body(document) if is_compact else _render_full_body(document)
    return "\n".join([*lines, r"\end{table*}"]) + "\n"


def _render_tabular(alignment: str, header: list[str], body: list[str]) -> list[str]:
    begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}\par\medskip"
    return [begin, r"\toprule", *header, r"\midrule", *body, r"\bottomrule", end]


def _join_cells(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _render_full_body(document: Json) -> list[str]:
    lines = []
    for block in build_grid(document).split_columns(COLUMNS_PER_BLOCK):
        body = [
            _join_cells([r"\shortstack[l]{" + r"\\".join(map(_escape, cell)) + "}" for cell in row]) + r" \addlinespace"
            for row in block.rows
        ]
        lines += _render_tabular("l" * len(block.header), [_join_cells(list(map(_escape, block.header)))], body)
    remarks = notes.list_notes(document) + [f"Deviation: {text.rstrip('.')}." for text in document["deviations"]]
    return [*lines, r"\raggedright " + _escape(" ".join(remarks))]


def _render_compact_body(document: Json) -> list[str]:
    cells, best_cells = document["cells"], _find_best_cells(document["cells"])
    names = {get_row_label(cell): _format_row_name(document, cell) for cell in cells}
    has_several_metrics = len({(get_row_label(cell), cell["column"]) for cell in cells}) < len(cells)
    # By column, then by the heading of the metric, then by row.
    columns: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        attack = document["attacks"][0].upper() if len(document["attacks"]) == 1 else "Robust"
        metric = (attack if cell["metric"] == "robust" else "Clean") if has_several_metrics else ""
        columns[cell["column"]][metric][get_row_label(cell)] = _format_value(cell, cell in best_cells)
    lines = []
    for block in _split_by_width(columns, max(map(_estimate_width, names.values()))):
        leaves = [(column, metric) for column in block for metric in columns[column]]
        body = [
            _join_cells([name, *(columns[column][metric].get(label, "") for column, metric in leaves)])
            for label, name in names.items()
        ]
        lines += _render_tabular("l" + "c" * len(leaves), _render_header(leaves), body)
    return [*lines, _render_legend(document, bool(best_cells)) + r"\par", _render_source_line(document)]


def _render_header(leaves: list[tuple[str, str]]) -> list[str]:
    if not leaves[0][1]:
        return [_join_cells(["Method", *(_escape(column) for column, _ in leaves)])]
    spans, rules, start = [], [], 2
    for column, members in groupby(leaves, key=lambda leaf: leaf[0]):
        count = len(list(members))
        spans.append(rf"\multicolumn{{{count}}}{{c}}{{{_escape(column)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
        start += count
    return [_join_cells(["", *spans]), " ".join(rules), _join_cells(["Method", *(metric for _, metric in leaves)])]


def _split_by_width(columns: dict[str, dict[str, dict[str, str]]], name_width: int) -> list[list[str]]:
    """Return the fewest blocks of equally many columns that fit the page."""
    widths = [
        max(len(column), sum(max(map(_estimate_width, [metric, *texts.values()])) for metric, texts in metrics.items()))
        + 1.5 * len(metrics)
        for column, metrics in columns.items()
    ]
    names, max_size = list(columns), max(1, (_MAX_COMPACT_WIDTH - name_width) * len(widths) // sum(widths))
    size = math.ceil(len(names) / math.ceil(len(names) / max_size))
    return [names[start : start + size] for start in range(0, len(names), size)]


def _estimate_width(latex: str) -> int:
    return len(re.sub(r"\\[a-zA-Z]+|[{}$^\\,]", "", latex))


def _find_best_cells(cells: list[Json]) -> list[Json]:
    """Return the best cells among those of a column that share a threat and a test set and are no oracles."""
    groups = defaultdict(list)
    for cell in cells:
        if cell["mean"] is not None and not cell["oracle"]:
            groups[tuple(cell[name] for name in ("column", "metric", "norm", "eps", "attack", "n"))].append(cell)
    return [
        cell
        for group in groups.values()
        for cell in group
        if len(group) > 1 and round(cell["mean"], 1) == max(round(each["mean"], 1) for each in group)
    ]


def _format_row_name(document: Json, cell: Json) -> str:
    name = _escape(get_display_name(document, cell) + " (oracle)" * cell["oracle"])
    return name + _DEPARTURE * (get_row_label(cell) in document["departures"])


def _format_value(cell: Json, is_best: bool) -> str:
    if cell["mean"] is None:
        return "--"
    digits, audit = count_digits(cell), cell.get("audit", {})
    text = rf"\textbf{{{cell['mean']:.{digits}f}}}" if is_best else f"{cell['mean']:.{digits}f}"
    text += "" if cell["std"] is None else rf"{{\scriptsize$\pm${cell['std']:.{digits}f}}}"
    text += _COLLAPSED * bool(cell["collapsed"]) + _OUTDATED * cell["outdated"]
    if audit.get("lower"):
        text += rf" {{\scriptsize({audit['mean']:.1f}){_GAP * audit['gap']}}}"
    if len(cell["values"]) < len(cell["seeds"]):
        text += rf" {{\scriptsize[{len(cell['values'])}/{len(cell['seeds'])}]}}"
    return text


def _render_legend(document: Json, has_best: bool) -> str:
    cells = document["cells"]
    lower_audits = [cell["audit"] for cell in cells if cell.get("audit", {}).get("lower")]
    audit_names = " or ".join(dict.fromkeys(AUDIT_NAMES[audit["attack"]] for audit in lower_audits))
    parts = {
        r"Mean $\pm$ standard deviation over seeds.": any(cell["std"] is not None for cell in cells),
        "Bold: the best under one threat.": has_best,
        f"In parentheses: {audit_names} on a sample, where it is lower.": lower_audits,
        f"{_GAP}Significantly lower.": any(audit["gap"] for audit in lower_audits),
        f"{_DEPARTURE}Departs from the protocol.": document["departures"],
        f"{_COLLAPSED}Includes a collapsed run.": any(cell["collapsed"] for cell in cells),
        f"{_OUTDATED}From earlier code.": any(cell["outdated"] for cell in cells),
        "Unfinished; in brackets: the finished seeds.": not document["finished"],
    }
    return r"\scriptsize " + " ".join(text for text, applies in parts.items() if applies)


def _render_source_line(document: Json) -> str:
    deviations = format_count(len(document["deviations"]), "deviation")
    return _escape(
        f"See {document['name']}.md for {deviations} from the paper profile; {notes.describe_version(document)}."
    )


def _escape(text: str) -> str:
    return "".join(_ESCAPES.get(character, character) for character in text).replace("--", "-{}-")
