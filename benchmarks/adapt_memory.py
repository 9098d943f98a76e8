"""Peak memory of `reproduce adapt` and `reproduce predict` on 10,000 and on 100,000 target images of 32 x 32 pixels.

python -m benchmarks.adapt_memory
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import subjects
from benchmarks.footprint import Arguments, format_footprint, measure_command


def main() -> None:
    with TemporaryDirectory() as temporary_directory:
        source = subjects.write_patches(Path(temporary_directory, "source"), 1000, 32, seed=1)
        for count in (10_000, 100_000):
            target, output_directory = (
                subjects.write_patches(Path(temporary_directory, str(count)), count, 32),
                Path(temporary_directory, f"out-{count}"),
            )
            adapt: Arguments = [
                "adapt",
                "--source",
                source,
                "--target",
                target,
                "--out",
                output_directory,
                "--profile",
                "demo",
            ]
            predict: Arguments = ["predict", output_directory / "model.safetensors", target]
            for arguments in (adapt, predict):
                print(
                    f"{arguments[0]}, {count:,} images:",
                    format_footprint(measure_command(arguments, Path(temporary_directory))),
                    flush=True,
                )


if __name__ == "__main__":
    main()
