"""What some GPUs can do at most. The figures are from secondary tables of NVIDIA's datasheets."""

import re
from dataclasses import dataclass

from steadygpt.errors import UserError


@dataclass(frozen=True)
class Gpu:
    name: str
    flops: float  # 16-bit products on tensor cores, dense; the advertised sparse figure is double
    memory_gb: float
    has_bf16: bool = True


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 312e12, 80),
        Gpu("A100-40GB", 312e12, 40),
        Gpu("H100", 989e12, 80),
        Gpu("H100-PCIe", 756e12, 80),
        Gpu("H200", 989e12, 141),
        Gpu("L4", 121e12, 24),
        Gpu("RTX-3090", 71e12, 24),
        Gpu("RTX-4090", 165e12, 24),
        Gpu("T4", 65e12, 16, has_bf16=False),
        Gpu("V100", 125e12, 16, has_bf16=False),
        Gpu("V100-32GB", 125e12, 32, has_bf16=False),
    )
}
# A name with one of these words is another GPU than the one in the table.
_OTHER_MODELS = {"nvl", "ti", "d", "laptop", "mig"}


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", re.sub("rtx(?=[0-9])", "rtx ", name.lower())))


def recognize(name: str) -> Gpu | None:
    """From a name as typed, or as the driver gives it, like "NVIDIA H100 80GB HBM3"."""
    words = _words(name)
    matches = [gpu for gpu in GPUS.values() if _words(gpu.name) - {"rtx"} <= words]
    if words & _OTHER_MODELS:
        return None
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def named(name: str) -> Gpu:
    if gpu := recognize(name):
        return gpu
    raise UserError(f"There is no GPU called {name} in the table. Choose from: {', '.join(GPUS)}.")
