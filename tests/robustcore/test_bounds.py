"""Interval bounds: soundness, tightness, and the refusal of unsupported layers."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock
from torchvision.transforms import Normalize

from robustcore.attacks.bounds import compute_worst_case_logits
from robustcore.config import Threat
from robustcore.errors import UserError
from robustcore.evaluation.certificates import certify_images
from robustcore.evaluation.evaluator import Evaluator
from tests.support import RUN, make_dataset, make_random_dataset, make_small_model

SIDE = 6


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


LAYERS = {
    "convolution": lambda: nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"),
    "batch norm": lambda: nn.BatchNorm2d(3),
    "residual block": lambda: BasicBlock(3, 3),
    "normalize": lambda: Normalize([0.5] * 3, [0.5, -0.3, 2]),
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky relu": lambda: nn.LeakyReLU(0.2),
    "relu6": nn.ReLU6,
    "hardtanh": lambda: nn.Hardtanh(0.2, 0.7, inplace=True),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "dropout": nn.Dropout,
    "max pool": lambda: nn.MaxPool2d(3, 1, 1),
    "average pool": lambda: nn.AvgPool2d(3, 1, 1),
    "arithmetic": lambda: Lambda(lambda x: -(1 - 2 * x) / -3 + x - 0.1),
    "matrix products": lambda: Lambda(lambda x, matrix=torch.randn(SIDE, SIDE) / 2: matrix @ x @ matrix),  # noqa: B008
    "concatenation": lambda: Lambda(lambda x: torch.cat([x[:, 2:], x.mean(1, keepdim=True), x[:, :1]], dim=1)),
    "resize": lambda: Lambda(lambda x: F.interpolate(x[:, :, ::2, ::2], SIDE, mode="bilinear")),
}


def build_random_network(layers, seed, last_layer=None):
    torch.manual_seed(seed)
    head = nn.Linear(3 * SIDE**2, 4)
    network = nn.Sequential(Lambda(torch.clone), *layers, nn.Flatten(), head, last_layer or nn.Identity())
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean):
                nn.init.normal_(tensor)
    return network.eval().requires_grad_(False)


def build_evaluator(network, image_count=24, size=SIDE):
    """The labels are the network's own predictions."""
    data = make_random_dataset(image_count, size=size)
    predictions = Evaluator(network, data, RUN).predict()
    class_count = network(torch.zeros(2, 3, size, size)).shape[1]
    return Evaluator(network, make_dataset(data.images.pixels, predictions, class_count), RUN)


def check_bounds_hold(network, images, eps):
    """Compare the bounds with the logits at random corners of the ball, and at the end of an attack on each logit."""
    labels = torch.arange(len(images)) % 4
    logits, bounds = compute_worst_case_logits(network, images, labels, eps)
    torch.testing.assert_close(logits, network(images))
    assert bounds.isfinite().all()
    for class_index in range(4):
        current = images + eps * torch.randn_like(images).sign()
        for _ in range(4):
            current = current.clamp(images - eps, images + eps).clamp(0, 1).detach().requires_grad_()
            logits = network(current)
            differences = logits - logits.gather(1, labels[:, None])
            assert (differences <= bounds + 1e-5 * (1 + bounds.abs())).all()
            current = current + 2 * eps * torch.autograd.grad(differences[:, class_index].sum(), current)[0].sign()


@pytest.mark.parametrize("name", LAYERS)
def test_bounds_of_each_layer_are_sound(name):
    check_bounds_hold(build_random_network([LAYERS[name]()], 0), torch.rand(8, 3, SIDE, SIDE), 0.1)


