"""The teacher for photos, on constructed features and on a tiny CLIP with random weights."""

import copy
import json

import open_clip
import pytest
import torch
from torch.nn import functional as F

from robustcore import load_model
from robustcore.config import EvaluationConfig, Network
from robustcore.evaluation.diagnosis import compute_predictions
from robustcore.models import model_file
from robustcore.models.classifier import build_classifier
from robustcore.models.composite import Resize
from robustcore.models.frozen import FrozenView
from robustmethods.tuned import prototypes
from robustmethods.tuned.assignment import assign_labels, estimate_evenness
from robustmethods.tuned.config import Clip, PrototypeConfig
from robustmethods.tuned.self_training import select_anchors
from tests.support import RUN, make_random_dataset, make_small_model

CONFIG = PrototypeConfig(
    network=Network(backbone="lenet", weights="none", size=20), precision="fp32", neighbours=5, prior_images=4
)


def make_clusters(counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), 8, generator=torch.Generator().manual_seed(0))
    return F.normalize(torch.eye(8)[labels] + 0.1 * noise, dim=1), labels


def test_class_names_count_only_if_they_predict_the_labels():
    (directions, labels), names = make_clusters([10] * 3), torch.eye(8)[:3]
    without_names = prototypes.compute_source_head(directions, labels, 0 * names)
    assert torch.equal(prototypes.compute_source_head(directions, labels, names.roll(1, 0)), without_names)
    assert not torch.equal(prototypes.compute_source_head(directions, labels, names), without_names)


def test_an_uneven_target_keeps_its_classes_and_labelled_images_correct_a_cluster():
    (directions, labels), prior = make_clusters([40, 6, 0]), torch.eye(8)[:3]
    head = prototypes.compute_target_head(CONFIG, directions, 30 * directions @ prior.T, prior)
    assert torch.equal((directions @ head.T).argmax(dim=1), labels)
    wrong_logits = 5.0 * F.one_hot(2 * labels, 3)
    head = prototypes.compute_target_head(
        CONFIG, directions[:-2], wrong_logits[:-2], None, (directions[-2:], labels[-2:])
    )
    assert torch.equal((directions @ head.T).argmax(dim=1), labels)


