"""The preprocessing contract, and its record in model files and prepared data."""

import json
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import save_file
from torchvision.transforms import functional

from robustcore.data import cache, catalog, decoding, preprocessing
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import escape_control_characters
from robustcore.models import model_file
from tests.support import make_small_model

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def make_noise_image(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def decode_file(path, side=8):
    errors = []
    ((_, pixels),) = decoding.read_in_chunks([str(path)], Preprocessing(side, side), errors)
    return errors or pixels[0]


@pytest.mark.parametrize("size", [(90, 40), (37, 61), (50, 50)])
def test_shorter_side_resize_equals_torchvisions(size):
    image = make_noise_image(*size)
    expected = np.asarray(functional.center_crop(functional.resize(image, 24), 24), int)
    assert np.abs(Preprocessing(24, 24).resize_image(image) - expected).max() <= 1


@pytest.mark.parametrize(("dtype", "white_level"), [("uint16", 65535), ("int32", 255), ("f4", 255), ("f4", 1)])
def test_deep_images_are_scaled_by_their_white_level(tmp_path, dtype, white_level):
    Image.fromarray((RAMP * white_level).astype(dtype)).save(tmp_path / "a.tif")
    assert decode_file(tmp_path / "a.tif")[..., 0] == pytest.approx(RAMP * 255, abs=1)


@pytest.mark.parametrize(("dtype", "scale"), [("uint16", 4095), ("uint16", 16383), ("f4", -9), ("f4", np.nan)])
def test_deep_images_with_an_ambiguous_white_level_are_reported(tmp_path, dtype, scale):
    Image.fromarray((RAMP * scale).astype(dtype)).save(tmp_path / "a.tif")
    assert "white level" in decode_file(tmp_path / "a.tif")[0]


@pytest.mark.parametrize(("foreground", "expected"), [("black", 1 - RAMP), ("white", RAMP)])
def test_foreground_of_a_transparent_image_stays_visible(foreground, expected):
    image = Image.new("RGB", (8, 8), foreground)
    image.putalpha(Image.fromarray((RAMP * 255).round().astype(np.uint8)))
    assert Preprocessing(8, 8).resize_image(image)[..., 0] == pytest.approx(expected * 255, abs=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_beside_a_malformed_tag(tmp_path, orientation):
    tags = [struct.pack("<HHII", 0x0112, 3, 1, orientation), struct.pack("<HHI4s", 0x011B, 2, 2, b"x")]
    for name, count in (("valid.jpg", 1), ("malformed.jpg", 2)):
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, count) + b"".join(tags[:count]) + bytes(4)
        make_noise_image(8, 8).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / "valid.jpg") as image:
        assert np.array_equal(decode_file(tmp_path / "malformed.jpg"), ImageOps.exif_transpose(image))


def test_large_images_are_decoded_by_one_thread_and_downsampled_before_conversion(tmp_path, monkeypatch):
    for module in (decoding, preprocessing):
        monkeypatch.setattr(module, "LARGE_IMAGE_PIXELS", 400)
    monkeypatch.setattr(decoding, "_CHUNK_SIZE", 1)
    conversions, convert = set(), Image.Image.convert

    def record_conversion(image, *arguments):
        conversions.add((threading.get_ident(), image.size))
        return convert(image, *arguments)

    Image.new("L", (60, 60), 7).save(tmp_path / "large.png")
    monkeypatch.setattr(Image.Image, "convert", record_conversion)
    chunks = list(decoding.read_in_chunks([str(tmp_path / "large.png")] * 20, Preprocessing(8, 8), []))
    assert [pixels.mean() for _, pixels in chunks] == [7] * 20
    assert [size for _, size in conversions] == [(20, 20)]


def test_model_records_the_resizing_of_its_training_images(tmp_path):
    usps = replace(catalog.get_benchmark("digits")["U"], variant="nearest")
    model, image = make_small_model(), make_noise_image(10, 10)
    model.record_preprocessing(catalog.SplitSpec(domain, "train", 20, True) for domain in (usps, catalog.MNIST))
    model_file.save_model(model, tmp_path / "model.safetensors")
    loaded = model_file.load_model(tmp_path / "model.safetensors")
    expected = functional.to_tensor(image).repeat_interleave(2, 1).repeat_interleave(2, 2)
    torch.testing.assert_close(loaded.preprocess(image), expected)
    assert loaded.architecture.preprocessing.apply_to_domain(replace(usps, variant="")).variant == "nearest"
    model.record_preprocessing([catalog.SplitSpec(catalog.get_benchmark("office31")["A"], "train", 20, True)])
    assert model.architecture.resize_mode == "stretch"


@pytest.mark.parametrize("contract", [Preprocessing(30, 20), Preprocessing(30, 20, "stretch", "bicubic")])
@pytest.mark.parametrize("dataset", ["office31", catalog.OWN_PHOTOS])
def test_domain_variant_encodes_the_preprocessing(contract, dataset):
    domain = contract.apply_to_domain(catalog.Domain(dataset, "a", ("x", "y"), 4, 1))
    assert Preprocessing.from_domain(domain, 20) == contract


def test_model_file_of_format_1_stretches_images(tmp_path):
    model, path, image = make_small_model(), tmp_path / "model.safetensors", make_noise_image(60, 30)
    model_file.save_model(model, path)
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["robust-uda"]) | {"format_version": 1}
    del description["architecture"]["resize_mode"], description["architecture"]["resample"]
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, path, {"robust-uda": json.dumps(description)})
    expected = functional.to_tensor(functional.resize(image, (20, 20)))
    torch.testing.assert_close(model_file.load_model(path).preprocess(image), expected)
    assert not torch.equal(model.preprocess(image), expected)


def test_decoder_hash_covers_every_reader():
    readers = ("preprocessing", "decoding", "digits", "photos", "embedded", "list_files")
    hashes = cache.code_hash.hash_modules(*cache.DECODER_MODULES)
    assert {f"robustcore.data.{name}" for name in readers} <= set(hashes)


def test_control_characters_are_escaped():
    assert escape_control_characters("é\x1b]0;\x07\x9b\udcff\n") == "é\\x1b]0;\\x07\\x9b\\udcff\n"
