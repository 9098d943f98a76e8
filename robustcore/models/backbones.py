"""Feature extractors: the small built-in networks, and the models of timm and torchvision by name."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from robustcore.data.preprocessing import Preprocessing, ResizeMode
from robustcore.errors import UserError, make_unknown_name_error
from robustcore.models.weights import AUXILIARY_PREFIXES, load_backbone_weights, locate_weights, report_download_errors

ChannelValues = tuple[float, float, float]

# (in_channels, out_channels, kernel_size, stride, padding) of each convolution.
SMALL_NETWORKS = {
    "lenet": [(3, 32, 6, 2, 2), (32, 64, 4, 2, 0), (64, 64, 3, 1, 0)],  # The UCAT paper's "modified LeNet".
    "convnet": [(3, 64, 4, 2, 1), (64, 32, 1, 1, 0), (32, 64, 4, 2, 1), (64, 64, 3, 1, 0)],  # The network of `tuned`.
    "ibpnet": [(3, 32, 3, 1, 1), (32, 32, 4, 2, 1), (32, 64, 4, 2, 1)],
    "clampnet": [(3, 32, 5, 2, 2), (32, 64, 4, 2, 1)],  # The network of `certified`. It clamps its input to [-1, 1].
}
TORCHVISION = "torchvision/"
TORCHVISION_INCEPTIONS = ("torchvision/googlenet", "torchvision/inception_v3")
_DEFAULT_SIZE, _DEFAULT_CROP_RATIO = 224, 0.875


class SmallNetwork(nn.Module):
    def __init__(self, shapes: list[tuple[int, int, int, int, int]], size: int, clamps_input: bool = False) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(*[nn.Hardtanh()] if clamps_input else [])
        side = size
        for in_channels, out_channels, kernel, stride, padding in shapes:
            convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=False)
            self.convolutions.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
            side = (side + 2 * padding - kernel) // stride + 1
        self.dense = nn.Sequential(nn.Linear(out_channels * side**2, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        # Flattening in channels-last order avoids a copy in the forward and in the backward pass.
        return self.dense(self.convolutions(images).permute(0, 2, 3, 1).flatten(1))


def create_backbone(name: str, weights: str, size: int | None) -> nn.Module:
    """Return a backbone with the given weights, validated to map [N, 3, size, size] images to [N, D] features."""
    if weights == "imagenet" and (name in SMALL_NETWORKS or name.startswith(TORCHVISION)):
        raise UserError(f"There are no ImageNet weights for {name}. Set its weights to 'none' or to a file.")
    try:
        backbone = build_backbone(name, size, pretrained=weights == "imagenet")
        size = size or get_preprocessing(backbone).size
        _validate_patch_size(backbone, name, size)
        measure_feature_dim(backbone, size)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The backbone {name} does not accept {size} x {size} images ({error}). Set --size or network.size."
        ) from error
    if weights not in ("none", "imagenet"):
        load_backbone_weights(backbone, locate_weights(weights))
    return backbone


def build_backbone(name: str, size: int | None, pretrained: bool = False) -> nn.Module:
    """Construct the backbone without validating `size`. None selects the library's input size."""
    if name in SMALL_NETWORKS:
        return SmallNetwork(SMALL_NETWORKS[name], size or _DEFAULT_SIZE, clamps_input=name == "clampnet")
    if name.startswith(TORCHVISION):
        return _build_torchvision_backbone(name.removeprefix(TORCHVISION), size)
    return _build_timm_backbone(name, size, pretrained)


def _build_timm_backbone(name: str, size: int | None, pretrained: bool) -> nn.Module:
    import timm  # The import takes seconds, and the small networks do not need it.

    if not timm.is_model(name) or ":" in name:
        raise UserError(
            f"Unknown backbone '{name}'. Use {', '.join(map(repr, SMALL_NETWORKS))}, a timm name such as "
            "'resnet50.tv_in1k', or 'torchvision/NAME'."
        )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"Unknown backbone '{name}': {error}") from error
    if pretrained and not (config and config.has_weights):
        raise UserError(f"timm has no ImageNet weights for '{name}'. Set the weights to a file or to 'none'.")
    options: dict[str, Any] = {"img_size": size} if size and config and config.fixed_input_size else {}
    with report_download_errors(name) if pretrained else nullcontext():
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)


