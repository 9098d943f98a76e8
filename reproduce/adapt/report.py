"""The report of `adapt`: label-free diagnostics, and the accuracy on a labelled sample if there is one."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from rich import box
from rich.table import Table

from reproduce.adapt import check
from reproduce.adapt.check import format_score, make_score
from reproduce.jobs.plan import Job, Plan
from reproduce.output import make_output_console
from reproduce.settings.schema import Evaluation
from robustcore.config import EvaluationConfig, Threat
from robustcore.data.catalog import Domain, SplitSpec
from robustcore.errors import escape_control_characters, format_count
from robustcore.jobs import EVALUATION, PREDICTIONS, STABILITY, JobSpec, Stage
from robustmethods.tuned.rows import SOURCE_PROTOTYPES, TARGET_PROTOTYPES

_PREDICTED_IMAGES = 500
_MIN_EFFECTIVE_CLASS_RATIO = 0.5  # Between a model and the one that it learned from.
_CURVE_FACTORS = (0, 0.5, 1, 2)  # Multiples of epsilon.
_MAX_SHOWN_CLASSES = 5


@dataclass(frozen=True)
class ReportJobs:
    """The evaluation jobs of a report. Dictionaries are keyed by the model's role."""

    predictions: dict[str, Job]  # Without `unadapted` if the teacher's job gives that result too.
    tests: dict[str, tuple[Job, Job]]  # PGD on all images, and the audit of a sample.
    test_predictions: dict[str, Job]  # Of the last model.
    # The rest is empty without a student.
    held_out: list[Job] = field(default_factory=list)  # The student's and the teacher's predictions.
    stability: Job | None = None
    curve: dict[float, Job] = field(default_factory=dict)  # By epsilon.


def add_report_jobs(
    plan: Plan, models: dict[str, tuple[Job, SplitSpec]], threat: Threat, settings: Evaluation, test: Domain | None
) -> ReportJobs:
    """`models` maps each role to its job, and to the target split at that model's input size."""

    def add_job(role: str, name: str, stage: Stage, config: EvaluationConfig, split: str) -> Job:
        model, data = models[role]
        if test and split == "test":
            domain = replace(test, side=data.domain.side, variant=data.domain.variant)
            data = replace(data, domain=domain, labelled=stage == EVALUATION)
        elif split == "held out" and data.domain.test:
            data = replace(data, part="test")
        return plan.add_evaluation(model, model.task, name, stage, config, {"data": data})

    pgd = f"pgd-{settings.steps}"
    sampled = EvaluationConfig(threat=None, limit=_PREDICTED_IMAGES)
    full_test = EvaluationConfig(threat=threat, attacks=(pgd,))
    audit = EvaluationConfig(threat=threat, attacks=(f"{pgd}+{settings.audit_attack}",), limit=settings.audit_images)
    # PGD runs on the audit's sample too, so that both attacks have a score for the same images.
    test_audit = (
        audit.copy_with(attacks=(pgd, *audit.attacks)) if test and test.train > settings.audit_images else audit
    )
    tests = {
        role: (
            add_job(role, pgd, EVALUATION, full_test, "test"),
            add_job(role, settings.audit_attack, EVALUATION, test_audit, "test"),
        )
        for role in (models if test else ())
    }
    report_jobs = ReportJobs(
        _add_prediction_jobs(plan, models, sampled),
        tests,
        {
            role: add_job(role, "test-predictions", PREDICTIONS, sampled.copy_with(limit=None), "test")
            for role in list(tests)[-1:]
        },
    )
    if "student" not in models:
        return report_jobs

    def add_curve_job(factor: float) -> Job:
        scaled = threat.copy_with(eps=factor * threat.eps, step_size=factor * threat.step_size)
        config, name = audit.copy_with(threat=scaled, attacks=(pgd,)), f"curve-{factor}"
        return add_job("student", name, EVALUATION if test else STABILITY, config, "test" if test else "held out")

    return replace(
        report_jobs,
        held_out=[add_job(role, "held-out", PREDICTIONS, sampled, "held out") for role in ("student", "teacher")],
        stability=add_job("student", "stability", STABILITY, audit, "held out"),
        curve={factor * threat.eps: add_curve_job(factor) for factor in _CURVE_FACTORS},
    )


def _add_prediction_jobs(
    plan: Plan, models: dict[str, tuple[Job, SplitSpec]], config: EvaluationConfig
) -> dict[str, Job]:
    """A frozen teacher has the encoders of its source model, so one job extracts the features for both."""
    unadapted, jobs = models["unadapted"][0].spec, {}
    shares_features = unadapted.stage == SOURCE_PROTOTYPES and models["teacher"][0].spec.stage == TARGET_PROTOTYPES
    for role, (model, data) in models.items():
        if role == "unadapted" and shares_features:
            continue
        parents = {"model": model.spec} | ({"unadapted": unadapted} if role == "teacher" and shares_features else {})
        seed, network = model.spec.seed, model.spec.network
        spec = JobSpec("evaluate", "predictions", PREDICTIONS, config, seed, network, {"data": data}, parents)
        jobs[role] = plan.add(spec, model.task)
    return jobs


