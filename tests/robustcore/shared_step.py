"""Run by test_processes.py, alone and under torchrun: trains each method, and saves what every process ends with."""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from robustcore.config import Adda, Attack, PairLoss, Threat
from robustcore.evaluation.evaluator import Evaluator
from robustcore.models.frozen import BATCH_NORM_TYPES
from robustcore.runtime import checkpoints, distributed
from robustcore.training import loop
from sourcefree.adaptation import Adaptation
from sourcefree.config import AdaptationConfig, Weights
from tests.support import RUN, make_random_dataset, make_schedule, make_small_model
from ucat.config import PseudoLabels, Sal, Srdc, TargetConfig
from ucat.target import TargetTraining

ATTACK = Attack(eps=0.05, step_size=0.02, steps=2)
PAIRS = PairLoss(weight=0.1, margin=2, reduction="balanced")


def iterate_methods(with_norms, steps):
    def make_model():
        model = make_small_model(3)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, BATCH_NORM_TYPES) and not with_norms:
                model.set_submodule(name, nn.Identity())
        return model

    source, target = make_random_dataset(30, 3), make_random_dataset(30, 3, seed=1).images
    common = {"schedule": make_schedule(1, steps, batch=13, learning_rate=0.1), "attack": ATTACK, "eps_warmup": 0}
    labels = PseudoLabels(threshold=0, bins=10)
    sal = Sal(pairs=PAIRS, pseudo_labels=labels, switch_at=1, relabel_every=None, anchors="clean")
    ucat = {"source_augmentation": "affine", "target_augmentation": "affine", "sal": sal, "kl_weight": 1}
    srdc = Srdc(kmeans_rounds=2, centres_from="both", kmeans_share=0)
    for name, uda in (("ucat-srdc", srdc), ("ucat-adda", Adda(weight=1, hidden=8))):
        yield name, TargetTraining(TargetConfig(**common, **ucat, uda=uda), RUN, make_model(), source, target, source)
    weights = Weights(entropy=1, diversity=1, pseudo_label=0.3)
    config = AdaptationConfig(**common, augmentation="affine", weights=weights, pairs=PAIRS, labels="own")
    yield "sourcefree", Adaptation(config, RUN, make_model(), target)


def compute_gradients(method, step):
    """Return the gradients of one step of the real loop, after the all-reduce."""
    results = {}
    load_batch, before_step = method.load_batch, method.before_step
    method.load_batch = lambda _: load_batch(step)
    method.before_step = lambda _: before_step(0)
    hook = register_optimizer_step_pre_hook(
        lambda *_: results.update({name: p.grad.clone() for name, p in method.named_parameters() if p.grad is not None})
    )
    loop.fit(method, Path("/nonexistent"), loop.Monitor())
    hook.remove()
    return results


def record_results(directory):
    checkpoints.MIN_INTERVAL_SECONDS = float("inf")
    results = {"processes": distributed.get_world_size(), "gradients": {}, "weights": {}}
    for name, method in iterate_methods(with_norms=False, steps=1):
        results["gradients"][name] = compute_gradients(
            method, step=1
        )  # Past the first epoch, SRDC's q spans the batch.
    for name, method in iterate_methods(with_norms=True, steps=3):
        loop.fit(method, directory / "unused", loop.Monitor())
        results["weights"][name] = method.state_dict()
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(1200, 3)), make_random_dataset(22, 3)
    images.labels[:] = model(images.images.batch(torch.arange(22), RUN.device)).argmax(dim=1)
    evaluator = Evaluator(model, images, RUN, batch_size=4)
    results["verdicts"] = evaluator.find_robust("pgd-3", Threat(eps=0.005, step_size=0.002), evaluator.find_correct())
    torch.save(results, directory / f"{distributed.get_world_size()}-{distributed.get_rank()}.pt")


if __name__ == "__main__":
    if "RANK" in os.environ:
        distributed.run_in_process_group(lambda: distributed.run_on_all_ranks(record_results, Path(sys.argv[1])))
    else:
        record_results(Path(sys.argv[1]))
