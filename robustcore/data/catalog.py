"""Static metadata of each data set: domains, classes and image counts. Imports no torch."""

import math
import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import permutations
from typing import Literal

import yaml

from robustcore.errors import make_unknown_name_error

Part = Literal["train", "test", "fit", "validation", "all"]

DIGITS = tuple("0123456789")
PHOTO_DATASETS = ("office31", "office-home", "pacs", "visda")
DATASETS = ("mnist", "usps", "mnist-m", *PHOTO_DATASETS, "embedded")
BENCHMARKS = ("digits", *PHOTO_DATASETS, "office-home-10", "visda-ucat", "embedded")
OWN_SMALL, OWN_PHOTOS = "own-small", "own-photos"  # A user's images; each domain's name is a content hash.
_HELD_OUT_DIVISOR = 5  # One image in five is held out, rounded up.
_VALIDATION_LIMIT = 1000


def count_held_out(image_count: int) -> int:
    return math.ceil(image_count / _HELD_OUT_DIVISOR)


@dataclass(frozen=True)
class Domain:
    """One domain of a data set, and how it is split."""

    dataset: str
    name: str
    classes: tuple[str, ...]
    train: int
    test: int
    variant: str = ""
    side: int | None = None  # Side length of the stored images, if a user's model prescribes one.

    @property
    def is_photos(self) -> bool:
        """Photo domains have no official split, and are stored larger than the model's input crop."""
        return self.dataset in (*PHOTO_DATASETS, OWN_PHOTOS)

    def stored_side(self, size: int) -> int:
        return self.side or (round(size * 256 / 224) if self.is_photos else size)

    def count(self, part: Part) -> int:
        """`fit` and `validation` divide the training split, for choosing settings."""
        validation = min(_VALIDATION_LIMIT, count_held_out(self.train))
        sizes = {"train": self.train, "test": self.test, "all": self.train + self.test}
        return (sizes | {"validation": validation, "fit": self.train - validation})[part]


@dataclass(frozen=True)
class SplitSpec:
    """A split of a domain as a job reads it: at one image size, with or without its labels."""

    domain: Domain
    part: Part
    size: int
    labelled: bool

    @property
    def count(self) -> int:
        return self.domain.count(self.part)


MNIST = Domain("mnist", "mnist", DIGITS, 60_000, 10_000)
MNIST_M = {
    "ganin": Domain("mnist-m", "mnist-m", DIGITS, 59_001, 9_001, "ganin"),
    "generated": Domain("mnist-m", "mnist-m", DIGITS, 60_000, 10_000, "generated"),
}
_SHORT_NAMES = {
    "office31": {"A": "amazon", "D": "dslr", "W": "webcam"},
    "office-home": {"Ar": "art", "Cl": "clipart", "Pr": "product", "Rw": "real_world"},
    "pacs": {"A": "art_painting", "C": "cartoon", "P": "photo", "S": "sketch"},
    "visda": {"S": "train", "R": "validation"},
}


def normalize_name(name: str) -> str:
    """Return the key for matching names: equal for `Real World`, `Real_World` and `real-world`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(character for character in folded if character not in " _-") or folded


@cache
def load_known_counts(dataset: str) -> tuple[tuple[str, ...], dict[str, list[int] | int]]:
    """Return the classes of a photo data set, and each domain's image count per class or in total."""
    entry = yaml.load(files(__package__).joinpath("counts.yaml").read_text(), yaml.CSafeLoader)[dataset]
    return tuple(entry["classes"]), entry["domains"]


def _build_photo_domains(dataset: str, first_classes: int | None = None) -> dict[str, Domain]:
    classes, counts = load_known_counts(dataset)
    domains = {}
    for short, name in _SHORT_NAMES[dataset].items():
        known = counts[name]
        total = known if isinstance(known, int) else sum(known[:first_classes])
        test = count_held_out(total)
        domains[short] = Domain(dataset, name, classes[:first_classes], total - test, test)
    return domains


@cache
def get_benchmark(name: str, mnist_m: str = "ganin") -> dict[str, Domain]:
    """Return a benchmark's domains, keyed by the papers' abbreviations."""
    match name:
        case "digits":
            return {"M": MNIST, "U": Domain("usps", "usps", DIGITS, 7_291, 2_007), "M-m": MNIST_M[mnist_m]}
        case "embedded":
            return {short: Domain(name, short.lower(), DIGITS, 1_397, 400) for short in ("Hand", "Print", "Blend")}
        case "office-home-10":
            return _build_photo_domains("office-home", first_classes=10)
        case "visda-ucat":  # UCAT gives these sizes; the source-free paper tests on a fifth.
            synthetic, real = _build_photo_domains("visda").values()
            return {"S": replace(synthetic, train=120_000, test=32_397), "R": replace(real, train=40_000, test=10_000)}
    if name not in PHOTO_DATASETS:
        raise make_unknown_name_error("benchmark", name, BENCHMARKS)
    return _build_photo_domains(name)


def get_domains(dataset: str, mnist_m: str) -> list[Domain]:
    if dataset not in DATASETS:
        raise make_unknown_name_error("data set", dataset, DATASETS)
    domains = get_benchmark(dataset if dataset in (*PHOTO_DATASETS, "embedded") else "digits", mnist_m)
    return [domain for domain in domains.values() if domain.dataset == dataset]


def list_tasks(benchmark: str) -> list[str]:
    """Return every ordered pair of the benchmark's domains, such as `A:W`."""
    return [f"{source}:{target}" for source, target in permutations(get_benchmark(benchmark), 2)]
