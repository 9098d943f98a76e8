"""The row `certified`."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from reproduce.experiment import Experiment
from reproduce.jobs.plan import Plan
from reproduce.jobs.store import Store
from reproduce.settings.params import Params
from robustcore.attacks.bounds import compute_worst_case_logits
from robustcore.config import Threat
from robustcore.data.paths import DataPaths
from robustcore.evaluation.certificates import certify_images
from robustcore.evaluation.evaluator import Evaluator
from robustcore.training.method import Method
from robustcore.training.step import StepRunner
from robustmethods.certified.student import CertifiedStudent
from tests.methods import build_method
from tests.support import CPU, RUN, make_dataset, make_random_dataset, make_small_model

WORKDIR = Path("/nonexistent")


def plan_row(row, *assignments, profile="demo", task="embedded/Hand:Print", is_strict=False):
    params, plan = Params(None, list(assignments)), Plan(Store(WORKDIR))
    return Experiment("ucat", profile, params, DataPaths(WORKDIR), plan, is_strict).add_model(task, row, 0)


@pytest.mark.parametrize(("task", "size"), [("digits/U:M", 28), ("office31/A:W", 48)])
def test_row_shares_the_teacher_of_tuned(task, size):
    certified, tuned = (plan_row(row, profile="quick", task=task).job for row in ("certified", "tuned"))
    assert {role: job.key for role, job in certified.parents.items()} == {"teacher": tuned.parents["teacher"].key}
    assert dict(certified.spec.network) == {"backbone": "clampnet", "weights": "none", "size": size}


def test_row_uses_the_network_and_budget_of_a_strict_protocol():
    model = plan_row("certified", profile="quick", task="digits/U:M", is_strict=True)
    assert model.protocol.list_departures(model.job.spec) == []


def test_loss_is_the_cross_entropy_of_the_bounds_at_the_scheduled_epsilon():
    spec = plan_row("certified", "certified={epochs: 1, steps_per_epoch: 10, batch_size: 4, warmup: 0.4}").job.spec
    method = build_method(spec, CPU).train()
    batches = [method.load_batch(step) for step in (0, 3, 9)]
    assert [float(batch["eps"]) for batch in batches] == pytest.approx([0.11 / 16, 0.11, 0.11])
    images, labels = batches[1]["images"], batches[1]["labels"]
    _, bounds = compute_worst_case_logits(method.model, images, labels, 0.11)
    actual = method.compute_losses(batches[1], None)
    torch.testing.assert_close(actual["bounds/cross_entropy"], bounds.logsumexp(dim=1).mean())
    torch.testing.assert_close(actual["loss/clean"], 0.2 * F.cross_entropy(method.model(images), labels))
    assert actual["bounds/cross_entropy"] > actual["loss/worst_case"].item() == pytest.approx(math.log(10))


def build_student(*assignments):
    spec = plan_row("certified", "certified={backbone: clampnet, batch_size: 4}", *assignments).job.spec
    torch.manual_seed(0)
    return build_method(spec, CPU)


@pytest.mark.parametrize(("eps", "margin"), [(0.03, 0.04), (0.3, 0.4), (0.4, 0.45)])
def test_bounds_of_a_black_and_white_image_are_exact_within_the_clamp_margin(eps, margin):
    model = build_student(f"ucat.attack.eps={eps}").model.eval()
    assert model.architecture.std == pytest.approx([0.5 - margin] * 3)
    images, labels = torch.rand(2, 3, 20, 20).round(), torch.zeros(2, dtype=torch.long)
    logits, bounds = compute_worst_case_logits(model, images, labels, eps)
    torch.testing.assert_close(bounds, logits - logits[:, :1])
    assert (compute_worst_case_logits(model, images, labels, margin + 0.02)[1] > bounds)[:, 1:].all()


def test_weights_start_sparse_and_step_by_the_square_root_of_their_magnitude():
    method, reference = build_student(), build_student()
    initial_values = {name: value.detach().clone() for name, value in method.named_parameters()}
    batch = method.load_batch(50)
    for student, update in ((method, CertifiedStudent.update), (reference, Method.update)):
        (optimizer,) = student.train().build_optimizers()
        optimizer.set_progress(0.1)
        update(student, batch, None, [optimizer])
    for name, initial in initial_values.items():
        expected_step = reference.get_parameter(name) - initial
        assert expected_step.any()
        if "backbone" in name and initial.ndim > 1:
            assert (initial.flatten(1).count_nonzero(dim=1) == 8).all()
            expected_step = expected_step * (initial.abs() / 0.2 + 0.05**2).sqrt()
        torch.testing.assert_close(method.get_parameter(name), initial + expected_step)


def test_steps_update_every_convolution_of_a_resnet():
    method = build_student("certified.backbone=resnet10t")
    weights = [parameter for parameter in method.model.parameters() if parameter.ndim == 4]
    zero_masks = [weight == 0 for weight in weights]  # Only a gradient can move these, and weight decay cannot.
    runner = StepRunner(method)
    for step in range(2):  # The last BatchNorm of each residual branch starts at 0, and blocks the first gradient.
        assert runner.run(step)["loss/total"].isfinite()
    assert all(weight[mask].any() for weight, mask in zip(weights, zero_masks, strict=True))


def test_training_gives_certificates_that_no_attack_breaks():
    settings = "certified={backbone: lenet, epochs: 1, steps_per_epoch: 120, batch_size: 8, learning_rate: 0.02}"
    config, labels = plan_row("certified", settings).job.spec.config, torch.arange(16) % 2
    pixels = make_random_dataset(16).images.pixels // 8 + 224 * labels.byte().view(-1, 1, 1, 1).numpy()
    data = make_dataset(pixels, labels, 2)  # Dark and bright noise.
    method = CertifiedStudent(config, RUN, data.images, make_small_model(2).eval(), data.images)
    method.labels = labels
    assert not certify_images(Evaluator(method.model, data, RUN), 0.1).any()
    runner = StepRunner(method)
    for step in range(method.schedule.steps):
        runner.run(step)
    evaluator = Evaluator(method.model, data, RUN)
    assert certify_images(evaluator, 0.1).all()
    assert evaluator.find_robust("pgd-10", Threat(eps=0.1, step_size=0.03), evaluator.find_correct()).all()
