"""Export a model as one ONNX file with its metadata, and verify it against the original."""

import json
import logging
import warnings
from pathlib import Path

import torch

from reproduce.adapt import onnx_model
from reproduce.adapt.measurements import find_measurements
from reproduce.jobs.provenance import describe_software
from robustcore import load_model
from robustcore.config import NORM_NAMES
from robustcore.errors import UserError
from robustcore.runtime.files import atomic_write, hash_file
from robustcore.runtime.isolation import isolate_torch_state
from robustcore.runtime.terminal import log_message

_TOLERANCE = 1e-3  # Relative to the largest logit.


@isolate_torch_state(torch.device("cpu"))
def export_onnx(source: Path, path: Path) -> float:
    """Return the largest logit difference from the original, at another batch size than the traced one."""
    onnx_model.require_packages("onnx", "onnxscript", "onnxruntime")
    if path.is_dir() or path.suffix == ".safetensors" or (path.exists() and not _is_onnx_model(path)):
        raise UserError(f"--onnx {path} must name a new file or an ONNX model to replace, such as model.onnx.")
    model = load_model(source)
    architecture = model.architecture
    images = torch.rand(3, 3, architecture.size, architecture.size, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    metadata = {
        "format_version": onnx_model.FORMAT_VERSION,
        "version": describe_software()["versions"]["robust-uda"],
        "classes": model.classes,
        "preprocessing": onnx_model.describe_preprocessing(architecture.preprocessing),
        "threat": model.threat and {"norm": NORM_NAMES[model.threat.norm], "eps": model.threat.eps},
        "model_sha256": hash_file(source),
        "measurements": find_measurements(source),
    }
    if not metadata["measurements"]:
        log_message(f"The metadata has no measurements: no store record or adapt report holds any for {source}.")
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces with local paths.
    content = program.model_proto.SerializeToString()
    with torch.no_grad():
        logits = model(images)
    difference = float((onnx_model.OnnxModel(content, path)(images) - logits).abs().max())
    if not difference <= _TOLERANCE * max(1, float(logits.abs().max())):
        raise UserError(f"Not written: the ONNX logits of {architecture.backbone} differ by {difference:.3g}.")
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)
    return difference


def _is_onnx_model(path: Path) -> bool:
    """An empty file counts too, such as a placeholder from mktemp: replacing it loses nothing."""
    import onnx

    try:
        return path.is_file() and (
            path.stat().st_size == 0 or bool(onnx.load(path, "protobuf", load_external_data=False).graph.node)
        )
    except Exception:  # protobuf's DecodeError is not part of onnx's interface.
        return False
