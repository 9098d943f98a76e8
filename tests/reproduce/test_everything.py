"""Every table and figure in the demo profile, on a tiny budget and in one store, then the report."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from reproduce.figures.definitions import FIGURES
from reproduce.tables.definitions import load_tables
from tests.support import TINY, run_cli

TABLES = [(paper, number) for paper, numbers in load_tables().items() for number in numbers]
ALL_FIGURES = [(paper, number) for paper, numbers in FIGURES.items() for number in numbers]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("everything")


@pytest.mark.parametrize(("paper", "number"), TABLES)
def test_the_table_fills(store, paper, number):
    table = run_cli(
        "table", number, "--paper", paper, "--tasks", "Hand:Print", *TINY, "--workdir", store, "--json"
    ).json
    assert table["finished"]
    assert "embedded" in table["title"]
    for cell in table["cells"]:
        assert cell["published"] is None
        assert (cell["metric"] == "robust") == ("audit" in cell)
        if cell["n"]:
            assert 0 <= cell["interval"][0] <= cell["mean"] <= cell["interval"][1] <= 100
    assert any(cell["n"] for cell in table["cells"])


@pytest.mark.parametrize(("paper", "number"), ALL_FIGURES)
def test_the_figure_is_drawn(store, paper, number):
    arguments = ["figure", number, "--paper", paper, "--tasks", "Hand:Print", *TINY, "--workdir", store, "--json"]
    png, pdf = run_cli(*arguments).json["files"]
    assert np.asarray(Image.open(png).convert("L")).std() > 10
    assert (store / pdf).read_bytes().startswith(b"%PDF")


def test_list_shows_them_all_and_what_is_finished(demo):
    found = run_cli("list", "--workdir", demo[0], "--json").json
    assert (len(found["tables"]), len(found["figures"])) == (21, 15)
    assert found["tables"][0]["profiles"]["demo"]["done"] == 3
    assert found["tables"][0]["profiles"]["paper"]["done"] == 0
    assert not any(figure["profiles"]["paper"]["finished"] for figure in found["figures"])


def test_the_report_is_one_self_contained_page_with_escaped_text(store):
    for kind, number in (("table", 1), ("figure", 3)):
        assert run_cli(kind, number, "--tasks", "Hand:Print", *TINY, "--workdir", store).status == 0
    (file,) = store.glob("tables/demo/ucat-1-*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"deviations": ["<script>x</script>"]}))
    page = (store / run_cli("report", "--workdir", store, "--json").json["path"]).read_text()

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    anchors = {found["id"].rpartition("-")[0] for tag, found in tags if tag == "section"}
    assert {"demo-ucat-table-1", "demo-ucat-figure-3"} <= anchors
    assert all(found.get("src", found.get("href", "#")).startswith(("data:image/png", "#")) for _, found in tags)
    assert "script" not in {tag for tag, _ in tags}
    assert all(part in page for part in ("APGD", "clean above adversarial", "at commit", "&lt;script&gt;"))
