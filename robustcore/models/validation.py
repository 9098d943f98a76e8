"""Validate a network's settings while planning. For the built-in settings, this imports no torch."""

from robustcore.config import Network

# The backbones of params.yaml, each with the number that its input size must be a multiple of.
_BUILT_IN_BACKBONES = {"lenet": 1, "convnet": 1, "ibpnet": 1, "clampnet": 1, "vit_small_patch14_dinov2.lvd142m": 14}
_BUILT_IN_BACKBONES |= {f"resnet{depth}.tv_in1k": 1 for depth in (18, 50, 101)}


def validate_network(network: Network) -> None:
    """Raise the UserError that building the backbone at `network.size` would raise. Downloads nothing."""
    size_multiple = _BUILT_IN_BACKBONES.get(network.backbone)
    if size_multiple is None or network.size % size_multiple:
        import torch

        from robustcore.models.backbones import create_backbone
        from robustcore.runtime.isolation import isolate_torch_state

        with isolate_torch_state(torch.device("cpu")):
            create_backbone(network.backbone, "none", network.size)
