"""The locations of raw and prepared data. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from robustcore.data.catalog import MNIST_M, Domain, normalize_name
from robustcore.runtime.files import write_json

# Normalised name prefixes of each data set's files and directories.
_RAW_NAME_PREFIXES = {
    "mnist": ("mnist", "trainimages", "trainlabels", "t10k"),
    "usps": ("usps", "zip.train", "zip.test"),
    "mnist-m": ("mnistm",),
    "bsds500": ("bsds", "bsr"),
    "office31": ("office", "domainadaptationimages"),
    "office-home": ("officehome",),
    "pacs": ("pacs", "homework3pacs", "kfold"),
    "visda": ("visda", "train.tar", "validation.tar"),
}


def identify_dataset(path: Path) -> str | None:
    """Return the data set that a file or directory is named after: `OfficeHome.zip` is not Office-31."""
    name = normalize_name(path.name)
    matches = [
        (len(prefix), dataset)
        for dataset, prefixes in _RAW_NAME_PREFIXES.items()
        for prefix in prefixes
        if name.startswith(prefix)
    ]
    return max(matches)[1] if matches else None


@dataclass(frozen=True)
class DataPaths:
    workdir: Path
    raw_directory: Path | None = None  # The user's read-only directory of raw data (--data).

    def get_prepared_directory(self, domain: Domain, size: int) -> Path:
        name = "-".join(filter(None, [domain.name, domain.variant, str(domain.stored_side(size))]))
        return self.workdir / "data" / domain.dataset / name

    def is_prepared(self, domain: Domain, size: int) -> bool:
        return (self.get_prepared_directory(domain, size) / "manifest.json").exists()

    def get_download_directory(self, dataset: str) -> Path:
        return self.workdir / "downloads" / dataset

    def find_raw_data(self, dataset: str) -> list[Path]:
        """Return the local raw data: in the search directory, or else given to --from, or else downloaded."""
        if self.raw_directory:
            found = [path for path in sorted(self.raw_directory.iterdir()) if identify_dataset(path) == dataset]
            # An archive beside the directory that it was unpacked to is the same data.
            if found := [path for path in found if path.is_dir()] or found:
                return found
            if identify_dataset(self.raw_directory.resolve()) == dataset:
                return [self.raw_directory]
        given = [Path(path) for path in self._read_origins(dataset) if Path(path).exists()]
        return given or [path for path in [self.get_download_directory(dataset)] if path.exists()]

    def record_origin(self, dataset: str, paths: list[Path]) -> None:
        """Record the paths of a user's copy, so that other image sizes can be prepared from it."""
        known = [*self._read_origins(dataset), *(str(path.resolve()) for path in paths)]
        write_json(self._get_origin_path(dataset), list(dict.fromkeys(known)))

    def choose_mnist_m_form(self, setting: str) -> str:
        """Resolve `auto`: Ganin's files if they are local, or else the form generated from MNIST and BSDS500."""
        if setting != "auto":
            return setting
        is_prepared = any(self.get_prepared_directory(MNIST_M["ganin"], 0).parent.glob("*-ganin-*/manifest.json"))
        return "ganin" if is_prepared or self.find_raw_data("mnist-m") else "generated"

    def get_signature_path(self, domain: Domain, size: int) -> Path:
        """Return the file that identifies the raw copy last compared with this prepared domain."""
        return (
            self.workdir / "origins" / "verified" / f"{domain.dataset}-{self.get_prepared_directory(domain, size).name}"
        )

    def _get_origin_path(self, dataset: str) -> Path:
        return self.workdir / "origins" / f"{dataset}.json"

    def _read_origins(self, dataset: str) -> list[str]:
        return json.loads(self._get_origin_path(dataset).read_text()) if self._get_origin_path(dataset).exists() else []
