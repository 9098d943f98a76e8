"""Draw the candidates of a row, plan their jobs, and select one when those jobs are finished."""

import random
from dataclasses import dataclass, replace
from operator import attrgetter

from reproduce.experiment import Experiment, PlannedModel, Selection
from reproduce.jobs.plan import Job, Plan
from reproduce.search.selectors import ORACLE, SELECTORS
from reproduce.settings.params_file import FlatSettings
from robustcore.config import EvaluationConfig
from robustcore.errors import UserError
from robustcore.jobs import Stage
from robustmethods.spec import SearchRange

VALIDATION = Stage("core/validation", "robustcore.evaluation.validators:validate_model")
_HOLD_OUT = {"evaluate_on": "validation"}


def draw_value(interval: SearchRange, is_integer: bool, seed: str) -> float:
    """Return an integer, or a number of three significant digits, which `--set` can repeat exactly."""
    low, high, fraction = interval.low, interval.high, random.Random(seed).random()
    value = low * (high / low) ** fraction if interval.log else low + (high - low) * fraction
    return round(value) if is_integer else min(max(float(f"{value:.3g}"), low), high)


@dataclass(frozen=True)
class Search:
    count: int  # Candidates for each row, task and seed. The first has the row's own settings.
    selector: str

    def add_model(
        self,
        experiment: Experiment,
        task: str,
        method: str,
        seed: int,
        name: str | None = None,
        fixed: FlatSettings | None = None,
        variant: FlatSettings | None = None,
    ) -> PlannedModel:
        """Plan the row's candidates and return the selected one, or the first while the selection is undecided.

        Candidates train without the validation part, and no job of the search reads a test split.
        """
        settings, fixed = experiment.params.resolve(experiment.profile, task, variant or {}), fixed or {}
        if settings.evaluate_on == "all":
            raise UserError("--search holds out a validation part, and evaluate_on=all trains on it. Give one of them.")
        ranges = experiment.params.find_method(method).search_ranges
        keys = [key for key in ranges if key not in {*experiment.params.overrides, *fixed, *(variant or {})}]
        draws: list[FlatSettings] = [{key: attrgetter(key)(settings) for key in keys}]
        draws += [
            {
                key: draw_value(ranges[key], type(value) is int, f"{seed}/{index}/{key}")
                for key, value in draws[0].items()
            }
            for index in range(1, self.count if keys else 1)
        ]
        models = [
            experiment.add_model(
                task, method, seed, f"{name or method},candidate={index}", fixed | draw | _HOLD_OUT, variant
            )
            for index, draw in enumerate(draws)
        ]
        jobs = [self._add_validation(experiment, model) for model in models]
        selection = self._select(experiment.plan, Selection(self.selector, draws, jobs, settings.evaluate_on))
        return replace(models[selection.index or 0], selection=selection)

    def _add_validation(self, experiment: Experiment, model: PlannedModel) -> Job:
        """A row without adversarial training is validated on clean images."""
        is_robust = getattr(model.job.spec.config, "attack", None) is not None
        attack = f"pgd-{model.settings.evaluation.steps}" if is_robust else None
        if self.selector == ORACLE:
            return experiment.add_evaluation(model, attack)
        config = EvaluationConfig(threat=model.protocol.threat if attack else None, attacks=(attack,) if attack else ())
        split = replace(model.trial.get_held_out_split(model.trial.target), labelled=False)
        return experiment.plan.add_evaluation(model.job, model.task, "validation", VALIDATION, config, {"data": split})

    def _select(self, plan: Plan, selection: Selection) -> Selection:
        """Omit the candidates whose training failed, unless all did: then the command reports their errors."""
        jobs = [job for job in selection.jobs if not _has_training_error(plan, job)] or selection.jobs
        if not all(map(plan.is_finished, jobs)):
            return replace(selection, required_jobs=jobs)
        scores = dict(zip(jobs, SELECTORS[self.selector](list(map(plan.get_result, jobs))), strict=True))
        return replace(selection, required_jobs=jobs, scores=scores)


def _has_training_error(plan: Plan, job: Job) -> bool:
    return plan.store.has_training_error(job.key) or any(_has_training_error(plan, p) for p in job.parents.values())
