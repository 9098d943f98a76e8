"""Splits that depend on the images' content alone: not on paths, listing order or labels."""

import numpy as np
import torch
from numpy.typing import NDArray

from robustcore.data.cache import PreparedDomain
from robustcore.data.catalog import Domain, Part, SplitSpec
from robustcore.data.images import ImageDataset, LabelledDataset

Rows = NDArray[np.int64]


def partition_rows(rows: Rows, digests: NDArray[np.uint64], count: int) -> tuple[Rows, Rows]:
    """Return the first `count` rows in digest order, and the other rows. Identical images stay in one part."""
    _, group, sizes = np.unique(digests[rows], return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), dtype=bool)
    for index, size in enumerate(sizes):
        if size <= count:
            chosen[index] = True
            count -= size
        if count == 0:
            break
    return rows[chosen[group]], rows[~chosen[group]]


def get_split_rows(prepared: PreparedDomain, domain: Domain, part: Part) -> Rows:
    rows = np.flatnonzero(prepared.labels < len(domain.classes))
    if part == "all":
        return rows
    if domain.is_photos:
        test, rest = partition_rows(rows, prepared.digests, domain.test)
        train = rest if len(rest) <= domain.train else partition_rows(rest, prepared.digests, domain.train)[0]
    else:  # The official training split, then the official test split.
        train, test = rows[: domain.train], rows[domain.train :]
    if part in ("train", "test"):
        return train if part == "train" else test
    validation, fit = partition_rows(train, prepared.digests, domain.count("validation"))
    return validation if part == "validation" else fit


def select_split(prepared: PreparedDomain, data: SplitSpec, device: torch.device) -> ImageDataset | LabelledDataset:
    """Return the images of `data`, with their labels only if `data.labelled`."""
    rows = get_split_rows(prepared, data.domain, data.part)
    images = ImageDataset(prepared.pixels, torch.from_numpy(rows), data.size)
    if not data.labelled:
        return images
    return LabelledDataset(images, torch.from_numpy(prepared.labels[rows]).to(device), data.domain.classes)
