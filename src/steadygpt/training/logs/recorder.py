"""Keeping `run.json` up to date: how the run stands, and what it depended on.

Its *facts* stay the same through a launch. Its hashes let `compare` say in what two runs differ.
"""

import hashlib
import logging
import os
import platform
import subprocess
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning
import numpy
import tokenizers
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

import steadygpt
from steadygpt.errors import Diverged, Interrupted
from steadygpt.inference.base_model import weights_hash
from steadygpt.model.size import count_parameters, flops_per_token
from steadygpt.runs.checkpoint_file import OUR_KEY
from steadygpt.runs.kept_code import KEPT_CODE, LaunchCode, earlier_cores
from steadygpt.runs.own_code import core_code
from steadygpt.runs.record import (
    Status,
    progress_of,
    read_record,
    write_record,
)
from steadygpt.seams.callbacks import AddsToRecord
from steadygpt.support import files
from steadygpt.support.devices import device_name
from steadygpt.support.places import redacted
from steadygpt.training import loop
from steadygpt.training.callbacks import callbacks_of, require
from steadygpt.training.checkpoints.description import code_hash, stated_settings
from steadygpt.training.checkpoints.keeping import best_checkpoint_name
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.logs.tensorboard import log_launch, tensorboard_writers
from steadygpt.training.logs.timekeeper import write_timing
from steadygpt.training.resume.seeding import run_seed
from steadygpt.training.resume.steps import Steps
from steadygpt.training.resume.streams import StepStream
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.scores.source_scores import by_source
from steadygpt.training.state import RunState, state_of
from steadygpt.training.text.on_disk import TextOnDisk, text_of

HASHED_STEPS = 4  # how many steps' batches go into the hash `first_batches`

log = logging.getLogger(__name__)


