"""Attacks, networks, data, the training loop and evaluation, shared by every method."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from robustcore.models.classifier import Classifier

__all__ = ["load_model"]


def load_model(path: str | PathLike[str]) -> Classifier:
    """Open a `model.safetensors` file as an fp32 module in eval mode, on the CPU.

    It maps [N, 3, H, W] pixels in [0, 1] to logits, and has `.classes` and `.preprocess(image)`.
    """
    import torch  # Importing this package must not import torch.

    from robustcore.models import model_file
    from robustcore.runtime.isolation import isolate_torch_state

    with isolate_torch_state(torch.device("cpu")):
        return model_file.load_model(path)
