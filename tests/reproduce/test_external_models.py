"""`evaluate` on third-party modules, and the isolation of the Python API from its caller."""

import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from reproduce import api
from reproduce.api import arguments
from robustcore.models import model_file
from tests.support import ROOT, make_small_model, run_cli

CLASSES = ("top", "middle", "bottom")
OPTIONS = {"attacks": "bim-4", "eps": 0.1, "device": "cpu"}


def compute_logits(images):
    """The logit of class k is the brightness of the k-th of three horizontal bands."""
    return 10 * F.adaptive_avg_pool2d(images, (3, 1)).mean(dim=(1, 3))


class FunctionModule(nn.Module):
    def __init__(self, function=compute_logits, classes=CLASSES):
        super().__init__()
        self.function, self.classes = function, classes

    def forward(self, images):
        return self.function(images)


def write_bands(directory, names=CLASSES, labels=range(3)):
    """Write two images of each class. Only the one with the higher contrast is robust at eps=0.1."""
    for label, name in zip(labels, names, strict=True):
        (directory / name).mkdir(parents=True)
        for brightness in (30, 200):
            pixels = np.zeros((6, 6), np.uint8)
            pixels[2 * label : 2 * label + 2] = brightness
            Image.fromarray(pixels).save(directory / name / f"{brightness}.png")
    return directory


@pytest.fixture
def bands(tmp_path):
    return write_bands(tmp_path / "bands")


def get_scores(result):
    return result["clean"], result["worst_case"], result["warnings"]


EQUIVALENT_FUNCTIONS = {
    "plain": compute_logits,
    "squeeze": lambda x: compute_logits(x).squeeze(),
    "in-place": lambda x: compute_logits(x.sub_(0.5).mul_(2)) / 2,
    "dict": lambda x: {"features": x, "logits": compute_logits(x)},
    "attribute": lambda x: SimpleNamespace(logits=compute_logits(x)),
    "tuple": lambda x: (compute_logits(x), None),
    "feature-map": lambda x: compute_logits(x)[:, :, None, None],
    "softmax": lambda x: compute_logits(x).softmax(dim=1),
    "one-channel": lambda x: compute_logits(F.conv2d(x, torch.ones(1, 1, 1, 1))),
    "flattened-one-channel": lambda x: compute_logits(x.view(-1, 1, 6, 6)),
    "double": lambda x: compute_logits(x.double()),
}


@pytest.mark.parametrize("name", EQUIVALENT_FUNCTIONS)
def test_equivalent_modules_score_equally(bands, name):
    result = api.evaluate(FunctionModule(EQUIVALENT_FUNCTIONS[name]), bands, batch_size=5, **OPTIONS)
    assert get_scores(result) == (100, 50, [])


def test_modules_with_nonstandard_eval(bands):
    class TrainReturnsNone(FunctionModule):
        def train(self, mode=True):
            super().train(mode)

    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    exported = torch.export.export(FunctionModule(), (torch.rand(2, 3, 6, 6),), dynamic_shapes=dynamic_shapes).module()
    for module in (TrainReturnsNone(), exported):
        assert get_scores(api.evaluate(module, bands, classes=CLASSES, **OPTIONS)) == (100, 50, [])


def test_single_logit_is_the_log_odds_of_the_second_class(tmp_path):
    module = FunctionModule(lambda x: compute_logits(x)[:, 1] - compute_logits(x)[:, 0], CLASSES[:2])
    assert get_scores(api.evaluate(module, write_bands(tmp_path, CLASSES[:2], range(2)), **OPTIONS)) == (100, 50, [])
    with pytest.raises(api.UserError, match="sigmoid"):
        api.evaluate(nn.Sequential(module, nn.Sigmoid()), tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("function", "message", "adds_square"),
    [
        (lambda x: compute_logits(x + 0 * x.sqrt()), "NaN or infinite", True),
        (lambda x: compute_logits(torch.from_numpy(x.numpy())), "gradient is zero", True),
        (lambda x: compute_logits(x + 0.01 * torch.randn_like(x)), "stochastic", False),
        (lambda x: compute_logits(x - 0.1 * x.mean(dim=0)), "--batch-size", False),
    ],
)
def test_unreliable_behaviour_is_reported(bands, function, message, adds_square):
    result = api.evaluate(FunctionModule(function), bands, **OPTIONS)
    assert message in result["warnings"][0]
    assert ("square" in result["robust"]) == adds_square


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (FunctionModule(lambda x: (compute_logits(x), x)), "key 'logits'"),
        (FunctionModule(lambda x: x), "shape"),
        (FunctionModule(lambda x: compute_logits(x.view(2, 3, 6, 6))), "any batch size"),
        (FunctionModule(classes=[*CLASSES, "extra"]), "3 outputs"),
        (FunctionModule(classes=["top", "top", "bottom"]), "several outputs"),
        (FunctionModule(classes=set(CLASSES)), "output order"),
        (compute_logits, "torch.nn.Module"),
    ],
)
def test_unsupported_modules_are_refused(bands, module, message):
    with pytest.raises(api.UserError, match=message):
        api.evaluate(module, bands, **OPTIONS)


