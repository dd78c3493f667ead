"""What the user has changed: in a subclass, or by editing the core.

Each answer follows from a class alone, so it is worked out once, as the run is built. A subclass
that defines nothing has changed nothing.
"""

from collections.abc import Callable
from functools import cache
from inspect import isroutine
from types import SimpleNamespace
from typing import Any

from torch import nn

from steadygpt.model.protocol import is_stock

# The modules that classes come from, by how their names begin.
_CORE = ("steadygpt.module", "steadygpt.datamodule", "steadygpt.model.gpt")
_NOT_THE_USERS = ("steadygpt.training.", "lightning.", "torch.", "builtins", "abc")


@cache
def _names_defined(kind: type, with_core: bool) -> frozenset[str]:
    """Collect the names that the user's classes define, among `kind` and its bases.

    `with_core` also counts our module, data module and GPT, whose source users may edit in place.
    """
    skipped_modules = _NOT_THE_USERS if with_core else _NOT_THE_USERS + _CORE
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith(skipped_modules):
            continue
        for name, value in vars(base).items():
            # Every class has `__doc__` and its like, so of such names only methods count.
            if isroutine(value) or not name.startswith("__"):
                names.add(name)
    return frozenset(names)


def _class_of(owner: object) -> Any:
    return owner if isinstance(owner, type) else type(owner)


def overridden(owner: object) -> frozenset[str]:
    """Return the names of the methods and attributes that the user's subclasses define."""
    return _names_defined(_class_of(owner), with_core=False)


def overrides(owner: object, method: str) -> bool:
    """Tell whether the method is a subclass's, and neither the core's nor Lightning's."""
    return method in overridden(owner)


def has_hook(owner: object, hook: str) -> bool:
    """Tell whether the user has added a hook, in a subclass or by editing our class.

    Ask it only about a hook that our classes do not define as shipped.
    """
    return hook in _names_defined(_class_of(owner), with_core=True)


@cache
def _forwards_to_network(forward: Callable[..., Any]) -> bool:
    """Tell whether a module's `forward` only calls its network.

    `forward` is called on a fake module, with plain objects in place of tensors. A `forward` that
    does more than `return self.network(tokens)` either raises or returns another object.
    """
    tokens = object()
    logits = object()
    logits_for = {tokens: logits}  # any other input is a KeyError
    stand_in: Any = SimpleNamespace(network=lambda given: logits_for[given])
    try:
        return forward(stand_in, tokens) is logits
    except Exception:
        return False


def tokens_to_logits(module: nn.Module) -> nn.Module:
    """Return what computes a module's logits: its network, unless `forward` adds to that."""
    network: Any = module.network if _forwards_to_network(type(module).forward) else module
    return network


def is_gpt_module(module: object) -> bool:
    """Tell whether this is a `GPTModule` or a subclass, given as an instance or as a class."""
    # This package must not import `GPTModule`, so the class is recognized by one of its methods.
    return hasattr(module, "plan_schedule")


def is_stock_module(module: nn.Module) -> bool:
    """Tell whether the settings alone say what a module computes.

    That holds if the network has no part added or replaced, and the module's `forward` adds
    nothing. Such a model can be built again without the user's code.
    """
    return is_stock(tokens_to_logits(module))
