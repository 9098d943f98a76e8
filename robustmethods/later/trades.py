"""TRADES(src) and TRADES(tgt, pseudo), two baselines of DART."""

from collections.abc import Hashable

import torch
from torch.nn import functional as F

from robustcore.training.method import Batch, Scalars
from robustmethods.later.adversarial_training import AdversarialTraining
from robustmethods.later.config import AdamSettings, LossWeight
from robustmethods.later.losses import compute_divergences


class Settings(AdamSettings):
    kl_weight: LossWeight = 1.0


class Trades(AdversarialTraining):
    """CE(f(x), y) + kl_weight * KL(p(x), p(x')), where x' maximises that divergence."""

    batches_per_step, is_attack_label_free = 2, True

    def compute_losses(self, batch: Batch, phase: Hashable) -> Scalars:
        images = torch.cat([batch["images"], self.attack(batch["images"], None, self.config.attack, batch)])
        clean_logits, attacked_logits = self.embed(images)[1].chunk(2)
        return {
            "loss/clean": F.cross_entropy(clean_logits, batch["labels"]),
            "loss/kl": self.config.settings["kl_weight"] * compute_divergences(clean_logits, attacked_logits).mean(),
        }
