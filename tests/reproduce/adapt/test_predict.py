"""`reproduce predict` on an adapted model."""

import csv
import io
import json
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from reproduce import api
from reproduce.commands import predict
from robustcore import load_model
from tests.reproduce.adapt.support import CLASS_NAMES, run_predict
from tests.support import make_random_dataset, run_cli, save_images


def test_predict_marks_images_that_resemble_no_class(baseline, tmp_path, capsys):
    root, report = baseline
    noise = save_images(make_random_dataset(10), tmp_path)
    predict.run(Path(report["models"]["student"]), [noise, root / "target"], "cpu", False, reference=root / "target")
    marks = [json.loads(row["unfamiliar"]) for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert sum(marks[:10]) >= 9
    assert sum(marks[10:]) <= 5


def test_predict_gives_the_models_own_answers_and_text_stays_text(baseline):
    root, report = baseline
    model, rows = load_model(path := report["models"]["student"]), run_predict(path, root / "test")
    assert {row["class"] for row in rows} == {"'=SUM(A1)", *CLASS_NAMES[1:]}
    for entry in run_cli("predict", path, root / "test", "--json").json[::9]:
        confidence, label = model(model.preprocess(Image.open(entry["path"]))[None])[0].softmax(0).max(0)
        assert (entry["class"], entry["confidence"]) == (CLASS_NAMES[label], pytest.approx(confidence.item(), abs=1e-3))


def test_predict_ignores_and_preserves_the_callers_torch_state(baseline):
    root, report = baseline
    expected = list(api.predict(report["models"]["student"], root / "test", device="cpu"))
    with torch.autocast("cpu"):
        predictions = api.predict(report["models"]["student"], root / "test", device="cpu")
        assert next(predictions) == expected[0]
        assert (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()) == (True, True)
        assert list(predictions) == expected[1:]


def test_predict_escapes_control_characters_on_a_terminal(baseline, tmp_path, capsys, monkeypatch):
    Image.new("L", (20, 20)).save(tmp_path / "a\x1b[2J.png")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    predict.run(Path(baseline[1]["models"]["student"]), [tmp_path], "cpu", as_json=False)
    assert "a\\x1b[2J.png" in capsys.readouterr().out
