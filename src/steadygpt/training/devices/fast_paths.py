"""Whether a run is compiled, which other fast paths it takes, and setting a network up for them.

A fast path is a quicker way to compute the same numbers. `FastPaths` lists them. A trial before
training compares each with the plain way, and leaves out any that differs.
"""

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
from steadygpt.model.family import FamilyNetwork
from steadygpt.model.gpt import GPT
from steadygpt.model.kernels.products import IS_AMD_WITH_AVX512
from steadygpt.settings import Switch
from steadygpt.training.devices.hardware import compute_dtype

# The length of run from which compiling repays its time. It is in FLOPs and not in measured time,
# so that the same config always makes the same choice. Each is about ten minutes of training: on a
# small CPU, and on a data-centre GPU.
REPAID_AFTER_FLOPS = {"cpu": 6e13, "cuda": 6e16}
# A wider network spends its time on a CPU in matrix products, which compiling leaves as they are.
MAX_CPU_WIDTH = 256
TRITON_CAPABILITY = (7, 0)  # a V100's. Pascal cards, like the P100 and GTX 10xx, are below it

# The GPUs on which cuDNN's attention is quicker than flash attention, by their major capability:
# Hopper, and Blackwell for data centres.
CUDNN_GENERATIONS = (9, 10)
CUDNN_VERSION = 91501  # before 9.15.1, cuDNN was wrong for some sequence lengths

# What messages call each path, by its name in `FastPaths` and in a run's record.
PATHS = {
    "one_pass_loss": "the loss in one pass",
    "cudnn_attention": "cuDNN's attention",
    "cast_once": "weights cast once a step",
    "compiled_validation": "compiled validation",
    "host_ahead": "the host ahead of the device",
}


def obstacle(device: torch.device) -> str | None:
    """Say why `torch.compile` cannot work on this device and machine, or return None if it can."""
    if device.type not in REPAID_AFTER_FLOPS:  # that is, neither the CPU nor CUDA
        return f"it is not supported on {device.type}"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < TRITON_CAPABILITY:
        return "this GPU is too old for Triton"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    usual_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", usual_compiler)
    if not shutil.which(compiler):
        return f"there is no C++ compiler ({compiler})"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python's header files are not installed"
    return None


def should_compile(setting: Switch, device: torch.device, run_flops: float, width: int) -> bool:
    """Decide whether to compile, by `setting`, which is the value of `model.compile`.

    With `auto`, compile if that works here and saves more time than it takes. `run_flops` is the
    whole run's work, and `width` is the network's.
    """
    if not setting:
        return False
    if setting != "auto":  # so it is true
        reason = obstacle(device)
        if reason:
            raise UserError(f"model.compile is true, but {reason}. Set model.compile to false.")
        return True
    if device.type == "cpu" and width > MAX_CPU_WIDTH:  # mostly matrix products, which gain nothing
        return False
    is_long_enough = run_flops >= REPAID_AFTER_FLOPS.get(device.type, 0)
    return is_long_enough and obstacle(device) is None


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that a run takes. All but `compiled` come with `model.fast_gpu`."""

    compiled: bool = False
    compiled_validation: bool = False
    one_pass_loss: bool = False  # the fused loss takes its Triton kernel
    cudnn_attention: bool = False
    cast_once: torch.dtype | None = None  # to which the weights are cast once for a whole step
    host_ahead: bool = False  # losses are read some steps late, so that the host need not wait
    left_out: Mapping[str, str] = field(default_factory=dict)  # paths, each with its reason

    @property
    def taken(self) -> list[str]:
        """The names of the paths that are on."""
        return [name for name in PATHS if getattr(self, name)]

    def only(self, names: Collection[str]) -> "FastPaths":
        """Return a copy with only the named fast paths on. `compiled` is left as it is."""
        defaults = FastPaths()
        turned_off = {name: getattr(defaults, name) for name in PATHS if name not in names}
        return replace(self, **turned_off)

    def without(self, reasons: Mapping[str, str]) -> "FastPaths":
        """Return a copy with some paths off and listed in `left_out`. `reasons` is by name."""
        all_reasons = {**self.left_out, **reasons}
        left_out = {name: all_reasons[name] for name in PATHS if name in all_reasons}
        remaining = [name for name in PATHS if name not in reasons]
        return replace(self.only(remaining), left_out=left_out)

    def as_recorded(self) -> dict[str, Any]:
        """Give the entry `fast_paths` of a checkpoint and of `run.json`."""
        return {"taken": self.taken, "left_out": dict(self.left_out)}

    def resuming(self, recorded: Mapping[str, Any]) -> "FastPaths":
        """Keep only the paths that a resumed run also took before, so that it computes alike.

        `self` has the paths that work on this machine, and `recorded` is the checkpoint's
        `as_recorded`. A recorded path that does not work here is listed in `left_out`. The paths
        that the checkpoint had left out stay there, with their recorded reasons.
        """
        taken_before = recorded["taken"]
        # A path in `self.left_out` has failed here, and already has a reason.
        offered_here = {*self.taken, *self.left_out}
        no_longer_offered = set(taken_before) - offered_here
        new_reasons = dict.fromkeys(no_longer_offered, "it does not apply here")
        return self.only(taken_before).without(new_reasons | recorded["left_out"])

    def describe(self) -> str:
        return ", ".join(PATHS[name] for name in self.taken)

    def apply(self, network: nn.Module, validation_shape: tuple[int, int] | None) -> None:
        """Choose the network's kernels and compile it, as these paths say.

        `validation_shape` is the validation batches' (batch, time), or None if their shapes vary.
        """
        compile_options = _compile_options() if self.compiled else {}
        if not isinstance(network, GPT):
            # Any other network can only be compiled. For a model of transformers that means its
            # blocks, since its loss does not call the network's `forward`.
            parts = network.blocks if isinstance(network, FamilyNetwork) else [network]
            if self.compiled:
                for part in parts:
                    part.compile(**compile_options)
            return

        if isinstance(network.head, kernels.Head):
            network.head.one_pass = self.one_pass_loss  # whether its loss uses the Triton kernel
        # An earlier `apply` may have replaced each block's `forward` to turn cuDNN's attention on.
        # Then `prefer_cudnn` must run again, to turn it off.
        has_replaced_forward = any("forward" in vars(block) for block in network.blocks)
        must_change_blocks = self.cudnn_attention or self.compiled or has_replaced_forward
        if not must_change_blocks:
            return
        from steadygpt.model.kernels.blocks import compile_blocks, prefer_cudnn

        prefer_cudnn(network.blocks, self.cudnn_attention)
        if self.compiled:
            if not validation_shape:  # the batches vary in shape, as chats do
                compile_options["dynamic"] = None  # torch then detects which dimensions vary
            # Validation runs compiled only on batches of this shape, and never with None.
            compiled_shape = validation_shape if self.compiled_validation else None
            compile_blocks(network.blocks, compile_options, compiled_shape)

    def begin_step(self, network: nn.Module) -> None:
        """Cast the weights for a whole step. Autocast would cast them again for each batch."""
        for layer in self._layers_with_casts(network):
            layer.cast_weight = layer.weight.detach().to(self.cast_once)

    def end_step(self, network: nn.Module) -> None:
        """Drop the casts, which the optimizer's update is about to make stale."""
        for layer in self._layers_with_casts(network):
            layer.cast_weight = None

    def _layers_with_casts(self, network: nn.Module) -> list[kernels.Linear]:
        """List the layers that hold a cast during a step, which is none without `cast_once`."""
        if not self.cast_once:
            return []
        return [layer for layer in network.modules() if isinstance(layer, kernels.Linear)]


