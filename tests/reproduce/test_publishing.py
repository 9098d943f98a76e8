"""Sweeps, --stored, the compact LaTeX, figures of any row, and the report's overview."""

import copy
import csv
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from reproduce import api
from reproduce.jobs.provenance import describe_software
from reproduce.tables import latex, render
from tests.support import TINY, run_cli

METHOD_SOURCE = '''"""Minimise the entropy of the target predictions."""
from robustcore.config import Config, Number
from robustcore.custom import CustomMethod

DISPLAY_NAME = "Entropy & co"


class Settings(Config):
    weight: Number = 1.0


class Entropy(CustomMethod):
    def forward(self, step):
        logits = self.embed(self.draw(self.target, step, self.config.augmentation)[1])[1]
        return {"loss/entropy": -self.config.settings.weight * (logits.softmax(1) * logits.log_softmax(1)).mean()}
'''
ROWS = ["--tasks", "Hand:Print", "--rows", "source"]
DRY_RUN = ["table", 1, "--tasks", "M:U", "--seeds", "0", "--dry-run", "--json"]


@pytest.fixture(scope="module")
def options(demo, tmp_path_factory):
    """The options that select a method file and a work directory with the demo's data."""
    root = tmp_path_factory.mktemp("publishing")
    shutil.copytree(demo[0] / "data", root / "work" / "data")
    (root / "entropy.py").write_text(METHOD_SOURCE)
    return [*ROWS, "--method", root / "entropy.py", *TINY, "--yes", "--json", "--workdir", root / "work"]


@pytest.fixture(scope="module")
def sweep(options):
    return run_cli("compare", "embedded", "--sweep", "entropy.weight=1/2,1", "--style", "compact", *options).json


def find_file(document, suffix):
    return Path(next(file for file in document["files"] if Path(file).name == document["name"] + suffix))


def read_csv(document, suffix):
    return list(csv.DictReader(find_file(document, suffix).read_text().splitlines()))


def make_two_row_table(sweep):
    """Return a compact table whose robust cells are 80 ± 1 with an audit of 60, and 70 with one seed."""
    document = copy.deepcopy(sweep) | {"departures": {}}
    first, second = document["cells"] = [cell for cell in document["cells"] if cell["metric"] == "robust"][:2]
    first |= {"mean": 80, "std": 1, "values": [79, 81], "seeds": [0, 1], "finished_seeds": [0, 1], "collapsed": []}
    first["audit"] |= {"mean": 60, "lower": True, "gap": True}
    second |= {"mean": 70, "collapsed": []}
    second["audit"] |= {"mean": 75, "lower": False, "gap": False}
    return document


def test_a_sweep_of_a_users_setting_trains_the_shared_parent_once(sweep):
    assert (sweep["sweep"], sweep["trained"]) == ({"entropy.weight": [0.5, 1]}, 3)
    assert [(cell["row"], cell["sweep"]) for cell in sweep["cells"][::2]] == [
        ("source", {}),
        ("entropy", {"entropy.weight": 0.5}),
        ("entropy", {"entropy.weight": 1}),
    ]
    assert sweep["rows"]["entropy"] == {
        "display_name": "Entropy & co",
        "description": "Minimise the entropy of the target predictions.",
    }
    assert find_file(sweep, ".pdf").read_bytes().startswith(b"%PDF")


def test_the_tidy_csv_has_a_line_for_each_seed_with_its_swept_value(sweep):
    lines = read_csv(sweep, ".seeds.csv")
    assert [(line["entropy.weight"], line["seed"]) for line in lines[::2]] == [("", "0"), ("0.5", "0"), ("1.0", "0")]
    assert [float(line["value"]) for line in lines] == [cell["mean"] for cell in sweep["cells"]]


def test_every_output_names_its_terms(sweep):
    software = describe_software()
    texts = [find_file(sweep, suffix).read_text() for suffix in (".md", ".csv", ".seeds.csv", ".tex", ".json")]
    for text in [*texts, Image.open(find_file(sweep, ".png")).info["Subject"]]:
        terms = ("linf", "0.1", "pgd2", "lenet", "seed", software["versions"]["robust-uda"], software["commit"])
        normalized = text.lower().replace(r"\ell_\infty", "linf").replace("-", "")
        assert [term for term in terms if term.replace("-", "") not in normalized] == []


