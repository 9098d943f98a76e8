"""`reproduce export` on an adapted model."""

import re

import pytest
from PIL import Image

from robustcore import load_model
from tests.reproduce.adapt.support import CLASS_NAMES
from tests.support import ROOT, run_cli


def test_documented_onnx_example_gives_the_models_logits(baseline, tmp_path, monkeypatch):
    root, report = baseline
    monkeypatch.chdir(tmp_path)
    model = load_model(path := report["models"]["student"])
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-images.md").read_text(), re.DOTALL)
    assert not re.search("torch|robustcore|reproduce", example)
    assert run_cli("export", path, "--onnx", "model.onnx").status == 0
    labels = set()
    for file in sorted((root / "test").glob("*/*"))[::13]:
        opaque, transparent = Image.open(file).resize((50, 40)), Image.new("RGB", (50, 40), "white")
        transparent.putalpha(opaque)
        for image in (opaque, transparent):
            image.save("photo.jpg", "PNG")
            exec(example, variables := {})
            expected = model(model.preprocess(image)[None]).detach().numpy()
            assert variables["logits"] == pytest.approx(expected, abs=0.02)
            labels.add(variables["metadata"]["classes"][expected.argmax()])
    assert labels == set(CLASS_NAMES)
    assert "must name a new file" in run_cli("export", path, "--onnx", path).error_output
