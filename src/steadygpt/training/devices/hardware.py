"""The device and precision that a run takes, and how much of the device's peak a step uses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from steadygpt.errors import UserError
from steadygpt.model.size import flops_per_token
from steadygpt.support.devices import (
    CPU,
    choose_device,
    default_device,
    device_name,
    has_bf16,
    has_quick_bf16,
    usable_gpu,
)
from steadygpt.support.display import counted

BF16_CPU_WIDTH = 112  # in a narrower network, casting takes most of what the products gain

log = logging.getLogger(__name__)


def choose_accelerator(accelerator: Any, several_processes: bool) -> Any:
    """Return the accelerator to give Lightning, and refuse a GPU that this machine lacks.

    `auto` becomes `cpu` where Lightning would pick a GPU that the run cannot use.
    """
    if accelerator not in ("auto", "cpu", "gpu", "cuda", "mps"):
        return accelerator  # Lightning knows it, or refuses it
    device = choose_device(accelerator, "trainer.accelerator")  # raises if that GPU is missing
    if accelerator != "auto":
        return accelerator
    if device.type == "mps" and several_processes:
        log.info("Apple's GPU serves only one process, so the processes run on the CPU.")
        return "cpu"
    lightning_finds_a_gpu = torch.cuda.device_count() or torch.backends.mps.is_available()
    has_only_unusable_gpu = lightning_finds_a_gpu and device.type == "cpu"
    return "cpu" if has_only_unusable_gpu else "auto"


def choose_precision(accelerator: Any, asked: Any, width: int = 0) -> Any:
    """Return the precision that was `asked` for, once checked, or else the device's quickest.

    `width` is the GPT's `emb_dim`, or 0 for another network. On a CPU, bf16 pays only if it is big.
    """
    device = device_here(accelerator)  # None if this machine lacks that accelerator
    device_type = device.type if device else None
    if asked is None:
        return _quickest_precision(device_type, width)
    _check_precision(device_type, str(asked))
    return asked


def _quickest_precision(device_type: str | None, width: int) -> str:
    """Choose bf16 where it is quicker, fp16 on a CUDA GPU that lacks bf16, and else fp32."""
    if device_type == "cuda":
        return "bf16-mixed" if has_bf16(torch.device("cuda")) else "16-mixed"
    repays_casting = width >= BF16_CPU_WIDTH  # `width` is the network's `emb_dim`
    if device_type == "cpu" and repays_casting and has_quick_bf16():
        return "bf16-mixed"
    return "32-true"


def _check_precision(device_type: str | None, precision: str) -> None:
    """Refuse a precision that the device lacks, and warn of one that it only emulates."""
    if device_type == "mps" and precision.startswith("64"):
        raise UserError(
            f"trainer.precision is {precision}, and Apple's GPU has no float64. "
            "Set it to null, or trainer.accelerator to cpu."
        )
    if device_type == "cpu" and precision.startswith("16"):
        raise UserError(f"trainer.precision is {precision}, which needs a GPU. Set it to null.")
    if device_type == "cpu" and precision.startswith("bf16") and not has_bf16(CPU):
        log.warning(
            "This CPU has no bf16 instructions, so %s can be 100 times slower. "
            "Set trainer.precision to null to use fp32.",
            precision,
        )


class ScoringInFp32(MixedPrecision):
    """bf16 for training alone, so that a CPU's scores are the ones that any other program gives."""

    def __init__(self) -> None:
        super().__init__("bf16-mixed", "cpu")

    def val_step_context(self) -> Any:
        return nullcontext()  # in place of autocast

    test_step_context = predict_step_context = val_step_context


def device_here(accelerator: Any) -> torch.device | None:
    """Return the device that `trainer.accelerator` means on this machine, if it has one.

    None means that it names a GPU that is not here, or an accelerator that we do not know.
    """
    gpu = usable_gpu()  # needed for "cpu" too: it keeps Lightning from starting a broken CUDA
    if accelerator == "cpu":
        return CPU
    if accelerator == "auto":
        return default_device()
    if gpu and accelerator in ("gpu", gpu.type):
        return gpu
    return None


@contextmanager
def restoring_determinism() -> Iterator[None]:
    """Turn torch's deterministic mode off after the block, if the block has turned it on.

    `trainer.deterministic` sets it for the whole process, where it would slow the next run.
    """
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        if torch.are_deterministic_algorithms_enabled() and not was_deterministic:
            torch.use_deterministic_algorithms(False)
            torch.backends.cudnn.deterministic = False


def describe_hardware(trainer: Trainer) -> str:
    """Name the device and the precision, like "cpu (Apple M2, 4 threads), precision 32-true"."""
    device = trainer.strategy.root_device
    threads = f", {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else ""
    return f"{device.type} ({device_name(device)}{threads}), precision {trainer.precision}"


def speed_scalars(
    trainer: Trainer, network: nn.Module, tokens_per_second: float, context_length: int
) -> dict[str, float]:
    """Return the speed to log, and on GPUs also the share of their peak FLOPs that it uses.

    The result is empty if there is no speed to report.
    """
    if not tokens_per_second:
        return {}
    scalars = {"tokens_per_second": tokens_per_second}
    device = trainer.strategy.root_device
    if device.type != "cpu":
        from steadygpt.training.devices.peak import peak_flops

        peak_flops_per_second = trainer.world_size * peak_flops(device, trainer.precision)
        flops_per_second = tokens_per_second * flops_per_token(network, context_length)
        scalars["utilization"] = flops_per_second / peak_flops_per_second
    return scalars


def loss_scaler(trainer: Trainer) -> Any:
    """Return torch's GradScaler if the run trains in fp16, and else None."""
    return getattr(trainer.precision_plugin, "scaler", None)


def compute_dtype(precision: str) -> torch.dtype:
    """Return the type of the matrix products under a precision of Lightning's, like "16-mixed"."""
    dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    bits, _, _ = str(precision).partition("-")
    return dtypes.get(bits, torch.float32)