class Recorder(Checkpoint):
    """Writes `run.json` as training starts, after each validation, and however it ends.

    It is a `Checkpoint`, so that Lightning keeps it behind the callbacks that save.
    """

    def __init__(self) -> None:
        self.working_dir = os.getcwd()  # which the relative paths among the settings start from
        self.overridden: dict[str, Any] = {}  # the Trainer's arguments that `fit.py` sets itself
        self.progress: dict[str, Any] = {}  # the part of `run.json` that changes
        self._initial_weights_hash: str | None = None
        self._parent: dict[str, Any] | None = None  # the run that this one has branched from

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Find the run's folder, read the run's source code, and hash a new run's first weights.

        This hook is early enough: the user has had no time to edit the source files, and no
        strategy has sharded or cast the weights.
        """
        self._state = state_of(trainer)
        assert self._state.folder is not None
        self.run = self._state.folder
        self.progress = {}
        data = getattr(trainer, "datamodule", None)
        self._code = LaunchCode([*pl_module.modules(), data, *callbacks_of(trainer)])
        if stage == "fit" and trainer.is_global_zero and not self._state.resumed:
            self._initial_weights_hash = _hash_initial_weights(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """On a resume, recover the hash of the initial weights and the run's parent run."""
        if loop.is_resuming(trainer):
            self._initial_weights_hash = checkpoint[OUR_KEY].get("initial_weights_sha256")
            self._parent = checkpoint[OUR_KEY].get("parent")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the settings, code and environment of this start or resume, as "running".

        An earlier hook would be too soon: a resume that is refused must leave the old record.
        """
        settings = _settings_as_run(trainer, self.overridden)
        log_launch(trainer, settings)
        if trainer.is_global_zero:
            self._code.keep()  # a copy of the source, outside the run's folder
            if self._state.settings and self._state.resumed:
                self.run.write_config(self._state.settings)  # a new run has written it already
            self._facts = facts_of(trainer, pl_module, settings)
            earlier_record = read_record(self.run)
            self._add_history(earlier_record)
            self._warn_of_unchecked_edit(earlier_record)
        self._write(trainer, "running")

    def _add_history(self, earlier_record: dict[str, Any]) -> None:
        """Add the entries of `run.json` on where the run comes from, and which code trained it."""
        self._facts[KEPT_CODE] = self._code.names
        self._facts["earlier_cores"] = earlier_cores(earlier_record)
        self._facts["changed_settings"] = self._state.request.get("changed")
        self._facts["parent"] = self._parent
        self._facts["hashes"]["initial_weights"] = self._initial_weights_hash

    def _warn_of_unchecked_edit(self, earlier_record: dict[str, Any]) -> None:
        """Warn if the user's network has been edited, and the resume could not check the edit."""
        earlier_hash = earlier_record.get("hashes", {}).get("network_code")
        current_hash = self._facts["hashes"]["network_code"]
        is_edited = earlier_hash is not None and earlier_hash != current_hash
        if is_edited and not self._state.resumed.get("probe"):
            log.warning(
                "Your code has been edited since this run last trained, and its checkpoint "
                "holds no probe that could tell whether the network is still the same."
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._write(trainer, "running")
            write_timing(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_finished = trainer.global_step >= self._state.length.steps
        self._write(trainer, "finished" if is_finished else "early_stopped")
        write_timing(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Record that the run was interrupted, or that it has failed."""
        if not self.progress:
            return  # training never began, so the earlier record still holds
        write_timing(trainer)
        # Writing the record fails on a full disk. That must not hide the run's own exception.
        with suppress(OSError):
            if isinstance(exception, Interrupted | KeyboardInterrupt):
                self._write(trainer, "interrupted")
            elif self.progress["status"] == "running":  # a run that has ended keeps its status
                self._write_failure(trainer, exception)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Store what a later launch needs in order to go on with the run and its record."""
        extras = checkpoint.setdefault(OUR_KEY, {})
        extras["working_dir"] = self.working_dir
        extras["initial_weights_sha256"] = self._initial_weights_hash
        extras["parent"] = self._parent
        extras[KEPT_CODE] = self._code.names
        if self._state.settings:
            extras["settings"] = self._state.settings
            extras["request"] = self._state.request  # by which `--auto_resume` recognizes the run
        # A resumed run does not repeat the steps up to here, so their curves must be on the disk.
        for writer in tensorboard_writers(trainer):
            writer.flush()

    def _write(self, trainer: Trainer, status: Status) -> None:
        """Write `run.json` as the run stands now, once the checkpoints that it names are saved."""
        if not trainer.is_global_zero:
            return
        step = trainer.global_step
        best = require(trainer, Scores).best
        best_file = best_checkpoint_name(trainer)
        self.progress = progress_of(status, step, self._state.length.steps, best, best_file)
        text = text_of(trainer)
        self.progress["val_by_source"] = by_source(text.card, best) if text else []

        # A batch size or a setting may have changed since the launch began.
        self._facts |= self._state.sizes_until(step)
        self._facts["config"] = _settings_as_run(trainer, self.overridden)

        record = self.progress | self._facts | recorded_by_callbacks(trainer)
        store = store_of(trainer.strategy)
        store.then(lambda: write_record(self.run, record))
        store.then(self.run.send_if_remote)

    def _write_failure(self, trainer: Trainer, exception: BaseException) -> None:
        """Add the error to the record that is on the disk.

        The record is not made anew, since after a failed save it would name a missing checkpoint.
        """
        failure = {
            "status": "failed",
            "step": trainer.global_step,
            "error": redacted(f"{type(exception).__name__}: {exception}"),
            "diverged": isinstance(exception, Diverged),
        }
        record = read_record(self.run) or (self.progress | self._facts)
        write_record(self.run, record | failure | recorded_by_callbacks(trainer))


def record_giving_up(trainer: Trainer, error: Exception) -> None:
    """Write to `run.json` why a diverged run is not tried again, in place of its last error."""
    folder = state_of(trainer).folder
    if not (folder and trainer.is_global_zero):
        return
    record = read_record(folder)
    if record:
        write_record(folder, record | {"error": str(error)} | recorded_by_callbacks(trainer))


def recorded_by_callbacks(trainer: Trainer) -> dict[str, Any]:
    """Collect the entries that callbacks add to `run.json`, like the count of skipped steps."""
    entries: dict[str, Any] = {"events": [], "skipped_steps": 0}  # which every record has
    for callback in callbacks_of(trainer):
        if isinstance(callback, AddsToRecord):
            entries |= callback.as_recorded()
    return entries


def _settings_as_run(trainer: Trainer, overridden: dict[str, Any]) -> dict[str, Any]:
    """Copy the run's settings, with the Trainer's arguments that `fit.py` has set."""
    settings = deepcopy(state_of(trainer).settings) or stated_settings(trainer)
    settings["trainer"] |= overridden
    return settings


# What the run depended on


def facts_of(trainer: Trainer, module: LightningModule, settings: dict[str, Any]) -> dict[str, Any]:
    """Collect the entries of `run.json` that are fixed at a start or resume, like the hardware."""
    state = state_of(trainer)
    device = trainer.strategy.root_device
    text = text_of(trainer)
    network = getattr(module, "network", module)
    data_hashes = _data_hashes(trainer)
    core_hash, _ = core_code()  # of the source files that users may edit in place
    return {
        "name": state.request.get("name"),
        "seed": run_seed(),
        "parameters": count_parameters(module),
        "flops_per_token": flops_per_token(network, text.context_length) if text else None,
        "device": device.type,
        "device_name": device_name(device),
        "precision": trainer.precision,
        "fast_paths": state.fast_paths.as_recorded() if state.fast_paths else None,
        "threads": torch.get_num_threads(),
        "processes": trainer.world_size,
        "versions": _versions(),
        "git_commit": _git_commit(),
        "hashes": data_hashes | {"network_code": code_hash(module), "core": core_hash},
        "config": settings,
        "data": asdict(text.card) if text else None,
    }


def _versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that can change a run's numbers."""
    versions = {"python": platform.python_version()}
    for library in (steadygpt, torch, lightning, tokenizers, numpy):
        versions[library.__name__] = str(library.__version__)
    return versions


def _data_hashes(trainer: Trainer) -> dict[str, Any]:
    """Hash each stage from the text to the batches, which shows where two runs' data differs."""
    hashes = dict.fromkeys(("text", "split", "tokenizer", "tokens", "first_batches"))
    text = text_of(trainer)
    if text:
        hashes["text"] = text.corpus.text_sha256
        hashes["split"] = _hash_split(text)
        hashes["tokenizer"] = text.card.tokenizer_sha256
        hashes["tokens"] = text.card.tokens_sha256
        hashes["first_batches"] = _hash_first_batches(state_of(trainer))
        return hashes
    # For a user's own dataset there is at most a fingerprint: its size and a hash of some items.
    fingerprint = require(trainer, Steps).fingerprint
    if fingerprint:
        hashes["tokens"] = hashlib.sha256(fingerprint.encode()).hexdigest()
    return hashes


def _hash_initial_weights(module: LightningModule) -> str:
    """Hash the weights that the module begins with, or will be given if they are deferred."""
    weights_source = getattr(module, "weights_source", None)
    deferred = getattr(weights_source, "deferred", None)
    named_weights = deferred() if deferred else module.named_parameters()
    return weights_hash(weight for _, weight in named_weights)


def _hash_split(text: TextOnDisk) -> str:
    """Hash which text went to training, validation and test, whatever the tokenizer."""
    splits = []
    for source in text.card.sources:
        # A random split by documents is identified by its seed, and any other split by its name.
        split_id = text.reading.split_seed if source.split == "documents" else source.split
        part_sizes = [(amount.documents, amount.bytes) for amount in source.parts.values()]
        splits.append((split_id, part_sizes))
    return hashlib.sha256(repr((text.corpus.text_sha256, splits)).encode()).hexdigest()


def _hash_first_batches(state: RunState) -> str | None:
    """Hash the input tokens of the run's first steps, to show whether two runs read in one order.

    The hash is the same however a step is divided among batches and processes. Return None if the
    user's own loader or dataset makes the batches, since those may differ from what is read here.
    """
    stream = state.stream
    if not (isinstance(stream, StepStream) and stream.gives_our_windows):
        return None

    # `plan` tells the sampler where each step begins, which it needs in order to draw. Training
    # calls it again, with its settings for augmentation, so this call does not affect the run.
    stream.sampler.plan(state.length.windows_before)
    window_count = HASHED_STEPS * state.length.windows_per_step
    indices = stream.sampler.at(0, window_count)  # from the start of the run
    windows = stream.loader.dataset.__getitems__(indices)  # all in one call, as a loader reads

    digest = hashlib.sha256()
    for inputs, _targets in windows:
        digest.update(inputs.numpy().astype("<i8").tobytes())  # the same bytes on any machine
    return digest.hexdigest()


def _git_commit() -> str | None:
    """Return the git commit of steadygpt's checkout, or else that of the current folder.

    It ends in `-dirty` if there are edits that are not committed. It is None if git cannot tell.
    """
    folder = files.ROOT if (files.ROOT / ".git").exists() else Path.cwd()
    # With every tag excluded, `describe` gives the commit's whole hash.
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None
