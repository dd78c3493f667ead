"""The optimizers other than plain AdamW."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from steadygpt.training.devices.hardware import loss_scaler
from steadygpt.training.loop import trainer_of

Group = dict[str, Any]  # a parameter group, as `optim.parameter_groups` makes them


def can_fuse(module: LightningModule) -> bool:
    """Tell whether the run may use torch's fused optimizer kernel.

    Under fp16 it may not, since that kernel unscales the gradients only after they are clipped.
    """
    return module.device.type in ("cpu", "cuda") and loss_scaler(module.trainer) is None


def sharded_under_zero(kind: type[Optimizer], module: LightningModule) -> Callable[..., Optimizer]:
    """Return the optimizer's class, or under ZeRO a form of it whose state the processes share."""
    trainer = trainer_of(module)
    if not (trainer and getattr(trainer.strategy, "shards_optimizer", False)):
        return kind
    from torch.distributed.optim import ZeroRedundancyOptimizer  # a slow import

    return partial(ZeroRedundancyOptimizer, optimizer_class=kind)


def build_own(make: Callable[..., Optimizer], groups: list[Group], peak_lr: float) -> Optimizer:
    """Build the user's optimizer with `make`. It keeps its own weight decay.

    If `make` is a class, it takes our learning rates. A function, like `partial(SGD, lr=0.1)`,
    brings a rate of its own. Each group's rate is then scaled, so that the user's rate takes the
    place of `peak_lr`.
    """
    # A group that has a rate of its own keeps it, and the other groups get `peak_lr`.
    optimizer = make([{"lr": peak_lr} | group for group in groups])
    users_lr = optimizer.defaults.get("lr")
    is_class = isinstance(make, type)
    if users_lr and not is_class:
        for group in optimizer.param_groups:
            group["lr"] *= users_lr / peak_lr
    return optimizer


def build_muon(
    module: LightningModule, groups: list[Group], fused: bool, momentum_steps: int
) -> Optimizer:
    """Build Muon for the hidden matrices and AdamW for the rest, as one optimizer.

    `momentum_steps` is the length of the momentum's warmup.
    """
    from steadygpt.training.optimizers import muon_recipe
    from steadygpt.training.optimizers.muon import MuonAdamW

    settings = module.hparams
    optimizer = sharded_under_zero(MuonAdamW, module)(
        muon_recipe.mark_groups(groups, module),
        lr=settings["peak_lr"],
        betas=settings["betas"],
        momentum=settings["muon_momentum"],
        fused=fused,
    )
    muon_recipe.adjust_before_each_step(optimizer, module, momentum_steps)
    return optimizer
