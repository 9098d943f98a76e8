"""The teacher for photos: frozen pretrained encoders, and a linear head that holds one prototype for each class.

The encoders are not trained. The `compute_*` functions take [N, D] features of unit norm.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from robustcore.data.images import ImageDataset, LabelledDataset
from robustcore.evaluation.agreement import compute_kappa
from robustcore.models.classifier import Classifier, build_classifier
from robustcore.models.composite import create_clip
from robustcore.models.frozen import FrozenView
from robustcore.runtime import devices
from robustcore.training.method import RunContext
from robustmethods.tuned.assignment import assign_labels, estimate_evenness
from robustmethods.tuned.config import MAX_PROTOTYPE_IMAGES, PrototypeConfig
from robustmethods.tuned.neighbours import (
    find_mutual_neighbours,
    find_nearest_neighbours,
    run_spherical_kmeans,
    spread_labels,
)

_PROTOTYPE_SCALE = 30  # Converts the cosine with a class's prototype to a logit.
_NAME_SCALE = 100  # Converts the cosine with a class name's embedding to a logit.
_MIN_NAME_KAPPA = 0.25  # Class names are used only if their predictions agree at least this well with the labels.
_MAX_SOURCE_IMAGES_PER_CLASS = 25
_REFINEMENT_ITERATIONS = 6
_EVEN_PRIOR_DISCOUNT = 0.5  # The fraction by which the source head's weight is reduced on an even target.
_KMEANS_ANCHOR_WEIGHT = 10  # The weight of a class's initial mean, in images.
_LABELLED_STEPS, _LABELLED_LEARNING_RATE = 200, 4
_LABELLED_MARGIN = 5  # The logit margin that a labelled image is fitted to, so that similar images follow it.
_MIN_PROPAGATED_PROBABILITY = 0.25  # An image that receives this much from labelled neighbours takes their label.
_PROMPTS = ("a photo of a {}.", "a picture of a {}.", "a drawing of a {}.", "a close-up photo of the {}.")


def build_source_model(config: PrototypeConfig, run: RunContext, data: LabelledDataset) -> Classifier:
    data = data.select(select_source_rows(data.labels).cpu())
    model, names = build_encoder(config, data.classes, data.images.pixels.shape[1])
    features = _embed_images(model, config, run, data.images)[0]
    head = compute_source_head(F.normalize(features, dim=1), data.labels, names.to(run.device))
    return _set_head(model, head, features)


def build_teacher(
    config: PrototypeConfig,
    run: RunContext,
    source: Classifier,
    target: ImageDataset,
    as_given: ImageDataset | None = None,
    labelled: LabelledDataset | None = None,
) -> Classifier:
    """`as_given` is the target as a user's source model reads it. That model only supplies the initial logits."""
    target, model = target.sample(MAX_PROTOTYPE_IMAGES), source
    if as_given is not None:
        model, names = build_encoder(config, source.architecture.classes, target.pixels.shape[1])
    features, logits = _embed_images(model, config, run, target)
    directions, prior = F.normalize(features, dim=1), None
    if as_given is None:
        prior = model.head.weight.detach() * features.norm(dim=1).mean()  # Inverts the scaling in _set_head.
    else:
        logits = _embed_images(source, config, run, as_given.sample(MAX_PROTOTYPE_IMAGES))[1]
        logits = add_name_logits(directions, logits, names.to(run.device))
    known = labelled and (F.normalize(_embed_images(model, config, run, labelled.images)[0], dim=1), labelled.labels)
    return _set_head(model, compute_target_head(config, directions, logits, prior, known or None), features)


def build_encoder(config: PrototypeConfig, classes: tuple[str, ...], resize: int) -> tuple[Classifier, Tensor]:
    """Return the pretrained model, and the [K, D] embeddings of the class names, which are 0 without CLIP."""
    network = config.network
    model = build_classifier(network.backbone, network.weights, "linear", classes, resize, network.size)
    if not config.clip:
        return model, torch.zeros(len(classes), model.feature_dim)
    clip = create_clip(config.clip.model, config.clip.weights)
    names = _embed_class_names(clip, config.clip.model, classes)
    ensemble = Classifier(model.architecture.copy_with(clip=config.clip.model), model.backbone, clip)
    return ensemble, F.pad(names, (model.feature_dim, 0))


def select_source_rows(labels: Tensor) -> Tensor:
    """Return the indices of the source images from which the prototypes are computed."""
    return torch.cat([(labels == label).nonzero()[:_MAX_SOURCE_IMAGES_PER_CLASS, 0] for label in labels.unique()])


def compute_source_head(directions: Tensor, labels: Tensor, names: Tensor) -> Tensor:
    """Return [K, D] weights: each class's mean direction, plus its name's embedding if the names predict `labels`."""
    prototypes = _compute_prototypes(directions, labels, len(names))
    return _PROTOTYPE_SCALE * prototypes + _compute_name_head(directions, labels, names)


def add_name_logits(directions: Tensor, logits: Tensor, names: Tensor) -> Tensor:
    """Combine a source model's logits with those of the class names, if the names predict that model's labels."""
    log_probabilities = torch.lerp(logits.softmax(dim=1), logits.new_tensor(1 / len(names)), 0.1).log()
    return log_probabilities + directions @ _compute_name_head(directions, logits.argmax(dim=1), names).T


