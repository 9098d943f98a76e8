"""UCAT's protocol, and the jobs of each row in its tables. Imports no torch."""

from dataclasses import replace
from functools import partial
from typing import Literal

from robustcore.config import Attack, Optimizer, PairLoss, SupervisedConfig
from robustcore.jobs import SUPERVISED, JobSpec, Stage
from robustcore.protocol import BenchmarkProtocol, Trial
from ucat.config import FinetuneConfig, ReleasedConfig, Sal, SourceConfig, TargetConfig, UcatSettings

Uda = Literal["adda", "srdc"]

SOURCE_TRAINING = Stage("ucat/source", "ucat.source:SourceTraining")
TARGET_TRAINING = Stage("ucat/target", "ucat.target:TargetTraining")
RELEASED_TRAINING = Stage("ucat/released", "ucat.released:ReleasedTraining")
FINETUNING = Stage("ucat/satft", "ucat.satft:Finetuning")
PSEUDO_LABEL_ANALYSIS = Stage("ucat/pseudo-label-analysis", "ucat.analysis:analyse_pseudo_labels")

_RELEASED_SAL_WEIGHT, _RELEASED_WEIGHT_DECAY = 0.1, 1e-4


def build_protocol(settings: UcatSettings, trial: Trial) -> BenchmarkProtocol:
    return BenchmarkProtocol(
        trial=trial,
        attack=settings.attack,
        network=settings.network,
        robust_weights=settings.network.weights,
        source_budget=settings.source,
        robust_source_budget=settings.source,
        teacher_budget=settings.target,
        student_budget=settings.target,
        is_source_free=False,
        optimizer=settings.optimizer,
        source_augmentation=settings.source_augmentation,
        target_augmentation=settings.target_augmentation,
        eps_warmup=settings.eps_warmup,
        build_source_model=partial(build_source_job, settings=settings),
    )


def build_source_job(
    protocol: BenchmarkProtocol, settings: UcatSettings, robust: bool = True, contrastive: bool = True
) -> JobSpec:
    has_pair_loss = contrastive and settings.contrast_weight
    config = SourceConfig(
        network=protocol.get_network(robust=robust),
        head="linear",
        schedule=protocol.build_source_schedule(_build_supervised_optimizer(settings), robust=robust),
        augmentation=protocol.source_augmentation,
        attack=protocol.attack if robust else None,
        eps_warmup=protocol.eps_warmup if robust else 0,
        contrast=_build_pair_loss(settings, settings.contrast_weight) if has_pair_loss else None,
    )
    name = "robust-source" if robust else "standard-source"
    return protocol.trial.build_source_job(name, SOURCE_TRAINING, config, config.network)


def build_ucat_job(protocol: BenchmarkProtocol, settings: UcatSettings, uda: Uda) -> JobSpec:
    sal = Sal(
        pairs=_build_pair_loss(settings, settings.sal_weight),
        pseudo_labels=settings.pseudo_labels,
        switch_at=settings.switch_at,
        relabel_every=settings.relabel_every,
        anchors=settings.anchors,
    )
    start = build_source_job(protocol, settings, settings.robust_source)
    job = _build_target_job(
        protocol, settings, f"ucat-{uda}", start, uda, protocol.attack, sal if settings.sal_weight else None
    )
    if settings.first_generator == "source" or not settings.sal_weight:
        return job
    return replace(job, parents=job.parents | {"generator": build_standard_uda_job(protocol, settings, uda)})


def build_released_job(protocol: BenchmarkProtocol, settings: UcatSettings) -> JobSpec:
    """Return the job of the released code, whose first label generator is a standard SRDC model."""
    optimizer = settings.optimizer.copy_with(weight_decay=_RELEASED_WEIGHT_DECAY)
    standard = ReleasedConfig(
        network=protocol.network,
        schedule=protocol.build_target_schedule(optimizer, robust=False),
        source_augmentation=protocol.source_augmentation,
        target_augmentation=protocol.target_augmentation,
        attack=None,
        eps_warmup=0,
        sal=None,
        kl_weight=0,
        srdc=settings.srdc,
    )
    config = standard.copy_with(
        network=protocol.robust_network,
        schedule=protocol.build_target_schedule(optimizer, robust=True),
        attack=protocol.attack.copy_with(name="pgd"),
        eps_warmup=protocol.eps_warmup,
        sal=Sal(
            pairs=PairLoss(weight=_RELEASED_SAL_WEIGHT, margin=settings.margin, reduction="balanced"),
            pseudo_labels=settings.pseudo_labels.copy_with(batch_statistics=True),
            switch_at=settings.switch_at,
            relabel_every=settings.relabel_every,
            anchors="clean",
        ),
        kl_weight=settings.kl_weight,
    )
    trial, data = protocol.trial, {"source": protocol.source_split, "target": protocol.target_split}
    parents = {
        "generator": trial.build_target_job("released-srdc", RELEASED_TRAINING, standard, standard.network, data, {})
    }
    return trial.build_target_job("ucat-released", RELEASED_TRAINING, config, config.network, data, parents)


