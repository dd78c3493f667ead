"""The one place that runs a run: plan it, join the processes, open its folder, and train."""

import gc
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from steadygpt import seams
from steadygpt.errors import Diverged, Interrupted, RunError, UserError, agreed
from steadygpt.runs.finding import parent_of
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.kept_code import core_edit
from steadygpt.runs.record import RunResult
from steadygpt.runs.saved_settings import without_secrets
from steadygpt.runs.settings import OF_ONE_LAUNCH, flatten
from steadygpt.seams.callbacks import Closing, GoesBack, Row, SeesEndedRun, SeesEnding, SeesPlan
from steadygpt.seams.storage import storage_for
from steadygpt.support import display
from steadygpt.support.places import Place, is_copy
from steadygpt.training import distributed
from steadygpt.training.callbacks import callbacks_of, find, require
from steadygpt.training.checkpoints.averaging import WeightAverage
from steadygpt.training.checkpoints.keeping import LastCheckpoint, TopK
from steadygpt.training.checkpoints.saving import require_room, store_of
from steadygpt.training.distributed.launching import joined, require_agreement
from steadygpt.training.failures import explaining_failures
from steadygpt.training.logs import summary
from steadygpt.training.logs.recorder import (
    Recorder,
    facts_of,
    record_giving_up,
    recorded_by_callbacks,
)
from steadygpt.training.logs.samples import TextSamples
from steadygpt.training.logs.tensorboard import (
    date_event_files_before_now,
    keep_loggers_inside,
)
from steadygpt.training.logs.timekeeper import write_timing
from steadygpt.training.network.building import materialize, wants_compiling
from steadygpt.training.network.parameters import frozen_parameters, trained_parameters
from steadygpt.training.overrides import has_hook, is_gpt_module, overrides
from steadygpt.training.resume import resuming
from steadygpt.training.resume.planning import plan_steps, refuse_other_data, resume_from
from steadygpt.training.resume.steps import Steps
from steadygpt.training.scores.source_scores import by_source
from steadygpt.training.start import Start
from steadygpt.training.state import state_of
from steadygpt.training.stopping import CleanStop, ResumableEarlyStopping
from steadygpt.training.text.on_disk import text_of
from steadygpt.training.trainer import as_list

Kind = TypeVar("Kind")

# Each machine may have its own place for these. The tokens are compared instead.
_OF_ONE_MACHINE = (
    "data.path",
    "data.val_path",
    "data.test_path",
    "data.tokenizer",
    "model.init_from",
)
_SHARED_DISK_DELAY_SECONDS = 60  # a network filesystem may take this long to show a new file

log = logging.getLogger(__name__)


