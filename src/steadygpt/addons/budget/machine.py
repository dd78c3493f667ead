"""The speed and memory of the machine that a budget is planned for, measured or assumed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from steadygpt.addons.review.plan_file import read_value
from steadygpt.model.kernels.products import multiply
from steadygpt.support import gpus
from steadygpt.support.devices import device_name, memory_bytes, wait_for
from steadygpt.support.measuring import measure
from steadygpt.training.devices.hardware import compute_dtype

SHARE_OF_PRODUCT_RATE = 0.5  # what a training step reaches, until one has been timed
TIMED_PRODUCTS = 21
# What is assumed where nothing can be timed or read.
USUAL_UTILIZATION = 0.35
USUAL_CPU_FLOPS = 6e10
USUAL_CORES = 16
USUAL_MEMORY_BYTES = 8e9


@dataclass
class Machine:
    """The hardware of a run, with all its processes."""

    device: torch.device | None  # None for a GPU that is not here
    precision: Callable[[int], str]  # for a network of a width
    processes: int
    facts: dict[str, Any]  # what the user has stated under `plan:`

    @property
    def can_be_timed(self) -> bool:
        """Whether the plan may go by the clock. Several processes must arrive at the same plan."""
        return self.device is not None and self.processes == 1

    @property
    def is_cpu(self) -> bool:
        return self.device is not None and self.device.type == "cpu"

    @property
    def cores(self) -> int:
        """The number of cores that tokenize the text.

        A single process counts this machine's cores. Several processes assume a number, so that
        they all arrive at the same plan, and so does a plan for a GPU that is not here.
        """
        if self.can_be_timed:
            return torch.get_num_threads()
        return self.processes if self.is_cpu else USUAL_CORES

    def fact(self, name: str) -> Any:
        """Return the value of `plan.NAME`, or None if it is not stated."""
        stated = self.facts.get(name)
        return None if stated is None else read_value(name, stated, "plan.")

    def flops_per_second(self, width: int) -> float:
        """Estimate how fast a network of this width trains, over all processes."""
        if self.device and self.can_be_timed:
            return self._speed_by_products(self.device, width)
        # Assume a speed if the GPU is elsewhere, or if several processes must agree on one plan.
        if self.is_cpu:
            # Several processes share the same cores, so their number does not raise the speed.
            return USUAL_CPU_FLOPS
        gpu = self._gpu() or gpus.GPUS["T4"]  # a slow one stands in for an unknown one
        return self.processes * gpu.flops * (self.fact("utilization") or USUAL_UTILIZATION)

    def _speed_by_products(self, device: torch.device, width: int) -> float:
        """Estimate training's FLOPs a second, by timing a matrix product in the run's precision.

        `width` is the network's, which decides that precision.
        """
        size = 256 if self.is_cpu else 4096
        matrix = torch.ones(size, size, device=device, dtype=compute_dtype(self.precision(width)))
        # Time the product repeatedly. `wait_for` lets the device finish before the clock is read.
        timing = measure(
            partial(multiply, matrix, matrix), partial(wait_for, device), TIMED_PRODUCTS
        )
        flops_per_product = 2 * size**3
        quick_seconds = timing.low  # the lower quartile, as the first products may wake idle cores
        return SHARE_OF_PRODUCT_RATE * flops_per_product / quick_seconds

    def _gpu(self) -> gpus.Gpu | None:
        """Look up the GPU that is here, or else the one that `plan.gpu` names.

        Return None if the GPU that is here is not in our table.
        """
        if self.device:
            return gpus.recognize(device_name(self.device))
        # The fallback is deliberately no GPU's name: the error quotes it, as a hint to the user.
        return gpus.named(self.fact("gpu") or "(none: state plan.gpu)")

    def memory(self) -> float:
        """Return the bytes of memory that each process has for itself.

        `plan.device_memory_gb` overrides the size that is looked up or measured.
        """
        gpu = None if self.device else self._gpu()  # no device: the plan is for `plan.gpu`
        stated_gb = self.fact("device_memory_gb")
        if stated_gb:
            return 1e9 * stated_gb
        if gpu:
            return 1e9 * gpu.memory_gb
        measured_bytes = memory_bytes(self.device) if self.device else None
        sharing_processes = self.processes if self.is_cpu else 1
        return (measured_bytes or USUAL_MEMORY_BYTES) / sharing_processes
