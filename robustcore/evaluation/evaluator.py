"""Clean and robust accuracy. Attacks may search in low precision, but every verdict comes from the fp32 model."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustcore.attacks import autoattack, objectives, pgd
from robustcore.attacks.early_stopping import find_worst_iterates
from robustcore.attacks.norms import BALLS
from robustcore.config import EvaluationConfig, Norm, Threat, parse_attack
from robustcore.data.images import LabelledDataset, get_inference_batch_size
from robustcore.evaluation.search import SearchModel, build_exact_search, build_fast_search
from robustcore.models.classifier import Classifier
from robustcore.models.frozen import FrozenView
from robustcore.runtime import devices, distributed, randomness
from robustcore.runtime.checkpoints import CheckpointFile
from robustcore.runtime.isolation import set_tf32
from robustcore.runtime.terminal import show_progress
from robustcore.training.method import RunContext

# Maps a model to search on, and a batch's rows, images and labels, to adversarial images.
Perturbation = Callable[[pgd.Model, Tensor, Tensor, Tensor], Tensor]

_CALIBRATION_IMAGE_COUNT = 8
# FAB ends exactly on the decision boundary, where low precision cannot tell the two sides apart. Square
# accepts moves by differences of the loss that are smaller than the rounding error of low precision.
_EXACT_COMPONENTS = ("fab", "fab-t", "square")


class Evaluator:
    """Scores an eval-mode model on labelled images. Masks are [N] booleans on the CPU.

    With `checkpoint`, a new Evaluator that receives the same calls continues where this one was interrupted.
    """

    def __init__(
        self,
        model: pgd.Model,
        data: LabelledDataset,
        run: RunContext,
        batch_size: int | None = None,
        low_precision: bool = True,
        checkpoint: CheckpointFile | None = None,
    ) -> None:
        self.model = FrozenView(model) if isinstance(model, Classifier) else model
        self.data, self.run, self.low_precision, self.checkpoint = data, run, low_precision, checkpoint
        self.batch_size = batch_size or get_inference_batch_size(data.images.size, run.device)
        self.labels, self.full_mask = data.labels.to(run.device), torch.ones(len(data), dtype=torch.bool)
        # For each pass over the data: the masks of the images that are processed, and of those that are correct.
        self._passes: list[Tensor] = ((checkpoint and checkpoint.load()) or {"passes": []})["passes"]
        self._pass_count = 0
        self._fast_searches: dict[Norm, SearchModel | None] = {}

    @cached_property
    def exact_search(self) -> SearchModel:
        return build_exact_search(self.model)

    def get_fast_search(self, norm: Norm) -> SearchModel | None:
        """Return the low-precision model to search on, if its gradients are accurate enough in this norm."""
        if self.low_precision and norm not in self._fast_searches:
            rows = torch.linspace(0, len(self.data) - 1, min(len(self.data), _CALIBRATION_IMAGE_COUNT)).long()
            images = self.data.images.batch(rows, self.run.device)
            self._fast_searches[norm] = build_fast_search(self.model, images, self.labels[rows], norm)
        return self._fast_searches.get(norm)

    def find_correct(self) -> Tensor:
        """Return the mask of the correctly classified images."""
        return self.run_pass(self.full_mask, lambda rows, images, labels: self._classify(images, labels)[0], "clean")

    @torch.no_grad()
    def predict(self) -> Tensor:
        """Return the [N] predicted labels of the clean images."""
        with set_tf32(False):
            return torch.cat(
                [self.model(images).argmax(dim=1) for _, images, _ in self.iterate_batches(self.full_mask)]
            )

    def find_robust(self, attack: str, threat: Threat, mask: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the images of `mask` that resist `attack`, or each of `A+B`. `targets` maps labels to targets."""
        for name, perturb in self._list_perturbations(attack, threat, targets) if threat.eps > 0 else []:
            search = None if name in _EXACT_COMPONENTS else self.get_fast_search(threat.norm)
            mask = self.run_pass(mask, partial(self._test_batch, perturb, search), name)
        return mask

    def attack_batch(
        self, attack: str, threat: Threat, rows: Tensor, images: Tensor, labels: Tensor, targets: Tensor | None = None
    ) -> Tensor:
        """Return the adversarial images of the attack's first component, searched in fp32."""
        return self._list_perturbations(attack, threat, targets)[0][1](self.exact_search.model, rows, images, labels)

    def iterate_batches(self, mask: Tensor, local_only: bool = False) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the rows, images and labels of the images in `mask`; with `local_only`, this rank's shard of them."""
        for batch_index, rows in enumerate(mask.nonzero()[:, 0].split(self.batch_size)):
            if len(rows) and (distributed.is_local_batch(batch_index) or not local_only):
                labels = self.labels[devices.to_device(rows, self.run.device)]
                yield rows, self.data.images.batch(rows, self.run.device), labels

    def compute_scores(self, *masks: Tensor) -> dict[str, Any]:
        """Return accuracies in percent, over images and over the classes present. Several masks are averaged."""
        labels, class_count = self.data.labels.cpu(), len(self.data.classes)
        correct_counts = torch.bincount(labels, torch.stack(masks).double().mean(dim=0), class_count)
        class_sizes = torch.bincount(labels, minlength=class_count)
        by_class = 100 * correct_counts / class_sizes
        return {
            "accuracy": float(100 * correct_counts.sum() / len(labels)),
            "class_mean": float(by_class.nanmean()),
            "by_class": [float(value) if size else None for value, size in zip(by_class, class_sizes, strict=True)],
            "class_sizes": class_sizes.tolist(),
        }

    def _list_perturbations(
        self, attack: str, threat: Threat, targets: Tensor | None
    ) -> list[tuple[str, Perturbation]]:
        if "+" in attack:
            return [part for name in attack.split("+") for part in self._list_perturbations(name, threat, targets)]
        (family, iteration_count), class_count = parse_attack(attack), len(self.data.classes)
        options = iteration_count, threat, self.run.seed

        def perturb(name: str, model: pgd.Model, rows: Tensor, images: Tensor, labels: Tensor) -> Tensor:
            if name in pgd.GRADIENT_ATTACKS:
                objective, start_fraction = pgd.GRADIENT_ATTACKS[name]
                offset = BALLS[threat.norm].sample_offset(self._get_noise(rows), start_fraction * threat.eps)
                goal = (
                    (objective, labels) if targets is None else (objectives.make_targeted(objective), targets[labels])
                )
                return find_worst_iterates(model, images, labels, offset, *goal, threat, iteration_count)
            if targets is not None:
                return autoattack.run_targeted_fab(model, images, labels, targets[labels], *options)
            return autoattack.run_component(name, model, images, labels, class_count, *options)

        return [(name, partial(perturb, name)) for name in autoattack.list_components(family, class_count)]

    @cached_property
    def _noise_windows(self) -> Tensor:
        pixel_count = 3 * self.data.images.size**2
        noise = torch.rand(len(self.data) + pixel_count, generator=randomness.make_generator(self.run.seed, "start"))
        return noise.to(self.run.device).unfold(0, pixel_count, 1)

    def _get_noise(self, rows: Tensor) -> Tensor:
        """Return uniform noise that depends on an image's row alone, not on the batch size or the device."""
        size = self.data.images.size
        noise = self._noise_windows.index_select(0, devices.to_device(rows, self.run.device))
        return noise.view(-1, size, size, 3).permute(0, 3, 1, 2)

    def _test_batch(
        self, perturb: Perturbation, search: SearchModel | None, rows: Tensor, images: Tensor, labels: Tensor
    ) -> Tensor:
        """Return which images are robust. If the low-precision `search` is inconclusive, attack again in fp32."""
        if search is None:
            return self._classify(perturb(self.exact_search.model, rows, images, labels), labels)[0]
        with set_tf32(search.precision == "tf32"):
            adversarial = perturb(search.model, rows, images, labels)
            is_correct_in_search, _ = self._classify(adversarial, labels, search.model)
        is_correct, margins = self._classify(adversarial, labels)
        is_uncertain = is_correct & (~is_correct_in_search | (margins > -search.margin_error))
        if len(indices := is_uncertain.nonzero()[:, 0]):
            is_correct[indices] = self._test_batch(perturb, None, rows[indices.cpu()], images[indices], labels[indices])
        return is_correct

    @torch.no_grad()
    def _classify(self, images: Tensor, labels: Tensor, model: pgd.Model | None = None) -> tuple[Tensor, Tensor]:
        """Return which images are classified correctly, and their margins."""
        logits = (model or self.model)(images)
        margins = objectives.compute_margin(logits, objectives.encode_one_hot(labels, logits.shape[1]))
        return (logits.argmax(dim=1) == labels) & ~logits.isnan().any(dim=1), margins

    def run_pass(self, mask: Tensor, test_batch: Callable[[Tensor, Tensor, Tensor], Tensor], name: str) -> Tensor:
        """Return the images of `mask` that pass `test_batch(rows, images, labels)`. `name` labels the progress bar."""
        if self._pass_count == len(self._passes):
            self._passes.append(torch.zeros(2, len(mask), dtype=torch.bool))
        is_processed, is_correct = self._passes[self._pass_count]
        self._pass_count += 1
        with set_tf32(False), show_progress() as progress:
            task = progress.add_task(f"Evaluating {name}", total=int(mask.sum()), completed=int(is_processed.sum()))
            for rows, images, labels in self.iterate_batches(mask & ~is_processed, local_only=True):
                is_correct[rows], is_processed[rows] = test_batch(rows, images, labels).cpu(), True
                progress.advance(task, len(rows) * distributed.get_world_size())
                if self.checkpoint and self.checkpoint.is_due():
                    self.checkpoint.save({"passes": self._passes})
        return distributed.all_reduce_sum(is_correct.int()).bool()


