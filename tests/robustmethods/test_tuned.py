import numpy as np
import pytest
import torch
from scipy.stats import entropy
from torch.nn import functional as F

from robustcore.config import Attack, Network
from robustcore.training import loop
from robustmethods.tuned import neighbours as graph
from robustmethods.tuned.config import Search, StudentConfig
from robustmethods.tuned.student import Student
from sourcefree import shot
from sourcefree.balance import Balance
from tests.support import (
    RUN,
    InterruptingMonitor,
    have_equal_weights,
    make_random_dataset,
    make_schedule,
    make_small_model,
)


def test_balance_samples_classes_by_the_square_root_of_their_size():
    predictions, balance = torch.tensor([0] * 81 + [1] * 9), Balance(90, 3)
    balance.update(predictions)
    torch.manual_seed(0)
    assert balance.log_prior.exp().tolist() == pytest.approx([0.75, 0.25, 0], abs=1e-3)
    assert (predictions[balance.sample_indices(10_000)] == 0).float().mean() == pytest.approx(0.75, abs=0.02)
    drawn = balance.sample_indices(10_000)
    assert (balance.compute_importance(drawn) * (predictions[drawn] == 0)).mean() == pytest.approx(0.9, abs=0.02)


def test_diversity_is_the_divergence_from_the_prior():
    logits, prior = torch.tensor([[0.9, 0.1], [0.7, 0.3]]).log(), torch.tensor([0.6, 0.4])
    assert shot.diversity_loss(logits, prior.log()) == pytest.approx(entropy([0.8, 0.2], [0.6, 0.4]), abs=1e-6)


def test_a_neighbour_counts_only_if_it_is_mutual():
    angles = torch.tensor([0.0, 0.1, 1.0])
    assert graph.find_mutual_neighbours(torch.stack([angles.cos(), angles.sin()], 1), 1).tolist() == [
        [1],
        [0],
        [2],
    ]


def test_spreading_approaches_its_closed_form():
    neighbours, first = torch.tensor([[1, 2], [0, 2], [0, 1]]), torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    walk = (np.ones((3, 3)) - np.eye(3)) / 2
    exact = 0.2 * np.linalg.solve(np.eye(3) - 0.8 * walk, first.numpy())
    assert graph.spread_labels(first, neighbours).numpy() == pytest.approx(exact, abs=1e-4)


def test_a_class_without_images_keeps_its_prior_and_the_others_move():
    directions = F.normalize(torch.tensor([[1.0, 1, 0]] * 4))
    centres = graph.run_spherical_kmeans(directions, torch.zeros(4, dtype=torch.long), 2 * torch.eye(3)[[0, 2]])
    moved = F.normalize(2 * torch.eye(3)[0] + 4 * directions[0], dim=0)
    torch.testing.assert_close(centres, torch.stack([moved, torch.eye(3)[2]]))


def make_student():
    config = StudentConfig(
        network=Network(backbone="lenet", weights="none", size=20),
        schedule=make_schedule(epochs=2, steps=6, batch=8),
        augmentation="elastic",
        label_smoothing=0,
        attack=Attack(eps=0.1, step_size=0.02, steps=1),
        search=Search(
            eps_scale=1,
            step_scale=0.3,
            step_spread=3,
            momentum=0.7,
            jitter=0.2,
            first_steps=2,
            steps=1,
            visits=3,
            pool=2,
            warmup=0,
        ),
    )
    images = make_random_dataset(24).images
    return Student(config, RUN, images, make_small_model(seed=1), images, make_small_model())


@pytest.mark.usefixtures("checkpoint_each_step")
def test_pooled_attacks_stay_within_epsilon_and_resume_exactly(tmp_path):
    loop.fit(uninterrupted := make_student(), tmp_path / "uninterrupted", InterruptingMonitor())
    with pytest.raises(KeyboardInterrupt):
        loop.fit(make_student(), tmp_path / "resumed", InterruptingMonitor(stop_at=6))
    loop.fit(resumed := make_student(), tmp_path / "resumed", monitor := InterruptingMonitor())
    assert monitor.first_step == 5
    assert have_equal_weights(uninterrupted, resumed)
    assert (uninterrupted.pool[:, 1].int() - uninterrupted.pool[:, 0]).abs().max() in (25, 26)


def test_momentum_outweighs_a_reversed_gradient_and_step_sizes_vary(monkeypatch):
    """With gradient 1 and momentum -3, the new momentum 1 - 0.7 * 3 is still negative."""
    method, images = make_student(), torch.full((200, 3, 2, 2), 0.5)
    monkeypatch.setattr(method, "frozen", lambda: lambda x: F.pad((5 * x).sum(dim=(1, 2, 3))[:, None], [1, 0]))
    batch = {"images": images, "offset": 0 * images, "labels": torch.zeros(200, dtype=torch.long)}
    batch |= {"momentum": torch.full_like(images, -3), **method.load_scalars(eps=0.1, step_size=0.03)}
    torch.manual_seed(0)
    adversarial, momentum = method.run_search(batch, 1)
    moves = adversarial - images
    torch.testing.assert_close(momentum, torch.full_like(images, -1.1))
    assert (moves.min(), moves.max()) == pytest.approx((-0.03, -0.01), abs=1e-3)
