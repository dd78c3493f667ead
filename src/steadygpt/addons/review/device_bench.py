"""Measuring matrix products and transfers on each device, and what a GPU gains over the CPU.

A *product* is a multiplication of two square matrices, and its *size* is their side. A `Spread` is
a median with its quartiles.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from steadygpt.support import gpus
from steadygpt.support.devices import (
    device_name,
    gpu_count,
    has_bf16,
    require_on,
    usable_gpu,
    wait_for,
)
from steadygpt.support.measuring import measure
from steadygpt.support.timing import Spread

SIZES = tuple(2**power for power in range(3, 14))  # the sides of the square matrices
LONGEST_SECONDS = 0.25  # a size is left out if one product would take longer
TRANSFER_BYTES = 64 * 2**20
Work = Callable[[], object]


class Device:
    """One of this machine's devices, which sets up pieces of work and times them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.kind = str(device)  # like "cuda:0"
        self.name = device_name(device)
        is_cuda = device.type == "cuda"
        gpu = gpus.recognize(self.name) if is_cuda else None
        # The rated FLOP/s in 16 bits, which no dtype exceeds. None unless the GPU is a known model.
        self.peak_flops = gpu.flops if gpu else None
        self.types = ["float32", "bfloat16", "float16"]
        if is_cuda and not has_bf16(device):
            self.types.remove("bfloat16")
        self.can_pin = is_cuda  # whether it can copy from pinned (page-locked) host memory

    def time(self, work: Work) -> Spread:
        """Measure the seconds until the device has finished the work, not just been given it."""
        return measure(work, partial(wait_for, self.device))

    def product(self, size: int, dtype: str, sent: bool = False) -> Work:
        """Return a function that multiplies two random square matrices on this device, for timing.

        With `sent`, the matrices stay on the CPU, so each call also transfers them.
        """
        inputs_device = torch.device("cpu") if sent else self.device
        left, right = torch.randn(2, size, size).to(inputs_device, getattr(torch, dtype))
        result = torch.empty_like(left, device=self.device)
        # Check where the tensors are, or the time could be reported for the wrong device.
        require_on(inputs_device, "a matrix", (left, right))
        require_on(self.device, "the product", (result,))
        if sent:
            return lambda: torch.mm(left.to(self.device), right.to(self.device), out=result)
        return lambda: torch.mm(left, right, out=result)

    def copy(self, size_bytes: int, pinned: bool) -> Work:
        """Return a function that copies `size_bytes` from the host to this device, for timing."""
        source = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=pinned)
        target = torch.empty_like(source, device=self.device)
        require_on(self.device, "the copy", (target,))
        return lambda: target.copy_(source, non_blocking=pinned)


def present_devices() -> list[Device]:
    """List the CPU, and then each GPU."""
    devices = [torch.device("cpu")]
    gpu = usable_gpu()
    if gpu:
        devices += [torch.device(gpu.type, index) for index in range(gpu_count())]
    return [Device(device) for device in devices]


@dataclass(frozen=True)
class Product:
    """The measured speed of one matrix product."""

    size: int
    dtype: str
    flops: Spread | None  # a second. None if it came out above the device's peak: a faulty timing


@dataclass(frozen=True)
class Gain:
    """How many times faster than the CPU a GPU does one product in fp32."""

    size: int
    speedup: Spread
    speedup_with_transfer: Spread


def product_flops(size: int) -> int:
    """Count the multiplications and additions in a product of two square matrices."""
    return 2 * size**3


def measure_products(device: Device) -> list[Product]:
    """Time ever larger products in each of the device's types, until they take too long."""
    products = []
    for dtype in device.types:
        for size in SIZES:
            seconds = device.time(device.product(size, dtype))
            # `rate` divides by the seconds, so `flops` is a spread of FLOP/s.
            flops = seconds.rate(product_flops(size))
            # A rate above the device's peak is a faulty timing, which is recorded as None.
            is_possible = flops.median <= (device.peak_flops or math.inf)
            products.append(Product(size, dtype, flops if is_possible else None))
            next_size_seconds = 8 * seconds.median  # twice the side is eight times the work
            if next_size_seconds > LONGEST_SECONDS:
                break
    return products


def measure_transfers(device: Device) -> dict[str, Spread]:
    """Measure the bytes a second from the host to the device, for each kind of host memory."""
    kinds = ["pageable", "pinned"] if device.can_pin else ["pageable"]
    rates = {}
    for kind in kinds:
        seconds = device.time(device.copy(TRANSFER_BYTES, pinned=kind == "pinned"))
        rates[kind] = seconds.rate(TRANSFER_BYTES)
    return rates


def fp32_flops_by_size(products: list[Product]) -> dict[int, Spread]:
    """Return a device's FLOP/s in fp32, for each size of matrix.

    The result is empty if any timing in any type was faulty, since then none can be trusted.
    """
    flops_by_size = {}
    for product in products:
        if not product.flops:  # None marks a faulty timing: faster than the device's peak
            return {}
        if product.dtype == "float32":
            flops_by_size[product.size] = product.flops
    return flops_by_size


def measure_gains(
    gpu: Device, gpu_timings: list[Product], cpu_timings: list[Product]
) -> list[Gain]:
    """Work out a GPU's speed-up over the CPU, for each matrix size that both were timed at.

    The GPU is also timed anew at each size, now with the transfer of the matrices included.
    The result is empty if any timing on either device was faulty.
    """
    cpu_flops_by_size = fp32_flops_by_size(cpu_timings)
    gains = []
    for size, gpu_flops in fp32_flops_by_size(gpu_timings).items():
        if size not in cpu_flops_by_size:
            continue
        cpu_flops = cpu_flops_by_size[size]
        seconds_with_transfer = gpu.time(gpu.product(size, "float32", sent=True))
        flops_with_transfer = seconds_with_transfer.rate(product_flops(size))
        # `a.over(b)` is the ratio a / b, as a spread.
        gains.append(Gain(size, gpu_flops.over(cpu_flops), flops_with_transfer.over(cpu_flops)))
    return gains


def break_even_size(gains: list[Gain]) -> float | None:
    """Find the matrix size above which the GPU beats the CPU, with the transfer counted.

    `gains` go from the smallest size to the largest. None means that the GPU loses at the largest.
    """
    if not gains or gains[-1].speedup_with_transfer.median < 1:
        return None
    # Find the largest size at which the GPU loses. The answer lies between it and the next size.
    for larger, smaller in pairwise(reversed(gains)):
        if smaller.speedup_with_transfer.median < 1:
            # Take log(speed-up) as linear in log(size), and find where it crosses 0.
            log_losing_speedup = math.log(smaller.speedup_with_transfer.median)  # below 0
            log_winning_speedup = math.log(larger.speedup_with_transfer.median)
            share_of_the_way = log_losing_speedup / (log_losing_speedup - log_winning_speedup)
            size_ratio = larger.size / smaller.size
            return smaller.size * size_ratio**share_of_the_way
    return gains[0].size  # it wins at every size
