"""Reporting on a job: the progress bar, TensorBoard events, and accuracy curves on the target domain."""

import shutil
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from torch.nn import functional as F
from torch.utils.tensorboard import RecordWriter, summary

from reproduce.jobs.estimate import CURVE_ATTACK, CURVE_POINT_COUNT
from reproduce.jobs.plan import Job
from robustcore.config import Threat
from robustcore.data.images import LabelledDataset
from robustcore.errors import escape_control_characters
from robustcore.evaluation.evaluator import Evaluator
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime.terminal import bar, log_message
from robustcore.training.loop import History, Monitor
from robustcore.training.method import RunContext

_SAMPLE_IMAGE_COUNT = 8


class EventWriter:
    """Write TensorBoard events synchronously. On a full disk, SummaryWriter's thread would print a traceback."""

    def __init__(self, job_directory: Path) -> None:
        directory = job_directory / "tensorboard"
        shutil.rmtree(directory, ignore_errors=True)  # A resumed job writes its whole history again.
        directory.mkdir(parents=True)
        self.records = RecordWriter((directory / f"events.out.tfevents.{time.time():.0f}").open("wb"))
        self.records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write_summaries(self, summaries: list[Any], step: int = 0) -> None:
        for item in summaries:
            self.records.write(Event(wall_time=time.time(), step=step, summary=item).SerializeToString())
        self.records.flush()

    def write_scalars(self, scalars: dict[str, float], step: int = 0) -> None:
        self.write_summaries([summary.scalar(name, value) for name, value in scalars.items() if "/" in name], step)

    def close(self) -> None:
        self.records.close()


class TrainingMonitor(Monitor):
    """The monitor holds the labelled target images, and the method does not.

    Its attack uses separate random generators, so monitoring changes no weight.
    """

    def __init__(
        self, name: str, directory: Path, run: RunContext, curve_data: LabelledDataset | None, start_time: float
    ) -> None:
        self.name, self.run, self.curve_data, self.start_time = name, run, curve_data, start_time
        self.writer = EventWriter(directory)
        self.progress_task = bar.add_task(escape_control_characters(name))
        self.view: FrozenView | None = None
        self.view_model: Classifier | None = None

    def start(self, history: History, step: int, steps: int) -> None:
        self.step_count, self.last_logged_step = steps, step
        self.start_time -= history[-1]["seconds"] if history else 0  # Include the time before an interruption.
        bar.reset(self.progress_task, total=steps, completed=step)
        if step:
            log_message(f"Resuming {self.name} at step {step} of {steps}")
        for row in history:
            self.writer.write_scalars(row, int(row["step"]))

    def advance(self) -> None:
        bar.advance(self.progress_task)

    def log(self, row: dict[str, float], model: Classifier) -> dict[str, float]:
        step = int(row["step"])
        previous_point, point = (s * CURVE_POINT_COUNT // self.step_count for s in (self.last_logged_step, step))
        accuracies = (
            self._measure_accuracies(model, self.curve_data) if self.curve_data and point > previous_point else {}
        )
        self.last_logged_step = step
        self.writer.write_scalars(row | accuracies, step)
        return accuracies | {"seconds": time.monotonic() - self.start_time}

    def close(self) -> None:
        bar.remove_task(self.progress_task)
        self.writer.close()

    def _measure_accuracies(self, model: Classifier, data: LabelledDataset) -> dict[str, float]:
        if self.view is None or self.view_model is not model:
            self.view, self.view_model = FrozenView(model), model
        self.view.refresh()
        # For so few images, building a low-precision search model at each point would cost more than it saves.
        evaluator = Evaluator(self.view, data, self.run, low_precision=False)
        masks = {"target/clean": evaluator.find_correct()}
        if model.threat:
            masks["target/robust"] = evaluator.find_robust(CURVE_ATTACK, model.threat, masks["target/clean"])
        return {name: evaluator.compute_scores(mask)["accuracy"] for name, mask in masks.items()}


def log_evaluation(
    job: Job, directory: Path, result: dict[str, Any], model: Classifier, data: LabelledDataset, run: RunContext
) -> None:
    """Log the hyperparameters with the final metrics, and clean images above their adversarial versions."""
    parameters = job.get_parameters() | {"run": job.parents["model"].name, "seed": run.seed}
    metrics = {f"final/{name}": score["accuracy"] for name, score in result["scores"].items()}
    with closing(EventWriter(directory)) as writer:
        # The first summary would fix the columns for all runs. Without it, TensorBoard shows the union of their keys.
        writer.write_summaries(list(summary.hparams(parameters, metrics))[1:])
        writer.write_scalars(metrics)
        if job.spec.name.startswith("pgd") and (threat := job.description["settings"]["threat"]):
            evaluator = Evaluator(FrozenView(model), data.sample(_SAMPLE_IMAGE_COUNT), run)
            perturb = partial(evaluator.attack_batch, CURVE_ATTACK, Threat(**threat))
            batches = list(evaluator.iterate_batches(torch.ones(len(evaluator.data), dtype=torch.bool)))
            rows = [torch.cat([batch[1] for batch in batches]), torch.cat([perturb(*batch) for batch in batches])]
            tiles = F.pad(torch.stack(rows).detach().cpu(), (1, 1, 1, 1), value=1)  # [row, image, channel, y, x]
            grid = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).mul(255).round().byte().numpy()
            writer.write_summaries([summary.image("clean above adversarial", grid, dataformats="HWC")])
            Image.fromarray(grid).save(directory / "samples.png")
