"""Locate pretrained weights, and load either every tensor of a backbone or none."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustcore.errors import UserError, format_count
from robustcore.models.checkpoints import read_tensors
from robustcore.runtime.terminal import log_message

StateDict = dict[str, Tensor]

# Auxiliary classifiers of GoogLeNet and Inception, which do not affect the logits.
AUXILIARY_PREFIXES = ("aux1.", "aux2.", "AuxLogits.")
_EMA_PREFIX = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
_NORMALIZATION_KEYS = {
    "mean": re.compile(r"(?<![a-z])(?<!running_)(means?|mu)$"),
    "std": re.compile(r"(?<![a-z])(stds?|sds|sigma)$"),
}


@contextmanager
def report_download_errors(name: str) -> Iterator[None]:
    """Turn a failed download of the weights `name` into a UserError with the manual steps."""
    from huggingface_hub.errors import EntryNotFoundError, HTTPError

    try:
        yield
    except (OSError, RuntimeError, ValueError, HTTPError, EntryNotFoundError) as error:  # Xet raises RuntimeError.
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"Could not fetch the weights '{name}' from the Hugging Face Hub ({type(error).__name__}: {cause}). "
            "Set HF_ENDPOINT to a mirror, or download the file on another machine and pass its path: "
            "--set ucat.network.weights=FILE, --set sourcefree.network.weights=FILE, "
            "--set tuned.network.weights=FILE or --set sourcefree.robust_weights=FILE."
        ) from error


def locate_weights(weights: str) -> Path:
    """Return the local file of `hf:OWNER/REPO/FILE` or of a path."""
    if not weights.startswith("hf:"):
        return Path(weights).expanduser()
    from huggingface_hub import hf_hub_download

    parts = weights.removeprefix("hf:").split("/", 2)
    if len(parts) != 3:
        raise UserError(f"'{weights}' does not name a file on the Hub. Write hf:OWNER/REPO/FILE.")
    with report_download_errors(weights):
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))


def load_backbone_weights(backbone: nn.Module, path: Path, allow_resampling: bool = True) -> StateDict:
    """Load every tensor of `backbone` from the checkpoint, and return the tensors of the checkpoint's classifier.

    A mean and std in the checkpoint replace those in `backbone.pretrained_cfg`. With `allow_resampling`, position
    embeddings for another input size are interpolated.
    """
    expected, config = backbone.state_dict(), getattr(backbone, "pretrained_cfg", {})
    state, siblings = _select_state_dict(read_tensors(path), expected, path)
    config = config | _pop_normalization(siblings) | _pop_normalization(state)
    classifier = config.get("classifier") or ()
    head_prefixes = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    head = {key: value for key, value in state.items() if key.startswith(head_prefixes) and key not in expected}
    derived_buffers = dict(backbone.named_buffers()).keys() - expected.keys()
    state = {
        key: value
        for key, value in state.items()
        if key in expected or not (key in head or key in derived_buffers or key.startswith(AUXILIARY_PREFIXES))
    }
    resized = [key for key in expected if key in state and state[key].shape != expected[key].shape]
    # timm's filters would also resample the kernels of another patch size, which is another network.
    can_convert = not resized or (allow_resampling and not any(key.endswith(".weight") for key in resized))
    if (errors := _list_mismatches(state, expected)) and can_convert:
        with suppress(Exception):  # A filter can raise any exception type on a layout that it does not know.
            state = _convert_state_dict(state | head, backbone)
            head = {key: state.pop(key) for key in list(state) if key.startswith(head_prefixes) and key not in expected}
            errors = errors if _list_mismatches(state, expected) else []
    if errors:
        raise UserError(
            f"{path} does not match the backbone in {format_count(len(errors), 'tensor')}: {'; '.join(errors[:3])}. "
            "Name the architecture and the --size that these weights were trained for."
        )
    for key, value in (state | head).items():
        if value.isnan().any():
            raise UserError(f"{path} holds NaN in '{key}'. Use a checkpoint from before the training diverged.")
    backbone.load_state_dict(expected | state)
    backbone.pretrained_cfg = config  # type: ignore[assignment]
    # A wrapper module may hold its classifier beside the backbone. Vectors of a loss, such as class weights, are not.
    layers = {key.rpartition(".")[0] for key, value in siblings.items() if value.dim() > 1 or key.endswith(".bias")}
    return head or {key: value for key, value in siblings.items() if key.rpartition(".")[0] in layers}


def _select_state_dict(tensors: StateDict, expected: StateDict, path: Path) -> tuple[StateDict, StateDict]:
    """Return the tensors under the key prefix that best matches `expected`, and those of that prefix's siblings."""
    match_counts: Counter[str] = Counter({"": 0})
    for key in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        match_counts.update([key[:start] for start in starts if key[start:] in expected][:1])
    best_count = max(match_counts.values())
    # A partial copy is, for example, a moving average of the parameters without the buffers.
    copies = sorted((prefix for prefix, count in match_counts.items() if 4 * count >= best_count), key=len)
    complete = [prefix for prefix in copies if match_counts[prefix] >= 0.9 * best_count]
    prefix, *others = [prefix for prefix in complete if _EMA_PREFIX.search(prefix)] or complete

    def select(prefix: str) -> StateDict:
        excluded = tuple(copy for copy in copies if len(copy) > len(prefix) or not prefix.startswith(copy))
        return {
            key.removeprefix(prefix): value
            for key, value in tensors.items()
            if key.startswith(prefix) and not key.startswith(excluded)
        }

    state = select(prefix)
    for other in others:
        if not all(torch.equal(value, state.get(key, value)) for key, value in select(other).items()):
            raise UserError(
                f"{path} holds different weights under '{prefix}' and '{other}'. Save the state dict to use by itself."
            )
    if len(copies) > 1:
        log_message(f"{path} holds several copies of the network. Using the keys '{prefix}*'.")
    parent = re.sub(r"[^.]+\.$", "", prefix)
    return state, {key: value for key, value in select(parent).items() if not (parent + key).startswith(prefix)}


def _pop_normalization(state: StateDict) -> dict[str, tuple[float, ...]]:
    """Remove the per-channel statistics of a normalisation layer from `state`, and return them if both are there."""
    statistics = {}
    for name, pattern in _NORMALIZATION_KEYS.items():
        for key in [key for key, value in state.items() if pattern.search(key) and value.numel() in (1, 3)]:
            # str() gives the shortest decimal of an fp32 value: 0.485, not 0.48500001430511475.
            statistics[name] = tuple(float(str(value)) for value in state.pop(key).float().flatten().expand(3).numpy())
    return statistics if len(statistics) == 2 else {}


def _convert_state_dict(state: StateDict, backbone: Any) -> StateDict:
    """Apply the library's conversion of older key layouts and of position embeddings for another input size."""
    library_module = sys.modules[type(backbone).__module__]
    if library_module.__name__.startswith("torchvision."):
        return dict(library_module.interpolate_embeddings(backbone.image_size, backbone.patch_size, state))
    return dict(library_module.checkpoint_filter_fn(state, backbone))


def _list_mismatches(state: StateDict, expected: StateDict) -> list[str]:
    errors = [f"{key} is missing" for key in expected if key not in state and "num_batches_tracked" not in key]
    for key, value in state.items():
        if key not in expected:
            errors.append(f"unexpected state_dict key '{key}'")
        elif value.shape != expected[key].shape:
            errors.append(f"{key} has shape {list(value.shape)}, expected {list(expected[key].shape)}")
    return errors