def collect_results(
    plan: Plan, report_jobs: ReportJobs, classes: tuple[str, ...], test_labels: list[int]
) -> dict[str, Any]:
    jobs = report_jobs.predictions
    predicted = {role: plan.get_result(job) for role, job in jobs.items()}
    if "unadapted" not in jobs:
        predicted = {"unadapted": predicted["teacher"]["unadapted"]} | predicted
    counts = {role: Counter(classes[label] for label in result["predictions"]) for role, result in predicted.items()}
    adapted_role = "student" if jobs["teacher"] is jobs.get("unadapted") else "teacher"
    collapse_criteria = [check.check_collapse(role, counts[role]) for role in jobs if role != "unadapted"]
    criteria = [*collapse_criteria[::-1], *check.check_target(predicted["unadapted"], predicted[adapted_role])]
    agreement = stability = None
    if report_jobs.stability:
        agreement = check.score_agreement(*(plan.get_result(job)["predictions"] for job in report_jobs.held_out))
        stability = _read_attack_score(plan.get_result(report_jobs.stability))
        criteria += check.check_student(agreement, stability)
    verdict = check.summarize_criteria(criteria)
    return {
        "check": verdict,
        "agreement": agreement,
        "stability": stability,
        "curve": [{"eps": eps, **_read_attack_score(plan.get_result(job))} for eps, job in report_jobs.curve.items()]
        or None,
        "predicted": {role: {name: counted[name] for name in classes} for role, counted in counts.items()},
        "effective_classes": {role: count_effective_classes(counted) for role, counted in counts.items()},
        "collapsed": not collapse_criteria[-1].passed,
        "warnings": [*verdict["reasons"], *list_warnings(counts)],
        "test": {role: _collect_test_scores(plan, pair) for role, pair in report_jobs.tests.items()} or None,
        "confusion": {
            role: _count_confusions(plan.get_result(job), test_labels, len(classes))
            for role, job in report_jobs.test_predictions.items()
        }
        or None,
    }


def count_effective_classes(counts: Counter[str]) -> float:
    """Return the exponential of the entropy of the class distribution."""
    fractions = [count / counts.total() for count in counts.values() if count]
    return math.exp(-sum(fraction * math.log(fraction) for fraction in fractions))


def list_warnings(counts: dict[str, Counter[str]]) -> list[str]:
    """Warn about each model that predicts far fewer classes than the one before it."""
    effective = {role: count_effective_classes(counted) for role, counted in counts.items()}
    return [
        f"Possible collapse: the {later} model predicts {effective[later]:.1f} effective classes, and the {earlier} "
        f"one {effective[earlier]:.1f}. Check it with --test."
        for earlier, later in pairwise(effective)
        if effective[later] < _MIN_EFFECTIVE_CLASS_RATIO * effective[earlier]
    ]


def format_threat(eps: float, norm: str) -> str:
    return f"L2 {eps:.3g}" if norm == "l2" else f"L-inf {eps * 255:.3g}/255"


def print_report(report: dict[str, Any]) -> None:
    console, role = make_output_console(), list(report["models"])[-1]

    def print_line(line: str, style: str | None = None) -> None:
        console.print(escape_control_characters(line), style=style, soft_wrap=True)

    threat, counts = format_threat(report["eps"], report["norm"]), Counter(report["predicted"][role])
    print_line(f"{report['method']} at {threat}, on {report['images']:,} target images", "bold")
    if report["labelled_images"]:
        print_line(f"Training included {format_count(report['labelled_images'], 'labelled image')} from --labels.")
    for criterion in report["check"]["criteria"]:
        outcome = "passed" if criterion["passed"] else "FAILED"
        print_line(f"  {outcome}: {criterion['description']} {format_score(criterion)} images")
    if role == "student":
        print_line(
            f"The student's agreement and stability are of {report['held_out']:,} images held out from training."
            if report["held_out"]
            else "The images are too few for a held-out split, so the student's agreement and stability are optimistic."
        )
    effective = ", ".join(f"{name} {value:.1f}" for name, value in report["effective_classes"].items())
    largest = ", ".join(
        f"{name} {count / counts.total():.0%}" for name, count in (+counts).most_common(_MAX_SHOWN_CLASSES)
    )
    print_line(f"Classes predicted: {len(+counts)} of {len(counts)} (effective: {effective}). The largest: {largest}")
    print_line(
        "None of these is an accuracy." + " --test DIR measures that on a labelled sample." * (not report["test"])
    )
    if report["test"]:
        table = Table("Accuracy on --test", *report["test"][role], box=box.HORIZONTALS, pad_edge=False)
        for name, scores in report["test"].items():
            table.add_row(name, *map(format_score, scores.values()))
        console.print(table)
    for warning in report["warnings"]:
        print_line(f"Warning: {warning}", "yellow")
    if not report["check"]["trusted"]:
        print_line("Do not trust this result: the label-free check failed.", "bold red")
    else:
        next_step = " The same command without --until trains the robust student." * (role == "teacher")
        print_line(f"The label-free check passed.{next_step}", "bold green")


def _collect_test_scores(plan: Plan, jobs: tuple[Job, Job]) -> dict[str, Any]:
    """Return the scores by attack. The audit's PGD score gets the suffix `-sample`; its clean score is omitted."""
    full, audit = map(plan.get_result, jobs)
    scores = {name: make_score(score["accuracy"], full["n"]) for name, score in full["scores"].items()}
    for name, score in audit["scores"].items():
        if name != "clean":
            scores[f"{name}-sample" if name in scores else name] = make_score(score["accuracy"], audit["n"])
    return dict(sorted(scores.items()))


def _read_attack_score(result: dict[str, Any]) -> check.Score:
    """Return the score of the only attack of a stability job or an evaluation job."""
    percentages = result.get("stable") or {name: score["accuracy"] for name, score in result["scores"].items()}
    (attack,) = percentages.keys() - {"clean"}
    return make_score(percentages[attack], result["n"]) | {"attack": attack}


def _count_confusions(predicted: dict[str, Any], labels: list[int], class_count: int) -> list[list[int]]:
    """Return the confusion matrix, with one row for each true class."""
    counts = Counter(zip((labels[row] for row in predicted["rows"]), predicted["predictions"], strict=True))
    return [[counts[label, prediction] for prediction in range(class_count)] for label in range(class_count)]
