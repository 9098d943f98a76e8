"""`python -m tests.write_row_list` regenerates the row lists of docs/terms.md from the registry and the tables."""

from collections import defaultdict
from pathlib import Path

from reproduce.tables.definitions import load_tables
from robustmethods.registry import METHODS

PAGE = Path(__file__).parents[1] / "docs" / "terms.md"
MARKER = "<!-- The rest of this page is generated. -->"
ACCESS_LABELS = {
    "source-model": "a source model",
    "source-images": "source images",
    "target-labels": "**target labels**",
}


def render_page() -> str:
    """Return the page with its text up to `MARKER`, followed by the current lists."""
    lines = ["| Row | Name in tables | Reads | Method |", "| --- | --- | --- | --- |"]
    for spec in METHODS.values():
        lines.append(f"| `{spec.id}` | {spec.display_name} | {ACCESS_LABELS[spec.access]} | {spec.description} |")
    table_names = defaultdict(list)
    for table in (table for tables in load_tables().values() for table in tables.values()):
        for row_id, row in table.rows.items():
            if row_id not in METHODS:
                table_names[row_id, row.display_name].append(table.name)
    lines += ["", "### Rows of single tables", "", "These are variants or statistics of the rows above.", ""]
    lines += ["| Row | Name in tables | Available in |", "| --- | --- | --- |"]
    lines += [f"| `{row_id}` | {name} | {', '.join(tables)} |" for (row_id, name), tables in table_names.items()]
    introduction = PAGE.read_text().partition(MARKER)[0]
    return "\n".join([introduction + MARKER, "", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(render_page())