@pytest.mark.parametrize("counts", [[80, 7, 7, 6], [12, 1, 1, 1], [8, 2, 0, 0], [40, 0, 0, 0], [6, 6, 6, 6]])
@pytest.mark.parametrize("has_names", [False, True])
def test_the_teacher_is_at_most_2_points_below_the_unadapted_model(counts, has_names):
    directions, labels = make_clusters(counts)
    # Class 0 has two modes, one of them near class 1. A shared component imitates pretrained features.
    directions[: counts[0] // 2, 1] += 0.6
    shared = 2 * torch.eye(8)[7]
    directions, names = F.normalize(directions + shared, dim=1), has_names * torch.eye(8)[:4]
    prior = prototypes.compute_source_head(F.normalize(torch.eye(8)[:4] + shared, dim=1), torch.arange(4), names)
    head = prototypes.compute_target_head(CONFIG.copy_with(neighbours=10), directions, directions @ prior.T, prior)
    unadapted, adapted = (((directions @ each.T).argmax(dim=1) == labels).float().mean() for each in (prior, head))
    assert adapted >= unadapted - 0.02


def test_labelled_images_correct_a_confidently_misclassified_cluster():
    (directions, labels), prior = make_clusters([40, 10, 0]), 30 * torch.eye(8)[[0, 2, 1]]
    unlabelled, known = directions[:-2], (directions[-2:], labels[-2:])
    head = prototypes.compute_target_head(CONFIG, unlabelled, unlabelled @ prior.T, prior, known)
    assert not ((directions @ prior.T).argmax(dim=1) == labels)[40:].any()
    assert torch.equal((directions @ head.T).argmax(dim=1), labels)


@pytest.mark.parametrize(("counts", "expected"), [([9] * 7, 1), ([48] + [2] * 6, 0), ([20] * 3 + [0] * 4, 0)])
def test_evenness_is_0_if_one_class_dominates_or_most_are_absent(counts, expected):
    assert estimate_evenness(F.one_hot(make_clusters(counts)[1], len(counts)).float()) == expected


def test_balancing_moves_the_least_certain_images_and_no_confident_one():
    logits = F.pad(torch.tensor([9.0, 9, 9, 0.5, 0.5, -9])[:, None], (0, 1))
    assert assign_labels(logits, evenness=0).tolist() == [0, 0, 0, 0, 0, 1]
    assert assign_labels(logits, evenness=1).tolist() == [0, 0, 0, 1, 1, 1]
    assert assign_labels(logits[:3], evenness=1).tolist() == [0, 0, 0]


def test_a_teacher_with_clip_reopens_from_its_file(tmp_path):
    tower = {"layers": 1, "width": 8}
    vision, text = tower | {"image_size": 16, "patch_size": 8, "head_width": 4}, tower | {"heads": 1}
    (tmp_path / "tiny.json").write_text(json.dumps({"embed_dim": 6, "vision_cfg": vision, "text_cfg": text}))
    open_clip.add_model_config(tmp_path / "tiny.json")
    torch.save(open_clip.create_model("tiny").state_dict(), tmp_path / "tiny.pt")
    config = CONFIG.copy_with(clip=Clip(model="tiny", weights=str(tmp_path / "tiny.pt")))
    data, images = make_random_dataset(12, classes=3), torch.rand(2, 3, 20, 20)
    source = prototypes.build_source_model(config, RUN, data)
    for teacher in (
        prototypes.build_teacher(config, RUN, source, data.images, labelled=data),
        prototypes.build_teacher(config, RUN, make_small_model(classes=3), data.images, as_given=data.images),
    ):
        model_file.save_model(teacher, tmp_path / "model")
        torch.testing.assert_close(load_model(tmp_path / "model")(images), teacher.eval()(images))
    result = compute_predictions(EvaluationConfig(threat=None), RUN, source, data.images)
    assert [len(labels) for labels in result["encoder_predictions"]] == [12, 12]
    teacher = prototypes.build_teacher(config, RUN, copy.deepcopy(source), data.images)
    assert compute_predictions(EvaluationConfig(threat=None), RUN, teacher, data.images, source)["unadapted"] == result


def test_a_downsampling_model_averages_its_input_and_reopens_from_its_file(tmp_path):
    matrix = Resize(224, 64).matrix
    assert matrix.min() >= 0
    torch.testing.assert_close(matrix.sum(dim=1), torch.ones(64))
    model = build_classifier("lenet", "none", "linear", ("a", "b"), 80, 70, downsampled_size=20).eval()
    model_file.save_model(model, tmp_path / "model")
    images = torch.rand(2, 3, 70, 70)
    torch.testing.assert_close(FrozenView(load_model(tmp_path / "model"), fused=True)(images), model(images))


def test_a_downsampling_model_equals_the_small_network_on_average_pooled_input():
    large = build_classifier("lenet", "none", "linear", ("a", "b"), 80, 70, downsampled_size=20).eval()
    small = build_classifier("lenet", "none", "linear", ("a", "b"), 20, 20).eval()
    small.load_state_dict({key.replace("backbone.1.", "backbone."): value for key, value in large.state_dict().items()})
    images = torch.rand(2, 3, 70, 70)
    torch.testing.assert_close(large(images), small(F.adaptive_avg_pool2d(images, 20)))


def test_anchors_are_the_confident_half_of_each_class():
    labels, confidences = torch.tensor([0, 0, 0, 1, 2]), torch.tensor([0.9, 0.8, 0.7, 0.6, 0.4])
    assert select_anchors(labels, confidences).tolist() == [True, True, False, True, False]
