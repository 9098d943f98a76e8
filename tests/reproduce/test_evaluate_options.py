"""`evaluate` with --attack none, --per-image, --norm and --certify, and on exported ONNX files."""

import csv
import json
import shutil

import onnx
import pytest
import torch
from torch import nn

from reproduce import api
from reproduce.adapt import evaluation_inputs
from reproduce.adapt.measurements import find_measurements
from robustcore.config import Threat
from robustcore.models import model_file
from robustcore.runtime.files import hash_file
from tests.reproduce.test_external_models import FunctionModule, compute_logits, write_bands
from tests.support import CPU, run_cli, save_images


@pytest.fixture
def image_directory(printed, tmp_path):
    return save_images(printed.sample(60), tmp_path / "images")


@pytest.fixture(scope="module")
def onnx_path(model_path, tmp_path_factory):
    api.export_onnx(model_path, path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def copy_with_metadata(source, destination, metadata):
    model = onnx.load(source)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, destination)
    return destination


def read_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def test_attack_none_needs_no_epsilon_and_no_gradients(tmp_path):
    model = FunctionModule(lambda images: compute_logits(images.detach()))
    result = api.evaluate(model, write_bands(tmp_path / "bands"), attacks="none")
    assert [result[key] for key in ("clean", "robust", "worst_case", "eps", "warnings")] == [100, {}, None, None, []]


def test_accuracy_is_printed_for_each_class_that_has_images(trained, image_directory, tmp_path):
    trained.architecture = trained.architecture.copy_with(classes=("0", "[red]1", *"23456789"))
    model_file.save_model(trained, tmp_path / "model.safetensors")
    (image_directory / "1").rename(image_directory / "[red]1")
    shutil.rmtree(image_directory / "9", ignore_errors=True)
    arguments = "evaluate", tmp_path / "model.safetensors", image_directory, "--attack", "pgd-1"
    result, rows = run_cli(*arguments, "--json").json, [line.split() for line in run_cli(*arguments).out.splitlines()]
    accuracies = [f"{result['by_class'][name][1]:.1f}" for name in ("clean", "worst_case")]
    assert ["[red]1", str(result["class_sizes"][1]), *accuracies] in rows
    assert result["by_class"]["clean"][9] is None
    assert ["9"] not in [row[:1] for row in rows]


def test_per_image_file_holds_each_verdict_and_escapes_formulas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = ("=SUM(A1)", 'a,"b"', "é")
    write_bands(tmp_path / "-bands", classes)
    options = {"attacks": "bim-4", "eps": 0.1, "certify": True, "per_image": "new/verdicts.csv"}
    result = api.evaluate(FunctionModule(classes=classes), "-bands", **options)
    rows = read_csv(tmp_path / "new" / "verdicts.csv")
    assert list(rows[0]) == ["path", "class", "predicted", "clean", "bim-4", "worst_case", "certified"]
    assert [list(row.values()) for row in rows[:2]] == [
        ["'-bands/=SUM(A1)/200.png", "'=SUM(A1)", "'=SUM(A1)", "1", "1", "1", "1"],
        ["'-bands/=SUM(A1)/30.png", "'=SUM(A1)", "'=SUM(A1)", "1", "0", "0", "0"],
    ]
    assert [row["predicted"] for row in rows[2::2]] == list(classes[1:])
    assert (result["worst_case"], result["certified"]) == (50, 50)


def test_per_image_file_replaces_only_an_earlier_one(demo, model_path, tmp_path):
    path = tmp_path / "verdicts.csv"
    arguments = "evaluate", model_path, "embedded:Print", "--workdir", demo[0], "--attack", "none", "--per-image"
    for limit in (3, 400):
        result = run_cli(*arguments, path, "--limit", limit, "--json").json
        assert len(rows := read_csv(path)) == limit
    assert rows[399]["path"] == "embedded:Print/00399"
    assert all((row["class"] == row["predicted"]) == (row["clean"] == "1") for row in rows)
    assert sum(row["clean"] == "1" for row in rows) / 4 == pytest.approx(result["clean"])
    for content in ("path,label\n", "path,class,predicted,clean,my_notes\r\n"):
        path.write_bytes(content.encode())
        assert "not written by `evaluate`" in run_cli(*arguments, path).error_output
        assert path.read_bytes() == content.encode()
    assert "not written by `evaluate`" in run_cli(*arguments, tmp_path).error_output
    assert "not a writable directory" in run_cli(*arguments, path / "verdicts.csv").error_output


def test_norm_and_epsilon_come_from_the_model_file(trained, image_directory, tmp_path):
    trained.threat = Threat(norm="l2", eps=2, step_size=0.8)
    model_file.save_model(trained, tmp_path / "model.safetensors")
    arguments = "evaluate", tmp_path / "model.safetensors", image_directory, "--attack", "pgd-5"
    result = run_cli(*arguments, "--curve", "0.1,20", "--json").json
    assert (result["norm"], result["eps"], result["step_size"]) == ("l2", 2, 0.8)
    assert result["curve"][0]["robust"] > result["worst_case"] > result["curve"][1]["robust"] == 0
    assert "Pass --eps" in run_cli(*arguments, "--norm", "linf").error_output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--norm", "l2"], "no training epsilon for l2"),
        (["--norm", "l1"], "Unknown norm"),
        (["--norm", "l2", "--eps", 2, "--certify"], "--norm linf"),
        (["--attack", "none", "--attack", "pgd-1"], "cannot be combined"),
        (["--attack", "none", "--curve", "0.1"], "cannot be combined"),
    ],
)
def test_invalid_options_are_refused(model_path, tmp_path, arguments, message):
    assert message in run_cli("evaluate", model_path, tmp_path, *arguments).error_output


