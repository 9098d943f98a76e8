"""The later methods. Each update is compared with a plain step that loops over images, written from its formula."""

import copy
import math
from unittest import mock

import pytest
import torch

from robustcore.attacks import pgd
from robustmethods.later import losses, srouda
from tests.methods import build_method
from tests.robustmethods.later_plan import plan_row
from tests.support import (
    CPU,
)

STEP, BATCH_SIZE = 4, 10
# Every weight differs from 1 and from the others. Without dropout, two passes give the same logits.
FORMULA_SETTINGS = (
    "dann.domain_weight=0.7",
    "mdd={margin: 3, dropout: 0}",
    "trades-source.kl_weight=6",
    "trades-pseudo.kl_weight=6",
    "at-uda={domain_weight: 0.7, discriminator_steps: 2}",
    "dart={domain_weight: 30, target_weight: 0.4}",
    "srouda.threshold=0.5",
    "tarot={mdd_weight: 0.6, margin: 3, dropout: 0}",
    "rat={mix_weight: 0.3, temperature: 2}",
    "compute.precision=fp32",
)


class GradientRecorder:
    """Replaces an optimiser. Records the gradient of each loss, and takes a plain gradient step."""

    def __init__(self, optimizer, learning_rate):
        self.parameters, self.learning_rate, self.gradients = optimizer.parameters, learning_rate, []

    def minimize(self, loss):
        self.gradients.append(torch.autograd.grad(loss, self.parameters))
        apply_gradients(self.parameters, self.gradients[-1], self.learning_rate)


@torch.no_grad()
def apply_gradients(parameters, gradients, learning_rate):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter -= learning_rate * gradient


class RecordedStep:
    """One update of a row. `method` is a second instance of the row, which has not taken it."""

    def __init__(self, row, *settings, is_teacher=False, learning_rate=0.05):
        spec = plan_row(row, *FORMULA_SETTINGS, *settings).spec
        spec = spec.parents["start"] if is_teacher else spec
        updated, self.method = (build_method(spec, CPU, confident=False).train() for _ in range(2))
        self.batch, self.model, self.learning_rate = updated.load_batch(STEP), self.method.model, learning_rate
        self.recorders = [GradientRecorder(optimizer, learning_rate) for optimizer in updated.build_optimizers()]
        self.gaussian_starts = [name for name in self.batch if "offset" in name and self.batch[name].std() < 0.002]
        for name in self.gaussian_starts:  # That near the clean image, the divergence's gradient is rounding error.
            self.batch[name] *= 50
        with mock.patch.object(pgd, "run_pgd", wraps=pgd.run_pgd) as run_pgd:
            self.scalars = updated.update(self.batch, None, self.recorders)
        self.attacked_batches = [call.args[1] for call in run_pgd.call_args_list]  # The attack works in place.

    def check_gradient(self, loss, *modules, optimizer_index=0, offset=0):
        """Assert that the update's next gradient for `modules` is that of `loss`. Return a function that applies it."""
        parameters = [parameter for module in modules for parameter in module.parameters()]
        expected = torch.autograd.grad(loss, parameters, retain_graph=True)
        actual = self.recorders[optimizer_index].gradients[0][offset : offset + len(parameters)]
        expected_vector, actual_vector = (torch.cat([each.flatten() for each in side]) for side in (expected, actual))
        assert (actual_vector - expected_vector).norm() < 2e-3 * expected_vector.norm()
        return lambda: apply_gradients(parameters, actual, self.learning_rate)

    def check_reversal(self, label_loss, model_loss, adversary_loss, adversary, model=None, optimizer_index=0):
        """The model minimises `label_loss` + `model_loss`, and the adversary `adversary_loss`."""
        model = model or self.model
        offset = len(list(model.parameters()))
        self.check_gradient(adversary_loss, adversary, optimizer_index=optimizer_index, offset=offset)
        return self.check_gradient(label_loss + model_loss, model, optimizer_index=optimizer_index)

    def check_attack(self, images, compute_loss, offset="offset", is_kl=False):
        """Compare the update's next attack with plain PGD on `compute_loss(features, logits)`. Return its images."""
        assert (offset in self.gaussian_starts) == is_kl
        model, eps, attacked = copy.deepcopy(self.model).eval(), self.batch["eps"], images + self.batch[offset]
        for _ in range(self.method.config.attack.steps):
            attacked = attacked.clamp(images - eps, images + eps).clamp(0, 1).detach().requires_grad_()
            (gradient,) = torch.autograd.grad(compute_loss(*model.embed(attacked)), attacked)
            attacked = attacked + self.batch["step_size"] * gradient.sign()
        expected, actual = attacked.clamp(images - eps, images + eps).clamp(0, 1), self.attacked_batches.pop(0)
        assert torch.isclose(actual, expected, atol=1e-5).float().mean() > 0.97  # Rounding flips a few signs.
        return actual

    def embed_together(self, *batches, model=None):
        """Return the features of each batch and then the logits of each, from one pass in training mode."""
        outputs = (model or self.model).embed(torch.cat(batches))
        return [part for output in outputs for part in output.split([len(batch) for batch in batches])]


