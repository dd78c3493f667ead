"""What the ranks of a job tell one another, and tensors of which each rank holds a shard.

Every rank must make the same calls in the same order. In a job of one process they do nothing.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from steadygpt.errors import SteadyError, agreed
from steadygpt.runs.shards import StoredTensor

T = TypeVar("T")
SLOWEST_WAIT = timedelta(days=7)  # a process that has ended is noticed at once
_slow_waits: list[Any] = []  # the group for them, if the job has one
_host_copies = WeakIdKeyDictionary()


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if are_several() else 0


def world_size() -> int:
    return dist.get_world_size() if are_several() else 1


def _for_sending(tensor: Tensor) -> Tensor:
    return tensor.to("cuda" if dist.get_backend() == "nccl" else "cpu", copy=True)


def highest(number: int) -> int:
    if not are_several():
        return number
    dist.all_reduce(sent := _for_sending(torch.tensor(number)), dist.ReduceOp.MAX)
    return int(sent)


def total(*numbers: int) -> list[int]:
    if not are_several():
        return list(numbers)
    dist.all_reduce(sent := _for_sending(torch.tensor(numbers)))
    return sent.tolist()


def in_any(condition: object) -> bool:
    return bool(highest(int(bool(condition))))


def mean(tensor: Tensor) -> Tensor:
    if not are_several():
        return tensor
    dist.all_reduce(sent := _for_sending(tensor))
    return sent / dist.get_world_size()


def gather_tensors(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """For torchmetrics, whose own way cannot send a CPU tensor between GPUs."""
    sent = _for_sending(tensor)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(received, sent)
    return [each.to(tensor.device) for each in received]


def gather(value: T) -> list[T]:
    if not are_several():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def allow_slow_waits() -> None:
    """A transfer by the first process may take longer than any collective is allowed to."""
    _slow_waits[:] = [dist.new_group(backend="gloo", timeout=SLOWEST_WAIT)]


def wait_for_all() -> None:
    """Before parting."""
    dist.barrier(_slow_waits.pop() if _slow_waits else None)


def from_first(work: Callable[[], T], is_slow: bool = False) -> T:
    """The first process alone does the work. All get its result, or its error."""
    if not are_several():
        return work()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except SteadyError as error:
            outcome[1] = agreed(error)
    dist.broadcast_object_list(outcome, group=_slow_waits[0] if is_slow and _slow_waits else None)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor would slow every start


def is_sharded_network(network: Any) -> bool:
    """Tell whether FSDP holds it, so that its weights are gathered only in its own methods."""
    return hasattr(network, "reshard")


def full_tensor(tensor: Any) -> Tensor:
    """Every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def host_copy(tensor: Tensor) -> Tensor:
    """Remembered as such, so that a background save need not copy it again."""
    _host_copies[copy := tensor.detach().to("cpu", copy=True)] = True
    return copy


def is_host_copy(tensor: Tensor) -> bool:
    return tensor in _host_copies


def shard_like(like: Any, tensor: Tensor | StoredTensor) -> Tensor:
    """Cut from a tensor that every process has or can read, so nothing is sent."""
    if not is_sharded(like):
        return tensor.read() if isinstance(tensor, StoredTensor) else tensor
    from torch.distributed.tensor import DTensor, distribute_tensor

    if isinstance(tensor, StoredTensor):  # FSDP cuts the rows, over the mesh's last dimension
        mesh, whole = like.device_mesh, torch.empty(tensor.shape, device="meta")
        each, place = -(-len(whole) // mesh.size(mesh.ndim - 1)), mesh.get_coordinate()[-1]
        rows = tensor.read(range(place * each, (place + 1) * each)).to(like.device)
        layout = {"shape": whole.shape, "stride": whole.stride()}
        return DTensor.from_local(rows, mesh, like.placements, **layout)  # type: ignore[arg-type]
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
