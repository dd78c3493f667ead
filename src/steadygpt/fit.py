"""Building a run from its settings, and training it. `steadygpt fit` comes here."""

from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger

from steadygpt import seams
from steadygpt.runs.folder import RunFolder
from steadygpt.seams.callbacks import AddsCallbacks
from steadygpt.settings import Settings
from steadygpt.training.building import build_data, build_module
from steadygpt.training.checkpoints.description import Description
from steadygpt.training.checkpoints.keeping import LastCheckpoint, TopK
from steadygpt.training.logs.folder_guard import FolderGuard
from steadygpt.training.logs.plan import PlanPrinter
from steadygpt.training.logs.progress import Progress
from steadygpt.training.logs.recorder import Recorder
from steadygpt.training.logs.samples import TextSamples
from steadygpt.training.logs.step_logger import StepLogger
from steadygpt.training.logs.timekeeper import Timekeeper
from steadygpt.training.network.network_checks import NetworkChecks
from steadygpt.training.resume.optimizer_state import OptimizerState
from steadygpt.training.resume.steps import Steps
from steadygpt.training.run import Run
from steadygpt.training.scores.latest_and_best import Scores
from steadygpt.training.stopping import CleanStop, ResumableEarlyStopping
from steadygpt.training.trainer import explaining_refusals, trainer_options


def fit(run: Run) -> None:
    """Train a new run, or go on with the one whose checkpoint the settings name."""
    # This plans and checks the run, starts any other processes, and opens the run's folder:
    # lightning_logs/version_N, for TensorBoard, the checkpoints and run.json.
    with run.opened(build_logger):
        # Once, unless the run has finished already, or a callback goes back after a blow-up.
        while run.has_steps_left:
            with run.attempt():
                # The path is None for a new run, and last.ckpt under `--ckpt_path last`.
                run.trainer.fit(run.module, run.data, ckpt_path=run.ckpt_path)


def build(settings: Settings) -> Run:
    """Build the data, the Trainer and the module. `validate`, `test` and `review` do so too."""
    seed_everything(settings.seed_everything, workers=True, verbose=False)
    data = build_data(settings)  # TextDataModule(**settings.data)
    trainer = build_trainer(settings)
    module = build_module(settings, data, trainer)  # GPTModule(vocab_size, ..., **settings.model)
    return Run(module, data, trainer, settings.start)


def build_trainer(settings: Settings) -> Trainer:
    """Build the Trainer. Any argument that you add to `trainer_options` holds over `trainer.*`.

    A step is an optimizer update, and `val_check_interval` counts micro-batches. The last step is
    always validated. The Trainer gets `build_logger`'s logger once the run has a folder.
    """
    options = trainer_options(
        settings,  # the rest of `trainer.*`, with the devices, the precision and atomic saving
        max_steps=settings.trainer["max_steps"],
        val_check_interval=settings.trainer["val_check_interval"],
        gradient_clip_val=settings.trainer["gradient_clip_val"],
        callbacks=build_callbacks(settings),
    )
    with explaining_refusals():
        return Trainer(**options)


def build_logger(folder: RunFolder) -> TensorBoardLogger:
    """Log to the run's own folder, so that a resumed run continues its curves."""
    # A ModelCheckpoint saves under this path, and forgets its best files if it is spelt otherwise.
    path = folder.path.resolve()
    return TensorBoardLogger(
        save_dir=path.parent,
        name="",
        version=path.name,
        default_hp_metric=False,
    )


def build_callbacks(settings: Settings) -> list[Callback]:
    """List every callback of a run, in the order in which Lightning calls them.

    `trainer_options` leaves out those that are switched off, or that need a run's folder where the
    command keeps none.
    """
    checkpoint = settings.checkpoint
    stopping = settings.early_stopping
    sample = settings.sample
    return [
        FolderGuard(),  # stops a run whose folder has been moved, before another writes there
        Timekeeper(),  # timing.json. It comes early, so that the others' work counts as theirs
        Steps(),  # exact resuming: a step's batches and random draws follow from its number
        NetworkChecks(),  # refuses a network or a batch that shows the model its targets
        StepLogger(),  # logs `lr` and the speed, and stops at a loss that is not finite
        Scores(),  # keeps the scores of the latest validation and of the best
        # Lightning's EarlyStopping, whose patience may change on resuming.
        ResumableEarlyStopping(
            patience=stopping.patience,
            min_delta=stopping.min_delta,
            monitor=stopping.monitor,
            mode=stopping.mode,
        ),
        TextSamples(sample.prompt, sample.max_new_tokens, sample.temperature),
        CleanStop(settings.start.max_seconds),  # on Ctrl-C or SIGTERM: ends the step, and saves
        PlanPrinter(),
        *settings.trainer["callbacks"],  # yours
        *optional_callbacks(settings),
        *callbacks_of_addons(settings),
        Progress(),
        # From here on they save, so a checkpoint holds what the others have made of its step.
        OptimizerState(),  # resumes the optimizer exactly, while a changed rate still applies
        Description(),  # puts the architecture and the tokenizer into each checkpoint
        # Lightning's ModelCheckpoint, whose list of the best survives a resume.
        TopK(
            save_top_k=checkpoint.save_top_k,
            monitor=checkpoint.monitor,
            mode=checkpoint.mode,
            weights_only=checkpoint.weights_only,
        ),
        # last.ckpt: after each validation, at any stop, and on these intervals. ModelCheckpoint's
        # own `save_last` would write it only together with one of the best.
        LastCheckpoint(
            every_n_train_steps=checkpoint.every_n_train_steps,
            every_n_seconds=checkpoint.every_n_seconds,
        ),
        Recorder(),  # run.json. It comes last, so that it names no file that is not there yet
    ]


def optional_callbacks(settings: Settings) -> list[Callback]:
    """List the callbacks that a setting asks for. A default run neither has nor loads them."""
    start = settings.start
    callbacks: list[Callback] = []
    # A metric that the user names may never be logged, so check for it early.
    monitors = {settings.checkpoint.monitor, settings.early_stopping.monitor}
    if start.keeps_a_run and monitors != {"val_loss"}:
        from steadygpt.training.scores.monitor_check import MonitorCheck

        callbacks.append(MonitorCheck())
    # Under fp16, the loss scaler skips each step whose gradients have overflowed.
    if start.may_scale_loss:
        from steadygpt.training.devices.skipped_steps import SkippedSteps

        callbacks.append(SkippedSteps())
    if settings.averaging.last:
        from steadygpt.training.checkpoints.averaging import WeightAverage

        callbacks.append(WeightAverage(settings.averaging.last))
    if settings.layer_sizes.every_n_steps:
        from steadygpt.training.logs.layers import LayerSizes

        callbacks.append(LayerSizes(settings.layer_sizes.every_n_steps))
    return callbacks


def callbacks_of_addons(settings: Settings) -> list[Callback]:
    """List the callbacks that the folders in `addons/` ask for, by the order of their names."""
    callbacks: list[Callback] = []
    for addon in seams.addons_with(AddsCallbacks):
        callbacks += addon.callbacks(settings)
    return callbacks
