"""The device, the precision and the processes that a command's settings mean."""

import torch
from jsonargparse import Namespace

from steadygpt.cli.request import Request
from steadygpt.support import ranks
from steadygpt.support.devices import gpu_count, limit_kernel_caches
from steadygpt.training.devices.hardware import choose_accelerator, choose_precision, device_here
from steadygpt.training.trainer import CPU_PROCESSES, SHARDED, asks_for_several


def settle_device(config: Namespace, command: str) -> torch.device | None:
    """Choose `trainer.accelerator`, and return its device. None if this machine lacks it."""
    trainer = config.trainer
    if command != "prepare":
        several = asks_for_several(trainer.as_dict())
        trainer.accelerator = choose_accelerator(trainer.accelerator, several)
    limit_kernel_caches()
    return device_here(trainer.accelerator)


def precision_of(request: Request, device: torch.device | None, width: int) -> str:
    trainer, launch = request.config.trainer, ranks.outside_launch()
    if request.assumed_hardware and not device:
        return trainer.precision or request.assumed_hardware.precision
    # A user's code may not run under a CPU's autocast, and other machines may have other CPUs.
    is_known = request.is_stock and not trainer.plugins and trainer.strategy not in SHARDED
    is_known &= (launch.machines if launch else trainer.num_nodes) == 1
    if request.checkpoint:  # a run that began in fp32 goes on in it
        is_known &= request.checkpoint.ours.get("precision") == "bf16-mixed"
    return choose_precision(trainer.accelerator, trainer.precision, width if is_known else 0)


def processes_of(
    config: Namespace, device: torch.device | None, auto_devices: int | None = None
) -> int:
    if launch := ranks.outside_launch():
        return launch.per_machine * launch.machines
    return devices_per_node(config, device, auto_devices) * config.trainer.num_nodes


def devices_per_node(
    config: Namespace, device: torch.device | None, auto_devices: int | None = None
) -> int:
    """Count `trainer.devices`. `auto` means `auto_devices` if given, or else what is here."""
    devices = config.trainer.devices
    if str(devices) in ("auto", "-1"):
        here = gpu_count() if device else 1
        if device and device.type == "cpu":
            here = CPU_PROCESSES if config.trainer.strategy != "auto" else 1
        return auto_devices or here
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(",").split(",")
    return len(devices) if isinstance(devices, list) else int(devices)
