"""The metadata of an exported ONNX file, and such a file as a module that `evaluate` can score."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustcore.data.preprocessing import LIGHT_FOREGROUND_LEVEL, Preprocessing
from robustcore.errors import UserError

FORMAT_VERSION = 2


def require_packages(*names: str) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        raise UserError(f"ONNX files need {', '.join(missing)}. In the checkout, run: pip install -e '.[onnx]'")


def describe_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    return {
        "colour": "RGB",
        "transparency": {"background": "white", "black_if_foreground_mean_above": LIGHT_FOREGROUND_LEVEL},
        "resize": preprocessing.resize,
        "resize_mode": preprocessing.resize_mode,
        "resample": preprocessing.resample,
        "centre_crop": preprocessing.size,
        "divide_by": 255,
        "layout": "NCHW",
    }


class OnnxModel(nn.Module):
    """Runs the `content` of an exported file with ONNX Runtime on the CPU. It has no gradients."""

    def __init__(self, content: bytes, path: Path) -> None:
        """`path` names the file in error messages."""
        super().__init__()
        require_packages("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        try:
            self.session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exception types have no common base class.
            raise UserError(f"{path} is not a valid ONNX model: {error}") from error
        metadata = self.session.get_modelmeta().custom_metadata_map
        try:
            if json.loads(metadata.get("format_version", "1")) > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer robust-uda. Upgrade to open it.")
            self.classes, stored = json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])
            resize_mode = stored.get("resize_mode", "stretch")  # Format 1 always stretches.
            self.preprocessing = Preprocessing(stored["resize"], stored["centre_crop"], resize_mode, stored["resample"])
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} lacks the metadata 'classes' and 'preprocessing' that `reproduce export` writes. "
                "Give a model of another origin as file.py:function."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        (logits,) = self.session.run(None, {"images": images.contiguous().numpy(force=True)})
        return torch.from_numpy(logits).to(images.device)
