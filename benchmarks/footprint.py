"""Measure the wall time and peak memory of a command in a subprocess."""

import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_UNITS = {"s": 1, "min": 60, "h": 3600}
# The process reports its own peak: getrusage would count the memory of its parent.
_REPORT = """import atexit, pathlib, sys
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
"""
_REPRODUCE = "from reproduce.cli import main; main()"
Arguments = list[object]


def measure_command(arguments: Arguments, directory: Path, program: str = _REPRODUCE) -> dict[str, Any]:
    """Return a command's wall time, the estimate that it printed, and its peak memory."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _REPORT + program, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    messages = process.stderr
    if process.returncode:
        sys.exit(f"{arguments or program} failed:\n{messages}")
    estimate = re.search(r"Estimate: about ([\d.]+) (\w+)", messages)
    return {
        "seconds": time.perf_counter() - started,
        "estimated_seconds": estimate and float(estimate[1]) * _UNITS[estimate[2]],
        "peak_memory_gb": int(messages.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9,
    }


def format_footprint(measured: dict[str, Any]) -> str:
    return "{peak_memory_gb:.2f} GB, {seconds:.0f} s".format(**measured)