def test_one_seed_has_no_spread(sweep):
    assert {cell["std"] for cell in sweep["cells"]} == {None}
    assert {line["std"] for line in read_csv(sweep, ".csv")} == {""}
    assert r"\pm" not in find_file(sweep, ".tex").read_text()


def test_the_recorded_command_of_a_sweep_gives_the_same_files(sweep, options):
    rerun = run_cli(*shlex.split(sweep["command"])[1:], "--stored", "--json", *options[-2:]).json
    assert (rerun["files"], rerun["cells"], rerun["style"]) == (sweep["files"], sweep["cells"], "compact")


def test_a_grid_varies_each_row_only_in_the_keys_that_affect_it(tmp_path):
    sweeps = ["--sweep", "ucat.sal_weight=0.1,1", "--sweep", "ucat.attack.eps=0.15,0.3"]
    table = run_cli(*DRY_RUN, "--rows", "ucat-srdc,supervised", *sweeps, "--workdir", tmp_path).json
    assert [len(cell["sweep"]) for cell in table["cells"][::2]] == [2, 2, 2, 2, 1, 1]
    assert sum(job["kind"] == "source" for job in table["steps"]) == 2
    assert len({job["name"] for job in table["steps"] if job["kind"] == "adapt"}) == 6
    assert [protocol["step_size"] for protocol in table["protocols"].values()] == pytest.approx([0.035, 0.07])
    assert {cell["published"] for cell in table["cells"]} == {None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "ucat.margn=1,2"], "Did you mean 'ucat.margin'"),
        (["--sweep", "ucat.margin=1"], "two or more values"),
        (["--sweep", "ucat.margin=1,1.0"], "are equal"),
        (["--sweep", "ucat.margin=1,wide"], "not a number"),
        (["--sweep", "seeds=0,1"], "--seeds"),
        (["--sweep", "ucat.adda.hidden=1,2"], "no effect"),
        (["--sweep", "ucat.margin=1,2", "--set", "ucat.margin=3"], "Give it once"),
        (["--style", "compct"], "Did you mean 'compact'"),
        (["--stored"], "Give one of them"),
    ],
)
def test_invalid_options_are_refused(tmp_path, arguments, message):
    assert message in run_cli(*DRY_RUN, "--rows", "ucat-srdc", *arguments, "--workdir", tmp_path).error_output


def test_stored_counts_the_finished_seeds_and_trains_nothing(sweep, options):
    store = options[-1] / "store"
    before, arguments = set(store.iterdir()), ["table", 1, "--stored", "--seeds", "0,1", *options]
    table = run_cli(*arguments).json
    assert (table["finished"], table["trained"], set(store.iterdir())) == (False, 0, before)
    assert [cell["finished_seeds"] for cell in table["cells"]] == [[0]] * 4
    assert "1 of 2 seeds" in find_file(table, ".md").read_text()


def test_stored_does_not_replace_a_finished_table_with_an_unfinished_one(sweep, options, tmp_path):
    arguments = ["table", 1, "--stored", "--out", tmp_path, *options]
    content = (path := find_file(run_cli(*arguments).json, ".json")).read_bytes()
    assert run_cli(*arguments[:-1], tmp_path / "empty").json["files"] == []
    assert path.read_bytes() == content


def test_the_api_takes_a_sweep_and_stored(tmp_path):
    sweep = {"ucat.attack.eps": ["8/255", 0.1]}
    table = api.table(1, tasks="M:U", rows="source", sweep=sweep, dry_run=True, workdir=tmp_path)
    assert table["sweep"] == {"ucat.attack.eps": [8 / 255, 0.1]}
    assert not api.figure(5, stored=True, title=False, workdir=tmp_path)["finished"]
    table = api.compare("digits", tasks="M:U", rows="source", norm="l2", eps=2, stored=True, workdir=tmp_path)
    assert {(cell["norm"], cell["eps"], cell["mean"]) for cell in table["cells"]} == {("l2", 2, None)}


