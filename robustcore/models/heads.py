"""The layers that a `HeadShape` puts after the backbone."""

from torch import Tensor, nn

from robustcore.config import HeadShape


class HiddenLayerHead(nn.Sequential):
    @property
    def bias(self) -> Tensor:
        """The bias of the logits, as in a linear head."""
        return self[-1].get_parameter("bias")


def build_bottleneck(shape: HeadShape, feature_dim: int) -> nn.Module:
    layers = nn.Sequential(nn.Linear(feature_dim, shape.bottleneck_dim), nn.BatchNorm1d(shape.bottleneck_dim))
    if shape.relu:
        layers.append(nn.ReLU())
    if shape.dropout:
        layers.append(nn.Dropout(shape.dropout))
    return layers


def build_head(shape: HeadShape, feature_dim: int, class_count: int) -> nn.Module:
    if shape.hidden_dim is None:
        return nn.Linear(feature_dim, class_count)
    hidden_layers = nn.Linear(feature_dim, shape.hidden_dim), nn.ReLU(), nn.Dropout(shape.dropout)
    return HiddenLayerHead(*hidden_layers, nn.Linear(shape.hidden_dim, class_count))
