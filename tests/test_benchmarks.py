"""That the benchmarks compare like with like. Their times are not tested."""

import pytest
import torch

from benchmarks import plain, step
from benchmarks.comparison import Options
from robustcore.models.backbones import SmallNetwork
from robustcore.runtime import randomness
from tests.checks import gpu
from tests.support import CPU

BATCH = 16


def build_method(paper, tmp_path):
    method = step.build_method(
        step.Case(paper, "office31/A:W", "lenet", 20, BATCH, 8, 1),
        "compute.precision=fp32",
        Options("cpu", 1, tmp_path),
        CPU,
    )
    method.before_step(0)
    randomness.reseed(CPU, 0, 0)
    return method


def count_passes(losses):
    """Of one batch through the backbone: 1 forward, then 1 for an input gradient or 2 for the weights' too."""
    counts = []

    def count(module, inputs, features):
        if isinstance(module, SmallNetwork):
            counts.append(batches := len(features) / BATCH)
            if features.requires_grad:
                features.register_hook(
                    lambda _, cost=1 if inputs[0].requires_grad else 2: counts.append(cost * batches)
                )

    with torch.nn.modules.module.register_module_forward_hook(count):
        sum(value for name, value in losses(0).items() if name.startswith("loss/")).backward()
    return sum(counts)


def test_the_peer_makes_the_43_passes_of_the_released_code_and_we_make_30(tmp_path):
    assert count_passes(plain.Ucat(build_method("ucat", tmp_path))) == 43
    method = build_method("ucat", tmp_path)
    assert count_passes(lambda step: method.compute_losses(method.load_batch(step), None)) == 30


@pytest.mark.parametrize(("paper", "peer"), [("ucat", plain.Ucat), ("sourcefree", plain.SourceFree)])
def test_the_peer_computes_our_losses(tmp_path, paper, peer):
    method = build_method(paper, tmp_path)
    ours = method.compute_losses(method.load_batch(0), None)
    for name, value in peer(build_method(paper, tmp_path))(0).items():
        assert not name.startswith("loss/") or ours[name].item() == pytest.approx(value.item(), rel=0.1, abs=0.02)


def test_the_gpu_check_compares_attacks_on_a_cpu(workdir):
    (result,) = gpu.check_attacks(CPU, workdir, {"pgd-2": 40}).values()
    assert result["device"] > 30
