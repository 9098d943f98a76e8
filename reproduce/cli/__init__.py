"""The command line. Each command imports what it needs when called, so that `--help` is instant."""

import os
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from reproduce.cli import adapt, data, models, store, tables
from reproduce.jobs.outcome import Unfinished
from robustcore.errors import UserError, escape_control_characters

# `timeout` and job schedulers signal both the process and its group. The duplicate must not abort the output.
_REPEATED_SIGNAL_SECONDS = 3
# By default an OpenMP thread spins 300,000 times at a barrier. If another program occupies a core, it then holds
# the core that the awaited thread needs, and every operator takes a scheduler time slice.
_OPENMP_SPIN_COUNT = "1000"

app = typer.Typer(
    help="Train robust classifiers for a domain without labels: two papers table by table, or your own images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command("table", help="Train what a table needs, and print it beside the published values.")(tables.table_or_figure)
app.command("compare")(tables.compare)
app.command("figure", help="Train what a figure needs, and draw it as PNG and PDF.")(tables.table_or_figure)
app.command("adapt")(adapt.adapt)
app.command("predict")(models.predict)
app.command("export")(models.export)
app.command("list")(tables.list_everything)
app.command("data")(data.prepare_data)
app.command("evaluate")(models.evaluate)
app.command("report")(tables.report)
app.command("import")(store.import_workdir)
app.command("prune")(store.prune)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from reproduce.jobs.provenance import describe_software

        software = describe_software()
        print(f"robust-uda {software['versions']['robust-uda']} (commit {software['commit']})")
        raise typer.Exit


@app.callback()
def _start_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and commit.")
    ] = False,
) -> None:
    if "--help" not in sys.argv:  # Importing rich would double the time of a command's --help.
        from robustcore.runtime.terminal import log_progress

        context.with_resource(log_progress())


def _install_interrupt_handler() -> None:
    """Make SIGTERM act like Ctrl-C, after which a command writes the results that it has."""
    ignore_until = 0.0

    def raise_interrupt(signal_number: int, frame: object) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + _REPEATED_SIGNAL_SECONDS
            raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, raise_interrupt)


def _run_command() -> None:
    try:
        app(prog_name="reproduce")
    finally:
        sys.stdout.flush()  # Report a full disk here, not at interpreter exit.


def main() -> None:
    _install_interrupt_handler()
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _OPENMP_SPIN_COUNT)  # Read when torch is imported.
    try:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
            from robustcore.runtime import distributed

            distributed.run_in_process_group(_run_command)
        else:
            _run_command()
    except (UserError, OSError) as error:
        with suppress(OSError):  # Standard error may be on the full disk too.
            print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except Unfinished as error:
        print(escape_control_characters(str(error)), file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
