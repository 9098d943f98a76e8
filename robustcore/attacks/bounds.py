"""Interval bound propagation (Gowal et al., ICCV 2019): bounds on the logits of all images in an L-inf ball.

The model's own `forward` runs on a tensor subclass that replaces each torch function by its rule for intervals. Any
model that calls only functions with a rule is therefore supported, and any other function raises a UserError.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from robustcore.attacks.norms import LinfBall
from robustcore.attacks.objectives import encode_one_hot
from robustcore.errors import UserError

# Functions whose result does not depend on the values of their input.
_METADATA = {"shape", "size", "dim", "ndim", "len", "numel", "dtype", "device", "is_cuda", "is_floating_point"}
_METADATA |= {"empty_like", "zeros_like", "ones_like", "new_tensor"}
# Functions of which each output is non-decreasing in every input.
_INCREASING = {"relu", "relu6", "leaky_relu", "hardtanh", "clamp", "sigmoid", "tanh", "softplus", "round", "add"}
_INCREASING |= {"max_pool2d", "adaptive_max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "sum", "interpolate"}
_INCREASING |= {"view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "expand", "repeat", "pad"}
_INCREASING |= {"getitem", "cat", "clone", "contiguous", "detach", "float", "to", "dropout", "dropout2d"}
# Functions that are affine in one argument if the others are constants.
_AFFINE_IN_ANY_ARGUMENT = {"sub", "mul", "addcmul", "matmul"}
_AFFINE = {*_AFFINE_IN_ANY_ARGUMENT, "rsub", "neg", "div", "batch_norm", "conv2d", "linear"}


class _Bounds:
    """Activations: their values for the clean images, and their bounds over the ball.

    The bounds are given as `lower` and `upper`, or as `center` and `radius`. The other pair is computed on first use,
    so consecutive affine layers convert nothing.
    """

    linear_layer: tuple["_Bounds", Tensor, Tensor | None] | None = None  # The input, weight and bias that gave them.

    def __init__(self, clean: Tensor, **pair: Tensor) -> None:
        self.clean = clean
        vars(self).update(pair)

    @cached_property
    def lower(self) -> Tensor:
        return self.center - self.radius

    @cached_property
    def upper(self) -> Tensor:
        return self.center + self.radius

    @cached_property
    def center(self) -> Tensor:
        return self.lower + self.radius

    @cached_property
    def radius(self) -> Tensor:
        return (self.upper - self.lower).mul_(0.5)


class _SoftmaxOutput(NamedTuple):
    """A softmax keeps the order of its logits, so it is supported as the last layer."""

    logits: "_IntervalTensor"


class _IntervalTensor(Tensor):
    """Holds bounds. Its own values are NaN, so that code which bypasses `__torch_function__` certifies nothing."""

    bounds: _Bounds
    is_aliased = False  # True if it is a view or has one, whose bounds an in-place update would leave stale.

    @classmethod
    def wrap(cls, bounds: _Bounds) -> "_IntervalTensor":
        tensor = bounds.clean.new_full((), torch.nan).expand_as(bounds.clean).as_subclass(cls)
        tensor.bounds = bounds
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        full_name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        name, kwargs = full_name.strip("_"), kwargs or {}
        modifies_argument = full_name == f"{name}_"
        is_in_place = modifies_argument or kwargs.get("inplace", False)
        kwargs = kwargs | {"inplace": False} if "inplace" in kwargs else kwargs

        def evaluate(field: str) -> Any:
            def select(tensor: _IntervalTensor) -> Tensor:
                return getattr(tensor.bounds, field)

            arguments, keywords = tree_map_only(cls, select, (list(args), kwargs))
            return function(*([arguments[0].clone(), *arguments[1:]] if modifies_argument else arguments), **keywords)

        operands = [value for value in tree_leaves((args, kwargs)) if isinstance(value, cls)]
        is_sole_first_operand = len(operands) == 1 and len(args) > 0 and operands[0] is args[0]
        if name in _METADATA and is_sole_first_operand:
            return evaluate("clean")
        if name in ("softmax", "log_softmax") and args[0].ndim == 2 and kwargs.get("dim", args[-1]) in (1, -1, None):
            return _SoftmaxOutput(args[0])
        if "out" in kwargs or (is_in_place and getattr(args[0], "is_aliased", True)):
            raise UserError(f"Interval bounds do not support '{full_name}' in place on a view, a constant or `out`.")
        is_affine = is_sole_first_operand or (len(operands) == 1 and name in _AFFINE_IN_ANY_ARGUMENT)
        if not _is_supported(name, args, kwargs, is_affine):
            raise UserError(
                f"Interval bounds do not support the model's call of '{full_name}'. They support convolutions, linear "
                "layers, BatchNorm, monotone activations such as ReLU, pooling, reshaping and residual sums."
            )
        clean = evaluate("clean")
        if not isinstance(clean, Tensor) or clean.dtype != torch.float32:
            raise UserError(f"Interval bounds need one fp32 tensor from the model's call of '{full_name}'.")
        if clean is operands[0].bounds.clean:  # Such as float() of an fp32 tensor.
            return operands[0]
        bounds = _apply_rule(name, function, args, kwargs, clean, evaluate)
        if is_in_place:
            args[0].bounds = bounds
            return args[0]
        result = cls.wrap(bounds)
        if clean.untyped_storage().data_ptr() == operands[0].bounds.clean.untyped_storage().data_ptr():
            result.is_aliased = operands[0].is_aliased = True
        return result


def _is_supported(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_affine: bool) -> bool:
    """Return whether the function has a valid rule. `is_affine` is whether the arguments suit an affine rule."""
    if name in _INCREASING:
        is_decreasing = min(kwargs.get("alpha", 1), kwargs.get("negative_slope", 0)) < 0
        has_positional_factor = name in ("add", "leaky_relu") and len(args) > (2 if name == "add" else 1)
        is_other_function = kwargs.get("training") or kwargs.get("mode") in ("bicubic", "lanczos")
        return not (is_decreasing or has_positional_factor or is_other_function or (name == "dropout" and args[2:]))
    is_raw_batch_norm = name == "batch_norm" and "training" not in kwargs  # torch.batch_norm has another signature.
    return is_affine and name in _AFFINE and not is_raw_batch_norm


def _apply_rule(
    name: str,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    clean: Tensor,
    evaluate: Callable[[str], Tensor],
) -> _Bounds:
    """Return the bounds of a supported function's output. `evaluate` calls it on one field of its input's bounds."""
    if name in _INCREASING:
        return _Bounds(clean, lower=evaluate("lower"), upper=evaluate("upper"))
    linear_layer = None
    if name in ("conv2d", "linear"):
        inputs, options = args[0].bounds, dict(kwargs)
        weight = args[1] if len(args) > 1 else options.pop("weight")
        bias = args[2] if len(args) > 2 else options.pop("bias", None)
        center = function(inputs.center, weight, bias, *args[3:], **options)
        radius = function(inputs.radius, weight.abs(), None, *args[3:], **options)
        linear_layer = (inputs, weight, bias) if name == "linear" and clean.ndim == 2 else None
    elif name == "matmul":
        operands = [
            (value.bounds.center, value.bounds.radius) if isinstance(value, _IntervalTensor) else (value, value.abs())
            for value in args
        ]
        center, radius = map(function, *operands)
    elif name == "batch_norm" and kwargs["training"]:
        center, radius = _normalize_by_clean_statistics(args[0].bounds, kwargs["weight"], kwargs["bias"], kwargs["eps"])
    else:  # An elementwise function has its extremes at the ends of the interval.
        first, second = evaluate("lower"), evaluate("upper")
        return _Bounds(clean, lower=torch.minimum(first, second), upper=torch.maximum(first, second))
    bounds = _Bounds(clean, center=center, radius=radius)
    bounds.linear_layer = linear_layer
    return bounds


def _normalize_by_clean_statistics(
    inputs: _Bounds, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the centre and radius after a BatchNorm in training mode, with the statistics of the clean batch."""
    dimensions = [0, *range(2, inputs.clean.ndim)]
    mean = inputs.clean.mean(dimensions, keepdim=True)
    variance = (inputs.clean - mean).square().mean(dimensions, keepdim=True)  # torch.var_mean is slower on a CPU.
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight.view_as(mean))
    shift = (0 if bias is None else bias.view_as(mean)) - mean * scale
    return torch.addcmul(shift, inputs.center, scale), inputs.radius * scale.abs()


