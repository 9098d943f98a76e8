"""The label-free scores, against values worked out by hand and against NumPy, SciPy and torchattacks."""

import math

import numpy as np
import pytest
import torch
import torchattacks
from scipy.stats import entropy

from robustcore.config import EvaluationConfig, Threat
from robustcore.evaluation import validators
from tests.support import CPU, RUN, make_dataset


def test_infomax_and_bnm_have_their_known_values():
    balanced, constant = torch.eye(2).repeat(2, 1), torch.tensor([[1.0, 0.0]] * 4)
    assert [validators.compute_infomax(each) for each in (balanced, constant)] == pytest.approx([math.log(2), 0])
    assert [validators.compute_bnm(each) for each in (balanced, constant)] == pytest.approx([2 * 2**0.5 / 4, 2 / 4])
    array = np.random.default_rng(0).dirichlet(np.ones(5), 30)
    expected = entropy(array.mean(axis=0)) - entropy(array, axis=1).mean()
    assert validators.compute_infomax(torch.tensor(array)) == pytest.approx(expected)
    assert validators.compute_bnm(torch.tensor(array)) == pytest.approx(np.linalg.norm(array, "nuc") / 30)


def test_class_ami_compares_the_predictions_with_the_clusters():
    features = torch.tensor([[0.0], [2.0], [10.0], [14.0]])
    assert validators.compute_class_ami(features, torch.tensor([7, 7, 3, 3])) == pytest.approx(1)
    # The clusters are {0, 2} and {10, 14}, so MI = 0. A random labelling has MI = H with probability 1/3, and else 0.
    expected = (0 - 1 / 3) / (1 - 1 / 3)
    assert validators.compute_class_ami(features, torch.tensor([7, 3, 7, 3])) == pytest.approx(expected)
    assert validators.compute_class_ami(features, torch.tensor([7, 7, 7, 7])) == 0


@pytest.mark.parametrize(
    ("values", "class_ends", "expected"),
    [
        ([0, 200], [100], [0, 1]),  # The mix is 90 or 110, on the first image's side of 100.
        ([0, 200], [95, 105], [0, 1]),
        ([0, 200], [85, 115], [0, 0]),  # Both mixes fall into a third class.
        ([0, 0, 200, 200], [100], [1, 1]),
        ([0, 20, 40], [100], [1, 0]),  # A model that predicts one class has no pair of different predictions.
    ],
)
def test_mixval_counts_the_mixes_that_keep_the_first_prediction(values, class_ends, expected):
    def classify(images):
        return torch.eye(3)[torch.bucketize(255 * images.mean(dim=(1, 2, 3)), torch.tensor(class_ends))]

    data = make_dataset(np.uint8(values).repeat(4 * 4 * 3).reshape(-1, 4, 4, 3), [0] * len(values), 3).images
    predictions = classify(data.batch(torch.arange(len(values)), CPU)).argmax(dim=1)
    assert validators.compute_mixval(classify, data, predictions, RUN) == expected


def test_stability_is_the_robust_accuracy_on_the_models_own_predictions(trained, printed):
    data, config = (
        printed.images.sample(80),
        EvaluationConfig(threat=Threat(eps=0.2, step_size=0.05), attacks=("bim-5",)),
    )
    result, images = validators.validate_model(config, RUN, trained, data), data.batch(torch.arange(80), CPU)
    predictions = trained(images).argmax(dim=1)
    expected = trained(torchattacks.BIM(trained, 0.2, 0.05, 5)(images, predictions)).argmax(dim=1) == predictions
    assert result["predictions"] == predictions.tolist()
    assert 8 < expected.sum() < 72
    assert (torch.tensor(result["stable"]) != expected).sum() <= 2
    assert all(validators.validate_model(EvaluationConfig(threat=None), RUN, trained, data)["stable"])