def compute_target_head(
    config: PrototypeConfig,
    directions: Tensor,
    logits: Tensor,
    prior: Tensor | None = None,
    known: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return [K, D] weights fitted to the target, whose initial predictions are `logits`.

    `prior` is the source model's head, to which the target's class means are added. Without it, k-means fits the head.
    `known` holds the directions and labels of labelled target images.
    """
    class_count, evenness = logits.shape[1], estimate_evenness(logits)
    known_directions, known_labels = known or (directions[:0], logits[:0].argmax(dim=1))
    known_count, known_probabilities = len(known_labels), F.one_hot(known_labels, class_count).float()
    directions = torch.cat([known_directions, directions])
    neighbours = find_mutual_neighbours(directions, config.neighbours)
    # Label spreading must not change the known labels.
    neighbours[:known_count] = torch.arange(known_count, device=logits.device)[:, None]
    if prior is None:
        labels = spread_labels(torch.cat([known_probabilities, logits.softmax(dim=1)]), neighbours).argmax(dim=1)
        anchors = _compute_prototypes(directions, labels, class_count).index_add(0, known_labels, known_directions)
        return _PROTOTYPE_SCALE * run_spherical_kmeans(directions, labels, _KMEANS_ANCHOR_WEIGHT * anchors)

    given_labels = _propagate_known_labels(directions, known_probabilities, config.neighbours) if known else None
    # The prior stays in the head and in the means, so that an absent class cannot drift into a large one.
    head, anchors = prior, config.prior_images * F.normalize(prior, dim=1)
    for _ in range(_REFINEMENT_ITERATIONS):
        labels = assign_labels(spread_labels(directions @ head.T, neighbours), evenness)
        if given_labels is not None:
            labels = torch.where(given_labels >= 0, given_labels, labels)
        means = F.normalize(anchors.index_add(0, labels, directions), dim=1)
        head = (1 - _EVEN_PRIOR_DISCOUNT * evenness) * prior + _PROTOTYPE_SCALE * means
    if given_labels is None:
        return head
    groups = (given_labels >= 0).long()  # Pseudo-labels, propagated labels and known labels have equal total weights.
    groups[:known_count] = 2
    return _fit_head(head, directions, labels, 1 / torch.bincount(groups)[groups])


def _propagate_known_labels(directions: Tensor, probabilities: Tensor, neighbour_count: int) -> Tensor:
    """Return the [N] labels of the first rows, whose `probabilities` are known, and of the rows near them, else -1.

    Neighbours need not be mutual here, so that the outliers of a corrected cluster follow it.
    """
    neighbours, known_count = find_nearest_neighbours(directions, neighbour_count), len(probabilities)
    neighbours[:known_count] = torch.arange(known_count, device=directions.device)[:, None]
    received, labels = spread_labels(F.pad(probabilities, (0, 0, 0, len(directions) - known_count)), neighbours).max(1)
    return torch.where(received >= _MIN_PROPAGATED_PROBABILITY, labels, -1)


def _fit_head(head: Tensor, directions: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Reduce the weighted cross-entropy. Updates are orthogonal to the mean direction, so no mean logit changes."""
    targets, mean = F.one_hot(labels, len(head)), F.normalize(directions.mean(dim=0), dim=0)
    projected = weights[:, None] * (directions - torch.outer(directions @ mean, mean))
    for _ in range(_LABELLED_STEPS):
        errors = targets - (directions @ head.T - _LABELLED_MARGIN * targets).softmax(dim=1)
        head = head + _LABELLED_LEARNING_RATE * errors.T @ projected
    return head


def _compute_name_head(directions: Tensor, labels: Tensor, names: Tensor) -> Tensor:
    is_informative = compute_kappa((directions @ names.T).argmax(dim=1).tolist(), labels.tolist()) >= _MIN_NAME_KAPPA
    return _NAME_SCALE * is_informative * names


def _compute_prototypes(directions: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the [K, D] mean directions of the classes, which are 0 for a class without images."""
    return F.normalize(directions.new_zeros(class_count, directions.shape[1]).index_add_(0, labels, directions), dim=1)


@torch.no_grad()
def _embed_class_names(clip: Any, model_name: str, classes: tuple[str, ...]) -> Tensor:
    import open_clip

    tokenize, embeddings = open_clip.get_tokenizer(model_name), []
    for name in classes:
        tokens = tokenize([prompt.format(re.sub(r"[_-]+", " ", name)) for prompt in _PROMPTS])
        embeddings.append(clip.encode_text(tokens, normalize=True).mean(dim=0))
    return F.normalize(torch.stack(embeddings), dim=1)


def _embed_images(
    model: Classifier, config: PrototypeConfig, run: RunContext, images: ImageDataset
) -> tuple[Tensor, Tensor]:
    return FrozenView(model.to(run.device), devices.get_training_dtype(config.precision, run.device)).embed_all(images)


@torch.no_grad()
def _set_head(model: Classifier, weights: Tensor, features: Tensor) -> Classifier:
    """Install `weights`, which are for unit-norm features, in a model whose features are like `features`."""
    model.head.weight.copy_(weights / features.norm(dim=1).mean().clamp_min(1e-12))
    model.head.bias.zero_()
    return model
