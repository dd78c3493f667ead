"""The one place that runs a run: plan it, join the processes, open its folder, and train."""

import gc
import logging
import math
import os
import time
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from steadygpt.datamodule import TextDataModule, text_of
from steadygpt.engine import distributed, resuming, summary
from steadygpt.engine.callbacks import need, overrides
from steadygpt.engine.callbacks.averaging import WeightAverage
from steadygpt.engine.callbacks.layers import LayerSizes
from steadygpt.engine.callbacks.pace import Pace
from steadygpt.engine.callbacks.recorder import Recorder, Timekeeper, facts_of
from steadygpt.engine.callbacks.recovery import Recovery
from steadygpt.engine.callbacks.source_scores import by_source
from steadygpt.engine.callbacks.steps import Steps
from steadygpt.engine.callbacks.stopping import CleanStop, ResumableEarlyStopping
from steadygpt.engine.callbacks.tensorboard import (
    TextSamples,
    date_event_files_before_now,
    keep_loggers_inside,
    run_logger,
)
from steadygpt.engine.distributed.launching import joined, require_agreement
from steadygpt.engine.failures import explaining_failures
from steadygpt.engine.guarantees import CheckpointSettings, add_callbacks, folder_callbacks
from steadygpt.engine.network import materialize, wants_compiling
from steadygpt.engine.saving import require_room, store_of
from steadygpt.errors import Diverged, Interrupted, RunError, UserError, agreed
from steadygpt.module import GPTModule
from steadygpt.optim import trained_parameters
from steadygpt.plan.budget import ENDING_SECONDS, BudgetPlan
from steadygpt.plan.plan import Finding
from steadygpt.plan.planning import review_before_fit
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import RunResult
from steadygpt.runs.settings import OF_ONE_LAUNCH, Change, flatten
from steadygpt.support import display
from steadygpt.support.files import write_text
from steadygpt.support.places import Place, is_copy

# Each machine may have its own place for these. The tokens are compared instead.
_OF_ONE_MACHINE = ("data.path", "data.val_path", "data.tokenizer", "model.init_from")
_SHARED_DISK_DELAY_SECONDS = 60  # a network filesystem may take this long to show a new file

log = logging.getLogger(__name__)


