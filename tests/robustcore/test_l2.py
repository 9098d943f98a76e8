"""The L2 threat in the attack loop and in AutoAttack."""

import pytest
import torch
import torchattacks
from pyautoattack import AutoAttack
from pydantic import ValidationError
from torch import nn

from robustcore.attacks import pgd
from robustcore.attacks.norms import L2Ball
from robustcore.config import Attack, Threat
from robustcore.evaluation.evaluator import Evaluator
from robustcore.training.method import Method
from tests.robustcore.test_attacks import compute_accuracy, load_images_and_labels, measure_robust_accuracy
from tests.support import RUN, make_dataset, make_random_dataset, make_schedule, make_small_model

THREAT = Threat(norm="l2", eps=2, step_size=0.5)


def test_only_an_l2_epsilon_may_exceed_1_and_only_l2_is_serialised():
    assert THREAT.model_dump() == {"norm": "l2", "eps": 2, "step_size": 0.5}
    assert Threat(norm="linf", eps=0.5, step_size=0.1).model_dump() == {"eps": 0.5, "step_size": 0.1}
    with pytest.raises(ValidationError, match="2/255"):
        Threat(eps=2, step_size=0.5)


@pytest.mark.parametrize("name", ["pgd", "bim", "cw", "kl"])
def test_training_attack_stays_in_the_ball(name):
    method = Method(make_small_model(), make_schedule(), RUN, None)
    images, labels = load_images_and_labels(make_random_dataset(8))
    attack = Attack(norm="l2", eps=2, step_size=1.5, steps=3, name="pgd" if name == "kl" else name)
    labels = None if name == "kl" else labels

    adversarial = method.attack(images, labels, attack)

    assert L2Ball.compute_norm(adversarial - images).flatten().tolist() == pytest.approx([2] * 8, abs=1e-4)
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert torch.equal(method.attack(images, labels, attack.copy_with(eps=0.0)), images)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_attack_on_a_linear_model_finds_the_analytic_optimum(scale):
    weight = scale * torch.tensor([[3.0, -4.0, 5.0], [0.0, 0.0, 0.0]])
    images = torch.tensor([0.5, 0.5, 0.0]).view(1, 3, 1, 1)  # The third value cannot decrease.
    attack = Attack(norm="l2", eps=0.25, step_size=0.1, steps=5, name="bim")
    adversarial = pgd.run_labelled_attack(lambda x: x.flatten(1) @ weight.T, images, torch.tensor([0]), attack)
    assert adversarial.flatten().tolist() == pytest.approx([0.35, 0.7, 0.0])


def test_zero_and_nan_gradients_give_no_move():
    gradient = torch.tensor([0, torch.nan]).view(2, 1, 1, 1).repeat(1, 3, 2, 2)
    assert not L2Ball.compute_direction(gradient).any()


def test_pgd_is_as_strong_as_torchattacks(trained, printed):
    data = printed.sample(100)
    images, labels = load_images_and_labels(data)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Unflatten(1, images.shape[1:]), trained).eval()  # Contiguous gradients.
    adversarial = torchattacks.PGDL2(model, THREAT.eps, THREAT.step_size, 20)(images, labels)
    expected = compute_accuracy(trained, adversarial, labels)
    assert expected - 20 < measure_robust_accuracy(trained, data, "pgd-20", THREAT) <= expected
    assert 20 < expected < compute_accuracy(trained, images, labels) - 10


def test_apgd_is_as_strong_as_pyautoattack(trained, printed):
    data, threat = printed.sample(3), THREAT.copy_with(eps=2.5)
    images, labels = load_images_and_labels(data)
    suite = AutoAttack(trained, norm="L2", eps=threat.eps, seed=0, version="standard", device="cpu")
    suite.attacks_to_run = ["apgd-ce", "apgd-t"]
    expected = compute_accuracy(trained, suite.run_standard_evaluation(images, labels)[0], labels)
    assert measure_robust_accuracy(trained, data, "apgd", threat) == pytest.approx(expected)


@pytest.mark.parametrize("attack", ["pgd-20", "cw-20", "fab-20", "autoattack"])
def test_verdicts_on_a_linear_model_equal_the_distance_to_the_boundary(attack):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(108, 2)).eval().requires_grad_(False)
    pixels = make_random_dataset(8, size=6).images.pixels // 2 + 64  # No perturbation is clipped.
    logits = model(load_images_and_labels(make_dataset(pixels, [0] * 8, 2))[0])
    distances = logits.diff().abs().flatten() / model[1].weight.diff(dim=0).norm()
    eps = float(distances.sort().values[3:5].mean())
    evaluator = Evaluator(model, make_dataset(pixels, logits.argmax(1), 2), RUN)
    actual = evaluator.find_robust(attack, Threat(norm="l2", eps=eps, step_size=eps / 2), evaluator.find_correct())
    assert actual.tolist() == (distances > eps).tolist()
