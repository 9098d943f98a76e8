"""Importing a user's checkpoint and its class names."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from reproduce.adapt.class_names import parse_class_names
from reproduce.adapt.source_model import StateDictOptions, open_source_model
from robustcore.errors import UserError
from robustcore.models import backbones, model_file
from tests.support import make_small_model

CLASSES = ("pen", "café", "desk lamp")


@pytest.mark.parametrize(
    "value",
    [
        "pen, café,desk lamp",
        np.array(CLASSES),
        {2: "desk lamp", 0: "pen", 1: "café"},
        {"café": 1, "desk lamp": 2, "pen": 0},
        dict.fromkeys(CLASSES).keys(),
    ],
)
def test_class_names_from_values(value):
    assert parse_class_names(value) == CLASSES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffpen\r\ncafe\u0301 \r\ndesk lamp\r\n\r\n"),
        ("classes.txt", "pen,café,desk lamp\n"),
        ("classes.csv", '"pen",\n"café",\n"desk lamp",\n'),
        ("classes.csv", "3;desk lamp\n1;pen\n2;café\n"),
        ("classes.csv", "sep=,\n# Exported\nid,name\n0.0,pen\n,\n1.0,café\n2.0,desk lamp\n"),
        ("classes.json", '{"1": "café", "0": "pen", "2": "desk lamp"}'),
    ],
)
def test_class_names_from_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert parse_class_names(tmp_path / name) == CLASSES


@pytest.mark.parametrize("value", [3, "absent.txt", "pen,,cup", "pen,cup,pen", {0: "pen", 2: "cup"}, {"pen", "cup"}])
def test_invalid_class_names_are_refused(value):
    with pytest.raises(UserError, match="--classes"):
        parse_class_names(value)


@pytest.mark.parametrize("text", ["0,pen\n1,cup\nn/a,key", "0,pen\n0,cup", "key\npen,checked", "key\np\0en"])
def test_malformed_class_file_is_refused_by_line(tmp_path, text):
    (tmp_path / "classes.csv").write_text(text)
    with pytest.raises(UserError, match=r"line [23]"):
        parse_class_names(tmp_path / "classes.csv")


def import_network(tmp_path, state, name, size=None, small_side=None, classes=CLASSES):
    torch.save(state, tmp_path / "checkpoint")
    return open_source_model(tmp_path / "checkpoint", StateDictOptions(name, classes), size, small_side).eval()


@pytest.mark.parametrize("name", ["test_resnet", "resnet10t.c3_in1k", "vit_tiny_patch16_384"])
def test_photos_get_the_preprocessing_of_timm(tmp_path, name):
    network = timm.create_model(name, num_classes=3)
    model = import_network(tmp_path, network.state_dict(), name)
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8))
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo)
    assert ((model.preprocess(photo) - model.mean[0]) / model.std[0] - expected).abs().mean() < 0.05


def test_classifier_beside_the_backbone_with_a_single_logit(tmp_path):
    network = torch.nn.Sequential(timm.create_model("test_resnet", num_classes=0), torch.nn.Linear(96, 1)).eval()
    state = network.state_dict() | {"criterion.pos_weight": torch.ones(1)}
    model = import_network(tmp_path, state, "test_resnet", small_side=16, classes=CLASSES[:2])
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(model(images).diff(), network(2 * images - 1))


@pytest.mark.parametrize("trained_size", [32, 160])
def test_position_embeddings_select_the_size_for_small_images(tmp_path, trained_size):
    state = timm.create_model("test_vit", num_classes=3, img_size=trained_size).state_dict()
    assert import_network(tmp_path, state, "test_vit", small_side=32).architecture.size == trained_size


def test_position_embeddings_are_resampled_only_with_size(tmp_path):
    state = timm.create_model("test_vit", num_classes=3, img_size=64).state_dict()
    with pytest.raises(UserError, match="--size"):
        import_network(tmp_path, state, "test_vit")
    assert import_network(tmp_path, state, "test_vit", size=32).architecture.size == 32


def test_googlenet_needs_its_normalization(tmp_path):
    state = backbones.build_backbone("torchvision/googlenet", 32).state_dict()
    state |= {"fc.weight": torch.zeros(3, 1024), "aux1.fc2.weight": torch.zeros(3, 1024)}
    with pytest.raises(UserError, match="transform_input"):
        import_network(tmp_path, state, "googlenet", small_side=32)


def test_size_that_contradicts_a_model_file_is_refused(tmp_path):
    model_file.save_model(make_small_model(), tmp_path / "model")
    with pytest.raises(UserError, match="--size 32"):
        open_source_model(tmp_path / "model", StateDictOptions(), 32, None)
