"""A persistent child process that runs function calls, and the functions that the worker pool calls in it.

torch is imported inside the functions, so that the parent can start its workers before it imports torch itself.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from reproduce.jobs.outcome import JobResult
from reproduce.jobs.plan import Job
from reproduce.jobs.store import Store
from robustcore.data.paths import DataPaths
from robustcore.runtime import terminal

# Imported while the worker is idle. Each torch optimiser imports torch._dynamo, which takes seconds.
_PRELOADED_MODULES = ("reproduce.jobs.runner", "torch._dynamo", "pyautoattack")


class WorkerProcess:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork.
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_calls, args=(child_connection,))
        self.process.start()
        child_connection.close()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports a dead process.
            self.connection.send((function, arguments))

    def receive(self) -> Any:
        """Return the result of the submitted call or raise its exception. Raise ChildProcessError if it was killed."""
        try:
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError("Its process was killed, perhaps for lack of memory. Try fewer --jobs.") from None
        if error:
            raise error
        return result


def call_with_threads(thread_count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, then return its device memory to the driver for the other workers."""
    import torch

    torch.set_num_threads(thread_count)
    try:
        return function(*arguments)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def measure_free_memory(device_name: str) -> int:
    from robustcore.runtime import devices

    return devices.get_free_memory(devices.choose_device(device_name))


def run_logged_job(job: Job, data_paths: DataPaths, device_name: str) -> JobResult:
    from reproduce.jobs import runner

    with Store(data_paths.workdir).get_log_path(job.key).open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        return runner.run_job(job, data_paths, device_name)
    finally:
        sys.stdout.flush()


def _serve_calls(connection: Connection) -> None:
    # A signal to the process group is handled by the parent, which kills its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    terminal.bar.disable = True
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    gc.freeze()  # The collection after each job skips the objects of these imports.
    response: tuple[Any, Exception | None]
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            try:
                response = function(*arguments), None
            except Exception as error:
                response = None, error
            connection.send(response)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
