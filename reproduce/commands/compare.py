"""`reproduce compare`: any rows under one protocol, on a listed benchmark or on a user's directory."""

from pathlib import Path

from reproduce.adapt import defaults, domains
from reproduce.adapt.directory_benchmark import read_directory_benchmark
from reproduce.commands.session import Request, Show
from reproduce.commands.table import build_table
from reproduce.jobs.outcome import Outcome
from reproduce.tables.definitions import COMPARISON_PROTOCOL, define_comparison
from reproduce.tables.terms import Json
from robustcore.data import catalog
from robustcore.errors import make_unknown_name_error


def run(request: Request, show: Show) -> tuple[Json, Outcome]:
    experiment, root, directory = request.create_experiment(COMPARISON_PROTOCOL), Path(request.subject), None
    if request.subject not in catalog.BENCHMARKS:
        if not root.is_dir():
            raise make_unknown_name_error("benchmark or directory", request.subject, catalog.BENCHMARKS)
        directory = read_directory_benchmark(root, [request.workdir, request.out or request.workdir])
    table = define_comparison(
        root.resolve().name if directory else request.subject, directory.tasks if directory else None
    )
    experiment.is_strict, experiment.user_domains = True, directory.domains if directory else None

    params, task = experiment.params, experiment.choose_tasks(table.tasks, None)[0]
    settings = experiment.resolve_settings(task)
    params.propose(defaults.propose_threat(request.eps, request.norm))
    network = settings.get_networks()[COMPARISON_PROTOCOL]
    fields = defaults.choose_network_fields(network, directory.side if directory else None, request.backbone, None)
    params.propose(defaults.propose_network(fields, [COMPARISON_PROTOCOL]))
    if directory:
        image_count = max(domain.train for domain in directory.domains.values())
        params.propose(defaults.propose_budgets(settings, image_count, image_count))
    if directory or request.backbone:
        for spec in params.methods.values():
            params.propose(spec.propose_for_network(settings, network.copy_with(**fields)))

    def prepare_data() -> None:
        if directory:
            splits = [split for job in experiment.plan.list_pending_jobs() for split in job.spec.data.values()]
            domains.prepare_domains(splits, directory.images, experiment.data_paths)

    stem = request.get_output_stem(
        "tables", f"compare-{table.benchmark}", *([str(root.resolve())] if directory else [])
    )
    return build_table(table, experiment, request, stem, show, prepare_data)