@dataclass
class Run:
    model: LightningModule
    datamodule: LightningDataModule
    trainer: Trainer
    settings: dict[str, Any]  # as `config.yaml` has them
    keep: CheckpointSettings | None  # None saves nothing
    early_stopping: ResumableEarlyStopping
    averaging: WeightAverage
    sample: TextSamples
    recovery: Recovery
    precision: str
    device: torch.device | None  # a review may be for hardware that is not here
    checkpoint: Checkpoint | None = None  # the one that is resumed
    changes: list[Change] = field(default_factory=list)  # to the settings since then
    is_branch: bool = False
    max_seconds: float | None = None
    layer_sizes: LayerSizes = field(default_factory=LayerSizes)
    budget: BudgetPlan | None = None
    request: dict[str, Any] = field(default_factory=dict)  # for `--auto_resume`
    challenges: list[Finding] = field(default_factory=list)
    result: RunResult | None = None  # in the first process, once it has ended

    def __post_init__(self) -> None:
        # As `trainer.fit` will, so that the run can be planned and checked before it begins.
        self.model.trainer = self.datamodule.trainer = self.trainer
        self.trainer.datamodule = self.datamodule  # type: ignore[attr-defined]
        add_callbacks(self.trainer)

    @property
    def steps(self) -> Steps:
        return need(self.trainer, Steps)

    @property
    def root(self) -> Path:
        return Place(self.settings["trainer"]["default_root_dir"] or ".").path()

    @property
    def _is_remote(self) -> bool:
        return is_copy(self.root) or bool(self.checkpoint and is_copy(self.checkpoint.path))

    def fit(self) -> None:
        """Until the folder is opened, a mistake leaves nothing behind."""
        trainer, stop = self.trainer, CleanStop(self.max_seconds)
        # Our text is safe to prepare in any number of processes, so its mistakes show at once.
        is_text = type(self.datamodule) is TextDataModule
        if is_text:
            _plan(self)
        with joined(trainer, transfers=self._is_remote), ExitStack() as stack:
            with explaining_failures(None):
                if not is_text:
                    prepare_data(self.datamodule, trainer)
                    _plan(self)
                if isinstance(self.model, GPTModule) and not hasattr(trainer.strategy, "shard"):
                    materialize(self.model)
                require_agreement(self._facts_to_share())
                if trainer.fast_dev_run:  # type: ignore[attr-defined]
                    trainer.fit(self.model, self.datamodule)
                    print("The trial run passed. With trainer.fast_dev_run, nothing is saved.")
                    self.result = RunResult(None, "finished", trainer.global_step)
                    return
                stack.enter_context(stop.taking_signals())
                folder = distributed.from_first(
                    lambda: self._open_folder(stack, stop), is_slow=True
                )
            if folder:
                with explaining_failures(folder):
                    _require_shared(folder)
                    self._train(folder, stop)

    def _facts_to_share(self) -> dict[str, Any]:
        settings, text = flatten(self.settings), text_of(self.trainer)
        return {
            "the step to resume from": self.checkpoint.step if self.checkpoint else None,
            **{k: v for k, v in settings.items() if k not in OF_ONE_LAUNCH + _OF_ONE_MACHINE},
            "the tokens' hash": text and text.card.tokens_sha256[:12],
            "the run's length": self.steps.length,
        }

    def _open_folder(self, stack: ExitStack, stop: CleanStop) -> RunFolder | None:
        """Locked until `stack` closes. None if the run has nothing left to train."""
        checkpoint, length = None if self.is_branch else self.checkpoint, self.steps.length
        folder = RunFolder.holding(checkpoint.path) if checkpoint else None
        if folder:
            stack.enter_context(folder.writing(lambda: stop.signal_number))
            stated = self.settings["trainer"]["default_root_dir"]
            if stated and not folder.path.resolve().is_relative_to(self.root.resolve()):
                log.warning(
                    "A run resumes in its own folder, so trainer.default_root_dir has no effect. "
                    "To go on in a new run in %s, add --branch.",
                    display.short(self.root),
                )
        limits = length.steps, self.early_stopping.patience
        if checkpoint and (ended := resuming.ending_of(checkpoint, folder, *limits, self._facts)):
            for change in self.changes:
                print(display.printable(f"Not applied, since nothing was trained: {change}"))
            self.result = RunResult.of(folder.path if folder else None, ended)
            return None
        if self.keep:
            held = resuming.reusable_bytes(folder, checkpoint) if folder and checkpoint else 0
            files = length.checkpoint_files(self.keep.save_top_k)
            files = 1 + math.ceil((files - 1) / 3) if self.keep.weights_only else files
            files += self.recovery.enabled
            require_room(
                folder.path if folder else self.root, self._checkpoint_bytes(), files, held
            )
        is_new = folder is None
        if folder is None:
            folder = RunFolder.create(self.root)
            stack.enter_context(folder.writing(lambda: stop.signal_number))
        with explaining_failures(folder):
            if checkpoint:
                resuming.rewind(folder, checkpoint, is_new)
            _write_config(folder, self.settings)
        return folder

    def _facts(self) -> dict[str, Any]:
        """For a run that has ended and has lost its `run.json`."""
        assert self.checkpoint is not None
        saved, facts = self.checkpoint.ours, facts_of(self.trainer, self.model, self.settings)
        facts["hashes"]["initial_weights"] = saved.get("initial_weights_sha256")
        tokens = saved["windows_per_step"] * self.model.hparams.get("context_length", 1)
        events = saved.get("recovery", {}).get("events", [])
        if text := text_of(self.trainer):
            facts["val_by_source"] = by_source(text.card, saved["best"])
        return facts | {"tokens_per_step": tokens, "parent": saved.get("parent"), "events": events}

    def _checkpoint_bytes(self) -> int:
        """At most: the weights, two moments and perhaps an average for each, and the tokenizer."""
        weights, trained = (
            sum(parameter.numel() * parameter.element_size() for parameter in parameters)
            for parameters in (self.model.parameters(), trained_parameters(self.model).values())
        )
        text = text_of(self.trainer)
        tokenizer = len(text.corpus.tokenizer.definition.encode()) if text else 0
        return weights + (2 + bool(self.averaging.last)) * trained + tokenizer + 100_000

    def _train(self, folder: RunFolder, stop: CleanStop) -> None:
        trainer = self.trainer
        has_logger = self.settings["trainer"]["logger"] is not False and not trainer.barebones
        if has_logger:
            keep_loggers_inside(folder, trainer.loggers)
            trainer.loggers = [run_logger(folder), *trainer.loggers]
        add_callbacks(
            trainer,
            *(stop, self.averaging, self.early_stopping, self.sample),
            *folder_callbacks(folder, self.keep, self.settings),
            summary.PlanPrinter(self, folder),
            *[self.layer_sizes] * bool(self.layer_sizes.every_n_steps),
        )
        if self.checkpoint and self.is_branch:
            add_callbacks(trainer, resuming.Branch(self.checkpoint))
        if self.recovery.enabled or (self.checkpoint and "recovery" in self.checkpoint.ours):
            self.recovery.folder = folder
            add_callbacks(trainer, self.recovery)
        if (plan := self.budget) and plan.is_paced and plan.budget.seconds:
            limits = plan.budget.seconds - ENDING_SECONDS, plan.validation_seconds
            record = partial(self._change_settings, folder)
            add_callbacks(trainer, Pace(*limits, plan.recipe.most_steps, record))
        if self.keep:
            store = store_of(trainer.strategy)
            store.background, store.sharded = self.keep.background, self.keep.sharded
        recorder, timekeeper = need(trainer, Recorder), need(trainer, Timekeeper)
        recorder.request = self.request
        try:
            self._fit_and_recover(folder)
            sample = self.sample.write(self.model)  # in every process: under FSDP each has a part
            if trainer.is_global_zero:
                summary.print_summary(self, folder, recorder.record, sample)
        except Interrupted as interruption:
            summary.print_interruption(self, folder, interruption)
            raise
        finally:
            timekeeper.write()
            if recorder.record:
                self.result = RunResult.of(folder.path, recorder.record)

    def _change_settings(self, folder: RunFolder, changed: dict[str, Any]) -> None:
        for key, value in changed.items():
            group, _, name = key.partition(".")
            self.settings[group][name] = value
        if self.trainer.is_global_zero:
            _write_config(folder, self.settings)

    def _fit_and_recover(self, folder: RunFolder) -> None:
        """Going back is resuming, so it gives the same bits as a kill at that moment would."""
        trainer, checkpoint = self.trainer, self.checkpoint
        while True:
            try:
                return trainer.fit(
                    self.model, self.datamodule, ckpt_path=checkpoint.path if checkpoint else None
                )
            except Diverged as blow_up:
                if not self.recovery.enabled:
                    raise
                try:
                    checkpoint = self.recovery.go_back(trainer, blow_up)
                except RunError as error:
                    need(trainer, Recorder).on_gave_up(trainer, error)
                    raise
            gc.collect()  # the old DDP wrapper must let go of the weights
            self.steps.take_up(trainer, self.model, checkpoint)
            if trainer.is_global_zero:
                date_event_files_before_now(folder)


