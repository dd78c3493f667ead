"""The optimizers other than plain AdamW, and acting on an optimizer just before its update."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

from steadygpt.model.adapter_layers import adapter_names as adapter_names
from steadygpt.model.adapter_layers import has_adapters
from steadygpt.model.adapter_layers import is_adapter_class as is_adapter_class
from steadygpt.model.gpt import Attention
from steadygpt.training.devices.hardware import loss_scaler
from steadygpt.training.loop import trainer_of
from steadygpt.training.optimizers.muon import MuonAdamW

Group = dict[str, Any]  # a parameter group, as `optim.parameter_groups` makes them

MOMENTUM_RISE = 0.1  # over Muon's momentum warmup


def can_fuse(module: LightningModule) -> bool:
    """Tell whether a fused optimizer fits. Under fp16 it would unscale too late for clipping."""
    return module.device.type in ("cpu", "cuda") and loss_scaler(module.trainer) is None


def sharded_under_zero(kind: type[Optimizer], module: LightningModule) -> Callable[..., Optimizer]:
    """Return the class itself, or under ZeRO one in which each process keeps a share of state."""
    trainer = trainer_of(module)
    if not (trainer and getattr(trainer.strategy, "shards_optimizer", False)):
        return kind
    from torch.distributed.optim import ZeroRedundancyOptimizer  # a slow import

    return partial(ZeroRedundancyOptimizer, optimizer_class=kind)


def build_own(make: Callable[..., Optimizer], groups: list[Group], peak_lr: float) -> Optimizer:
    """Build the user's optimizer, which keeps its own weight decay.

    A class takes our rates, and a function brings its own.
    """
    optimizer = make([{"lr": peak_lr} | group for group in groups])
    own_lr = optimizer.defaults.get("lr")
    if own_lr and not isinstance(make, type):
        for group in optimizer.param_groups:
            group["lr"] *= own_lr / peak_lr
    return optimizer


def build_muon(
    module: LightningModule, groups: list[Group], fused: bool, momentum_steps: int
) -> Optimizer:
    """Build Muon for the hidden matrices and AdamW for the rest, as one optimizer."""
    settings = module.hparams
    groups = [{"weight_decay": settings["weight_decay"]} | group for group in groups]
    optimizer = sharded_under_zero(MuonAdamW, module)(
        [each for group in groups for each in _muon_groups(group, module)],
        lr=settings["peak_lr"],
        betas=settings["betas"],
        momentum=settings["muon_momentum"],
        fused=fused,
    )

    def set_momentum(optimizer: Optimizer, *args: Any) -> None:
        """Warm the momentum up, since early gradients age quickly."""
        to_go = max(0.0, 1 - module.global_step / momentum_steps) if momentum_steps else 0
        trainer = trainer_of(module)
        for group in optimizer.param_groups:
            group["momentum"] = max(0.0, settings["muon_momentum"] - MOMENTUM_RISE * to_go)
            if trainer:
                group["bf16"] = trainer.precision == "bf16-mixed"

    optimizer.register_step_pre_hook(set_momentum)
    return optimizer


def _muon_groups(group: Group, module: LightningModule) -> list[Group]:
    """Mark a group for Muon or AdamW, and set apart the matrices that Muon treats otherwise."""
    settings = module.hparams
    if group["name"] != "hidden":
        return [group | {"muon": False}]
    group = group | {"muon": True, "neuron_norm": settings["muon_neuron_norm"]}
    groups = []
    layers = [layer for layer in module.modules() if isinstance(layer, Attention)]
    if settings["muon_split_qkv"] and layers and not has_adapters(module):
        qkv = [layer.qkv.weight for layer in layers]
        rows = [heads * layers[0].head_dim for heads in layers[0].heads]
        groups.append(group | {"name": "qkv", "params": qkv, "split_rows": rows})
    # By its shape alone, a convolution's weight could be a stack of matrices.
    convolutions = [layer for layer in module.modules() if isinstance(layer, _ConvNd)]
    filters = {weight for layer in convolutions for weight in layer.parameters()}
    if params := [p for p in group["params"] if p in filters]:
        groups.append(group | {"name": "convolution", "params": params, "convolution": True})
    taken = {p for each in groups for p in each["params"]}
    return [group | {"params": [p for p in group["params"] if p not in taken]}, *groups]


def before_update(optimizer: Optimizer, action: Callable[[], None]) -> None:
    """Call `action` in each step, after the module has clipped and before the weights change.

    Lightning has no hook there. It does the backward pass and the clipping in the closure that it
    gives to `optimizer.step`, or under fp16 before that call.
    """

    def extend_closure(_: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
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
