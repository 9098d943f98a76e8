"""Backbones built from other backbones: one that downsamples its input, and one joined with a CLIP image encoder."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.errors import make_unknown_name_error
from robustcore.models.backbones import ChannelValues
from robustcore.models.weights import report_download_errors


class Resize(nn.Module):
    """Resizing of square images (antialiased `bilinear`, or `area` for average pooling), as two matrix products.

    Each output pixel is a convex combination of input pixels, so an L-inf perturbation cannot grow. Unlike
    `F.interpolate`, the products have a deterministic gradient on a GPU and export to ONNX.
    """

    matrix: Tensor

    def __init__(self, input_size: int, output_size: int, mode: str = "bilinear") -> None:
        super().__init__()
        identity = torch.eye(input_size)[None, None]
        matrix = F.interpolate(identity, (output_size, input_size), mode=mode, antialias=mode != "area")[0, 0]
        self.register_buffer("matrix", matrix, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (self.matrix @ images @ self.matrix.T).contiguous(memory_format=torch.channels_last)


class ClipEnsemble(nn.Module):
    """Concatenates the unit-norm features of `primary` and of CLIP. The input is normalised for `primary`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, primary: nn.Module, clip: Any, size: int, mean: ChannelValues, std: ChannelValues) -> None:
        super().__init__()
        self.primary, self.clip, config = primary, clip.visual, clip.visual.preprocess_cfg
        self.resize = Resize(size, clip.visual.image_size[0])
        own_mean, own_std, clip_mean, clip_std = torch.tensor([mean, std, config["mean"], config["std"]])[
            ..., None, None
        ]
        self.register_buffer("scale", own_std / clip_std)
        self.register_buffer("shift", (own_mean - clip_mean) / clip_std)

    def forward(self, images: Tensor) -> Tensor:
        features = self.primary(images), self.clip(self.resize(images * self.scale + self.shift))
        return torch.cat([F.normalize(part, dim=1) for part in features], dim=1)


def create_clip(name: str, weights: str | None = None) -> Any:
    """Return both encoders of the open_clip model `name`. `weights` is an open_clip tag or a path."""
    import open_clip  # The import takes seconds.

    if name not in open_clip.list_models():
        raise make_unknown_name_error("open_clip model", name, open_clip.list_models())
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # open_clip warns on the root logger whenever `weights` is None.
    try:
        with report_download_errors(f"{name}/{weights}"):
            return open_clip.create_model(name, pretrained=weights, pretrained_text=False).eval()
    finally:
        logging.disable(previous_level)
