"""Keeping `timing.json` and `run.json` up to date: where the time went, and how the run stands."""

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
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

import steadygpt
from steadygpt.data.windows import TrainingWindows
from steadygpt.datamodule import TextDataModule, text_of
from steadygpt.engine import loop
from steadygpt.engine.callbacks import Order, find, need
from steadygpt.engine.callbacks.checkpoints import TopK
from steadygpt.engine.callbacks.contents import stated_settings
from steadygpt.engine.callbacks.figures import Figures
from steadygpt.engine.callbacks.identity import code_hash
from steadygpt.engine.callbacks.recovery import Recovery
from steadygpt.engine.callbacks.scores import Scores
from steadygpt.engine.callbacks.source_scores import by_source
from steadygpt.engine.callbacks.steps import Steps
from steadygpt.engine.saving import store_of
from steadygpt.engine.seeding import run_seed
from steadygpt.errors import Interrupted
from steadygpt.model.size import count_parameters, flops_per_token
from steadygpt.runs import uploads
from steadygpt.runs.checkpoint import OUR_KEY
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import (
    EPOCHS_APART,
    Epoch,
    Launch,
    Status,
    progress_of,
    read_launches,
    read_record,
    write_launches,
    write_record,
)
from steadygpt.support import files
from steadygpt.support.devices import device_name
from steadygpt.support.places import redacted
from steadygpt.support.timing import Clock, stopwatch


class CudaClock(Clock):
    """Marks go into the GPU's queue, so work is timed when it runs, and nothing waits for it."""

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, earlier: Any, later: Any) -> float:
        later.synchronize()
        return earlier.elapsed_time(later) / 1000


