import copy

import pytest
import torch
import torchattacks
from torch import nn
from torch.nn import functional as F

from benchmarks import libraries
from robustcore.attacks import early_stopping, objectives, pgd
from robustcore.config import Attack, EvaluationConfig, Threat
from robustcore.errors import UserError
from robustcore.evaluation import evaluator as evaluator_module
from robustcore.evaluation import search
from robustcore.evaluation.evaluator import Evaluator, draw_targets, evaluate_model
from robustcore.models.frozen import FrozenView
from robustcore.runtime import checkpoints
from robustcore.training.method import Method
from tests.support import (
    CPU,
    RUN,
    have_equal_weights,
    make_dataset,
    make_random_dataset,
    make_schedule,
    make_small_model,
)

THREAT = Threat(eps=0.1, step_size=0.04)
STRONG_THREAT = Threat(eps=0.15, step_size=0.04)  # Breaks many images even in a small sample.


def load_images_and_labels(data):
    return data.images.batch(torch.arange(len(data)), CPU).contiguous(), data.labels


def compute_accuracy(model, images, labels):
    return 100 * (model(images).argmax(1) == labels).float().mean().item()


def measure_reference_accuracy(model, data, attack, threat):
    return (
        100 * libraries.compute_robust_mask(model, *load_images_and_labels(data), attack, threat).float().mean().item()
    )


def measure_robust_accuracy(model, data, attack, threat=THREAT, targets=None, batch_size=None):
    evaluator = Evaluator(model, data, RUN, batch_size)
    return evaluator.compute_scores(evaluator.find_robust(attack, threat, evaluator.find_correct(), targets))[
        "accuracy"
    ]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["pgd", "bim", "cw", "kl"])
def test_training_attack_stays_in_the_ball_and_does_not_modify_the_model(name, precision):
    method = Method(make_small_model(), make_schedule(precision=precision), RUN, None).train()
    before = copy.deepcopy(method.model)
    images, labels = load_images_and_labels(make_random_dataset(8))
    attack = Attack(eps=0.1, step_size=0.07, steps=3, name="pgd" if name == "kl" else name)
    labels = None if name == "kl" else labels

    adversarial = method.attack(images, labels, attack)

    assert adversarial.dtype == torch.float32
    assert (adversarial - images).abs().max() == pytest.approx(0.1, abs=1e-6)
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert torch.equal(method.attack(images, labels, attack.copy_with(eps=0.0)), images)
    assert all(module.training for module in method.model.modules())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in method.model.parameters())
    assert have_equal_weights(method.model, before)


@pytest.mark.parametrize("name", ["pgd-3", "bim-3", "cw-3", "fab-3", "apgd"])
def test_evaluation_attack_stays_in_the_ball(name, trained, printed):
    evaluator = Evaluator(FrozenView(trained), printed.sample(4), RUN)
    (batch,) = evaluator.iterate_batches(torch.ones(4, dtype=torch.bool))
    adversarial = evaluator.attack_batch(name, Threat(eps=0.4, step_size=0.2), *batch)
    assert 0 < (adversarial - batch[1]).abs().max() <= 0.4 + 1e-6
    assert 0 <= adversarial.min() <= adversarial.max() <= 1


def test_attack_on_a_linear_model_finds_the_analytic_optimum():
    weight = torch.tensor([[1.0, -2.0, 0.5], [0.0, 0.0, 0.0]])
    images = torch.tensor([0.5, 0.5, 0.02]).view(1, 3, 1, 1)
    adversarial = pgd.run_labelled_attack(
        lambda x: x.flatten(1) @ weight.T, images, torch.tensor([0]), Attack(eps=0.1, step_size=0.05, steps=5)
    )
    assert adversarial.flatten().tolist() == pytest.approx([0.4, 0.6, 0.0])


