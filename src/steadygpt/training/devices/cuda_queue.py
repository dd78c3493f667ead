"""Keeping a GPU's queue full: copying batches ahead, and timing without a wait."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from steadygpt.support.timing import Clock


def copied_ahead(batches: Iterator[list[Tensor]], device: torch.device) -> Iterator[list[Tensor]]:
    """Copy each batch to the GPU on a separate CUDA stream, while the batch before is computed."""
    copy_stream = torch.cuda.Stream(device)
    compute_stream = torch.cuda.current_stream(device)

    def start_next_copy() -> list[Tensor]:
        """Start copying the next batch to the GPU. Return an empty list if no batch is left."""
        batch = next(batches, [])
        with torch.cuda.stream(copy_stream):
            return [tensor.to(device, non_blocking=True) for tensor in batch]

    batch = start_next_copy()
    while batch:
        compute_stream.wait_stream(copy_stream)  # this batch must have arrived before it is used
        for tensor in batch:
            tensor.record_stream(compute_stream)  # or its memory could be reused while it is read
        next_batch = start_next_copy()
        yield batch
        batch = next_batch


class CudaClock(Clock):
    """A clock whose marks go into the GPU's queue: work is timed as it runs, and nothing waits."""

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, earlier: Any, later: Any) -> float:
        later.synchronize()
        return earlier.elapsed_time(later) / 1000  # from milliseconds
