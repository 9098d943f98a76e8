"""Progress bars, log messages and prompts, all on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from robustcore.errors import UserError, escape_control_characters

PROGRESS_PREFIX, PROGRESS_INTERVAL_SECONDS = "Progress after ", 30.0

_progress_sources: list[Callable[[], list[str]]] = []
console = Console(stderr=True, highlight=False, soft_wrap=True)
_COLUMNS = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
# redirect_stdout=False keeps results that are printed during a run on standard output.
bar = Progress(*_COLUMNS, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)


def log_message(message: str, style: str | None = None) -> None:
    console.print(escape_control_characters(message), style=style, markup=False, emoji=False)


@contextmanager
def log_progress(describe_work: Callable[[], list[str]] = list) -> Iterator[None]:
    """Without a terminal, log the bar's tasks and the entries of `describe_work` at intervals. Blocks may nest."""
    start_time, stop_event = time.monotonic(), threading.Event()

    def log_lines() -> None:
        while not stop_event.wait(PROGRESS_INTERVAL_SECONDS):
            entries = [f"{task.description} {task.completed:.0f}/{task.total or 0:.0f}" for task in bar.tasks]
            entries += [entry for source in list(_progress_sources) for entry in source()]
            minutes = (time.monotonic() - start_time) / 60
            with suppress(OSError):  # The main thread reports a full disk.
                log_message(f"{PROGRESS_PREFIX}{minutes:.1f} min: {'; '.join(entries) or 'working'}")

    if bar.disable and not _progress_sources:
        threading.Thread(target=log_lines, daemon=True).start()
    _progress_sources.append(describe_work)
    try:
        yield
    finally:
        _progress_sources.remove(describe_work)
        stop_event.set()


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Show the process-wide progress bar. Tasks added within the block are removed at its end."""
    is_outermost, earlier_tasks = not bar.live.is_started, set(bar.task_ids)
    bar.start()
    try:
        with log_progress():
            yield bar
    finally:
        for task in set(bar.task_ids) - earlier_tasks:
            bar.remove_task(task)
        if is_outermost and not bar.disable:
            bar.stop()


def confirm(question: str, otherwise: str) -> None:
    """Raise UserError unless the user agrees. `otherwise` is its message when standard input is no terminal."""
    if not sys.stdin.isatty():
        raise UserError(otherwise)
    try:
        agreed = console.input(f"{escape_control_characters(question)} [y/N] ", markup=False).strip().lower() in (
            "y",
            "yes",
        )
    except EOFError:
        agreed = False
    if not agreed:
        raise UserError("Stopped; nothing was changed.")
