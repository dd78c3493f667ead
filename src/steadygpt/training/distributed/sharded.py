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
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.runs.checkpoint import read_checkpoint
from steadygpt.runs.shards import whole
from steadygpt.training.checkpoints.saving import CanWriteShards, store_of, writes_shards
from steadygpt.training.distributed import full_tensor, host_copy, is_sharded
from steadygpt.training.distributed.cutting import shard_like
from steadygpt.training.network.parameters import parameters_of


class ShardedStrategy(CanWriteShards, ModelParallelStrategy):
    """Lightning's strategy for FSDP2, with checkpoints that a run of one process can resume.

    They go through our atomic save. With `within_machine`, the shards are spread over one machine
    and repeated on each.
    """

    def __init__(self, within_machine: bool) -> None:
        super().__init__(save_distributed_checkpoint=False)
        self.within_machine = within_machine

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """The processes in one row, or with `within_machine` in a row for each machine."""
        device_type = self.root_device.type
        if self.within_machine:
            shape = (self.num_nodes, self.num_processes)
            return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))
        return init_device_mesh(device_type, (self.world_size,))

    def setup_environment(self) -> None:
        """Set up the device alone, and skip the rest of `ModelParallelStrategy`'s setup.

        It would join the process group, which `launching.joined` has done, and build a device mesh
        for tensor parallelism, which we do not use.
        """
        Strategy.setup_environment(self)

    def shard(self, module: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Shard a `GPTModule`'s network.

        A GPT that was built on the meta device then gets memory for its shards alone, and fills
        them from `weights`. For any other network, `weights` is not read.
        """
        _require_all_parameters_in_network(module)
        network = module.network
        if isinstance(network, FSDPModule):
            return  # it is sharded already

        # Each block is a unit that is gathered by itself, and the rest of the network is one more.
        stacks = [child for child in network.children() if isinstance(child, nn.ModuleList)]
        if isinstance(network, FamilyNetwork):  # a transformers model, whose blocks lie deeper
            stacks = [nn.ModuleList(network.blocks)]
        for stack in stacks:
            for block in stack:
                fully_shard(block, mesh=self.device_mesh)
        fully_shard(network, mesh=self.device_mesh)

        if not isinstance(network, GPT | FamilyNetwork):  # the user's own is run only by `forward`
            return
        for method in ("loss", "next_logits"):  # these too must gather the weights, like `forward`
            register_fsdp_forward_method(network, method)
        if isinstance(network, GPT) and network.token_embedding.weight.is_meta:
            network.to_empty(device=self.root_device)
            network.reset_buffers()
            _copy_shards(weights, network)

    def _units(self) -> list[FSDPModule]:
        """List the modules that FSDP gathers one by one, beginning with the outermost."""
        assert self.model is not None
        return [module for module in self.model.modules() if isinstance(module, FSDPModule)]

    def reshard(self) -> None:
        """Free the gathered weights, which a forward pass with no backward pass leaves behind."""
        for unit in self._units():
            unit.reshard()

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Turn off gradient syncing, as Lightning asks for all but a step's last batch."""
        outermost = self._units()[0]  # a setting on it reaches the units inside it too
        outermost.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            outermost.set_requires_gradient_sync(True)

    # Saving

    def _for_checkpoint(self, value: Any) -> Any:
        """Gather a sharded tensor into the first process's host memory. The others get None.

        A value that is not sharded is returned as it is. So is every value if each process writes
        its own shards to disk.
        """
        if not is_sharded(value) or writes_shards(self):
            return value
        gathered = full_tensor(value.detach())
        return host_copy(gathered) if self.is_global_zero else None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Collect the weights for a checkpoint, one tensor at a time."""
        assert self.model is not None
        store_of(self).wait()  # for the last save to end, so that two copies are never held
        self.reshard()
        tensors = self.model.state_dict(keep_vars=True)
        # Tied weights are one tensor under two names. Gathering each tensor once keeps them tied.
        by_id = {id(tensor): tensor for tensor in tensors.values()}
        gathered_by_id = {key: self._for_checkpoint(tensor) for key, tensor in by_id.items()}
        return {name: gathered_by_id[id(tensor)] for name, tensor in tensors.items()}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Collect the optimizer's state for a checkpoint, in the same order in every process."""
        state_dict = optimizer.state_dict()
        state = {}
        for index, values in sorted(state_dict["state"].items()):
            state[index] = {name: self._for_checkpoint(value) for name, value in values.items()}
        return state_dict | {"state": state}

    # Loading

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False  # the schedule needs the resumed step before the optimizer is built

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True  # so that Lightning calls `load_optimizer_state_dict`

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        """Memory-map the file, so that each process reads only its shards."""
        # Verifying the checksums would read every byte.
        return read_checkpoint(Path(checkpoint_path), verify=False).contents

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Copy this process's shard of each of the checkpoint's weights into the model."""
        assert self.model is not None
        self.reshard()
        _copy_shards(checkpoint["state_dict"].items(), self.model)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load this process's shard of the optimizer's state for each parameter."""
        optimizer = self.optimizers[0]
        parameters = parameters_of(optimizer)
        saved = checkpoint["optimizer_states"][0]
        state = {}
        for index, values in saved["state"].items():
            parameter = parameters[index]
            state[index] = {name: _local_copy(value, parameter) for name, value in values.items()}
        optimizer.load_state_dict(saved | {"state": state})


def _require_all_parameters_in_network(module: nn.Module) -> None:
    """Refuse a module with a parameter of its own, which FSDP would not keep in step."""
    for name, _ in module.named_parameters():
        if not name.startswith("network."):
            message = (
                f"FSDP shards the network alone, and {name} lies outside it. "
                "Move it into a subclass of the network, or set trainer.strategy to ddp."
            )
            raise agreed(UserError(message))


def _local_copy(saved: Any, parameter: Tensor) -> Any:
    """Copy this process's part of a saved optimizer value, like a parameter's `exp_avg`.

    A tensor is sharded like its parameter. Copying frees it from the memory-mapped checkpoint.
    """
    if getattr(saved, "ndim", 0) == 0:  # a single number, like the step, which every process holds
        return deepcopy(whole(saved))  # `whole` reads it, if it is still on disk
    return shard_like(parameter, saved).clone()


def _copy_shards(weights: Iterable[tuple[str, Tensor]], module: nn.Module) -> None:
    """Copy this process's shard of each named weight into the module."""
    targets = module.state_dict()
    for name, weight in weights:
        targets[name].copy_(shard_like(targets[name], weight))
