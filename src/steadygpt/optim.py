"""The learning rate at each step, and which parameter gets which rate and weight decay."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from steadygpt.errors import UserError
from steadygpt.model.adapter_layers import adapter_names
from steadygpt.settings import Decay
from steadygpt.training.network.parameters import trained_parameters
from steadygpt.training.resume import stretching

Settings = Mapping[str, Any]  # the fields of `ModelSettings`

# Under Muon, `peak_lr` is on another scale than AdamW's rates and cannot stand in for them.
MUON_EMBEDDING_LR = 0.05
MUON_HEAD_LR = 0.006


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
    changes: stretching.Changes = ()  # none, unless the run's length has changed on the way

    def rate(self, step: float) -> float:
        """Return the learning rate of the update that follows `step` finished ones."""
        # The warmup: a line up to the peak.
        if step < self.warmup_steps:
            return self.initial_lr + (self.peak_lr - self.initial_lr) * step / self.warmup_steps
        if self.decay == "constant":
            return self.peak_lr

        # The decay: from a height of 1 at the peak down to 0 at the horizon.
        if step < self.horizon:
            progress = (step - self.warmup_steps) / (self.horizon - self.warmup_steps)
            if self.decay == "cosine":
                height = 0.5 * (1 + math.cos(math.pi * progress))
            else:  # warmup-stable-decay: level, then a line down
                height = min(1.0, (1 - progress) / self.cooldown_fraction)
            return self.min_lr + (self.peak_lr - self.min_lr) * height

        # The floor, for a run that has been made longer.
        return self.min_lr

    def factor(self, step: int) -> float:
        """Return what LambdaLR multiplies each group's peak rate by."""
        # This is `step` itself, unless `changes` has stretched or squeezed the schedule.
        planned_step = stretching.as_first_planned(step, self.horizon, self.changes)
        return self.rate(planned_step) / self.peak_lr

    @property
    def end(self) -> int:
        """The step at which the decay ends. It is `horizon`, unless the run's length changed."""
        if not self.changes:
            return self.horizon
        _, latest_end = self.changes[-1]  # each change is (its first step, the decay's new end)
        return latest_end

    @classmethod
    def from_settings(
        cls, settings: Settings, steps: int, earlier_horizon: int | None
    ) -> "Schedule":
        """Plan the learning rates of a run of `steps`. Refuse a plan that would waste steps.

        The decay ends at `model.decay_steps`, if that is set. Otherwise it ends at the length that
        the run began with: `earlier_horizon` for a resumed run, and `steps` for a new run.
        """
        horizon = settings["decay_steps"] or earlier_horizon or steps
        peak_lr = settings["peak_lr"]
        if not isinstance(settings.get("schedule"), str):  # the user's own scheduler sets the rates
            return cls(peak_lr, peak_lr, peak_lr, warmup_steps=0, horizon=horizon, decay="constant")
        schedule = cls(
            initial_lr=settings["initial_lr"],
            peak_lr=peak_lr,
            min_lr=settings["min_lr"],
            warmup_steps=warmup_steps(settings["warmup"], horizon),
            horizon=horizon,
            decay=settings["schedule"],
            cooldown_fraction=settings["cooldown_fraction"],
            changes=stretching.changes_from(settings.get("decay_changes")),
        )
        if schedule.warmup_steps > horizon:
            raise UserError(
                f"The warmup ({schedule.warmup_steps:,} steps) is longer than the run "
                f"({horizon:,} steps). "
                "Train for longer, or lower model.warmup: 0.1 makes it a tenth of the run."
            )
        if steps > schedule.end and schedule.min_lr == 0 and schedule.decay != "constant":
            raise UserError(
                f"The decay reaches model.min_lr = 0 at step {schedule.end:,}, so the steps from "
                f"there to {steps:,} would learn nothing. Raise model.min_lr or model.decay_steps."
            )
        return schedule


def warmup_steps(warmup: float, horizon: int) -> int:
    """Count the warmup's steps. `warmup` is a number of steps, or below 1 a share of `horizon`."""
    if warmup >= 1:
        return int(warmup)
    # The 1e-9 keeps a product like 0.29 * 100 = 28.999... from being rounded down.
    return int(warmup * horizon + 1e-9)


def parameter_groups(module: nn.Module, settings: Settings) -> list[dict[str, Any]]:
    """Group the parameters: hidden matrices, embeddings, the head, and vectors (norms, biases).

    A group names a rate or a weight decay only where that differs from the optimizer's own.
    """
    # A rate is None unless the user has set it.
    rates = {"embedding": settings["embedding_lr"], "head": settings["head_lr"]}
    # Muon trains only the hidden matrices. AdamW trains the others, and needs rates of its own.
    if settings.get("optimizer") == "muon":
        defaults = {"embedding": MUON_EMBEDDING_LR, "head": MUON_HEAD_LR}
        rates = {kind: defaults[kind] if rate is None else rate for kind, rate in rates.items()}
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
    """Sort the trained parameters into the kinds that can have their own rate or weight decay.

    The head is the network's `head`, or else its last linear layer. A matrix that the head shares
    with the embedding counts as the head's.
    """
    network = getattr(module, "network", module)
    linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    head = getattr(network, "head", linears[-1] if linears else None)
    embedding_ids = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    # The adapters' weights that train like a bias, though they are matrices.
    like_vectors = adapter_names(module, listed_in="adapter_vectors")
    kinds: dict[str, list[nn.Parameter]] = {"hidden": [], "embedding": [], "head": [], "vector": []}
    for name, parameter in trained_parameters(module).items():
        if parameter.ndim < 2 or name in like_vectors:
            kinds["vector"].append(parameter)
        elif parameter is getattr(head, "weight", None):
            kinds["head"].append(parameter)
        elif id(parameter) in embedding_ids:
            kinds["embedding"].append(parameter)
        else:
            kinds["hidden"].append(parameter)
    return kinds
