"""Helpers for the tests of `reproduce adapt`."""

import csv
import io

import torch

from robustcore.data import cache, catalog, splits
from robustcore.data.paths import DataPaths
from tests.support import CPU, make_set_options, run_cli

SHORT_RUN_OPTIONS = [
    "--profile",
    "demo",
    "--device",
    "cpu",
    *make_set_options("evaluation={steps: 5, audit_images: 2}"),
]


CLASS_NAMES = ["=SUM(A1)", "[red]b&w <i>", "café au lait"]


def select_digits(demo, domain, part, counts):
    """Return `counts[label]` images of each class."""
    found = catalog.get_benchmark("embedded")[domain]
    data = splits.select_split(
        cache.read_domain(DataPaths(demo[0]).get_prepared_directory(found, 20)),
        catalog.SplitSpec(found, part, 20, True),
        CPU,
    )
    return data.select(torch.cat([(data.labels == label).nonzero()[:n, 0] for label, n in enumerate(counts)]))


def run_adapt(root, out, *arguments, target="target"):
    return run_cli(
        "adapt", "--target", root / target, "--out", out, "--workdir", root / "work", *SHORT_RUN_OPTIONS, *arguments
    )


def run_predict(model, *paths):
    result = run_cli("predict", model, *paths)
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out)))
