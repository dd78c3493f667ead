"""Which parameters a run trains."""

from torch import Tensor, nn
from torch.optim import Optimizer

from steadygpt.model.adapter_layers import has_adapters


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the optimizer's parameters by name: all but the ones that adapters have frozen.

    Any other frozen weight is among them, since the user may unfreeze it during the run.
    """
    parameters = dict(module.named_parameters())
    if not has_adapters(module):
        return parameters
    return {name: weight for name, weight in parameters.items() if weight.requires_grad}


def frozen_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that adapters like LoRA have frozen, by name.

    A tied parameter is there under each of its names.
    """
    trained = set(trained_parameters(module).values())
    parameters = module.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in parameters if weight not in trained}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """List the optimizer's parameters, in the order in which a checkpoint numbers them."""
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def free_gradients(optimizer: Optimizer) -> None:
    """Drop the gradients. This is `zero_grad` without its profiling, which costs more."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None
