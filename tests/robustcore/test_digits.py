import bz2
import gzip
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torchvision

from robustcore.data import cache, catalog, digits, prepare
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError
from tests.support import REAL_DATA, needs_real_data, run_cli

LEVELS = np.random.default_rng(0).integers(0, 2001, (20, 256))
LABELS = np.arange(20) % 10


def write_usps_text(directory, low=-1, first=0, newline="\n"):
    values = low + LEVELS / 2000 * (1 - low)
    text = "".join(
        f"{y + first}.0000 {' '.join(f'{v:.4f}' for v in x)} {newline}" for x, y in zip(values, LABELS, strict=True)
    )
    for split in ("train", "test"):
        (directory / f"zip.{split}.gz").write_bytes(gzip.compress(text.encode()))


def write_usps_libsvm(directory):
    lines = [
        f"{y + 1} " + " ".join(f"{i + 1}:{v / 1000 - 1:.6f}" for i, v in enumerate(x))
        for x, y in zip(LEVELS, LABELS, strict=True)
    ]
    for name in ("usps.bz2", "usps.t.bz2"):
        (directory / name).write_bytes(bz2.compress("\n".join(lines).encode()))


def write_usps_hdf5(directory):
    with h5py.File(directory / "usps.h5", "w") as file:
        for split in ("train", "test"):
            file[f"{split}/data"], file[f"{split}/target"] = (LEVELS / 2000).astype(np.float32), LABELS


@pytest.mark.parametrize(
    "write",
    [write_usps_text, lambda directory: write_usps_text(directory, 0, 1, "\r\n"), write_usps_libsvm, write_usps_hdf5],
)
def test_every_format_of_usps_gives_the_same_pixels_and_labels(tmp_path, write):
    write(tmp_path)
    for pixels, labels in digits.read_usps([tmp_path]):
        assert pixels.reshape(20, 256).tolist() == np.floor(LEVELS * 255 / 2000 + 0.5).tolist()
        assert labels.tolist() == LABELS.tolist()


def test_incomplete_or_truncated_copy_is_refused_and_nothing_is_prepared(tmp_path):
    write_usps_text(tmp_path)
    arguments = ["data", "usps", "--from", tmp_path, "--workdir", tmp_path / "work"]
    assert "has 20 training images" in run_cli(*arguments).error_output
    (tmp_path / "zip.test.gz").write_bytes((tmp_path / "zip.test.gz").read_bytes()[:500])
    assert "zip.test.gz is truncated" in run_cli(*arguments).error_output
    assert not list((tmp_path / "work").rglob("manifest.json"))


