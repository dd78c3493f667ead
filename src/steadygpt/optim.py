"""The learning rate at each step, and which parameter gets which rule, rate and weight decay."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

from steadygpt.engine.loop import trainer_of
from steadygpt.engine.muon import MuonAdamW
from steadygpt.errors import UserError, require_at_least
from steadygpt.model.gpt import Attention

Decay = Literal["cosine", "wsd", "constant"]
OptimizerName = Literal["adamw", "muon"]
Settings = Mapping[str, Any]  # `GPTModule` documents each

# Under Muon, `peak_lr` is on another scale than AdamW's rates and cannot stand in for them.
MUON_EMBEDDING_LR = 0.05
MUON_HEAD_LR = 0.006
MOMENTUM_RISE = 0.1


@dataclass(frozen=True)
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
        check_warmup(self.warmup_steps, self.horizon)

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


def check_warmup(steps: int, horizon: int) -> None:
    if steps > horizon:
        raise UserError(
            f"The warmup ({steps:,} steps) is longer than the run ({horizon:,} steps). "
            "Train for longer, or lower model.warmup: 0.1 makes it a tenth of the run."
        )


def check_settings(settings: Settings) -> None:
    for name, names in (("optimizer", get_args(OptimizerName)), ("schedule", get_args(Decay))):
        if not (callable(settings[name]) or settings[name] in names):
            raise UserError(
                f"model.{name} is {settings[name]}. Choose from {', '.join(names)}, or a class."
            )
    names = ("initial_lr", "min_lr", "embedding_lr", "head_lr", "warmup", "muon_momentum_warmup")
    require_at_least(0, "model.", **{name: settings[name] for name in (*names, "weight_decay")})
    require_at_least(1, "model.", decay_steps=settings["decay_steps"])
    if any(not 0 <= int(at) < end for at, end in (settings.get("decay_changes") or {}).items()):
        raise UserError("In model.decay_changes, each end must lie after its step.")
    if not 0 < (peak_lr := settings["peak_lr"]) < math.inf:
        raise UserError(f"model.peak_lr is {peak_lr}. Set it to a finite number above 0.")
    for name in ("initial_lr", "min_lr")[: 2 if settings["schedule"] in ("cosine", "wsd") else 1]:
        if settings[name] > peak_lr:
            raise UserError(
                f"model.{name} ({settings[name]:g}) is above model.peak_lr ({peak_lr:g}). "
                f"Lower model.{name} too."
            )
    if (warmup := settings["warmup"]) >= 1 and warmup % 1 != 0:
        raise UserError(f"model.warmup is {warmup}. Give whole steps, or a fraction below 1.")
    if not 0 < (cooldown := settings["cooldown_fraction"]) <= 1:
        raise UserError(f"model.cooldown_fraction is {cooldown}. Set it above 0 and at most 1.")
    betas, momentum = settings["betas"], settings["muon_momentum"]
    if not all(0 <= value < 1 for value in (*betas, momentum)):
        raise UserError(
            f"model.betas is {list(betas)} and model.muon_momentum is {momentum}. "
            "Each number must be 0 or more, and below 1."
        )


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Without those that LoRA has frozen. Any other frozen weight may be thawed later."""
    has_lora = getattr(module, "hparams", {}).get("lora_rank")
    return {name: p for name, p in module.named_parameters() if p.requires_grad or not has_lora}


def frozen_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those that never change, with a tied one under each of its names."""
    trained = set(trained_parameters(module).values())
    return {n: p for n, p in module.named_parameters(remove_duplicate=False) if p not in trained}


def parameter_groups(module: nn.Module, settings: Settings, muon: bool) -> list[dict[str, Any]]:
    """Hidden matrices, embeddings, the head, and vectors, each with its rate and weight decay."""

    def stated(name: str, under_muon: float) -> float:
        default = under_muon if muon else settings["peak_lr"]
        return default if settings[name] is None else settings[name]

    rates = {
        "hidden": settings["peak_lr"],
        "embedding": stated("embedding_lr", MUON_EMBEDDING_LR),
        "head": stated("head_lr", MUON_HEAD_LR),
    }
    rates["vector"] = rates["head" if muon else "hidden"]
    decays = dict.fromkeys(rates, settings["weight_decay"])
    if not settings["decay_all"]:
        decays["vector"] = 0.0
    return [
        {"name": kind, "params": params, "lr": rates[kind], "weight_decay": decays[kind]}
        for kind, params in _parameters_by_kind(module).items()
        if params
    ]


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
    for group in groups:
        if group["weight_decay"] or group["name"] != "vector":
            del group["weight_decay"]
    optimizer = make(groups)
    if not isinstance(make, type) and (own_lr := optimizer.defaults.get("lr")):
        for group in optimizer.param_groups:
            group["lr"] *= own_lr / peak_lr
    return optimizer


def build_muon(
    module: LightningModule, groups: list[dict[str, Any]], fused: bool, horizon: int
) -> Optimizer:
    settings = module.hparams
    groups = [each for group in groups for each in _muon_groups(group, module, settings)]
    options = {"betas": settings["betas"], "momentum": settings["muon_momentum"], "fused": fused}
    optimizer = sharded_if_asked(MuonAdamW, module)(groups, lr=settings["peak_lr"], **options)
    steps = warmup_steps(settings["muon_momentum_warmup"], horizon)

    def warm_up_momentum(optimizer: Optimizer, *args: Any) -> None:
        """Early gradients age quickly."""
        to_go = max(0.0, 1 - module.global_step / steps) if steps else 0
        for group in optimizer.param_groups:
            group["momentum"] = max(0.0, settings["muon_momentum"] - MOMENTUM_RISE * to_go)

    optimizer.register_step_pre_hook(warm_up_momentum)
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


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order in which a checkpoint numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
