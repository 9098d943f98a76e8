"""Class directories and list files, and the mapping of their labels to a model's outputs."""

import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from reproduce.adapt import domains, listings
from robustcore.data import image_files
from robustcore.errors import UserError

CLASSES = ("owl", "cat", "elk")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(*names, size=(4, 4)):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size).save(name, "PNG")


def write_list(entries, name="list.txt"):
    write_images(*entries)
    Path(name).write_text("".join(f"{path} {label}\n" for path, label in entries.items()))
    return Path(name)


def read_labels(path, classes):
    return listings.match_classes(listings.read_listing(Path(path)), classes)[0]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path} {number}\n"),
        ("", '"{path}"\t{name}\r\n'),
        ("", "/mnt/other/{path} {number}.000e+00\n"),
        ("# comment\npath,label\n", "{path},{number}\n"),
        ("\ufeffMy export;\n\nclass;file\n", "{name};{path}\n"),
        (",file,width,label\n", "7,{path},640,{number}.0\n"),
        ("image,label,class_name\n", "{path},9,{name}\n"),
    ],
)
def test_list_formats_give_the_same_labels(header, row):
    write_images(*(paths := [f"all/photo {number}.png" for number in range(3)]))
    rows = [row.format(path=path, number=number, name=CLASSES[number]) for number, path in enumerate(paths)]
    Path("list.csv").write_text(header + "".join(rows))
    assert read_labels("list.csv", CLASSES) == [0, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "a.png 0\nb.png -1",
        "a.png 0\nb.png 1.5",
        "a.png 0\nb.png 1 2",
        "a.png 0\nb.png",
        "a.png,0\nb.png,NaN",
        "a.png 0\na.png 1",
        "a.pn 0\nb.png 1",
        "a.png 0\na.png 0\nb.png 1?",
        "id,path\n0,a.png\n1,b.png",
        "path,x,z\na.png,0,1",
        "path,label\n",
    ],
)
def test_ambiguous_list_is_refused(text):
    write_images("a.png", "b.png")
    Path("list.txt").write_text(text)
    with pytest.raises(UserError, match=r"list\.txt"):
        listings.read_listing(Path("list.txt"))


def test_list_finds_equivalent_spellings_of_paths():
    write_images("Real World/" + unicodedata.normalize("NFD", "é.JPG"))
    Path("list.txt").write_text("/data/real_world/é.jpg owl")
    assert read_labels("list.txt", CLASSES) == [0]


def test_directories_name_a_lists_numbers_and_a_corrected_label_moves_one_image():
    entries = {f"{name}/{index}.png": sorted(CLASSES).index(name) for name in CLASSES for index in range(3)}
    path = write_list(entries | {"owl/0.png": sorted(CLASSES).index("elk")})
    assert read_labels(path, CLASSES) == [2, 0, 0, 1, 1, 1, 2, 2, 2]
    assert listings.define_classes(listings.read_listing(path)) == {"0": "cat", "1": "elk", "2": "owl"}


@pytest.mark.parametrize("classes", [CLASSES, 3])
def test_first_class_number_is_inferred_or_the_list_is_refused(classes):
    def read_numbers(*numbers):
        return read_labels(write_list({f"{number}.png": number for number in numbers}), classes)

    assert (read_numbers(0, 1), read_numbers(2, 3)) == ([0, 1], [1, 2])
    for numbers in [(1, 2), (0, 3), (0, 10**12)]:
        with pytest.raises(UserError, match="class numbers from"):
            read_numbers(*numbers)


@pytest.mark.parametrize("pattern", ["{0}.png", "class{0}/a.png"])
def test_test_list_uses_the_class_numbers_of_the_source_list(pattern):
    source = listings.read_listing(write_list({pattern.format(number): number for number in (0, 2, 3)}))
    source_classes = listings.define_classes(source)
    test = listings.read_listing(write_list({"x.png": 2, "y.png": 0}, "test.txt"))
    assert listings.match_classes(test, tuple(source_classes.values()), source_classes)[0] == [1, 0]


def test_numbered_directories_are_in_numeric_order():
    write_images(*(f"set/{number}/a.png" for number in range(1, 12)))
    listing = listings.read_listing(Path("set"))
    assert listings.match_classes(listing, 11)[0] == [int(name) - 1 for name in listing.names]
    assert list(listings.define_classes(listing).values()) == [str(number) for number in range(1, 12)]


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train/cat", "train/owl", "test/cat"], "splits or domains"),
        (["train", "val"], "splits or domains"),
        (["photo/cat", "photo/owl", "sketch/cat", "sketch/owl"], "splits or domains"),
        (["Cat", "cat", "owl"], "differ only"),
        (["cat"], "1 class,"),
    ],
)
def test_directories_that_are_not_classes_are_refused(directories, message):
    write_images(*(f"set/{directory}/a.png" for directory in directories))
    with pytest.raises(UserError, match=message):
        listings.define_classes(listings.read_listing(Path("set")))


def test_class_names_match_across_separators_but_not_across_signs():
    assert image_files.match_class_indices(["Back-Pack", "007"], ["7", "back_pack"], "set") == [1, 0]
    for name, classes in [("B-", ["B"]), ("-1", ["1"]), ("1-2", ["12"]), ("crane", ["crane", "crane"])]:
        with pytest.raises(UserError, match=name):
            image_files.match_class_indices([name], classes, "set")


def test_links_give_each_image_once_and_a_broken_link_is_refused():
    write_images("set/cat/a.png", "elsewhere/a.png")
    for link, target in {"set/owl": "../elsewhere", "set/cat/owl": "../owl", "elsewhere/cat": "../set/cat"}.items():
        Path(link).symlink_to(target)
    assert listings.read_listing(Path("set")).names == ["cat", "owl"]
    Path("set/elk").symlink_to("../unmounted")
    with pytest.raises(UserError, match="set/elk is a broken link"):
        listings.read_listing(Path("set"))


def test_every_file_is_listed_or_reported(capsys):
    write_images("set/a.jpe", "set/b.HEIC", "set/no-suffix", "set/c.dng", "set/work/store/job/samples.png")
    Path("set/work/locks").mkdir()
    Path("set/work/speeds.json").touch()
    assert image_files.list_images(Path("set")) == ["set/a.jpe", "set/b.HEIC", "set/no-suffix"]
    assert "set/c.dng" in capsys.readouterr().err


def test_input_size_is_inferred_from_all_files():
    write_images(*(files := [f"{index}.png" for index in range(30)]))
    assert listings.infer_preprocessing(files).size == 4
    write_images(files[-1], size=(64, 64))
    assert listings.infer_preprocessing(files).size == listings.infer_preprocessing(files[::-1]).size == 224


def test_domains_share_the_union_of_their_classes():
    write_images("set/real world/Cat/a.png", "set/real world/owl/a.png", "set/sketch/cat/a.png", "set/sketch/elk/a.png")
    by_name = domains.read_domain_directories(Path("set"))
    assert {name: images.labels for name, images in by_name.items()} == {"real world": [0, 2], "sketch": [0, 1]}
    assert by_name["sketch"].classes == ("Cat", "elk", "owl")


def test_count_of_one_image_is_singular():
    write_images("set/a.png")
    with pytest.raises(UserError, match=r"holds 1 image\."):
        domains.read_unlabelled_images(Path("set"))
