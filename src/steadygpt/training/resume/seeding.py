"""Random draws that depend on the seed and on a place in the run alone, so none need saving."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

CPU = torch.device("cpu")

# A place is some numbers that name a moment of the run. In a step, the first is the step's number.
# Elsewhere the first is negative, like these, so that no two moments get the same seed.
READING_DATA = -2
ENDING_EPOCH = -3
STARTING_EPOCH = -4
MOVING_BATCH = -7

_SEED_BYTES = 7  # 56 bits, within the 64 that torch takes


def run_seed() -> int:
    """Return the seed that `seed_everything` was given, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def reseed(device: torch.device, *place: int) -> None:
    """Seed Python's, numpy's and torch's generators from the run's seed and a place in the run."""
    seed_and_place = repr((run_seed(), *place)).encode()
    digest = hashlib.blake2b(seed_and_place, digest_size=_SEED_BYTES).digest()
    seed = int.from_bytes(digest)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # numpy takes only seeds of 32 bits
    # Not torch.manual_seed, which visits every kind of device and is slow to do so.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Put every generator that `reseed` sets back as it was, after the block.

    A check or a trial runs in this, so that its draws do not change the run's.
    """
    devices = [] if device.type == "cpu" else [device]
    with isolate_rng(include_cuda=False), torch.random.fork_rng(devices, device_type=device.type):
        yield
