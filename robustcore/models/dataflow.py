"""Find which layers of any model can be folded or fused, from the autograd graph of one forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def find_sole_consumers(model: nn.Module, inputs: Tensor, is_consumer: Callable[[nn.Module], bool]) -> dict[str, str]:
    """Map the name of each Conv2d or Linear layer whose output only one consumer reads to that consumer's name."""
    names = {module: name for name, module in model.named_modules()}
    call_counts: Counter[nn.Module] = Counter()
    producers: dict[Any, nn.Module] = {}
    consumers: dict[Any, nn.Module] = {}

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        call_counts[module] += 1
        if is_consumer(module):
            consumers[inputs[0].grad_fn] = module

    def record_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d or (type(module) is nn.Linear and output.dim() == 2):
            producers[output.grad_fn] = module

    hooks = []
    for module in names:
        if type(module) in (nn.Conv2d, nn.Linear) or is_consumer(module):
            hooks += [module.register_forward_pre_hook(record_input), module.register_forward_hook(record_output)]
    with torch.enable_grad():
        output = model(inputs.detach().requires_grad_())
    for hook in hooks:
        hook.remove()

    read_counts = Counter(_iterate_edges(output.grad_fn))
    return {
        names[layer]: names[consumers[node]]
        for node, layer in producers.items()
        if node in consumers and read_counts[node] == call_counts[layer] == call_counts[consumers[node]] == 1
    }


def _iterate_edges(root: Any) -> Iterator[Any]:
    """Yield each node of an autograd graph once for every operation that reads it."""
    visited, stack = {root}, [root]
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None:
                yield node
                if node not in visited:
                    visited.add(node)
                    stack.append(node)
