"""The learning rate at each step, and which parameter gets which rule, rate and weight decay."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

from steadygpt.engine.loop import trainer_of
from steadygpt.engine.muon import MuonAdamW
from steadygpt.engine.parameters import trained_parameters
from steadygpt.errors import UserError
from steadygpt.model.gpt import Attention
from steadygpt.settings import Decay

Settings = Mapping[str, Any]  # the fields of `ModelSettings`

# Under Muon, `peak_lr` is on another scale than AdamW's rates and cannot stand in for them.
MUON_EMBEDDING_LR = 0.05
MUON_HEAD_LR = 0.006
MOMENTUM_RISE = 0.1


@dataclass
class Schedule:
    """A line from `initial_lr` up to `peak_lr`, then a decay that reaches `min_lr` at `horizon`."""

    initial_lr: float
    peak_lr: float
    min_lr: float
    warmup_steps: int
    horizon: int
    decay: Decay = "cosine"
    cooldown_fraction: float = 0.2
    changes: tuple[tuple[int, int], ...] = ()  # from each first step on, it ends at the second

    def __post_init__(self) -> None:
        if self.warmup_steps > self.horizon:
            raise UserError(
                f"The warmup ({self.warmup_steps:,} steps) is longer than the run "
                f"({self.horizon:,} steps). "
                "Train for longer, or lower model.warmup: 0.1 makes it a tenth of the run."
            )

    @classmethod
    def from_settings(
        cls, settings: Settings, steps: int, earlier_horizon: int | None
    ) -> "Schedule":
        horizon = settings["decay_steps"] or earlier_horizon or steps
        if not isinstance(settings.get("schedule"), str):  # it is the user's own
            peak = settings["peak_lr"]
            return cls(peak, peak, peak, 0, horizon, "constant")
        changes = sorted(
            (int(at), end) for at, end in (settings.get("decay_changes") or {}).items()
        )
        end = changes[-1][1] if changes else horizon
        if steps > end and settings["min_lr"] == 0 and settings["schedule"] != "constant":
            raise UserError(
                f"The decay reaches model.min_lr = 0 at step {end:,}, so the steps from there "
                f"to {steps:,} would learn nothing. Raise model.min_lr or model.decay_steps."
            )
        rates = settings["initial_lr"], settings["peak_lr"], settings["min_lr"]
        warmup = warmup_steps(settings["warmup"], horizon)
        decay = settings["schedule"], settings["cooldown_fraction"]
        return cls(*rates, warmup, horizon, *decay, tuple(changes))

    @property
    def end(self) -> int:
        return self.changes[-1][1] if self.changes else self.horizon

    def _as_first_planned(self, step: int) -> float:
        """The place in the schedule that `step` has, once `changes` have stretched the rest."""
        since, place, pace = 0, 0.0, 1.0
        for first, end in (change for change in self.changes if change[0] < step):
            since, place = first, place + (first - since) * pace
            pace = (self.horizon - place) / (end - first)
        return place + (step - since) * pace

    def step_at(self, share: float) -> int:
        """The first that lies this share of the way through the schedule."""
        return bisect_left(range(self.end), share * self.horizon, key=self._as_first_planned)

    def factor(self, step: int) -> float:
        """What LambdaLR multiplies each group's peak rate by."""
        return self.rate(step) / self.peak_lr

    def rate(self, done: int) -> float:
        """The rate of the update that follows `done` finished ones."""
        step = self._as_first_planned(done)
        if step < self.warmup_steps:
            return self.initial_lr + (self.peak_lr - self.initial_lr) * step / self.warmup_steps
        if self.decay == "constant":
            return self.peak_lr
        if step >= self.horizon:
            return self.min_lr
        progress = (step - self.warmup_steps) / (self.horizon - self.warmup_steps)
        if self.decay == "cosine":
            height = 0.5 * (1 + math.cos(math.pi * progress))
        else:  # warmup-stable-decay: level, then a line down
            height = min(1.0, (1 - progress) / self.cooldown_fraction)
        return self.min_lr + (self.peak_lr - self.min_lr) * height


def warmup_steps(warmup: float, horizon: int) -> int:
    """From a number of steps, or from a fraction of the run if it is below 1."""
    return int(warmup) if warmup >= 1 else int(warmup * horizon + 1e-9)


