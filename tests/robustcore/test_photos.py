import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from robustcore.data import cache, catalog, decoding, download, image_files, list_files, photos, prepare, splits
from robustcore.data.images import ImageDataset
from robustcore.data.paths import DataPaths
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError
from tests.support import CPU, REAL_DATA, make_set_options, needs_real_data, run_cli

DSLR = catalog.get_benchmark("office31")["D"]
SMALL = make_set_options("ucat.network.size=16", "sourcefree.network.size=16", "tuned.network.size=16")


def encode_image(number):
    content = io.BytesIO()
    Image.new("RGB", (4, 4), tuple(number.to_bytes(3))).save(content, "PNG")
    return content.getvalue()


def list_domain_images(dataset, domain):
    """Return the (class, file name, content) of each image of a domain with the real classes and counts."""
    classes, counts = catalog.load_known_counts(dataset)
    names = [name for name, count in zip(classes, counts[domain], strict=True) for _ in range(count)]
    return [(name, f"{number}.png", encode_image(number)) for number, name in enumerate(names)]


def write_tree(root, dataset="office31", domain="dslr", rename_class=str):
    for name, file, content in list_domain_images(dataset, domain):
        (root / rename_class(name)).mkdir(parents=True, exist_ok=True)
        (root / rename_class(name) / file).write_bytes(content)


def prepare_copy(path, workdir, dataset="office31"):
    """Prepare a copy that holds one domain, and return its arrays."""
    (domain,) = run_cli("data", dataset, "--from", path, "--workdir", workdir, *SMALL, "--json").json["domains"]
    found = cache.read_domain(workdir / domain["path"])
    return found.pixels[np.arange(len(found.labels))].tobytes(), found.labels.tolist(), found.digests.tolist()


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    root = tmp_path_factory.mktemp("official")
    write_tree(root / "office31" / "dslr" / "images")
    return root / "office31", prepare_copy(root / "office31", root / "work")


def write_other_spelling(official, directory):
    write_tree(directory / "copy" / "DSLR", rename_class=lambda name: name.replace("_", " ").title())
    for system_file in (".DS_Store", "Bike/._1.png", "Bike/Thumbs.db", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"):
        (directory / "copy" / "DSLR" / system_file).parent.mkdir(exist_ok=True)
        (directory / "copy" / "DSLR" / system_file).write_text("no image")
    return directory / "copy"


def write_windows_list(official, directory):
    shutil.copytree(official / "dslr", directory / "dslr")
    lines = [
        f"D:\\me\\office\\dslr\\images\\{name}\\{file} {len(name)}"
        for name, file, _ in list_domain_images("office31", "dslr")
    ]
    (directory / "list.txt").write_text("\r\n".join(reversed(lines)) + "\r\n\r\n", encoding="utf-8-sig", newline="")
    return directory / "list.txt"


def write_hub_table(official, directory):
    classes = sorted(catalog.load_known_counts("office31")[0], reverse=True)
    rows = [
        {"image": {"bytes": content}, "domain": "dslr", "label": classes.index(name)}
        for name, _, content in list_domain_images("office31", "dslr")
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})}
    parquet.write_table(pa.Table.from_pylist(rows, metadata=metadata), directory / "train.parquet")
    return directory


@pytest.mark.parametrize(
    "form",
    [
        write_other_spelling,
        write_windows_list,
        write_hub_table,
        lambda official, directory: shutil.make_archive(directory / "a", "zip", official),
        lambda official, directory: shutil.make_archive(directory / "a", "gztar", official.parent, "office31"),
    ],
)
def test_every_form_of_a_data_set_gives_the_same_prepared_data(official, tmp_path, form):
    (tmp_path / "raw").mkdir()
    assert prepare_copy(form(official[0], tmp_path / "raw"), tmp_path / "work") == official[1]


@pytest.mark.parametrize(
    ("dataset", "domain", "directory", "test"),
    [("office-home", "real_world", "OfficeHomeDataset/Real World", 872), ("pacs", "photo", "kfold/photo", 334)],
)
def test_official_layouts_and_their_written_splits(tmp_path, dataset, domain, directory, test):
    write_tree(tmp_path / "raw" / directory, dataset, domain)
    arguments = ["--from", tmp_path / "raw", "--splits", tmp_path / "raw", "--workdir", tmp_path / "work", *SMALL]
    assert run_cli("data", dataset, *arguments).status == 0
    lists = [(tmp_path / "raw" / f"{domain}_{part}.txt").read_text().splitlines() for part in ("test", "train")]
    assert len(lists[0]) == test
    assert len({*lists[0], *lists[1]}) == len(list_domain_images(dataset, domain))
    name, label = lists[0][0].rsplit(maxsplit=1)
    assert (tmp_path / "raw" / directory).parent.joinpath(name).parent.name == catalog.load_known_counts(dataset)[0][
        int(label)
    ]


