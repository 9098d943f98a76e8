import math
from itertools import product

import pytest
import torch

from robustcore.config import Adda, PairLoss
from robustcore.training import losses
from robustcore.training.adda import AddaLoss

BALANCED = PairLoss(weight=1, margin=5, reduction="balanced")


def test_the_pair_loss_by_hand():
    # On a line: 0 and 1 of one class, 3 of another. Same: 1. Others: (5 - 3)^2 = 4 and (5 - 2)^2 = 9.
    features, labels = torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, 0, 1])
    assert losses.batch_pair_loss(features, labels, BALANCED) == pytest.approx((1 + 6.5) / 2)
    assert losses.batch_pair_loss(features, labels, BALANCED.copy_with(reduction="mean", weight=0.3)) == pytest.approx(
        1.4
    )


def test_the_pair_loss_against_a_loop_from_equation_2():
    torch.manual_seed(0)
    features, labels = torch.randn(9, 8) * 1.3, torch.randint(3, (9,))
    terms = [
        distance**2 if labels[i] == labels[j] else max(0, 5 - distance) ** 2
        for i, j in product(range(9), repeat=2)
        if i != j and (distance := math.dist(features[i].tolist(), features[j].tolist()))
    ]
    found = losses.batch_pair_loss(features, labels, BALANCED.copy_with(reduction="mean"))
    assert found == pytest.approx(sum(terms) / len(terms), rel=1e-5)


@pytest.mark.parametrize(("labels", "expected"), [([0, 0, 0], 0), ([0, 1, 2], 12.5)])
def test_identical_features_give_a_finite_loss_and_gradient(labels, expected):
    features = torch.ones(3, 4, requires_grad=True)
    loss = losses.batch_pair_loss(features, torch.tensor(labels), BALANCED)
    assert loss.item() == pytest.approx(expected, abs=1e-4)
    assert torch.autograd.grad(loss, features)[0].isfinite().all()


def test_a_class_without_members_keeps_its_centre():
    found = losses.compute_centroids(torch.tensor([[1.0], [3.0]]), torch.tensor([0, 0]), torch.tensor([[7.0], [9.0]]))
    assert found.tolist() == [[2], [9]]


def test_each_adda_term_trains_only_its_own_network():
    adda = AddaLoss(Adda(weight=0.5, hidden=4), feature_dim=2)
    target = torch.randn(5, 2, requires_grad=True)
    terms, weight = adda(torch.randn(5, 2), target), adda.discriminator[-1].weight
    for name, reached in (("loss/discriminator", [False, True]), ("loss/adda", [True, False])):
        gradients = torch.autograd.grad(terms[name], [target, weight], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == reached


def test_adda_by_hand_for_a_discriminator_that_always_predicts_source():
    adda = AddaLoss(Adda(weight=0.5, hidden=4), feature_dim=2)
    adda.discriminator[-1].weight.data.zero_()
    adda.discriminator[-1].bias.data.fill_(math.log(3))  # source, with probability 3/4
    terms = adda(torch.randn(5, 2), torch.randn(5, 2))
    assert terms["loss/discriminator"].item() == pytest.approx(-(math.log(0.75) + math.log(0.25)) / 2)
    assert terms["loss/adda"].item() == pytest.approx(-0.5 * math.log(0.75))