def compute_worst_case_logits(
    model: Callable[[Tensor], Any], images: Tensor, labels: Tensor, eps: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Return the [N, K] clean logits, and upper bounds on each logit minus the label's within the L-inf radius `eps`.

    The bound for the label itself is 0. An image is certified if all its other bounds are negative.
    """
    ball = LinfBall.build(images, eps)
    output = model(_IntervalTensor.wrap(_Bounds(images, lower=ball.lower, upper=ball.upper)))
    output = output.logits if isinstance(output, _SoftmaxOutput) else output
    if not isinstance(output, _IntervalTensor) or output.ndim != 2:
        raise UserError("Interval bounds need a Python module, not TorchScript, that returns one [N, K] tensor.")
    if output.shape[1] == 1:  # The log-odds of class 1 in a binary model.
        output = F.linear(output, torch.arange(2.0, device=images.device)[:, None])
    logits, one_hot = output.bounds, encode_one_hot(labels, output.shape[1])
    if logits.linear_layer is None:
        return logits.clean, (logits.upper - (logits.lower * one_hot).sum(dim=1, keepdim=True)) * (1 - one_hot)
    # Bounding the differences of the last layer's rows is tighter than subtracting the bounds of its outputs.
    features, weight, bias = logits.linear_layer
    center_logits, row_differences = F.linear(features.center, weight, bias), weight - (one_hot @ weight)[:, None]
    radii = (row_differences.abs() * features.radius[:, None]).sum(dim=2)
    return logits.clean, center_logits - (center_logits * one_hot).sum(dim=1, keepdim=True) + radii
