"""`--sweep KEY=A,B,C`: the values of each key, and the variants of each row that they give."""

from dataclasses import replace
from itertools import product
from operator import attrgetter
from typing import Any

from reproduce.experiment import Experiment, format_variant
from reproduce.jobs.plan import Plan
from reproduce.search.candidates import Search
from reproduce.settings.params_file import FlatSettings, check_keys
from reproduce.settings.strict_yaml import read_value
from reproduce.tables.cells import Cell, plan_cells
from reproduce.tables.definitions import Table
from robustcore.errors import UserError

Sweep = dict[str, list[Any]]  # The values of each key of params.yaml.


def parse_sweep(arguments: list[str], experiment: Experiment, task: str) -> Sweep:
    """Return the validated values, so that `8/255` is a number."""
    params, sweep = experiment.params, {}
    for argument in arguments:
        key, _, text = (part.strip() for part in argument.partition("="))
        check_keys({key: None}, params.known_keys, "--sweep")
        if key == "seeds":
            raise UserError("--sweep seeds: use --seeds. Every variant runs with all seeds.")
        if key in sweep or key in params.overrides:
            raise UserError(f"--sweep {key}: another --sweep or --set gives this key too. Give it once.")
        if not isinstance(values := read_value(f"[{text}]"), list) or len(values) < 2:
            raise UserError(f"--sweep {argument}: expected two or more values, as in --sweep ucat.margin=5,10,20.")
        if any(isinstance(value, dict) for value in values):
            raise UserError(f"--sweep {argument}: expected values of one setting, not blocks.")
        sweep[key] = [attrgetter(key)(params.resolve(experiment.profile, task, {key: each})) for each in values]
        if len({format_variant({key: value}) for value in sweep[key]}) < len(values):
            raise UserError(f"--sweep {argument}: two of the values are equal in their first four digits.")
    return sweep


def plan_swept_cells(
    table: Table, experiment: Experiment, task_names: list[str] | None, sweep: Sweep, search: Search | None
) -> list[Cell]:
    """Plan each row once for each combination of the swept keys that change its jobs."""
    keys_by_row = {row: _list_effective_keys(table, row, experiment, task_names, sweep) for row in table.rows}
    if unused := [key for key in sweep if not any(key in keys for keys in keys_by_row.values())]:
        raise UserError(f"--sweep {', '.join(unused)} has no effect on the rows {', '.join(table.rows)}.")
    first_values = {key: values[0] for key, values in sweep.items()}
    rows = {
        name: row.copy_with(set=_omit_keys(first_values, keys_by_row[name]) | row.set)
        for name, row in table.rows.items()
    }
    variants = {row: _list_variants({key: sweep[key] for key in keys}) for row, keys in keys_by_row.items()}
    return plan_cells(table.copy_with(rows=rows), experiment, task_names, variants, search)


def _omit_keys(settings: FlatSettings, keys: list[str]) -> FlatSettings:
    return {key: value for key, value in settings.items() if key not in keys}


def _list_variants(sweep: Sweep) -> list[FlatSettings]:
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def _list_effective_keys(
    table: Table, row: str, experiment: Experiment, task_names: list[str] | None, sweep: Sweep
) -> list[str]:
    """Return the swept keys that change a job of `row`, found by planning every combination in a separate plan."""
    if not sweep:
        return []
    variants, single_row = _list_variants(sweep), table.copy_with(rows={row: table.rows[row]})
    probe_experiment = replace(experiment, plan=Plan(experiment.plan.store), keys_read=set())
    identities: dict[str, set[str]] = {repr(variant): set() for variant in variants}
    for cell in plan_cells(single_row, probe_experiment, task_names, {row: variants}):
        identities[repr(cell.variant)] |= {job.identity for job in cell.list_jobs()}
    return [
        key
        for key, values in sweep.items()
        if any(identities[repr(variant)] != identities[repr(variant | {key: values[0]})] for variant in variants)
    ]
