from itertools import product

import pytest
import torch
from torch import nn

from robustcore.models import winograd
from robustcore.models.frozen import FrozenView
from robustcore.models.fused import FusedConvolution, FusedResidualBlock
from tests.support import make_small_model


@pytest.mark.parametrize(("channels", "stride"), list(product((3, 8), (1, 2, 3, 4))))
def test_a_fused_convolution_has_torchs_output_and_input_gradient(channels, stride, monkeypatch):
    monkeypatch.setattr(FusedConvolution, "_prefers_forward_kernel", lambda *_: True)  # Else fp32 rarely uses it.
    torch.manual_seed(0)
    for kernel, padding, relu in product((1, 2, 3, 4, 6, 7), range(4), (False, True)):
        plain = nn.Conv2d(channels, 5, kernel, stride, padding).requires_grad_(False)
        if not FusedConvolution.supports(plain):
            assert padding >= kernel
            continue
        fused = FusedConvolution(plain, relu)
        for shape in ((2, channels, 12, 12), (1, channels, 9, 14)):
            images = torch.randn(shape, requires_grad=True)
            actual, expected = fused(images), plain(images).relu() if relu else plain(images)
            direction = torch.randn_like(expected)
            gradients = [torch.autograd.grad(output, images, direction)[0] for output in (actual, expected)]
            torch.testing.assert_close([actual, gradients[0]], [expected, gradients[1]], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [{"padding": "same"}, {"groups": 2}, {"dilation": 2}, {"stride": (1, 2)}])
def test_other_convolutions_are_left_alone(options):
    assert not FusedConvolution.supports(nn.Conv2d(4, 4, 3, **options))


def compute_output_and_gradient(model, images):
    logits = model(leaf := images.clone().requires_grad_())
    return logits, torch.autograd.grad(logits[:, 1].sum(), leaf)[0]


@pytest.mark.parametrize(
    ("backbone", "block_count"),
    [("resnet10t", 1), ("resnet26", 8), ("torchvision/resnet18", 8), ("seresnet18", 0), ("mobilenetv3_small_050", 0)],
)
def test_a_fused_view_follows_the_model_after_a_refresh(backbone, block_count):
    model, images = make_small_model(backbone=backbone, size=36).eval(), torch.rand(2, 3, 36, 36)
    view = FrozenView(model, fused=True)
    assert view.fused_layers
    assert sum(isinstance(module, FusedResidualBlock) for module in view.modules()) == block_count
    view(images)
    model.load_state_dict(make_small_model(backbone=backbone, size=36, seed=1).state_dict())
    view.refresh()
    for actual, expected in zip(*(compute_output_and_gradient(each, images) for each in (view, model)), strict=True):
        assert (actual - expected).norm() <= 0.01 * expected.norm()


def test_a_fused_operator_that_fails_the_self_check_is_not_used(monkeypatch, capsys):
    backpropagate = FusedConvolution.backpropagate
    monkeypatch.setattr(FusedConvolution, "backpropagate", lambda *arguments: -backpropagate(*arguments))
    model, images = make_small_model().eval(), torch.rand(2, 3, 20, 20)
    view = FrozenView(model, fused=True)
    assert "Not using fused operators" in capsys.readouterr().err
    torch.testing.assert_close(*(compute_output_and_gradient(each, images) for each in (view, model)))


@pytest.mark.parametrize("shape", [(8, 128, 7, 8), (2, 130, 14, 15)])
def test_the_winograd_convolution_equals_the_direct_one(shape):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(shape[1], 128, 3, padding=1).requires_grad_(False), torch.randn(shape, requires_grad=True)
    assert winograd.choose_tile_size(images) == 4
    outputs = [FusedConvolution(plain, relu=False)(images), plain(images)]
    direction = torch.randn_like(outputs[1])
    gradients = [torch.autograd.grad(output, images, direction)[0] for output in outputs]
    torch.testing.assert_close([outputs[0], gradients[0]], [outputs[1], gradients[1]], rtol=0, atol=1e-4)
