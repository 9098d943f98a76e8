"""Read a user's directory laid out as DOMAIN/CLASS/image as a benchmark."""

from collections import Counter
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from reproduce.adapt import defaults, domains
from reproduce.adapt.domains import ImageFiles
from robustcore.data import catalog
from robustcore.data.catalog import Domain
from robustcore.errors import UserError, format_count
from robustcore.runtime.terminal import log_message

_MIN_DOMAIN_SIZE = 3  # Two training images and one test image.


@dataclass(frozen=True)
class DirectoryBenchmark:
    side: int  # The median side length of the images.
    domains: dict[str, Domain]  # By directory name.
    images: dict[str, ImageFiles]  # By Domain.name.

    @property
    def tasks(self) -> list[str]:
        return [
            f"{defaults.get_dataset_name(self.side)}/{source}:{target}"
            for source, target in permutations(self.domains, 2)
        ]


def read_directory_benchmark(root: Path, output_directories: list[Path]) -> DirectoryBenchmark:
    """Read each subdirectory of `root` as a domain, of which a fifth is held out for testing."""
    for directory in output_directories:
        if directory.resolve().is_relative_to(root.resolve()):
            raise UserError(f"{directory} would be read as a domain of {root}. Move --workdir and --out outside it.")
    images = domains.read_domain_directories(root)
    for name in images:
        if {":", ","} & set(name):
            raise UserError(f"Rename {root / name}: ':' and ',' separate the domains and tasks in --tasks.")
    # A labelled source image would reveal the label of its copy in the target.
    domain_counts = Counter(digest for each in images.values() for digest in set(each.digests.tolist()))
    for name, each in images.items():
        kept = [index for index, digest in enumerate(each.digests.tolist()) if domain_counts[digest] == 1]
        if len(kept) < _MIN_DOMAIN_SIZE:
            raise UserError(f"{root / name} needs at least {_MIN_DOMAIN_SIZE} images that no other domain has.")
        if shared_count := len(each.files) - len(kept):
            log_message(f"{root / name}: omitting {format_count(shared_count, 'image')} that another domain has too.")
        images[name] = each.select(kept)
    side = defaults.compute_median_side([file for each in images.values() for file in each.files])
    by_name = {
        name: each.domain(defaults.get_dataset_name(side), catalog.count_held_out(len(each.files)))
        for name, each in images.items()
    }
    return DirectoryBenchmark(side, by_name, {by_name[name].name: each for name, each in images.items()})
