"""Counting the processes that a command's settings mean, before any is started."""

import os
from typing import Any

import torch
from jsonargparse import Namespace

from steadygpt.support import ranks
from steadygpt.support.devices import gpu_count
from steadygpt.training.trainer import CPU_PROCESSES, asks_for_several


def processes_of(
    config: Namespace, device: torch.device | None, auto_devices: int | None = None
) -> int:
    """Count the job's processes, on all its machines.

    `auto_devices` is what `trainer.devices: auto` stands for on hardware that is only planned for.
    """
    launch = ranks.outside_launch()  # by torchrun or SLURM
    if launch:
        return launch.per_machine * launch.machines
    return devices_per_node(config, device, auto_devices) * config.trainer.num_nodes


def devices_per_node(
    config: Namespace, device: torch.device | None, auto_devices: int | None = None
) -> int:
    """Count the processes on each machine that `trainer.devices` asks for.

    `auto` means `auto_devices` if that is given, or else what this machine has.
    """
    devices = config.trainer.devices
    if str(devices) in ("auto", "-1"):
        return auto_devices or _devices_here(device, config.trainer.strategy)
    if isinstance(devices, str) and "," in devices:  # a list of indices, like "0,2"
        devices = devices.strip(",").split(",")
    return len(devices) if isinstance(devices, list) else int(devices)


def _devices_here(device: torch.device | None, strategy: object) -> int:
    """Count the processes that `trainer.devices: auto` starts on this machine."""
    if not device:  # the chosen accelerator is not on this machine
        return 1
    if device.type == "cpu":  # one process uses all cores, unless a strategy asks for several
        return 1 if strategy == "auto" else CPU_PROCESSES
    return gpu_count()


def starts_processes(options: dict[str, Any]) -> bool:
    """Tell whether training with these options would make this process start further processes.

    Each of those would run the whole program again, so a caller that must not be rerun asks first.
    The answer is no if torchrun, SLURM or a parent process has started all processes already.
    """
    devices = options["devices"]
    asks_for_one = devices == 1 or (isinstance(devices, list) and len(devices) <= 1)
    # Unless `devices` says one, Lightning may start a process for each GPU.
    on_several_gpus = not asks_for_one and gpu_count() > 1
    is_started = ranks.outside_launch() or "LOCAL_RANK" in os.environ  # as Lightning sets it
    return (asks_for_several(options) or on_several_gpus) and not is_started
