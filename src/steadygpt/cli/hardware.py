"""The device and the precision that a command's settings mean."""

import torch
from jsonargparse import Namespace

from steadygpt.cli.request import Request
from steadygpt.support import ranks
from steadygpt.support.devices import limit_kernel_caches
from steadygpt.training.devices.hardware import choose_accelerator, choose_precision, device_here
from steadygpt.training.trainer import SHARDED, asks_for_several


def settle_device(config: Namespace, command: str) -> torch.device | None:
    """Choose `trainer.accelerator`, write it into the config, and return its device.

    Return None if this machine lacks that device. This also caps torch's caches of CPU kernels.
    """
    trainer = config.trainer
    if command != "prepare":  # `prepare` only tokenizes, so it needs no accelerator
        has_several_processes = asks_for_several(trainer.as_dict())
        trainer.accelerator = choose_accelerator(trainer.accelerator, has_several_processes)
    limit_kernel_caches()  # must come before torch runs its first bf16 kernel on a CPU
    return device_here(trainer.accelerator)


def precision_of(request: Request, device: torch.device | None, width: int) -> str:
    """Return the stated precision, or else the quickest safe one for a network of this width.

    `width` is `model.emb_dim`, or 0 if the module has no such setting.
    """
    trainer = request.config.trainer
    # A run is being planned for hardware that is not here, and so cannot be examined.
    if request.assumed_hardware and not device:
        return trainer.precision or request.assumed_hardware.precision
    if not _may_use_bf16_on_cpu(request):
        width = 0  # a CPU takes bf16 only for a wide network, so this rules it out
    return choose_precision(trainer.accelerator, trainer.precision, width)


def _may_use_bf16_on_cpu(request: Request) -> bool:
    """Tell whether we may choose bf16 on a CPU, where the user has stated no precision."""
    trainer = request.config.trainer
    if not request.is_stock or trainer.plugins or trainer.strategy in SHARDED:
        return False  # the user's code, a plugin or sharding may not run under a CPU's autocast
    launch = ranks.outside_launch()  # by torchrun or SLURM
    machines = launch.machines if launch else trainer.num_nodes
    if machines != 1:
        return False  # the other machines' CPUs may differ from this one's
    if request.checkpoint:  # a run that began in fp32 goes on in it
        return request.checkpoint.extras.get("precision") == "bf16-mixed"
    return True
