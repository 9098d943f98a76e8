"""Run the commands in the docs' code blocks at the demo profile, and plan or parse those that need more than a CPU."""

import contextlib
import json
import re
import shutil
import subprocess
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import pyautoattack
import pytest
import typer
import yaml
from PIL import Image

from reproduce import api
from reproduce.cli import app
from tests.support import BUDGET_KEYS, ROOT, TINY, make_random_dataset, make_set_options, run_cli, save_images

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BUDGETS = [f"{key}={{epochs: 1, steps_per_epoch: 2, batch_size: 10}}" for key in BUDGET_KEYS]
MINIMAL = [*TINY, *make_set_options(*BUDGETS, "evaluation.steps=1")]
ONE_CELL = ["table", 1, "--tasks", "Hand:Print", "--rows", "ucat-srdc", *MINIMAL, "--json"]
UNCHECKED_PROGRAMS = {"git", "id", "mkdir", "pip", "rsync", "source"}
LISTED_DATA = re.compile(r"mnist(-m)?|usps|(office31|office-home|pacs|visda):\w+")
# No program is on PATH, so bash expands each command and passes its arguments to this handler.
RECORDING_PRELUDE = r"""
set -eu; PATH=/nonexistent; enable -n source
command_not_found_handle() { printf '%s\0' "$@" >&2; printf '\1' >&2; }
"""


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def list_commands(page):
    """Return the argument list of each command in the `sh` blocks of `page`."""
    script = RECORDING_PRELUDE + "\n".join(list_code_blocks(page, "sh"))
    process = subprocess.run(["bash", "-c", script], env={"HOME": "."}, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return [record.split("\0")[:-1] for record in process.stderr.split("\1")[:-1]]


def parse_arguments(command, arguments):
    """Return the values of `command`'s parameters, or raise its usage error. Runs nothing."""
    return command.make_context(command.name, list(arguments)).params


@cache
def run_reproduce(*arguments):
    """Run a command once, at a tiny budget. Return its JSON if it builds a table or figure."""
    name, *options = arguments
    values = {} if name.startswith("-") else parse_arguments(typer.main.get_command(app).commands[name], options)
    if name == "data":  # It needs the real files.
        return None
    if name in ("table", "compare", "figure"):
        has_local_data = values["profile"] == "demo" or Path(values["subject"]).is_dir()
        if values["dry_run"] or (has_local_data and not (values["jobs"] or values["slurm"])):
            # Of repeated options the last applies, so the page's own tasks and rows replace these.
            options = ["--tasks", "Hand:Print", "--rows", "ucat-srdc", *MINIMAL, *options, "--profile", "demo"]
        else:  # --stored validates the tasks, rows and settings, and plans the jobs without data or a device.
            options = ["--seeds", "0", *options, "--stored"]
        return run_cli(name, *options, "--json").json
    if name == "adapt":
        options = [*MINIMAL, *options, "--overwrite"]
    if name == "evaluate":
        options = ["embedded:Print" if LISTED_DATA.fullmatch(option) else option for option in options]
        options += ["--limit", "8"]
    result = run_cli(name, *options)
    assert result.status == 0, result.err
    return None


def check_command(program, *arguments):
    match program, *arguments:
        case "reproduce", *options:
            return run_reproduce(*options)
        case ("torchrun" | "accelerate", *_) | ("docker", "compose", *_) if "reproduce" in arguments:
            return run_reproduce(*arguments[arguments.index("reproduce") + 1 :])
        case "docker", "run", *_:
            options = arguments[arguments.index("robust-uda") + 1 :]
            return run_reproduce(*(option.replace("/methods/", "examples/") for option in options))
        case "docker", *_:
            assert (ROOT / arguments[arguments.index("--file") + 1]).is_file()
        case "make", *_:
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, check=True)
        case "dvc", *_:
            from dvc.cli import parse_args

            parse_args(list(arguments))
        case "python", "-m", "benchmarks", *options:
            from benchmarks.__main__ import main

            (benchmarks := typer.Typer()).command()(main)
            parse_arguments(typer.main.get_command(benchmarks), options)
        case "python", "-m", module, *_:
            assert (ROOT / module.replace(".", "/")).with_suffix(".py").is_file()
        case _:
            assert program in UNCHECKED_PROGRAMS
    return None


def create_stand_ins():
    """Create the files that the docs name, in the current directory."""
    for name in ("examples", "results"):
        shutil.copytree(ROOT / name, name)
    Path("DIR").mkdir()
    for name in ("usps.h5", "domain_adaptation_images.tar.gz", "train.tar", "validation.tar"):
        Path(name).touch()
    for seed, name in enumerate(["amazon", "webcam", "labelled-sample", "my-images/photo", "my-images/line art"]):
        save_images(make_random_dataset(50, seed=seed), Path(name))
    table = run_cli(*ONE_CELL).json
    shutil.copy(table["cells"][0]["models"][0], "model.safetensors")
    shutil.copytree("work/store", "other/store")
    Path("network.py").write_text(
        "from robustcore import load_model\n\n\ndef build():\n    return load_model('model.safetensors')\n"
    )


class ShortAutoAttack(pyautoattack.AutoAttack):
    """AutoAttack with a few iterations and queries, which no option of the command line selects."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.square.n_queries = 10
        self.apgd.n_iter = self.apgd_targeted.n_iter = 3


@pytest.fixture(scope="module", autouse=True)
def project_directory(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("docs")), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pyautoattack, "AutoAttack", ShortAutoAttack)
        create_stand_ins()
        yield
    run_reproduce.cache_clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_of_a_page_work(page):
    commands = list_commands(page)
    assert bool(commands) == bool(list_code_blocks(page, "sh"))
    for command in commands:
        print(*command)  # pytest shows the failing command as the last line of the captured output.
        check_command(*command)


def test_the_publishing_example_merges_two_seeds_into_a_compact_table_and_a_figure():
    commands = list_commands(ROOT / "docs/publishing.md")
    table, figure = (check_command(*command) for command in commands if "--out" in command)
    assert (table["finished"], table["trained"]) == (True, 0)
    assert all(cell["finished_seeds"] == [0, 1] for cell in table["cells"])
    latex = Path("paper/demo", table["name"] + ".tex").read_text()
    for display_name in ("UCAT (SRDC)", "Source-free (both)", "Self-training"):
        assert display_name in latex
        assert display_name in json.dumps(figure["data"])
    assert [Path(file).suffix for file in figure["files"] if Path(file).is_file()] == [".png", ".pdf"]


def test_the_python_examples_run(monkeypatch):
    assignments = [text.split("=") for option, text in pairwise(MINIMAL) if option == "--set"]
    settings = {key: yaml.safe_load(value) for key, value in assignments}
    monkeypatch.setattr(api, "adapt", partial(api.adapt, profile="demo", settings=settings, overwrite=True))
    for page in ("evaluate", "extending"):
        for block in list_code_blocks(ROOT / f"docs/{page}.md", "python"):
            if "def load_batch" in block:
                Path("replayed.py").write_text(block)
                options = ["--method", "replayed.py", "--set", "ucat.target.epochs=2"]  # One epoch for each phase.
                assert run_cli(*ONE_CELL, *options).json["finished"]
            elif not block.startswith("load_later_spec"):  # That block is one line of the registry.
                exec(block, {"image": Image.open("webcam/0/0.png")})
