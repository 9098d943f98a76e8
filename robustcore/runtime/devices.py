"""The device, its precision and its memory."""

import ctypes
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from robustcore.errors import UserError
from robustcore.runtime import distributed

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def list_device_names(choice: str) -> list[str]:
    """Expand `--device`: a list such as `cuda:0,cuda:2` to its entries, and `auto` or `cuda` to every GPU."""
    if "," in choice:
        return [str(choose_device(name.strip())) for name in choice.split(",")]
    if choose_device(choice).type == "cpu":
        return ["cpu"]
    return [choice] if ":" in choice else [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def choose_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. A GPU that is present but unusable raises a UserError."""
    kind, _, index = name.partition(":")
    if name not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdecimal()):
        raise UserError(f"Unknown device '{name}'. Choose auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not _is_gpu_present()):
        _disable_malloc_trimming()
        return torch.device("cpu")
    device = torch.device("cuda", int(index or distributed.get_local_rank()))
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise UserError(
            f"{device} cannot be used: {str(error).splitlines()[0]} "
            "Repair the driver or the torch build, or pass --device cpu."
        ) from error
    return device


def _is_gpu_present() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return torch.cuda.is_available()
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout


def _disable_malloc_trimming() -> None:
    """Stop glibc from returning each large temporary to the kernel, only to fault it in again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def get_core_count() -> int:
    return len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else os.cpu_count() or 1


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the device."""
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor


def get_training_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported()
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def get_free_memory(device: torch.device) -> int:
    """Return the number of bytes that this process can still allocate."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if _GLIBC:
        _GLIBC.malloc_trim(0)  # Memory that earlier jobs have freed would otherwise count as used.
    free = int(psutil.virtual_memory().available)
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdecimal():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def describe_device(device: torch.device) -> str:
    return _get_device_name(device) + (
        f", {distributed.get_world_size()} processes" if distributed.get_world_size() > 1 else ""
    )


def _get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    threads = torch.get_num_threads()
    return f"{name} CPU, {threads} thread{'s' * (threads > 1)}"