def _plan(run: Run) -> None:
    """Raise whatever `trainer.fit` would, while there is no run folder to leave behind."""
    model, data, trainer, steps = run.model, run.datamodule, run.trainer, run.steps
    if run.checkpoint:
        steps.restated = {change.key.partition(".")[2] for change in run.changes}
        steps.take_up(trainer, model, run.checkpoint)
    data.setup("fit")
    steps.plan(trainer, data.train_dataloader(), model)
    if run.checkpoint:
        steps.refuse_other_data(trainer, run.checkpoint.path)
        if run.is_branch:
            resuming.check_branch(run.checkpoint, steps.length.steps)
    is_ours = store_of(trainer.strategy) is trainer.strategy.checkpoint_io
    if run.keep and not is_ours and (run.keep.sharded or run.keep.background is True):
        raise UserError(
            "checkpoint.sharded and checkpoint.background need steadygpt's own CheckpointIO. "
            "Leave them out, or take yours out of trainer.plugins."
        )
    if run.recovery.enabled and not run.keep:
        raise UserError("recovery needs checkpoints. Leave trainer.enable_checkpointing on.")
    if isinstance(model, GPTModule):
        if not overrides(model, "configure_optimizers"):
            model.plan_schedule(steps.length.steps, steps.horizon)
        wants_compiling(model)
        if isinstance(data, TextDataModule):
            run.challenges = review_before_fit(run)
    run.sample.prompt_for(model)


def prepare_data(data: LightningDataModule, trainer: Trainer) -> None:
    """By Lightning's rule: once on each machine, or once in all."""
    if trainer.local_rank == 0 and (data.prepare_data_per_node or trainer.node_rank == 0):
        data.prepare_data()
    trainer.strategy.barrier()


def _write_config(folder: RunFolder, stated: dict[str, Any]) -> None:
    settings = deepcopy(stated)
    settings["trainer"]["max_time"] = None  # it was for this launch, and must not end the next
    write_text(folder.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def _require_shared(folder: RunFolder) -> None:
    """A machine that cannot see the folder could train, and could never resume."""
    deadline = time.monotonic() + _SHARED_DISK_DELAY_SECONDS
    while not folder.config.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
        with suppress(OSError):
            os.listdir(folder.path.parent)  # which makes NFS look again
    if distributed.in_any(not folder.config.exists()):
        setting = "STEADYGPT_CACHE" if is_copy(folder.path) else "trainer.default_root_dir"
        remedy = f"Set {setting} to a folder that they share."
        raise agreed(UserError(f"Not every machine can see {folder.path}. {remedy}"))
