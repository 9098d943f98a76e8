"""The network that every method trains: RGB pixels in [0, 1] to features and logits."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from robustcore.config import Config, Head, HeadShape, Threat
from robustcore.data.catalog import SplitSpec
from robustcore.data.preprocessing import Preprocessing, Resample, ResizeMode, centre_crop
from robustcore.models import backbones, heads
from robustcore.models.composite import ClipEnsemble, Resize, create_clip

BOTTLENECK_DIM = 256
HIDDEN_DIM = 512


class Architecture(Config):
    """The network and its preprocessing, as stored in the model file."""

    backbone: str
    head: Head
    classes: tuple[str, ...]
    pretrained: bool
    resize: int
    size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    resize_mode: ResizeMode = "shorter_side"
    resample: Resample = "bilinear"
    clip: str | None = None  # An open_clip model whose image features are appended to the backbone's.
    downsampled_size: int | None = None  # The side to which the model averages its input before the backbone.

    @property
    def backbone_size(self) -> int:
        return self.downsampled_size or self.size

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.resize, self.size, self.resize_mode, self.resample)


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, architecture: Architecture, backbone: nn.Module, clip: Any = None) -> None:
        """`clip` is the pretrained model that `architecture.clip` names. Without it, the weights are random."""
        super().__init__()
        self.architecture = architecture
        self.threat: Threat | None = None  # The threat model of adversarial training.
        self.register_buffer("mean", torch.tensor(architecture.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(architecture.std).view(1, 3, 1, 1), persistent=False)
        if architecture.clip:
            clip = clip or create_clip(architecture.clip)
            backbone = ClipEnsemble(backbone, clip, architecture.backbone_size, architecture.mean, architecture.std)
        if architecture.downsampled_size:
            backbone = nn.Sequential(Resize(architecture.size, architecture.downsampled_size, "area"), backbone)
        self.backbone = backbone
        self.feature_dim = backbones.measure_feature_dim(backbone, architecture.size)
        self.neck: nn.Module = nn.Identity()
        if architecture.head == "bottleneck":
            self.neck = nn.Sequential(nn.Linear(self.feature_dim, BOTTLENECK_DIM), nn.BatchNorm1d(BOTTLENECK_DIM))
            self.feature_dim = BOTTLENECK_DIM
        elif architecture.head == "hidden":  # The extra layer of SRDC's and UCAT's released code.
            self.neck = nn.Sequential(nn.Linear(self.feature_dim, HIDDEN_DIM), nn.BatchNorm1d(HIDDEN_DIM), nn.ReLU())
            self.feature_dim = HIDDEN_DIM
        head = nn.Linear(self.feature_dim, len(architecture.classes))
        self.head = cast(nn.Linear, weight_norm(head)) if architecture.head == "bottleneck" else head
        if isinstance(architecture.head, HeadShape):
            self.neck = heads.build_bottleneck(architecture.head, self.feature_dim)
            self.feature_dim = architecture.head.bottleneck_dim
            self.head = cast(
                nn.Linear, heads.build_head(architecture.head, self.feature_dim, len(architecture.classes))
            )

    @property
    def classes(self) -> list[str]:
        return list(self.architecture.classes)

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map [N, 3, H, W] pixels to [N, D] features and [N, K] logits, both fp32."""
        # Expand to the shape of one image, because broadcasting over three channels is not vectorised.
        shift, scale = (torch.empty_like(images[:1]).copy_(part / self.std) for part in (-self.mean, 1))
        normalised = torch.addcmul(shift, images, scale).to(self.head.bias.dtype)
        features = self.neck(self.backbone(normalised.contiguous(memory_format=torch.channels_last)))
        return features.float(), self.head(features).float()

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(images)[1]

    def preprocess(self, image: Image.Image) -> Tensor:
        """Return the image as a [3, size, size] input tensor in [0, 1]."""
        pixels = centre_crop(self.architecture.preprocessing.resize_image(image)[None], self.architecture.size)
        return torch.tensor(pixels[0]).permute(2, 0, 1).contiguous().float() / 255

    def record_preprocessing(self, training_splits: Iterable[SplitSpec]) -> None:
        """Store how the training images were resized, so that inference resizes its images in the same way."""
        for split in training_splits:
            used = Preprocessing.from_domain(split.domain, split.size)
            if split.size == self.architecture.size:
                # usps_resize applies to USPS alone, which may be either domain of a task.
                resample = self.architecture.resample if used.resample == "bilinear" else used.resample
                self.architecture = self.architecture.copy_with(resize_mode=used.resize_mode, resample=resample)


def build_classifier(
    backbone_name: str,
    weights: str,
    head: Head,
    classes: tuple[str, ...],
    resize: int,
    size: int,
    downsampled_size: int | None = None,
) -> Classifier:
    backbone = backbones.create_backbone(backbone_name, weights, downsampled_size or size)
    mean, std = backbones.get_normalization(backbone)
    architecture = Architecture(
        backbone=backbone_name,
        head=head,
        classes=classes,
        pretrained=weights != "none",
        resize=resize,
        size=size,
        mean=mean,
        std=std,
        downsampled_size=downsampled_size,
    )
    return Classifier(architecture, backbone)