def draw_targets(class_count: int, seed: int, draw_index: int) -> Tensor:
    """Return a random other class for each class (UCAT's Section IV-H)."""
    generator = randomness.make_generator(seed, "targets", draw_index)
    return (
        torch.arange(class_count) + torch.randint(1, class_count, (class_count,), generator=generator)
    ) % class_count


def encode_verdicts(mask: Tensor) -> str:
    """Return a hexadecimal integer whose bit i is `mask[i]`."""
    return np.packbits(mask.numpy(), bitorder="little")[::-1].tobytes().hex()


def evaluate_model(
    config: EvaluationConfig, run: RunContext, model: Classifier, data: LabelledDataset
) -> dict[str, Any]:
    """The evaluation job: return the scores and the per-image verdicts, for clean images and for each attack."""
    directory = run.checkpoint_directory if distributed.get_world_size() == 1 else None
    checkpoint = CheckpointFile(directory / "checkpoint.pt") if directory else None
    evaluator = Evaluator(model.to(run.device), data.sample(config.limit), run, checkpoint=checkpoint)
    clean_mask = evaluator.find_correct()
    draws: list[Tensor | None]
    draws = [draw_targets(len(data.classes), run.seed, index).to(run.device) for index in range(config.target_draws)]
    masks, result = {"clean": [clean_mask]}, dict[str, Any](n=len(evaluator.data))
    if threat := config.threat:
        for attack in config.attacks:
            masks[attack] = [evaluator.find_robust(attack, threat, clean_mask, targets) for targets in draws or [None]]
        search = evaluator.get_fast_search(threat.norm)
        result["search_precision"] = search.precision if search else "fp32"
    return result | {
        "scores": {name: evaluator.compute_scores(*group) for name, group in masks.items()},
        "verdicts": {name: [encode_verdicts(mask) for mask in group] for name, group in masks.items()},
    }
