"""Cached features of the photo teacher's encoders, and the targets that its benchmarks draw from them."""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from reproduce.adapt import domains
from reproduce.settings.params import Params
from robustcore.data import catalog, decoding, splits
from robustcore.data.images import ImageDataset
from robustcore.data.preprocessing import Preprocessing
from robustcore.models.frozen import FrozenView
from robustmethods.tuned import prototypes
from robustmethods.tuned.config import PrototypeConfig

UNEVEN_SCENARIOS = ("80% one class", "3 classes", "3/4 of the classes")
SOURCE_KINDS = ("class names", "meaningless names", "source model alone")


class Part(NamedTuple):
    directions: Tensor
    labels: Tensor

    def select(self, rows: Tensor) -> "Part":
        return Part(self.directions[rows], self.labels[rows])


class FeatureCache:
    def __init__(self, options: argparse.Namespace) -> None:
        settings = Params(None, options.set).resolve("quick", "office31/A:W").get_block("tuned")
        fields = {name: getattr(settings, name) for name in ("network", "clip", "neighbours", "prior_images")}
        self.options, self.config = options, PrototypeConfig(precision="fp32", **fields)
        print(f"Teacher: {settings.describe_teacher()}")

    def load_names(self, benchmark: str) -> Tensor:
        """Return the [2, K, D] embeddings of the class names and of meaningless names."""
        classes = next(iter(catalog.get_benchmark(benchmark).values())).classes
        names = (*classes, *(f"class_{index:02}" for index in range(len(classes))))
        embeddings = self._load(f"{benchmark}-names", lambda: prototypes.build_encoder(self.config, names, 256)[1])
        return embeddings.view(2, len(classes), -1)

    def load_part(self, benchmark: str, abbreviation: str, part: str, limit: int | None) -> Part:
        """Return the first `limit` images, in digest order, of a domain's `train` or `test` split."""
        domain = catalog.get_benchmark(benchmark)[abbreviation]

        def extract_part() -> tuple[Tensor, Tensor]:
            images = domains.read_labelled_images(self.options.data / benchmark / domain.name, domain.classes)
            test, train = splits.partition_rows(np.arange(len(images.files)), images.digests, domain.test)
            sample = images.select((test if part == "test" else train)[:limit].tolist())
            return self._extract_features(sample.files), torch.tensor(sample.labels)

        features, labels = self._load(f"{benchmark}-{abbreviation}-{part}-{limit}", extract_part)
        return Part(F.normalize(features, dim=1), labels)

    def load_directory(self, name: str) -> Tensor:
        """Return the directions of all images in the subdirectory `name` of the data."""
        path = self.options.data / name
        return F.normalize(self._load(name, lambda: self._extract_features(domains.read_unlabelled_images(path).files)))

    def _load(self, key: str, compute_value: Callable[[], Any]) -> Any:
        network = self.config.network
        path = self.options.cache / f"{network.backbone}-{network.size}-{bool(self.config.clip)}-{key}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute_value(), path)
        return torch.load(path)

    def _extract_features(self, files: list[str]) -> Tensor:
        size = self.config.network.size
        preprocessing = Preprocessing.from_domain(catalog.get_benchmark("office31")["A"], size)
        pixels = np.concatenate([chunk for _, chunk in decoding.read_in_chunks(files, preprocessing, [])])
        return _build_view(self.config).embed_all(ImageDataset(pixels, torch.arange(len(pixels)), size))[0]


@cache
def _build_view(config: PrototypeConfig) -> FrozenView:
    return FrozenView(prototypes.build_encoder(config, ("a", "b"), config.network.size)[0])


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="It holds BENCHMARK/DOMAIN/CLASS/image.")
    parser.add_argument("--cache", type=Path, required=True, help="The directory for extracted features.")
    parser.add_argument("--part", choices=["train", "test"], default="test", help="Choose settings on `train` only.")
    parser.add_argument("--set", action="append", help="A setting of the quick profile, such as tuned.clip=null.")
    return parser


def make_scenario_masks(scenario: str, labels: Tensor, class_count: int) -> list[Tensor]:
    """Return one mask of images for each target of `scenario`. The uneven scenarios rotate through the classes."""
    offsets = [(labels - label) % class_count for label in range(class_count)]
    return {
        "even": [labels >= 0],
        "80% one class": [(each == 0) | ((each != 0).cumsum(0) <= (each == 0).sum() / 4) for each in offsets],
        "3 classes": [each < 3 for each in offsets],
        "3/4 of the classes": [each < 0.75 * class_count - 0.5 for each in offsets[:: 1 + class_count // 8]],
    }[scenario]


class SourceModel:
    """The head of one of `SOURCE_KINDS`. The first encoder's class means stand in for a user's own model."""

    def __init__(self, kind: str, source: Part, names: Tensor) -> None:
        self.is_imported, self.names = kind == "source model alone", names[int(kind == "meaningless names")]
        clip_mask = self.names.any(dim=0)
        self.clip_dim = 0 if self.is_imported else int(clip_mask.sum())
        directions, labels = source.select(prototypes.select_source_rows(source.labels))
        if self.is_imported:
            primary = directions * ~clip_mask
            head = prototypes.compute_source_head(F.normalize(primary), labels, 0 * self.names)
            self.head = head / primary.norm(dim=1).mean()
        else:
            self.head = prototypes.compute_source_head(directions, labels, self.names)

    def adapt_head(self, config: PrototypeConfig, directions: Tensor, known: Part | None = None) -> Tensor:
        """Return the teacher's head for the target `directions`."""
        logits = directions @ self.head.T
        if self.is_imported:
            logits = prototypes.add_name_logits(directions, logits, self.names)
        return prototypes.compute_target_head(
            config, directions, logits, None if self.is_imported else self.head, known
        )
