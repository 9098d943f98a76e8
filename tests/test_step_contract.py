"""Every registered row's `update` can be replayed as a CUDA graph. Checked on a CPU, by comparing operator traces."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robustcore.models.fused import FusedConvolution
from robustcore.runtime import randomness
from robustcore.training.supervised import Supervised
from tests.methods import build_method, plan_training_jobs
from tests.support import CPU

SPECS = plan_training_jobs()
HOST_READS = {"cpu", "numpy", "tolist", "item", "__bool__", "__float__", "__int__"}
# These wait for the device, or copy a host value to it.
FORBIDDEN_OPERATORS = {"_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "bincount", "_unique2"}


class HostReadDetector(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert getattr(function, "__name__", None) not in HOST_READS, f"update calls {function}"
        return function(*args, **(kwargs or {}))


class OperatorTrace(TorchDispatchMode):
    """Records scalars by value, temporary tensors by order of creation, and all other tensors by address."""

    def __init__(self):
        super().__init__()
        self.calls, self.storage_names, self.tensors = [], {}, []

    def describe(self, value, is_output=False):
        if not isinstance(value, torch.Tensor):
            return None if isinstance(value, torch.ScriptObject) else repr(value)
        self.tensors.append(value)  # Keeps its address from being reused.
        address = value.untyped_storage().data_ptr()
        name = self.storage_names.setdefault(address, f"temporary {len(self.calls)}" if is_output else address)
        return name, value.storage_offset(), value.shape, value.stride(), value.dtype

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in FORBIDDEN_OPERATORS, f"update calls {name}"
        if name.startswith("index") and isinstance(args[1], list):
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "update indexes by a mask"
        arguments = [self.describe(value) for value in tree_leaves((args, kwargs))]
        result = operator(*args, **(kwargs or {}))
        self.calls.append((name, arguments, [self.describe(value, is_output=True) for value in tree_leaves(result)]))
        return result


def check_step_contract(method):
    """After the first step of a phase, which may create state, all its steps must run the same operators."""
    optimizers, static_batches, traces = method.train().build_optimizers(), {}, {}
    for step in range(method.schedule.steps):
        randomness.reseed(CPU, 0, step)
        method.before_step(step)
        for optimizer in optimizers:
            optimizer.set_progress(step / method.schedule.steps)
        phase, batch = method.get_phase(step), method.load_batch(step)
        if phase not in static_batches:
            static_batches[phase] = {name: tensor.clone() for name, tensor in batch.items()}
            method.update(batch, phase, optimizers)
            continue
        assert batch.keys() == static_batches[phase].keys()
        static_batch = {name: tensor.copy_(batch[name]) for name, tensor in static_batches[phase].items()}
        batch = {name: tensor.clone() for name, tensor in batch.items()}
        with HostReadDetector(), OperatorTrace() as trace:
            method.update(static_batch, phase, optimizers)
        assert all(torch.equal(static_batch[name], batch[name]) for name in batch), "update modifies its batch"
        is_equal = trace.calls == traces.setdefault(phase, trace).calls
        assert is_equal, f"step {step} runs other operators or arguments than the earlier steps of its phase"
    assert traces


@pytest.fixture(autouse=True)
def use_public_convolutions(monkeypatch):
    monkeypatch.setattr(FusedConvolution, "supports", lambda layer: False)


@pytest.mark.parametrize("name", SPECS)
def test_every_training_job_meets_the_step_contract(name):
    check_step_contract(build_method(SPECS[name], CPU))


@pytest.mark.parametrize(
    ("get_factor", "message"),
    [
        (lambda method, labels: method.weight, "other operators"),
        (lambda method, labels: method.reassigned, "other operators"),
        (lambda method, labels: float(labels[0]), "update calls"),
        (lambda method, labels: labels[labels > 2].sum(), "mask"),
    ],
    ids=["scheduled float", "reassigned tensor", "host read", "boolean index"],
)
def test_the_check_rejects_an_update_that_a_graph_cannot_replay(monkeypatch, get_factor, message):
    def before_step(method, step):
        method.weight, method.reassigned = step / 10, torch.ones(())

    def compute_supervised_losses(method, features, logits, labels):
        return {"loss/test": get_factor(method, labels) * logits.square().mean()}

    monkeypatch.setattr(Supervised, "before_step", before_step)
    monkeypatch.setattr(Supervised, "compute_supervised_losses", compute_supervised_losses)
    with pytest.raises(AssertionError, match=message):
        check_step_contract(build_method(SPECS["supervised"], CPU))
