"""The compressed form that a chunk of a stored tensor may have. It loses nothing.

LoRA's frozen weights are stored in this form.
"""

import math
from typing import Any

import torch
from torch import Tensor

from steadygpt.data.reading.decoding import zstd


def packed(weight: Tensor) -> dict[str, Any]:
    """Compress a weight into what `unpacked` reads."""
    weight = weight.detach().cpu()
    narrow = _in_fewest_bits(weight)
    # Store all the numbers' first bytes, then all their second bytes, and so on. Each such run is a
    # plane. The plane with the exponents repeats itself, and so compresses well.
    numbers = narrow.flatten().view(torch.uint8).view(-1, narrow.element_size())  # (count, bytes)
    planes = numbers.T.contiguous()  # (bytes, count)
    compressed = bytearray(zstd.compress(planes.numpy().tobytes(), level=1))
    return {
        "planes": torch.frombuffer(compressed, dtype=torch.uint8),
        "as": narrow.dtype,
        "dtype": weight.dtype,
    }


def _in_fewest_bits(weight: Tensor) -> Tensor:
    """Return the weight in a 16-bit type if that keeps every value exact, and else unchanged.

    Most pretrained models are published in 16 bits, so their fp32 weights convert back exactly.
    """
    for dtype in (torch.bfloat16, torch.float16):
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight


def unpacked(stored: dict[str, Any], shape: tuple[int, ...]) -> Tensor:
    """Restore a weight of this shape from what `packed` returned for it.

    `stored["planes"]` is compressed. It holds every number's first byte, then every number's second
    byte, and so on. The numbers were stored in the type `stored["as"]`, which may be narrower than
    the weight's own.
    """
    narrow_dtype = stored["as"]
    size_bytes = math.prod(shape) * narrow_dtype.itemsize
    compressed = stored["planes"].numpy().tobytes()
    raw = bytearray(zstd.ZstdDecompressor().decompress(compressed, size_bytes))
    planes = torch.frombuffer(raw, dtype=torch.uint8).view(narrow_dtype.itemsize, -1)
    numbers = torch.stack(planes.unbind(), 1)  # (count, bytes)
    return numbers.view(narrow_dtype).view(shape).to(stored["dtype"])
