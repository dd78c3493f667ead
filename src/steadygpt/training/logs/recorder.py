"""Keeping `run.json` up to date: how the run stands, and what it depended on."""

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
from steadygpt.runs.checkpoint import OUR_KEY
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

HASHED_STEPS = 4

log = logging.getLogger(__name__)


class Recorder(Checkpoint):
    """As a `Checkpoint`, Lightning keeps it behind the callbacks that save."""

    def __init__(self) -> None:
        self.working_dir = os.getcwd()  # which the relative paths among the settings start from
        self.overridden: dict[str, Any] = {}  # the Trainer's arguments that `fit.py` sets itself
        self.progress: dict[str, Any] = {}  # the part of `run.json` that changes
        self._initial_weights: str | None = None
        self._parent: dict[str, Any] | None = None  # of a branch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Now, while the weights are neither sharded nor cast."""
        state = self._state = state_of(trainer)
        assert state.folder is not None
        self.run = state.folder
        self.progress = {}
        data = getattr(trainer, "datamodule", None)
        self._code = LaunchCode([*pl_module.modules(), data, *callbacks_of(trainer)])
        if stage == "fit" and trainer.is_global_zero and not state.resumed:
            self._initial_weights = _weights_hash(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if loop.is_resuming(trainer):
            self._initial_weights = checkpoint[OUR_KEY].get("initial_weights_sha256")
            self._parent = checkpoint[OUR_KEY].get("parent")

    def _write(self, trainer: Trainer, status: Status) -> None:
        if not trainer.is_global_zero:
            return
        state = self._state
        step = trainer.global_step
        best = require(trainer, Scores).best
        best_file = best_checkpoint_name(trainer)
        self.progress = progress_of(status, step, state.length.steps, best, best_file)
        self.progress["val_by_source"] = _by_source(trainer, best)
        self._facts |= state.sizes_until(step)
        self._facts["config"] = _settings_as_run(trainer, self.overridden)
        record = self.progress | self._facts | recorded_by_callbacks(trainer)
        store = store_of(trainer.strategy)
        store.then(lambda: write_record(self.run, record))
        store.then(self.run.send_if_remote)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings = _settings_as_run(trainer, self.overridden)
        log_launch(trainer, settings)
        if trainer.is_global_zero:
            self._code.keep()  # once any checkpoint has accepted it
            if self._state.settings and self._state.resumed:
                self.run.write_config(self._state.settings)
            self._facts, record = facts_of(trainer, pl_module, settings), read_record(self.run)
            self._facts[KEPT_CODE] = self._code.names
            self._facts["earlier_cores"] = earlier_cores(record)
            self._facts["changed_settings"] = self._state.request.get("changed")
            hashes, before = self._facts["hashes"], record.get("hashes", {})
            hashes["initial_weights"], self._facts["parent"] = self._initial_weights, self._parent
            has_probe = self._state.resumed.get("probe")
            if before.get("network_code") not in (None, hashes["network_code"]) and not has_probe:
                log.warning(
                    "Your code has been edited since this run last trained, and its checkpoint "
                    "holds no probe that could tell whether the network is still the same."
                )
        self._write(trainer, "running")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._write(trainer, "running")
            write_timing(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        finished = trainer.global_step >= self._state.length.steps
        self._write(trainer, "finished" if finished else "early_stopped")
        write_timing(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not self.progress:
            return  # training never began, so the earlier record still holds
        write_timing(trainer)
        with suppress(OSError):  # a full disk may be the very cause
            if isinstance(exception, Interrupted | KeyboardInterrupt):
                self._write(trainer, "interrupted")
            elif self.progress["status"] == "running":
                # From the last record: after a failed save the top-k list is ahead of the disk.
                error = redacted(f"{type(exception).__name__}: {exception}")
                failed = {"status": "failed", "step": trainer.global_step, "error": error}
                failed["diverged"] = isinstance(exception, Diverged)
                on_disk = read_record(self.run) or self.progress | self._facts
                write_record(self.run, on_disk | failed | recorded_by_callbacks(trainer))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        ours = checkpoint.setdefault(OUR_KEY, {})
        ours.update(working_dir=self.working_dir, initial_weights_sha256=self._initial_weights)
        ours["parent"] = self._parent
        ours[KEPT_CODE] = self._code.names
        if self._state.settings:
            ours.update(settings=self._state.settings, request=self._state.request)
        for writer in tensorboard_writers(trainer):  # the steps before it are never replayed
            writer.flush()


def record_giving_up(trainer: Trainer, error: Exception) -> None:
    folder = state_of(trainer).folder
    if folder and trainer.is_global_zero and (record := read_record(folder)):
        write_record(folder, record | {"error": str(error)} | recorded_by_callbacks(trainer))


def _settings_as_run(trainer: Trainer, overridden: dict[str, Any]) -> dict[str, Any]:
    state = state_of(trainer)
    settings = deepcopy(state.settings) or stated_settings(trainer)
    settings["trainer"] |= overridden
    return settings


def _by_source(trainer: Trainer, best: dict[str, float]) -> list[dict[str, Any]]:
    return by_source(text.card, best) if (text := text_of(trainer)) else []


def recorded_by_callbacks(trainer: Trainer) -> dict[str, Any]:
    """Collect what has befallen the run, like skipped steps and checks that were not made."""
    entries: dict[str, Any] = {"events": [], "skipped_steps": 0}
    for callback in callbacks_of(trainer):
        if isinstance(callback, AddsToRecord):
            entries |= callback.as_recorded()
    return entries


def facts_of(trainer: Trainer, module: LightningModule, settings: dict[str, Any]) -> dict[str, Any]:
    """The part of the record that stays the same through a launch."""
    device, text = trainer.strategy.root_device, text_of(trainer)
    libraries, state = (steadygpt, torch, lightning, tokenizers, numpy), state_of(trainer)
    network = getattr(module, "network", module)
    hashes = dict.fromkeys(("text", "split", "tokenizer", "tokens", "first_batches"))
    if text:
        hashes["text"], hashes["split"] = text.corpus.text_sha256, _split_hash(text)
        hashes["tokenizer"], hashes["tokens"] = text.card.tokenizer_sha256, text.card.tokens_sha256
        hashes["first_batches"] = _batches_hash(state)
    elif fingerprint := require(trainer, Steps).fingerprint:
        hashes["tokens"] = hashlib.sha256(fingerprint.encode()).hexdigest()
    return {
        "name": state.request.get("name"),
        "seed": run_seed(),
        "parameters": count_parameters(module),
        "flops_per_token": flops_per_token(network, text.context_length) if text else None,
        "device": device.type,
        "device_name": device_name(device),
        "precision": trainer.precision,
        "fast_paths": state.fast_paths and state.fast_paths.as_recorded(),
        "threads": torch.get_num_threads(),
        "processes": trainer.world_size,
        "versions": {"python": platform.python_version()}
        | {library.__name__: str(library.__version__) for library in libraries},
        "git_commit": _git_commit(),
        "hashes": hashes | {"network_code": code_hash(module), "core": core_code()[0]},
        "config": settings,
        "data": asdict(text.card) if text else None,
    }


def _weights_hash(module: LightningModule) -> str:
    deferred = getattr(getattr(module, "weights_source", None), "deferred", None)
    return weights_hash(weight for _, weight in (deferred or module.named_parameters)())


def _split_hash(data: TextOnDisk) -> str:
    """Of which text went to which part, whatever the tokenizer."""
    sources = [
        (
            data.reading.split_seed if source.split == "documents" else source.split,
            [(amount.documents, amount.bytes) for amount in source.parts.values()],
        )
        for source in data.card.sources
    ]
    return hashlib.sha256(repr((data.corpus.text_sha256, sources)).encode()).hexdigest()


def _batches_hash(state: RunState) -> str | None:
    """Of the first steps' windows, however they are divided among batches and processes."""
    if not (isinstance(stream := state.stream, StepStream) and stream.gives_our_windows):
        return None
    stream.sampler.plan(state.length.windows_before)
    indices = stream.sampler.at(0, HASHED_STEPS * state.length.windows_per_step)
    digest = hashlib.sha256()
    for inputs, _ in stream.loader.dataset.__getitems__(indices):
        digest.update(inputs.numpy().astype("<i8").tobytes())
    return digest.hexdigest()


def _git_commit() -> str | None:
    """Of this source if it is a checkout, else of the current folder. `-dirty` marks edits."""
    folder = files.ROOT if (files.ROOT / ".git").exists() else Path.cwd()
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