def _build_torchvision_backbone(name: str, size: int | None) -> nn.Module:
    from torchvision import models

    if name not in (known_names := models.list_models(models)):
        raise make_unknown_name_error("torchvision model", name, known_names)
    transform = next(iter(models.get_model_weights(name))).transforms()
    (default_size,), (resize,) = transform.crop_size, transform.resize_size
    size = size or default_size
    options_by_family: dict[str, Any] = {"vit": {"image_size": size}, "maxvit": {"input_size": (size, size)}}
    size_options = options_by_family.get(name.partition("_")[0], {})
    inception_options = {"aux_logits": False, "init_weights": True}
    model = models.get_model(
        name, **inception_options if TORCHVISION + name in TORCHVISION_INCEPTIONS else size_options
    )
    linear_names = [layer_name for layer_name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not linear_names:
        raise UserError(f"torchvision's {name} is not supported, because its classifier is not a linear layer.")
    model.set_submodule(linear_names[-1], nn.Identity())
    model.register_load_state_dict_pre_hook(_drop_auxiliary_tensors)
    model.pretrained_cfg = {  # The keys are timm's.
        "classifier": linear_names[-1],
        "mean": tuple(transform.mean),
        "std": tuple(transform.std),
        "input_size": (3, default_size, default_size),
        "fixed_input_size": bool(size_options),
        "crop_pct": default_size / resize,
        "interpolation": transform.interpolation.value,
    }
    return model


def _drop_auxiliary_tensors(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Model files of version 0.3.1 hold the auxiliary classifiers of GoogLeNet and Inception."""
    for key in [key for key in state if key.removeprefix(prefix).startswith(AUXILIARY_PREFIXES)]:
        del state[key]


def _validate_patch_size(backbone: nn.Module, name: str, size: int) -> None:
    """Refuse a size at which a vision transformer would ignore the last rows and columns of pixels."""
    embedding = getattr(getattr(backbone, "patch_embed", None), "proj", None)
    if not isinstance(embedding, nn.Conv2d) or embedding.kernel_size != embedding.stride:
        return
    patch_size = embedding.stride[0]
    if size % patch_size and size != get_preprocessing(backbone).size:
        raise UserError(
            f"The input size {size} is not a multiple of the patch size {patch_size} of {name}. "
            f"Set --size or network.size to {size + -size % patch_size}."
        )


def get_pretrained_config(backbone: nn.Module) -> dict[str, Any]:
    """Return the backbone's `pretrained_cfg` in timm's format, which is empty for the small networks."""
    return getattr(backbone, "pretrained_cfg", {})


def get_preprocessing(backbone: nn.Module, size: int | None = None) -> Preprocessing:
    """Return how the backbone's library prepares a photo. `size` overrides the input size and keeps the crop ratio."""
    config = get_pretrained_config(backbone)
    size = size or config.get("input_size", [_DEFAULT_SIZE])[-1]
    resize = max(size, int(size / config.get("crop_pct", _DEFAULT_CROP_RATIO) + 1e-6))
    resize_mode: ResizeMode = "stretch" if config.get("crop_mode") == "squash" else "shorter_side"
    return Preprocessing(
        resize, size, resize_mode, "bicubic" if config.get("interpolation") == "bicubic" else "bilinear"
    )


def get_normalization(backbone: nn.Module) -> tuple[ChannelValues, ChannelValues]:
    """Return the per-channel mean and standard deviation that normalise the backbone's input."""
    config = get_pretrained_config(backbone)
    return config.get("mean", (0.5, 0.5, 0.5)), config.get("std", (0.5, 0.5, 0.5))


@torch.no_grad()
def measure_feature_dim(backbone: nn.Module, size: int) -> int:
    features = backbone.eval()(torch.zeros(1, 3, size, size))
    backbone.train()
    if not isinstance(features, Tensor) or features.dim() != 2:
        raise UserError(f"The backbone {type(backbone).__name__} does not return one feature vector for each image.")
    return int(features.shape[1])