def build_standard_uda_job(protocol: BenchmarkProtocol, settings: UcatSettings, uda: Uda) -> JobSpec:
    start = build_source_job(protocol, settings, robust=False, contrastive=False)
    return _build_target_job(protocol, settings, f"standard-{uda}", start, uda, None, None)


def build_lfat_job(protocol: BenchmarkProtocol, settings: UcatSettings, uda: Uda) -> JobSpec:
    start = build_source_job(protocol, settings, robust=False, contrastive=False)
    return _build_target_job(protocol, settings, f"lfat-{uda}", start, uda, protocol.attack, None)


def build_satft_job(
    protocol: BenchmarkProtocol, settings: UcatSettings, uda: Uda, threshold: float | str, with_source: bool = False
) -> JobSpec:
    trial, adapted = protocol.trial, build_standard_uda_job(protocol, settings, uda)
    data = {"target": protocol.target_split, "calibration": trial.get_held_out_split(trial.source)}
    data |= {"source": protocol.source_split} if with_source else {}
    common = _build_supervised_config(protocol, settings).copy_with(network=protocol.network)
    config = FinetuneConfig(**dict(common), pseudo_labels=settings.pseudo_labels.copy_with(threshold=threshold))
    return trial.build_target_job("satft", FINETUNING, config, config.network, data, {"start": adapted})


def build_supervised_job(protocol: BenchmarkProtocol, settings: UcatSettings) -> JobSpec:
    """Return the oracle's job: adversarial training on the target's true labels."""
    trial, config = protocol.trial, _build_supervised_config(protocol, settings)
    data = {"data": trial.get_training_split(trial.target, labelled=True)}
    return trial.build_target_job("supervised", SUPERVISED, config, config.network, data, {})


def _build_target_job(
    protocol: BenchmarkProtocol,
    settings: UcatSettings,
    name: str,
    start: JobSpec,
    uda: Uda,
    attack: Attack | None,
    sal: Sal | None,
) -> JobSpec:
    trial, data = protocol.trial, {"source": protocol.source_split, "target": protocol.target_split}
    data |= {"calibration": trial.get_held_out_split(trial.source)} if sal else {}
    is_start_robust = isinstance(start.config, SourceConfig) and start.config.attack is not None
    config = TargetConfig(
        schedule=protocol.build_target_schedule(settings.optimizer, robust=attack is not None),
        source_augmentation=protocol.source_augmentation,
        target_augmentation=protocol.target_augmentation,
        # attack.name only selects the source attack; the target always uses the KL attack.
        attack=attack and attack.copy_with(name="pgd"),
        # Epsilon warms up in the first adversarial stage of a model.
        eps_warmup=protocol.eps_warmup if attack and not is_start_robust else 0,
        sal=sal,
        kl_weight=settings.kl_weight if attack else 0,
        uda=settings.srdc if uda == "srdc" else settings.adda,
    )
    return trial.build_target_job(name, TARGET_TRAINING, config, protocol.network, data, {"start": start})


def _build_supervised_config(protocol: BenchmarkProtocol, settings: UcatSettings) -> SupervisedConfig:
    """Return the config of adversarial training on true or pseudo-labels of the target."""
    return SupervisedConfig(
        network=protocol.robust_network,
        head="linear",
        schedule=protocol.build_target_schedule(_build_supervised_optimizer(settings), robust=True),
        augmentation=protocol.target_augmentation,
        attack=protocol.attack,
        eps_warmup=protocol.eps_warmup,
    )


def _build_supervised_optimizer(settings: UcatSettings) -> Optimizer:
    return settings.optimizer.copy_with(learning_rate=settings.supervised_learning_rate)


def _build_pair_loss(settings: UcatSettings, weight: float) -> PairLoss:
    return PairLoss(weight=weight, margin=settings.margin, reduction=settings.pair_reduction)
