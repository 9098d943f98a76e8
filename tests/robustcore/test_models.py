import argparse
import json
import os
import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from robustcore import load_model
from robustcore.config import Network, Threat
from robustcore.errors import UserError
from robustcore.models import backbones, model_file
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.models.validation import validate_network
from tests.support import make_small_model


def compute_output_and_gradient(model, images):
    images = images.clone().requires_grad_()
    logits = model(images)
    return logits, torch.autograd.grad(logits.square().sum(), images)[0]


@pytest.mark.parametrize(
    ("backbone", "head", "size", "folds"),
    [
        ("lenet", "linear", 28, 4),
        ("lenet", "bottleneck", 21, 5),
        ("resnet18", "bottleneck", 33, 21),
        ("mobilenetv3_small_050", "linear", 32, 34),
        ("vit_tiny_patch16_224", "linear", 32, 0),
    ],
)
def test_the_frozen_view_is_the_model_in_eval_mode(backbone, head, size, folds):
    model = make_small_model(5, backbone, head, size)
    view = FrozenView(model)
    assert len(view.folds) == folds
    model.load_state_dict(make_small_model(5, backbone, head, size, seed=1).state_dict())
    view.refresh()
    images = torch.rand(2, 3, size, size)
    for actual, expected in zip(
        compute_output_and_gradient(view, images), compute_output_and_gradient(model.eval(), images), strict=True
    ):
        assert (actual - expected).norm() <= 1e-2 * expected.norm()


def test_a_convolution_with_a_second_consumer_is_not_folded():
    class Shortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

        def forward(self, x):
            x = self.convolution(x)
            return (self.norm(x) + x).mean((2, 3))

    assert FrozenView(Classifier(make_small_model().architecture, Shortcut())).folds == {}


@pytest.mark.parametrize("head", ["linear", "bottleneck"])
def test_save_and_load_round_trip(tmp_path, head):
    model = make_small_model(3, head=head).eval()
    model.threat = Threat(eps=0.3, step_size=0.07)
    model_file.save_model(model, tmp_path / "model.safetensors")
    opened = load_model(tmp_path / "model.safetensors")
    image = opened.preprocess(Image.new("L", (50, 30), 51))
    assert torch.equal(image, torch.full((3, 20, 20), 0.2))
    assert torch.equal(opened(image[None]), model(image[None]))
    assert (opened.classes, opened.threat, opened.training) == (["0", "1", "2"], model.threat, False)


def test_a_model_of_format_1_opens(tmp_path):
    """The names and shapes below are the format: changing them needs a migration."""
    tensors = {"head.weight": torch.zeros(2, 256), "head.bias": torch.tensor([1.0, 2.0])}
    layers = {"convolutions.0": (32, 3, 6, 6), "convolutions.3": (64, 32, 4, 4), "convolutions.6": (64, 64, 3, 3)}
    for name, shape in (layers | {"dense.0": (256, 1024)}).items():
        norm = f"backbone.{name[:-1]}{int(name[-1]) + 1}"
        tensors |= {f"backbone.{name}.weight": torch.zeros(shape), f"{norm}.num_batches_tracked": torch.tensor(0)}
        tensors |= {
            f"{norm}.{part}": torch.ones(shape[0]) for part in ("weight", "bias", "running_mean", "running_var")
        }
    architecture = {"backbone": "lenet", "head": "linear", "classes": ["a", "b"], "pretrained": False}
    architecture |= {"resize": 28, "size": 28, "mean": [0.5] * 3, "std": [0.5] * 3}
    description = {"format_version": 1, "architecture": architecture, "threat": None}
    save_file(tensors, tmp_path / "model.safetensors", {"robust-uda": json.dumps(description)})
    assert load_model(tmp_path / "model.safetensors")(torch.zeros(1, 3, 28, 28)).tolist() == [[1, 2]]