def test_another_filter_changes_the_pixels_of_usps_but_not_its_validation_part():
    pixels = (LEVELS * 255 // 2000).astype(np.uint8).reshape(20, 16, 16, 1)
    usps = replace(catalog.get_benchmark("digits")["U"], train=20, test=20)
    bilinear, nearest = (
        digits.assemble_domain([(pixels, LABELS)] * 2, replace(usps, variant=v), 32) for v in ("", "nearest")
    )
    assert np.array_equal(nearest.pixels[0][:20], pixels.repeat(2, axis=1).repeat(2, axis=2))
    assert not np.array_equal(nearest.pixels[0], bilinear.pixels[0])
    assert np.array_equal(nearest.digests, bilinear.digests)


def test_another_filter_retrains_only_the_jobs_that_read_usps(tmp_path):
    arguments = ["table", 1, "--tasks", "M:U", "--rows", "ucat-srdc", "--seeds", 0, "--workdir", tmp_path, "--dry-run"]
    bilinear, nearest = (
        run_cli(*arguments, "--json", "--set", f"usps_resize={name}").json for name in ("bilinear", "nearest")
    )
    same = [a["key"] == b["key"] for a, b in zip(bilinear["steps"], nearest["steps"], strict=True)]
    assert same == [True, False, False, False]
    assert "usps_resize is bilinear (paper profile: nearest)" in bilinear["deviations"]


@pytest.mark.parametrize(("task", "is_listed"), [("U:M", True), ("M:M-m", False)])
def test_the_quick_profiles_filter_is_a_deviation_only_on_usps(tmp_path, task, is_listed):
    arguments = ["--profile", "quick", "--tasks", task, "--rows", "ucat-srdc", "--workdir", tmp_path, "--dry-run"]
    assert (
        any("usps_resize" in text for text in run_cli("table", 1, *arguments, "--json").json["deviations"]) == is_listed
    )


def test_blending_is_the_absolute_difference_from_a_patch():
    digit = np.array([0, 255, 100, 10], np.uint8).reshape(1, 2, 2, 1)
    ((pixels, _),) = digits.blend_digits([(digit, LABELS[:1])], [np.full((5, 5, 3), (10, 100, 250), np.uint8)])
    assert pixels.reshape(4, 3).tolist() == [[10, 100, 250], [245, 155, 5], [90, 0, 150], [0, 90, 240]]


def test_mnist_m_auto_is_generated_unless_ganins_files_are_local(tmp_path):
    data_paths = DataPaths(tmp_path / "work", tmp_path)
    assert data_paths.choose_mnist_m_form("auto") == "generated"  # No download of Ganin's files, whose links are dead.
    (tmp_path / "BSR").mkdir()
    assert data_paths.choose_mnist_m_form("auto") == "generated"
    (tmp_path / "MNIST_M").mkdir()
    assert (data_paths.choose_mnist_m_form("auto"), data_paths.choose_mnist_m_form("generated")) == (
        "ganin",
        "generated",
    )
    assert data_paths.find_raw_data("mnist") == []


@needs_real_data
def test_real_mnist_equals_torchvisions_and_mnist_m_is_made_from_it(tmp_path):
    data_paths, blended = DataPaths(tmp_path, REAL_DATA), catalog.MNIST_M["generated"]
    prepare.ensure_prepared([(blended, 28)], data_paths)
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for file in (REAL_DATA / "mnist").iterdir():
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    expected, test = torchvision.datasets.MNIST(tmp_path, train=False), np.arange(60_000, 70_000)
    mnist, mnist_m = (
        cache.read_domain(data_paths.get_prepared_directory(domain, 28)) for domain in (catalog.MNIST, blended)
    )
    assert np.array_equal(mnist.pixels[test][..., 0], expected.data)
    assert mnist.labels[test].tolist() == mnist_m.labels[test].tolist() == expected.targets.tolist()
    assert mnist_m.pixels.shape == (70_000, 28, 28, 3)
    assert DataPaths(tmp_path).choose_mnist_m_form("auto") == "generated"


@needs_real_data
def test_real_usps_is_the_same_from_text_and_from_hdf5(tmp_path):
    text, hdf5 = (digits.read_usps([REAL_DATA / name]) for name in ("usps", "layouts/usps/usps.h5"))
    assert all(np.array_equal(a, b) for pair in zip(text, hdf5, strict=True) for a, b in zip(*pair, strict=True))
    shutil.copytree(REAL_DATA / "usps", tmp_path / "mine")
    (domain,) = run_cli("data", "usps", "--from", tmp_path / "mine", "--workdir", tmp_path / "work", "--json").json[
        "domains"
    ]
    assert (domain["train"], domain["test"]) == (7291, 2007)


@needs_real_data
@pytest.mark.parametrize("source", [("--from", REAL_DATA / "usps"), ("--data", REAL_DATA)])
def test_data_prepares_the_usps_that_a_table_with_the_same_settings_reads(tmp_path, source):
    run_cli("data", "usps", *source, "--set", "usps_resize=bicubic", "--workdir", tmp_path)
    assert [path.name for path in (tmp_path / "data" / "usps").iterdir()] == ["usps-bicubic-28"]


@needs_real_data
def test_a_sample_of_ganins_files_is_read_but_refused_as_incomplete():
    splits = digits.read_ganin([REAL_DATA / "layouts" / "mnist_m"])
    assert [labels[:3].tolist() for _, labels in splits] == [[5, 0, 4], [7, 2, 1]]
    with pytest.raises(UserError, match="59,001"):
        digits.assemble_domain(splits, catalog.MNIST_M["ganin"], 28)
