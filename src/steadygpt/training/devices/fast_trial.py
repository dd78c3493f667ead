"""Choosing a run's fast paths: those that every process has, and has tried before training."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from steadygpt.errors import describe_failure
from steadygpt.training import distributed
from steadygpt.training.devices.fast_paths import FastPaths, available
from steadygpt.training.resume.seeding import keeping_random_state
from steadygpt.training.text.on_disk import batch_size_of, text_of


def proved_paths(module: Any, compiled: bool) -> FastPaths:
    """Choose the fast paths (speed-ups, like another attention kernel) that the run will use.

    Each must be available in every process, and give the usual code's numbers on a trial batch.
    The others are listed in `left_out`. `compiled` says whether the run compiles its network.
    """
    trainer = module.trainer
    has_one_shape = validation_shape(trainer) is not None
    wanted = available(module.network, trainer, compiled, module.hparams["fast_gpu"], has_one_shape)
    if not module.fuses_loss:  # `one_pass_loss` is a Triton kernel inside the fused loss
        wanted = replace(wanted, one_pass_loss=False)
    faults = _find_faults(module, wanted)

    # All processes must take the same paths, so what one lacks or finds wrong is left out in all.
    # Each process reports the names of its paths, and its reason for each path that failed.
    reports = distributed.gather((wanted.taken, faults))
    paths_by_process = [set(paths) for paths, _ in reports]
    in_some_process = set.union(*paths_by_process)
    in_every_process = set.intersection(*paths_by_process)
    for name in in_some_process - in_every_process:
        faults[name] = "not every process has it"
    for _, process_faults in reports:
        faults = faults | process_faults
    return wanted.without(faults)


def _find_faults(module: Any, wanted: FastPaths) -> dict[str, str]:
    """Compare each wanted speed-up with the usual code. Return, by name, why any of them failed."""
    # `host_ahead` needs no trial: it only delays reading the loss from the device.
    names = [name for name in wanted.taken if name != "host_ahead"]
    if not names:
        return {}
    from steadygpt.training.devices.path_comparison import PathComparison

    shape = validation_shape(module.trainer)
    with keeping_random_state(module.trainer.strategy.root_device):
        plain = FastPaths(compiled=wanted.compiled)
        try:
            comparison = PathComparison(module, plain, shape)  # runs a batch with no speed-ups
            faults = comparison.faults(wanted.only(names))
        except Exception as error:
            # The plain batch has failed, so no path can be checked. That happens to an edited GPT
            # that fits in memory only once it is sharded.
            faults = dict.fromkeys(names, f"the plain path {describe_failure(error)}")
    if wanted.compiled:
        torch.compiler.reset()  # forget the code that was compiled for the trial
    return faults


def validation_shape(trainer: Trainer) -> tuple[int, int] | None:
    """Return the (batch, time) of the validation batches, or None where it may vary.

    Compiled validation and cuDNN's attention pay only if all batches have the same shape. Examples
    like chats differ in length, and the shapes from the user's own DataModule are unknown.
    """
    text = text_of(trainer)
    if not text or text.card.has_examples:
        return None
    return batch_size_of(trainer), text.context_length