def _compile_options() -> dict[str, Any]:
    """Return the arguments of `torch.compile`."""
    inductor_options = {}
    if torch.are_deterministic_algorithms_enabled():
        # Stated here too, since the backward pass is compiled later, on another thread.
        inductor_options["deterministic"] = True
    if IS_AMD_WITH_AVX512:
        inductor_options["cpp.vec_isa_ok"] = True  # which saves six seconds of trial builds
    return {"options": inductor_options} if inductor_options else {}


def available(
    network: nn.Module, trainer: Trainer, compiled: bool, fast_gpu: Switch, has_one_shape: bool
) -> FastPaths:
    """Return the speed-ups that this process supports. They are checked for correctness later.

    With `fast_gpu` at `auto` only CUDA has any, and `true` also gives those that a CPU can run.
    `has_one_shape` says that all batches have the same size and length.
    """
    device = trainer.strategy.root_device
    is_cuda = device.type == "cuda"
    # Triton's interpreter runs a kernel on any device, slowly.
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    is_wanted = (is_cuda or is_interpreted) if fast_gpu == "auto" else fast_gpu
    if not is_wanted:
        return FastPaths(compiled)
    if not isinstance(network, GPT) or device.type == "mps":  # these take no kernel of ours
        return FastPaths(compiled, host_ahead=True)  # only read losses late, to avoid device syncs

    dtype = compute_dtype(trainer.precision)
    can_launch_kernels = is_interpreted or (is_cuda and obstacle(device) is None)
    has_triton = can_launch_kernels and importlib.util.find_spec("triton") is not None
    is_16_bit = dtype.itemsize == 2
    # cuDNN takes about a second to plan for each new batch shape, so the shape must be fixed.
    suits_cudnn = has_one_shape and is_16_bit
    # Autocast casts the weights for each batch, so one cast a step pays if a step has several.
    repeats_casts = trainer.precision.endswith("mixed") and trainer.accumulate_grad_batches > 1
    # FSDP gathers the weights anew for each batch, so a cast cannot be kept for the step.
    is_fsdp = isinstance(trainer.strategy, ModelParallelStrategy)
    return FastPaths(
        compiled,
        compiled_validation=compiled,
        one_pass_loss=has_triton and dtype != torch.float64,  # the kernel computes in fp32
        cudnn_attention=suits_cudnn and _prefers_cudnn(device),
        cast_once=dtype if repeats_casts and not is_fsdp else None,
        host_ahead=True,
    )


def _prefers_cudnn(device: torch.device) -> bool:
    """Tell whether cuDNN's attention is right and the quickest here.

    Its gradients differ slightly from call to call, so a deterministic run never uses it.
    """
    return (
        device.type == "cuda"
        and not torch.are_deterministic_algorithms_enabled()
        and torch.cuda.get_device_capability(device)[0] in CUDNN_GENERATIONS
        and (torch.backends.cudnn.version() or 0) >= CUDNN_VERSION
    )
