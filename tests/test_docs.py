"""The docs' links, install commands and list of rows, and the tables in results/."""

import json
import re
import shutil
import subprocess

import pytest

from reproduce.tables import render
from tests import write_row_list
from tests.support import ROOT, run_cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS = sorted(ROOT.glob("results/**/*.json"))


def get_relative_name(path):
    return str(path.relative_to(ROOT))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=get_relative_name)
def test_links_lead_to_files_and_headings_and_the_readme_lists_the_page(page):
    assert page.parent != ROOT / "docs" or f"]({get_relative_name(page)})" in PAGES[0].read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"


def test_the_list_of_rows_is_current():
    assert write_row_list.PAGE.read_text() == write_row_list.render_page(), "Run `python -m tests.write_row_list`."


def test_no_page_or_message_replaces_the_checkout_with_an_installed_copy():
    texts = [file.read_text() for file in [*PAGES, *ROOT.glob("reproduce/**/*.py")] if file.name != "CHANGELOG.md"]
    options = {found for text in texts for found in re.findall(r"pip install (.*?)'\.\[", text)}
    assert options == {"-e "}


def test_make_creates_the_environment_only_when_there_is_none(tmp_path):
    for file in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / file, tmp_path)

    def list_make_commands():
        return subprocess.check_output(["make", "--dry-run", "demo"], cwd=tmp_path, text=True)

    assert "-m venv" in list_make_commands()
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    (tmp_path / ".venv" / "bin" / "pip").touch()
    assert "-m venv" not in list_make_commands()
    assert "pip install" in list_make_commands()


@pytest.mark.parametrize("file", RESULTS, ids=get_relative_name)
def test_a_result_is_finished_and_names_its_origin(file):
    document = json.loads(file.read_text())
    provenance = document["provenance"]
    assert document["finished"]
    assert file.parent.parent == ROOT / "results"
    assert f"--profile {file.parent.name}" in document["command"]
    assert provenance["hardware"]
    assert all(re.fullmatch(r"[0-9a-f]{7,}", commit) for commit in provenance["commits"])
    if "table" in document:
        name = f"{document['paper']}-{document['table']}" if document["paper"] else f"compare-{document['benchmark']}"
        assert re.fullmatch(name + "(-[0-9a-f]{8})?", file.stem)
        assert file.with_suffix(".md").read_text() == render.render_markdown(document)
        assert all(model.startswith("work/") for cell in document["cells"] for model in cell["models"])


def test_report_opens_all_results(tmp_path):
    report = run_cli("report", "--from", ROOT / "results", "--workdir", tmp_path, "--json").json
    assert len(set(report["sections"])) == len(RESULTS)