def test_load_model_refuses_other_files(tmp_path):
    (tmp_path / "text").write_text("hello")
    save_file({"a": torch.zeros(1)}, tmp_path / "plain")
    for name in ("text", "plain", "absent"):
        with pytest.raises(UserError, match="not a model"):
            load_model(tmp_path / name)


@pytest.fixture(scope="module")
def resnet():
    return torchvision.models.resnet18().eval()


def make_madry_checkpoint(resnet):
    state = {f"module.{side}model.{k}": v for k, v in resnet.state_dict().items() for side in ("", "attacker.")}
    normalizer = {f"module.{name}.new_mean": torch.zeros(3, 1, 1) for name in ("normalizer", "attacker.normalize")}
    return {"model": state | normalizer, "epoch": 90, "optimizer": {"state": {}}}


@pytest.mark.parametrize("layout", [make_madry_checkpoint, lambda resnet: resnet.state_dict()])
def test_every_tensor_loads_from_either_layout(tmp_path, resnet, layout):
    torch.save(layout(resnet), tmp_path / "weights.ckpt")
    backbone = backbones.create_backbone("resnet18", str(tmp_path / "weights.ckpt"), 32).eval()
    images = torch.rand(2, 3, 32, 32)
    assert torch.allclose(resnet.fc(backbone(images)), resnet(images), atol=1e-5)


def test_mismatched_weights_are_refused(tmp_path, resnet):
    stored = make_madry_checkpoint(resnet)
    del stored["model"]["module.model.layer3.0.conv1.weight"]
    torch.save(stored, tmp_path / "short.ckpt")
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "deeper.pt")
    with pytest.raises(UserError, match=r"layer3\.0\.conv1\.weight is missing"):
        backbones.create_backbone("resnet18", str(tmp_path / "short.ckpt"), 32)
    with pytest.raises(UserError, match="unexpected state_dict key"):
        backbones.create_backbone("resnet18", str(tmp_path / "deeper.pt"), 32)


def test_pickled_code_does_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "weights.ckpt", pickle_module=pickle)
    with pytest.raises(UserError, match="not safe"):
        backbones.create_backbone("resnet18", str(tmp_path / "weights.ckpt"), 32)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "weights"), [("resnet26.bt_in1k", "imagenet"), ("resnet18", "hf:nobody/none/w.ckpt")])
def test_failed_download_gives_manual_steps(name, weights):
    with pytest.raises(UserError, match="robust_weights=FILE"):
        backbones.create_backbone(name, weights, 32)


@pytest.mark.parametrize("name", ["resnet19", "resnet18.nonsense"])
def test_an_unknown_backbone_is_named(name):
    with pytest.raises(UserError, match=name):
        backbones.create_backbone(name, "imagenet", 32)


def test_hub_runtime_error_gives_manual_steps(monkeypatch):
    def fail_download(*arguments):
        raise RuntimeError("CAS service error")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(UserError, match=r"CAS service error.*weights=FILE"):
        backbones.create_backbone("lenet", "hf:owner/repository/weights.pt", 28)


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def scale_weights(state):
    return {key: 2 * value for key, value in state.items()}


class AttributeDict(dict):
    """A dict subclass, as training frameworks use for hyperparameters."""


METADATA = {
    "accuracy": np.float64(0.9),
    "losses": np.arange(3),
    "arguments": argparse.Namespace(output_directory=Path("runs")),
    "history": defaultdict(list, loss=[1.0]),
    "hyperparameters": AttributeDict(rate=0.1),
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3, 3)}}},
}
CHECKPOINT_LAYOUTS = {
    "compiled-parallel": lambda state: add_prefix("_orig_mod.module.", state),
    "inner-parallel": lambda state: {key.replace("dense.", "dense.module."): value for key, value in state.items()},
    "nested": lambda state: {"run": {"network": add_prefix("encoder.", state)}},
    "sequence": lambda state: (state, {"epoch": 3}),
    "metadata": lambda state: {"weights": state} | METADATA,
    "ema": lambda state: {"model": scale_weights(state), "model_ema": add_prefix("module.", state)},
    "ema-submodule": lambda state: scale_weights(state) | add_prefix("ema.", state),
    "identical-copies": lambda state: {"best": state, "last": state},
}


