"""What the processes of a job tell one another, and tensors of which each holds a shard.

Every process must make the same calls in the same order. In a job of one process they send nothing.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from steadygpt.errors import SteadyError, agreed

T = TypeVar("T")
SLOWEST_WAIT = timedelta(days=7)  # a process that has ended is still noticed at once

_slow_group: Any = None  # the process group with that timeout, if the job has one
_host_copies = WeakIdKeyDictionary()  # used as a set, which keeps no tensor alive


# The processes


def are_several() -> bool:
    """Tell whether this process has joined others."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if are_several() else 0


def world_size() -> int:
    return dist.get_world_size() if are_several() else 1


# What they tell one another


def _copy_for_sending(tensor: Tensor) -> Tensor:
    """Copy a tensor to the kind of device that the backend sends from."""
    return tensor.to("cuda" if dist.get_backend() == "nccl" else "cpu", copy=True)


def highest(number: int) -> int:
    """Return the highest of the processes' numbers."""
    if not are_several():
        return number
    reduced = _copy_for_sending(torch.tensor(number))
    dist.all_reduce(reduced, dist.ReduceOp.MAX)
    return int(reduced)


def total(*numbers: int) -> list[int]:
    """Sum each of the numbers over all processes."""
    if not are_several():
        return list(numbers)
    sums = _copy_for_sending(torch.tensor(numbers))
    dist.all_reduce(sums)
    return sums.tolist()


def in_any(condition: object) -> bool:
    """Tell whether the condition holds in at least one process."""
    return highest(1 if condition else 0) == 1


def mean(tensor: Tensor) -> Tensor:
    """Average a tensor over all processes."""
    if not are_several():
        return tensor
    summed = _copy_for_sending(tensor)
    dist.all_reduce(summed)
    return summed / dist.get_world_size()


def gather_tensors(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Return every process's tensor, in the order of their ranks.

    Our metrics give this to torchmetrics, whose own gathering cannot send a CPU tensor in a job on
    GPUs. `group` is ignored, and is here only because torchmetrics passes it.
    """
    sent = _copy_for_sending(tensor)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(received, sent)
    return [copy.to(tensor.device) for copy in received]


def gather(value: T) -> list[T]:
    """Return every process's value, in the order of their ranks. It is sent pickled."""
    if not are_several():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def allow_slow_waits() -> None:
    """Make a process group with a timeout of days, for `from_first` and `wait_for_all`.

    The other processes wait in it while the first process downloads or uploads, which may outlast
    the usual timeout.
    """
    global _slow_group
    _slow_group = dist.new_group(backend="gloo", timeout=SLOWEST_WAIT)


def wait_for_all() -> None:
    """Wait for every process at the job's end, and forget any group for slow waits."""
    global _slow_group
    group = _slow_group
    _slow_group = None
    dist.barrier(group)


def from_first(work: Callable[[], T], is_slow: bool = False) -> T:
    """Do the work in the first process alone, and give all processes its result or its error.

    `is_slow` says that the work may outlast the usual timeout, as a download can. Only steadygpt's
    own errors are passed on. They are marked as agreed, which means that every process raises them.
    """
    if not are_several():
        return work()
    result: Any = None
    error: Any = None
    if dist.get_rank() == 0:
        try:
            result = work()
        except SteadyError as raised:
            error = agreed(raised)
    outcome = [result, error]  # the broadcast overwrites this with the first process's values
    dist.broadcast_object_list(outcome, group=_slow_group if is_slow else None)
    result, error = outcome
    if error:
        raise error
    return result


# Sharded tensors


def is_sharded(tensor: Any) -> bool:
    """Tell whether this is a DTensor, without importing that class, which is slow.

    A DTensor is torch's tensor of which each process holds a part, as FSDP makes them.
    """
    return hasattr(tensor, "device_mesh")


def is_sharded_network(network: Any) -> bool:
    """Tell whether FSDP has sharded the network. Its whole weights then exist only during calls."""
    return hasattr(network, "reshard")  # a method that FSDP adds


def full_tensor(tensor: Any) -> Tensor:
    """Gather a sharded tensor, or return a plain one as it is. Every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_shard(tensor: Any) -> Tensor:
    """Return this process's part of a sharded tensor, or a plain one as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def host_copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU, and mark the copy so that a background save need not repeat it."""
    copy = tensor.detach().to("cpu", copy=True)
    _host_copies[copy] = True
    return copy


def is_host_copy(tensor: Tensor) -> bool:
    """Tell whether `host_copy` has made this tensor."""
    return tensor in _host_copies
