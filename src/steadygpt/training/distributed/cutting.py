"""Cutting a whole tensor of a checkpoint into the shard that this process holds."""

import math
from typing import Any

import torch
from torch import Tensor

from steadygpt.runs.shards import StoredTensor
from steadygpt.training.distributed import is_sharded


def shard_like(like: Any, tensor: Tensor | StoredTensor) -> Tensor:
    """Shard a whole tensor in the way that `like` is, if that is sharded.

    Every process has the whole tensor or can read it, so each cuts its shard and nothing is sent.
    """
    if not is_sharded(like):
        return tensor.read() if isinstance(tensor, StoredTensor) else tensor
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh = like.device_mesh
    if not isinstance(tensor, StoredTensor):
        return distribute_tensor(tensor, mesh, like.placements, src_data_rank=None)

    # The tensor is still on disk, so read only this process's rows. The mesh is the grid of
    # processes, and FSDP divides the rows among the processes along its last dimension.
    shard_count = mesh.size(mesh.ndim - 1)
    shard_index = mesh.get_coordinate()[-1]
    rows_per_shard = math.ceil(tensor.shape[0] / shard_count)
    first_row = shard_index * rows_per_shard
    shard = tensor.read(range(first_row, first_row + rows_per_shard)).to(like.device)
    layout = torch.empty(tensor.shape, device="meta")  # gives the whole tensor's shape and strides
    return DTensor.from_local(
        shard, mesh, like.placements, shape=layout.shape, stride=layout.stride()
    )
