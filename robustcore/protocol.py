"""The benchmark protocol: what rows must share to be comparable. Imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from robustcore.config import (
    Attack,
    Augmentation,
    Budget,
    Compute,
    Config,
    Network,
    Optimizer,
    Schedule,
    Threat,
)
from robustcore.data.catalog import Domain, Part, SplitSpec
from robustcore.jobs import EvaluationSplit, JobSpec, MonitorSpec, Stage

_TRAINING_PARTS: dict[EvaluationSplit, Part] = {"test": "train", "validation": "fit", "all": "all"}


@dataclass(frozen=True)
class Trial:
    """One task at one seed: the two domains, their splits and the image size."""

    source: Domain
    target: Domain
    seed: int
    size: int
    compute: Compute
    evaluate_on: EvaluationSplit
    curve_images: int  # Number of held-out target images for the accuracy curves; 0 disables them.

    def get_training_split(self, domain: Domain, *, labelled: bool) -> SplitSpec:
        return SplitSpec(domain, _TRAINING_PARTS[self.evaluate_on], self.size, labelled)

    def get_held_out_split(self, domain: Domain) -> SplitSpec:
        return SplitSpec(domain, self.evaluate_on, self.size, labelled=True)

    def build_source_job(self, name: str, stage: Stage, config: Config, network: Network) -> JobSpec:
        """Return a job that trains on the labelled source split, which it receives as `data`."""
        data = {"data": self.get_training_split(self.source, labelled=True)}
        return JobSpec("source", name, stage, config, self.seed, network, data=data)

    def build_target_job(
        self,
        name: str,
        stage: Stage,
        config: Config,
        network: Network,
        data: dict[str, SplitSpec],
        parents: dict[str, JobSpec],
    ) -> JobSpec:
        """Return a job that trains for the target domain, with accuracy curves on its held-out split."""
        monitor = MonitorSpec(self.get_held_out_split(self.target), self.curve_images) if self.curve_images else None
        return JobSpec("adapt", name, stage, config, self.seed, network, data=data, parents=parents, monitor=monitor)


@dataclass(frozen=True)
class BenchmarkProtocol:
    """The terms under which any method is trained and evaluated on one trial."""

    # Shared by all rows. A table lists the rows that depart from these.
    trial: Trial
    attack: Attack  # The training attack. Its epsilon and step size are also those of the evaluation.
    network: Network  # With the initial weights of standard training.
    robust_weights: str  # Initial weights of adversarial training, and so of the student.
    source_budget: Budget
    robust_source_budget: Budget
    teacher_budget: Budget  # Standard training on the target.
    student_budget: Budget  # Adversarial training on the target.
    is_source_free: bool  # If True, adaptation is expected to read no source images.

    # Defaults that a method may use.
    optimizer: Optimizer
    source_augmentation: Augmentation
    target_augmentation: Augmentation
    eps_warmup: float
    build_source_model: Callable[["BenchmarkProtocol"], JobSpec]  # The robust source model.

    # If True, a method with its own network and budget must use the protocol's instead.
    is_strict: bool = False
    # With `adapt --source-model`: the target split in the preprocessing of that model.
    imported_split: SplitSpec | None = None
    # The blocks of params.yaml by key, from which a row builds another row as its teacher.
    settings_blocks: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def threat(self) -> Threat:
        return Threat(norm=self.attack.norm, eps=self.attack.eps, step_size=self.attack.step_size)

    @property
    def robust_network(self) -> Network:
        return self.network.copy_with(weights=self.robust_weights)

    @property
    def source_split(self) -> SplitSpec:
        return self.trial.get_training_split(self.trial.source, labelled=True)

    @property
    def target_split(self) -> SplitSpec:
        return self.trial.get_training_split(self.trial.target, labelled=False)

    @property
    def student_schedule(self) -> Schedule:
        return self.build_target_schedule(self.optimizer, robust=True)

    def get_network(self, *, robust: bool) -> Network:
        return self.robust_network if robust else self.network

    def build_source_schedule(self, optimizer: Optimizer, *, robust: bool) -> Schedule:
        budget = self.robust_source_budget if robust else self.source_budget
        return Schedule.from_budget(self.source_split.count, budget, optimizer, self.trial.compute)

    def build_target_schedule(self, optimizer: Optimizer, *, robust: bool) -> Schedule:
        """An epoch is one pass over the larger training split, or over the target's if the protocol is source-free."""
        image_count = max(self.target_split.count, 0 if self.is_source_free else self.source_split.count)
        budget = self.student_budget if robust else self.teacher_budget
        return Schedule.from_budget(image_count, budget, optimizer, self.trial.compute)

    def list_departures(self, job: JobSpec) -> list[str]:
        """Describe how the row whose last job is `job` departs from the shared terms."""
        network, schedule, departures = job.find_initial_job().network, getattr(job.config, "schedule", None), []
        if (network.backbone, network.size) != (self.network.backbone, self.network.size):
            departures.append(f"backbone {network.backbone} at {network.size} pixels")
        if network.weights != self.robust_weights:
            departures.append(f"initial weights {network.weights}")
        expected = self.student_schedule
        if job.kind == "source" or not schedule:
            departures.append("no target steps")
        elif (schedule.steps, schedule.batch_size) != (expected.steps, expected.batch_size):
            departures.append(f"target steps {schedule.steps:,}, batch size {schedule.batch_size}")
        if self.is_source_free and any(split.domain == self.trial.source for split in list_adaptation_splits(job)):
            departures.append("reads source images")
        return departures


def list_adaptation_splits(job: JobSpec) -> list[SplitSpec]:
    """Return the splits that `job` and its ancestors read after source training."""
    return [split for each in job.iterate_lineage() if each.kind != "source" for split in each.data.values()]
