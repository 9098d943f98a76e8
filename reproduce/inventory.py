"""Plan each table and figure of both papers, in each profile."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from reproduce.experiment import Experiment
from reproduce.figures.definitions import FIGURES, Figure
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from reproduce.settings.params_file import PROFILES
from reproduce.tables import cells
from reproduce.tables.definitions import Table, load_tables
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError


@dataclass(frozen=True)
class Item:
    paper: str
    kind: str
    number: int
    title: str
    plans: dict[str, Plan]  # By profile.


def plan_everything(params: Params, data_paths: DataPaths, all_rows: bool = False) -> Iterator[Item]:
    """With `all_rows`, each table that compares methods has every registered row, of either paper."""
    store = Store(data_paths.workdir)
    for paper in load_tables():
        for kind, entries in (("table", load_tables()[paper]), ("figure", FIGURES[paper])):
            for number, entry in entries.items():
                plans = {profile: Plan(store) for profile in PROFILES}
                for profile, plan in plans.items():
                    experiment = Experiment(paper, profile, params, data_paths, plan)
                    if isinstance(entry, Figure):
                        entry.plan_series(experiment, None, None)
                    else:
                        for names in _list_selections(entry, params) if all_rows else [None]:
                            with suppress(UserError) if names else nullcontext():  # A row may refuse the protocol.
                                cells.plan_cells(entry.select_rows(names, [], params), experiment, None)
                yield Item(paper, kind, number, entry.title, plans)


def _list_selections(table: Table, params: Params) -> list[list[str] | None]:
    return [[name] for name in dict.fromkeys([*table.rows, *params.methods])]