def test_the_compact_style_has_display_names_the_best_in_bold_and_a_lower_audit(sweep):
    text = latex.render_latex(document := make_two_row_table(sweep))
    assert r"& \textbf{80.0}{\scriptsize$\pm$1.0} {\scriptsize(60.0)$^\dagger$} \\" in text
    assert r"Entropy \& co, weight=0.5 & 70.0 \\" in text
    assert rf"\label{{tab:{sweep['name']}}}" in text
    assert f"See {sweep['name']}.md for 1 deviation from" in text
    assert [line["apgd_lower"] for line in csv.DictReader(render.render_csv(document).splitlines())] == [
        "True",
        "False",
    ]


@pytest.mark.parametrize("change", [{"oracle": True}, {"eps": 0.01}])
def test_an_oracle_or_another_threat_does_not_compete_for_bold(sweep, change):
    document = make_two_row_table(sweep)
    document["cells"][0] |= change
    assert "textbf" not in latex.render_latex(document)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed (texlive-latex-recommended)")
def test_both_styles_compile_and_a_wide_compact_table_fits_the_page(sweep, tmp_path):
    wide = make_two_row_table(sweep)
    columns = ["a_b&c", "[x]", "<50%>", "$#{}~^\\", *(f"Task {index}" for index in range(8))]
    wide["cells"] = [cell | {"column": column} for cell in wide["cells"] for column in columns]
    wide["rows"]["entropy"]["display_name"] = "*[mine]"
    tables = "".join(map(latex.render_latex, [sweep, sweep | {"style": "full"}, wide]))
    preamble = r"\documentclass{article}\usepackage{booktabs}\setlength{\textwidth}{6.8in}\begin{document}"
    (tmp_path / "paper.tex").write_text(preamble + "\n" + tables + r"\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, r"Overfull \hbox" in result.stdout) == (0, False), result.stdout


def test_a_figure_takes_any_row_and_a_method_and_stores_its_data(sweep, options):
    figure = run_cli("figure", 5, *options).json
    assert [panel["title"] for panel in figure["data"]][2:] == ["Entropy & co"] * 2
    curves = {series["label"]: series["y"] for series in figure["data"][3]["series"]}
    assert curves["under APGD"] == [sweep["cells"][-1]["audit"]["mean"]]
    assert json.loads(Path(figure["files"][0]).with_suffix(".json").read_text())["data"] == figure["data"]
    assert (figure["attacks"], figure["seeds"], figure["protocols"]) == (["pgd-20", "apgd"], [0], sweep["protocols"])
    height = Image.open(figure["files"][0]).height
    untitled = Image.open(run_cli("figure", 5, "--no-title", *options).json["files"][0])
    assert (untitled.height < height, "lenet" in untitled.info["Subject"]) == (True, True)


def test_the_report_opens_with_the_overview_of_comparisons(sweep, options):
    page = Path(api.report(workdir=options[-1])["path"]).read_text()
    overview = page[page.index('id="overview"') : page.index("<nav>")]
    assert all(text in overview for text in ("data:image/png", "Entropy &amp; co, weight=0.5", "Training"))


def test_the_report_opens_a_table_and_a_figure_of_format_1(tmp_path):
    source = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "results")
    Image.new("L", (1, 1)).save(source / "paper" / "ucat-figure-3.png")
    report = api.report(source=source, workdir=tmp_path)
    assert report["sections"] == ["paper-ucat-table-1", "paper-ucat-figure-3"]
    assert '<div class="">76.9 [75.0, 78.7]</div>' in Path(report["path"]).read_text()
    assert "| M:U robust | ucat-srdc minus published | 1 | -10.0 [-11.9, -8.2] | contradicted |" in report["markdown"]


def test_a_sweep_without_finished_jobs_still_writes_its_files(tmp_path):
    sweep = {"ucat.margin": [5, 10]}
    table = api.table(1, tasks="M:U", rows="ucat-srdc", sweep=sweep, style="compact", stored=True, workdir=tmp_path)
    assert all(Path(file).exists() for file in table["files"])
    assert read_csv(table, ".seeds.csv") == []
    assert "0 of 3 seeds" in find_file(table, ".md").read_text()


def test_a_table_names_the_pretrained_networks_of_a_frozen_teacher(tmp_path):
    table = api.compare("office31", tasks="A:W", rows="tuned", seeds=0, stored=True, workdir=tmp_path)
    assert "CLIP" in table["departures"]["tuned"]["A:W"][-1]
