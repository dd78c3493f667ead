"""What some GPUs can do at most. The figures are from secondary tables of NVIDIA's datasheets."""

import re
from dataclasses import dataclass

from steadygpt.errors import UserError


@dataclass(frozen=True)
class Gpu:
    """One model of GPU, with its peak speed and its memory."""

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
    """Split a name into lower-case words: "RTX4090" and "RTX-4090" both give rtx and 4090."""
    spaced = re.sub("rtx(?=[0-9])", "rtx ", name.lower())
    return set(re.findall("[a-z0-9]+", spaced))


def recognize(name: str) -> Gpu | None:
    """Find a GPU by its name as typed, or as the driver gives it: "NVIDIA H100 80GB HBM3"."""
    words = _words(name)
    if words & _OTHER_MODELS:  # a variant with other figures, like "Ti" or "Laptop"
        return None
    matches = []
    for gpu in GPUS.values():
        needed_words = _words(gpu.name) - {"rtx"}  # "4090" alone will do for an RTX-4090
        if words.issuperset(needed_words):
            matches.append(gpu)
    # If both A100 and A100-40GB match, the longer name is meant.
    return max(matches, key=lambda gpu: len(gpu.name), default=None)


def named(name: str) -> Gpu:
    """Return the GPU that the user has named, or refuse the name."""
    gpu = recognize(name)
    if gpu is None:
        choices = ", ".join(GPUS)
        raise UserError(f"There is no GPU called {name} in the table. Choose from: {choices}.")
    return gpu