class Timekeeper(Callback):
    order = Order.TIMING

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._launch: Launch | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._earlier, text = trainer, read_launches(self.run), text_of(trainer)
        self._steps, self._figures = need(trainer, Steps), need(trainer, Figures)
        self._step, cache_hit = trainer.global_step, not text or text.corpus.from_cache
        self._launch = Launch(self._step, cache_hit, 0, [Epoch(self._epoch())])
        if pl_module.device.type == "cuda":
            stopwatch.use(CudaClock())

    def _epoch(self) -> int:
        """The one in which the next step begins."""
        return min(self._steps.length.epoch_after(self._step), EPOCHS_APART) + 1

    def _switch_within_step(self, category: str) -> None:
        assert self._launch is not None
        stopwatch.switch("first_step" if self._step == self._launch.first_step else category)

    def on_train_batch_start(self, *args: Any) -> None:
        assert self._launch is not None
        if self._epoch() != self._launch.epochs[-1].number:
            since_its_last_step = stopwatch.take()
            waited = {"data": since_its_last_step.pop("data", 0.0)}  # for the new epoch's batch
            self._launch.epochs[-1].add(since_its_last_step)
            self._launch.epochs.append(Epoch(self._epoch()))
            self._launch.epochs[-1].add(waited)
        self._switch_within_step("forward")

    def on_before_backward(self, *args: Any) -> None:
        self._switch_within_step("backward")

    def on_after_backward(self, *args: Any) -> None:
        self._switch_within_step("optimizer")

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        assert self._launch is not None
        stopwatch.switch("other")
        self._launch.epochs[-1].steps += trainer.global_step - self._step
        self._step = trainer.global_step
        if self._epoch() != self._launch.epochs[-1].number:
            self._launch.epochs[-1].add(stopwatch.take())

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            stopwatch.switch("validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            stopwatch.switch("other")

    def write(self) -> None:
        if self._launch is not None and self._trainer.is_global_zero:
            self._launch.tokens_per_step = self._steps.tokens_per_step(self._trainer)
            self._launch.epochs[-1].add(stopwatch.take())
            self._launch.step_seconds = self._figures.step_seconds()
            with suppress(OSError):  # these figures are not worth a run
                write_launches(self.run, [*self._earlier, self._launch])


HASHED_STEPS = 4

log = logging.getLogger(__name__)


class Recorder(Checkpoint):
    """As a `Checkpoint`, Lightning keeps it behind the callbacks that save."""

    order = Order.RECORD

    def __init__(self, run: RunFolder, settings: dict[str, Any] | None) -> None:
        self.run, self.settings = run, settings
        self.working_dir = os.getcwd()  # which the relative paths among the settings start from
        self.record: dict[str, Any] = {}
        self.request: dict[str, Any] = {}  # by which `--auto_resume` knows the run
        self._initial_weights: str | None = None
        self._parent: dict[str, Any] | None = None  # of a branch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Now, while the weights are neither sharded nor cast."""
        self.record = {}
        if stage == "fit" and trainer.is_global_zero and not need(trainer, Steps).resumed:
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
        steps, top_k = need(trainer, Steps), find(trainer, TopK)
        best = need(trainer, Scores).best, Path(top_k.best_model_path).name if top_k else None
        self.record = progress_of(status, trainer.global_step, steps.length.steps, *best)
        self.record["val_by_source"] = _by_source(trainer, best[0])
        self._facts["tokens_per_step"] = steps.tokens_per_step(trainer)
        self._facts["config"] = deepcopy(self.settings) or self._facts["config"]
        store, record = store_of(trainer.strategy), self.record | self._facts | _events(trainer)
        store.then(lambda: write_record(self.run, record))
        store.then(lambda: uploads.changed(self.run.path))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._facts = facts_of(trainer, pl_module, self.settings or stated_settings(trainer))
            hashes, before = self._facts["hashes"], read_record(self.run).get("hashes", {})
            hashes["initial_weights"], self._facts["parent"] = self._initial_weights, self._parent
            has_probe = need(trainer, Steps).resumed.get("probe")
            if before.get("network_code") not in (None, hashes["network_code"]) and not has_probe:
                log.warning(
                    "Your code has been edited since this run last trained, and its checkpoint "
                    "holds no probe that could tell whether the network is still the same."
                )
        self._write(trainer, "running")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._write(trainer, "running")
            need(trainer, Timekeeper).write()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        finished = trainer.global_step >= need(trainer, Steps).length.steps
        self._write(trainer, "finished" if finished else "early_stopped")
        need(trainer, Timekeeper).write()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not self.record:
            return  # training never began, so the earlier record still holds
        need(trainer, Timekeeper).write()
        with suppress(OSError):  # a full disk may be the very cause
            if isinstance(exception, Interrupted | KeyboardInterrupt):
                self._write(trainer, "interrupted")
            elif self.record["status"] == "running":
                # From the last record: after a failed save the top-k list is ahead of the disk.
                error = redacted(f"{type(exception).__name__}: {exception}")
                failed = {"status": "failed", "step": trainer.global_step, "error": error}
                on_disk = read_record(self.run) or self.record | self._facts
                write_record(self.run, on_disk | failed | _events(trainer))

    def on_gave_up(self, trainer: Trainer, error: Exception) -> None:
        if trainer.is_global_zero and (record := read_record(self.run)):
            write_record(self.run, record | {"error": str(error)} | _events(trainer))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        ours = checkpoint.setdefault(OUR_KEY, {})
        ours.update(working_dir=self.working_dir, initial_weights_sha256=self._initial_weights)
        ours["parent"] = self._parent
        if self.settings:
            ours.update(settings=self.settings, request=self.request)


def _by_source(trainer: Trainer, best: dict[str, float]) -> list[dict[str, Any]]:
    return by_source(text.card, best) if (text := text_of(trainer)) else []


def _events(trainer: Trainer) -> dict[str, Any]:
    recovery = find(trainer, Recovery)
    return {"events": [asdict(event) for event in recovery.events] if recovery else []}


def facts_of(trainer: Trainer, module: LightningModule, settings: dict[str, Any]) -> dict[str, Any]:
    """The part of the record that stays the same through a launch."""
    device, text = trainer.strategy.root_device, text_of(trainer)
    libraries, steps = (steadygpt, torch, lightning, tokenizers, numpy), need(trainer, Steps)
    network = getattr(module, "network", module)
    hashes = dict.fromkeys(("text", "split", "tokenizer", "tokens", "first_batches"))
    if text:
        hashes["text"], hashes["split"] = text.corpus.text_sha256, _split_hash(text)
        hashes["tokenizer"], hashes["tokens"] = text.card.tokenizer_sha256, text.card.tokens_sha256
        hashes["first_batches"] = _batches_hash(text, steps.length.windows_per_step)
    elif steps.fingerprint:
        hashes["tokens"] = hashlib.sha256(steps.fingerprint.encode()).hexdigest()
    return {
        "seed": run_seed(),
        "parameters": count_parameters(module),
        "flops_per_token": flops_per_token(network, text.context_length) if text else None,
        "device": device.type,
        "device_name": device_name(device),
        "precision": trainer.precision,
        "fast_paths": (fast := getattr(module, "fast_paths", None)) and fast.as_recorded(),
        "threads": torch.get_num_threads(),
        "processes": trainer.world_size,
        "versions": {"python": platform.python_version()}
        | {library.__name__: str(library.__version__) for library in libraries},
        "git_commit": _git_commit(),
        "hashes": hashes | {"network_code": code_hash(module)},
        "config": settings,
        "data": asdict(text.card) if text else None,
    }


def _weights_hash(module: LightningModule) -> str:
    digest = hashlib.sha256()
    for _, weight in (getattr(module, "first_weights", None) or module.named_parameters)():
        digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def _split_hash(data: TextDataModule) -> str:
    """Of which text went to which part, whatever the tokenizer."""
    sources = [
        (
            data.text.split_seed if source.split == "documents" else source.split,
            [(amount.documents, amount.bytes) for amount in source.parts.values()],
        )
        for source in data.card.sources
    ]
    return hashlib.sha256(repr((data.corpus.text_sha256, sources)).encode()).hexdigest()


def _batches_hash(data: TextDataModule, windows_per_step: int) -> str:
    """Of the first steps' windows, however they are divided among batches and processes."""
    count, order = HASHED_STEPS * windows_per_step, data.phases(windows_per_step)
    inputs, _ = TrainingWindows(data.corpus, data.context_length, count, order)[0]
    return hashlib.sha256(inputs.astype("<i8").tobytes()).hexdigest()


def _git_commit() -> str | None:
    """Of this source if it is a checkout, else of the current folder. `-dirty` marks edits."""
    folder = files.ROOT if (files.ROOT / ".git").exists() else Path.cwd()
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
