"""Peak memory of preparing a photo data set and reading one augmented epoch of it: VisDA and Office-31.

    python -m benchmarks.data_memory DIR

DIR holds the real Office-31. VisDA is a generated tree of small images, with the real names and counts.
"""

import io
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from benchmarks.footprint import Arguments, format_footprint, measure_command
from robustcore.data import catalog

SIZE = 64  # The input size of the quick profile.


def generate_visda(root: Path) -> None:
    classes, counts = catalog.load_known_counts("visda")
    number = 0
    for domain, known in counts.items():
        sizes = known if isinstance(known, list) else [len(range(c, known, len(classes))) for c in range(len(classes))]
        for name, count in zip(classes, sizes, strict=True):
            (root / domain / name).mkdir(parents=True)
            for _ in range(count):
                number += 1
                Image.new("RGB", (16, 16), tuple(number.to_bytes(3))).save(content := io.BytesIO(), "PNG")
                (root / domain / name / f"{number}.png").write_bytes(content.getvalue())


def read_epoch(dataset: str, workdir: str) -> None:
    import torch

    from robustcore.data import cache, splits
    from robustcore.data.images import ImageDataset
    from robustcore.data.paths import DataPaths

    for domain in catalog.get_benchmark(dataset).values():
        prepared = cache.read_domain(DataPaths(Path(workdir)).get_prepared_directory(domain, SIZE))
        images = ImageDataset(prepared.pixels, torch.from_numpy(splits.get_split_rows(prepared, domain, "train")), SIZE)
        for indices in torch.randperm(len(images)).split(64):
            images.batch(indices, torch.device("cpu"), "crop-flip")


def main(office31: str) -> None:
    with TemporaryDirectory() as temporary_directory:
        generate_visda(Path(temporary_directory, "visda"))
        for dataset, raw in (("office31", office31), ("visda", temporary_directory)):
            prepare: Arguments = [
                "data",
                dataset,
                "--profile",
                "quick",
                "--data",
                raw,
                "--workdir",
                f"{temporary_directory}/work",
            ]
            read = (
                f"from benchmarks.data_memory import read_epoch; read_epoch({dataset!r}, '{temporary_directory}/work')"
            )
            print(f"{dataset}, preparing: {format_footprint(measure_command(prepare, Path.cwd()))}")
            print(f"{dataset}, one epoch: {format_footprint(measure_command([], Path.cwd(), read))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
