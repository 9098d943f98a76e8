"""Build the training and evaluation jobs of a table or figure under one protocol."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

from reproduce.jobs.plan import Job, Plan
from reproduce.settings.params import Params
from reproduce.settings.params_file import FlatSettings, flatten
from reproduce.settings.schema import Settings
from robustcore.config import EvaluationConfig
from robustcore.data import catalog
from robustcore.data.catalog import Domain
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.jobs import EVALUATION, EvaluationSplit
from robustcore.protocol import BenchmarkProtocol, Trial
from robustmethods.spec import MethodSpec

DEMO_TASKS = ("embedded/Hand:Print", "embedded/Print:Hand", "embedded/Hand:Blend")


def get_task_name(task: str) -> str:
    return task.partition("/")[2]


def format_variant(variant: FlatSettings, separator: str = ", ") -> str:
    """Return the swept values of a row as `ucat.margin=5, mine.weight=0.1`."""
    return separator.join(f"{key}={format_setting(value)}" for key, value in variant.items())


def format_setting(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "null" if value is None else str(value)


@dataclass(frozen=True)
class Selection:
    """The candidates of a search for one row, task and seed, and the choice among them."""

    selector: str
    draws: list[FlatSettings]  # Each candidate's values of the searched keys.
    jobs: list[Job]  # Each candidate's validation.
    evaluate_on: EvaluationSplit  # The split on which the selected candidate is scored.
    required_jobs: list[Job] = field(default_factory=list)  # `jobs` without those whose training failed.
    scores: dict[Job, float] = field(default_factory=dict)  # Empty until all of `required_jobs` are finished.

    @property
    def index(self) -> int | None:
        """The first candidate with the highest score."""
        return self.jobs.index(max(self.scores, key=self.scores.__getitem__)) if self.scores else None


@dataclass(frozen=True)
class PlannedModel:
    """One row's trained model on one task at one seed."""

    job: Job
    method: MethodSpec
    task: str
    protocol: BenchmarkProtocol
    settings: Settings
    variant: FlatSettings = field(default_factory=dict)  # Its values of the keys in --sweep.
    selection: Selection | None = None  # With --search.

    @property
    def is_placeholder(self) -> bool:
        """Whether this is the first candidate of a search that has not selected one yet."""
        return self.selection is not None and self.selection.index is None

    @property
    def trial(self) -> Trial:
        """The protocol's trial at this model's input size, with the split on which this model is scored."""
        trial = self.protocol.trial
        return replace(trial, size=self.job.spec.network.size, evaluate_on=(self.selection or trial).evaluate_on)