class Run:
    def __init__(self, module: Any, data: Any, trainer: Trainer, start: Start) -> None:
        self.module, self.data, self.trainer, self.start = module, data, trainer, start
        self.settings = without_secrets(start.stored)  # now that it has downloaded what they name
        self.checkpoint = start.checkpoint  # from which the next `trainer.fit` goes on
        self.has_steps_left = False
        self.rows_of_addons: list[Row] = []  # in the printed plan
        self.result: RunResult | None = None  # in the first process, once it has ended
        state = self.state = state_of(trainer)
        state.settings, state.request = self.settings, start.request
        state.changed = {change.key.partition(".")[2] for change in start.changes}
        # As `trainer.fit` will, so that the run can be planned and checked before it begins.
        module.trainer = data.trainer = trainer
        trainer.datamodule = data  # type: ignore[attr-defined]

    def callback(self, kind: type[Kind]) -> Kind | None:
        return find(self.trainer, kind)

    @property
    def ckpt_path(self) -> Path | None:
        return self.checkpoint.path if self.checkpoint else None

    @property
    def root(self) -> Path:
        return Place(self.settings["trainer"]["default_root_dir"] or ".").path()

    @property
    def checkpoints_kept(self) -> int:
        """The most at any one time."""
        length, best = self.state.length, self.callback(ModelCheckpoint)
        files = length.checkpoint_files(best.save_top_k if best else 0)
        return files if self.callback(LastCheckpoint) else files - 1

    # Before training

    @contextmanager
    def opened(self, build_logger: Callable[[RunFolder], Logger]) -> Iterator[None]:
        """Plan the run, and hold its folder. Until that is opened, a mistake leaves nothing."""
        trainer = self.trainer
        stop = self.callback(CleanStop)
        folder = None
        is_remote = any(storage_for(path) for path in (self.root, self.ckpt_path) if path)
        # Our text is safe to prepare in any number of processes, so its mistakes show at once.
        prepares_itself = has_hook(self.data, "prepare_data") or overrides(self.data, "setup")
        is_text = bool(text_of(trainer)) and not prepares_itself
        require(trainer, Steps).is_planned_ahead = is_text
        if is_text:
            self._plan()
        with joined(trainer, transfers=is_remote), ExitStack() as stack:
            with explaining_failures(None):
                if not is_text:
                    prepare_data(self.data, trainer)
                    self._plan()
                if is_gpt_module(self.module) and not hasattr(trainer.strategy, "shard"):
                    materialize(self.module)
                require_agreement(self._facts_to_share())
                if not trainer.fast_dev_run:  # type: ignore[attr-defined]
                    if stop:
                        stack.enter_context(stop.taking_signals())
                    open_folder = partial(self._open_folder, stack)
                    folder = distributed.from_first(open_folder, is_slow=True)
            if folder:
                stack.enter_context(self._training_in(folder, build_logger))
            elif trainer.fast_dev_run:  # type: ignore[attr-defined]
                stack.enter_context(self._trying())
            yield

    def _plan(self) -> None:
        """Raise whatever `trainer.fit` would, while there is no run folder to leave behind."""
        module, trainer, checkpoint = self.module, self.trainer, self.checkpoint
        if checkpoint:
            resume_from(trainer, module, checkpoint)
        self.data.setup("fit")
        length = plan_steps(trainer, module, self.data.train_dataloader())
        if checkpoint:
            refuse_other_data(trainer, checkpoint.path)
            if self.start.is_branch:
                resuming.check_branch(checkpoint, length.steps)
                require(trainer, Steps).branch_of = parent_of(checkpoint)
        if is_gpt_module(module):
            if not overrides(module, "configure_optimizers"):
                module.plan_schedule(length.steps, self.state.horizon)
            wants_compiling(module)
        for addon in seams.addons_with(SeesPlan):
            self.rows_of_addons += addon.on_planned(self)
        if samples := self.callback(TextSamples):
            samples.prompt_for(module)

    def _facts_to_share(self) -> dict[str, Any]:
        settings, text = flatten(self.settings), text_of(self.trainer)
        return {
            "the step to resume from": self.checkpoint.step if self.checkpoint else None,
            **{k: v for k, v in settings.items() if k not in OF_ONE_LAUNCH + _OF_ONE_MACHINE},
            "the tokens' hash": text and text.card.tokens_sha256[:12],
            "the run's length": self.state.length,
        }

    def _signal_received(self) -> int | None:
        stop = self.callback(CleanStop)
        return stop.signal_number if stop else None

    def _open_folder(self, stack: ExitStack) -> RunFolder | None:
        """Locked until `stack` closes. None if the run has nothing left to train."""
        checkpoint, length = None if self.start.is_branch else self.checkpoint, self.state.length
        folder = RunFolder.holding(checkpoint.path) if checkpoint else None
        if folder:
            stack.enter_context(folder.writing(self._signal_received))
            if notice := core_edit(folder):
                log.warning(notice)
            stated = self.settings["trainer"]["default_root_dir"]
            if stated and not folder.path.resolve().is_relative_to(self.root.resolve()):
                log.warning(
                    "A run resumes in its own folder, so trainer.default_root_dir has no effect. "
                    "To go on in a new run in %s, add --branch.",
                    display.short(self.root),
                )
        stopping = self.callback(ResumableEarlyStopping)
        limits = length.steps, stopping.patience if stopping else math.inf
        if checkpoint and (ended := resuming.ending_of(checkpoint, folder, *limits, self._facts)):
            for change in self.start.changes:
                print(display.printable(f"Not applied, since nothing was trained: {change}"))
            if self.start.request.get("name") != checkpoint.ours.get("request", {}).get("name"):
                print("Not applied, since nothing was trained: --name")
            if folder and not self.start.changes:
                for addon in seams.addons_with(SeesEndedRun):
                    addon.on_found_ended(self, folder, ended["step"])
            self.result = RunResult.of(folder.path if folder else None, ended)
            return None
        if files := self.checkpoints_kept:
            held = resuming.reusable_bytes(folder, checkpoint) if folder and checkpoint else 0
            if (best := self.callback(TopK)) and best.weights_only:
                files = 1 + math.ceil((files - 1) / 3)
            files += bool(self.callback(GoesBack))
            if not folder:  # a new run stores any frozen weights once
                held = -sum(each.nbytes for each in set(frozen_parameters(self.module).values()))
            require_room(
                folder.path if folder else self.root, self._checkpoint_bytes(), files, held
            )
        is_new = folder is None
        if folder is None:
            folder = RunFolder.create(self.root)
            stack.enter_context(folder.writing(self._signal_received))
        with explaining_failures(folder):
            if checkpoint:
                resuming.rewind(folder, checkpoint, is_new)
            if not folder.config.exists():  # else once the checkpoint has accepted this launch
                folder.write_config(self.settings)
        return folder

    def _facts(self) -> dict[str, Any]:
        """For a run that has ended and has lost its `run.json`."""
        assert self.checkpoint is not None
        saved, facts = self.checkpoint.ours, facts_of(self.trainer, self.module, self.settings)
        facts["hashes"]["initial_weights"] = saved.get("initial_weights_sha256")
        events = recorded_by_callbacks(self.trainer)["events"]
        if text := text_of(self.trainer):
            facts["val_by_source"] = by_source(text.card, saved["best"])
        facts |= self.state.sizes_until(self.checkpoint.step)
        return facts | {"parent": saved.get("parent"), "events": events}

    def _checkpoint_bytes(self) -> int:
        """At most: each trained weight with two moments and any average, and the tokenizer."""
        trained = sum(each.nbytes for each in trained_parameters(self.module).values())
        text = text_of(self.trainer)
        tokenizer = len(text.corpus.tokenizer.definition.encode()) if text else 0
        return (3 + bool(self.callback(WeightAverage))) * trained + tokenizer + 100_000

    # Training

    @contextmanager
    def _trying(self) -> Iterator[None]:
        self.checkpoint = None
        self.has_steps_left = True
        require(self.trainer, Steps).is_planned_ahead = False
        self.state.resumed = {}
        with explaining_failures(None):
            yield
        print("The trial run passed. With trainer.fast_dev_run, nothing is saved.")
        self.result = RunResult(None, "finished", self.trainer.global_step)

    @contextmanager
    def _training_in(
        self, folder: RunFolder, build_logger: Callable[[RunFolder], Logger]
    ) -> Iterator[None]:
        trainer, state = self.trainer, self.state
        with explaining_failures(folder, self.checkpoint):
            _require_shared(folder)
            state.folder, self.has_steps_left = folder, True
            if self.settings["trainer"]["logger"] is not False and not trainer.barebones:
                keep_loggers_inside(folder, trainer.loggers)
                if trainer.is_global_zero:
                    date_event_files_before_now(folder)
                trainer.loggers = [*as_list(build_logger(folder)), *trainer.loggers]
            if trainer.barebones:
                callbacks_of(trainer).append(Recorder())
            recorder = require(trainer, Recorder)
            recorder.overridden = self.start.overridden
            if printer := self.callback(summary.PlanPrinter):
                printer.run = self
            try:
                yield
                self._conclude(folder)
            except Interrupted as interruption:
                summary.print_interruption(self, folder, interruption)
                raise
            finally:
                write_timing(trainer)
                if recorder.progress:
                    self.result = RunResult.of(folder.path, recorder.progress)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Going back is resuming, so it gives the same bits as a kill at that moment would."""
        trainer = self.trainer
        rescuer = self.callback(GoesBack)
        if self.checkpoint is not self.start.checkpoint and self.checkpoint and self.state.folder:
            gc.collect()  # the old DDP wrapper must let go of the weights
            resume_from(trainer, self.module, self.checkpoint)
            if trainer.is_global_zero:
                date_event_files_before_now(self.state.folder)
        try:
            yield
            self.has_steps_left = False
        except Diverged as blow_up:
            if not rescuer:
                raise
            try:
                self.checkpoint = rescuer.go_back(trainer, blow_up)
            except RunError as error:
                if error is not blow_up:
                    record_giving_up(trainer, error)
                raise

    # After training

    def _conclude(self, folder: RunFolder) -> None:
        """Write a sample, and print the closing lines. Every process takes part, as FSDP needs."""
        trainer = self.trainer
        self.module.to(trainer.strategy.root_device)  # Lightning's teardown has moved it to the CPU
        samples = self.callback(TextSamples)
        sample = samples.of_best(trainer, self.module) if samples else ""
        store_of(trainer.strategy).wait()  # for the last record, which waits for the last save
        closing = Closing()
        for addon in seams.addons_with(SeesEnding):
            addon.on_ended(self, folder, closing)
        if trainer.is_global_zero:
            summary.print_summary(self, folder, sample, closing)


def prepare_data(data: LightningDataModule, trainer: Trainer) -> None:
    """By Lightning's rule: once on each machine, or once in all."""
    if trainer.local_rank == 0 and (data.prepare_data_per_node or trainer.node_rank == 0):
        data.prepare_data()
    trainer.strategy.barrier()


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
