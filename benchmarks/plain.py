"""The peers of `step`: plain eager fp32 steps, with no memory format, frozen copy or cached result.

They take their batches, losses and state from our method, so that only the passes through the network differ.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robustcore.models.classifier import Classifier
from robustcore.training.losses import batch_pair_loss
from sourcefree import shot
from sourcefree.adaptation import Adaptation
from ucat.sal import sal_loss
from ucat.srdc import compute_ramp
from ucat.target import TargetTraining, kl_loss


class Network(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.contiguous_format)

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.model.neck(self.model.backbone((images - self.model.mean) / self.model.std))
        return features, self.model.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(images)[1]


class Ucat:
    """The 43 passes of UCAT's released code. A forward pass or an input gradient is one, a full backward pass two."""

    def __init__(self, method: TargetTraining) -> None:
        self.method, self.network = method, Network(method.model)
        self.generator = copy.deepcopy(self.network).eval()

    def __call__(self, step: int) -> dict[str, Tensor]:
        method, network, config = self.method, self.network, self.method.config
        assert config.attack
        assert config.sal
        assert method.srdc
        attack, source_rows = config.attack, method.sampler.draw()
        indices, images = method.draw(method.target, step, config.target_augmentation)
        images, labels = images.contiguous(), method.source.labels[source_rows]
        adversarial = images + 0.001 * torch.randn_like(images)
        network.eval()
        for _ in range(attack.steps):  # 10 x 3 passes
            adversarial.requires_grad_()
            loss = F.kl_div(network(adversarial).log_softmax(dim=1), network(images).softmax(dim=1), reduction="sum")
            adversarial = adversarial.detach() + attack.step_size * torch.autograd.grad(loss, adversarial)[0].sign()
            adversarial = adversarial.clamp(images - attack.eps, images + attack.eps).clamp(0, 1)
        network.train()
        pseudo_labels = self.generator(images).argmax(dim=1)  # 1 pass
        both = network.embed(torch.cat([images, adversarial]))  # 2 x 3 passes
        (features, adversarial_features), (logits, adversarial_logits) = (part.chunk(2) for part in both)
        with method.freeze_batch_norm_stats():
            source_images = method.source.images.batch(source_rows, method.device, config.source_augmentation)
            source, target = network.embed(source_images.contiguous()), network.embed(images)  # 2 x 3 passes
        anchors, valid = method.source_anchors[source_rows], method.valid[indices]
        ramp = compute_ramp(step / method.schedule.steps)
        kmeans_weight = 1 if step < method.schedule.steps_per_epoch else method.srdc.config.kmeans_share
        return method.srdc(source, labels, target, indices, ramp, kmeans_weight) | {
            "loss/kl": config.kl_weight * kl_loss(logits, adversarial_logits),
            "loss/sal": sal_loss(
                features, adversarial_features, pseudo_labels, valid, anchors, labels, config.sal.pairs
            ),
        }


class SourceFree:
    def __init__(self, method: Adaptation) -> None:
        import torchattacks

        attack = method.config.attack
        assert attack
        self.method, self.network = method, Network(method.model)
        self.attack = torchattacks.PGD(self.network, attack.eps, attack.step_size, attack.steps)

    def __call__(self, step: int) -> dict[str, Tensor]:
        method, config = self.method, self.method.config
        assert config.pairs
        indices, images = method.draw(method.target, step, config.augmentation)
        labels = method.pseudo_labels[indices]
        features, logits = self.network.embed(self.attack(images.contiguous(), labels))
        return {
            "loss/entropy": config.weights.entropy * shot.entropy_loss(logits),
            "loss/diversity": config.weights.diversity * shot.diversity_loss(logits),
            "loss/pseudo_label": config.weights.pseudo_label * F.cross_entropy(logits, labels),
            "loss/pairs": batch_pair_loss(F.normalize(features, dim=1), labels, config.pairs),
        }
