"""Acting on an optimizer just before its update."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def before_update(optimizer: Optimizer, action: Callable[[], None]) -> None:
    """Call `action` in each step, after the module has clipped and before the weights change.

    Lightning has no hook there. It does the backward pass and the clipping in the closure that it
    gives to `optimizer.step`, or under fp16 before that call.
    """

    def extend_closure(_: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add the action to the step's closure, or call the action now if there is no closure.

        This is a pre-step hook: it returns new arguments for `step`, or None to keep the old ones.
        """
        closure = kwargs.get("closure")
        if closure is None:
            action()
            return None

        def closure_then_action() -> Any:
            loss = closure()
            action()
            return loss

        return args, kwargs | {"closure": closure_then_action}

    optimizer.register_step_pre_hook(extend_closure)
