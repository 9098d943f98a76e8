import math
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from robustcore import load_model
from sourcefree import shot
from sourcefree.adaptation import corrupt_labels
from tests.support import TINY, have_equal_weights, run_cli


def test_entropy_and_diversity_by_hand():
    logits = torch.tensor([[0.75, 0.25], [0.25, 0.75]]).log()
    assert shot.entropy_loss(logits) == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    assert shot.diversity_loss(logits) == pytest.approx(-math.log(2))


def test_huge_logits_give_finite_losses_and_gradients():
    logits = torch.tensor([[200.0, -200.0]] * 2, requires_grad=True)
    loss = shot.entropy_loss(logits) + shot.diversity_loss(logits)
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_centroid_labels_against_scipy():
    torch.manual_seed(0)
    features = torch.randn(60, 5)
    logits = features[:, :3] + torch.randn(60, 3)
    unit = (features / features.norm(dim=1, keepdim=True)).numpy()
    first = cdist(unit, logits.softmax(1).numpy().T @ unit, "cosine").argmin(1)
    second = cdist(unit, np.stack([unit[first == c].mean(0) for c in range(3)]), "cosine").argmin(1)
    assert shot.assign_centroid_labels(features, logits).tolist() == second.tolist()
    assert (first != second).any()


def test_a_class_that_is_never_predicted_gets_no_image():
    features = torch.tensor([[1.0, 0.0], [1.0, 0.0], [-1.0, 0.1]])
    assert shot.assign_centroid_labels(features, torch.tensor([[-200.0, 200.0]] * 3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("accuracy", [0.5, 0.7, 0.9])
def test_corrupted_labels_have_the_requested_accuracy(accuracy):
    labels = torch.arange(200) % 7
    assert (corrupt_labels(labels, 7, accuracy, torch.Generator().manual_seed(0)) == labels).sum() == 200 * accuracy


def test_adaptation_needs_no_source_data_and_keeps_the_classifier(workdir, monkeypatch):
    arguments = ["table", 5, "--paper", "sourcefree", "--tasks", "Hand:Print", *TINY, "--workdir", workdir, "--json"]
    source = run_cli(*arguments, "--rows", "source-only").json["cells"][0]["models"][0]
    assert run_cli(*arguments, "--rows", "robust-source").json["trained"] == 2
    shutil.rmtree(workdir / "data" / "embedded" / "hand-20")

    table = run_cli(*arguments, "--rows", "standard-source,both,shot-robust").json

    assert table["trained"] == 5
    assert not (workdir / "data" / "embedded" / "hand-20").exists()
    before = load_model(source)
    after = load_model(next(cell for cell in table["cells"] if cell["row"] == "standard-source")["models"][0])
    assert have_equal_weights(before.head, after.head)
    assert not have_equal_weights(before.neck, after.neck)
