"""`adapt` on a target whose class distribution differs from the source's."""

import pytest
import torch

from robustcore.data import cache, catalog, prepare, splits
from robustcore.data.paths import DataPaths
from tests.support import CPU, make_set_options, run_cli, save_images


def save_digits(workdir, domain_name, counts, directory, skipped_counts=None):
    """Save `counts[label]` images of each class, after skipping the first `skipped_counts[label]`."""
    domain = catalog.get_benchmark("embedded")[domain_name]
    prepare.ensure_prepared([(domain, 20)], DataPaths(workdir))
    prepared = cache.read_domain(DataPaths(workdir).get_prepared_directory(domain, 20))
    data = splits.select_split(prepared, catalog.SplitSpec(domain, "all", 20, labelled=True), CPU)
    ranges = zip(skipped_counts or [0] * len(counts), counts, strict=True)
    rows = [(data.labels == label).nonzero()[start : start + count, 0] for label, (start, count) in enumerate(ranges)]
    return save_images(data.select(torch.cat(rows)), directory)


@pytest.fixture(scope="module")
def shared_workdir(tmp_path_factory):
    """One store for all cases, so that each source model trains once."""
    return tmp_path_factory.mktemp("uneven")


@pytest.mark.parametrize(
    ("counts", "test_counts"),
    [([120] + [3] * 9, [40] + [1] * 9), ([40] * 3, [40] * 3)],
    ids=["80% one class", "lacks classes"],
)
@pytest.mark.parametrize("method", ["tuned", "both"])
def test_an_uneven_target_is_not_forced_into_balance(shared_workdir, tmp_path, counts, test_counts, method):
    arguments = ["--source", save_digits(shared_workdir, "Hand", [60] * 10, tmp_path / "source")]
    arguments += ["--target", save_digits(shared_workdir, "Print", counts, tmp_path / "target")]
    arguments += ["--test", save_digits(shared_workdir, "Print", test_counts, tmp_path / "test", skipped_counts=counts)]
    arguments += ["--out", tmp_path / "out", "--workdir", shared_workdir, "--method", method, "--profile", "demo"]
    arguments += ["--device", "cpu", *make_set_options("evaluation={steps: 1, audit_images: 1}"), "--json"]
    report = run_cli("adapt", *arguments).json
    assert report["held_out"] == report["agreement"]["n"] == sum(counts) // 10
    scores = report["test"]
    assert scores["student"]["clean"]["percent"] >= scores["unadapted"]["clean"]["percent"]
