"""The peers of `later`: each later row's step as a plain eager fp32 loop, written from its formula.

They take their batches, random starts, auxiliary networks and optimisers from our method.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.plain import Network
from robustcore.training.method import Batch, Scalars
from robustmethods.later.losses import compute_domain_loss, reverse_gradient


def compute_kl(reference_logits: Tensor, logits: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), reference_logits.log_softmax(1), reduction="batchmean", log_target=True)


class PlainStep:
    """`run` takes one step of `method`, and returns the losses of its network."""

    def __init__(self, method: Any) -> None:
        self.method, self.network = method.to(method.device).train(), Network(method.model)
        self.settings, self.optimizers = method.config.settings, method.build_optimizers()
        if hasattr(method, "teacher"):
            self.teacher = Network(method.teacher.model)
        elif hasattr(method, "_teacher"):
            self.teacher = Network(copy.deepcopy(method._teacher[0].source)).eval()

    def run(self, step: int) -> Scalars:
        for optimizer in self.optimizers:
            optimizer.set_progress(step / self.method.schedule.steps)
        batch = {name: value.contiguous() for name, value in self.method.load_batch(step).items()}
        losses: Scalars = getattr(self, f"compute_{type(self.method).__name__.lower()}_losses")(batch)
        if any(value.requires_grad for value in losses.values()):
            self.optimizers[0].minimize(torch.stack(list(losses.values())).sum())
        return {f"loss/{name}": value.detach() for name, value in losses.items()}

    def attack(self, images: Tensor, batch: Batch, compute_loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """PGD in eval mode on `compute_loss(features, logits)`."""
        self.network.eval()
        attacked = (images + batch["offset"]).clamp(0, 1)
        for _ in range(self.method.config.attack.steps):
            (gradient,) = torch.autograd.grad(compute_loss(*self.network.embed(attacked.requires_grad_())), attacked)
            attacked = attacked.detach() + batch["step_size"] * gradient.sign()
            attacked = attacked.clamp(images - batch["eps"], images + batch["eps"]).clamp(0, 1)
        self.network.train()
        return attacked

    def attack_labels(self, images: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        return self.attack(images, batch, lambda _, logits: F.cross_entropy(logits, labels))

    def compute_dann_losses(self, batch: Batch) -> Scalars:
        features, logits = self.network.embed(torch.cat([batch["source_images"], batch["target_images"]]))
        domain_loss = compute_domain_loss(self.method.discriminator(reverse_gradient(features, batch["ramp"])))
        source_loss = F.cross_entropy(logits.chunk(2)[0], batch["source_labels"])
        return {"source": source_loss, "domain": self.settings["domain_weight"] * domain_loss}

    def compute_mdd_losses(self, batch: Batch, is_teacher: bool = False) -> Scalars:
        network = self.teacher if is_teacher else self.network
        disparity = self.method.teacher_disparity if is_teacher else self.method.disparity
        features, logits = network.embed(torch.cat([batch["source_images"], batch["target_images"]]))
        source_loss = F.cross_entropy(logits.chunk(2)[0], batch["source_labels"])
        return {"source": source_loss, "disparity": disparity(features, logits, batch["ramp"])}

    def compute_adversarialtraining_losses(self, batch: Batch) -> Scalars:
        attacked = self.attack_labels(batch["images"], batch["labels"], batch)
        return {"adversarial": F.cross_entropy(self.network(attacked), batch["labels"])}

    def compute_trades_losses(self, batch: Batch) -> Scalars:
        reference = _predict_logits(self.network, batch["images"])
        attacked = self.attack(batch["images"], batch, lambda _, logits: compute_kl(reference, logits))
        clean_logits, logits = self.network(torch.cat([batch["images"], attacked])).chunk(2)
        kl_loss = self.settings["kl_weight"] * compute_kl(clean_logits, logits)
        return {"clean": F.cross_entropy(clean_logits, batch["labels"]), "kl": kl_loss}

    def align_domains(self, source_images: Tensor, target_images: Tensor, batch: Batch) -> tuple[Scalars, Tensor]:
        """Step the discriminator. Return the source and domain losses, and the target's logits."""
        features, logits = self.network.embed(torch.cat([source_images, target_images]))
        for _ in range(self.settings["discriminator_steps"]):
            self.optimizers[1].minimize(compute_domain_loss(self.method.discriminator(features.detach())))
        domain_loss = -self.settings["domain_weight"] * compute_domain_loss(self.method.discriminator(features))
        source_logits, target_logits = logits.chunk(2)
        return {"source": F.cross_entropy(source_logits, batch["source_labels"]), "domain": domain_loss}, target_logits

    def compute_atuda_losses(self, batch: Batch) -> Scalars:
        attacked = self.attack_labels(batch["source_images"], batch["source_labels"], batch)
        return self.align_domains(attacked, batch["target_images"], batch)[0]

    def compute_dart_losses(self, batch: Batch) -> Scalars:
        own_labels = _predict_logits(self.network, batch["target_images"]).argmax(dim=1)
        target_weight, domain_weight = self.settings["target_weight"], self.settings["domain_weight"]

        def compute_attack_loss(features: Tensor, logits: Tensor) -> Tensor:
            domain_loss = F.softplus(self.method.discriminator(features)).mean() / 2
            return target_weight * F.cross_entropy(logits, own_labels) - domain_weight * domain_loss

        attacked = self.attack(batch["target_images"], batch, compute_attack_loss)
        losses, logits = self.align_domains(batch["source_images"], attacked, batch)
        labels = self.method.pseudo_labels[batch["target_indices"]]
        return losses | {"target": target_weight * F.cross_entropy(logits, labels)}

    def compute_srouda_losses(self, batch: Batch) -> Scalars:
        """Steps both models itself, because the teacher's loss depends on the student's step."""
        views, source_labels = (
            [batch[f"{name}_images"] for name in ("source", "plain", "strong")],
            batch["source_labels"],
        )
        source, plain, strong = self.teacher(torch.cat(views)).split([len(view) for view in views])
        confidences, labels = (probabilities := plain.detach().softmax(dim=1)).max(dim=1)
        with torch.no_grad(), self.method.freeze_batch_norm_stats():
            previous_loss = F.cross_entropy(self.network(views[0]), source_labels)
        loss = F.cross_entropy(self.network(self.attack_labels(views[2], labels, batch)), labels)
        self.optimizers[0].minimize(loss)
        with torch.no_grad(), self.method.freeze_batch_norm_stats():
            feedback = F.cross_entropy(self.network(views[0]), source_labels) - previous_loss
        is_confident = confidences >= self.settings["threshold"]
        consistency = (is_confident * F.cross_entropy(strong, probabilities, reduction="none")).mean()
        feedback_loss = feedback * F.cross_entropy(strong, strong.argmax(dim=1))
        self.optimizers[1].minimize(F.cross_entropy(source, source_labels) + consistency + feedback_loss)
        return {"adversarial": loss.detach()}

    def compute_tarot_losses(self, batch: Batch) -> Scalars:
        self.optimizers[1].minimize(torch.stack(list(self.compute_mdd_losses(batch, is_teacher=True).values())).sum())
        images, weight = batch["target_images"], self.settings["mdd_weight"]
        labels = _predict_logits(self.teacher, images).argmax(dim=1)
        attacked = self.attack_labels(images, labels, batch)
        source = [output[: len(images)] for output in self.network.embed(torch.cat([batch["source_images"], images]))]
        target = self.network.embed(attacked)
        return {
            "target": F.cross_entropy(target[1], labels),
            "source": weight * F.cross_entropy(source[1], batch["source_labels"]),
            "disparity": weight
            * self.method.disparity(*map(torch.cat, zip(source, target, strict=True)), batch["ramp"]),
        }

    def compute_rat_losses(self, batch: Batch) -> Scalars:
        reference, temperature = _predict_logits(self.teacher, batch["images"]), self.settings["temperature"]
        attacked = self.attack(batch["images"], batch, lambda _, logits: compute_kl(reference, logits))
        mixed = torch.lerp(reference, _predict_logits(self.teacher, attacked), self.settings["mix_weight"])
        return {"distillation": temperature**2 * compute_kl(mixed / temperature, self.network(attacked) / temperature)}


@torch.no_grad()
def _predict_logits(network: Network, images: Tensor) -> Tensor:
    was_training, logits = network.training, network.eval()(images)
    network.train(was_training)
    return logits
