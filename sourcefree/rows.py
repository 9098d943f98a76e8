"""The source-free paper's protocol, and the jobs of each row in its tables. Imports no torch.

Only ADDA's adaptation job lists source data, so no other can read it.
"""

from functools import partial

from robustcore.config import Optimizer, SupervisedConfig
from robustcore.jobs import SUPERVISED, JobSpec, Stage
from robustcore.protocol import BenchmarkProtocol, Trial
from sourcefree.config import AdaptationConfig, AddaConfig, Labels, SourceFreeSettings

ADAPTATION = Stage("sourcefree/adaptation", "sourcefree.adaptation:Adaptation")
ADDA = Stage("sourcefree/adda", "sourcefree.adda:AddaAdaptation")


def build_protocol(settings: SourceFreeSettings, trial: Trial) -> BenchmarkProtocol:
    return BenchmarkProtocol(
        trial=trial,
        attack=settings.attack,
        network=settings.network,
        robust_weights=settings.robust_weights,
        source_budget=settings.source,
        robust_source_budget=settings.robust_source,
        teacher_budget=settings.target,
        student_budget=settings.robust_target,
        is_source_free=True,
        optimizer=_build_optimizer(settings, robust=True),
        source_augmentation=settings.augmentation,
        target_augmentation=settings.augmentation,
        eps_warmup=settings.eps_warmup,
        build_source_model=partial(build_source_job, settings=settings, robust=True),
    )


def build_source_job(protocol: BenchmarkProtocol, settings: SourceFreeSettings, robust: bool) -> JobSpec:
    config = SupervisedConfig(
        network=protocol.get_network(robust=robust),
        head="bottleneck",
        schedule=protocol.build_source_schedule(_build_optimizer(settings, robust), robust=robust),
        augmentation=protocol.source_augmentation,
        attack=protocol.attack if robust else None,
        eps_warmup=protocol.eps_warmup if robust else 0,
        label_smoothing=settings.label_smoothing,
    )
    name = "robust-source" if robust else "standard-source"
    return protocol.trial.build_source_job(name, SUPERVISED, config, config.network)


def build_teacher_job(
    protocol: BenchmarkProtocol, settings: SourceFreeSettings, pairs: bool = True, robust_start: bool = False
) -> JobSpec:
    """Standard adaptation. With pairs=False it is plain SHOT."""
    parents = {"start": build_source_job(protocol, settings, robust_start)}
    name = "standard-target" if pairs else "shot"
    return _build_adaptation_job(protocol, settings, name, parents, "own", robust=False, pairs=pairs)


def build_student_job(protocol: BenchmarkProtocol, settings: SourceFreeSettings, robust_start: bool) -> JobSpec:
    start, teacher = build_source_job(protocol, settings, robust_start), build_teacher_job(protocol, settings)
    return _build_adaptation_job(protocol, settings, "robust-target", {"start": start, "teacher": teacher}, "centroids")


def build_teacherless_job(protocol: BenchmarkProtocol, settings: SourceFreeSettings, labels: Labels) -> JobSpec:
    parents = {"start": build_source_job(protocol, settings, robust=True)}
    return _build_adaptation_job(protocol, settings, "robust-target", parents, labels)


def build_robust_shot_job(protocol: BenchmarkProtocol, settings: SourceFreeSettings) -> JobSpec:
    teacher = build_teacher_job(protocol, settings, pairs=False, robust_start=True)
    parents = teacher.parents | {"teacher": teacher}
    return _build_adaptation_job(protocol, settings, "shot-robust", parents, "centroids", pairs=False)


def build_robust_adda_job(protocol: BenchmarkProtocol, settings: SourceFreeSettings) -> JobSpec:
    trial, parents = protocol.trial, {"start": build_source_job(protocol, settings, robust=True)}
    data = {"source": trial.get_training_split(trial.source, labelled=False), "target": protocol.target_split}
    schedule = protocol.build_target_schedule(settings.optimizer, robust=False)
    config = AddaConfig(schedule=schedule, augmentation=protocol.target_augmentation, adda=settings.adda)
    parents = parents | {"teacher": trial.build_target_job("adda", ADDA, config, protocol.network, data, parents)}
    return _build_adaptation_job(protocol, settings, "adda-robust", parents, "predictions", pairs=False)


def build_oracle_job(protocol: BenchmarkProtocol, settings: SourceFreeSettings, accuracy: float) -> JobSpec:
    """Table 3: the target's true labels, corrupted to `accuracy`, replace the teacher's pseudo-labels."""
    parents = {"start": build_source_job(protocol, settings, robust=True)}
    return _build_adaptation_job(protocol, settings, "oracle", parents, "oracle", oracle_accuracy=accuracy)


def _build_adaptation_job(
    protocol: BenchmarkProtocol,
    settings: SourceFreeSettings,
    name: str,
    parents: dict[str, JobSpec],
    labels: Labels,
    robust: bool = True,
    pairs: bool = True,
    oracle_accuracy: float | None = None,
) -> JobSpec:
    trial, data = protocol.trial, {"target": protocol.target_split}
    if labels == "oracle":
        data["oracle"] = trial.get_training_split(trial.target, labelled=True)
    config = AdaptationConfig(
        schedule=protocol.build_target_schedule(_build_optimizer(settings, robust), robust=robust),
        augmentation=protocol.target_augmentation,
        attack=protocol.attack if robust else None,
        eps_warmup=protocol.eps_warmup if robust else 0,
        weights=settings.weights,
        pairs=settings.pairs if pairs else None,
        labels=labels,
        oracle_accuracy=oracle_accuracy,
        uneven_classes=settings.uneven_classes,
    )
    return trial.build_target_job(name, ADAPTATION, config, protocol.network, data, parents)


def _build_optimizer(settings: SourceFreeSettings, robust: bool) -> Optimizer:
    optimizer = settings.optimizer
    return optimizer.copy_with(pretrained_scale=settings.robust_pretrained_scale) if robust else optimizer