def test_log_odds_gradient_has_the_direction_of_the_cross_entropy_gradient():
    logits = torch.randn(20, 7, generator=torch.Generator().manual_seed(0)).requires_grad_()
    labels = torch.arange(20) % 7
    actual = objectives.differentiate_log_odds(logits.detach(), F.one_hot(labels).float())
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, labels), logits)
    assert torch.allclose(F.normalize(actual), F.normalize(expected), atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kl_attack_increases_the_divergence_more_than_random_noise(trained, printed, precision):
    images, _ = load_images_and_labels(printed.sample(32))
    torch.manual_seed(0)
    adversarial = Method(trained, make_schedule(precision=precision), RUN, None).attack(
        images, None, Attack(**dict(THREAT), steps=5)
    )
    noisy = (images + 0.1 * torch.randn_like(images).sign()).clamp(0, 1)
    clean = trained(images).softmax(1)
    attack_divergence, noise_divergence = (
        F.kl_div(trained(x).log_softmax(1), clean, reduction="batchmean") for x in (adversarial, noisy)
    )
    assert attack_divergence > 5 * noise_divergence


def test_table_accuracy_is_at_most_that_under_torchattacks(demo, trained, printed):
    reported = next(cell["mean"] for cell in demo[1]["cells"] if cell["metric"] == "robust")
    assert 30 < reported <= measure_reference_accuracy(trained, printed, "pgd-20", THREAT) + 1


@pytest.mark.parametrize(("name", "image_count"), [("bim-20", 200), ("cw-20", 400), ("fab-10", 40), ("apgd", 16)])
def test_attack_is_as_strong_as_the_reference_library(name, image_count, trained, printed):
    data, threat = printed.sample(image_count), STRONG_THREAT if name == "apgd" else THREAT
    actual = measure_robust_accuracy(FrozenView(trained), data, name, threat)
    assert actual <= measure_reference_accuracy(trained, data, name, threat) + 1
    assert actual < compute_accuracy(trained, *load_images_and_labels(data))


def test_cycle_detection_saves_passes_and_changes_no_verdict(trained, printed, monkeypatch):
    def run_and_count_passes():
        sizes = []
        evaluator = Evaluator(lambda images: sizes.append(len(images)) or trained(images), printed.sample(100), RUN)
        return evaluator.find_robust("pgd-100", THREAT, evaluator.find_correct()).tolist(), sum(sizes)

    verdicts, pass_count = run_and_count_passes()
    monkeypatch.setattr(early_stopping, "_CYCLE_TOLERANCE", -1)
    expected_verdicts, full_pass_count = run_and_count_passes()
    assert verdicts == expected_verdicts
    assert pass_count < 0.8 * full_pass_count


def test_targeted_pgd_is_as_strong_as_torchattacks(trained, printed):
    data, targets = printed.sample(200), draw_targets(10, 0, 0)
    images, labels = load_images_and_labels(data)
    reference = torchattacks.PGD(trained, 0.1, 0.04, 20)
    reference.set_mode_targeted_by_label(quiet=True)
    torch.manual_seed(0)
    reference_accuracy = compute_accuracy(trained, reference(images, targets[labels]), labels)
    assert (
        measure_robust_accuracy(trained, data, "pgd-20")
        < measure_robust_accuracy(trained, data, "pgd-20", targets=targets)
        <= reference_accuracy + 1
    )


def test_targeted_fab_reaches_the_assigned_class(trained, printed):
    evaluator, targets = Evaluator(trained, printed.sample(12), RUN), draw_targets(10, 0, 0)
    (batch,) = evaluator.iterate_batches(evaluator.find_correct())
    adversarial = evaluator.attack_batch("fab-20", Threat(eps=0.9, step_size=0.1), *batch, targets)
    logits, labels = trained(adversarial), batch[2][:, None]
    assert (logits.gather(1, targets[labels]) > logits.gather(1, labels)).all()


def test_targets_are_other_classes_and_differ_between_draws():
    draws = torch.stack([draw_targets(10, 0, draw) for draw in range(5)])
    assert (draws != torch.arange(10)).all()
    assert len(draws.unique(dim=0)) == 5


def test_batch_size_changes_no_verdict_and_pgd_equals_cw_on_scaled_logits(trained, printed):
    data = printed.sample(40)
    expected = measure_robust_accuracy(trained, data, "pgd-10", batch_size=256)
    assert measure_robust_accuracy(trained, data, "pgd-10", batch_size=1) == expected
    scaled = measure_robust_accuracy(lambda x: 1000 * trained(x), data, "pgd-10")
    assert scaled == pytest.approx(measure_robust_accuracy(trained, data, "cw-10"), abs=2.5)


def test_image_misclassified_at_any_iteration_is_not_robust():
    def model(x):  # Misclassifies only a narrow brightness interval, which the attack enters and then leaves.
        brightness = x.mean((1, 2, 3))
        return torch.stack([1 - brightness, ((brightness - 0.55).abs() < 0.01).float()], dim=1)

    data = make_dataset(torch.full((2, 2, 2, 3), 128, dtype=torch.uint8).numpy(), [0, 1], 2)
    evaluator = Evaluator(model, data, RUN)
    assert evaluator.find_correct().tolist() == [True, False]
    assert not evaluator.find_robust("bim-4", Threat(eps=0.2, step_size=0.05), evaluator.find_correct()).any()


@pytest.mark.parametrize("class_count", [2, 3, 7])
def test_autoattack_runs_on_few_classes(class_count):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, class_count)).eval()
    data = make_random_dataset(6, class_count, size=4)
    images, _ = load_images_and_labels(data)
    logits = model(images).detach()
    data = make_dataset(data.images.pixels, logits.argmax(1), class_count)
    # For a linear model, the optimal perturbation towards each class has a closed form.
    rows = model[1].weight.detach()
    direction = (rows[None] - rows[data.labels][:, None]).sign()
    worst = (images.flatten(1)[:, None] + 0.03 * direction).clamp(0, 1)
    exact = (model[1](worst).argmax(2) == data.labels[:, None]).all(1)
    evaluator = Evaluator(model, data, RUN)
    assert (
        evaluator.find_robust("autoattack", Threat(eps=0.03, step_size=0.01), evaluator.find_correct()).tolist()
        == exact.tolist()
    )


