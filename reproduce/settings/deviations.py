"""List how an experiment departs from the shipped `paper` profile."""

from reproduce.experiment import Experiment, get_task_name

_DISPLAY_ONLY_KEYS = ("curve_images", "figure_images", "mnist_m")
_MNIST_M_NOTES = {
    "ganin": "MNIST-M is read from Ganin's files, resized from 32 to the model's size.",
    "generated": "MNIST-M is made from MNIST and BSDS500 with a fixed seed, not read from Ganin's files.",
}


def list_deviations(experiment: Experiment) -> list[str]:
    if experiment.profile == "demo":
        return [
            "A demo: tiny runs" + ("." if experiment.user_domains else " on embedded digits, not on the paper's data.")
        ]
    domains = {split.domain for job in experiment.plan.jobs.values() for split in job.spec.data.values()}
    notes = _list_changed_settings(experiment)
    notes += [_MNIST_M_NOTES[domain.variant] for domain in domains if domain.dataset == "mnist-m"]
    if any(domain.is_photos for domain in domains):
        notes += dict.fromkeys(spec.photo_deviation for spec in experiment.list_used_methods() if spec.photo_deviation)
    return notes


def _list_changed_settings(experiment: Experiment) -> list[str]:
    params, tasks, used_blocks = experiment.params, experiment.tasks_used, experiment.list_used_blocks()
    tasks_by_text: dict[str, list[str]] = {}
    for task in tasks:
        for key, (value, paper_value) in params.compare_with_shipped(experiment.profile, task, "paper").items():
            if (block := key.partition(".")[0]) in params.method_blocks:
                is_relevant = block in used_blocks and experiment.has_effect(task, {key: paper_value})
            elif key == "usps_resize":
                is_relevant = any(
                    split.domain.dataset == "usps"
                    for job in experiment.plan.jobs.values()
                    if job.task == task
                    for split in job.spec.data.values()
                )
            else:
                is_relevant = block != "slurm" and not key.endswith(_DISPLAY_ONLY_KEYS)
            if is_relevant:
                text = f"{key} is {_format_value(value)} (paper profile: {_format_value(paper_value)})"
                tasks_by_text.setdefault(text, []).append(get_task_name(task))
    return [
        text if len(names) == len(tasks) else f"{text} on {', '.join(names)}" for text, names in tasks_by_text.items()
    ]


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return str(list(value))
    return f"{value:.4g}" if isinstance(value, float) else "null" if value is None else str(value)
