"""The models, report and page that `reproduce adapt` writes."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reproduce import api
from tests.reproduce.adapt.support import CLASS_NAMES, run_adapt
from tests.support import make_set_options, run_cli


def test_three_models_are_kept_and_scored_as_evaluate_scores_them(baseline):
    root, report = baseline
    assert json.loads((root / "out/report.json").read_text()) == report
    assert (report["images"], report["classes"], report["warnings"]) == (90, CLASS_NAMES, [])
    assert report["test"]["student"]["pgd-5"]["percent"] > 70
    for role, path in report["models"].items():
        scored = run_cli("evaluate", path, root / "test", "--eps", "8/255", "--attack", "pgd-1", "--json").json
        assert scored["clean"] == report["test"][role]["clean"]["percent"]
    student, teacher = (
        [prediction.label for prediction in api.predict(report["models"][role], root / "target")]
        for role in ("student", "teacher")
    )
    assert report["agreement"]["percent"] == pytest.approx(100 * np.mean(np.array(student) == teacher))
    assert report["predicted"]["student"] == Counter(student)
    # Other tests add runs to this work directory. The baseline's run is the oldest.
    events = min((root / "work/tensorboard").glob("adapt/*/*/*/tuned/seed0"), key=lambda link: link.lstat().st_mtime)
    assert "loss/cross_entropy" in EventAccumulator(str(events)).Reload().Tags()["scalars"]


def test_a_finished_model_is_replaced_only_when_asked(baseline, tmp_path):
    root, _ = baseline
    out, source = shutil.copytree(root / "out", tmp_path / "out"), ["--source", root / "source", "--json"]
    before = (out / "model.safetensors").read_bytes()
    assert run_adapt(root, out, *source).json["trained"] == 0
    other = [*source, *make_set_options("tuned.student.epochs=1")]
    assert "--overwrite" in run_adapt(root, out, *other).error_output
    assert (out / "model.safetensors").read_bytes() == before
    assert run_adapt(root, out, *other, "--overwrite").json["trained"] == 1
    assert (out / "model.safetensors").read_bytes() != before


def test_until_teacher_writes_no_student_and_the_full_run_continues(baseline, tmp_path):
    root, _ = baseline
    result = run_adapt(root, tmp_path, "--source", root / "source", "--until", "teacher")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["check"]["trusted"], report["stability"], "without --until" in result.out) == (True, None, True)
    assert sorted(path.stem for path in tmp_path.glob("*.safetensors")) == ["teacher", "unadapted"]
    assert run_adapt(root, tmp_path, "--source", root / "source", "--json").json["check"]["trusted"]
    assert "'teacher'" in run_adapt(root, tmp_path, "--source", root / "source", "--until", "student").error_output


def test_the_page_escapes_class_names_and_matches_the_report(baseline):
    root, report = baseline
    page = (root / "out/report.html").read_text()
    assert ("[red]b&amp;w &lt;i&gt;" in page, "<i>" in page, page.count("data:image/jpeg")) == (True, False, 60)
    confusion, scores = np.array(report["confusion"]["student"]), report["test"]["student"]
    assert 100 * confusion.trace() / confusion.sum() == pytest.approx(scores["clean"]["percent"])
    assert [point["eps"] * 255 for point in report["curve"]] == pytest.approx([0, 4, 8, 16])


def test_the_python_api_does_what_the_commands_do(baseline, tmp_path):
    root, report = baseline
    options = {"profile": "demo", "workdir": root / "work", "device": "cpu"}
    settings = {"evaluation.steps": 5, "evaluation": {"audit_images": 2}}
    again = api.adapt(root / "target", tmp_path, source=root / "source", settings=settings, **options)
    assert (again["trained"], again["agreement"]) == (0, report["agreement"])
    scored = api.evaluate(tmp_path / "model.safetensors", root / "test", attacks=["pgd-5"])
    assert scored["robust"]["pgd-5"] == report["test"]["student"]["pgd-5"]["percent"]
    with pytest.raises(api.UserError, match="8/255"):
        api.adapt(root / "target", tmp_path, source=root / "source", eps=8, **options)


def test_pgd_is_also_reported_on_the_audit_sample(baseline):
    scores = baseline[1]["test"]["student"]
    assert scores["pgd-5-sample"]["n"] == scores["pgd-5+apgd"]["n"] == 2
    assert scores["pgd-5-sample"]["percent"] >= scores["pgd-5+apgd"]["percent"]
    assert baseline[1]["collapsed"] is False


def test_models_are_written_before_the_final_evaluation(baseline, tmp_path, monkeypatch):
    root, _ = baseline
    written = []

    def interrupt_evaluation(*arguments, **keywords):
        written.extend(path.name for path in tmp_path.iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr("robustcore.evaluation.diagnosis.compute_predictions", interrupt_evaluation)
    options = make_set_options("tuned.student={epochs: 1, steps_per_epoch: 2}")
    assert run_adapt(root, tmp_path, "--source", root / "source", *options).status == 130
    assert sorted(written) == ["model.safetensors", "teacher.safetensors", "unadapted.safetensors"]