def predict_logits(model, images):
    return copy.deepcopy(model).eval()(images).detach()


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values)


def compute_probabilities(row):
    return row.exp() / row.exp().sum()


def compute_cross_entropy(logits, labels):
    return compute_mean(-compute_probabilities(row)[label].log() for row, label in zip(logits, labels, strict=True))


def compute_kl(left_logits, right_logits):
    pairs = zip(map(compute_probabilities, left_logits), map(compute_probabilities, right_logits), strict=True)
    return compute_mean((left * (left / right).log()).sum() for left, right in pairs)


def compute_discriminator_loss(discriminator, source_features, target_features):
    probabilities = discriminator(torch.cat([source_features, target_features]))[:, 0].sigmoid()
    return compute_mean(-(p if index < BATCH_SIZE else 1 - p).log() for index, p in enumerate(probabilities))


def compute_disparity(head, source_features, target_features, source_logits, target_logits):
    source_term = compute_cross_entropy(head(source_features), source_logits.argmax(dim=1))
    pairs = zip(head(target_features), target_logits, strict=True)
    return 3 * source_term - compute_mean((1 - compute_probabilities(a)[f.argmax()] + 1e-6).log() for a, f in pairs)


RAMP = math.tanh(10 * STEP / 9)


def test_dann_reverses_the_discriminators_gradient():
    step = RecordedStep("dann")
    *features, logits, _ = step.embed_together(step.batch["source_images"], step.batch["target_images"])
    domain_loss = 0.7 * compute_discriminator_loss(step.method.discriminator, *features)
    source_loss = compute_cross_entropy(logits, step.batch["source_labels"])
    assert step.scalars["loss/total"].item() == pytest.approx((source_loss + domain_loss).item(), rel=1e-4)
    step.check_reversal(source_loss, -RAMP * domain_loss, domain_loss, step.method.discriminator)


@pytest.mark.parametrize("is_masked", [False, True])
def test_mdd_reverses_a_tenth_of_the_disparitys_gradient(is_masked):
    step = RecordedStep("srouda", is_teacher=True) if is_masked else RecordedStep("mdd")
    source_images, head = step.batch["source_images"], step.method.disparity.head
    outputs = step.embed_together(source_images, step.batch["target_images"])
    disparity = compute_disparity(head, *outputs)
    if is_masked:
        disparity += 0.1 * compute_disparity(head, *step.embed_together(source_images, step.batch["masked_images"]))
    source_loss = compute_cross_entropy(outputs[2], step.batch["source_labels"])
    assert step.scalars["loss/total"].item() == pytest.approx((source_loss + disparity).item(), rel=1e-4)
    step.check_reversal(source_loss, -0.1 * RAMP * disparity, disparity, head)


