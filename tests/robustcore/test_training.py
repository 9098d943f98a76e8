import errno
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from robustcore.config import Attack, Network, SupervisedConfig
from robustcore.errors import TrainingError, UserError
from robustcore.runtime import devices, randomness
from robustcore.training import loop
from robustcore.training.supervised import Supervised
from tests.support import CPU, RUN, InterruptingMonitor, have_equal_weights, make_random_dataset, make_schedule

pytestmark = pytest.mark.usefixtures("checkpoint_each_step")


def make_method(images=40, backbone="lenet", size=20, kind=Supervised, **budget):
    config = SupervisedConfig(
        network=Network(backbone=backbone, weights="none", size=size),
        head="bottleneck",
        schedule=make_schedule(**budget),
        augmentation="affine",
        attack=Attack(eps=0.1, step_size=0.05, steps=1),
        eps_warmup=0.5,
    )
    torch.manual_seed(0)
    return kind(config, RUN, make_random_dataset(images, size=size))


def fit_model(method, checkpoint, monitor=None):
    loop.fit(method, checkpoint, monitor or InterruptingMonitor())
    return method.model


@pytest.mark.parametrize("images", [65, 3])
def test_any_number_of_images_trains(tmp_path, images):
    untrained, trained = (make_method(images, batch=64) for _ in range(2))
    history = loop.fit(trained, tmp_path / "checkpoint", InterruptingMonitor())
    assert history[-1]["step"] == 6
    assert not torch.equal(untrained.model.head.bias, trained.model.head.bias)


def test_the_stream_of_batches_passes_over_every_image_before_any_repeats():
    stream = torch.cat([randomness.sample_batch_indices(10, 4, step, seed=1) for step in range(5)]).tolist()
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]


def test_the_learning_rate_follows_the_schedule(tmp_path):
    class Slope(Supervised):
        def compute_losses(self, batch, phase):
            return {"loss/slope": self.model.head.bias[0], "bias/now": self.model.head.bias[0].clone()}

    slope = make_method(kind=Slope, epochs=1, steps=2, learning_rate=0.1)
    start = slope.model.head.bias[0].item()
    # The gradient is 1; with momentum the second step's is 1.9, at 0.1 x (1 + 10 / 2)^-0.75.
    assert start - fit_model(slope, tmp_path / "checkpoint").head.bias[0].item() == pytest.approx(0.1 + 0.19 * 6**-0.75)


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_ends_the_same(tmp_path, monkeypatch):
    uninterrupted, write, writes = fit_model(make_method(), tmp_path / "other"), Path.write_bytes, []

    def write_until_full(path, content):
        writes.append(write(path, content[: None if len(writes) < 2 else 100]))
        if len(writes) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr(Path, "write_bytes", write_until_full)
        fit_model(make_method(), tmp_path / "checkpoint")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "other"]
    assert have_equal_weights(
        fit_model(make_method(), tmp_path / "checkpoint", monitor := InterruptingMonitor()), uninterrupted
    )
    assert monitor.first_step == 2


def test_a_nan_stops_the_run_and_the_last_good_checkpoint_stays(tmp_path):
    class Diverging(Supervised):
        def load_batch(self, step):
            return super().load_batch(step) | self.load_scalars(factor=torch.nan if step == 3 else 1)

        def compute_losses(self, batch, phase):
            return {name: value * batch["factor"] for name, value in super().compute_losses(batch, phase).items()}

    with pytest.raises(TrainingError, match=r"NaN.*step 4"):
        fit_model(make_method(kind=Diverging), tmp_path / "checkpoint")
    state = torch.load(tmp_path / "checkpoint")
    assert state["step"] == 3
    assert all(value.isfinite().all() for value in state["method"].values())


def test_activation_checkpointing_changes_no_weight_or_statistic(tmp_path):
    plain, checkpointed = (
        fit_model(make_method(8, "resnet10t", 32, epochs=1, steps=2, batch=4, checkpointed=on), tmp_path / str(on))
        for on in (False, True)
    )
    assert have_equal_weights(plain, checkpointed)


def test_a_batch_that_will_not_fit_is_caught_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "get_free_memory", lambda device: 10**6)
    with pytest.raises(UserError, match="checkpoint_activations=true"):
        fit_model(make_method(batch=128), tmp_path / "checkpoint", monitor := InterruptingMonitor())
    assert monitor.first_step is None


def test_a_model_trained_in_bf16_computes_in_fp32(tmp_path):
    model = fit_model(make_method(precision="bf16"), tmp_path / "checkpoint").eval()
    images = torch.rand(4, 3, 20, 20)
    logits = model(images)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose GPU does not work")
def test_a_gpu_that_is_present_but_unusable_stops_the_run(monkeypatch):
    monkeypatch.setattr(devices, "_is_gpu_present", lambda: True)
    with pytest.raises(UserError, match="--device cpu"):
        devices.choose_device("auto")
    assert devices.choose_device("cpu") == CPU


@pytest.mark.parametrize(
    "damage", [lambda content: content[:5000], lambda content: content[:-9000] + bytes(50) + content[-8950:]]
)
def test_a_damaged_checkpoint_restarts_the_run(tmp_path, damage):
    expected = fit_model(make_method(), path := tmp_path / "checkpoint")
    path.write_bytes(damage(path.read_bytes()))
    assert have_equal_weights(fit_model(make_method(), path, monitor := InterruptingMonitor()), expected)
    assert monitor.first_step == 0


def test_the_callers_accelerator_and_environment_neither_affect_training_nor_change(tmp_path, monkeypatch):
    expected = fit_model(make_method(), tmp_path / "expected")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    try:
        assert have_equal_weights(fit_model(make_method(), tmp_path / "actual"), expected)
        assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def test_a_padded_convolution_over_a_single_pixel_trains_in_fp32_on_a_cpu():
    dtypes = [make_method(8, "resnet10t", size, precision="bf16").dtype for size in (32, 64)]
    assert dtypes == [torch.float32, torch.bfloat16]


def test_a_model_that_is_trained_without_an_attack_has_no_threat():
    robust = make_method()
    assert robust.model.threat.eps == 0.1
    assert Supervised(robust.config.copy_with(attack=None), RUN, robust.data, robust.model).model.threat is None
