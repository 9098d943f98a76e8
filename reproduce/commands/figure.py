"""`reproduce figure`."""

from reproduce.commands import session
from reproduce.commands.session import Request, Show, split_names
from reproduce.experiment import get_task_name
from reproduce.figures.definitions import FIGURES
from reproduce.jobs import launch
from reproduce.jobs.outcome import Outcome
from reproduce.tables import terms
from reproduce.tables.definitions import PAPERS, parse_number
from robustcore.runtime.files import write_json
from robustcore.runtime.terminal import log_message

FORMAT_VERSION = 2


def run(request: Request, show: Show) -> tuple[terms.Json, Outcome]:
    paper = str(request.paper)
    number = parse_number(request.subject, paper, "figure", FIGURES)
    figure, experiment = FIGURES[paper][number], request.create_experiment(paper)
    rows = [*(split_names(request.rows) or figure.rows), *(file.stem for file in request.methods)]
    all_series = figure.plan_series(experiment, split_names(request.tasks), rows)
    experiment.warn_about_unused_overrides()
    name, tasks = f"{PAPERS[paper]} Figure {number}", ", ".join(map(get_task_name, experiment.tasks_used))
    subject = f"{figure.title} ({tasks})"
    if request.profile == "demo":
        title = f"Demo of {name} on embedded digits: {subject if rows else 'Sample images'}"
    else:
        title = f"{name} ({request.profile} profile): {subject if rows else figure.title}"
    models = [(series.row, model) for series in all_series for model in series.models]
    document: terms.Json = {
        "format_version": FORMAT_VERSION,
        "paper": paper,
        "figure": number,
        "profile": request.profile,
        "title": title,
        "note": figure.note,
        **terms.build_terms(experiment, models, figure.list_attacks(all_series)),
        "command": request.format_command(),
    }
    # The figure's own rows are the paper's choice, such as a source model without target steps.
    document["departures"] = {row: each for row, each in document["departures"].items() if row not in figure.rows}
    if request.dry_run:
        show(document := document | launch.describe_plan(experiment.plan, experiment.data_paths, request.executor))
        return document, Outcome()
    stem = request.get_output_stem("figures", f"{paper}-figure-{number}")
    session.check_outputs_are_replaceable(stem, (".png", ".pdf", ".json"))
    outcome = session.execute_experiment(experiment, request, stem)
    document |= {"trained": outcome.trained, "finished": False, "provenance": terms.build_provenance(experiment)}
    if experiment.plan.list_pending_jobs():
        log_message("The figure was not drawn, because some of its jobs are unfinished.", "red")
        show(document)
        return document, outcome

    from reproduce.figures.canvas import save_plot
    from reproduce.figures.plots import PLOTS

    paths = [stem.with_suffix(".png"), stem.with_suffix(".pdf")]
    write_json(stem.with_suffix(".json"), document)  # First, because it identifies the images as ours.
    data = save_plot(
        lambda canvas: PLOTS[figure.draw](canvas, experiment, all_series), document, stem, not request.no_title
    )
    document |= {"finished": True, "files": [path.name for path in paths], "data": data}
    write_json(stem.with_suffix(".json"), document)
    show(document := document | {"files": list(map(str, paths))})
    session.finish_output(experiment, outcome, stem, paths)
    return document, outcome
