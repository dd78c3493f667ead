"""The Trainer's devices and cluster, where torchrun or SLURM has started the processes."""

import logging
import os
from typing import Any

from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment

from steadygpt.support.ranks import OutsideLaunch

log = logging.getLogger(__name__)


def devices_of(launch: OutsideLaunch, stated_devices: Any, stated_machines: int) -> Any:
    """Return the `trainer.devices` that matches the processes started by torchrun or SLURM.

    Warn if that overrides the user's `trainer.devices` or `trainer.num_nodes`.
    """
    # A list of devices is kept if it names one for each of the machine's processes.
    is_full_list = isinstance(stated_devices, list) and len(stated_devices) == launch.per_machine
    devices = stated_devices if is_full_list else launch.per_machine
    # One device and one machine are the defaults, and so contradict nothing.
    devices_agree = stated_devices in (1, "auto", devices)
    machines_agree = stated_machines in (1, launch.machines)
    if not (devices_agree and machines_agree):
        log.warning(
            "%s started %d process(es) on each of %d machine(s), and that holds over "
            "trainer.devices and trainer.num_nodes.",
            launch.launcher,
            launch.per_machine,
            launch.machines,
        )
    return devices


def environments_of(launch: OutsideLaunch) -> list[ClusterEnvironment]:
    """Return the plugin that describes the cluster. Under torchrun, Lightning finds its own."""
    if launch.launcher != "SLURM":
        return []
    # Lightning refuses a job of several tasks that lacks this variable.
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(launch.per_machine))
    # Lightning's own requeueing would save in the middle of a step.
    return [SLURMEnvironment(auto_requeue=False)]
