"""The `adapt` command: plan and run the jobs, then write the models and the report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from reproduce.adapt import domains, page, recipe, report
from reproduce.adapt.inputs import AdaptOptions, read_inputs
from reproduce.adapt.outputs import OutputDirectory
from reproduce.jobs import launch, tensorboard_links
from reproduce.jobs.outcome import Unfinished
from reproduce.jobs.plan import Job, Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from robustcore.data.catalog import OWN_SMALL
from robustcore.data.paths import DataPaths
from robustcore.errors import format_count
from robustcore.runtime import devices
from robustcore.runtime.files import hash_file
from robustcore.runtime.terminal import log_message

FORMAT_VERSION = 1


def adapt(
    options: AdaptOptions,
    output_directory: Path,
    params: Params,
    profile: str | None,
    workdir: Path,
    executor_options: launch.ExecutorOptions,
    overwrite: bool,
    dry_run: bool,
) -> dict[str, Any]:
    """Return the report, which is also written to `output_directory`, or with `dry_run` the plan."""
    device = executor_options.device  # A dry run may name a GPU that this machine lacks.
    profile = profile or (
        "paper" if device.startswith("cuda") or devices.choose_device(device).type == "cuda" else "quick"
    )
    executor_options = replace(executor_options, unattended=executor_options.unattended or profile == "demo")
    inputs = read_inputs(options)
    overlap_warnings = [
        f"--test shares {format_count(count, 'image')} with --{name}. Shared images are excluded from training."
        for name, count in inputs.overlap_counts.items()
        if count
    ]
    for warning in overlap_warnings:
        log_message(warning, "yellow")
    chosen = recipe.build_recipe(options, inputs, params, profile, workdir)
    plan, data_paths = Plan(Store(workdir)), DataPaths(workdir)
    models = {role: (plan.add(spec, chosen.task), data) for role, (spec, data) in chosen.models.items()}
    jobs, target = {role: job for role, (job, _) in models.items()}, models["teacher"][1]
    last_role = list(jobs)[-1]
    report_jobs = report.add_report_jobs(plan, models, chosen.threat, chosen.settings.evaluation, chosen.test)
    _log_recipe(chosen, jobs, profile)
    if dry_run:
        return launch.describe_plan(plan, data_paths, executor_options)
    outputs = OutputDirectory(output_directory, plan, jobs, overwrite)
    view = f"adapt/{jobs[last_role].identity}"

    def prepare_run() -> None:
        splits = (split for job in plan.list_pending_jobs() for split in job.spec.data.values())
        domains.prepare_domains(splits, chosen.images_by_domain, data_paths)
        tensorboard_links.link_runs(plan, view)
        outputs.write_models()

    advice = "--profile quick, a smaller --backbone or --size"
    outcome = launch.execute_plan(
        plan,
        data_paths,
        executor_options,
        lambda job: chosen.settings,
        advice,
        prepare_run,
        on_job_finished=outputs.write_models,
    )
    outputs.write_models()
    if plan.list_pending_jobs():
        raise Unfinished(outcome)
    document: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "method": chosen.method,
        "profile": profile,
        "until": options.until,
        "norm": chosen.threat.norm,
        "eps": chosen.threat.eps,
        "images": target.domain.count("all"),
        "held_out": target.domain.test,
        "labelled_images": len(inputs.labels.files) if inputs.labels else 0,
        "excluded_test_images": inputs.overlap_counts,
        "classes": list(target.domain.classes),
        "models": {role: str(path) for role, path in outputs.model_paths.items()},
        "model_digests": {role: hash_file(path) for role, path in outputs.model_paths.items()},
        "networks": {role: job.spec.network.model_dump(exclude={"weights"}) for role, job in jobs.items()},
        "trained": outcome.trained,
        **report.collect_results(plan, report_jobs, target.domain.classes, inputs.test.labels if inputs.test else []),
        "provenance": plan.describe_provenance(),
    }
    document["warnings"] += overlap_warnings
    predicted = plan.get_result(report_jobs.predictions[last_role])
    outputs.write_report(document, page.render_page(document, predicted, inputs.target.files))
    tensorboard_links.link_runs(plan, view)
    for reason in document["check"]["reasons"]:
        log_message(f"Not trusted: {reason}", "bold red")
    return document


def _log_recipe(chosen: recipe.Recipe, jobs: dict[str, Job], profile: str) -> None:
    domain = chosen.models["teacher"][1].domain
    images = format_count(domain.count("all"), "small image" if domain.dataset == OWN_SMALL else "photo")
    classes = format_count(len(domain.classes), "class")
    threat = report.format_threat(chosen.threat.eps, chosen.threat.norm)
    log_message(f"{chosen.method} for {images} of {classes}, at {threat}.")
    for role, job in jobs.items():
        network, schedule = job.spec.network, getattr(job.spec.config, "schedule", None)
        budget = "no gradient steps"
        if schedule:
            budget = f"{format_count(schedule.steps, 'step')} of {format_count(schedule.batch_size, 'image')}"
        clip = getattr(job.spec.config, "clip", None)
        name = network.backbone + (f" and CLIP {clip.model}" if clip else "")
        log_message(f"  {role}: {name} at {network.size} x {network.size}, {budget}")
    log_message(f"Profile: {profile}. --eps, --backbone, --size, --profile and --set override these choices.")
