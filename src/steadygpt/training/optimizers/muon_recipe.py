"""How a module's settings apply to Muon: which matrices it takes, and its momentum at each step."""

from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

from steadygpt.model.adapter_layers import has_adapters
from steadygpt.model.gpt import Attention
from steadygpt.training.loop import trainer_of
from steadygpt.training.optimizers import Group

MOMENTUM_RISE = 0.1  # the momentum starts this far below its setting, and rises during the warmup


def mark_groups(groups: list[Group], module: LightningModule) -> list[Group]:
    """Mark the hidden matrices for Muon, split into groups by kind, and the others for AdamW.

    A group with no `weight_decay` of its own gets the module's.
    """
    settings = module.hparams
    marked = []
    for group in groups:
        group = {"weight_decay": settings["weight_decay"]} | group
        if group["name"] == "hidden":
            hidden = group | {"muon": True, "neuron_norm": settings["muon_neuron_norm"]}
            marked += _split_hidden_group(hidden, module)
        else:
            marked.append(group | {"muon": False})
    return marked


def _split_hidden_group(hidden: Group, module: LightningModule) -> list[Group]:
    """Split the group of hidden weights, so that Muon knows the matrices within each weight.

    Joined queries, keys and values get a group of their own, and so do convolutions' filters.
    """
    settings = module.hparams
    special_groups = []

    # Attention's queries, keys and values are three matrices in one weight. With LoRA adapters
    # that weight is frozen, so the optimizer does not have it.
    attentions = [layer for layer in module.modules() if isinstance(layer, Attention)]
    if settings["muon_split_qkv"] and attentions and not has_adapters(module):
        qkv = [layer.qkv.weight for layer in attentions]
        first = attentions[0]  # its `heads` counts the heads of the queries, keys and values
        rows_per_matrix = [head_count * first.head_dim for head_count in first.heads]
        special_groups.append(
            hidden | {"name": "qkv", "params": qkv, "split_rows": rows_per_matrix}
        )

    # By its shape alone, a convolution's weight could be taken for a stack of matrices.
    in_convolutions: set[Any] = set()
    for layer in module.modules():
        if isinstance(layer, _ConvNd):
            in_convolutions.update(layer.parameters())
    filters = [weight for weight in hidden["params"] if weight in in_convolutions]
    if filters:
        special_groups.append(
            hidden | {"name": "convolution", "params": filters, "convolution": True}
        )

    set_apart: set[Any] = set()
    for group in special_groups:
        set_apart.update(group["params"])
    plain = [weight for weight in hidden["params"] if weight not in set_apart]
    return [hidden | {"params": plain}, *special_groups]


def adjust_before_each_step(
    optimizer: Optimizer, module: LightningModule, warmup_steps: int
) -> None:
    """Have each step take its momentum from the warmup, and its precision from the Trainer."""
    settings = module.hparams

    def adjust(optimizer: Optimizer, *args: Any) -> None:
        """Set each group's momentum, and whether Muon orthogonalizes in bf16 even on a CPU.

        The momentum rises linearly during the warmup, since early gradients go out of date quickly.
        """
        share_done = module.global_step / warmup_steps if warmup_steps else 1
        share_left = max(0.0, 1 - share_done)
        momentum = max(0.0, settings["muon_momentum"] - MOMENTUM_RISE * share_left)
        trainer = trainer_of(module)
        for group in optimizer.param_groups:
            group["momentum"] = momentum
            if trainer:
                group["bf16"] = trainer.precision == "bf16-mixed"

    optimizer.register_step_pre_hook(adjust)
