"""The job of every t-SNE panel: project a model's clean and adversarial features to two dimensions."""

from typing import Any

import torch
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from reproduce.figures.config import ProjectionConfig
from robustcore.attacks import pgd
from robustcore.data.images import LabelledDataset
from robustcore.evaluation.evaluator import Evaluator
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.training.method import RunContext

_PCA_COMPONENTS = 50


def project(
    config: ProjectionConfig,
    run: RunContext,
    model: Classifier,
    attacked: LabelledDataset,
    other: LabelledDataset | None = None,
) -> dict[str, Any]:
    """Return one joint projection of the groups `clean`, `adversarial` and `other`, so that they can be overlaid."""
    view = FrozenView(model.to(run.device))
    data = _select_images(attacked, config)
    evaluator = Evaluator(view, data, run)
    with torch.no_grad():
        batches = evaluator.iterate_batches(torch.ones(len(data), dtype=torch.bool))
        # Unlike evaluation, this runs all attack iterations without early stopping.
        adversarial = [view.embed(pgd.run_labelled_attack(view, x, y, config.attack))[0] for _, x, y in batches]
    groups = {
        "clean": (view.embed_all(data.images)[0], data.labels),
        "adversarial": (torch.cat(adversarial), data.labels),
    }
    if other:
        data = _select_images(other, config)
        groups["other"] = (view.embed_all(data.images)[0], data.labels)
    features = torch.cat([features for features, _ in groups.values()]).cpu().numpy()
    reduced = PCA(min(_PCA_COMPONENTS, *features.shape), random_state=0).fit_transform(features)
    points = TSNE(
        perplexity=min(30, (len(reduced) - 1) / 3), init="random", max_iter=500, random_state=0
    ).fit_transform(reduced)
    parts = torch.from_numpy(points).double().round(decimals=2).split([len(labels) for _, labels in groups.values()])
    return {
        "classes": list(attacked.classes),
        "groups": {
            name: {"points": part.tolist(), "labels": labels.tolist()}
            for (name, (_, labels)), part in zip(groups.items(), parts, strict=True)
        },
    }


def _select_images(data: LabelledDataset, config: ProjectionConfig) -> LabelledDataset:
    if config.classes:
        data = data.select(torch.isin(data.labels.cpu(), torch.tensor(config.classes)))
    return data.sample(config.images)
