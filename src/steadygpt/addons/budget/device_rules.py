"""Fitting a recipe to the device: whether to compile, what fits in memory, and a step's time.

A recipe holds the run's settings: those that the user has stated, and those chosen so far. A shape
holds the network's sizes.
"""

import math
from dataclasses import asdict
from typing import NamedTuple

from steadygpt.addons.budget.budget import Budget
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.addons.budget.rules import weights_of
from steadygpt.addons.review.memory import estimate
from steadygpt.addons.review.plan import Engine, Plan
from steadygpt.addons.review.step_timing import time_step
from steadygpt.model.architecture import Architecture
from steadygpt.model.family import Family, Shape
from steadygpt.model.kernels.cpu import HAS_QUICK_BF16_PRODUCTS
from steadygpt.module import GPTModule
from steadygpt.training.devices.fast_paths import MAX_CPU_WIDTH, obstacle, should_compile
from steadygpt.training.devices.hardware import compute_dtype
from steadygpt.training.resume.seeding import keeping_random_state

SHARE_OF_MEMORY = 0.6  # that the estimate may fill
LOOP_SECONDS = 0.002  # that a run spends on each batch, in its loader, its hooks and its logs
# Compiled speed over eager speed. It is lower where the products take most of a step.
CPU_COMPILING_GAIN = 1.1 if HAS_QUICK_BF16_PRODUCTS else 1.05


class _Compiling(NamedTuple):
    seconds: float
    repaid_from_seconds: float  # the shortest budget that gains by it


_ON_CPU = _Compiling(14, 170) if HAS_QUICK_BF16_PRODUCTS else _Compiling(21, 400)
_COMPILING = {"cpu": _ON_CPU, "cuda": _Compiling(60, 300)}
_NEVER_REPAID = _Compiling(0, math.inf)


def choose_compiling(
    recipe: Recipe, shape: Architecture, flops: float, budget: Budget, machine: Machine
) -> float:
    """Choose whether to compile the network. Return the seconds that compiling will take.

    The result is 0 unless the setting ends up true.
    """
    device = machine.device  # None when planning for a GPU that this machine lacks
    cost = _COMPILING.get(device.type if device else "cuda", _NEVER_REPAID)
    if budget.seconds:
        is_too_wide = machine.is_cpu and shape.emb_dim > MAX_CPU_WIDTH  # it would gain nothing
        pays = budget.seconds >= cost.repaid_from_seconds and not is_too_wide
        cannot_compile_here = device and obstacle(device)  # like a missing C++ compiler
        compiles = pays and not cannot_compile_here
    elif device:  # a budget of FLOPs decides as `model.compile auto` does
        compiles = should_compile("auto", device, flops, shape.emb_dim)
    else:  # a budget of FLOPs, planned for a GPU that is not here
        compiles = True
    if compiles:
        why = "the run is long enough to repay it"
    else:
        why = "the run is too short, or cannot be compiled"
    setting = recipe.choose("model.compile", compiles, why)  # a stated one may also be `auto`
    return cost.seconds if setting is True else 0


def choose_batch_size(
    recipe: Recipe, shape: Architecture, machine: Machine, scored_windows: int | None
) -> None:
    """Choose the largest micro-batch that divides a process's part of a step and fits in memory.

    If validation is limited to `scored_windows` sequences, the micro-batch divides that number too,
    so that they fill whole batches.
    """
    sequences_per_process = recipe["data.global_batch_size"] // machine.processes
    largest = max(1, sequences_per_process // recipe.accumulation)
    if scored_windows:
        largest = math.gcd(largest, scored_windows)
    divisors = (size for size in range(largest, 0, -1) if largest % size == 0)
    # The divisors come largest first. If none fits in memory, the size is 1.
    batch_size = next((size for size in divisors if _fits(recipe, shape, machine, size)), 1)
    why = "as many as fit in memory at once" if batch_size < largest else ""
    recipe.choose("data.batch_size", batch_size, why)


def _fits(recipe: Recipe, shape: Architecture, machine: Machine, batch_size: int) -> bool:
    """Tell whether a micro-batch of this size fits in memory with room to spare.

    `Engine` and `Plan` only describe the run to the review add-on's memory estimator. It is asked
    about one process with nothing sharded (ZeRO stage 0).
    """
    is_fp32 = compute_dtype(machine.precision(shape.emb_dim)).itemsize > 2
    engine = Engine(
        shape,
        on_cpu=machine.is_cpu,
        has_bf16=True,
        muon=recipe["model.optimizer"] == "muon",
        accumulation=1,
        within_machine=False,
        on_mps=machine.device is not None and machine.device.type == "mps",
    )
    embedding_weights = shape.vocab_size * shape.emb_dim
    plan = Plan(
        parameters=weights_of(shape) + embedding_weights,
        context_length=recipe["data.context_length"],
        batch_size=batch_size,
        precision="fp32" if is_fp32 else "bf16",
        master_weights=True,
        engine=engine,
    )
    return estimate(plan, stage=0).total <= SHARE_OF_MEMORY * machine.memory()


def time_a_step(recipe: Recipe, shape: Shape, machine: Machine, seconds: float) -> float:
    """Build the recipe's module, train it for about `seconds`, and return a step's median time.

    The planner gets the machine's true speed from this. The module has random weights, is given
    only the settings that change a step's time, and is thrown away.
    """
    assert machine.device
    settings = asdict(shape)
    if isinstance(shape, Family):  # a model of transformers, and not our GPT
        settings = {"family": settings, "vocab_size": shape.vocab_size}
    settings["context_length"] = recipe["data.context_length"]
    settings["dropout"] = recipe["model.dropout"] or 0.0
    for name in ("lora_rank", "sampled_softmax"):  # of add-ons, which may have been deleted
        if recipe[f"model.{name}"] is not None:
            settings[name] = recipe[f"model.{name}"]
    if recipe["model.optimizer"] == "muon":
        settings["optimizer"] = "muon"
    batch_size = recipe["data.batch_size"]
    micro_batches = max(1, recipe["data.global_batch_size"] // batch_size)
    precision = machine.precision(shape.emb_dim)
    with keeping_random_state(machine.device):  # so the run starts as one without a budget would
        module = GPTModule(**settings)
        timing = time_step(module, machine.device, precision, batch_size, micro_batches, seconds)
    if not machine.is_cpu:  # a GPU computes while the host runs the loop
        return timing.median
    gain = CPU_COMPILING_GAIN if recipe["model.compile"] is True else 1  # the timing is uncompiled
    return timing.median / gain + micro_batches * LOOP_SECONDS
