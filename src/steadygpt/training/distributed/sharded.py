"""FSDP2: each process holds a shard of every weight, gradient and optimizer state."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from steadygpt.errors import UserError, agreed
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import read_checkpoint
from steadygpt.runs.shards import whole
from steadygpt.training.checkpoints.saving import CanWriteShards, store_of, writes_shards
from steadygpt.training.distributed import full_tensor, host_copy, is_sharded, shard_like
from steadygpt.training.network.parameters import parameters_of


class ShardedStrategy(CanWriteShards, ModelParallelStrategy):
    """Lightning's, with checkpoints that are one process's and go through the atomic save.

    With `within_machine`, the shards are spread over one machine and repeated on each.
    """

    def __init__(self, within_machine: bool) -> None:
        super().__init__(save_distributed_checkpoint=False)
        self.within_machine = within_machine

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        if self.within_machine:
            sizes, names = (self.num_nodes, self.num_processes), ("replicate", "shard")
            return init_device_mesh(self.root_device.type, sizes, mesh_dim_names=names)
        return init_device_mesh(self.root_device.type, (self.world_size,))

    def setup_environment(self) -> None:
        """The command has joined the processes, and Lightning's mesh is for tensor parallelism."""
        Strategy.setup_environment(self)

    def shard(self, module: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The network of a `GPTModule`. One on the meta device gets its shards of `weights`."""
        network = module.network
        if outside := [n for n, _ in module.named_parameters() if not n.startswith("network.")]:
            raise agreed(
                UserError(
                    f"FSDP shards the network alone, and {outside[0]} lies outside it. "
                    "Move it into a subclass of the network, or set trainer.strategy to ddp."
                )
            )
        if isinstance(network, FSDPModule):
            return
        stacks = [child for child in network.children() if isinstance(child, nn.ModuleList)]
        for unit in (*(block for stack in stacks for block in stack), network):
            fully_shard(unit, mesh=self.device_mesh)
        if isinstance(network, GPT):
            for method in ("loss", "next_logits"):
                register_fsdp_forward_method(network, method)
            if network.token_embedding.weight.is_meta:
                network.to_empty(device=self.root_device)
                network.reset_buffers()
                _copy_shards(weights, network)

    def _units(self) -> list[FSDPModule]:
        assert self.model is not None
        return [module for module in self.model.modules() if isinstance(module, FSDPModule)]

    def reshard(self) -> None:
        """A forward pass with no backward pass leaves the outermost weights gathered."""
        for unit in self._units():
            unit.reshard()

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        outermost = self._units()[0]
        outermost.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            outermost.set_requires_gradient_sync(True)

    # Saving: for one file, the first process gathers each tensor in turn, into its host memory.

    def _gathered(self, value: Any) -> Any:
        if not is_sharded(value) or writes_shards(self):
            return value
        gathered = full_tensor(value.detach())
        return host_copy(gathered) if self.is_global_zero else None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        store_of(self).wait()  # or the last save's copy would be held beside this one
        self.reshard()
        tensors = self.model.state_dict(keep_vars=True)
        distinct = {id(tensor): tensor for tensor in tensors.values()}  # tied weights stay one
        gathered = {key: self._gathered(tensor) for key, tensor in distinct.items()}
        return {name: gathered[id(tensor)] for name, tensor in tensors.items()}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        saved = optimizer.state_dict()
        state = {
            number: {name: self._gathered(value) for name, value in values.items()}
            for number, values in sorted(saved["state"].items())
        }
        return saved | {"state": state}

    # Loading: each process maps the file and copies its shards.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False  # the schedule needs the resumed step before the optimizer is built

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return read_checkpoint(Path(checkpoint_path), verify=False).contents

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        self.reshard()
        _copy_shards(checkpoint["state_dict"].items(), self.model)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        saved, parameters = checkpoint["optimizer_states"][0], parameters_of(self.optimizers[0])

        def own_part(parameter: Tensor, value: Any) -> Any:
            if getattr(value, "ndim", 0):
                return shard_like(parameter, value).clone()
            return deepcopy(whole(value))

        state = {
            number: {name: own_part(parameters[number], value) for name, value in values.items()}
            for number, values in saved["state"].items()
        }
        self.optimizers[0].load_state_dict(saved | {"state": state})


def _copy_shards(weights: Iterable[tuple[str, Tensor]], module: nn.Module) -> None:
    targets = module.state_dict()
    for name, weight in weights:
        targets[name].copy_(shard_like(targets[name], weight))
