import shutil

import pytest
import torch
from PIL import Image

from reproduce.adapt import evaluation_inputs
from robustcore.config import Network, SupervisedConfig
from robustcore.data.paths import DataPaths
from robustcore.models import model_file
from robustcore.training import loop
from robustcore.training.supervised import Supervised
from tests.support import CPU, RUN, InterruptingMonitor, make_schedule, make_small_model, run_cli, save_images

WRAPPER = """
import torch
from robustcore import load_model

class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = load_model({path!r})

    def forward(self, x):
        return {expression}

def build():
    return Wrapped()
"""


@pytest.fixture
def image_directory(printed, tmp_path):
    return save_images(printed.sample(60), tmp_path / "images")


def write_wrapper(tmp_path, path, expression):
    (tmp_path / "mine.py").write_text(WRAPPER.format(path=str(path), expression=expression))
    return f"{tmp_path / 'mine.py'}:build"


def test_a_test_split_scores_as_in_the_table(demo, model_path):
    result = run_cli(
        "evaluate", model_path, "embedded:Print", "--attack", "pgd-20", "--workdir", demo[0], "--json"
    ).json
    assert [result["clean"], result["robust"]["pgd-20"]] == pytest.approx([cell["mean"] for cell in demo[1]["cells"]])
    assert (result["n"], result["eps"], result["warnings"]) == (400, 0.1, [])


def test_the_defaults_the_worst_case_and_the_curve(model_path, image_directory):
    result = run_cli("evaluate", model_path, image_directory, "--limit", 6, "--json").json
    assert (result["n"], list(result["robust"])) == (6, ["pgd-20", "apgd"])
    assert result["worst_case"] <= min(result["robust"].values())
    result = run_cli(
        "evaluate", model_path, image_directory, "--attack", "bim-5", "--curve", "0.5,0,0.1", "--json"
    ).json
    assert [point["robust"] for point in result["curve"]] == [result["clean"], result["robust"]["bim-5"], 0]


def test_directories_and_lists_of_any_numbering_score_alike(model_path, image_directory, tmp_path):
    files = sorted(image_directory.glob("*/*.png"))
    (tmp_path / "flat").mkdir()
    for file in files:
        shutil.copy(file, tmp_path / "flat")
    lists = {
        "other-machine.txt": [
            f"/mnt/old/images/{file.parent.name}/{file.name} {9 - int(file.parent.name)}" for file in files
        ],
        "from-one.txt": [f"flat/{file.name} {int(file.parent.name) + 1}" for file in files],
    }
    expected = run_cli("evaluate", model_path, image_directory, "--attack", "pgd-3", "--json").json
    assert expected["clean"] > 70
    for name, lines in lists.items():
        (tmp_path / name).write_text("\n".join(lines))
        assert run_cli("evaluate", model_path, tmp_path / name, "--attack", "pgd-3", "--json").json == expected


def test_missing_class_keeps_labels_and_unknown_class_is_refused(model_path, image_directory):
    shutil.rmtree(image_directory / "0")
    assert run_cli("evaluate", model_path, image_directory, "--attack", "pgd-1", "--json").json["clean"] > 70
    (image_directory / "1").rename(image_directory / "<b>one")
    assert "<b>one" in run_cli("evaluate", model_path, image_directory).error_output


@pytest.mark.parametrize("expression", ["self.inner((x * 255).round() / 255)", "self.inner(x.detach())"])
def test_an_undefended_model_behind_a_rounding_layer_is_reported_as_masking(
    printed, image_directory, tmp_path, expression
):
    network = Network(backbone="lenet", weights="none", size=20)
    config = SupervisedConfig(
        network=network, head="linear", schedule=make_schedule(steps=30), augmentation="none", attack=None, eps_warmup=0
    )
    loop.fit(method := Supervised(config, RUN, printed), tmp_path / "checkpoint", InterruptingMonitor())
    model_file.save_model(method.model, tmp_path / "model.safetensors")
    model = write_wrapper(tmp_path, tmp_path / "model.safetensors", expression)

    result = run_cli(
        "evaluate", model, image_directory, "--eps", 0.4, "--attack", "pgd-20", "--limit", 10, "--json"
    ).json

    assert result["robust"]["pgd-20"] >= 60
    assert result["worst_case"] <= 10
    assert any("gradient is zero" in warning for warning in result["warnings"])
    assert any("square leaves" in warning for warning in result["warnings"])


def test_scaled_logits_are_reported_and_do_not_raise_robust_accuracy(model_path, image_directory, tmp_path):
    arguments = [image_directory, "--eps", 0.1, "--step-size", 0.04, "--json", "--attack"]
    expected = run_cli("evaluate", model_path, *arguments, "cw-10").json
    scaled = run_cli("evaluate", write_wrapper(tmp_path, model_path, "1000 * self.inner(x)"), *arguments, "pgd-10").json
    assert scaled["worst_case"] == pytest.approx(expected["worst_case"], abs=2)
    assert "Vanishing gradients" in scaled["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", 8], "8/255"),
        (["--attack", "pgd20"], "Did you mean 'pgd-20'"),
        (["--attack", "apgd", "--targeted"], "no assigned targets"),
        (["--size", 64], "--size"),
    ],
)
def test_invalid_options_are_refused(model_path, image_directory, arguments, message):
    assert message in run_cli("evaluate", model_path, image_directory, *arguments).error_output


@pytest.mark.parametrize("resample", ["nearest", "bilinear"])
def test_images_are_resampled_as_in_training(image_directory, tmp_path, resample):
    model = make_small_model(size=33)
    model.architecture = model.architecture.copy_with(resample=resample)
    model_file.save_model(model, tmp_path / "model.safetensors")
    spec = evaluation_inputs.open_model(tmp_path / "model.safetensors", CPU)

    data = evaluation_inputs.open_data(str(image_directory), spec, None, None, DataPaths(tmp_path), tmp_path / "cache")

    expected = sum(model.preprocess(Image.open(file)) for file in image_directory.glob("*/*.png"))
    torch.testing.assert_close(data.images.batch(torch.arange(len(data)), CPU).sum(dim=0), expected)
