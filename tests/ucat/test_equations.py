import math

import pytest
import torch
from sklearn.cluster import KMeans

from robustcore.config import PairLoss
from ucat import quapl, srdc
from ucat.config import Srdc
from ucat.sal import BalancedSampler, sal_loss
from ucat.target import kl_loss

PAIRS = PairLoss(weight=1, margin=5, reduction="mean")


def make_binary_probabilities(confidences):
    return torch.tensor([[value, 1 - value] for value in confidences])


def test_quapl_equals_precomputed_values():
    # Class 0, ten bins: 0.55 is misclassified, and 0.85 and two of 0.95 are correct.
    probabilities, labels = make_binary_probabilities([0.55, 0.85, 0.95, 0.95]), torch.tensor([1, 0, 0, 0])
    quality, quantity = quapl.compute_quality_and_quantity(probabilities, labels, 10)
    assert (quality * quantity)[0].tolist() == pytest.approx([1.8 / 3] * 6 + [0.75 * 0.9] * 3 + [0.5 * 0.95])
    # 0.6, 0.7 and 0.8 tie. Class 1 is never predicted.
    assert quapl.select_thresholds(probabilities, labels, 10).tolist() == pytest.approx([0.8, 0.9])


def test_quapl_equals_a_loop_over_equation_5():
    torch.manual_seed(0)
    probabilities = (3 * torch.randn(300, 3)).softmax(1)
    labels = torch.multinomial(probabilities, 1)[:, 0]
    scores = torch.zeros(3, 20, dtype=torch.double)
    for c in range(3):
        members = [
            (p[c].item(), y == c) for p, y in zip(probabilities, labels.tolist(), strict=True) if p.argmax() == c
        ]
        for level in range(20):
            terms = []
            for i in range(level + 1, 21):
                if subset := [(p, is_correct) for p, is_correct in members if (i - 1) / 20 < p <= i / 20]:
                    confidence, accuracy = (sum(values) / len(subset) for values in zip(*subset, strict=True))
                    terms.append(accuracy * (1 - abs(accuracy - confidence)))
            scores[c, level] = sum(p > level / 20 for p, _ in members) / len(members) * sum(terms) / len(terms)
    quality, quantity = quapl.compute_quality_and_quantity(probabilities, labels, 20)
    assert torch.allclose(quality * quantity, scores, atol=1e-6)


def test_a_label_is_valid_only_above_the_threshold_of_its_class():
    labels, valid = quapl.apply_thresholds(make_binary_probabilities([0.75, 0.8, 0.3, 1.0]), torch.tensor([0.75, 0.6]))
    assert (labels.tolist(), valid.tolist()) == ([0, 0, 1, 0], [False, True, True, True])


def test_sal_equals_a_precomputed_value():
    # One valid image of class 0, clean at 1 and adversarial at 2; anchors at 0 (class 0) and 4 (class 1).
    clean, adversarial = torch.tensor([[1.0], [50.0]]), torch.tensor([[2.0], [60.0]])
    anchors, classes = torch.tensor([[0.0], [4.0]]), torch.tensor([0, 1])
    loss = sal_loss(clean, adversarial, classes, torch.tensor([True, False]), anchors, classes, PAIRS)
    assert loss == pytest.approx((1 + 2**2) / 2 + (2**2 + 3**2) / 2)


def test_sal_without_a_valid_label_is_zero_with_a_zero_gradient():
    features, labels = torch.ones(2, 3, requires_grad=True), torch.tensor([0, 1])
    loss = sal_loss(features, features, labels, torch.tensor([False, False]), torch.ones(2, 3), labels, PAIRS)
    assert loss == 0
    assert not torch.autograd.grad(loss, features)[0].any()


def test_anchors_are_balanced_over_the_classes():
    labels = torch.tensor([2] * 50 + [0] * 2 + [1] * 9)
    torch.manual_seed(0)
    sampler = BalancedSampler(labels, batch_size=10)
    assert labels[sampler.draw()].bincount().tolist() == [4, 4, 4]
    assert len(torch.cat([sampler.draw() for _ in range(200)]).unique()) == 61


def test_kl_loss_has_the_expected_value_and_a_gradient_for_both_arguments():
    clean, adversarial = (
        make_binary_probabilities([0.5]).log().requires_grad_(),
        make_binary_probabilities([0.25]).log().requires_grad_(),
    )
    loss = kl_loss(clean, adversarial)
    assert loss.item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    assert all(gradient.any() for gradient in torch.autograd.grad(loss, [clean, adversarial]))


@pytest.mark.parametrize("kmeans_weight", [0, 0.5, 1])
def test_the_clustering_loss_and_its_gradient_through_q(kmeans_weight):
    torch.manual_seed(0)
    logits, assigned = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 2, 2, 1, 0])
    p = logits.softmax(1)
    q = p / p.sum(0).sqrt()
    q = kmeans_weight * torch.eye(3)[assigned] + (1 - kmeans_weight) * q / q.sum(1, keepdim=True)
    expected, actual = -(q * p.log()).sum(1).mean(), srdc.clustering_loss(logits, assigned, kmeans_weight)
    assert actual.item() == pytest.approx(expected.item())
    assert torch.allclose(*(torch.autograd.grad(loss, logits)[0] for loss in (expected, actual)), atol=1e-6)


def test_large_logits_give_finite_losses_and_gradients():
    logits = torch.tensor([[200.0, -200.0], [200.0, -200.0]], requires_grad=True)
    loss = srdc.clustering_loss(logits, torch.tensor([0, 1]), 0.5) + kl_loss(logits, -logits)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_similarity_and_ramp_equal_precomputed_values():
    assert srdc.compute_similarity(torch.tensor([[0.0, 0.0]]), torch.tensor([[0.0, 0.0], [1.0, 2.0]]))[
        0
    ].tolist() == pytest.approx([1, 1 / 6])
    assert [srdc.compute_ramp(0), srdc.compute_ramp(0.1)] == pytest.approx([0, 0.462117])


def test_kmeans_agrees_with_scikit_learn_and_keeps_the_centre_of_an_empty_cluster():
    torch.manual_seed(0)
    features = torch.randn(100, 2)
    _, centres = srdc.run_kmeans(features, torch.cat([features[:3], torch.tensor([[99.0, 99.0]])]), 5)
    expected = KMeans(3, init=features[:3].numpy(), max_iter=5, tol=0).fit(features.numpy()).cluster_centers_
    assert torch.allclose(centres[:3], torch.from_numpy(expected), atol=1e-5)
    assert centres[3].tolist() == [99, 99]


@pytest.mark.parametrize(
    ("normalize", "expected"), [(False, math.log(1 + math.exp(1 / 6 - 1))), (True, math.log(7 / 6))]
)
def test_the_centre_loss_applies_a_softmax_or_divides_by_the_sum(normalize, expected):
    config = Srdc(kmeans_rounds=1, centres_from="both", kmeans_share=0, normalize_similarity=normalize)
    loss, features, labels = srdc.SrdcLoss(config, 2, 2, 1), torch.zeros(1, 2), torch.tensor([0])
    loss.centres.data[1] = torch.tensor([1.0, 2.0])  # The similarities are 1 and 1/6.
    losses = loss.compute_centre_losses(features, labels, features, labels, ramp=1, kmeans_weight=1)
    assert [value.item() for value in losses.values()] == pytest.approx([expected] * 2)
