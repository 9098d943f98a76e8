"""The later methods as rows: resuming, schedules, shared teachers, access to data, and `adapt`."""

from pathlib import Path

import pytest
import torch

from robustcore.config import HeadShape
from robustcore.models import model_file
from robustcore.models.frozen import FrozenView
from robustcore.training import loop
from robustmethods.registry import METHODS
from tests.methods import build_method
from tests.robustmethods.later_plan import plan_row
from tests.support import (
    CPU,
    TINY,
    InterruptingMonitor,
    have_equal_weights,
    make_random_dataset,
    make_small_model,
    run_cli,
    save_images,
)

ROWS = ["dann", "mdd", "at-source", "trades-source", "at-pseudo", "trades-pseudo", "at-uda", "dart"]
ROWS += ["srouda", "tarot", "rat"]


@pytest.mark.parametrize("row", ["dann", "mdd", "trades-pseudo", "dart", "srouda", "tarot", "rat"])
@pytest.mark.usefixtures("checkpoint_each_step")
def test_a_resumed_run_ends_with_the_same_state(row, tmp_path):
    spec = plan_row(row, *(f"ucat.target.{key}=2" for key in ("epochs", "steps_per_epoch"))).spec
    uninterrupted, interrupted, resumed = (build_method(spec, CPU) for _ in range(3))
    loop.fit(uninterrupted, tmp_path / "other", InterruptingMonitor())
    with pytest.raises(KeyboardInterrupt):
        loop.fit(interrupted, tmp_path / "checkpoint", InterruptingMonitor(stop_at=3))
    loop.fit(resumed, tmp_path / "checkpoint", monitor := InterruptingMonitor())
    assert monitor.first_step == 2
    assert have_equal_weights(resumed, uninterrupted)


def test_the_learning_rates_follow_the_authors_schedules():
    expected = {"dann": 0.01 * 11**-0.75, "mdd": 0.004 * 3**-0.75, "dart": 1e-3, "srouda": 0.005, "rat": 0.05}
    for row, rate in expected.items():
        optimizer = build_method(plan_row(row).spec, CPU).build_optimizers()[0]
        optimizer.set_progress(0.5)
        assert optimizer.rates.tolist() == pytest.approx([rate]), row


@pytest.mark.parametrize(("is_pretrained", "student_rates"), [(False, [0.05]), (True, [0.005, 0.0005])])
def test_only_a_tarot_student_without_pretrained_weights_has_a_higher_rate(is_pretrained, student_rates):
    method = build_method(plan_row("tarot").spec, CPU)
    method.model.architecture = method.model.architecture.copy_with(pretrained=is_pretrained)
    student_optimizer, teacher_optimizer = method.build_optimizers()
    assert (student_optimizer.peak_rates, teacher_optimizer.peak_rates) == (pytest.approx(student_rates), [0.005])


def test_rows_share_their_teachers_job_and_follow_its_settings():
    teachers = {"dann": ROWS[2:8], "mdd": ["tarot"], "shot": ["rat"]}
    for teacher, rows in teachers.items():
        for row in rows:
            assert list(plan_row(row).parents.values()) == [plan_row(teacher)], row
    assert plan_row("dart", "dann.learning_rate=0.5").identity != plan_row("dart").identity
    assert plan_row("srouda", "mdd.margin=2").identity != plan_row("srouda").identity


@pytest.mark.parametrize("row", ROWS)
def test_no_job_receives_target_labels_and_each_default_is_in_its_range(row):
    splits = [split for job in plan_row(row).spec.iterate_lineage() for split in job.data.values()]
    assert {split.labelled for split in splits if split.domain.name == "print"} == {False}
    spec = METHODS[row]
    assert spec.access == ("source-model" if row == "rat" else "source-images")
    assert f"{row}.learning_rate" in spec.search_ranges
    for key, interval in spec.search_ranges.items():
        assert interval.low <= getattr(spec.settings_type(), key.partition(".")[2]) <= interval.high, key


def test_a_head_with_a_hidden_layer_is_stored_and_frozen(tmp_path):
    model = make_small_model(head=HeadShape(bottleneck_dim=12, hidden_dim=7, dropout=0.5)).eval()
    model_file.save_model(model, tmp_path / "model.safetensors")
    images = torch.rand(3, 3, 20, 20)
    assert [output.shape[1] for output in model.embed(images)] == [12, 10]
    assert torch.equal(model_file.load_model(tmp_path / "model.safetensors")(images), model(images))
    torch.testing.assert_close(FrozenView(model)(images), model(images))


@pytest.mark.parametrize("row", ["dart", "rat"])
def test_adapt_runs_a_later_row_from_source_images_or_from_a_model_of_another_size(row, tmp_path):
    source, target = (save_images(make_random_dataset(30, 3, seed=seed), tmp_path / str(seed)) for seed in (1, 2))
    model_file.save_model(make_small_model(classes=3, size=24), tmp_path / "given.safetensors")
    given = ["--source", source] if row == "dart" else ["--source-model", tmp_path / "given.safetensors"]
    arguments = ["--target", target, "--out", tmp_path / "out", "--workdir", tmp_path / "work", "--method", row]
    models = run_cli("adapt", *given, *arguments, *TINY, "--json").json["models"]
    assert len({Path(path).read_bytes() for path in models.values()}) == 3
    assert model_file.load_model(models["student"]).threat.eps == pytest.approx(8 / 255)