@pytest.mark.parametrize("row", ["at-source", "at-pseudo", "trades-source", "trades-pseudo"])
def test_the_baselines_train_on_true_labels_or_on_the_teachers(row):
    step = RecordedStep(row)
    images, labels = step.batch["images"], step.batch["labels"]
    indices, plain_images = step.method.draw(step.method.data.images, STEP, "none")
    expected_labels = indices % 10 if row.endswith("source") else predict_logits(step.model, plain_images).argmax(dim=1)
    assert torch.equal(labels, expected_labels)
    if row.startswith("at"):
        attacked = step.check_attack(images, lambda _, logits: compute_cross_entropy(logits, labels))
        loss = compute_cross_entropy(step.model(attacked), labels)
    else:
        reference = predict_logits(step.model, images)
        attacked = step.check_attack(images, lambda _, logits: compute_kl(reference, logits), is_kl=True)
        *_, clean_logits, attacked_logits = step.embed_together(images, attacked)
        loss = compute_cross_entropy(clean_logits, labels) + 6 * compute_kl(clean_logits, attacked_logits)
    step.check_gradient(loss, step.model)


def check_discriminator_steps(step, features, step_count):
    discriminator, recorder = step.method.discriminator, step.recorders[1]
    assert len(recorder.gradients) == step_count
    while recorder.gradients:
        step.check_gradient(compute_discriminator_loss(discriminator, *features), discriminator, optimizer_index=1)()
        recorder.gradients.pop(0)
    return compute_discriminator_loss(discriminator, *features)


def test_at_uda_alternates_between_the_discriminator_and_the_network():
    step = RecordedStep("at-uda")
    labels = step.batch["source_labels"]
    attacked = step.check_attack(step.batch["source_images"], lambda _, logits: compute_cross_entropy(logits, labels))
    *features, logits, _ = step.embed_together(attacked, step.batch["target_images"])
    domain_loss = check_discriminator_steps(step, features, 2)
    assert step.scalars["loss/domain"].item() == pytest.approx(-0.7 * domain_loss.item(), rel=1e-4)
    step.check_gradient(compute_cross_entropy(logits, labels) - 0.7 * domain_loss, step.model)


@pytest.mark.parametrize("source_attack", ["clean", "labels", "kl"])
def test_dart_attacks_its_own_predictions_and_trains_on_the_teachers(source_attack):
    step = RecordedStep("dart", f"dart.source_attack={source_attack}")
    source, labels, target = (step.batch[name] for name in ("source_images", "source_labels", "target_images"))
    pseudo_labels = predict_logits(step.model, step.method.draw(step.method.target, STEP, "none")[1]).argmax(dim=1)
    reference, own_labels = predict_logits(step.model, source), predict_logits(step.model, target).argmax(dim=1)
    if source_attack == "labels":
        source = step.check_attack(source, lambda _, logits: compute_cross_entropy(logits, labels), "source_offset")
    elif source_attack == "kl":
        source = step.check_attack(source, lambda _, logits: compute_kl(reference, logits), "source_offset", is_kl=True)

    def compute_attack_loss(features, logits):
        domain_loss = compute_discriminator_loss(step.method.discriminator, torch.zeros_like(features), features)
        return 0.4 * compute_cross_entropy(logits, own_labels) - 30 * domain_loss

    *features, source_logits, target_logits = step.embed_together(
        source, step.check_attack(target, compute_attack_loss)
    )
    label_loss = compute_cross_entropy(source_logits, labels) + 0.4 * compute_cross_entropy(
        target_logits, pseudo_labels
    )
    step.check_gradient(label_loss - 30 * check_discriminator_steps(step, features, 1), step.model)


