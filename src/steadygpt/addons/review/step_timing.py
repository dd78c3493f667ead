"""Timing a training step on one of this machine's devices."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch

from steadygpt.module import GPTModule
from steadygpt.support.devices import require_on, wait_for
from steadygpt.support.measuring import measure
from steadygpt.support.timing import Spread
from steadygpt.training.devices.fused_loss import may_fuse_loss
from steadygpt.training.devices.hardware import compute_dtype
from steadygpt.training.loop import trainer_of
from steadygpt.training.network.building import materialize

_USUAL_SECONDS = 3
_FEWEST_REPEATS = 3
_MOST_REPEATS = 200


def time_step(
    module: Any,
    device: torch.device,
    precision: str,
    batch_size: int,
    accumulation: int = 1,
    seconds: float = _USUAL_SECONDS,
) -> Spread:
    """Measure the seconds of a step in one process, not compiled, on a copy of the module.

    A step is `accumulation` micro-batches and an update. It is repeated for about `seconds`.
    """
    copy = _trainable_copy(module, device)
    optimizer = _gentle_optimizer(copy, device, precision)
    inputs, targets = _made_up_batch(module.hparams, batch_size, device)
    require_on(device, "a weight or a batch", (inputs, *copy.network.parameters()))
    dtype = compute_dtype(precision)
    is_16_bit = dtype.itemsize == 2

    def micro_batch() -> None:
        with torch.autocast(device.type, dtype, enabled=is_16_bit):
            loss = copy.loss((inputs, targets))
        loss.backward()

    def micro_batch_and_update() -> None:
        """Train as a run does, which also reads the gradient's norm at each step."""
        micro_batch()
        gradients = [weight.grad for weight in copy.network.parameters() if weight.grad is not None]
        # The value is unused. `float` waits for the device, as reading the norm does in a run.
        float(torch.nn.utils.get_total_norm(gradients))
        optimizer.step()
        optimizer.zero_grad()

    # Time a single step first, to learn how many repeats fit into `seconds`.
    wait = partial(wait_for, device)
    one_step = measure(micro_batch_and_update, wait, repeats=1, warmups=1)
    fitting_repeats = round(seconds / one_step.median)
    repeats = min(max(fitting_repeats, _FEWEST_REPEATS), _MOST_REPEATS)

    with_update = measure(micro_batch_and_update, wait, repeats, warmups=1)
    if accumulation == 1:
        return with_update
    # Only the last micro-batch has an update: with_update + (accumulation - 1) x without_update.
    without_update = measure(micro_batch, wait, repeats=with_update.samples, warmups=1)
    return with_update.plus(without_update, times=accumulation - 1)


def _trainable_copy(module: Any, device: torch.device) -> Any:
    """Return a copy of the module on the device, ready to train.

    Timing updates the weights, so it must not use the run's own module.
    """
    # deepcopy's memo: the Trainer counts as copied already, so the new module has None for it.
    leave_out_trainer = {id(trainer_of(module)): None}
    copy = deepcopy(module, leave_out_trainer)
    # Compute the head and the loss in one pass, if a real run would.
    copy.fuses_loss = may_fuse_loss(copy, GPTModule.loss)
    materialize(copy)  # allocates and initializes the weights, if they are on the meta device
    return copy.to(device).train()


def _gentle_optimizer(module: Any, device: torch.device, precision: str) -> torch.optim.Optimizer:
    """Build the module's optimizer, with a hundredth of its learning rates.

    At the full rates and with no warmup, the network could diverge. It would then compute at
    another speed than in a real run.
    """
    # `horizon` is the run's length. Here it only scales Muon's momentum warmup, so 1 serves.
    optimizer = module.build_optimizer(fused=device.type in ("cpu", "cuda"), horizon=1)
    for group in optimizer.param_groups:
        group["lr"] *= 0.01
        group["bf16"] = precision == "bf16-mixed"  # Muon then orthogonalizes in bf16
    return optimizer


def _made_up_batch(hparams: Any, batch_size: int, device: torch.device) -> torch.Tensor:
    """Draw inputs and targets, as one tensor of (2, batch_size, context_length).

    The ids follow Zipf's law, as in real text: id k has a chance of about 1 / (k + 1), up to a
    factor. Uniform ids would give a batch more distinct targets, which slows a sampled softmax.
    """
    exponents = torch.rand((2, batch_size, hparams["context_length"]))  # uniform from 0 to 1
    ranks = hparams["vocab_size"] ** exponents  # log-uniform from 1 to vocab_size
    token_ids = (ranks - 1).long()
    return token_ids.to(device)
