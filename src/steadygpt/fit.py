"""Building a run from its settings, and training it. `steadygpt fit` comes here."""

from lightning.pytorch import Callback, Trainer, seed_everything

from steadygpt.engine.building import build_data, build_module
from steadygpt.engine.callbacks.averaging import WeightAverage
from steadygpt.engine.callbacks.checkpoints import LastCheckpoint, TopK
from steadygpt.engine.callbacks.layers import LayerSizes
from steadygpt.engine.callbacks.recovery import Recovery
from steadygpt.engine.callbacks.samples import TextSamples
from steadygpt.engine.callbacks.stopping import ResumableEarlyStopping
from steadygpt.engine.run import Run
from steadygpt.engine.trainer import explaining_refusals, trainer_options
from steadygpt.plan.of_run import review_before_fit
from steadygpt.settings import Settings


def fit(run: Run) -> None:
    """Train a new run, or go on with the one whose checkpoint the settings name."""
    # This plans and checks the run, starts any other processes, and opens the run's folder:
    # lightning_logs/version_N, for TensorBoard, the checkpoints and run.json.
    with run.opened(review=review_before_fit):
        # Once, unless the run has finished already, or `recovery` goes back after a blow-up.
        while run.has_steps_left:
            with run.recovering():
                run.trainer.fit(run.module, run.data, ckpt_path=run.ckpt_path)


def build(settings: Settings) -> Run:
    """`validate`, `test`, `predict` and `review` begin here too."""
    seed_everything(settings.seed_everything, workers=True, verbose=False)
    data = build_data(settings)  # TextDataModule(**settings.data)
    trainer = build_trainer(settings)
    module = build_module(settings, data, trainer)  # GPTModule(vocab_size, ..., **settings.model)
    return Run(module, data, trainer, settings.start)


def build_trainer(settings: Settings) -> Trainer:
    """Any argument of the Trainer may be added here. It then holds over the `trainer.*` setting.

    A step is an optimizer update, and `val_check_interval` counts micro-batches. The last step is
    always validated.
    """
    options = trainer_options(
        settings,  # the rest of `trainer.*`, with the devices, the precision and atomic saving
        max_steps=settings.trainer["max_steps"],
        val_check_interval=settings.trainer["val_check_interval"],
        gradient_clip_val=settings.trainer["gradient_clip_val"],
        callbacks=[*settings.trainer["callbacks"], *build_callbacks(settings)],
    )
    with explaining_refusals():
        return Trainer(**options)


def build_callbacks(settings: Settings) -> list[Callback]:
    """The module and the run add those for exact resuming, clean stops and the run's record."""
    checkpoint, stopping, sample = settings.checkpoint, settings.early_stopping, settings.sample
    callbacks: list[Callback] = [
        # Lightning's EarlyStopping, whose patience may change on resuming.
        ResumableEarlyStopping(
            patience=stopping.patience,
            min_delta=stopping.min_delta,
            monitor=stopping.monitor,
            mode=stopping.mode,
        ),
        TextSamples(sample.prompt, sample.max_new_tokens, sample.temperature),
    ]
    if settings.start.saves_checkpoints:
        callbacks += [
            # Lightning's ModelCheckpoint, whose list of the best survives a resume.
            TopK(
                save_top_k=checkpoint.save_top_k,
                monitor=checkpoint.monitor,
                mode=checkpoint.mode,
                weights_only=checkpoint.weights_only,
            ),
            # last.ckpt: after each validation, at any stop, and on these intervals.
            LastCheckpoint(
                every_n_train_steps=checkpoint.every_n_train_steps,
                every_n_seconds=checkpoint.every_n_seconds,
            ),
        ]
    if settings.averaging.last:
        callbacks.append(WeightAverage(settings.averaging.last))
    if settings.recovery.enabled or settings.start.has_recovered:
        callbacks.append(Recovery(settings.recovery))
    if settings.layer_sizes.every_n_steps:
        callbacks.append(LayerSizes(settings.layer_sizes.every_n_steps))
    return callbacks
