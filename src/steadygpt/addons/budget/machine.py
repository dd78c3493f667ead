"""The speed and memory of the machine that a budget is planned for, measured or assumed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from steadygpt.addons.review.plan_file import read_value
from steadygpt.support import gpus
from steadygpt.support.devices import device_name, memory_bytes, wait_for
from steadygpt.support.timing import measure
from steadygpt.training.devices.hardware import compute_dtype

SHARE_OF_PRODUCT_RATE = 0.5  # what a training step reaches, until one has been timed
USUAL_UTILIZATION, USUAL_CPU_FLOPS, USUAL_CORES = 0.35, 6e10, 16  # for what cannot be timed


@dataclass
class Machine:
    device: torch.device | None  # None for a GPU that is not here
    precision: Callable[[int], str]  # for a network of a width
    processes: int
    facts: dict[str, Any]  # under `plan:`

    @property
    def can_be_timed(self) -> bool:
        """Several processes must each arrive at the same plan."""
        return self.device is not None and self.processes == 1

    @property
    def is_cpu(self) -> bool:
        return self.device is not None and self.device.type == "cpu"

    @property
    def cores(self) -> int:
        if self.can_be_timed:
            return torch.get_num_threads()
        return self.processes if self.is_cpu else USUAL_CORES

    def fact(self, name: str) -> Any:
        stated = self.facts.get(name)
        return None if stated is None else read_value(name, stated, "plan.")

    def flops_per_second(self, width: int) -> float:
        if self.device and self.can_be_timed:
            size, dtype = 256 if self.is_cpu else 4096, compute_dtype(self.precision(width))
            matrix = torch.ones(size, size, device=self.device, dtype=dtype)
            took = measure(partial(torch.mm, matrix, matrix), partial(wait_for, self.device), 21)
            return SHARE_OF_PRODUCT_RATE * 2 * size**3 / took.low  # the first may find idle cores
        if self.is_cpu:
            return USUAL_CPU_FLOPS
        gpu = self._gpu() or gpus.GPUS["T4"]
        return self.processes * gpu.flops * (self.fact("utilization") or USUAL_UTILIZATION)

    def _gpu(self) -> gpus.Gpu | None:
        if self.device:
            return gpus.recognize(device_name(self.device))
        return gpus.named(self.fact("gpu") or "(none: state plan.gpu)")

    def memory(self) -> float:
        here = self.device and memory_bytes(self.device)
        sharing = self.processes if self.is_cpu else 1
        gpu = None if here or self.device else self._gpu()
        return 1e9 * (
            self.fact("device_memory_gb")
            or (gpu.memory_gb if gpu else (here or 8e9) / 1e9 / sharing)
        )
