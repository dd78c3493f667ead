"""Whether a run is compiled, which other fast paths it takes, and setting a network up for them."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from steadygpt.errors import UserError
from steadygpt.model import kernels
from steadygpt.model.gpt import GPT
from steadygpt.settings import Switch
from steadygpt.training.devices.hardware import compute_dtype

# In FLOPs and not in measured time, so that the same config always makes the same choice.
# Each is about ten minutes of training: on a small CPU, and on a data-centre GPU.
REPAID_AFTER_FLOPS = {"cpu": 6e13, "cuda": 6e16}
# A wider network spends its time on a CPU in matrix products, which compiling leaves as they are.
MAX_CPU_WIDTH = 256
TRITON_CAPABILITY = (7, 0)  # a V100's. Pascal cards, like the P100 and GTX 10xx, are below it


def obstacle(device: torch.device) -> str | None:
    if device.type not in REPAID_AFTER_FLOPS:
        return f"it is not supported on {device.type}"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < TRITON_CAPABILITY:
        return "this GPU is too old for Triton"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(compiler := os.environ.get("CXX", usual)):
        return f"there is no C++ compiler ({compiler})"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python's header files are not installed"
    return None


def should_compile(setting: Switch, device: torch.device, run_flops: float, width: int) -> bool:
    if setting != "auto":
        if setting and (reason := obstacle(device)):
            raise UserError(f"model.compile is true, but {reason}. Set model.compile to false.")
        return bool(setting)
    if device.type == "cpu" and width > MAX_CPU_WIDTH:
        return False
    return run_flops >= REPAID_AFTER_FLOPS.get(device.type, 0) and obstacle(device) is None


# The GPUs on which cuDNN's attention is quicker than flash attention: Hopper, and Blackwell for
# data centres. Before 9.15.1, cuDNN was wrong for some sequence lengths.
CUDNN_GENERATIONS, CUDNN_VERSION = (9, 10), 91501


# By their names in `FastPaths` and in a run's record.
PATHS = {
    "one_pass_loss": "the loss in one pass",
    "cudnn_attention": "cuDNN's attention",
    "cast_once": "weights cast once a step",
    "compiled_validation": "compiled validation",
    "host_ahead": "the host ahead of the device",
}


@dataclass(frozen=True)
class FastPaths:
    """All but `compiled` come with `model.fast_gpu`."""

    compiled: bool = False
    compiled_validation: bool = False
    one_pass_loss: bool = False
    cudnn_attention: bool = False
    cast_once: torch.dtype | None = None
    host_ahead: bool = False
    left_out: Mapping[str, str] = field(default_factory=dict)  # each with its reason

    @property
    def taken(self) -> list[str]:
        return [name for name in PATHS if getattr(self, name)]

    def only(self, names: Collection[str]) -> "FastPaths":
        return replace(self, **{name: getattr(FastPaths, name) for name in PATHS.keys() - names})

    def without(self, reasons: Mapping[str, str]) -> "FastPaths":
        known = {**self.left_out, **reasons}
        left_out = {name: known[name] for name in PATHS if name in known}
        return replace(self.only(PATHS.keys() - reasons), left_out=left_out)

    def as_recorded(self) -> dict[str, Any]:
        return {"taken": self.taken, "left_out": dict(self.left_out)}

    def resuming(self, recorded: Mapping[str, Any]) -> "FastPaths":
        """A run adds no path to those that it had."""
        lost = set(recorded["taken"]) - {*self.taken, *self.left_out}
        reasons = dict.fromkeys(lost, "it does not apply here") | recorded["left_out"]
        return self.only(recorded["taken"]).without(reasons)

    def describe(self) -> str:
        return ", ".join(PATHS[name] for name in self.taken)

    def apply(self, network: nn.Module, validation_shape: tuple[int, int] | None) -> None:
        # Stated here too, since the backward pass is compiled later, on another thread.
        repeatable = torch.are_deterministic_algorithms_enabled()
        options = {"options": {"deterministic": True}} if repeatable else {}
        if not isinstance(network, GPT):
            if self.compiled:
                network.compile(**options)
            return
        if isinstance(network.head, kernels.Head):
            network.head.one_pass = self.one_pass_loss
        kernels.prefer_cudnn(network.blocks, self.cudnn_attention)
        if self.compiled:
            shape = validation_shape if self.compiled_validation else None
            varying = {} if validation_shape else {"dynamic": None}  # as the widths of chats are
            kernels.compile_blocks(network.blocks, options | varying, shape)

    def begin_step(self, network: nn.Module) -> None:
        """Autocast would cast each weight again for every batch of the step."""
        for layer in self._layers_with_casts(network):
            layer.cast_weight = layer.weight.detach().to(self.cast_once)

    def end_step(self, network: nn.Module) -> None:
        """Before the update, so that no cast outlives its weight."""
        for layer in self._layers_with_casts(network):
            layer.cast_weight = None

    def _layers_with_casts(self, network: nn.Module) -> list[kernels.Linear]:
        modules = network.modules() if self.cast_once else ()
        return [layer for layer in modules if isinstance(layer, kernels.Linear)]


def available(
    network: nn.Module, trainer: Trainer, compiled: bool, fast_gpu: Switch, has_one_shape: bool
) -> FastPaths:
    """List the paths that this process could take. `true` also takes what a CPU can run.

    cuDNN plans its attention anew for each shape, in about a second, so batches must have one.
    """
    device, dtype = trainer.strategy.root_device, compute_dtype(trainer.precision)
    is_cuda = device.type == "cuda"
    # Triton's interpreter runs a kernel on any device, slowly.
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not fast_gpu or (fast_gpu == "auto" and not (is_cuda or is_interpreted)):
        return FastPaths(compiled)
    if not isinstance(network, GPT) or device.type == "mps":  # these take no kernel of ours
        return FastPaths(compiled, host_ahead=True)
    can_launch = is_interpreted or (is_cuda and obstacle(device) is None)
    has_triton = can_launch and importlib.util.find_spec("triton") is not None
    # FSDP gathers the weights anew for each batch. A step of one batch casts them once anyway.
    keeps_weights = not isinstance(trainer.strategy, ModelParallelStrategy)
    casts_often = trainer.precision.endswith("mixed") and trainer.accumulate_grad_batches > 1
    return FastPaths(
        compiled,
        compiled_validation=compiled,
        one_pass_loss=dtype.itemsize <= 4 and has_triton,
        cudnn_attention=has_one_shape and dtype.itemsize == 2 and _prefers_cudnn(device),
        cast_once=dtype if casts_often and keeps_weights else None,
        host_ahead=True,
    )


def _prefers_cudnn(device: torch.device) -> bool:
    """Its backward pass does not repeat its bits."""
    return (
        device.type == "cuda"
        and not torch.are_deterministic_algorithms_enabled()
        and torch.cuda.get_device_capability(device)[0] in CUDNN_GENERATIONS
        and (torch.backends.cudnn.version() or 0) >= CUDNN_VERSION
    )
