"""Count the images that stay robust under a low-precision search and under the fp32 search.

    python -m benchmarks.precision MODEL DATA ATTACK EPS IMAGE_COUNT [DEVICE]

MODEL and DATA are as in `reproduce evaluate`. A CPU without bf16 instructions emulates them.
"""

import sys
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from reproduce.adapt import evaluation_inputs
from robustcore.config import Threat
from robustcore.data.paths import DataPaths
from robustcore.evaluation.evaluator import Evaluator
from robustcore.runtime import devices
from robustcore.training.method import RunContext


def main(model: str, images: str, attack: str, eps: str, image_count: str, device_name: str = "auto") -> None:
    device, threat = (
        devices.choose_device(device_name),
        Threat(eps=float(Fraction(eps)), step_size=float(Fraction(eps)) / 4),
    )
    spec = evaluation_inputs.open_model(Path(model), device)
    with (
        TemporaryDirectory() as directory,
        mock.patch.object(devices, "get_training_dtype", return_value=torch.bfloat16),
    ):
        data = evaluation_inputs.open_data(
            images, spec, None, int(image_count), DataPaths(Path("work")), Path(directory)
        )
        for low_precision in (True, False):
            evaluator = Evaluator(spec.model, data, RunContext(0, device), low_precision=low_precision)
            search, clean_mask = evaluator.get_fast_search("linf"), evaluator.find_correct()
            robust_count = int(evaluator.find_robust(attack, threat, clean_mask).sum())
            print(f"{search.precision if search else 'fp32'}: {robust_count} of {int(clean_mask.sum())} correct images")


if __name__ == "__main__":
    main(*sys.argv[1:])