def test_tarot_steps_its_teacher_and_then_trains_on_the_attacked_target():
    step = RecordedStep("tarot")
    source, source_labels, target = (step.batch[name] for name in ("source_images", "source_labels", "target_images"))
    teacher, head = step.method.teacher.model, step.method.teacher_disparity.head
    outputs = step.embed_together(source, target, model=teacher)
    disparity, source_loss = compute_disparity(head, *outputs), compute_cross_entropy(outputs[2], source_labels)
    step.check_reversal(source_loss, -0.1 * RAMP * disparity, disparity, head, teacher, optimizer_index=1)()

    labels, head = predict_logits(teacher, target).argmax(dim=1), step.method.disparity.head
    attacked = step.check_attack(target, lambda _, logits: compute_cross_entropy(logits, labels))
    source_features, _, source_logits, _ = step.embed_together(source, target)
    features, logits = step.model.embed(attacked)
    disparity = 0.6 * compute_disparity(head, source_features, features, source_logits, logits)
    label_loss = compute_cross_entropy(logits, labels) + 0.6 * compute_cross_entropy(source_logits, source_labels)
    step.check_reversal(label_loss, -0.1 * RAMP * disparity, disparity, head)


def test_srouda_feeds_the_students_source_loss_back_to_the_teacher():
    step = RecordedStep("srouda", "srouda.threshold=0.135")
    source, source_labels, strong = (step.batch[name] for name in ("source_images", "source_labels", "strong_images"))
    teacher = step.method.teacher.model
    views = source, step.batch["plain_images"], strong
    *_, source_logits, plain_logits, strong_logits = step.embed_together(*views, model=teacher)
    labels = plain_logits.argmax(dim=1)
    attacked = step.check_attack(strong, lambda _, logits: compute_cross_entropy(logits, labels))
    previous_loss = compute_cross_entropy(step.model(source), source_labels).item()
    step.check_gradient(compute_cross_entropy(step.model(attacked), labels), step.model)()
    feedback = compute_cross_entropy(step.model(source), source_labels).item() - previous_loss

    probabilities = [compute_probabilities(row) for row in plain_logits.detach()]
    is_confident = [bool(row.max() >= 0.135) for row in probabilities]
    assert set(is_confident) == {False, True}
    rows = zip(is_confident, probabilities, strong_logits, strict=True)
    consistency = compute_mean(-(m * p * compute_probabilities(row).log()).sum() for m, p, row in rows)
    feedback_loss = feedback * compute_cross_entropy(strong_logits, strong_logits.argmax(dim=1))
    assert step.scalars["teacher/feedback"].item() == pytest.approx(feedback_loss.item(), rel=1e-2)
    loss = compute_cross_entropy(source_logits, source_labels) + consistency + feedback_loss
    step.check_gradient(loss, teacher, optimizer_index=1)


def test_rat_distils_the_mixed_logits_of_a_teacher_in_eval_mode():
    step = RecordedStep("rat")
    images, teacher = step.batch["images"], step.method._teacher[0].source
    clean_logits = predict_logits(teacher, images)
    attacked = step.check_attack(images, lambda _, logits: compute_kl(clean_logits, logits), is_kl=True)
    mixed_logits = 0.7 * clean_logits + 0.3 * predict_logits(teacher, attacked)
    step.check_gradient(2**2 * compute_kl(mixed_logits / 2, step.model(attacked) / 2), step.model)


def test_the_disparity_is_finite_if_both_heads_are_certain():
    logits = torch.tensor([[200.0, 0.0], [200.0, 0.0]])
    assert losses.compute_margin_disparity(logits, logits, 4).item() == pytest.approx(-math.log(1e-6))


@pytest.mark.parametrize(("size", "patch_size", "fraction"), [(20, 2, 0.85), (64, 8, 0.25)])
def test_masking_zeroes_that_fraction_of_whole_patches(size, patch_size, fraction):
    masked = srouda.mask_patches(torch.ones(2, 3, size, size), patch_size, fraction)
    patches = torch.nn.functional.avg_pool2d(masked, patch_size)
    assert patches.unique().tolist() == [0, 1]
    assert patches.mean(dim=(1, 2, 3)).tolist() == pytest.approx([1 - fraction] * 2)
    assert not torch.equal(*masked)


def test_the_strong_view_has_a_square_cutout():
    torch.manual_seed(0)
    is_gray = srouda.augment_strongly(torch.zeros(16, 3, 20, 20), 0.3) == 0.5
    assert is_gray.sum(dim=(2, 3)).max() == 6 * 6
    assert is_gray.flatten(1).any(dim=1).all()