@pytest.fixture(scope="module")
def lenet():
    return make_small_model().backbone


def assert_loads_as(path, expected):
    torch.testing.assert_close(backbones.create_backbone("lenet", str(path), 20).state_dict(), expected.state_dict())


@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_checkpoint_layouts(tmp_path, lenet, layout):
    torch.save(CHECKPOINT_LAYOUTS[layout](lenet.state_dict()), tmp_path / "checkpoint")
    assert_loads_as(tmp_path / "checkpoint", lenet)


def test_checkpoint_formats_are_detected_by_content(tmp_path, lenet):
    save_file(lenet.state_dict(), tmp_path / "safetensors.bin")
    torch.save(lenet, tmp_path / "module.safetensors")
    legacy = {"state_dict": lenet.state_dict(), "accuracy": np.float32(1)}
    torch.save(legacy, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    for path in tmp_path.iterdir():
        assert_loads_as(path, lenet)


def test_unknown_pickled_callable_is_not_called(tmp_path, lenet):
    class Payload:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran"), [0])

    torch.save({"model": lenet.state_dict(), "extra": Payload()}, tmp_path / "checkpoint")
    assert_loads_as(tmp_path / "checkpoint", lenet)
    assert not (tmp_path / "ran.npy").exists()


def test_invalid_checkpoints_are_refused_by_name(tmp_path, lenet):
    state = lenet.state_dict()
    torch.save({"teacher": state, "student": scale_weights(state)}, tmp_path / "ambiguous")
    torch.save(state | {"dense.1.bias": torch.full([256], torch.nan)}, tmp_path / "diverged")
    torch.save({"epoch": 1}, tmp_path / "no-tensors")
    (tmp_path / "truncated").write_bytes((tmp_path / "diverged").read_bytes()[:5000])
    (tmp_path / "empty").touch()
    (tmp_path / "error-page").write_text("error 403")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=path.name):
            backbones.create_backbone("lenet", str(path), 20)


@pytest.mark.parametrize(
    "names", [("0.mean", "0.std"), ("1.mu", "1.sigma"), ("normalizer.new_mean", "normalizer.new_std")]
)
def test_normalization_of_a_checkpoint_is_applied(tmp_path, lenet, names):
    statistics = dict(zip(names, torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]), strict=True))
    torch.save(add_prefix("1.", lenet.state_dict()) | statistics, tmp_path / "checkpoint")
    backbone = backbones.create_backbone("lenet", str(tmp_path / "checkpoint"), 20)
    assert backbones.get_normalization(backbone) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6))


def test_position_embeddings_are_resampled_and_patch_kernels_are_not(tmp_path):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit")
    assert backbones.create_backbone("test_vit", str(tmp_path / "vit"), 32).pos_embed.shape[1] == 5
    torch.save(timm.create_model("test_vit", patch_size=32).state_dict(), tmp_path / "vit")
    with pytest.raises(UserError, match="patch_embed"):
        backbones.create_backbone("test_vit", str(tmp_path / "vit"), 32)


@pytest.mark.parametrize(("name", "feature_dim"), [("vit_b_32", 768), ("googlenet", 1024)])
def test_torchvision_backbones_return_features_in_train_mode(name, feature_dim):
    with torch.device("meta"):
        backbone = backbones.create_backbone(f"torchvision/{name}", "none", 64)
        assert backbone.train()(torch.zeros(2, 3, 64, 64)).shape == (2, feature_dim)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("resnet81", 32, "Unknown backbone"), ("test_vit", 30, "patch size 16"), ("torchvision/vit_b_32", 48, "--size")],
)
def test_network_validation(name, size, message):
    with pytest.raises(UserError, match=message):
        validate_network(Network(backbone=name, weights="imagenet", size=size))
