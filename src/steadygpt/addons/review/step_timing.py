"""Timing a training step on one of this machine's devices."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch

from steadygpt.module import GPTModule
from steadygpt.support.devices import require_on, wait_for
from steadygpt.support.timing import Spread, measure
from steadygpt.training.devices.fused_loss import may_fuse_loss
from steadygpt.training.devices.hardware import compute_dtype
from steadygpt.training.loop import trainer_of
from steadygpt.training.network.building import materialize

_SECONDS = 3  # short steps are repeated for about this long
_FEWEST_REPEATS = 3


def time_step(
    module: Any,
    device: torch.device,
    precision: str,
    batch_size: int,
    accumulation: int = 1,
    seconds: float = _SECONDS,
) -> Spread:
    """Seconds for a step in one process, not compiled. The module stays as it is."""
    # The Trainer stays out of the copy, which draws its first weights through its own network.
    copy = deepcopy(module, {id(trainer_of(module)): None})
    copy.fuses_loss = may_fuse_loss(copy, GPTModule.loss)
    materialize(copy)
    network, settings = copy.to(device).train().network, module.hparams
    optimizer = copy.build_optimizer(fused=device.type in ("cpu", "cuda"), horizon=1)
    for group in optimizer.param_groups:
        group["lr"] *= 0.01  # no warmup here, and a diverged network computes at another speed
        group["bf16"] = precision == "bf16-mixed"
    shape = (2, batch_size, settings["context_length"])
    # By Zipf's law, since a sampled softmax takes longer for more kinds of target.
    inputs, targets = (settings["vocab_size"] ** torch.rand(shape) - 1).long().to(device)
    require_on(device, "a weight or a batch", (inputs, *network.parameters()))
    dtype = compute_dtype(precision)

    def batch() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2):
            loss = copy.loss((inputs, targets))
        loss.backward()

    def step() -> None:
        batch()
        float(
            torch.nn.utils.get_total_norm(
                [p.grad for p in network.parameters() if p.grad is not None]
            )
        )
        optimizer.step()
        optimizer.zero_grad()

    wait = partial(wait_for, device)
    repeats = round(seconds / measure(step, wait, repeats=1, warmups=1).median)
    last = measure(step, wait, min(max(repeats, _FEWEST_REPEATS), 200), warmups=1)
    if accumulation == 1:
        return last
    earlier = measure(batch, wait, last.samples, warmups=1)
    return last.plus(earlier, times=accumulation - 1)
