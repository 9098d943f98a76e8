"""The three jobs of the tuned row. Only the first lists source data. Imports no torch."""

from dataclasses import replace
from typing import Any

from robustcore.config import Budget, Network, Optimizer, Schedule, SupervisedConfig
from robustcore.data.catalog import Domain, SplitSpec
from robustcore.jobs import JobSpec, Stage
from robustcore.protocol import BenchmarkProtocol, Trial
from robustmethods.tuned.config import PrototypeConfig, SelfTrainingConfig, StageSettings, StudentConfig, TunedSettings

SOURCE_TRAINING = Stage("tuned/source", "robustmethods.tuned.self_training:SourceTraining")
SELF_TRAINING = Stage("tuned/self-training", "robustmethods.tuned.self_training:SelfTraining")
SOURCE_PROTOTYPES = Stage("tuned/source-prototypes", "robustmethods.tuned.prototypes:build_source_model")
TARGET_PROTOTYPES = Stage("tuned/target-prototypes", "robustmethods.tuned.prototypes:build_teacher")
STUDENT = Stage("tuned/student", "robustmethods.tuned.student:Student")

_SOURCE_LABEL_SMOOTHING = 0.1
# With fewer passes over the target the student cannot overfit, and augmentation only slows its training.
_MIN_PASSES_FOR_AUGMENTATION = 5


def build_student_job(protocol: BenchmarkProtocol, settings: TunedSettings) -> JobSpec:
    if protocol.is_strict:
        budget = {name: getattr(protocol.student_schedule, name) for name in Budget.model_fields}
        network = settings.network if settings.frozen else protocol.network
        settings = settings.copy_with(network=network, input_size=None, student=settings.student.copy_with(**budget))
    teacher_protocol = replace(protocol, trial=replace(protocol.trial, size=settings.network.size))
    build_teacher = _build_prototype_teacher if settings.frozen else _build_self_trained_teacher
    teacher = replace(build_teacher(teacher_protocol, settings), monitor=None)
    network = protocol.network if settings.frozen else settings.network
    input_size = settings.input_size if settings.frozen and (settings.input_size or 0) > network.size else None
    trial = replace(protocol.trial, size=input_size or network.size)
    data = {"target": trial.get_training_split(trial.target, labelled=False), "as_taught": teacher.data["target"]}
    schedule = _build_schedule(settings, settings.student, trial, data["target"])
    pass_count = schedule.steps * schedule.batch_size / settings.search.visits / data["target"].count
    config = StudentConfig(
        network=network,
        input_size=input_size,
        schedule=schedule,
        augmentation=settings.student.augmentation if pass_count >= _MIN_PASSES_FOR_AUGMENTATION else "none",
        label_smoothing=settings.label_smoothing,
        attack=protocol.attack.copy_with(steps=1, name="pgd"),
        search=settings.search,
    )
    parents = {"teacher": teacher} | ({} if settings.frozen else {"start": teacher})
    return trial.build_target_job("tuned", STUDENT, config, network.copy_with(size=trial.size), data, parents)


def add_labelled_images(student: JobSpec, domain: Domain) -> JobSpec:
    """Return `student`, changed so that it and its teacher also train on the labelled images of `domain`."""

    def add_split(job: JobSpec) -> JobSpec:
        split = SplitSpec(domain, "train", job.data["target"].size, labelled=True)
        return replace(job, data=job.data | {"labelled": split})

    return replace(add_split(student), parents=dict.fromkeys(student.parents, add_split(student.parents["teacher"])))


def propose_settings(settings: TunedSettings, network: Network) -> dict[str, Any]:
    """A student without pretrained weights takes the learning rate of source training."""
    return {"student.learning_rate": settings.source.learning_rate} if network.weights == "none" else {}


def _build_self_trained_teacher(protocol: BenchmarkProtocol, settings: TunedSettings) -> JobSpec:
    trial, network = protocol.trial, settings.network
    source_config = SupervisedConfig(
        network=network,
        head="linear",
        schedule=_build_schedule(settings, settings.source, trial, protocol.source_split),
        augmentation=settings.source.augmentation,
        attack=None,
        eps_warmup=0,
        label_smoothing=_SOURCE_LABEL_SMOOTHING,
    )
    config = SelfTrainingConfig(
        schedule=_build_schedule(settings, settings.teacher, trial, protocol.target_split),
        augmentation=settings.teacher.augmentation,
        entropy_weight=settings.entropy_weight,
        fixed_prior=settings.fixed_prior,
    )
    parents = {"start": trial.build_source_job("tuned-source", SOURCE_TRAINING, source_config, network)}
    data = {"target": protocol.target_split}
    return trial.build_target_job("tuned-teacher", SELF_TRAINING, config, network, data, parents)


def _build_prototype_teacher(protocol: BenchmarkProtocol, settings: TunedSettings) -> JobSpec:
    trial, network = protocol.trial, settings.network
    config = PrototypeConfig(
        network=network,
        clip=settings.clip,
        precision=trial.compute.precision,
        neighbours=settings.neighbours,
        prior_images=settings.prior_images,
    )
    parents = {"source": trial.build_source_job("tuned-source", SOURCE_PROTOTYPES, config, network)}
    data = {"target": protocol.target_split}
    data |= {"as_given": protocol.imported_split} if protocol.imported_split else {}
    return trial.build_target_job("tuned-teacher", TARGET_PROTOTYPES, config, network, data, parents)


def _build_schedule(settings: TunedSettings, stage: StageSettings, trial: Trial, split: SplitSpec) -> Schedule:
    optimizer = Optimizer(
        name="adamw",
        learning_rate=stage.learning_rate,
        pretrained_scale=settings.pretrained_scale,
        decay_power=0,
        momentum=0.9,
        weight_decay=stage.weight_decay,
    )
    return Schedule.from_budget(split.count, stage, optimizer, trial.compute)
