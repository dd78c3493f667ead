"""DDP in which each process keeps the optimizer's state for only its share of the parameters."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from steadygpt.runs.checkpoint import read_checkpoint
from steadygpt.runs.shards import whole
from steadygpt.training import distributed
from steadygpt.training.checkpoints.saving import CanWriteShards, store_of, writes_shards
from steadygpt.training.network.parameters import parameters_of

log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    """What a process must know of a tensor to receive it."""

    shape: torch.Size
    dtype: torch.dtype


class ZeroStrategy(CanWriteShards, DDPStrategy):
    """DDP with a ZeroRedundancyOptimizer, which `GPTModule` builds when it sees this strategy.

    One process owns all the state of a parameter. It is in the plain optimizer `optimizer.optim`.
    """

    shards_optimizer = True

    @property
    def _has_zero_optimizer(self) -> bool:
        """Whether the optimizer is ZeRO's wrapper, which holds the real optimizer as `optim`."""
        return hasattr(self.optimizers[0], "optim")

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Build the optimizer, and warn if it is one of the user's own, which is not sharded."""
        super().setup_optimizers(trainer)
        if not self._has_zero_optimizer:
            log.warning(
                "ZeRO shards the state of adamw and muon alone, so with your optimizer it is DDP. "
                "To shard that too, set trainer.strategy to fsdp2."
            )

    def _local_parameters(self) -> dict[int, Tensor]:
        """Return the parameters that this process owns, by their indices in a checkpoint."""
        optimizer: Any = self.optimizers[0]
        all_parameters = parameters_of(optimizer)
        owned_parameters = parameters_of(optimizer.optim)  # ZeRO's inner optimizer has only these
        index_by_id = {id(parameter): index for index, parameter in enumerate(all_parameters)}
        return {index_by_id[id(parameter)]: parameter for parameter in owned_parameters}

    # Saving

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Collect all processes' state for a checkpoint, in the layout of a plain optimizer.

        It is sent one tensor at a time, where torch's own way pickles each process's whole share.
        """
        if not self._has_zero_optimizer:
            return super().optimizer_state(optimizer)
        store_of(self).wait()  # for the last save to end, so that two copies are never held
        optimizer = self.optimizers[0]
        # Either each process writes its own file, or the first process writes everything.
        collect = self._tensor_for_shards if writes_shards(self) else self._tensor_for_one_file

        # Each process lists its tensors, by the parameter's index and a name like "exp_avg".
        local_tensors = {}
        for index, parameter in self._local_parameters().items():
            for name, tensor in optimizer.optim.state[parameter].items():
                local_tensors[index, name] = tensor
        local_layouts = {key: _Layout(t.shape, t.dtype) for key, t in local_tensors.items()}

        # Every process walks through every owner's list in the same order, so that each send meets
        # its receive.
        state: dict[int, dict[str, Tensor]] = {}
        for owner, layouts in enumerate(distributed.gather(local_layouts)):
            for (index, name), layout in layouts.items():
                tensor = collect(local_tensors.get((index, name)), owner, layout)
                if tensor is not None:
                    state.setdefault(index, {})[name] = tensor
        # The base class gives the parameter groups, without ZeRO's own gathering of the state.
        with_groups = torch.optim.Optimizer.state_dict(optimizer)
        return with_groups | {"state": dict(sorted(state.items()))}

    def _tensor_for_shards(self, tensor: Any, owner: int, layout: _Layout) -> Tensor | None:
        """Return this process's entry for a tensor of a sharded checkpoint. Nothing is sent.

        The process of rank `owner` writes the tensor itself. In every other process `tensor` is
        None, and the entry is a placeholder that has only the shape.
        """
        if self.global_rank == owner:
            return tensor
        return torch.empty(layout.shape, device="meta")

    def _tensor_for_one_file(self, tensor: Any, owner: int, layout: _Layout) -> Tensor | None:
        """Send a tensor from the process that owns it to the first, which writes the file.

        Only the process of rank `owner` passes a `tensor`. Rank 0 returns the tensor, and every
        other rank returns None.
        """
        if self.global_rank != 0:
            if self.global_rank == owner:
                dist.send(tensor.to(self.root_device), dst=0)
            return None
        if owner == 0:
            return tensor
        received = torch.empty(layout.shape, dtype=layout.dtype, device=self.root_device)
        dist.recv(received, src=owner)
        return distributed.host_copy(received)

    # Loading

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        """Memory-map the checkpoint, and read only the weights.

        Each process reads its share of the optimizer's state later, in `load_optimizer_state_dict`.
        Checksums are not verified, since that would read every byte.
        """
        mapped = read_checkpoint(Path(checkpoint_path), verify=False).contents
        return mapped | {"state_dict": whole(mapped["state_dict"])}  # `whole` reads from disk

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the groups' settings, and the state of the parameters that this process owns.

        Torch's own way keeps a second copy, and leaves a fused optimizer's step count on the CPU.
        """
        optimizer: Any = self.optimizers[0]
        saved = checkpoint["optimizer_states"][0]
        if not self._has_zero_optimizer:
            # `whole` reads any tensors still on disk. Copying lets go of the memory-mapped file.
            optimizer.load_state_dict(deepcopy(whole(saved)))
            return
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            # A saved group's "params" are only indices, so the real parameters stay.
            group.update(saved_group | {"params": group["params"]})

        # The checkpoint numbers all parameters, and the local optimizer numbers only its own.
        # `_local_parameters` has the checkpoint's numbers as its keys, in the local order.
        state = {}
        for local_index, saved_index in enumerate(self._local_parameters()):
            if saved_index in saved["state"]:
                state[local_index] = deepcopy(whole(saved["state"][saved_index]))
        optimizer.optim.load_state_dict(optimizer.optim.state_dict() | {"state": state})
