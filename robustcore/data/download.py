"""Download a data set from the first of its mirrors that has a valid copy."""

import shutil
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import pooch
import requests
import yaml

from robustcore.errors import UserError, format_list
from robustcore.runtime.files import PARTIAL_SUFFIX
from robustcore.runtime.terminal import console, log_message

_TIMEOUT_SECONDS = 30


def load_mirrors(dataset: str) -> list[dict[str, Any]]:
    return list(yaml.safe_load(files(__package__).joinpath("mirrors.yaml").read_text())[dataset])


def download_dataset(dataset: str, directory: Path, prepare: Callable[[Path, dict[str, str]], None]) -> None:
    """Try each mirror until `prepare` accepts its files and expected digests. Keep only those files, in `directory`."""
    temporary_directory, failures = directory.with_name(directory.name + PARTIAL_SUFFIX), []
    for mirror in load_mirrors(dataset):
        location = mirror.get("base") or f"Hugging Face data set {mirror['hub']}"
        log_message(f"Downloading {dataset} from {location}")
        try:
            _fetch_mirror(mirror, temporary_directory)
            prepare(temporary_directory, mirror.get("digests", {}))
            temporary_directory.rename(directory)
            return
        except (requests.RequestException, ValueError, UserError) as error:
            names = ", ".join(mirror.get("files", ()))
            failures.append(f"{location} {names}: {(str(error) or repr(error)).splitlines()[0][:200]}")
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    name = "mnist-m" if dataset == "bsds500" else dataset
    raise UserError(
        f"No mirror has a valid copy of {dataset}. Download one manually and run `reproduce data {name} --from PATH`, "
        f"or put it in the directory given as --data. Tried:{format_list(failures)}"
    )


def _fetch_mirror(mirror: dict[str, Any], directory: Path) -> None:
    if "hub" in mirror:
        _fetch_from_hub(mirror["hub"], mirror["revision"], directory)
        return
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=console.is_terminal, chunk_size=1 << 20, timeout=_TIMEOUT_SECONDS)
    for name, checksum in mirror["files"].items():
        pooch.retrieve(
            mirror["base"] + name, checksum, name + mirror.get("suffix", ""), directory, downloader=downloader
        )


def _fetch_from_hub(repository: str, revision: str, directory: Path) -> None:
    from huggingface_hub import snapshot_download

    tree = directory / ".hub"
    try:
        snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns="*.parquet", local_dir=tree
        )
    except Exception as error:  # The Hub's HTTP and Xet clients share no base class for their errors.
        raise UserError(f"{type(error).__name__}: {error}") from error
    for index, table in enumerate(sorted(tree.rglob("*.parquet"))):
        table.rename(directory / f"{index}.parquet")
