"""The terms that every table and figure states: threat, attacks, network, seeds, version and commit."""

from collections.abc import Iterable
from typing import Any

from reproduce.experiment import Experiment, PlannedModel, format_variant, get_task_name
from reproduce.jobs.provenance import describe_software
from reproduce.settings.deviations import list_deviations

Json = dict[str, Any]


def build_terms(experiment: Experiment, models: list[tuple[str, PlannedModel]], attacks: Iterable[str]) -> Json:
    """Return the fields that tables and figures share. `models` pairs each model with the label of its row."""
    protocols: Json = {}
    for task in experiment.tasks_used:
        protocols |= _describe_protocols(get_task_name(task), [model for _, model in models if model.task == task])
    departures: dict[str, dict[str, list[str]]] = {}
    for label, model in models:
        if found := _list_departures(model):
            departures.setdefault(label, {})[get_task_name(model.task)] = found
    software = describe_software()
    return {
        "version": software["versions"]["robust-uda"],
        "commit": software["commit"],
        "tasks": list(experiment.tasks_used),
        "seeds": list(dict.fromkeys(model.trial.seed for _, model in models)),
        "attacks": list(dict.fromkeys(attacks)),
        "protocols": protocols,
        "departures": departures,
        "deviations": list_deviations(experiment),
    }


def _list_departures(model: PlannedModel) -> list[str]:
    departures = model.protocol.list_departures(model.job.spec)
    if "tuned" in model.method.settings_keys and (tuned := model.settings.get_block("tuned")).frozen:
        departures.append(
            f"its teacher uses pretrained networks that the papers' rows lack: {tuned.describe_teacher()}"
        )
    return departures


def _describe_protocols(task: str, models: list[PlannedModel]) -> Json:
    """Return the task's protocol under its name. Those of a sweep are named after the values that their rows share."""
    described = [(_describe_protocol(model), model.variant) for model in models]
    protocols = {}
    for protocol, variant in described:
        variants = [other for each, other in described if each == protocol]
        shared = {
            key: value for key, value in variant.items() if all((key, value) in each.items() for each in variants)
        }
        is_only_protocol = len(variants) == len(described)
        protocols[task if is_only_protocol or not shared else f"{task} ({format_variant(shared)})"] = protocol
    return protocols


def _describe_protocol(model: PlannedModel) -> Json:
    protocol = model.protocol
    return {
        "norm": protocol.attack.norm,
        **protocol.threat.model_dump(),
        **protocol.robust_network.model_dump(),
        "steps": protocol.student_schedule.steps,
        "batch_size": protocol.student_schedule.batch_size,
    }


def build_provenance(experiment: Experiment) -> Json:
    """Return the plan's provenance, with the versions of robust-uda that ran its finished jobs."""
    provenance = experiment.plan.describe_provenance()
    records = map(experiment.plan.store.read_record, provenance["keys"])
    return {"versions": sorted({record["versions"]["robust-uda"] for record in records}), **provenance}