def test_visdas_layout_is_recognised_and_counted(tmp_path):
    for domain in ("train", "validation"):
        (tmp_path / "raw" / domain / "truck").mkdir(parents=True)
        (tmp_path / "raw" / domain / "truck" / "1.jpg").write_bytes(encode_image(1))
    assert list(photos.find_domain_files([tmp_path / "raw"], "visda")) == ["train", "validation"]
    assert (
        "not 152,397"
        in run_cli("data", "visda", "--from", tmp_path / "raw", "--workdir", tmp_path / "work").error_output
    )


def test_the_papers_split_sizes():
    def list_test_sizes(name):
        return [domain.test for domain in catalog.get_benchmark(name).values()]

    assert list_test_sizes("office31") == [564, 100, 159]
    assert list_test_sizes("office-home-10") == [105, 155, 131, 166]
    assert [(domain.train, domain.test) for domain in catalog.get_benchmark("visda-ucat").values()] == [
        (120_000, 32_397),
        (40_000, 10_000),
    ]


def test_all_errors_of_a_copy_are_reported_together(official, tmp_path):
    root = shutil.copytree(official[0], tmp_path / "raw") / "dslr" / "images"
    arguments = ["data", "office31", "--from", tmp_path / "raw", "--workdir", tmp_path / "work", *SMALL]
    (root / "back_pack" / "0.png").write_bytes(encode_image(0)[:45])
    (root / "back_pack" / "1.png").write_text("<html>")
    Image.new("1", (11_000, 11_000)).save(root / "back_pack" / "2.png")
    message = run_cli(*arguments).error_output
    assert all(part in message for part in ("3 images", "0.png", "1.png", "2.png: more than the limit"))
    (root / "back_pack" / "2.png").unlink()
    assert "back_pack: 11, not 12" in run_cli(*arguments).error_output
    (root / "bike").rename(root / "[red]bicycle")
    assert "[red]bicycle" in run_cli(*arguments).error_output
    assert not list((tmp_path / "work").rglob("*.*8*"))


def test_another_copy_cannot_replace_prepared_data(official, tmp_path):
    prepare_copy(official[0], tmp_path / "work")
    (shutil.copytree(official[0], tmp_path / "raw") / "dslr/images/back_pack/0.png").write_bytes(encode_image(9999))
    assert (
        "differs"
        in run_cli("data", "office31", "--from", tmp_path / "raw", "--workdir", tmp_path / "work", *SMALL).error_output
    )


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_entry_that_points_outside_is_refused(tmp_path, kind):
    archive = tmp_path / f"data.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(archive, "w") as zipped:
            zipped.writestr("../../outside.txt", "")
    else:
        with tarfile.open(archive, "w") as tarred:
            tarred.addfile(tarfile.TarInfo("../../outside.txt"))
    assert "points outside" in run_cli("data", "pacs", "--from", archive, "--workdir", tmp_path / "work").error_output
    assert not list(tmp_path.rglob("outside.txt"))


def test_identical_images_are_never_on_both_sides_of_a_split():
    digests = np.random.default_rng(0).integers(0, 60, 200).astype(np.uint64)
    data = cache.PreparedDomain(None, np.zeros(200, np.int64), digests, None)
    domain = catalog.Domain("office31", "x", ("a",), 160, 40)
    test, fit, validation = (
        set(digests[splits.get_split_rows(data, domain, part)]) for part in ("test", "fit", "validation")
    )
    assert len(test) + len(fit) + len(validation) == len(test | fit | validation) == len(set(digests))


@needs_real_data
def test_real_office31_splits_into_the_papers_sizes_without_leaks(tmp_path):
    domains = run_cli("data", "office31", "--data", REAL_DATA, "--workdir", tmp_path, *SMALL, "--json").json["domains"]
    amazon, domain = cache.read_domain(tmp_path / domains[0]["path"]), catalog.get_benchmark("office31")["A"]
    train, test = (amazon.digests[splits.get_split_rows(amazon, domain, part)] for part in ("train", "test"))
    assert (len(train), len(test), len(amazon.digests) - len(set(amazon.digests))) == (2253, 564, 71)
    assert not set(train) & set(test)


