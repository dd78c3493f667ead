"""Recognising the layers to which an add-on has given adapters: weights that train beside its own.

Such a layer is a subclass of the stock one, with two class attributes:

    adapter_weights: the names of the added weights
    adapter_vectors: those of them that train like a bias, with no weight decay
"""

from torch import nn


def is_adapter_class(kind: type) -> bool:
    """Tell whether layers of this class have adapters."""
    return hasattr(kind, "adapter_weights")


def has_adapters(network: nn.Module) -> bool:
    return any(hasattr(type(layer), "adapter_weights") for layer in network.modules())


def adapter_names(network: nn.Module, listed_in: str = "adapter_weights") -> set[str]:
    """Return the names of the weights that adapters like LoRA add, as in `named_parameters`.

    `listed_in` is the class attribute to read: `adapter_weights` for all of them, or
    `adapter_vectors` for those that train like a bias.
    """
    names = set()
    for layer_name, layer in network.named_modules():
        for weight_name in getattr(type(layer), listed_in, ()):
            names.add(f"{layer_name}.{weight_name}")
    return names
