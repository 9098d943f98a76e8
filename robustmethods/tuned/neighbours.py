"""Label spreading and k-means on [N, D] features of unit norm."""

import torch
from torch import Tensor
from torch.nn import functional as F

_NEIGHBOUR_WEIGHT = 0.8  # The fraction of an image's prediction that comes from its neighbours.
_SPREADING_ITERATIONS = 20
_KMEANS_ITERATIONS = 5


def find_nearest_neighbours(directions: Tensor, count: int) -> Tensor:
    """Return the indices of each row and its `count` nearest neighbours, or all rows if there are fewer."""
    count = min(count + 1, len(directions))
    return torch.cat([(part @ directions.T).topk(count).indices for part in directions.split(512)])


def find_mutual_neighbours(directions: Tensor, count: int) -> Tensor:
    """Return the [N, count] nearest neighbours. A neighbour that is not mutual is replaced by the row's own index."""
    nearest = find_nearest_neighbours(directions, count)
    own = torch.arange(len(directions), device=directions.device)[:, None]
    return torch.where((nearest[nearest] == own[..., None]).any(dim=2), nearest, own)[:, min(1, nearest.shape[1] - 1) :]


def spread_labels(scores: Tensor, neighbours: Tensor) -> Tensor:
    """Label spreading (Zhou et al., NIPS 2003) of [N, K] probabilities or logits."""
    smooth = scores
    for _ in range(_SPREADING_ITERATIONS):
        smooth = torch.lerp(scores, F.embedding_bag(neighbours, smooth, mode="mean"), _NEIGHBOUR_WEIGHT)
    return smooth


def run_spherical_kmeans(directions: Tensor, labels: Tensor, anchors: Tensor) -> Tensor:
    """Return [K, D] centres, starting from `labels`. Each class's anchor is added to the sum of its directions."""
    for _ in range(_KMEANS_ITERATIONS):
        centres = F.normalize(anchors.index_add(0, labels, directions), dim=1)
        labels = (directions @ centres.T).argmax(dim=1)
    return centres
