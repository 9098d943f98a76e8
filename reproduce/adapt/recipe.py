"""Build the protocol and the jobs for the images and the model that a user gave to `adapt`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from reproduce.adapt import defaults, source_model
from reproduce.adapt.domains import ImageFiles
from reproduce.adapt.inputs import AdaptInputs, AdaptOptions
from reproduce.settings.params import Params
from reproduce.settings.params_file import FlatSettings
from reproduce.settings.schema import Settings
from robustcore.config import Threat
from robustcore.data.catalog import OWN_SMALL, Domain, SplitSpec
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.jobs import JobSpec
from robustcore.protocol import BenchmarkProtocol
from robustmethods.registry import PROTOCOLS
from robustmethods.spec import MethodSpec
from robustmethods.tuned import rows as tuned


@dataclass(frozen=True)
class Recipe:
    method: str
    settings: Settings
    task: str
    threat: Threat
    # The jobs of the roles unadapted, teacher and (without --until) student, each with its target split.
    models: dict[str, tuple[JobSpec, SplitSpec]]
    test: Domain | None
    images_by_domain: dict[str, ImageFiles]  # By domain name.


def build_recipe(options: AdaptOptions, inputs: AdaptInputs, params: Params, profile: str, workdir: Path) -> Recipe:
    spec, target, source, model = _find_method(options.method, params), inputs.target, inputs.source, inputs.model
    dataset = defaults.get_dataset_name(inputs.side)
    task = f"{dataset}/source:target"
    target_domain = target.domain(dataset, defaults.count_held_out(len(target.files)))
    imported_domain = model.architecture.preprocessing.apply_to_domain(target_domain) if model else target_domain
    imported = source_model.build_import_job(model, workdir) if model else None
    source_domain = Domain(dataset, "absent", target.classes, 1, 1)
    if source:
        fraction = PROTOCOLS[spec.default_protocol].source_held_out_fraction
        source_domain = source.domain(dataset, math.ceil(fraction * len(source.files)))

    def build_row(domain: Domain, *layers: FlatSettings) -> tuple[BenchmarkProtocol, JobSpec]:
        settings = params.resolve(profile, task, *layers)
        protocol = settings.build_protocol(spec.default_protocol, source_domain, domain, settings.seeds[0])
        protocol = replace(protocol, trial=replace(protocol.trial, evaluate_on="test", curve_images=0))
        if imported:
            split = SplitSpec(imported_domain, "train", imported.network.size, labelled=False)
            protocol = replace(protocol, is_source_free=True, imported_split=split)
        job = spec.build_job(protocol, settings.get_block(spec.settings_key))
        return protocol, _replace_source_jobs(job, imported) if imported else job

    settings, (protocol, student) = params.resolve(profile, task), build_row(target_domain)
    if not source and any(
        source_domain == each.domain for job in student.iterate_lineage() for each in job.data.values()
    ):
        raise UserError(f"{spec.id} reads the source images. Give --source, or another method such as tuned.")
    eps, norm = options.eps, options.norm or (model.threat.norm if model and model.threat else None)
    if eps is None and model and model.threat and model.threat.norm == norm:
        # The model's epsilon applies unless the settings name another.
        is_changed = f"{spec.default_protocol}.attack.eps" in params.compare_with_shipped(profile, task, profile)
        eps, norm = (None, options.norm) if is_changed else (model.threat.eps, norm)
    params.propose(defaults.propose_threat(eps, norm))
    params.propose(defaults.propose_budgets(settings, len((source or target).files), len(target.files)))
    # A method's own network is the student's if the student continues from an earlier job.
    blocks = settings.get_networks() if dataset == OWN_SMALL or "start" in student.parents else PROTOCOLS
    if imported and student.find_initial_job() is imported:
        if options.backbone and not imported.network.backbone.endswith(options.backbone):
            raise UserError(f"{spec.id} continues training the given {imported.network.backbone}. Omit --backbone.")
        params.propose(defaults.propose_network(dict(imported.network), blocks))
        training_domain = imported_domain
    else:
        size = None if model else options.size
        fields = defaults.choose_network_fields(protocol.network, inputs.side, options.backbone, size)
        params.propose(defaults.propose_network(fields, blocks))
        training_domain = target_domain
        params.propose(spec.propose_for_network(settings, build_row(target_domain)[1].network))

    protocol, student = build_row(training_domain)
    if options.backbone and not student.network.backbone.endswith(options.backbone):
        raise UserError(f"{spec.id} trains {student.network.backbone}, so --backbone does not apply. Use --set.")

    def has_effect(task: str, layer: FlatSettings) -> bool:
        return build_row(training_domain, layer)[1].describe_lineage() != student.describe_lineage()

    params.warn_about_unused_overrides(profile, [task], has_effect)
    labels_domain = inputs.labels.domain(dataset) if inputs.labels else None
    if labels_domain:
        if student.stage != tuned.STUDENT:
            raise UserError(f"{spec.id} cannot train on --labels. Use --method tuned.")
        student = tuned.add_labelled_images(
            student, replace(labels_domain, side=training_domain.side, variant=training_domain.variant)
        )
    teacher = student.parents.get("teacher") or student.parents.get("start", student)
    jobs = {"unadapted": list(teacher.iterate_lineage())[-1], "teacher": teacher, "student": student}
    if options.until:
        if teacher in (student, jobs["unadapted"]):
            raise UserError(f"{spec.id} has no adapted teacher, so --until teacher does not apply.")
        del jobs["student"]
    models = {
        role: (
            job,
            SplitSpec(imported_domain if job is imported else training_domain, "train", job.network.size, False),
        )
        for role, job in jobs.items()
    }
    test_domain = inputs.test.domain(dataset) if inputs.test else None
    pairs = (
        (source_domain, source),
        (target_domain, target),
        (test_domain, inputs.test),
        (labels_domain, inputs.labels),
    )
    images = {domain.name: files for domain, files in pairs if domain and files}
    return Recipe(spec.id, params.resolve(profile, task), task, protocol.threat, models, test_domain, images)


def _find_method(name: str, params: Params) -> MethodSpec:
    """Return the spec of `name` if it trains a robust target model without target labels."""
    available = [spec.id for spec in params.methods.values() if spec.is_robust_adaptation and not spec.is_oracle]
    if not name.endswith(".py") and name not in available:
        raise make_unknown_name_error("method", name, available)
    return params.find_method(name)


def _replace_source_jobs(job: JobSpec, replacement: JobSpec) -> JobSpec:
    """Return `job` with `replacement` in place of every source model among its ancestors, standard or robust."""
    if job.kind == "source":
        return replacement
    return replace(job, parents={role: _replace_source_jobs(each, replacement) for role, each in job.parents.items()})
