"""What the user has changed: in a subclass, or by editing the core."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import nn

from steadygpt.model.protocol import is_stock

_OF_THE_CORE = ("steadygpt.module", "steadygpt.datamodule", "steadygpt.engine.", "lightning.")


def _home(owner: object, method: str) -> str:
    kind = owner if isinstance(owner, type) else type(owner)
    return next((base.__module__ for base in kind.__mro__ if method in vars(base)), "lightning.")


def overrides(owner: object, method: str) -> bool:
    """Whether the method is a subclass's, and neither the core's nor Lightning's."""
    return not _home(owner, method).startswith(_OF_THE_CORE)


def has_hook(owner: object, hook: str) -> bool:
    """For a hook that the core leaves to Lightning: whether a subclass or an edit has added it."""
    return not _home(owner, hook).startswith(("steadygpt.engine.", "lightning."))


@cache
def _forwards_to_network(forward: Callable[..., Any]) -> bool:
    """It gets markers in place of tensors, so any other step raises or changes the result."""
    tokens, logits = object(), object()
    stand_in: Any = SimpleNamespace(network=lambda given: {tokens: logits}[given])
    try:
        return forward(stand_in, tokens) is logits
    except Exception:
        return False


def tokens_to_logits(module: nn.Module) -> nn.Module:
    """The module's network, if `forward` only calls that, since a GPT has shortcuts."""
    network: Any = module.network if _forwards_to_network(type(module).forward) else module
    return network


def is_gpt_module(module: object) -> bool:
    """For an instance of `GPTModule`, or its class."""
    return hasattr(module, "plan_schedule")


def logs_only_ours(module: object, callbacks: Iterable[object]) -> bool:
    """Whether it is sure that no subclass, edit or callback logs a metric of its own."""
    homes = [type(each).__module__ for each in (module, *callbacks)]
    if homes[0] != "steadygpt.module" or not all(
        each.startswith("steadygpt.engine.") for each in homes[1:]
    ):
        return False
    names = re.findall(r"self\.log\w*\(\s*([^,)]*)", inspect.getsource(sys.modules[homes[0]]))
    return set(names) <= {'"train_loss"', '"val_loss"', '"test_loss"'}


def is_stock_module(module: nn.Module) -> bool:
    """Whether the settings alone say what it computes."""
    return is_stock(tokens_to_logits(module))
