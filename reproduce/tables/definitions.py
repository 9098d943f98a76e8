"""Load the table definitions and the published values."""

import csv
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from reproduce.settings.params import Params
from reproduce.settings.strict_yaml import read_yaml
from robustcore.config import Config
from robustcore.data import catalog
from robustcore.errors import UserError, make_unknown_name_error

_DIRECTORY = Path(__file__).parent
ROMAN_NUMERALS = ("I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII")
PAPERS = {"ucat": "UCAT", "sourcefree": "Source-free"}  # Each key also names the protocol of that paper's tables.
MAIN_ROWS = ("ucat-srdc", "both")  # The method that each paper proposes.

COMPARISON_PROTOCOL = "ucat"
_COMPARISON_ROWS = (*MAIN_ROWS, "tuned")
_COMPARISON_TASKS = {"digits": ["M:U", "U:M", "M:M-m"], "visda": ["S:R"], "visda-ucat": ["S:R"]}  # Otherwise all.


class Row(Config):
    method: str | None = None  # The row's name by default.
    display_name: str | None = None  # The method's by default.
    set: dict[str, Any] = {}  # noqa: RUF012
    attack: str | None = None
    oracle: bool = False  # True if the cells read target labels even though the method does not.
    extra: bool = False


class Table(Config):
    """A paper's table, or a comparison, which has a `benchmark` and no `paper` or `number`."""

    paper: str | None = None
    number: int | None = None
    benchmark: str | None = None
    title: str
    tasks: list[str]
    rows: dict[str, Row]
    metrics: tuple[Literal["clean", "robust"], ...] = ("robust",)
    columns: Literal["tasks", "classes", "attacks", "pseudo-labels"] = "tasks"
    attacks: tuple[str, ...] = ()
    target_draws: int = 0
    average: bool = False

    @field_validator("tasks")
    @classmethod
    def _expand_benchmark(cls, entries: list[str]) -> list[str]:
        return entries if "/" in entries[0] else [f"{entries[0]}/{task}" for task in catalog.list_tasks(entries[0])]

    @property
    def name(self) -> str:
        if not (self.paper and self.number):
            return f"Comparison on {self.benchmark}"
        return f"{PAPERS[self.paper]} Table {ROMAN_NUMERALS[self.number - 1] if self.paper == 'ucat' else self.number}"

    def select_rows(self, names: list[str] | None, files: list[Path], params: Params) -> "Table":
        """Return the table with the rows in `names`, or its default rows, and one row for each `--method` file.

        The name `all` stands for the table's own rows and every registered row.
        """
        registered = {} if self.columns == "pseudo-labels" else params.methods
        for file in files:
            if not registered:
                raise UserError(f"{self.name} compares thresholds, not methods, so it takes no --method.")
            if file.stem in self.rows:
                raise UserError(f"--method {file}: expected a .py file whose name is no other row's.")
        names = names or [name for name, row in self.rows.items() if not row.extra]
        if "all" in names and "all" not in registered:
            names = [*(name for name in names if name != "all"), *self.rows, *registered]
        for name in names:
            if name not in self.rows and name not in registered:
                raise make_unknown_name_error(f"row of {self.name}", name, {**self.rows, **registered})
        names = [*names, *(file.stem for file in files)]
        if self.paper:
            names = [*(name for name in self.rows if name in names), *names]
        return self.copy_with(rows={name: self.rows.get(name, Row(extra=bool(self.paper))) for name in names})

    def get_published_value(self, row: str, column: str, metric: str) -> float | None:
        """Return the paper's value, which is only displayed."""
        values = _load_published_values(self.paper, self.number).get(row, {}) if self.paper else {}
        text = values.get(f"{column} {metric}") or values.get(column)
        return float(text) if text else None


@cache
def load_tables() -> dict[str, dict[int, Table]]:
    return {
        paper: {number: Table(paper=paper, number=number, **entry) for number, entry in entries.items()}
        for paper, entries in read_yaml(_DIRECTORY / "definitions.yaml").items()
    }


def define_comparison(benchmark: str, tasks: list[str] | None) -> Table:
    """Return the table of `reproduce compare`. `tasks` is None for a listed benchmark."""
    return Table(
        benchmark=benchmark,
        title="Clean and robust accuracy",
        tasks=tasks or [f"{benchmark}/{task}" for task in _COMPARISON_TASKS.get(benchmark, [])] or [benchmark],
        rows=dict.fromkeys(_COMPARISON_ROWS, Row()),
        metrics=("clean", "robust"),
    )


def parse_number(text: str, paper: str, kind: str, known: dict[str, dict[int, Any]]) -> int:
    """Parse `2` or `II`, and check that the paper has a table or figure with that number."""
    if paper not in known:
        raise make_unknown_name_error("paper", paper, known)
    numeral = text.upper()
    number = ROMAN_NUMERALS.index(numeral) + 1 if numeral in ROMAN_NUMERALS else int(text) if text.isdecimal() else None
    if number is None or number not in known[paper]:
        raise UserError(
            f"--paper {paper} has no {kind} '{text}' to reproduce. Choose from {', '.join(map(str, known[paper]))}, "
            "or see `reproduce list`."
        )
    return number


@cache
def _load_published_values(paper: str, number: int) -> dict[str, dict[str, str]]:
    with (_DIRECTORY / "published" / f"{paper}-{number}.csv").open(newline="") as file:
        return {line["row"]: line for line in csv.DictReader(file)}
