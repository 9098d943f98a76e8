"""A frozen view of a model: the same function in eval mode, rebuilt for fast outputs and input gradients.

Attacks run on the view, so they cannot change the model's mode, statistics or gradients.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from robustcore.data.images import ImageDataset, get_inference_batch_size
from robustcore.models.classifier import Classifier
from robustcore.models.dataflow import find_sole_consumers
from robustcore.models.fused import FusedConvolution, FusedResidualBlock
from robustcore.runtime import distributed
from robustcore.runtime.resumable import iterate_remaining_rows
from robustcore.runtime.terminal import log_message, show_progress

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d)
# The self-check accepts this multiple of the unfused layers' relative error, plus the tolerance.
_ERROR_FACTOR, _ERROR_TOLERANCE = 3, 0.1


class FrozenView(nn.Module):
    """An eval-mode copy with each BatchNorm folded into the preceding layer. `refresh` copies the current weights.

    The backbone runs in `dtype` and the head in fp32. Without `fused`, it uses only torch's public operators.
    """

    def __init__(self, model: Classifier, dtype: torch.dtype = torch.float32, fused: bool = False) -> None:
        super().__init__()
        self._source, self.dtype = (model,), dtype  # The tuple keeps the model from becoming a submodule.
        self.copy = copy.deepcopy(model).eval().requires_grad_(False)
        self.device, self.fused_layers = self.copy.mean.device, list[FusedConvolution]()
        self._normalization: dict[torch.Size, list[Tensor]] = {}
        if hasattr(self.copy.backbone, "grad_checkpointing"):
            self.copy.backbone.set_grad_checkpointing(False)  # type: ignore[operator]
        size = model.architecture.size
        probe = torch.rand(1, size, size, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
        probe = probe.to(self.device)
        expected = _compute_output_and_gradient(self.copy, probe) if fused else []

        self.folds = find_sole_consumers(self.copy, probe, _is_foldable_norm)
        for layer_name, norm_name in self.folds.items():
            layer, norm = self.copy.get_submodule(layer_name), self.copy.get_submodule(norm_name)
            layer.bias = nn.Parameter(self.copy.mean.new_zeros(len(layer.get_parameter("weight"))), False)
            # timm's BatchNormAct2d holds its activation as a child.
            self.copy.set_submodule(norm_name, nn.Sequential(*norm.children()))
        for part in (self.copy.backbone, self.copy.neck):
            part.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.tensors = self.copy.state_dict()
        self.refresh()
        if fused:
            self._fuse_layers(probe, expected)

    @property
    def source(self) -> Classifier:
        return self._source[0]

    def _fuse_layers(self, probe: Tensor, expected: list[Tensor]) -> None:
        """Install the fused layers, and keep them only if they reproduce the plain model's `expected` results."""
        replaced: list[tuple[str, nn.Module]] = []

        def replace_module(name: str, module: nn.Module) -> None:
            replaced.append((name, self.get_submodule(name)))
            self.set_submodule(name, module)

        def measure_errors() -> Tensor:
            pairs = zip(_compute_output_and_gradient(self, probe), expected, strict=True)
            return torch.stack([(actual - plain).norm() / plain.norm().clamp_min(1e-30) for actual, plain in pairs])

        unfused_errors = measure_errors()
        relus = find_sole_consumers(self, probe, lambda module: type(module) is nn.ReLU)
        blocks = [name for name, module in self.named_modules() if FusedResidualBlock.supports(module)]
        for name, module in list(self.named_modules()):
            if name in blocks:
                replace_module(name, FusedResidualBlock(module))
            elif FusedConvolution.supports(module) and not name.startswith(tuple(f"{block}." for block in blocks)):
                replace_module(name, FusedConvolution(module, relu=name in relus))
                if name in relus:
                    replace_module(relus[name], nn.Identity())
        try:
            is_wrong = not (measure_errors() <= _ERROR_FACTOR * unfused_errors + _ERROR_TOLERANCE).all()
            failure = "their results differ from the plain model's" if is_wrong else None
        except RuntimeError as error:
            failure = str(error).splitlines()[0]
        if failure and unfused_errors.isfinite().all():
            log_message(f"Not using fused operators for {self.copy.architecture.backbone}: {failure}", "yellow")
        for name, module in reversed(replaced) if failure else []:
            self.set_submodule(name, module)
        self.fused_layers = [module for module in self.modules() if isinstance(module, FusedConvolution)]
        self.refresh()  # Weights are packed again, for the shapes of real batches.

    @torch.no_grad()
    def refresh(self) -> None:
        """Copy the source model's weights in place, so that a CUDA graph can include the copy."""
        values = self.source.state_dict()
        for layer, norm_name in self.folds.items():
            norm: Any = self.source.get_submodule(norm_name)
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = f"{layer}.weight", f"{layer}.bias"
            values[weight], values[bias] = fuse_conv_bn_weights(values[weight], values.get(bias), *statistics)
        for name, tensor in self.tensors.items():
            tensor.copy_(values[name])
        for fused_layer in self.fused_layers:
            fused_layer.packed_weights.clear()

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map [N, 3, H, W] pixels to [N, D] features and [N, K] logits, both fp32."""
        model, images = self.copy, images.contiguous(memory_format=torch.channels_last)
        if (shape := images.shape[1:]) not in self._normalization:
            # Expanded to one image, because broadcasting along the 3 channels alone is not vectorised.
            self._normalization[shape] = [torch.empty_like(images[:1]).copy_(x / model.std) for x in (-model.mean, 1)]
        normalized = _Normalize.apply(images, *self._normalization[shape], self.dtype)
        features = model.neck(model.backbone(normalized)).float()
        return features, model.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.embed(images)[1]

    @torch.no_grad()
    def embed_all(self, data: ImageDataset) -> tuple[Tensor, Tensor]:
        """Return the [N, D] features and [N, K] logits of a whole data set, without augmentation."""
        features = torch.zeros(len(data), self.copy.feature_dim, device=self.device)
        logits = torch.zeros(len(data), len(self.copy.classes), device=self.device)
        for rows, outputs in self._embed_local_batches(data, [features, logits]):
            features[rows], logits[rows] = outputs
        return distributed.all_reduce_sum(features), distributed.all_reduce_sum(logits)

    @torch.no_grad()
    def predict_all(self, data: ImageDataset) -> Tensor:
        """Return the [N] predicted labels of a whole data set."""
        labels = torch.zeros(len(data), dtype=torch.long, device=self.device)
        for rows, (_, logits) in self._embed_local_batches(data, [labels]):
            labels[rows] = logits.argmax(dim=1)
        return distributed.all_reduce_sum(labels)

    def _embed_local_batches(
        self, data: ImageDataset, outputs: list[Tensor]
    ) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
        """Yield this rank's batches, except those that a checkpoint restores into `outputs`."""
        batch_size, indices = get_inference_batch_size(data.size, self.device), torch.arange(len(data))
        with show_progress() as progress:
            task = progress.add_task("Reading images", total=len(data))
            for rows in iterate_remaining_rows(outputs, batch_size):
                if distributed.is_local_batch(rows.start // batch_size):
                    yield rows, self.embed(data.batch(indices[rows], self.device))
                progress.update(task, completed=rows.stop)


class _Normalize(torch.autograd.Function):
    """`shift + images * scale` in `dtype`, as one kernel in each direction."""

    @staticmethod
    def forward(context: Any, images: Tensor, shift: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        context.scale = scale
        return torch.addcmul(shift, images, scale, out=torch.empty_like(images, dtype=dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * context.scale, None, None, None


def _is_foldable_norm(module: nn.Module) -> bool:
    is_norm = type(module) in BATCH_NORM_TYPES or type(module).__name__ == "BatchNormAct2d"
    return is_norm and bool(module.affine and module.track_running_stats)


def _compute_output_and_gradient(model: nn.Module, images: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        logits = model(leaf := images.detach().requires_grad_())
        return [logits.detach(), torch.autograd.grad(logits[:, 0].sum(), leaf)[0]]