def make_rotated_image():
    image, exif = Image.new("RGB", (8, 8), "red"), Image.Exif()
    image.paste("blue", (0, 0, 8, 4))
    exif[0x0112] = 3  # upside down
    return image, {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image_and_options", "corner"),
    [
        ("gray.JPG", (Image.new("L", (8, 8), 100), {}), (100, 100, 100)),
        ("palette é.png", (Image.new("RGB", (8, 8), "red").convert("P"), {}), (255, 0, 0)),
        ("clear.png", (Image.new("RGBA", (8, 8), (0, 0, 255, 128)), {}), (127, 127, 255)),
        ("print.jpeg", (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {}), (0, 255, 255)),
        ("deep.tif", (Image.fromarray(np.full((8, 8), 25700, np.uint16)), {}), (100, 100, 100)),
        ("deep.png", (Image.fromarray(np.full((8, 8), 25700, np.uint16)), {}), (100, 100, 100)),
        ("web.webp", (Image.new("RGB", (8, 8), "blue"), {"lossless": True}), (0, 0, 255)),
        ("turned.png", make_rotated_image(), (255, 0, 0)),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, name, image_and_options, corner):
    image_and_options[0].save(tmp_path / name, **image_and_options[1])
    (file,) = image_files.list_images(tmp_path)
    assert Preprocessing(8, 8).resize_image(decoding.open_image(file))[0, 0].tolist() == pytest.approx(corner, abs=2)


def test_link_to_an_ancestor_directory_is_not_followed(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "1.png").write_bytes(encode_image(1))
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert len(image_files.list_images(tmp_path)) == 1


def test_a_bad_line_of_a_list_is_named(tmp_path):
    (tmp_path / "list.txt").write_text("\na.png -1\n")
    with pytest.raises(UserError, match="line 2"):
        list_files.read_list(tmp_path / "list.txt")


def test_a_large_cache_is_read_correctly_while_its_pages_are_released(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_RESIDENT_BYTES", 4096)
    monkeypatch.setattr(cache, "_MAPPED_PER_ROW", 1024)
    pixels, rows = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 3), dtype=np.uint8), np.arange(49, 0, -3)
    cache.write_domain(
        tmp_path, cache.DecodedDomain([pixels], pixels.shape, np.zeros(50, np.int64), np.zeros(50, np.uint64), [])
    )
    assert np.array_equal(cache.read_domain(tmp_path).pixels[rows], pixels[rows])


def test_augmented_photos_are_windows_of_the_image_or_their_mirror():
    pixels = np.arange(16, dtype=np.uint8).reshape(1, 4, 4, 1)
    windows = [pixels[0, y : y + 3, x : x + 3, 0] for y in (0, 1) for x in (0, 1)]
    torch.manual_seed(0)
    batch = ImageDataset(pixels, torch.arange(1), 3).batch(torch.zeros(200, dtype=torch.long), CPU, "crop-flip")
    seen = {tuple(image[0].mul(255).round().flatten().tolist()) for image in batch}
    assert seen == {tuple(view.flatten().tolist()) for window in windows for view in (window, window[:, ::-1])}


def test_data_option_with_a_changed_copy_is_refused(official, tmp_path):
    root = shutil.copytree(official[0], tmp_path / "raw" / "office31")
    required, data_paths = [(DSLR, 16)], DataPaths(tmp_path / "work", tmp_path / "raw")
    prepare.ensure_prepared(required, data_paths)
    (root / "dslr/images/back_pack/0.png").touch()
    prepare.verify_prepared(required, data_paths)
    (root / "dslr/images/back_pack/0.png").write_bytes(encode_image(9999))
    with pytest.raises(UserError, match="differs"):
        prepare.verify_prepared(required, data_paths)


@pytest.mark.parametrize("manifest", [{"format_version": 1}, {"format_version": 2, "decoder": "earlier"}])
def test_data_of_another_decoder_is_prepared_again_or_opens_without_raw_data(official, tmp_path, manifest):
    data_paths, shape = DataPaths(tmp_path, official[0]), (498, 18, 18, 3)
    prepare.ensure_prepared([(DSLR, 16)], data_paths)
    directory = data_paths.get_prepared_directory(DSLR, 16)
    (directory / "manifest.json").write_text(json.dumps(manifest | {"shape": shape}))
    (directory / "pixels.u8").write_bytes(np.zeros(shape, np.uint8).tobytes())
    prepare.ensure_prepared([(DSLR, 16)], DataPaths(tmp_path))
    assert cache.read_domain(directory).pixels.shape == shape
    prepare.ensure_prepared([(DSLR, 16)], data_paths)
    assert (directory / "pixels.u8").read_bytes() == official[1][0]


def test_mirror_without_a_checksum_is_verified_by_its_content(official, tmp_path, monkeypatch):
    altered = shutil.copytree(official[0], tmp_path / "altered")
    (altered / "dslr/images/back_pack/0.png").write_bytes(encode_image(9999))
    digests = prepare.compute_content_digests("office31", [official[0]])
    mirrors = [{"base": path, "digests": digests} for path in (altered, official[0])]
    monkeypatch.setattr(download, "load_mirrors", lambda dataset: mirrors)
    monkeypatch.setattr(download, "_fetch_mirror", lambda mirror, path: shutil.copytree(mirror["base"], path))
    prepare.ensure_prepared([(DSLR, 16)], data_paths := DataPaths(tmp_path / "work"))
    assert (data_paths.get_prepared_directory(DSLR, 16) / "pixels.u8").read_bytes() == official[1][0]
