"""`reproduce data`."""

import json
from itertools import product
from pathlib import Path

from reproduce.settings.params import Params
from reproduce.settings.schema import list_networks
from robustcore.config import Network
from robustcore.data import cache, catalog, prepare, splits
from robustcore.data.catalog import Domain
from robustcore.data.paths import DataPaths
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.models import backbones
from robustcore.runtime.files import write_text


def run(
    name: str,
    copies: list[Path],
    splits_directory: Path | None,
    profile: str,
    params: Params,
    data_paths: DataPaths,
    as_json: bool,
) -> None:
    if name not in (known := (*catalog.DATASETS, "weights")):
        raise make_unknown_name_error("data set", name, known)
    if splits_directory and name not in catalog.PHOTO_DATASETS:
        raise UserError(f"--splits is for {', '.join(catalog.PHOTO_DATASETS)}. Digits keep their official splits.")
    if name == "weights":
        lines = _load_weights(copies, profile, params)
        print(json.dumps({"weights": lines}) if as_json else "\n".join(lines))
        return

    def select_variants(domains: list[Domain]) -> list[prepare.SizedDomain]:
        """Return each domain at every size that a table of the profile reads."""
        benchmarks = [benchmark for benchmark in catalog.BENCHMARKS if benchmark.startswith(name)] or ["digits"]
        variants: dict[prepare.SizedDomain, None] = {}
        for benchmark, domain in product(benchmarks, domains):
            settings = params.resolve(profile, benchmark)
            networks = list_networks(settings, benchmark)
            variants |= dict.fromkeys((settings.apply_usps_resize(domain), network.size) for network in networks)
        return list(variants)

    if copies:
        required = prepare.import_copy(name, copies, select_variants, data_paths)
    else:
        mnist_m_form = data_paths.choose_mnist_m_form(params.resolve(profile, "digits").mnist_m)
        required = select_variants(catalog.get_domains(name, mnist_m_form))
        prepare.ensure_prepared(required, data_paths)
    entries = [
        {
            "domain": domain.name,
            "variant": domain.variant,
            "train": domain.train,
            "test": domain.test,
            "path": str(data_paths.get_prepared_directory(domain, size)),
        }
        for domain, size in required
    ]
    if splits_directory:
        for domain, size in dict(required).items():
            _write_splits(domain, data_paths.get_prepared_directory(domain, size), splits_directory)
    lines = ["{domain}: {train:,} training and {test:,} test images in {path}".format(**entry) for entry in entries]
    print(json.dumps({"dataset": name, "domains": entries}) if as_json else "\n".join(lines))


def _write_splits(domain: Domain, directory: Path, output_directory: Path) -> None:
    prepared = cache.read_domain(directory)
    names = json.loads(prepared.names.read_text())
    # A data set can have several benchmarks with different splits, such as office-home and office-home-10.
    protocols = {
        domain.name + benchmark.removeprefix(domain.dataset): split
        for benchmark in catalog.BENCHMARKS
        for split in catalog.get_benchmark(benchmark).values()
        if (split.dataset, split.name) == (domain.dataset, domain.name)
    }
    for stem, split in protocols.items():
        for part in ("train", "test"):
            lines = sorted(
                f"{names[row]} {prepared.labels[row]}\n" for row in splits.get_split_rows(prepared, split, part)
            )
            write_text(output_directory / f"{stem}_{part}.txt", "".join(lines))


def _load_weights(copies: list[Path], profile: str, params: Params) -> list[str]:
    """Fetch the profile's weights into the Hugging Face cache, or check the user's files against the backbone."""
    networks: dict[Network, None] = {}
    for benchmark in catalog.BENCHMARKS[1:-1]:
        settings = params.resolve(profile, benchmark)
        given = [settings.sourcefree.network.copy_with(weights=str(path)) for path in copies]
        networks |= dict.fromkeys(given or list_networks(settings, benchmark))
    lines = []
    for network in networks:
        backbones.create_backbone(network.backbone, network.weights, network.size)
        use = f" Use it with --set sourcefree.robust_weights={network.weights}" if copies else ""
        lines.append(f"{network.backbone}, {network.weights}: every tensor loads.{use}")
    return lines
