"""The most FLOPs a second that a device can do, from a table or by a measurement."""

from functools import cache, partial

import torch

from steadygpt.support import gpus
from steadygpt.support.devices import device_name, wait_for
from steadygpt.support.measuring import measure
from steadygpt.training.devices.hardware import compute_dtype


@cache
def peak_flops(device: torch.device, precision: str) -> float:
    """Return the most FLOPs a second that the device can do in this precision."""
    dtype = compute_dtype(precision)
    # The table of known GPUs lists only their peak in 16 bits.
    is_16_bit = dtype.itemsize == 2
    gpu = gpus.recognize(device_name(device)) if is_16_bit else None
    if gpu:
        return gpu.flops
    # Otherwise time a large matrix product. A new generator leaves the run's random state alone.
    size = 4096 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, generator=torch.Generator()).to(device, dtype)
    seconds = measure(partial(torch.mm, matrix, matrix), partial(wait_for, device))
    product_flops = 2 * size**3  # each of the size^2 entries takes `size` multiplications and adds
    return product_flops / seconds.median