@pytest.mark.parametrize("seed", range(12))
def test_no_attack_breaks_a_certified_image_of_a_random_network(seed):
    torch.manual_seed(seed)
    layers = [list(LAYERS.values())[index]() for index in torch.randint(len(LAYERS), (4,))]
    network = build_random_network(layers, seed, nn.Tanh() if seed % 3 == 0 else None)
    evaluator, certified_count = build_evaluator(network), 0
    for eps in (1e-4, 0.003, 0.03, 0.2):
        check_bounds_hold(network, torch.rand(8, 3, SIDE, SIDE), eps)
        certified = certify_images(evaluator, eps)
        assert torch.equal(
            evaluator.find_robust("pgd-8+cw-8", Threat(eps=eps, step_size=eps / 2), certified), certified
        )
        certified_count += int(certified.sum())
    assert certified_count > 0


def test_bounds_of_a_linear_model_are_exact():
    torch.manual_seed(0)
    model, image = nn.Sequential(nn.Flatten(), nn.Linear(3, 5)), torch.tensor([0.05, 0.5, 1.0]).view(1, 3, 1, 1)
    corners = (image + 0.2 * torch.tensor([*itertools.product((-1, 1), repeat=3)]).view(8, 3, 1, 1)).clamp(0, 1)
    expected = (model(corners) - model(corners)[:, 2:3]).amax(dim=0, keepdim=True)
    torch.testing.assert_close(compute_worst_case_logits(model, image, torch.tensor([2]), 0.2)[1], expected)


@pytest.mark.parametrize(
    ("backbone", "head"),
    [
        ("convnet", "bottleneck"),
        ("ibpnet", "hidden"),
        *itertools.product(["lenet", "clampnet", "resnet18"], ["linear"]),
    ],
)
def test_classifiers_are_supported(backbone, head):
    evaluator = build_evaluator(make_small_model(backbone=backbone, head=head).eval(), 4, size=20)
    assert certify_images(evaluator, 0).all()
    assert not certify_images(evaluator, 0.5).any()


def test_batch_norm_in_training_mode_uses_the_statistics_of_the_clean_batch():
    network, images = build_random_network([nn.BatchNorm2d(3, momentum=1)], 0), torch.rand(64, 3, SIDE, SIDE)
    labels = torch.zeros(64, dtype=torch.long)
    actual = compute_worst_case_logits(network.train(), images, labels, 0.1)
    assert network[1].num_batches_tracked == 1
    expected = compute_worst_case_logits(network.eval(), images, labels, 0.1)
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)  # The running variance is the unbiased one.


def modify_a_view(inputs):
    inputs[:, 0].mul_(-5)
    return inputs


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GELU(), "'gelu'"),
        (nn.SiLU(), "'silu'"),
        (nn.LayerNorm(SIDE), "'layer_norm'"),
        (nn.LeakyReLU(-1), "'leaky_relu'"),
        (Lambda(lambda x: x * x), "'mul'"),
        (Lambda(lambda x: x - x.mean()), "'sub'"),
        (Lambda(lambda x: torch.div(torch.ones(()), x + 1)), "'div'"),
        (Lambda(lambda x: torch.add(x, x, alpha=-2)), "'add'"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), "'gt'"),
        (Lambda(lambda x: x.data), "'data'"),
        (Lambda(lambda x: x.to(torch.half).float()), "fp32"),
        (Lambda(lambda x: F.dropout(x, training=True)), "'dropout'"),
        (Lambda(lambda x: F.interpolate(x, SIDE, mode="bicubic")), "'interpolate'"),
        (Lambda(lambda x: x.flatten(1).softmax(dim=1)), "do not support this model"),
        (Lambda(modify_a_view), "in place"),
        (Lambda(lambda x: torch.zeros_like(x).add_(x)), "in place"),
        (Lambda(lambda x: torch.mul(x, 2, out=torch.empty_like(x))), "in place"),
    ],
)
def test_unsupported_layers_are_refused(layer, message):
    with pytest.raises(UserError, match=message):
        certify_images(build_evaluator(build_random_network([layer], 0)), 0.01)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_branch_is_refused():
    scripted = torch.jit.script(nn.Conv2d(3, 3, 1))
    with pytest.raises(UserError, match="Interval bounds"):
        certify_images(build_evaluator(build_random_network([Lambda(lambda x: x + scripted(x))], 0)), 0.01)
