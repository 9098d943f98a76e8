"""The last job of the row `certified`. It shares its teacher with the row `tuned`. Imports no torch."""

from dataclasses import replace

from robustcore.config import Network, Optimizer, Schedule
from robustcore.errors import UserError
from robustcore.jobs import JobSpec, Stage
from robustcore.protocol import BenchmarkProtocol
from robustmethods.certified.config import CertifiedConfig, CertifiedSettings
from robustmethods.tuned import rows as tuned

STUDENT = Stage("certified/student", "robustmethods.certified.student:CertifiedStudent")


def build_student_job(protocol: BenchmarkProtocol, settings: CertifiedSettings) -> JobSpec:
    if protocol.attack.norm != "linf":
        raise UserError(
            f"The row certified trains with interval bounds, which need norm=linf, not {protocol.attack.norm}. "
            "Select other rows, or use the L-inf norm."
        )
    tuned_job = tuned.build_student_job(protocol, protocol.settings_blocks["tuned"])
    network = Network(backbone=settings.backbone, weights="none", size=min(tuned_job.network.size, settings.max_size))
    optimizer = Optimizer(
        name="adamw",
        learning_rate=settings.learning_rate,
        pretrained_scale=1,
        decay_power=0,
        momentum=0.9,
        weight_decay=settings.weight_decay,
    )
    compute = protocol.trial.compute.copy_with(precision="fp32")  # Radii are differences of nearly equal bounds.
    schedule = Schedule.from_budget(protocol.target_split.count, settings, optimizer, compute)
    if protocol.is_strict:
        network, schedule = protocol.network, protocol.student_schedule.copy_with(optimizer=optimizer, compute=compute)
    config = CertifiedConfig(
        network=network,
        schedule=schedule,
        augmentation=settings.augmentation,
        attack=protocol.threat,
        eps_scale=settings.eps_scale,
        clamp_scale=settings.clamp_scale,
        clean_weight=settings.clean_weight,
        warmup=settings.warmup,
    )
    trial = replace(protocol.trial, size=network.size)
    data = tuned_job.data | {"target": trial.get_training_split(trial.target, labelled=False)}
    parents = {"teacher": tuned_job.parents["teacher"]}
    return trial.build_target_job("certified", STUDENT, config, network, data, parents)
