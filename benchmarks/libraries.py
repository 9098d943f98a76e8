"""Each of our attacks as an outside library runs it, on a plain model."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.config import Threat, parse_attack
from robustcore.data.images import get_inference_batch_size

_APGD = ["apgd-ce", "apgd-t"]
_SUITE_ATTACKS = {"apgd": _APGD, "square": ["square"], "autoattack": [*_APGD, "fab-t", "square"]}


def compute_robust_mask(model: nn.Module, images: Tensor, labels: Tensor, attack: str, threat: Threat) -> Tensor:
    """Return which images are classified correctly both when clean and after the library's attack."""
    size = get_inference_batch_size(images.shape[2], images.device)
    torch.manual_seed(0)
    if attack in _SUITE_ATTACKS:
        adversarial = _run_suite(model, images, labels, attack, threat, size)
    else:
        batches = zip(images.split(size), labels.split(size), strict=True)
        adversarial = torch.cat([_run_single_attack(model, x, y, attack, threat) for x, y in batches])
    with torch.no_grad():
        clean, attacked = (torch.cat([model(x).argmax(dim=1) for x in xs.split(size)]) for xs in (images, adversarial))
    return (clean == labels) & (attacked == labels)


def _run_suite(model: nn.Module, images: Tensor, labels: Tensor, attack: str, threat: Threat, size: int) -> Tensor:
    from pyautoattack import AutoAttack

    suite = AutoAttack(model, eps=threat.eps, seed=0, version="standard", device=images.device)
    suite.attacks_to_run = _SUITE_ATTACKS[attack]
    return suite.run_standard_evaluation(images, labels, batch_size=size)[0]


def _run_single_attack(model: nn.Module, images: Tensor, labels: Tensor, attack: str, threat: Threat) -> Tensor:
    import torchattacks

    family, steps = parse_attack(attack)
    if family == "fab":
        return torchattacks.FAB(model, eps=threat.eps, steps=steps)(images, labels)
    if family != "cw":
        return getattr(torchattacks, family.upper())(model, threat.eps, threat.step_size, steps)(images, labels)
    # The libraries' CW is an L2 attack, so the peer is this loop.
    adversarial = images + threat.eps * (2 * torch.rand_like(images) - 1)
    for _ in range(steps):
        logits = model(adversarial := adversarial.clamp(0, 1).requires_grad_())
        label_mask = F.one_hot(labels, logits.shape[1]).bool()
        loss = (logits.masked_fill(label_mask, -1e9).amax(dim=1) - logits[label_mask]).sum()
        adversarial = adversarial.detach() + threat.step_size * torch.autograd.grad(loss, adversarial)[0].sign()
        adversarial = images + (adversarial - images).clamp(-threat.eps, threat.eps)
    return adversarial.clamp(0, 1)
