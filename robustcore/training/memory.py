"""The memory check before training, and activation checkpointing."""

import math

import torch
from torch import Tensor

from robustcore.errors import UserError
from robustcore.runtime import devices, distributed
from robustcore.training.method import Method


def enable_activation_checkpointing(method: Method) -> None:
    backbone = method.model.backbone
    if not hasattr(backbone, "set_grad_checkpointing"):
        raise UserError(
            f"{method.model.architecture.backbone} has no activation checkpointing. "
            "Set compute.checkpoint_activations=false."
        )
    backbone.set_grad_checkpointing(True)


def check_batch_fits(method: Method) -> None:
    """Raise a UserError if the activations of one step need more memory than the device has free."""
    shard_size = math.ceil(method.schedule.batch_size / distributed.get_world_size())
    with distributed.run_locally():
        bytes_per_image = (_measure_saved_bytes(method, 4) - _measure_saved_bytes(method, 2)) / 2
    required, free = bytes_per_image * shard_size * method.batches_per_step, devices.get_free_memory(method.device)
    if distributed.all_reduce_sum(torch.tensor(int(required > free))):
        is_checkpointed = method.schedule.compute.checkpoint_activations
        remedy = "a smaller batch_size" if is_checkpointed else "--set compute.checkpoint_activations=true"
        raise UserError(
            f"batch_size={method.schedule.batch_size} needs {required / 1e9:.1f} GB for its activations, "
            f"and {method.device} has {free / 1e9:.1f} GB free. Use {remedy}."
        )


def _measure_saved_bytes(method: Method, image_count: int) -> int:
    """Return the size of the tensors that a forward pass saves for the backward pass."""
    saved: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor

    size = method.model.architecture.size
    with method.freeze_batch_norm_stats(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda x: x):
        method.embed(torch.zeros(image_count, 3, size, size, device=method.device))
    total = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    saved.clear()  # The hook puts these tensors in a reference cycle that the garbage collector cannot see.
    return total
