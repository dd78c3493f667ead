"""Measuring matrix products and transfers on each device, and what a GPU gains over the CPU."""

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
from steadygpt.support.timing import Spread, measure

SIZES = tuple(2**power for power in range(3, 14))
LONGEST_SECONDS = 0.25  # a size is left out if one product would take longer
TRANSFER_BYTES = 64 * 2**20
Work = Callable[[], object]


class Device:
    def __init__(self, device: torch.device) -> None:
        self.device, self.kind, self.name = device, str(device), device_name(device)
        known = gpus.recognize(self.name) if device.type == "cuda" else None
        self.peak_flops = known.flops if known else None  # no type is faster than its 16-bit one
        self.types = ["float32", "bfloat16", "float16"]
        if device.type == "cuda" and not has_bf16(device):
            self.types.remove("bfloat16")
        self.can_pin = device.type == "cuda"

    def time(self, work: Work) -> Spread:
        return measure(work, partial(wait_for, self.device))

    def product(self, size: int, dtype: str, sent: bool = False) -> Work:
        """With `sent`, both matrices start on the CPU each time."""
        home = torch.device("cpu") if sent else self.device
        a, b = torch.randn(2, size, size).to(home, getattr(torch, dtype))
        result = torch.empty_like(a, device=self.device)
        require_on(home, "a matrix", (a, b))
        require_on(self.device, "the product", (result,))
        if sent:
            return lambda: torch.mm(a.to(self.device), b.to(self.device), out=result)
        return lambda: torch.mm(a, b, out=result)

    def copy(self, count: int, pinned: bool) -> Work:
        source = torch.ones(count, dtype=torch.uint8, pin_memory=pinned)
        target = torch.empty_like(source, device=self.device)
        require_on(self.device, "the copy", (target,))
        return lambda: target.copy_(source, non_blocking=pinned)


def present_devices() -> list[Device]:
    """The CPU, and then each accelerator."""
    kind = usable_gpu()
    devices = [torch.device("cpu")]
    if kind:
        devices += [torch.device(kind.type, n) for n in range(gpu_count())]
    return [Device(device) for device in devices]


@dataclass(frozen=True)
class Product:
    size: int
    dtype: str
    flops: Spread | None  # None if it came out above the device's peak: a faulty timing


@dataclass(frozen=True)
class Gain:
    size: int
    speedup: Spread
    speedup_with_transfer: Spread


def products(device: Device) -> list[Product]:
    found = []
    for dtype in device.types:
        for size in SIZES:
            seconds = device.time(device.product(size, dtype))
            flops = seconds.rate(2 * size**3)
            is_possible = flops.median <= (device.peak_flops or math.inf)
            found.append(Product(size, dtype, flops if is_possible else None))
            if 8 * seconds.median > LONGEST_SECONDS:
                break
    return found


def transfers(device: Device) -> dict[str, Spread]:
    """Bytes a second from the host, with no computing."""
    kinds = {"pageable": False} | ({"pinned": True} if device.can_pin else {})
    return {
        name: device.time(device.copy(TRANSFER_BYTES, pinned)).rate(TRANSFER_BYTES)
        for name, pinned in kinds.items()
    }


def sound_fp32(measured: list[Product]) -> dict[int, Spread]:
    """FLOP/s by size. Empty if any of the device's timings was faulty, since all then are."""
    if not all(product.flops for product in measured):
        return {}
    return {p.size: p.flops for p in measured if p.flops and p.dtype == "float32"}


def gains(device: Device, on_device: list[Product], on_cpu: list[Product]) -> list[Gain]:
    found, cpu = [], sound_fp32(on_cpu)
    for size, flops in sound_fp32(on_device).items():
        if size in cpu:
            sent = device.time(device.product(size, "float32", sent=True)).rate(2 * size**3)
            found.append(Gain(size, flops.over(cpu[size]), sent.over(cpu[size])))
    return found


def break_even_size(measured: list[Gain]) -> float | None:
    """From where on the device wins with the transfer counted, between two measured sizes."""
    points = [(gain.size, math.log(gain.speedup_with_transfer.median)) for gain in measured]
    if not points or points[-1][1] < 0:
        return None
    for (small, loses), (large, wins) in reversed(list(pairwise(points))):
        if loses < 0:
            return small * (large / small) ** (loses / (loses - wins))
    return points[0][0]
