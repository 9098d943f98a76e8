"""Inputs of the benchmarks, built from data in the dependencies so that they need no network."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.comparison import Options
from reproduce.experiment import Experiment, PlannedModel
from reproduce.jobs import launch
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from robustcore.config import Head, Network
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.data.paths import DataPaths
from robustcore.data.preprocessing import PixelArray
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.models.frozen import BATCH_NORM_TYPES


def make_patches(count: int, side: int, seed: int = 0) -> list[PixelArray]:
    """Return square crops, alternately from each of scikit-learn's two sample photos."""
    photos, draw = load_sample_images().images, np.random.default_rng(seed).integers
    corners = [(draw(photos[0].shape[0] - side), draw(photos[0].shape[1] - side)) for _ in range(count)]
    return [photos[index % 2][y : y + side, x : x + side] for index, (y, x) in enumerate(corners)]


def make_labelled_patches(
    count: int, side: int, size: int, classes: int, device: torch.device, seed: int
) -> LabelledDataset:
    images = ImageDataset(np.stack(make_patches(count, side, seed)), torch.arange(count), size)
    return LabelledDataset(images, torch.arange(count, device=device) % classes, tuple(map(str, range(classes))))


def write_patches(root: Path, count: int, side: int, seed: int = 0) -> Path:
    """Write JPEG files into two class directories under `root`."""
    for index, pixels in enumerate(make_patches(count, side, seed)):
        (directory := root / ("china", "flower")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)
    return root


@torch.no_grad()
def make_untrained_model(network: Network, head: Head, data: LabelledDataset) -> Classifier:
    """Return a model with random weights, BatchNorm statistics from `data` and no BatchNorm scale of zero."""
    torch.manual_seed(0)
    model = build_classifier(network.backbone, "none", head, data.classes, data.images.pixels.shape[1], network.size)
    norms = [norm for norm in model.modules() if isinstance(norm, BATCH_NORM_TYPES)]
    for norm in norms:
        norm.weight.clamp_(min=0.1)
        norm.momentum = 1
    model(data.images.batch(torch.arange(len(data))[:128], torch.device("cpu")))
    for norm in norms:
        norm.momentum = 0.1
    return model


def create_experiment(paper: str, profile: str, assignments: list[str], options: Options) -> Experiment:
    data_paths = DataPaths(options.workdir, options.data)
    return Experiment(paper, profile, Params(None, assignments), data_paths, Plan(Store(options.workdir)))


def execute_experiment(planned: Experiment, device: str) -> None:
    """Run the planned jobs that the work directory does not hold yet."""
    executor_options = launch.ExecutorOptions(device, yes=True)
    outcome = launch.execute_plan(
        planned.plan,
        planned.data_paths,
        executor_options,
        lambda job: planned.resolve_settings(job.task),
        "",
        lambda: None,
    )
    if outcome.exit_status:
        sys.exit("\n".join(failure.message for failure in outcome.failures) or outcome.exit_status)


def get_model_path(model: PlannedModel, planned: Experiment) -> Path:
    return planned.plan.store.get_model_path(model.job.key)
