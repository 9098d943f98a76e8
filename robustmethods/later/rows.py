"""Build the spec and the jobs of a later method from its file. Imports no torch."""

import ast
from dataclasses import dataclass
from typing import Literal

from robustcore.config import Head, SupervisedConfig
from robustcore.jobs import SUPERVISED, JobSpec, Stage
from robustcore.protocol import BenchmarkProtocol
from robustcore.runtime.sources import PROJECT_ROOT
from robustmethods.later.config import LaterConfig, LaterSettings, NewStudentConfig
from robustmethods.settings_parser import evaluate_settings_class
from robustmethods.spec import MethodSpec

Domains = Literal["source", "target", "both"]


@dataclass(frozen=True)
class _JobBuilder:
    row_id: str
    entry_point: str
    domains: Domains
    teacher: MethodSpec | None
    is_new_student: bool

    def __call__(self, protocol: BenchmarkProtocol, settings: LaterSettings) -> JobSpec:
        is_robust = self.teacher is not None
        config = LaterConfig(
            schedule=protocol.build_target_schedule(settings.build_optimizer(), robust=is_robust),
            source_augmentation=protocol.source_augmentation,
            target_augmentation=protocol.target_augmentation,
            attack=protocol.attack if is_robust else None,
            eps_warmup=protocol.eps_warmup if is_robust else 0,
            settings=settings.model_dump(),
        )
        if self.teacher:
            start = self.teacher.build(protocol, protocol.settings_blocks[self.teacher.settings_key])
        else:
            start = _build_source_job(protocol, settings.build_head())
        network, parents = protocol.network, {"start": start}
        if self.is_new_student:
            network, parents = protocol.robust_network, {"teacher": start}
            config = NewStudentConfig(**dict(config), network=network, head=settings.build_head())
            if protocol.imported_split:  # The student must take the same input as the user's model, its teacher.
                parents["start"] = start.find_initial_job()
        splits = {"source": protocol.source_split, "target": protocol.target_split}
        data = {role: split for role, split in splits.items() if self.domains in (role, "both")}
        stage = Stage(f"later/{self.row_id}", self.entry_point)
        return protocol.trial.build_target_job(self.row_id, stage, config, network, data, parents)


def load_later_spec(
    row_id: str,
    entry_point: str,
    teacher: MethodSpec | None = None,
    *,
    domains: Domains = "both",
    is_new_student: bool = False,
    settings_of: MethodSpec | None = None,
) -> MethodSpec:
    """Return the spec of the method `entry_point` (`module:Class` in this package), which reads `domains`.

    Without `teacher`, the row is standard adaptation of a standard source model, in the protocol's teacher budget.
    With one, it is adversarial training in the student budget. It receives that row's model as `start`, or with
    `is_new_student` as `teacher`. Its settings are the file's `Settings` class, or those of the row `settings_of`.
    """
    file = PROJECT_ROOT / "robustmethods" / "later" / f"{entry_point.partition(':')[0]}.py"
    is_source_free = domains == "target" and teacher is not None and teacher.access == "source-model"
    return MethodSpec(
        row_id,
        _JobBuilder(row_id, f"robustmethods.later.{entry_point}", domains, teacher, is_new_student),
        settings_of.settings_key if settings_of else row_id,
        settings_of.settings_type if settings_of else evaluate_settings_class(ast.parse(file.read_bytes()), file),
        access="source-model" if is_source_free else "source-images",
        default_protocol=teacher.default_protocol if teacher else "ucat",
        is_robust_adaptation=teacher is not None and domains != "source",
        teacher=teacher,
    )


def _build_source_job(protocol: BenchmarkProtocol, head: Head) -> JobSpec:
    config = SupervisedConfig(
        network=protocol.network,
        head=head,
        schedule=protocol.build_source_schedule(protocol.optimizer, robust=False),
        augmentation=protocol.source_augmentation,
        attack=None,
        eps_warmup=0,
    )
    return protocol.trial.build_source_job("standard-source", SUPERVISED, config, config.network)
