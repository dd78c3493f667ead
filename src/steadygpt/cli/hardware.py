"""The device, the precision and the processes that a command's settings mean."""

import torch
from jsonargparse import Namespace

from steadygpt.cli.request import Request
from steadygpt.support import gpus, ranks
from steadygpt.support.devices import gpu_count, limit_kernel_caches
from steadygpt.training.devices.hardware import choose_accelerator, choose_precision, device_here
from steadygpt.training.trainer import CPU_PROCESSES, SHARDED, asks_for_several


def settle_device(config: Namespace, command: str) -> torch.device | None:
    """A review may be for a GPU that is not here, and has none."""
    trainer = config.trainer
    is_elsewhere = command == "review" and config.plan.gpu
    is_review_of_default = command == "review" and trainer.accelerator == "auto"
    if command not in ("review", "prepare") or (is_review_of_default and not is_elsewhere):
        several = asks_for_several(trainer.as_dict())
        trainer.accelerator = choose_accelerator(trainer.accelerator, several)
    limit_kernel_caches()
    return None if is_elsewhere else device_here(trainer.accelerator)


def precision_of(request: Request, device: torch.device | None, width: int) -> str:
    trainer, launch = request.config.trainer, ranks.outside_launch()
    if request.command == "review" and not device:
        gpu = gpus.recognize(request.config.plan.gpu or "")
        return trainer.precision or ("16-mixed" if gpu and not gpu.has_bf16 else "bf16-mixed")
    # A user's code may not run under a CPU's autocast, and other machines may have other CPUs.
    is_known = request.is_stock and not trainer.plugins and trainer.strategy not in SHARDED
    is_known &= (launch.machines if launch else trainer.num_nodes) == 1
    if request.checkpoint:  # a run that began in fp32 goes on in it
        is_known &= request.checkpoint.ours.get("precision") == "bf16-mixed"
    return choose_precision(trainer.accelerator, trainer.precision, width if is_known else 0)


def processes_of(config: Namespace, device: torch.device | None) -> int:
    if launch := ranks.outside_launch():
        return launch.per_machine * launch.machines
    return _devices_per_node(config, device) * config.trainer.num_nodes


def _devices_per_node(config: Namespace, device: torch.device | None) -> int:
    devices = config.trainer.devices
    if str(devices) in ("auto", "-1"):
        here = gpu_count() if device else 1
        if device and device.type == "cpu":
            here = CPU_PROCESSES if config.trainer.strategy != "auto" else 1
        return config.plan.devices_per_node or here
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    return len(devices) if isinstance(devices, list) else int(devices)


def stand_in_for_the_trainer(config: Namespace, device: torch.device | None) -> None:
    """A review needs a Trainer only to count steps, so it gets as many CPU processes."""
    trainer = config.trainer
    trainer.devices = _devices_per_node(config, device)
    trainer.accelerator, trainer.strategy, trainer.precision = "cpu", "auto", "32-true"
    trainer.logger = False
