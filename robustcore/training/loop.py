"""The training loop, with logging, checkpoints and exact resume."""

from pathlib import Path

import torch

from robustcore.errors import TrainingError, UserError
from robustcore.models.classifier import Classifier
from robustcore.runtime import distributed
from robustcore.runtime.checkpoints import CheckpointFile
from robustcore.training import memory
from robustcore.training.method import Method, Scalars
from robustcore.training.step import StepRunner

History = list[dict[str, float]]


class Monitor:
    """Observes a run. Methods have no reference to it, so the labels that it holds cannot affect the weights."""

    def start(self, history: History, step: int, steps: int) -> None:
        """Called before the first step. `history` holds the rows of a resumed run."""

    def advance(self) -> None:
        """Called after each step."""

    def log(self, row: dict[str, float], model: Classifier) -> dict[str, float]:
        """Receive a row of mean scalars, and return further values to store with it."""
        return {}


def fit(method: Method, checkpoint: Path, monitor: Monitor) -> History:
    """Train the method's model to the end of its schedule, resuming from `checkpoint` if that exists."""
    schedule, world_size = method.schedule, distributed.get_world_size()
    if schedule.batch_size < 2 * world_size:
        raise UserError(
            f"batch_size={schedule.batch_size} must be at least 2 * world_size={world_size}. "
            "Increase batch_size or launch fewer processes."
        )
    runner, checkpoint_file = StepRunner(method), CheckpointFile(checkpoint)
    memory.check_batch_fits(method)
    first_step = 0
    history: History = []
    if state := checkpoint_file.load():
        method.load_state_dict(state["method"])
        for optimizer, optimizer_state in zip(runner.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        first_step, history = state["step"], state["history"]

    monitor.start(history, first_step, schedule.steps)
    log_interval = max(1, min(50, schedule.steps // 50))
    window: list[Scalars] = []
    for step in range(first_step, schedule.steps):
        window.append(runner.run(step))
        monitor.advance()
        step_count = step + 1
        if step_count % log_interval and step_count < schedule.steps:
            continue

        row = {"step": float(step_count), **_compute_means(window)}  # The loop waits for the device only here.
        row["schedule/learning_rate"] = float(runner.optimizers[0].rates[0])
        window.clear()
        _check_finite(method, row)
        with distributed.run_locally():
            history.append(row | monitor.log(row, method.model))
        if checkpoint_file.is_due() and step_count < schedule.steps and distributed.get_rank() == 0:
            optimizers = [optimizer.state_dict() for optimizer in runner.optimizers]
            checkpoint_file.save(
                {"method": method.state_dict(), "optimizers": optimizers, "step": step_count, "history": history}
            )
    return history


def _compute_means(window: list[Scalars]) -> dict[str, float]:
    names = dict.fromkeys(name for scalars in window for name in scalars)
    means = [torch.stack([scalars[name] for scalars in window if name in scalars]).mean() for name in names]
    return dict(zip(names, torch.stack(means).tolist(), strict=True))


def _check_finite(method: Method, row: dict[str, float]) -> None:
    sums = torch.stack([value.sum() for value in method.model.state_dict().values() if value.is_floating_point()])
    if not (sums.sum() + row["loss/total"]).isfinite():
        raise TrainingError(
            f"The loss or the weights became NaN or infinite by step {row['step']:.0f}, so no model was stored. "
            "Lower the learning rate, or set compute.precision=fp32."
        )
