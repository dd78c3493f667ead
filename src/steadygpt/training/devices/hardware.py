"""The device and precision that a run takes, and how much of the device's peak a step uses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from steadygpt.errors import UserError
from steadygpt.model.size import flops_per_token
from steadygpt.support import gpus
from steadygpt.support.devices import (
    CPU,
    choose_device,
    default_device,
    device_name,
    has_bf16,
    has_quick_bf16,
    usable_gpu,
    wait_for,
)
from steadygpt.support.display import counted
from steadygpt.support.timing import measure

BF16_CPU_WIDTH = 112  # in a narrower network, casting costs about what the products gain

log = logging.getLogger(__name__)


def choose_accelerator(accelerator: Any, several_processes: bool) -> Any:
    """Refuse a GPU that is not here, and turn `auto` into `cpu` where it passes over a GPU."""
    if accelerator not in ("auto", "cpu", "gpu", "cuda", "mps"):
        return accelerator  # Lightning knows it, or refuses it
    device = choose_device(accelerator, "trainer.accelerator")
    if accelerator != "auto":
        return accelerator
    if device.type == "mps" and several_processes:
        log.info("Apple's GPU serves only one process, so the processes run on the CPU.")
        return "cpu"
    lightning_finds_a_gpu = torch.cuda.device_count() or torch.backends.mps.is_available()
    return "cpu" if device.type == "cpu" and lightning_finds_a_gpu else "auto"


def choose_precision(accelerator: Any, asked: Any, width: int = 0) -> Any:
    """bf16 on a GPU that has it, and fp16 with loss scaling on one that has not.

    A CPU takes bf16 for a GPT of a `width` at which that is quicker, and otherwise fp32.
    """
    device = device_here(accelerator)
    kind = device.type if device else None
    on_cpu = kind == "cpu"
    if asked is None:
        if on_cpu and width >= BF16_CPU_WIDTH and has_quick_bf16():
            return "bf16-mixed"
        if kind != "cuda":
            return "32-true"
        return "bf16-mixed" if has_bf16(torch.device("cuda")) else "16-mixed"
    if kind == "mps" and str(asked).startswith("64"):
        raise UserError(
            f"trainer.precision is {asked}, and Apple's GPU has no float64. "
            "Set it to null, or trainer.accelerator to cpu."
        )
    if on_cpu and str(asked).startswith("16"):
        raise UserError(f"trainer.precision is {asked}, which needs a GPU. Set it to null.")
    if on_cpu and str(asked).startswith("bf16") and not has_bf16(torch.device("cpu")):
        log.warning(
            "This CPU has no bf16 instructions, so %s can be 100 times slower. "
            "Set trainer.precision to null to use fp32.",
            asked,
        )
    return asked


class ScoringInFp32(MixedPrecision):
    """bf16 for training alone, so that a CPU's scores are the ones that any other program gives."""

    def __init__(self) -> None:
        super().__init__("bf16-mixed", "cpu")

    def val_step_context(self) -> Any:
        return nullcontext()

    test_step_context = predict_step_context = val_step_context


def device_here(accelerator: Any) -> torch.device | None:
    """The device that `trainer.accelerator` means on this machine, if it has one."""
    gpu = usable_gpu()
    if accelerator == "cpu":
        return CPU
    if accelerator == "auto":
        return default_device()
    return gpu if gpu and accelerator in ("gpu", gpu.type) else None


@contextmanager
def restoring_determinism() -> Iterator[None]:
    """`trainer.deterministic` sets the whole process, and must not slow its next run."""
    before = torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        if torch.are_deterministic_algorithms_enabled() and not before:
            torch.use_deterministic_algorithms(False)
            torch.backends.cudnn.deterministic = False


def describe_hardware(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    threads = f", {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
    return f"{device.type} ({device_name(device)}{threads}), precision {trainer.precision}"


def speed_scalars(
    trainer: Trainer, network: nn.Module, tokens: float, context_length: int
) -> dict[str, float]:
    """For so many tokens a second."""
    device = trainer.strategy.root_device
    if not tokens or device.type == "cpu":
        return {"tokens_per_second": tokens} if tokens else {}
    peak = trainer.world_size * peak_flops(device, trainer.precision)
    used = tokens * flops_per_token(network, context_length)
    return {"tokens_per_second": tokens, "utilization": used / peak}


def loss_scaler(trainer: Trainer) -> Any:
    """Under fp16, torch's GradScaler."""
    return getattr(trainer.precision_plugin, "scaler", None)


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    """The GPU's dense 16-bit peak if it is in the table, else a large product's measured rate."""
    dtype = compute_dtype(precision)
    if dtype.itemsize == 2 and (gpu := gpus.recognize(device_name(device))):
        return gpu.flops
    size = 4096 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, generator=torch.Generator()).to(device, dtype)
    seconds = measure(partial(torch.mm, matrix, matrix), partial(wait_for, device))
    return 2 * size**3 / seconds.median


def compute_dtype(precision: str) -> torch.dtype:
    """In which the products are taken under one of Lightning's precisions."""
    types = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return types.get(str(precision).partition("-")[0], torch.float32)
