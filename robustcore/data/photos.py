"""Reader of Office-31, Office-Home, PACS and VisDA-2017, in any of their layouts."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from robustcore.data import catalog, decoding, image_files, list_files
from robustcore.data.cache import DecodedDomain
from robustcore.data.catalog import Domain, normalize_name
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError, format_list


def find_domain_files(paths: list[Path], dataset: str) -> dict[str, list[str]]:
    """Return each domain's image files, from `domain/[images/]class/image` under directories or in list files.

    Labels come from the class directories: list files number the classes in arbitrary orders.
    """
    counts = catalog.load_known_counts(dataset)[1]
    names = {normalize_name(name): name for name in counts}
    found: dict[str, list[str]] = {}
    for path in paths:
        files = (
            image_files.list_images(path.absolute())
            if path.is_dir()
            else [name for name, _ in list_files.read_list(path)]
        )
        files_by_domain: dict[str, list[str]] = {}
        for file in files:
            ancestors = [normalize_name(part) for part in os.path.abspath(file).split(os.sep)[-4:-2]]
            if (name := ancestors[0] if ancestors[-1] == "images" else ancestors[-1]) in names:
                files_by_domain.setdefault(names[name], []).append(file)
        for name, files in files_by_domain.items():
            # Archives and lists may each hold part of a domain. A complete copy replaces the earlier ones.
            earlier = [] if len(files) == np.sum(counts[name]) else found.get(name, [])
            found[name] = list(dict.fromkeys([*earlier, *map(os.path.abspath, files)]))
    return found


def read_domain(files: list[str], domain: Domain, preprocessing: Preprocessing) -> DecodedDomain:
    """Check a domain's files against the known counts, and decode them."""
    classes, counts = catalog.load_known_counts(domain.dataset)
    description, known = f"{domain.dataset}/{domain.name}", counts[domain.name]
    labels = image_files.match_class_indices(
        [os.path.basename(os.path.dirname(file)) for file in files], classes, description
    )
    if isinstance(known, int):
        differences = [f"{len(files):,} in all, not {known:,}"] if len(files) != known else []
    else:
        actual_counts = Counter(labels)
        differences = [
            f"{name}: {actual_counts[label]}, not {known[label]}"
            for label, name in enumerate(classes)
            if actual_counts[label] != known[label]
        ]
    if differences:
        raise UserError(
            f"This copy of {description} has other image counts than the data set. Get a complete copy."
            f"{format_list(differences)}"
        )
    decoded = decoding.decode_images(files, labels, preprocessing, description)
    root = os.path.dirname(os.path.commonpath(files).removesuffix(os.sep + "images"))
    return replace(decoded, names=[name.removeprefix(root).lstrip(os.sep) for name in decoded.names])
