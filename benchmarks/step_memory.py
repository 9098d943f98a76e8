"""The peak memory of two UCAT steps on a CPU (ResNet-50, activation checkpointing) under each allocator setting.

python -m benchmarks.step_memory [BATCH_SIZE]
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import step
from benchmarks.comparison import Options
from benchmarks.footprint import measure_command
from robustcore.runtime import devices
from robustcore.training.step import StepRunner

_PROGRAM = f"""sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from benchmarks.step_memory import run_steps
run_steps(int(sys.argv[1]), sys.argv[2] == "True")"""
# Whether freed memory is kept, and the value of GLIBC_TUNABLES.
_SETTINGS = {
    "glibc's defaults": (False, ""),
    "freed memory is kept (ours)": (True, ""),
    "the same, without small-block caches": (True, "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"),
}


def run_steps(batch_size: int, keep_freed_memory: bool) -> None:
    device = devices.choose_device("cpu") if keep_freed_memory else torch.device("cpu")
    case, options = replace(step.CPU_CASES["resnet50"], batch=batch_size), Options("cpu", 1, Path())
    runner = StepRunner(step.build_method(case, "compute.checkpoint_activations=true", options, device))
    for index in range(2):
        runner.run(index)


def main(batch_size: str = "93") -> None:
    for name, (keep_freed_memory, tunables) in _SETTINGS.items():
        os.environ["GLIBC_TUNABLES"] = tunables
        with TemporaryDirectory() as directory:
            measured = measure_command([batch_size, keep_freed_memory], Path(directory), _PROGRAM)
        print(f"{name}: {measured['peak_memory_gb']:.2f} GB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
