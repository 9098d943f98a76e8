"""The images, labels and options that `reproduce adapt` reads."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from reproduce import api
from tests.reproduce.adapt.support import CLASS_NAMES, run_adapt, run_predict, select_digits
from tests.support import make_set_options, run_cli, save_images


def test_no_name_in_the_target_and_no_test_image_reaches_the_model(baseline, tmp_path):
    root, _ = baseline
    for number, file in enumerate((root / "target").glob("*/*")):
        (directory := tmp_path / "mixed" / CLASS_NAMES[number % 3] / "deeper").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / f"{number}.PNG")
    result = run_adapt(tmp_path, tmp_path / "out", "--source", root / "source", target="mixed")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (root / "out/model.safetensors").read_bytes()
    assert all(name in result.out for name in CLASS_NAMES)
    assert "None of these is an accuracy" in result.out


@pytest.mark.parametrize("side", [20, 80])
def test_two_classes_of_ten_images_in_mixed_file_formats(demo, tmp_path, side):
    forms = [("L", "JPG"), ("P", "png"), ("RGBA", "webp"), ("CMYK", "jpeg"), ("I;16", "tif")]
    data = select_digits(demo, "Hand", "test", [30, 30])
    domains = {"source": ["Zero", "One"], "target": ["zero", "ONE"], "test": ["ZERO", "one"]}
    for offset, (name, classes) in enumerate(domains.items()):
        directory = save_images(data.select(torch.arange(offset, 60, 3)), tmp_path / "raw" / name)
        for number, file in enumerate(sorted(directory.glob("*/*"))):
            (mode, suffix), image = forms[number % len(forms)], Image.open(file).convert("L").resize((side, side))
            image = (
                Image.fromarray(np.asarray(image).astype(np.uint16) * 257) if mode == "I;16" else image.convert(mode)
            )
            (class_directory := tmp_path / name / classes[int(file.parent.name)]).mkdir(parents=True, exist_ok=True)
            image.save(class_directory / f"é {number}.{suffix}")
        for system_file in (
            ".DS_Store",
            "__MACOSX/._x.jpg",
            f"{classes[0]}/._x.jpg",
            "Thumbs.db",
            ".ipynb_checkpoints/a.png",
        ):
            (tmp_path / name / system_file).parent.mkdir(exist_ok=True)
            (tmp_path / name / system_file).write_text("not an image")
    arguments = ["--source", tmp_path / "source", "--test", tmp_path / "test", "--json"]
    arguments += (
        make_set_options("tuned.frozen=true", "tuned.network.size=28", "tuned.input_size=40") if side > 48 else []
    )

    report = run_adapt(tmp_path, tmp_path / "out", *arguments).json

    assert (report["images"], report["classes"]) == (20, ["One", "Zero"])
    assert report["test"]["student"]["clean"]["percent"] >= 90
    rows = run_predict(report["models"]["student"], tmp_path / "target")
    assert 5 * sum(f"/{row['class']}/".lower() in row["path"].lower() for row in rows) >= 90


def test_every_unreadable_image_is_named_before_training_and_predict_gives_the_rest(baseline, tmp_path):
    root, report = baseline
    for name in ("source", "target"):
        file = next(shutil.copytree(root / name, tmp_path / name).glob("*/*"))
        file.with_name(f"cut-{name}.png").write_bytes(file.read_bytes()[:60])
    message = run_adapt(tmp_path, tmp_path / "out", "--source", tmp_path / "source").error_output
    assert all(name in message for name in ("cut-source.png", "cut-target.png"))
    assert not list(tmp_path.glob("work/store/*"))
    result = run_cli("predict", report["models"]["student"], tmp_path / "target", "--json")
    assert "cut-target.png" in result.error_output
    assert len(json.loads(result.out)) == 90


def test_labels_are_trained_on_and_kept_apart_from_the_test_images(baseline, tmp_path):
    root, _ = baseline
    (directory := tmp_path / "labels" / CLASS_NAMES[0]).mkdir(parents=True)
    relabelled = sorted((root / "target" / CLASS_NAMES[1]).iterdir())[:15]
    for index, file in enumerate([*relabelled, next((root / "test").glob("*/*"))]):
        shutil.copy(file, directory / f"{index}.png")
    options = ["--source", root / "source", "--labels", tmp_path / "labels", "--test", root / "test", "--json"]
    assert "--method tuned" in run_adapt(root, tmp_path / "out", *options, "--method", "both").error_output
    options += make_set_options("tuned.teacher.epochs=2", "tuned.student={epochs: 1, steps_per_epoch: 4}")
    report = run_adapt(root, tmp_path / "out", *options).json
    assert (report["labelled_images"], report["images"], report["excluded_test_images"]["labels"]) == (15, 75, 1)
    assert sum(each.label == CLASS_NAMES[0] for each in api.predict(report["models"]["teacher"], relabelled)) >= 5


def test_test_images_and_nested_inputs_are_excluded_from_training(baseline, tmp_path):
    root, _ = baseline
    source = shutil.copytree(root / "source", tmp_path / "source")
    target = shutil.copytree(root / "target", source / "unlabelled")
    for index, file in enumerate(sorted((root / "test").glob("*/*"))[:3]):
        Image.open(file).save((target if index else source / file.parent.name) / f"copy{index}.bmp")
    result = run_adapt(root, tmp_path / "out", "--source", source, "--test", root / "test", "--json", target=target)
    assert (result.json["trained"], result.json["excluded_test_images"]) == (0, {"source": 1, "target": 2})
    assert "2 images with --target" in result.json["warnings"][-1]
    assert (
        "separate sample"
        in run_adapt(root, tmp_path, "--source", root / "source", "--test", root / "target").error_output
    )


def test_unrelated_files_and_invalid_options_are_refused(baseline, tmp_path):
    root, report = baseline
    source = ["--source", root / "source"]
    (unrelated := tmp_path / "report.json").write_text('{"models": 3}')
    (tmp_path / "loop").symlink_to("loop")
    assert "report.json was not written by" in run_adapt(root, tmp_path, *source, "--overwrite").error_output
    assert "new file" in run_cli("export", report["models"]["student"], "--onnx", unrelated).error_output
    assert unrelated.read_text() == '{"models": 3}'
    assert "not a writable directory" in run_adapt(root, tmp_path / "loop", *source).error_output
    assert "--source is given 2 times" in run_adapt(root, tmp_path / "out", *source, *source).error_output