def test_normalised_images_are_refused_and_rounding_errors_are_not():
    model, (images, labels) = make_small_model().eval(), load_images_and_labels(make_random_dataset(2))
    attack = Attack(**dict(THREAT), steps=1)
    with pytest.raises(UserError, match="normalised"):
        pgd.run_labelled_attack(model, images * 2 - 1, labels, attack)
    images[0, 0, 0, 0] = -3e-8
    assert pgd.run_labelled_attack(model, images, labels, attack).min() >= 0


def test_accuracy_and_class_mean_are_reported_separately():
    data = make_dataset(make_random_dataset(100).images.pixels, [0] * 90 + [1] * 10, 3)
    evaluator = Evaluator(lambda x: torch.tensor([1.0, 0, 0]).expand(len(x), 3), data, RUN, 64)
    score = evaluator.compute_scores(evaluator.find_correct())
    assert (score["accuracy"], score["class_mean"], score["by_class"]) == (90, 50, [100, 0, None])


def test_margin_and_kl_objectives_equal_autograd():
    logits, clean = torch.randn(2, 20, 7, generator=torch.Generator().manual_seed(0))
    one_hot, probabilities = F.one_hot(torch.arange(20) % 7).bool(), clean.softmax(dim=1)
    logits.requires_grad_()
    margins = logits.masked_fill(one_hot, -torch.inf).amax(dim=1) - logits[one_hot]
    divergence = F.kl_div(logits.log_softmax(dim=1), probabilities, reduction="sum")
    actual = [
        objectives.compute_margin(logits, one_hot.float()),
        objectives.differentiate_margin(logits.detach(), one_hot.float()),
        objectives.differentiate_divergence(logits.detach(), probabilities),
    ]
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (margins.sum(), divergence)]
    torch.testing.assert_close(actual, [margins, *gradients])


