"""Telling whether an edit of `GPTModule.__init__` uses the network's weights.

A large network is deferred: it is built on the meta device, as shapes alone, and gets its weights
later. An edit that copies or sets the weights would be lost then, so such a module is built in
full.
"""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule

from steadygpt.model.deferred import has_initial_weights
from steadygpt.model.protocol import is_stock
from steadygpt.training.network.building import deferring_weights


def copies_weights(module: LightningModule) -> bool:
    """Tell whether a module whose network is on the meta device has copied any of its weights.

    Such a copy, like a frozen teacher, shows as a tensor on the meta device outside the network.
    """
    # Walk through all that the module holds, but for the network itself.
    visited_ids = {id(module.network)}
    to_visit: list[Any] = [module]
    while to_visit:
        value = to_visit.pop()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, torch.Tensor) and value.is_meta:
            return True
        if isinstance(value, torch.nn.Module):
            to_visit += vars(value).values()
        elif isinstance(value, dict):
            to_visit += value.values()
        elif isinstance(value, list | tuple | set):
            to_visit += value
    return False


def sets_weights(module_class: type) -> bool:
    """Build a tiny module, and tell whether its `__init__` changes, adds or freezes weights.

    A large network is built on the meta device, where such an edit would be lost. If the tiny
    module cannot be built, return True, so that the real module is built with its weights.
    """
    never_deferring = deferring_weights(fewest_parameters=math.inf)
    try:
        with torch.random.fork_rng(devices=[]), never_deferring:
            tiny = module_class(vocab_size=32, context_length=8, n_layers=2, n_heads=1, emb_dim=8)
    except Exception:  # an edit may fit only the real sizes
        return True
    adds_weights = len(tiny.state_dict()) > len(tiny.network.state_dict())
    # No layer has been added or replaced, and the weights are those that the GPT draws itself.
    is_as_built = is_stock(tiny.network) and has_initial_weights(tiny.network)
    freezes_weights = not all(weight.requires_grad for weight in tiny.parameters())
    return adds_weights or not is_as_built or freezes_weights