@dataclass
class Experiment:
    protocol_name: str
    profile: str
    params: Params
    data_paths: DataPaths
    plan: Plan
    is_strict: bool = False  # See BenchmarkProtocol.is_strict.
    user_domains: dict[str, Domain] | None = None  # A user's domains, in place of a listed benchmark's.
    tasks_used: dict[str, None] = field(default_factory=dict)
    # Settings that a table or figure reads itself, in addition to those that its rows read.
    keys_read: set[str] = field(default_factory=set)
    # The method and the fixed settings of each planned row, by task and row name.
    _rows: dict[str, dict[str, tuple[MethodSpec, FlatSettings]]] = field(
        default_factory=lambda: defaultdict(dict), init=False
    )

    def choose_tasks(self, tasks: list[str], names: list[str] | None) -> list[str]:
        """Return a table's tasks in this profile, or those of them in `names`."""
        if self.profile == "demo" and not self.user_domains and not tasks[0].startswith("embedded/"):
            tasks = list(DEMO_TASKS[: len(tasks)])
        available = {get_task_name(task): task for task in tasks}
        for name in names or []:
            if name not in available:
                raise make_unknown_name_error(f"task of the {self.profile} profile", name, available)
        return [task for name, task in available.items() if not names or name in names]

    def resolve_settings(self, task: str) -> Settings:
        return self.params.resolve(self.profile, task)

    def build_protocol(self, task: str, seed: int, settings: Settings) -> BenchmarkProtocol:
        self.tasks_used[task] = None
        if not (domains := self.user_domains):
            form = self._available_mnist_m_form if settings.mnist_m == "auto" else settings.mnist_m
            domains = catalog.get_benchmark(task.partition("/")[0], form)
        source, target = (settings.apply_usps_resize(domains[name]) for name in get_task_name(task).split(":"))
        return replace(settings.build_protocol(self.protocol_name, source, target, seed), is_strict=self.is_strict)

    @cached_property
    def _available_mnist_m_form(self) -> str:
        return self.data_paths.choose_mnist_m_form("auto")

    def add_model(
        self,
        task: str,
        method: str,
        seed: int,
        name: str | None = None,
        fixed: FlatSettings | None = None,
        variant: FlatSettings | None = None,
    ) -> PlannedModel:
        """Add the jobs of a row to the plan. `fixed` holds the settings that define it, and overrides `variant`."""
        spec, variant, row = self.params.find_method(method), variant or {}, name or method
        fixed = variant | (fixed or {})
        label = ",".join(filter(None, [row, format_variant(variant, ",").replace("/", "_")]))
        self._rows[task][label] = spec, fixed
        settings = self.params.resolve(self.profile, task, fixed)
        protocol = self.build_protocol(task, seed, settings)
        job_spec = spec.build_job(protocol, settings.get_block(spec.settings_key))
        job = self.plan.add(job_spec, task, None if job_spec.kind == "source" and not variant else label)
        blocks = {self.protocol_name, *spec.settings_keys, "compute"}
        job.parameters = job.parameters or dict(flatten(settings.model_dump(mode="json", include=blocks))) | variant
        return PlannedModel(job, spec, task, protocol, settings, variant)

    def add_evaluation(
        self, model: PlannedModel, attack: str | None, limit: int | None = None, target_draws: int = 0
    ) -> Job:
        """Add a job that scores `model` on the held-out target split: clean, and under `attack` if it is given."""
        split = model.trial.get_held_out_split(model.trial.target)
        config = EvaluationConfig(
            threat=model.protocol.threat if attack else None,
            attacks=(attack,) if attack else (),
            limit=limit if limit and limit < split.count else None,
            target_draws=target_draws,
        )
        name = f"{attack}-targeted" if target_draws else attack or "clean"
        return self.plan.add_evaluation(model.job, model.task, name, EVALUATION, config, {"data": split})

    def add_audit(self, model: PlannedModel) -> Job:
        settings = model.settings.evaluation
        return self.add_evaluation(model, settings.audit_attack, settings.audit_images)

    def list_used_methods(self) -> list[MethodSpec]:
        return [spec for rows in self._rows.values() for spec, _ in rows.values()]

    def list_used_blocks(self) -> set[str]:
        return {self.protocol_name}.union(*(spec.settings_keys for spec in self.list_used_methods()))

    def warn_about_unused_overrides(self) -> None:
        self.params.warn_about_unused_overrides(self.profile, list(self.tasks_used), self.has_effect)

    def has_effect(self, task: str, layer: FlatSettings) -> bool:
        """Return whether the settings in `layer` would change a job of any row that is planned for `task`."""

        def describe_row(spec: MethodSpec, *layers: FlatSettings) -> object:
            settings = self.params.resolve(self.profile, task, *layers)
            protocol = self.build_protocol(task, 0, settings)
            return protocol.threat, spec.build(protocol, settings.get_block(spec.settings_key)).describe_lineage()

        blocks = {key.partition(".")[0] for key in layer}
        rows = [row for row in self._rows[task].values() if blocks & {self.protocol_name, *row[0].settings_keys}]
        try:
            return not self.keys_read.isdisjoint(layer) or any(
                describe_row(spec, layer, fixed) != describe_row(spec, fixed) for spec, fixed in rows
            )
        except UserError:  # Another setting depends on it, as an epsilon of 2 does on norm=l2.
            return True
