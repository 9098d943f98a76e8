"""`data`: an augmented epoch at 224 pixels, compared with ImageFolder on one DataLoader worker per core."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks import subjects
from benchmarks.comparison import BenchmarkComparison, EndRound, Options, Result
from robustcore.data import cache, decoding, image_files
from robustcore.data.images import ImageDataset
from robustcore.data.paths import DataPaths
from robustcore.data.preprocessing import Preprocessing
from robustcore.runtime import devices
from robustcore.runtime.terminal import log_message

_SIDE, _SIZE, _BATCH_SIZE = 256, 224, 64
_GENERATED_IMAGE_COUNT = 2000


def iterate_comparisons(options: Options) -> Iterator[BenchmarkComparison]:
    with TemporaryDirectory() as temporary_directory:
        if found := [
            path for path in DataPaths(options.workdir, options.data).find_raw_data("office31") if path.is_dir()
        ]:
            name, root = "office31", found[0]
        else:
            log_message(
                "No directory of Office-31 is in --data, so these are generated JPEG files of its Amazon domain's size."
            )
            name, root = "generated", subjects.write_patches(Path(temporary_directory), _GENERATED_IMAGE_COUNT, 300)
        yield BenchmarkComparison(
            partial(_run_peer, root, options), {name: partial(_run_ours, root, options)}, _compare_results
        )


def _run_ours(root: Path, options: Options, end_round: EndRound) -> None:
    device, files = devices.choose_device(options.device), image_files.list_images(root)
    with TemporaryDirectory() as temporary_directory:
        cache.write_domain(
            Path(temporary_directory),
            decoding.decode_images(files, [0] * len(files), Preprocessing(_SIDE, _SIZE, "stretch"), str(root)),
        )  # Decoding is not timed.
        images = ImageDataset(cache.read_domain(Path(temporary_directory)).pixels, torch.arange(len(files)), _SIZE)
        while True:
            end_round(
                _summarize_batches(
                    images.batch(rows, device, "crop-flip") for rows in torch.randperm(len(files)).split(_BATCH_SIZE)
                )
            )


def _run_peer(root: Path, options: Options, end_round: EndRound) -> None:
    from torchvision import datasets, transforms

    augmentations = [transforms.Resize((_SIDE, _SIDE)), transforms.RandomCrop(_SIZE), transforms.RandomHorizontalFlip()]
    loader = DataLoader(
        datasets.ImageFolder(root, transforms.Compose([*augmentations, transforms.ToTensor()])),
        _BATCH_SIZE,
        shuffle=True,
        num_workers=min(16, devices.get_core_count()),
        persistent_workers=True,
        pin_memory=options.device != "cpu",
    )
    while True:
        end_round(_summarize_batches(images.to(options.device, non_blocking=True) for images, _ in loader))


def _summarize_batches(batches: Iterable[Tensor]) -> Result:
    colours = torch.cat([images[:, :, ::16, ::16].mean(dim=(2, 3)) for images in batches])
    return {"images": len(colours), "colour": colours.mean(dim=0).tolist()}


def _compare_results(ours: list[Result], peer: list[Result]) -> tuple[bool, str]:
    gap = max(abs(a - b) for a, b in zip(ours[-1]["colour"], peer[-1]["colour"], strict=True))
    evidence = f"{ours[-1]['images']} / {peer[-1]['images']} images, mean colours within {gap:.4f}"
    return ours[-1]["images"] == peer[-1]["images"] and gap < 0.005, evidence
