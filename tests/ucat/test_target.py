import copy

import pytest
import torch

from robustcore.config import Adda, Attack, PairLoss
from robustcore.training import loop
from tests.support import (
    RUN,
    InterruptingMonitor,
    have_equal_weights,
    make_random_dataset,
    make_schedule,
    make_small_model,
)
from ucat.config import PseudoLabels, Sal, Srdc, TargetConfig
from ucat.target import TargetTraining, list_labelling_steps

SAL = Sal(
    pairs=PairLoss(weight=0.1, margin=10, reduction="balanced"),
    pseudo_labels=PseudoLabels(threshold=0.1, bins=100),
    switch_at=0.5,
    relabel_every=None,
    anchors="clean",
)
SRDC, ADDA = Srdc(kmeans_rounds=5, centres_from="both", kmeans_share=0.5), Adda(weight=1, hidden=8)


def make_method(uda=SRDC, sal=SAL, source_seed=0, generator=None):
    config = TargetConfig(
        schedule=make_schedule(epochs=2, steps=4),
        source_augmentation="affine",
        target_augmentation="none",
        attack=Attack(eps=0.1, step_size=0.05, steps=2),
        eps_warmup=0.25,
        sal=sal,
        kl_weight=1,
        uda=uda,
    )
    source, target = make_random_dataset(40, seed=source_seed), make_random_dataset(30, seed=1).images
    return TargetTraining(config, RUN, make_small_model(), source, target, make_random_dataset(20, seed=2), generator)


@pytest.mark.parametrize(("uda", "sal"), [(SRDC, SAL), (ADDA, SAL.copy_with(anchors="adversarial"))])
@pytest.mark.parametrize("stop_at", [3, 5, 7])
@pytest.mark.usefixtures("checkpoint_each_step")
def test_a_run_resumes_exactly_before_at_and_after_the_switch(tmp_path, uda, sal, stop_at):
    history = loop.fit(uninterrupted := make_method(uda, sal), tmp_path / "other", InterruptingMonitor())
    with pytest.raises(KeyboardInterrupt):
        loop.fit(make_method(uda, sal), tmp_path / "checkpoint", InterruptingMonitor(stop_at))
    resumed_history = loop.fit(
        resumed := make_method(uda, sal), tmp_path / "checkpoint", monitor := InterruptingMonitor()
    )
    assert monitor.first_step == stop_at - 1
    assert have_equal_weights(resumed.model, uninterrupted.model)
    assert [row["loss/total"] for row in resumed_history] == [row["loss/total"] for row in history]


def test_labelling_steps_follow_switch_at_and_relabel_every():
    assert list_labelling_steps(SAL, 80) == [0, 40]
    assert list_labelling_steps(SAL.copy_with(switch_at=1.0), 80) == [0]
    assert list_labelling_steps(SAL.copy_with(relabel_every=0.2), 80) == [0, 40, 56, 72]


def test_labels_come_from_the_source_model_until_the_switch_and_anchors_always():
    ucat = make_method()
    images = ucat.target.batch(torch.arange(30), ucat.device)
    source_predictions, anchors = copy.deepcopy(ucat.model).eval()(images).argmax(1), ucat.source_anchors.clone()
    ucat.before_step(0)
    ucat.model.head.bias.data[7] += 100
    ucat.before_step(3)
    assert torch.equal(ucat.pseudo_labels, source_predictions)
    ucat.before_step(4)
    assert (ucat.pseudo_labels == 7).all()
    assert torch.equal(ucat.source_anchors, anchors)


def test_source_batches_do_not_update_the_running_statistics():
    methods = [make_method(source_seed=seed).train() for seed in (0, 5)]
    for each in methods:
        torch.manual_seed(0)
        each.compute_losses(each.load_batch(0), None)
    assert have_equal_weights(*(each.model for each in methods))
    assert not have_equal_weights(methods[0].model, make_small_model())


def test_adda_keeps_the_source_classifier(tmp_path):
    loop.fit(ucat := make_method(ADDA), tmp_path / "checkpoint", InterruptingMonitor())
    assert have_equal_weights(ucat.model.head, make_small_model().head)
    assert not have_equal_weights(ucat.model.backbone, make_small_model().backbone)


def test_a_separate_generator_labels_only_until_the_switch():
    generator = make_small_model().eval()
    generator.head.bias.data[3] += 100
    ucat = make_method(generator=generator)
    ucat.model.head.bias.data[7] += 100
    for step, expected_label in ((0, 3), (4, 7)):
        ucat.before_step(step)
        assert (ucat.pseudo_labels == expected_label).all()


def test_batch_statistics_give_the_labels_of_training_mode_and_leave_the_model_unchanged():
    ucat = make_method(sal=SAL.copy_with(pseudo_labels=SAL.pseudo_labels.copy_with(batch_statistics=True)))
    expected = copy.deepcopy(ucat.model).train()(ucat.target.batch(torch.arange(30), ucat.device)).argmax(1)
    ucat.before_step(0)
    assert torch.equal(ucat.pseudo_labels, expected)
    assert have_equal_weights(ucat.model, make_small_model())
