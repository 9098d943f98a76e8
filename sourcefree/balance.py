"""Class-balanced sampling for a target whose classes are uneven or partly absent.

SHOT's diversity loss pulls predictions towards a uniform class distribution, and BatchNorm treats a batch's class
distribution as a property of the domain. `Balance` oversamples the rarer predicted classes, and supplies the class
distribution that such batches are expected to have as the prior of the diversity loss. While that prior is far from
uniform, the last BatchNorm layers, whose features depend more on the class than on the domain, stay in eval mode.

An uneven prior must not be estimated again from the model that trains on it. It would follow the model's drift, so
that nothing opposes it, and a class with few predictions would be merged into a larger one.
"""

import math

import torch
from torch import Tensor, nn

from robustcore.models.frozen import BATCH_NORM_TYPES

_PSEUDO_COUNT = 1e-3  # Added to each class, so that a class without predictions has a finite log prior.
_MAX_TOTAL_VARIATION = 0.15  # A prior further than this from uniform counts as uneven.
_LATE_LAYER_FRACTION = 0.2


class Balance(nn.Module):
    """Its tensors stay on the host, so that sampling never waits for the device."""

    def __init__(self, image_count: int, class_count: int) -> None:
        super().__init__()
        self.weights = torch.ones(image_count)
        self.log_prior = torch.full((class_count,), -math.log(class_count))

    def get_extra_state(self) -> Tensor:
        return torch.cat([self.weights, self.log_prior])

    def set_extra_state(self, state: Tensor) -> None:
        self.weights, self.log_prior = state.cpu().split([len(self.weights), len(self.log_prior)])

    def update(self, predictions: Tensor) -> None:
        """Weight a class of n predicted images by sqrt(n). Uniform weights would magnify a few wrong predictions."""
        predictions = predictions.cpu()
        roots = torch.bincount(predictions, minlength=len(self.log_prior)).sqrt()
        self.weights = 1 / roots[predictions]
        self.log_prior = ((roots + _PSEUDO_COUNT) / (roots + _PSEUDO_COUNT).sum()).log()

    def is_uneven(self) -> bool:
        return float((self.log_prior.exp() - 1 / len(self.log_prior)).abs().sum()) / 2 > _MAX_TOTAL_VARIATION

    def set_batch_norm_modes(self, model: nn.Module) -> None:
        """Put the last BatchNorm layers in eval mode if the prior is uneven, and in training mode otherwise."""
        norms, is_uneven = [norm for norm in model.modules() if isinstance(norm, BATCH_NORM_TYPES)], self.is_uneven()
        for norm in norms[math.floor((1 - _LATE_LAYER_FRACTION) * len(norms)) :]:
            norm.train(not is_uneven)

    def sample_indices(self, count: int) -> Tensor:
        return torch.multinomial(self.weights, count, replacement=True)

    def compute_importance(self, indices: Tensor) -> Tensor:
        """Return [N] importance weights with mean 1 that correct for the class-balanced sampling."""
        factors = 1 / self.weights[indices]
        return factors / factors.mean()
