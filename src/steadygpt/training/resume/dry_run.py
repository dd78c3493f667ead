"""A pass before the first step that leaves no trace, to compile or to settle DDP's sums."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from steadygpt.training import loop
from steadygpt.training.overrides import overrides
from steadygpt.training.scores.metrics import keeping_metrics
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import text_of


def takes_blank_batch(trainer: Trainer) -> bool:
    """Tell whether a dry run may call the module's step with a blank (dummy) batch.

    The answer is no if the user has written `training_step`, which must see only real batches. It
    is also no if the user's loader alters the text's batches, since a blank batch would then differ
    from the real ones.
    """
    if overrides(trainer.lightning_module, "training_step"):
        return False
    if not text_of(trainer):  # the user's own DataModule has no text batches to change
        return True
    stream = state_of(trainer).stream
    return bool(stream and stream.gives_our_windows)


def dry_run(trainer: Trainer, loss: Callable[[], Any]) -> None:
    """Make a forward and backward pass that leaves no trace in buffers, metrics or gradients.

    DDP regroups the gradients after its first pass, which changes the order in which three or more
    processes add them up. Without a dry run, the first step after a resume would be such a first
    pass, and would round differently from the same step of an uninterrupted run.
    """
    module = trainer.lightning_module
    saved_buffers = [buffer.clone() for buffer in module.buffers()]
    with keeping_metrics(module):
        loop.as_step(trainer, loss).backward()
    module.zero_grad()
    for buffer, saved in zip(module.buffers(), saved_buffers, strict=True):
        buffer.copy_(saved)


def dry_run_on_weights(trainer: Trainer) -> None:
    """Make a dry run on a loss of all the weights, unless `NetworkChecks` makes one on a batch."""
    if not takes_blank_batch(trainer):
        parameters = trainer.lightning_module.parameters()
        weights = [weight for weight in parameters if weight.requires_grad]
        dry_run(trainer, lambda: sum(weight.sum() for weight in weights))
