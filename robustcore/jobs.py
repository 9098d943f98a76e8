"""A job: one training run or one evaluation, described without running it. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from robustcore.config import Config, Network
from robustcore.data.catalog import SplitSpec

EvaluationSplit = Literal["test", "validation", "all"]


@dataclass(frozen=True)
class MonitorSpec:
    """Labelled images for the accuracy curves. Training cannot read them, so they are not part of the job's key."""

    data: SplitSpec
    images: int


@dataclass(frozen=True)
class Stage:
    """The code that a job runs. Keys contain `id`, so it must not change when the code moves or is renamed."""

    id: str
    entry_point: str  # `module:name` or `file.py:name` of a Method subclass, or of a function that returns a result


SUPERVISED = Stage("core/supervised", "robustcore.training.supervised:Supervised")
IMPORTED_MODEL = Stage("core/imported-model", "robustcore.models.model_file:import_model")
EVALUATION = Stage("core/evaluation", "robustcore.evaluation.evaluator:evaluate_model")
PREDICTIONS = Stage("core/predictions", "robustcore.evaluation.diagnosis:compute_predictions")
STABILITY = Stage("core/stability", "robustcore.evaluation.diagnosis:measure_stability")


@dataclass(frozen=True, eq=False)
class JobSpec:
    """One job of the plan: a training run or an evaluation.

    The stage's entry point receives `config`, a `RunContext`, and each of `data` and `parents` (as models) by keyword.
    """

    kind: Literal["source", "adapt", "evaluate"]
    name: str
    stage: Stage
    config: Config
    seed: int
    network: Network
    data: dict[str, SplitSpec] = field(default_factory=dict)
    parents: dict[str, "JobSpec"] = field(default_factory=dict)
    monitor: MonitorSpec | None = None

    @property
    def trains(self) -> bool:
        return self.kind != "evaluate"

    def iterate_lineage(self) -> Iterator["JobSpec"]:
        """Yield this job and then its ancestors, depth first."""
        yield self
        for parent in self.parents.values():
            yield from parent.iterate_lineage()

    def find_initial_job(self) -> "JobSpec":
        """Return the job that creates the network which this job trains, by following the `start` parents."""
        return self.parents["start"].find_initial_job() if "start" in self.parents else self

    def describe_lineage(self) -> list[object]:
        """Return a value that is equal for two jobs if they and their ancestors have equal stages, configs and data."""
        return [(job.stage, job.config, job.data) for job in self.iterate_lineage()]