@pytest.mark.parametrize("output", ["logits", "probabilities", "log-probabilities", "one logit"])
def test_certify_supports_grayscale_models_and_output_conventions(tmp_path, output):
    linear = nn.Linear(3, 1 if output == "one logit" else 2, bias=False)
    linear.weight.data = torch.tensor([[-20.0, 20, 0]]) if output == "one logit" else 20 * torch.eye(2, 3)
    convolution = nn.Conv2d(1, 1, (2, 6), (2, 6), bias=False)
    nn.init.constant_(convolution.weight, 1 / 12)
    last_layer = {"probabilities": nn.Softmax(1), "log-probabilities": nn.LogSoftmax(1)}.get(output, nn.Identity())
    model = nn.Sequential(convolution, nn.Flatten(), linear, last_layer)
    bands = write_bands(tmp_path / "bands", ("0", "1"), range(2))
    assert api.evaluate(model, bands, attacks="none", eps=0.1, certify=True)["certified"] == 50
    if output == "logits":
        assert "at most 1.337" in api.evaluate(model, bands, attacks="pgd-1", eps=2, norm="l2")["warnings"][0]


@pytest.mark.parametrize("convert", [torch.squeeze, lambda logits: {"logits": logits, "other": logits}])
def test_certify_supports_structured_outputs_and_single_images(tmp_path, convert):
    model = FunctionModule(lambda images: convert(compute_logits(images)))
    result = api.evaluate(model, write_bands(tmp_path / "bands"), attacks="none", eps=0.1, certify=True, batch_size=5)
    assert result["certified"] == 50


def test_onnx_file_has_the_clean_scores_of_its_model(model_path, onnx_path, image_directory):
    expected = run_cli("evaluate", model_path, image_directory, "--attack", "none", "--json").json
    assert expected["clean"] > 70
    assert run_cli("evaluate", onnx_path, image_directory, "--json").json == expected
    assert "Class" in run_cli("evaluate", onnx_path, image_directory, "--attack", "none").out
    for option in (["--attack", "pgd-20"], ["--eps", 0.1], ["--certify"]):
        assert "no gradients" in run_cli("evaluate", onnx_path, image_directory, *option).error_output


def test_onnx_file_of_format_1_stretches_its_images(onnx_path, tmp_path):
    preprocessing = {"colour": "RGB", "resize": 24, "resample": "bilinear", "centre_crop": 20, "divide_by": 255}
    metadata = {"classes": list("0123456789"), "preprocessing": preprocessing, "threat": None}
    spec = evaluation_inputs.open_model(copy_with_metadata(onnx_path, tmp_path / "old.onnx", metadata), CPU)
    assert (spec.preprocessing.resize, spec.preprocessing.resize_mode) == (24, "stretch")


def test_other_onnx_files_are_refused(onnx_path, tmp_path):
    (tmp_path / "damaged.onnx").write_bytes(onnx_path.read_bytes()[:1000])
    messages = {
        copy_with_metadata(onnx_path, tmp_path / "foreign.onnx", {}): "lacks the metadata",
        copy_with_metadata(onnx_path, tmp_path / "newer.onnx", {"format_version": 3}): "newer robust-uda",
        tmp_path / "damaged.onnx": "not a valid ONNX model",
        tmp_path / "absent.onnx": "not a file",
    }
    for path, message in messages.items():
        assert message in run_cli("evaluate", path, tmp_path).error_output


def test_onnx_metadata_holds_the_version_and_the_stored_scores(demo, model_path, onnx_path):
    metadata = read_metadata(onnx_path)
    assert metadata["version"][0].isdigit()
    assert metadata["model_sha256"] == hash_file(model_path)
    actual = {(entry["metric"], entry["n"], entry.get("eps")): entry["percent"] for entry in metadata["measurements"]}
    clean, robust = demo[1]["cells"]
    assert actual["clean", 400, None] == pytest.approx(clean["mean"])
    assert actual["pgd-20", robust["n"], 0.1] == pytest.approx(robust["mean"])


def test_scores_of_another_model_are_never_exported(demo, model_path, tmp_path):
    shutil.copytree(demo[0] / "store", tmp_path / "store")
    path = tmp_path / "store" / model_path.parent.name / model_path.name
    assert find_measurements(path)
    path.write_bytes(b"retrained")
    assert find_measurements(path) == []

    score = {"percent": 80.0, "n": 10}
    report = {
        "norm": "l2",
        "eps": 0.5,
        "test": {"student": {"clean": {"percent": 1.0, "n": 10}}, "teacher": {"apgd": score}},
    }
    (path.parent / "report.json").write_text(json.dumps(report))
    assert find_measurements(path) == []
    report["model_digests"] = {"student": "0" * 64, "teacher": hash_file(path)}
    (path.parent / "report.json").write_text(json.dumps(report))
    (measurement,) = find_measurements(path)
    assert measurement.items() >= (score | {"metric": "apgd", "norm": "L2", "eps": 0.5}).items()
