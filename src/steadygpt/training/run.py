"""The one place that runs a run: plan it, join the processes, open its folder, and train."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt import seams
from steadygpt.errors import Diverged, Interrupted, RunError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import RunResult
from steadygpt.runs.saved_settings import without_secrets
from steadygpt.seams.callbacks import Closing, GoesBack, Row, SeesEnding, SeesPlan
from steadygpt.seams.storage import storage_for
from steadygpt.support.places import Place
from steadygpt.training import distributed
from steadygpt.training.callbacks import callbacks_of, find, require
from steadygpt.training.checkpoints.keeping import LastCheckpoint
from steadygpt.training.checkpoints.saving import store_of
from steadygpt.training.failures import explaining_failures
from steadygpt.training.logs.closing import print_interruption, print_summary
from steadygpt.training.logs.plan import PlanPrinter
from steadygpt.training.logs.recorder import Recorder, record_giving_up
from steadygpt.training.logs.samples import TextSamples
from steadygpt.training.logs.tensorboard import date_event_files_before_now, keep_loggers_inside
from steadygpt.training.logs.timekeeper import write_timing
from steadygpt.training.network.building import materialize, wants_compiling
from steadygpt.training.opening import open_folder
from steadygpt.training.overrides import has_hook, is_gpt_module, overrides
from steadygpt.training.resume.planning import plan_steps
from steadygpt.training.resume.steps import Steps
from steadygpt.training.start import Start
from steadygpt.training.state import state_of
from steadygpt.training.stopping import CleanStop
from steadygpt.training.text.on_disk import text_of
from steadygpt.training.trainer import as_list

Kind = TypeVar("Kind")


class Run:
    """One launch of a run: its module, data and Trainer, and all that happens around `fit`."""

    def __init__(self, module: Any, data: Any, trainer: Trainer, start: Start) -> None:
        self.module = module
        self.data = data
        self.trainer = trainer
        self.start = start
        # The settings as `config.yaml` has them. URLs are downloaded by now, so drop their secrets.
        self.settings = without_secrets(start.stored)
        self.checkpoint = start.checkpoint  # from which the next `trainer.fit` goes on
        self.has_steps_left = False
        self.rows_of_addons: list[Row] = []  # in the printed plan
        self.result: RunResult | None = None  # in the first process, once it has ended

        self.state = state_of(trainer)  # which the callbacks share
        self.state.settings = self.settings
        self.state.request = start.request
        # The names of the changed settings, without their groups: `peak_lr` for `model.peak_lr`.
        self.state.changed = {change.key.partition(".")[2] for change in start.changes}

        # Link the three objects now, as `trainer.fit` does later, since planning needs the links.
        module.trainer = trainer
        data.trainer = trainer
        trainer.datamodule = data  # type: ignore[attr-defined]

    def callback(self, kind: type[Kind]) -> Kind | None:
        return find(self.trainer, kind)

    @property
    def ckpt_path(self) -> Path | None:
        return self.checkpoint.path if self.checkpoint else None

    @property
    def root(self) -> Path:
        """The folder in which `lightning_logs` lies."""
        return Place(self.settings["trainer"]["default_root_dir"] or ".").path()

    @property
    def checkpoints_kept(self) -> int:
        """The most checkpoints that the run has at any one time: the best ones, and the last."""
        top_k = self.callback(ModelCheckpoint)
        best_and_last = self.state.length.checkpoint_files(top_k.save_top_k if top_k else 0)
        saves_last = self.callback(LastCheckpoint) is not None
        return best_and_last if saves_last else best_and_last - 1

    # Before training

    @contextmanager
    def opened(self, build_logger: Callable[[RunFolder], Logger]) -> Iterator[None]:
        """Size the run's steps, connect its processes, and lock its folder while the block trains.

        The folder is opened last, so that a mistake in the settings leaves nothing behind.
        `build_logger` makes the run's own logger for that folder. If a resumed run has ended
        already, the block runs with `has_steps_left` false.
        """
        trainer = self.trainer
        is_remote = any(storage_for(path) for path in (self.root, self.ckpt_path) if path)
        is_trial = trainer.fast_dev_run  # type: ignore[attr-defined]

        # A plain `TextDataModule` can be prepared by all processes at once. So it is planned before
        # they are joined, and a mistake shows early. Other data waits until they are joined, since
        # only one process may call its `prepare_data`.
        prepares_itself = has_hook(self.data, "prepare_data") or overrides(self.data, "setup")
        is_planned_ahead = text_of(trainer) is not None and not prepares_itself
        require(trainer, Steps).is_planned_ahead = is_planned_ahead
        if is_planned_ahead:
            self._plan()

        with ExitStack() as held:
            if isinstance(trainer.strategy, ParallelStrategy):
                from steadygpt.training.distributed.launching import joined

                held.enter_context(joined(trainer, is_remote))
            with explaining_failures(None):
                if not is_planned_ahead:
                    _prepare_data(self.data, trainer)
                    self._plan()
                # A strategy that shards gives each process only its share of the first weights.
                if is_gpt_module(self.module) and not hasattr(trainer.strategy, "shard"):
                    materialize(self.module)
                if distributed.are_several():
                    from steadygpt.training.distributed.launching import require_agreement

                    require_agreement(self)
                folder = None if is_trial else self._open_folder(held)
            # With no folder and no trial, the resumed run has ended already.
            if folder:
                held.enter_context(self._training_in(folder, build_logger))
            elif is_trial:
                held.enter_context(self._trial_run())
            yield

    def _plan(self) -> None:
        """Work out the number and sizes of the steps, and raise what `trainer.fit` would later."""
        module = self.module
        trainer = self.trainer
        if self.checkpoint:
            from steadygpt.training.resume.taking_up import resume_from

            resume_from(trainer, module, self.checkpoint)
        self.data.setup("fit")
        length = plan_steps(trainer, module, self.data.train_dataloader())
        if self.checkpoint:
            from steadygpt.training.resume.taking_up import refuse_other_data

            refuse_other_data(trainer, self.checkpoint.path)
            if self.start.is_branch:
                from steadygpt.training.resume.reopening import plan_branch

                plan_branch(trainer, self.checkpoint)

        # The results below are discarded. Each call raises if its settings are wrong: those of the
        # schedule, of compiling, and of the samples' prompt.
        if is_gpt_module(module):
            if not overrides(module, "configure_optimizers"):
                module.plan_schedule(length.steps, self.state.horizon)
            wants_compiling(module)
        samples = self.callback(TextSamples)
        if samples:
            samples.prompt_for(module)

        for addon in seams.addons_with(SeesPlan):
            self.rows_of_addons += addon.on_planned(self)  # for the printed plan

    def _open_folder(self, held: ExitStack) -> RunFolder | None:
        """Have the first process open the folder, and give it to the others.

        Until `held` closes, the folder stays locked and stop signals are deferred, so that none
        cuts a write short. Return None if the resumed run has no steps left to train.
        """
        clean_stop = self.callback(CleanStop)
        if clean_stop:
            held.enter_context(clean_stop.taking_signals())
        return distributed.from_first(partial(open_folder, self, held), is_slow=True)

    # Training

    @contextmanager
    def _trial_run(self) -> Iterator[None]:
        """Let the block train under `trainer.fast_dev_run`: from the start, and with no folder."""
        self.checkpoint = None
        self.state.resumed = {}
        self.has_steps_left = True
        # The plan may rest on the checkpoint that was just dropped, so `Steps` must plan again.
        require(self.trainer, Steps).is_planned_ahead = False
        with explaining_failures(None):
            yield
        print("The trial run passed. With trainer.fast_dev_run, nothing is saved.")
        self.result = RunResult(None, "finished", self.trainer.global_step)

    @contextmanager
    def _training_in(
        self, folder: RunFolder, build_logger: Callable[[RunFolder], Logger]
    ) -> Iterator[None]:
        """Set up logging into the run's folder, let the block train, and report how it ended."""
        trainer = self.trainer
        with explaining_failures(folder, self.checkpoint):
            if distributed.are_several():
                from steadygpt.training.distributed.launching import require_shared

                require_shared(folder)
            self.state.folder = folder
            self.has_steps_left = True
            if self.settings["trainer"]["logger"] is not False and not trainer.barebones:
                keep_loggers_inside(folder, trainer.loggers)
                if trainer.is_global_zero:
                    date_event_files_before_now(folder)  # so TensorBoard reads the new file last
                trainer.loggers = [*as_list(build_logger(folder)), *trainer.loggers]
            # Lightning refuses to build a barebones Trainer with a `Recorder`, so it is added now.
            if trainer.barebones:
                callbacks_of(trainer).append(Recorder())
            recorder = require(trainer, Recorder)
            recorder.overridden = self.start.overridden
            plan_printer = self.callback(PlanPrinter)
            if plan_printer:
                plan_printer.run = self
            try:
                yield
                self._conclude(folder)
            except Interrupted as interruption:
                print_interruption(self, folder, interruption)
                raise
            finally:
                write_timing(trainer)
                if recorder.progress:
                    self.result = RunResult.of(folder.path, recorder.progress)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Let the block call `trainer.fit` once. The caller repeats this while `has_steps_left`.

        If the loss diverges, a `GoesBack` callback may choose an earlier checkpoint. The error is
        then swallowed, and the next attempt resumes from that checkpoint like any other resume.
        """
        trainer = self.trainer
        has_gone_back = self.checkpoint is not self.start.checkpoint  # set by the `except` below
        if has_gone_back and self.checkpoint and self.state.folder:
            from steadygpt.training.resume.taking_up import resume_from

            gc.collect()  # the old DDP wrapper must let go of the weights
            resume_from(trainer, self.module, self.checkpoint)
            if trainer.is_global_zero:
                date_event_files_before_now(self.state.folder)  # so TensorBoard reads new ones last
        try:
            yield
            self.has_steps_left = False
        except Diverged as blow_up:
            rescuer = self.callback(GoesBack)
            if not rescuer:
                raise
            try:
                self.checkpoint = rescuer.go_back(trainer, blow_up)
            except RunError as error:
                # The rescuer has given up. `run.json` has `blow_up` already, but not a new error.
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
        store_of(trainer.strategy).wait()  # for a background save, and `run.json` after it
        closing = Closing()  # collects the add-ons' lines for the summary
        for addon in seams.addons_with(SeesEnding):
            addon.on_ended(self, folder, closing)
        if trainer.is_global_zero:
            print_summary(self, folder, sample, closing)


def _prepare_data(data: LightningDataModule, trainer: Trainer) -> None:
    """Call the data's `prepare_data` by Lightning's rule: once on each machine, or once in all."""
    if trainer.local_rank == 0 and (data.prepare_data_per_node or trainer.node_rank == 0):
        data.prepare_data()
    trainer.strategy.barrier()
