"""DDP in which each process keeps the optimizer's state for only its share of the parameters."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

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


class ZeroStrategy(CanWriteShards, DDPStrategy):
    """`GPTModule` sees it and builds a ZeroRedundancyOptimizer, which owns parameters whole."""

    shards_optimizer = True

    @property
    def _is_sharded(self) -> bool:
        return hasattr(self.optimizers[0], "optim")

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        if not self._is_sharded:
            log.warning(
                "ZeRO shards the state of adamw and muon alone, so with your optimizer it is DDP. "
                "To shard that too, set trainer.strategy to fsdp2."
            )

    def _own_parameters(self) -> dict[int, Tensor]:
        """By their numbers in a checkpoint."""
        optimizer: Any = self.optimizers[0]
        numbers = {id(parameter): n for n, parameter in enumerate(parameters_of(optimizer))}
        return {numbers[id(parameter)]: parameter for parameter in parameters_of(optimizer.optim)}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """For one file, it is sent tensor by tensor. Torch's own way pickles each whole share."""
        if not self._is_sharded:
            return super().optimizer_state(optimizer)
        store_of(self).wait()  # or the last save's copy would be held beside this one
        optimizer, in_shards = self.optimizers[0], writes_shards(self)
        mine = {n: optimizer.optim.state[p] for n, p in self._own_parameters().items()}
        shapes = {n: {k: (v.shape, v.dtype) for k, v in s.items()} for n, s in mine.items()}
        state: dict[int, dict[str, Tensor]] = {}
        for rank, owned in enumerate(distributed.gather(shapes)):
            for number, tensors in owned.items():
                for name, (shape, dtype) in tensors.items():
                    if rank == self.global_rank and (in_shards or rank == 0):
                        state.setdefault(number, {})[name] = mine[number][name]
                    elif in_shards:
                        state.setdefault(number, {})[name] = torch.empty(shape, device="meta")
                    elif rank == self.global_rank:
                        dist.send(mine[number][name].to(self.root_device), dst=0)
                    elif self.global_rank == 0:
                        received = torch.empty(shape, dtype=dtype, device=self.root_device)
                        dist.recv(received, src=rank)
                        state.setdefault(number, {})[name] = distributed.host_copy(received)
        return torch.optim.Optimizer.state_dict(optimizer) | {"state": dict(sorted(state.items()))}

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        mapped = read_checkpoint(Path(checkpoint_path), verify=False).contents
        return mapped | {"state_dict": whole(mapped["state_dict"])}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Torch's own way keeps a second copy, and leaves a fused optimizer's count on the CPU."""
        optimizer: Any = self.optimizers[0]
        stored = checkpoint["optimizer_states"][0]
        if not self._is_sharded:
            optimizer.load_state_dict(deepcopy(whole(stored)))  # or the file would stay mapped
            return
        for group, values in zip(optimizer.param_groups, stored["param_groups"], strict=True):
            group.update(values | {"params": group["params"]})
        local, saved = optimizer.optim, stored["state"]
        mine = enumerate(self._own_parameters())
        state = {index: deepcopy(whole(saved[n])) for index, n in mine if n in saved}
        local.load_state_dict(local.state_dict() | {"state": state})
