"""Mix a user's labelled target images into batches of pseudo-labelled ones."""

import math

import torch
from torch import Tensor

from robustcore.config import Augmentation
from robustcore.data.images import LabelledDataset
from robustcore.runtime.devices import to_device

_OVERSAMPLING = 3  # How many times as often a labelled image is drawn as an unlabelled one.
_MAX_BATCH_FRACTION = 0.25


def sample_labelled_batch(
    labelled: LabelledDataset, unlabelled_count: int, batch_size: int, augmentation: Augmentation
) -> tuple[Tensor, Tensor]:
    """Return the images and labels of the labelled part of a batch, on the device of `labelled.labels`."""
    fraction = min(_MAX_BATCH_FRACTION, _OVERSAMPLING * len(labelled) / unlabelled_count)
    rows, device = torch.randint(len(labelled), (math.ceil(fraction * batch_size),)), labelled.labels.device
    return labelled.images.batch(rows, device, augmentation), labelled.labels[to_device(rows, device)]
