"""The set of images that an attack may return, for each norm."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from robustcore.config import Norm

_IMAGE_DIMS = (1, 2, 3)
_MIN_DIVISOR = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class LinfBall:
    """For each image of a batch, the images in [0, 1] within an L-inf distance of epsilon."""

    lower: Tensor
    upper: Tensor

    @classmethod
    def build(cls, center: Tensor, eps: Tensor | float) -> Self:
        return cls((center - eps).clamp_(0, 1), (center + eps).clamp_(0, 1))

    @staticmethod
    def compute_norm(offset: Tensor) -> Tensor:
        """Return the norm of each image's offset, with shape [N, 1, 1, 1]."""
        return offset.abs().amax(dim=_IMAGE_DIMS, keepdim=True)

    @staticmethod
    def sample_offset(uniform_noise: Tensor, radius: Tensor | float) -> Tensor:
        """Map noise in [0, 1), in place, to a uniform sample from the ball of that radius around 0."""
        return uniform_noise.sub_(0.5).mul_(2 * radius)

    @staticmethod
    def compute_direction(gradient: Tensor) -> Tensor:
        """Map a gradient, in place, to the direction of steepest ascent with norm 1."""
        return gradient.sign_()

    def project(self, images: Tensor) -> Tensor:
        """Move `images`, in place, to the nearest point of the ball."""
        return images.clamp_(self.lower, self.upper)

    def select(self, indices: Tensor) -> Self:
        return type(self)(self.lower[indices], self.upper[indices])


@dataclass(frozen=True)
class L2Ball:
    """For each image of a batch, the images in [0, 1] within an L2 distance of epsilon, over all three channels."""

    center: Tensor
    eps: Tensor | float

    @classmethod
    def build(cls, center: Tensor, eps: Tensor | float) -> Self:
        return cls(center.clamp(0, 1), eps)

    @staticmethod
    def compute_norm(offset: Tensor) -> Tensor:
        return torch.linalg.vector_norm(offset, dim=_IMAGE_DIMS, keepdim=True)

    @classmethod
    def sample_offset(cls, uniform_noise: Tensor, radius: Tensor | float) -> Tensor:
        """Map noise in [0, 1), in place, to a random direction with a length that is uniform in [0, radius)."""
        lengths = uniform_noise[:, :1, :1, :1] * radius
        return cls.compute_direction(uniform_noise.sub_(0.5)).mul_(lengths)

    @classmethod
    def compute_direction(cls, gradient: Tensor) -> Tensor:
        # Dividing by the largest entry first keeps the squares from underflowing or overflowing.
        gradient.nan_to_num_().div_(LinfBall.compute_norm(gradient).clamp_min_(_MIN_DIVISOR))
        return gradient.div_(cls.compute_norm(gradient).clamp_min_(_MIN_DIVISOR))

    def project(self, images: Tensor) -> Tensor:
        """Move `images`, in place, into the ball. Clipping comes first, so that clipped pixels use none of epsilon."""
        distances = self.compute_norm(images.clamp_(0, 1) - self.center).clamp_min_(_MIN_DIVISOR)
        return images.lerp_(self.center, (1 - self.eps / distances).clamp_min_(0))

    def select(self, indices: Tensor) -> Self:
        return type(self)(self.center[indices], self.eps)


Ball = LinfBall | L2Ball
BALLS: dict[Norm, type[LinfBall] | type[L2Ball]] = {"linf": LinfBall, "l2": L2Ball}
