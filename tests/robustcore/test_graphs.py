"""The capture logic on a CPU, with a stand-in for a CUDA graph that replays recorded operators on fixed tensors."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robustcore.attacks import pgd
from robustcore.models import graphed
from robustcore.models.fused import FusedConvolution
from robustcore.training import graphs
from robustcore.training.step import StepRunner
from robustcore.training.supervised import Supervised
from tests.methods import build_method, plan_training_jobs
from tests.support import CPU, have_equal_weights, make_small_model

SPECS = plan_training_jobs()


class RecordedGraph(TorchDispatchMode):
    def __init__(self, function, pool_owner=None):
        super().__init__()
        self.calls = []
        with self:
            function()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten" and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for output, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(output):
                    output.data.copy_(value)


@pytest.fixture(autouse=True)
def record_graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(FusedConvolution, "supports", lambda layer: False)
    monkeypatch.setattr(graphs, "capture_graph", RecordedGraph)
    monkeypatch.setattr(graphed, "capture_graph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.get_rng_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: torch.set_rng_state(state))
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)


def train_both_ways(name):
    """Return the `execution_info` of a run with graphs, after checking that it equals an eager run."""
    methods, losses = [build_method(SPECS[name], CPU) for _ in range(2)], []
    runners = [StepRunner(method) for method in methods]
    runners[0].graphs = graphs.GraphedUpdate(methods[0], runners[0].optimizers, runners[0]._update_eagerly)
    for runner in runners:
        steps = [runner.run(step) for step in range(runner.method.schedule.steps)]
        losses.append([float(scalars["loss/total"]) for scalars in steps])
    assert losses[0] == losses[1]
    assert have_equal_weights(*(method.model for method in methods))
    return methods[0].execution_info


@pytest.mark.parametrize("name", ["ucat-srdc", "both", "tuned"])
def test_replayed_steps_equal_eager_steps(name):
    assert train_both_ways(name) == {"mode": "cuda-graph"}


def test_a_reassigned_buffer_is_captured_again(monkeypatch):
    def before_step(method, step):
        if step in (0, 5):
            method.register_buffer("factor", torch.tensor(1.0 + step))

    monkeypatch.setattr(Supervised, "before_step", before_step)
    monkeypatch.setattr(
        Supervised,
        "compute_supervised_losses",
        lambda method, features, logits, labels: {"loss/test": method.factor * logits.square().mean()},
    )
    assert train_both_ways("supervised") == {"mode": "cuda-graph"}


def test_a_replay_that_differs_is_reported_and_training_continues_eagerly(monkeypatch, capsys):
    hidden = {}
    monkeypatch.setattr(Supervised, "before_step", lambda method, step: hidden.update(factor=1 + step))
    monkeypatch.setattr(
        Supervised,
        "compute_supervised_losses",
        lambda method, features, logits, labels: {"loss/test": hidden["factor"] * logits.square().mean()},
    )
    execution = train_both_ways("supervised")
    assert execution["mode"] == "eager"
    assert "a replay differs" in execution["reason"]
    assert execution["reason"] in capsys.readouterr().err


def test_a_failed_capture_is_reported_and_leaves_no_partial_update(monkeypatch):
    def fail_after_running(function, pool_owner):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "capture_graph", fail_after_running)
    assert "capture failed: operation not permitted" in train_both_ways("supervised")["reason"]


def test_an_update_that_waits_for_the_device_is_not_captured(monkeypatch, recwarn):
    compute_losses = Supervised.compute_losses

    def synchronize_and_compute(method, batch, phase):
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return compute_losses(method, batch, phase)

    monkeypatch.setattr(Supervised, "compute_losses", synchronize_and_compute)
    assert f"waits for the device at {__file__}" in train_both_ways("supervised")["reason"]


def test_a_graphed_model_equals_the_model_on_padded_batches(monkeypatch):
    monkeypatch.setattr(graphed, "_EAGER_CALL_COUNT", 0)
    model = make_small_model().eval().requires_grad_(False)
    replayed = graphed.GraphedModel(model)
    for image_count in (7, 3, 12):
        images = torch.rand(image_count, 3, 20, 20)
        actual, expected = (pgd.compute_input_gradient(each, images, torch.tanh) for each in (replayed, model))
        torch.testing.assert_close([*actual, replayed(images)], [*expected, expected[0]])
    assert sorted(replayed.graphs) == [(8, False), (8, True), (16, False), (16, True)]


@pytest.mark.parametrize("cause", ["waits for the device", "out of memory"])
def test_a_model_that_cannot_be_captured_is_attacked_eagerly(monkeypatch, capsys, recwarn, cause):
    def run_model(images):
        if cause == "waits for the device":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return images.flatten(1).square()

    def fail_to_capture(function, pool_owner=None):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(graphed, "_EAGER_CALL_COUNT", 0)
    monkeypatch.setattr(graphed, "capture_graph", fail_to_capture)
    model, images = graphed.GraphedModel(run_model), torch.rand(3, 3, 2, 2)
    for _ in range(2):
        torch.testing.assert_close(pgd.compute_input_gradient(model, images, torch.ones_like)[1], 2 * images)
    assert capsys.readouterr().err.count(cause) == 1