def test_bf16_search_breaks_as_many_images_as_the_fp32_search(trained, printed, monkeypatch):
    monkeypatch.setattr(search.devices, "get_training_dtype", lambda *_: torch.bfloat16)
    fast, exact = (Evaluator(trained, printed.sample(200), RUN, low_precision=flag) for flag in (True, False))
    assert (fast.get_fast_search("linf").precision, exact.get_fast_search("linf")) == ("bf16", None)
    fast_count, exact_count = (
        int(each.find_robust("pgd-20", STRONG_THREAT, each.find_correct()).sum()) for each in (fast, exact)
    )
    assert 50 < fast_count <= exact_count + 1 < 190


def test_search_model_with_inaccurate_gradients_is_rejected(trained, printed, monkeypatch):
    monkeypatch.setattr(search, "_iterate_candidates", lambda *_: [(make_small_model().eval(), "bf16")])
    assert Evaluator(trained, printed, RUN).get_fast_search("linf") is None


def test_verdict_never_comes_from_the_search_model(trained, printed, monkeypatch):
    expected = measure_robust_accuracy(lambda images: trained(images), printed.sample(60), "pgd-10")
    inverted_search = search.SearchModel(lambda images: -trained(images), "bf16")
    monkeypatch.setattr(evaluator_module, "build_fast_search", lambda *_: inverted_search)
    assert measure_robust_accuracy(trained, printed.sample(60), "pgd-10") == expected


def test_nan_gradients_at_black_pixels_do_not_stop_the_attack():
    def model(images):  # Predicts class 1 above a mean of 0.1. The second term is 0, with a NaN gradient at 0.
        brightness = images.mean((1, 2, 3)) + torch.where(images > 2, images.sqrt(), 0).mean((1, 2, 3))
        return torch.stack([0.1 - brightness, brightness - 0.1], dim=1)

    data = make_dataset(torch.zeros(1, 2, 2, 3, dtype=torch.uint8).numpy(), [0], 2)
    assert measure_robust_accuracy(model, data, "bim-5", Threat(eps=0.2, step_size=0.05)) == 0


@pytest.mark.usefixtures("checkpoint_each_step")
def test_interrupted_evaluation_continues_from_its_checkpoint(trained, printed, tmp_path):

    def evaluate(name, call_limit=None):
        calls = []

        def model(images):
            calls.append(len(images))
            if len(calls) == call_limit:
                raise KeyboardInterrupt
            return trained(images)

        evaluator = Evaluator(
            model, printed.sample(40), RUN, 10, checkpoint=checkpoints.CheckpointFile(tmp_path / name)
        )
        return evaluator.find_robust("pgd-4", THREAT, evaluator.find_correct()).tolist(), len(calls)

    expected, call_count = evaluate("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        evaluate("interrupted", call_limit=call_count - 2)
    actual, remaining_call_count = evaluate("interrupted")
    assert actual == expected
    assert remaining_call_count <= 6


def test_evaluation_job_stores_one_verdict_bit_for_each_image(trained, printed):
    data = printed.sample(21)
    result = evaluate_model(EvaluationConfig(threat=THREAT, attacks=("pgd-2",)), RUN, trained, data)
    evaluator = Evaluator(trained, data, RUN)
    for name, mask in {
        "clean": evaluator.find_correct(),
        "pgd-2": evaluator.find_robust("pgd-2", THREAT, evaluator.find_correct()),
    }.items():
        (encoded,) = result["verdicts"][name]
        assert int(encoded, 16) == sum(int(is_correct) << index for index, is_correct in enumerate(mask))
