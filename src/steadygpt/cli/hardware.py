"""The device, the precision and the processes that a command's settings mean."""

import torch
from jsonargparse import Namespace

from steadygpt.engine.hardware import choose_accelerator, choose_precision, device_here
from steadygpt.engine.trainer import CPU_PROCESSES, asks_for_several
from steadygpt.support import gpus, ranks


def settle_hardware(config: Namespace, command: str) -> tuple[torch.device | None, str]:
    """The device and the precision. A review may be for a GPU that is not here, and has none."""
    trainer = config.trainer
    if command not in ("review", "prepare"):
        several = asks_for_several(trainer.as_dict())
        trainer.accelerator = choose_accelerator(trainer.accelerator, several)
    device = device_here(trainer.accelerator)
    if command == "review" and (config.plan.gpu or not device):
        gpu = gpus.recognize(config.plan.gpu or "")
        return None, trainer.precision or ("16-mixed" if gpu and not gpu.has_bf16 else "bf16-mixed")
    return device, choose_precision(trainer.accelerator, trainer.precision)


def processes_of(config: Namespace, device: torch.device | None) -> int:
    if launch := ranks.outside_launch():
        return launch.per_machine * launch.machines
    return _devices_per_node(config, device) * config.trainer.num_nodes


def _devices_per_node(config: Namespace, device: torch.device | None) -> int:
    devices = config.trainer.devices
    if str(devices) in ("auto", "-1"):
        here = torch.accelerator.device_count() if device else 1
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
