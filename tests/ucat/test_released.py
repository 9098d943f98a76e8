"""The row `ucat-released`, compared with plain loops that are written from the description of the released code."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

from robustcore.config import Attack, Network, PairLoss
from robustcore.training import loop
from tests.support import RUN, InterruptingMonitor, have_equal_weights, make_random_dataset, make_schedule
from ucat import quapl
from ucat.config import PseudoLabels, ReleasedConfig, Sal, Srdc
from ucat.released import ReleasedTraining

MARGIN = 15
SAL = Sal(
    pairs=PairLoss(weight=0.1, margin=MARGIN, reduction="balanced"),
    pseudo_labels=PseudoLabels(threshold="quapl", bins=100, batch_statistics=True),
    switch_at=0.5,
    relabel_every=None,
    anchors="clean",
)


def make_method():
    source, target = make_random_dataset(40), make_random_dataset(30, seed=1).images
    config = ReleasedConfig(
        network=Network(backbone="lenet", weights="none", size=target.size),
        schedule=make_schedule(epochs=2, steps=3),
        source_augmentation="affine",
        target_augmentation="none",
        attack=Attack(eps=0.1, step_size=0.05, steps=2),
        eps_warmup=0,
        sal=SAL,
        kl_weight=1,
        srdc=Srdc(kmeans_rounds=5, centres_from="both", kmeans_share=0),
    )
    torch.manual_seed(0)
    generator = ReleasedTraining(config.copy_with(attack=None, sal=None), RUN, source, target).model.eval()
    return ReleasedTraining(config, RUN, source, target, generator).train()


def compute_plain_clustering_loss(logits):
    p = logits.softmax(1)
    q = p / p.sum(0).sqrt()
    return -(q / q.sum(1, keepdim=True) * p.log()).sum(1).mean()


def compute_plain_pair_loss(features, labels, anchors, anchor_labels):
    same, different = [], []
    for feature, label in zip(features, labels, strict=True):
        for anchor, anchor_label in zip(anchors, anchor_labels, strict=True):
            distance = (feature - anchor).norm()
            if label == anchor_label:
                same.append(distance**2)
            else:
                different.append((MARGIN - distance).relu() ** 2)
    return (torch.stack(same).mean() + torch.stack(different).mean()) / 2


def test_the_loss_and_its_gradient_equal_a_plain_step(monkeypatch):
    method = make_method()
    method.before_step(0)
    batch = method.load_batch(4)  # The second of two epochs.
    images, source_labels = batch["images"], batch["source_labels"]
    adversarial = (images + 0.1 * torch.randn_like(images).sign()).clamp(0, 1)
    monkeypatch.setattr(method, "attack", lambda *_: adversarial)
    confidence, labels = copy.deepcopy(method.generator).train()(images).softmax(1).max(1)
    method.thresholds.fill_(confidence.sort().values[2:4].mean())
    valid = confidence > method.thresholds[labels]

    def embed(pixels):
        hidden = method.model.neck(features := method.model.backbone(pixels))  # The pixels are not normalised.
        return features, hidden, method.model.head(hidden)

    source, clean, attacked = embed(batch["source_images"]), embed(images), embed(adversarial)
    ramp = 2 / (1 + math.exp(-10 * 1 / 2)) - 1
    expected = F.cross_entropy(source[2], source_labels) + ramp * compute_plain_clustering_loss(clean[2])
    for layer, centres in enumerate([method.srdc.centres, method.hidden_srdc.centres]):
        source_logits, logits = (1 / (1 + (x[layer][:, None] - centres).square().sum(2)) for x in (source, clean))
        expected += ramp * (F.cross_entropy(source_logits, source_labels) + compute_plain_clustering_loss(logits))
    expected += (clean[2].softmax(1) * (clean[2].log_softmax(1) - attacked[2].log_softmax(1))).sum(1).mean()
    for features in (clean[0], attacked[0]):
        expected += compute_plain_pair_loss(features[valid], labels[valid], source[0].detach(), source_labels) / 10

    actual = sum(value for name, value in method.compute_losses(batch, None).items() if name.startswith("loss/"))
    assert clean[1].shape[1] == 512
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    for gradients in zip(*(torch.autograd.grad(loss, parameters) for loss in (actual, expected)), strict=True):
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_the_schedules_count_whole_epochs():
    method = make_method()
    assert [method.load_batch(step)["ramp"].item() for step in (2, 3, 5)] == pytest.approx([0, 0.986614, 0.986614])
    factor = 6**-method.schedule.optimizer.decay_power
    assert [method.get_rate_factor(step / 6) for step in (2, 3, 5)] == pytest.approx([1, factor, factor])


def test_the_generator_switches_and_its_thresholds_come_from_the_source_training_set():
    method = make_method()
    for step, is_switched in ((0, False), (2, False), (3, True)):
        method.before_step(step)
        assert have_equal_weights(method.generator, method.model) == is_switched
        logits = copy.deepcopy(method.generator).train()(method.source.images.batch(torch.arange(40), method.device))
        assert torch.equal(method.thresholds, quapl.select_thresholds(logits.softmax(1), method.source.labels, 100))


@pytest.mark.parametrize("stop_at", [3, 5])
@pytest.mark.usefixtures("checkpoint_each_step")
def test_a_run_resumes_exactly_before_and_after_the_switch(tmp_path, stop_at):
    loop.fit(uninterrupted := make_method(), tmp_path / "other", InterruptingMonitor())
    with pytest.raises(KeyboardInterrupt):
        loop.fit(make_method(), tmp_path / "checkpoint", InterruptingMonitor(stop_at))
    loop.fit(resumed := make_method(), tmp_path / "checkpoint", InterruptingMonitor())
    assert have_equal_weights(resumed.model, uninterrupted.model)
