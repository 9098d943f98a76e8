"""What many tests need: the command line in this process, tiny budgets, and small models."""

import contextlib
import io
import json
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from reproduce.cli import main
from robustcore.config import Compute, Optimizer, Schedule
from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.models.classifier import build_classifier
from robustcore.training.loop import Monitor
from robustcore.training.method import RunContext

ROOT = Path(__file__).parent.parent
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.exists(), reason=f"the real data sets are not in {REAL_DATA}")
CPU = torch.device("cpu")
RUN = RunContext(0, CPU)

BUDGET_KEYS = ["ucat.source", "ucat.target", "certified"]
BUDGET_KEYS += [f"sourcefree.{name}" for name in ("source", "robust_source", "target", "robust_target")]
BUDGET_KEYS += [f"tuned.{name}" for name in ("source", "teacher", "student")]


def make_set_options(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


TINY = [
    *("--profile", "demo", "--device", "cpu"),
    *make_set_options(*(f"{name}={{epochs: 2, steps_per_epoch: 2, batch_size: 20}}" for name in BUDGET_KEYS)),
    *make_set_options(
        "tuned.search.pool=2", "ucat.source.steps_per_epoch=15", "ucat.attack.steps=1", "sourcefree.attack.steps=1"
    ),
    *make_set_options("evaluation={steps: 2, audit_images: 1, attack_images: 3, curve_images: 2, figure_images: 30}"),
]


ONE_CELL = ["table", 1, "--tasks", "Hand:Print", "--rows", "ucat-srdc", *TINY, "--json"]


@dataclass
class CliResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error_output(self):
        assert self.status == 2, self.out + self.err
        return self.err


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["reproduce", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.StringIO()),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return CliResult(stop.value.code or 0, out.getvalue(), err.getvalue())


def start_cli(*arguments, cwd=ROOT, before="pass", launcher=()):
    """Start the command line in a new process."""
    program = ["-c", f"{before}; from reproduce.cli import main; main()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *(launcher or program), *map(str, arguments)], cwd=cwd, **pipes)


def wait_for_json(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return json.loads(out)


def make_torchrun_launcher(processes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    group = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={processes}"]
    return ["-m", "torch.distributed.run", *group]


def read_model_bytes(table):
    return {cell["row"]: Path(cell["models"][0]).read_bytes() for cell in table["cells"]}


def make_small_model(classes=10, backbone="lenet", head="linear", size=20, seed=0):
    """Return an untrained model whose BatchNorm layers are not the identity."""
    torch.manual_seed(seed)
    model = build_classifier(backbone, "none", head, tuple(map(str, range(classes))), size, size)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var") or (name.endswith("weight") and tensor.dim() == 1):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("running_mean", "bias")):
            tensor.uniform_(-0.1, 0.1)
    return model


def make_dataset(pixels, labels, classes):
    images = ImageDataset(np.asarray(pixels), torch.arange(len(pixels)), pixels.shape[1])
    return LabelledDataset(images, torch.as_tensor(labels), tuple(map(str, range(classes))))


def make_random_dataset(count, classes=10, size=20, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, size, size, 3), dtype=np.uint8)
    return make_dataset(pixels, torch.arange(count) % classes, classes)


def make_schedule(epochs=2, steps=3, batch=16, learning_rate=0.01, precision="fp32", checkpointed=False):
    optimizer = Optimizer(
        name="sgd", learning_rate=learning_rate, pretrained_scale=1, decay_power=0.75, momentum=0.9, weight_decay=0
    )
    compute = Compute(precision=precision, checkpoint_activations=checkpointed)
    return Schedule(epochs=epochs, steps_per_epoch=steps, batch_size=batch, optimizer=optimizer, compute=compute)


class InterruptingMonitor(Monitor):
    """Interrupts the run at the step `stop_at`."""

    def __init__(self, stop_at=None):
        self.stop_at, self.first_step = stop_at, None

    def start(self, history, step, steps):
        self.first_step = step

    def log(self, row, model):
        if row["step"] == self.stop_at:
            raise KeyboardInterrupt
        return {}


def have_equal_weights(left, right):
    pairs = zip(left.state_dict().values(), right.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def save_images(data, root):
    """Write the images into one directory for each class."""
    for index in range(len(data)):
        directory = root / data.classes[data.labels[index]]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.images.pixels[data.images.rows[index : index + 1].numpy()][0].squeeze()).save(
            directory / f"{index}.png"
        )
    return root
