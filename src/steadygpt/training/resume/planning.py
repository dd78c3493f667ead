"""Planning a run's steps from its loader, its Trainer and any checkpoint that it resumes."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)

from steadygpt.errors import UserError
from steadygpt.seams.examples import example_kind
from steadygpt.seams.shipped_examples import MODULE_WITH_SIDES, sides_taken_by
from steadygpt.training import loop
from steadygpt.training.callbacks import find
from steadygpt.training.resume.length import RunLength, plan_length
from steadygpt.training.resume.streams import Stream, stream_of
from steadygpt.training.state import state_of
from steadygpt.training.text.on_disk import TextOnDisk, text_of


def plan_steps(trainer: Trainer, module: LightningModule, loader: Any) -> RunLength:
    """Work out the number and the sizes of the run's steps, and note them in the run's state."""
    _require_resumable(trainer, module)
    state = state_of(trainer)
    stream = stream_of(loader, trainer)
    state.stream = stream
    text = text_of(trainer)
    if text:
        _require_suited_to_text(text, module, stream)

    windows_per_step = _required_step_size(trainer, stream)
    length = plan_length(trainer, stream.windows, stream.batch_size, windows_per_step)
    # A resumed run keeps the changes that callbacks have made to the size of its steps.
    length = replace(length, sizes=tuple(state.resumed.get("step_sizes", ())))
    length = _with_scheduled_accumulation(length, trainer)
    state.planned = length

    stored_schedule = state.resumed.get("schedule") or {}
    state.horizon = stored_schedule.get("horizon") or length.steps
    state.tokens_per_window = _tokens_per_window(text, module)
    return length


def _require_resumable(trainer: Trainer, module: LightningModule) -> None:
    """Refuse the features of Lightning with which a run could not be resumed."""
    if not module.automatic_optimization:
        raise UserError(
            "Manual optimization hides where a step ends, so the run could not be resumed. "
            "Leave automatic_optimization on, and give one optimizer several parameter groups."
        )
    state = state_of(trainer)
    # Only a run with command-line settings, a run folder or our checkpoint must be resumable.
    is_stored_run = bool(state.settings or state.folder or state.resumed)
    if is_stored_run and find(trainer, StochasticWeightAveraging) is not None:
        raise UserError(
            "StochasticWeightAveraging replaces the scheduler in mid-run and averages after the "
            "last checkpoint, so the run could neither resume nor keep the average. Leave it out, "
            "and average the last quarter of the steps with --averaging.last 0.25."
        )


def _require_suited_to_text(text: TextOnDisk, module: LightningModule, stream: Stream) -> None:
    """Refuse a module or a loader that does not fit the data of a `TextDataModule`."""
    if text.card.example_sides != sides_taken_by(module):
        raise example_kind(MODULE_WITH_SIDES).refusal_of_module(text.card, module)
    # Only our sampler can change the weights of a mixture's sources during the run.
    if text.weight_changes and not stream.has_weight_changes:
        raise UserError(
            "data.weight_changes needs a training loader whose sampler is a StepSampler of the "
            "text's windows. Use one, or leave the setting out."
        )


def _with_scheduled_accumulation(length: RunLength, trainer: Trainer) -> RunLength:
    """Add the changes that a `GradientAccumulationScheduler` makes, each at its epoch's step."""
    scheduler = find(trainer, GradientAccumulationScheduler)
    if not scheduler:
        return length
    for epoch, accumulation in sorted(scheduler.scheduling.items()):
        epochs_first_step = length.steps_for(epoch * length.windows_per_epoch)
        # A resumed run has taken the changes before its checkpoint from that checkpoint.
        if epochs_first_step >= state_of(trainer).resumed_step:
            length = length.with_accumulation(epochs_first_step, accumulation)
    return length


def _tokens_per_window(text: TextOnDisk | None, module: LightningModule) -> float:
    """Return the mean number of tokens in a training sequence, or 1 if nothing tells it.

    Counts of tokens, and the speed in tokens per second, are worked out from this.
    """
    if not text:
        return getattr(module.hparams, "context_length", 1)
    # A window of running text is full. A window with an example, like a chat, may be shorter.
    examples = text.corpus.example_windows("train", text.context_length)
    return examples.mean_tokens if examples else text.context_length


def _required_step_size(trainer: Trainer, stream: Stream) -> int | None:
    """Return the windows that a step must have over all processes, if anything fixes that."""
    text = text_of(trainer)
    global_batch_size = text.settings.global_batch_size if text else None
    accumulation = loop.stated_limits(trainer).accumulate_grad_batches
    if find(trainer, GradientAccumulationScheduler):
        if global_batch_size or accumulation != 1:
            raise UserError(
                "GradientAccumulationScheduler decides the accumulation. Set "
                "trainer.accumulate_grad_batches to 1, and data.global_batch_size to null."
            )
        return None

    smallest_batch = 1 if stream.takes_any_batch_size else stream.batch_size
    smallest_step = trainer.world_size * smallest_batch  # any step is a multiple of this
    if not global_batch_size:
        windows_per_process = stream.batch_size * accumulation
        return _resumed_step_size(trainer, windows_per_process, smallest_step)
    if accumulation != 1:
        raise UserError(
            "data.global_batch_size decides the accumulation. "
            "Set trainer.accumulate_grad_batches to 1, or data.global_batch_size to null."
        )
    # If the batch size is free, `divide_step` later checks that the processes can share the step.
    if global_batch_size % smallest_step and not stream.takes_any_batch_size:
        raise UserError(
            f"data.global_batch_size is {global_batch_size}, and your loader's batches come in "
            f"multiples of {smallest_step}. Set it to one of those."
        )
    return global_batch_size


def _resumed_step_size(
    trainer: Trainer, windows_per_process: int, smallest_step: int
) -> int | None:
    """Return the checkpoint's sequences per step, if the run is resumed and can keep that.

    Keeping the size lets a run from 4 GPUs resume on 2, with twice the accumulation.
    """
    resumed = state_of(trainer).resumed  # empty for a new run
    has_same_batch_settings = windows_per_process == resumed.get("windows_per_process")
    was_resized_by_callback = bool(resumed.get("step_sizes"))
    if not has_same_batch_settings or was_resized_by_callback:
        return None
    windows_per_step = resumed["windows_per_step"]
    return windows_per_step if windows_per_step % smallest_step == 0 else None
