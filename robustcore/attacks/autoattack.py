"""APGD, FAB, Square and AutoAttack from pyautoattack, for any number of classes."""

import logging
from typing import Any

import torch
from torch import Tensor

from robustcore.attacks.norms import BALLS
from robustcore.attacks.pgd import Model
from robustcore.config import NORM_NAMES, Threat

_MAX_TARGET_CLASSES = 9

# pyautoattack's own checks assume 10 classes and warn on each batch. robustcore.evaluation.masking replaces them.
logging.getLogger("auto-attack").setLevel(logging.ERROR)


def list_components(family: str, class_count: int) -> list[str]:
    """Return the attacks of `family`. Each one runs on the images that the previous ones left robust."""
    # The targeted DLR loss needs 4 classes, and the untargeted one 3.
    apgd = ["apgd-ce", *(["apgd-t"] if class_count >= 4 else ["apgd-dlr"] if class_count == 3 else [])]
    return {"apgd": apgd, "autoattack": [*apgd, "fab-t", "square"]}.get(family, [family])


def run_component(
    name: str,
    model: Model,
    images: Tensor,
    labels: Tensor,
    class_count: int,
    iteration_count: int,
    threat: Threat,
    seed: int,
) -> Tensor:
    """Return the adversarial images of one component. `iteration_count` applies to FAB alone."""
    from pyautoattack import AutoAttack

    norm = NORM_NAMES[threat.norm]
    suite: Any = AutoAttack(model, eps=threat.eps, norm=norm, seed=seed, version="standard", device=images.device)
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(_MAX_TARGET_CLASSES, class_count - 1)
    suite.apgd.loss = "dlr" if name == "apgd-dlr" else "ce"
    suite.fab.n_iter, suite.fab.targeted = iteration_count, name == "fab-t"
    component = suite.apgd_targeted if name == "apgd-t" else getattr(suite, name.partition("-")[0])
    # The component reseeds the global random streams.
    with torch.random.fork_rng(devices=[images.device] if images.is_cuda else []), torch.no_grad():
        adversarial = component.perturb(images.contiguous(), labels)
    return BALLS[threat.norm].build(images, threat.eps).project(adversarial.detach())


def run_targeted_fab(
    model: Model, images: Tensor, labels: Tensor, targets: Tensor, iteration_count: int, threat: Threat, seed: int
) -> Tensor:
    """Run FAB towards assigned targets. FAB selects targets by rank, so it receives only the two relevant logits."""
    adversarial = images.clone()
    for pair in torch.stack([labels, targets], dim=1).unique(dim=0):
        rows = (labels == pair[0]) & (targets == pair[1])
        pair_model = lambda images, pair=pair: model(images)[:, pair]  # noqa: E731
        zeros = torch.zeros_like(labels[rows])
        adversarial[rows] = run_component("fab-t", pair_model, images[rows], zeros, 2, iteration_count, threat, seed)
    return adversarial