def parameter_groups(module: nn.Module, settings: Settings) -> list[dict[str, Any]]:
    """Hidden matrices, embeddings, the head, and vectors: the norms and biases.

    A group names a rate or a weight decay only where that differs from the optimizer's own.
    """
    rates = {"embedding": settings["embedding_lr"], "head": settings["head_lr"]}
    if settings.get("optimizer") == "muon":
        usual = {"embedding": MUON_EMBEDDING_LR, "head": MUON_HEAD_LR}
        rates = {kind: usual[kind] if rate is None else rate for kind, rate in rates.items()}
        rates["vector"] = rates["head"]
    groups = []
    for kind, parameters in _parameters_by_kind(module).items():
        group: dict[str, Any] = {"name": kind, "params": parameters}
        if rates.get(kind) is not None:
            group["lr"] = rates[kind]
        if kind == "vector" and not settings["decay_all"]:
            group["weight_decay"] = 0.0
        if parameters:
            groups.append(group)
    return groups


def _parameters_by_kind(module: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The head is the network's `head`, or else its last linear layer. A tied matrix is a head."""
    network = getattr(module, "network", module)
    linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    head = getattr(network, "head", linears[-1] if linears else None)
    embeddings = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    kinds: dict[str, list[nn.Parameter]] = {"hidden": [], "embedding": [], "head": [], "vector": []}
    for name, parameter in trained_parameters(module).items():
        if parameter.ndim < 2 or name.endswith("lora_rows"):
            kinds["vector"].append(parameter)
        elif parameter is getattr(head, "weight", None):
            kinds["head"].append(parameter)
        else:
            kinds["embedding" if id(parameter) in embeddings else "hidden"].append(parameter)
    return kinds


def build_own(
    make: Callable[..., Optimizer], groups: list[dict[str, Any]], peak_lr: float
) -> Optimizer:
    """It keeps its own weight decay. A class takes our rates, and a function brings its own."""
    optimizer = make([{"lr": peak_lr} | group for group in groups])
    if not isinstance(make, type) and (own_lr := optimizer.defaults.get("lr")):
        for group in optimizer.param_groups:
            group["lr"] *= own_lr / peak_lr
    return optimizer


def build_muon(
    module: LightningModule, groups: list[dict[str, Any]], fused: bool, horizon: int
) -> Optimizer:
    settings = module.hparams
    groups = [{"weight_decay": settings["weight_decay"]} | group for group in groups]
    groups = [each for group in groups for each in _muon_groups(group, module, settings)]
    options = {"betas": settings["betas"], "momentum": settings["muon_momentum"], "fused": fused}
    optimizer = sharded_if_asked(MuonAdamW, module)(groups, lr=settings["peak_lr"], **options)
    steps = warmup_steps(settings["muon_momentum_warmup"], horizon)

    def before_step(optimizer: Optimizer, *args: Any) -> None:
        """The momentum warms up, since early gradients age quickly."""
        to_go = max(0.0, 1 - module.global_step / steps) if steps else 0
        for group in optimizer.param_groups:
            group["momentum"] = max(0.0, settings["muon_momentum"] - MOMENTUM_RISE * to_go)
            if trainer := trainer_of(module):
                group["bf16"] = trainer.precision == "bf16-mixed"

    optimizer.register_step_pre_hook(before_step)
    return optimizer


def _muon_groups(
    group: dict[str, Any], module: nn.Module, settings: Settings
) -> list[dict[str, Any]]:
    if group["name"] != "hidden":
        return [group | {"muon": False}]
    group = group | {"muon": True, "neuron_norm": settings["muon_neuron_norm"]}
    groups = []
    layers = [layer for layer in module.modules() if isinstance(layer, Attention)]
    if settings["muon_split_qkv"] and layers and not settings.get("lora_rank"):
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


def sharded_if_asked(kind: type[Optimizer], module: LightningModule) -> Callable[..., Optimizer]:
    """Under ZeRO, each process keeps the state of only its share of the parameters."""
    trainer = trainer_of(module)
    if not (trainer and getattr(trainer.strategy, "shards_optimizer", False)):
        return kind
    from torch.distributed.optim import ZeroRedundancyOptimizer  # a slow import

    return partial(ZeroRedundancyOptimizer, optimizer_class=kind)
