import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from robustcore.models import cpu_convolution, winograd


def compute_output_and_gradients(model, images, use_checkpoint=False):
    images = images.clone().requires_grad_()
    output = checkpoint(model, images, use_reentrant=False) if use_checkpoint else model(images)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, [images, *model.parameters()], direction)]


@pytest.mark.parametrize(
    ("kernel", "stride", "shape", "tile_size", "tolerance"),
    [
        (3, 1, (17, 64, 14, 13), 7, 2e-4),
        (3, 1, (9, 64, 8, 7), 4, 1e-5),
        (3, 1, (2, 64, 5, 5), None, 1e-5),
        (3, 2, (2, 64, 9, 8), None, 1e-5),
        (1, 1, (2, 64, 5, 6), None, 1e-5),
        (1, 2, (2, 64, 7, 6), None, 1e-5),
    ],
)
@pytest.mark.parametrize("use_checkpoint", [False, True])
def test_outputs_and_gradients_equal_torchs_in_float64(kernel, stride, shape, tile_size, tolerance, use_checkpoint):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 72, kernel, stride, kernel // 2), nn.SiLU(inplace=True))
    images, layers = torch.randn(shape), cpu_convolution.list_supported_layers(model)
    assert layers == [model[0]]
    assert winograd.choose_tile_size(images) == tile_size
    expected = compute_output_and_gradients(copy.deepcopy(model).double(), images.double())
    with cpu_convolution.use_fast_kernels(layers):
        actual = compute_output_and_gradients(model, images, use_checkpoint)
    errors = [float((left - right).norm() / right.norm()) for left, right in zip(actual, expected, strict=True)]
    assert max(errors) < tolerance
    assert "_conv_forward" not in vars(model[0])


def test_a_gradient_penalty_has_torchs_second_derivative():
    torch.manual_seed(0)
    layer, images = nn.Conv2d(64, 64, 3, padding=1), torch.randn(8, 64, 8, 8, requires_grad=True)

    def differentiate_penalty():
        (gradient,) = torch.autograd.grad(layer(images).square().sum(), images, create_graph=True)
        return torch.autograd.grad(gradient.square().mean(), layer.weight)[0]

    with cpu_convolution.use_fast_kernels([layer]):
        actual = differentiate_penalty()
    torch.testing.assert_close(actual, differentiate_penalty())
