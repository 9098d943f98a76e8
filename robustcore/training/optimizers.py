"""A torch optimiser with its learning-rate schedule, in a form that a CUDA graph can replay."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from robustcore.config import Optimizer
from robustcore.runtime import distributed
from robustcore.runtime.accelerator import prepare_optimizer


class ScheduledOptimizer:
    """Optimises those of `parameters` that require gradients.

    `schedule` maps the fraction of completed steps to a factor on the learning rate. `slow_parameters` use
    `config.pretrained_scale` times that rate. Rates are device tensors, because a graph would freeze a float.
    """

    def __init__(
        self,
        config: Optimizer,
        parameters: Iterable[nn.Parameter],
        schedule: Callable[[float], float],
        slow_parameters: Iterable[nn.Parameter] = (),
    ) -> None:
        self.schedule = schedule
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        device, slow = self.parameters[0].device, set(slow_parameters)
        groups = [
            (config.learning_rate, [parameter for parameter in self.parameters if parameter not in slow]),
            (config.learning_rate * config.pretrained_scale, [p for p in self.parameters if p in slow]),
        ]
        self.peak_rates = [rate for rate, members in groups if members]
        # The fused CUDA kernels read an fp32 rate, and the CPU kernels a double.
        rate_dtype = torch.float32 if device.type == "cuda" else torch.float64
        self.rates = torch.zeros(len(self.peak_rates), device=device, dtype=rate_dtype)
        optimizer = _build_optimizer(config, [{"params": members} for _, members in groups if members], device)
        self.optimizer, self._backward = prepare_optimizer(optimizer, device)
        self._bind_rates()

    def set_progress(self, progress: float) -> None:
        for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"].fill_(peak_rate * self.schedule(progress))

    def minimize(self, loss: Tensor) -> None:
        """Take one step on the gradient of `loss` for this optimiser's parameters, averaged over all ranks."""
        self._backward(loss, inputs=self.parameters)
        distributed.all_reduce_mean([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def list_state_tensors(self) -> list[Tensor]:
        return [value for state in self.optimizer.state.values() for value in state.values() if torch.is_tensor(value)]

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups are not restored: they hold options for the device that wrote the checkpoint.
        self.optimizer.load_state_dict(self.state_dict() | {"state": state["state"]})
        self._bind_rates()

    def _bind_rates(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate


def _build_optimizer(config: Optimizer, groups: list[dict[str, Any]], device: torch.device) -> torch.optim.Optimizer:
    if config.name == "sgd":
        return torch.optim.SGD(
            groups, momentum=config.momentum, nesterov=config.nesterov, weight_decay=config.weight_decay, fused=True
        )
    adam = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
    optimizer = adam(
        groups,
        betas=(config.momentum, config.beta2),
        weight_decay=config.weight_decay,
        fused=True,
        capturable=device.type == "cuda",
    )
    optimizer._warned_capturable_if_run_uncaptured = True  # Warm-up steps run eagerly on purpose.
    return optimizer
