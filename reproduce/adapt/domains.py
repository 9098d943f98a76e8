"""A user's images as a domain of the run store: named by their content, and prepared like a benchmark's."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from reproduce.adapt import listings
from robustcore.data import cache, decoding, image_files
from robustcore.data.catalog import Domain, SplitSpec
from robustcore.data.paths import DataPaths
from robustcore.data.preprocessing import Preprocessing
from robustcore.errors import UserError, format_count

_THUMBNAIL = Preprocessing(32, 32, "stretch")


@dataclass(frozen=True)
class ImageFiles:
    """Images in order of their digests, so that nothing depends on their names or listing order."""

    path: Path
    files: list[str]
    labels: list[int]
    classes: tuple[str, ...]
    digests: NDArray[np.uint64]

    @classmethod
    def from_files(cls, path: Path, files: list[str], labels: list[int], classes: tuple[str, ...]) -> "ImageFiles":
        digests = decoding.compute_file_digests(files)
        return cls(path, files, labels, classes, digests).select(np.lexsort((np.array(labels), digests)).tolist())

    def select(self, indices: Sequence[int]) -> "ImageFiles":
        files, labels = [self.files[index] for index in indices], [self.labels[index] for index in indices]
        return replace(self, files=files, labels=labels, digests=self.digests[list(indices)])

    def compute_pixel_digests(self) -> dict[str, int]:
        """Return a digest of each readable file's thumbnail, which a copy in another lossless format shares."""
        return {
            file: decoding.compute_digest(thumbnail.tobytes())
            for files, thumbnails in decoding.read_in_chunks(self.files, _THUMBNAIL, [])
            for file, thumbnail in zip(files, thumbnails, strict=True)
        }

    def exclude(self, pixel_digests: set[int]) -> "ImageFiles":
        digests = self.compute_pixel_digests()
        return self.select([index for index, file in enumerate(self.files) if digests.get(file) not in pixel_digests])

    def domain(self, dataset: str, held_out: int = 0) -> Domain:
        content = self.digests.tobytes() + np.array(self.labels, np.int64).tobytes() + json.dumps(self.classes).encode()
        name = hashlib.sha256(content).hexdigest()[:16]
        return Domain(dataset, name, self.classes, len(self.files) - held_out, held_out)


def read_unlabelled_images(path: Path, excluded: Iterable[Path] = ()) -> ImageFiles:
    """Read every image under `path`. No directory name is read as a label."""
    files = image_files.list_images(path, excluded)
    if len(files) < 2:
        raise UserError(f"{path} holds {format_count(len(files), 'image')}. Give a directory tree with two or more.")
    return ImageFiles.from_files(path, files, [0] * len(files), ())


def label_images(
    listing: listings.Listing, classes: tuple[str, ...], source_classes: dict[str, str] | None = None
) -> ImageFiles:
    """Number the labels of `listing` as `classes` does."""
    return ImageFiles.from_files(listing.path, listing.files, *listings.match_classes(listing, classes, source_classes))


def read_labelled_images(path: Path, classes: tuple[str, ...] | None) -> ImageFiles:
    listing = listings.read_listing(path)
    source_classes = None if classes else listings.define_classes(listing)
    return label_images(listing, classes or tuple((source_classes or {}).values()), source_classes)


def read_domain_directories(root: Path) -> dict[str, ImageFiles]:
    """Read a DOMAIN/CLASS/image tree. The classes are the union of the domains' classes."""
    relative_paths = (Path(file).relative_to(root) for file in image_files.list_images(root))
    names = sorted({path.parts[0] for path in relative_paths if len(path.parts) > 1})
    by_domain = {name: listings.read_listing(root / name) for name in names}
    spellings: dict[str, str] = {}
    for listing in by_domain.values():
        for name in image_files.define_class_names(listing.names, listing.path):
            spellings.setdefault(image_files.normalize_class_name(name), name)
    if len(names) < 2 or len(spellings) < 2:
        raise UserError(f"{root} must hold two or more domains and classes, laid out as DOMAIN/CLASS/image.")
    classes = image_files.define_class_names(spellings.values(), root)
    return {
        name: ImageFiles.from_files(
            listing.path, listing.files, image_files.match_class_indices(listing.names, classes, listing.path), classes
        )
        for name, listing in by_domain.items()
    }


def prepare_domains(
    splits: Iterable[SplitSpec], images_by_domain: dict[str, ImageFiles], data_paths: DataPaths
) -> None:
    """Decode each domain that is missing or outdated. One error lists the unreadable files of all domains."""
    errors: dict[str, str] = {}
    for split in splits:
        domain, directory = split.domain, data_paths.get_prepared_directory(split.domain, split.size)
        with FileLock(data_paths.workdir / "locks" / f"data-{domain.name}.lock"):
            if domain.name in errors or cache.is_current(directory):
                continue
            images, preprocessing = images_by_domain[domain.name], Preprocessing.from_domain(domain, split.size)
            try:
                decoded = decoding.decode_images(images.files, images.labels, preprocessing, str(images.path))
                if not np.array_equal(decoded.digests, images.digests):
                    raise UserError(f"Images of {images.path} changed while the command was running. Run it again.")
                cache.write_domain(directory, decoded)
            except UserError as error:
                errors[domain.name] = str(error)
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors.values())))