def test_assumed_class_order_is_printed_and_classes_overrides_it(bands, tmp_path):
    source = (
        f"from {__name__} import FunctionModule\ndef build():\n    print('built')\n    return FunctionModule(classes=3)"
    )
    (tmp_path / "network.py").write_text(source)
    command = ["evaluate", f"{tmp_path}/network.py:build", bands, "--eps", 0.1, "--attack", "bim-1", "--json"]
    result = run_cli(*command)
    assert "bottom, middle, top" in result.err
    assert result.json["classes"] == sorted(CLASSES)
    assert run_cli(*command, "--classes", ",".join(CLASSES)).json["clean"] == 100


def test_exception_in_the_model_file_is_reported_with_its_line(bands, tmp_path):
    (tmp_path / "network.py").write_text("def build():\n    return {}['weights']")
    with pytest.raises(api.UserError, match=r"KeyError.*network.py:2"):
        api.evaluate(f"{tmp_path}/network.py:build", bands, **OPTIONS)


@pytest.mark.parametrize(("names", "labels"), [("02", (0, 2)), ("23", (1, 2)), ("123", (0, 1, 2))])
def test_class_numbers_are_output_indices(tmp_path, names, labels):
    assert api.evaluate(FunctionModule(classes=None), write_bands(tmp_path, names, labels), **OPTIONS)["clean"] == 100


def test_ambiguous_class_numbers_are_refused(tmp_path):
    with pytest.raises(api.UserError, match="from 0 or from 1"):
        api.evaluate(FunctionModule(classes=None), write_bands(tmp_path, "12", (0, 1)), **OPTIONS)


@pytest.mark.parametrize("file_name", ["bottom/0.png", "top/z.png"])
def test_mixed_sizes_use_the_library_input_size_in_any_file_order(bands, file_name, capsys):
    for index in range(20):
        Image.new("L", (6, 6), index).save(bands / f"middle/{index}.png")
    Image.new("L", (9, 9)).save(bands / file_name)
    module = nn.Sequential(FunctionModule())
    module[0].pretrained_cfg = {"input_size": (3, 12, 12), "crop_pct": 1.0}
    api.evaluate(module, bands, classes=CLASSES, **OPTIONS)
    assert "12 x 12 pixels" in capsys.readouterr().err


def get_global_state():
    random_state = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return random_state, flags, torch.get_num_threads(), torch.backends.cudnn.deterministic


@pytest.mark.parametrize("make_context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_api_is_isolated_from_the_caller(bands, tmp_path, make_context):
    model_file.save_model(make_small_model(3), path := tmp_path / "model.safetensors")

    def call_api():
        scores = api.evaluate(path, bands, classes=CLASSES, curve=[0.01], **OPTIONS)
        return scores, list(api.predict(path, bands, device="cpu")), api.load_model(path).head.weight.is_inference()

    expected = call_api()
    with make_context():
        state = get_global_state()
        assert call_api() == expected
        assert get_global_state() == state


def test_evaluate_does_not_modify_the_module(bands):
    module = nn.Sequential(nn.BatchNorm2d(3), FunctionModule()).double()
    api.evaluate(module, bands, classes=CLASSES, **OPTIONS)
    assert (module.training, module[0].weight.requires_grad, module[0].weight.dtype) == (True, True, torch.float64)


@pytest.mark.parametrize(("keyword", "value"), [("limit", 0), ("limit", 2.5), ("batch_size", True), ("size", "32")])
def test_invalid_keywords_are_refused(bands, keyword, value):
    with pytest.raises(api.UserError, match=keyword):
        api.evaluate(FunctionModule(), bands, **OPTIONS, **{keyword: value})


def test_keyword_conversion(tmp_path, monkeypatch):
    settings = {"rate": np.float32(0.5), "seeds": np.arange(2), "network": {"weights": tmp_path}}
    assert arguments.format_assignments(settings) == ["rate=0.5", "seeds=[0, 1]", f"network={{weights: {tmp_path}}}"]
    monkeypatch.setenv("REPRODUCE_WORKDIR", str(tmp_path))
    monkeypatch.setenv("REPRODUCE_DATA", str(tmp_path))
    assert arguments.resolve_workdir(None) == arguments.resolve_data_directory(None) == tmp_path
    assert arguments.resolve_workdir("other").name == "other"


def test_importing_the_api_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, reproduce.api; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )
