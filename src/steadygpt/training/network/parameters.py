"""Which parameters a run trains."""

from torch import Tensor, nn
from torch.optim import Optimizer

from steadygpt.model.adapter_layers import has_adapters


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return those for the optimizer: all but the ones that adapters have frozen.

    Any other frozen weight may be thawed later.
    """
    parameters = dict(module.named_parameters())
    if not has_adapters(module):
        return parameters
    return {name: weight for name, weight in parameters.items() if weight.requires_grad}


def frozen_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those that never change, with a tied one under each of its names."""
    trained = set(trained_parameters(module).values())
    return {n: p for n, p in module.named_parameters(remove_duplicate=False) if p not in trained}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order in which a checkpoint numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def free_gradients(optimizer: Optimizer) -> None:
    """Drop the gradients. This is `zero_grad` without its profiling, which costs more."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None
