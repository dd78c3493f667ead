"""Planning a run's steps from its loader, its Trainer and any checkpoint that it resumes."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)
from lightning.pytorch.utilities.parsing import lightning_hasattr, lightning_setattr

from steadygpt.errors import UserError
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.settings import cannot_resume
from steadygpt.seams.examples import example_kind
from steadygpt.seams.shipped import refuse_run_of_deleted_addon
from steadygpt.training import loop
from steadygpt.training.callbacks import callbacks_of, find
from steadygpt.training.resume.length import RunLength, plan_length
from steadygpt.training.resume.seeding import run_seed
from steadygpt.training.resume.streams import Stream, stream_of
from steadygpt.training.state import RunState, state_of
from steadygpt.training.text.on_disk import text_of

log = logging.getLogger(__name__)


def require_optimizer(checkpoint: Checkpoint) -> None:
    if not checkpoint.can_resume:
        raise cannot_resume("the checkpoint holds only weights.", checkpoint.path)


def resume_from(trainer: Trainer, module: LightningModule, checkpoint: Checkpoint) -> None:
    """Before planning. The run keeps its seed and what its finders found, and runs none again."""
    from steadygpt.runs.pruning import pruned_ending

    refuse_run_of_deleted_addon(checkpoint.ours)
    if not pruned_ending(checkpoint):  # such a run may have nothing left to train
        require_optimizer(checkpoint)
    state, saved = state_of(trainer), checkpoint.ours
    state.resumed, state.resumed_step = saved, checkpoint.step
    kept = [each for each in callbacks_of(trainer) if not isinstance(each, loop.FINDERS)]
    trainer.callbacks = kept  # type: ignore[attr-defined]
    for name, value in findings_kept(state).items():
        if isinstance(value, int | float) and lightning_hasattr(module, name):
            lightning_setattr(module, name, value)
    if (seed := saved.get("seed", run_seed())) != run_seed():
        log.info("The run goes on with its own seed, %d.", seed)
        seed_everything(seed, verbose=False)
    if text := text_of(trainer):
        text.resume_from(saved)
    # A change of the steps' size stretched the schedule, and no setting says so.
    if saved.get("step_sizes") and saved["schedule"] and "decay_steps" not in state.changed:
        stated = module.hparams["decay_changes"]
        module.hparams["decay_changes"] = stated or dict(saved["schedule"]["changes"]) or None


def findings_kept(state: RunState) -> dict[str, Any]:
    """Return what Lightning's finders set in the resumed run, but for what is now stated anew."""
    found = state.resumed.get("tuned", {})
    return {name: value for name, value in found.items() if name not in state.changed}


def plan_steps(trainer: Trainer, module: LightningModule, loader: Any) -> RunLength:
    if not module.automatic_optimization:
        raise UserError(
            "Manual optimization hides where a step ends, so the run could not be resumed. "
            "Leave automatic_optimization on, and give one optimizer several parameter groups."
        )
    state, text = state_of(trainer), text_of(trainer)
    is_kept = bool(state.settings or state.folder or state.resumed)
    if is_kept and find(trainer, StochasticWeightAveraging) is not None:
        raise UserError(
            "StochasticWeightAveraging replaces the scheduler in mid-run and averages after the "
            "last checkpoint, so the run could neither resume nor keep the average. Leave it out, "
            "and average the last quarter of the steps with --averaging.last 0.25."
        )
    stream = state.stream = stream_of(loader, trainer)
    module_sides = 2 if getattr(module, "takes_pairs", False) else 1
    if text and text.card.example_sides != module_sides:
        raise example_kind("A module with takes_pairs").refusal_of_module(text.card, module)
    if text and text.weight_changes and not stream.has_weight_changes:
        raise UserError(
            "data.weight_changes needs a training loader whose sampler is a StepSampler of the "
            "text's windows. Use one, or leave the setting out."
        )
    length = plan_length(trainer, stream.windows, stream.batch_size, _step_size(trainer, stream))
    length = replace(length, sizes=tuple(state.resumed.get("step_sizes", ())))
    if scheduler := find(trainer, GradientAccumulationScheduler):
        for epoch in sorted(scheduler.scheduling):
            if (step := length.steps_for(epoch * length.windows_per_epoch)) >= state.resumed_step:
                length = length.with_accumulation(step, scheduler.scheduling[epoch])
    state.planned = length
    state.horizon = (state.resumed.get("schedule") or {}).get("horizon") or length.steps
    state.tokens_per_window = getattr(text or module.hparams, "context_length", 1)
    if text and (examples := text.corpus.example_windows("train", text.context_length)):
        state.tokens_per_window = examples.mean_tokens
    return length


def _step_size(trainer: Trainer, stream: Stream) -> int | None:
    """In windows over all processes, where the stated accumulation does not decide it."""
    text, resumed = text_of(trainer), state_of(trainer).resumed
    asked = text.settings.global_batch_size if text else None
    accumulation = loop.stated_limits(trainer).accumulate_grad_batches
    unit = trainer.world_size * (1 if stream.takes_any_batch_size else stream.batch_size)
    if find(trainer, GradientAccumulationScheduler):
        if asked or accumulation != 1:
            raise UserError(
                "GradientAccumulationScheduler decides the accumulation. Set "
                "trainer.accumulate_grad_batches to 1, and data.global_batch_size to null."
            )
        return None
    if asked and accumulation != 1:
        raise UserError(
            "data.global_batch_size decides the accumulation. "
            "Set trainer.accumulate_grad_batches to 1, or data.global_batch_size to null."
        )
    if asked and asked % unit and not stream.takes_any_batch_size:
        raise UserError(
            f"data.global_batch_size is {asked}, and your loader's batches come in multiples of "
            f"{unit}. Set it to one of those."
        )
    is_same_share = stream.batch_size * accumulation == resumed.get("windows_per_process")
    if not asked and is_same_share and not resumed.get("step_sizes"):
        # Only the number of processes can differ, and the accumulation makes up for that.
        return None if resumed["windows_per_step"] % unit else resumed["windows_per_step"]
    return asked


def refuse_other_data(trainer: Trainer, path: Path) -> None:
    state, text = state_of(trainer), text_of(trainer)
    resumed, length = state.resumed, state.length
    assert state.stream is not None
    if (
        (saved := resumed.get("data"))
        and text
        and saved["tokens_sha256"] != text.card.tokens_sha256
    ):
        was = ", ".join(source["name"] for source in saved["sources"])
        now = ", ".join(source.name for source in text.card.sources)
        raise cannot_resume(
            "the text or its split is not the run's own:\n"
            f"  data.path: {was} ({saved['parts']['train']['tokens']:,} training tokens) -> "
            f"{now} ({text.card.parts['train'].tokens:,})",
            path,
            first="undo any change to its text and ",
        )
    before, found = resumed.get("dataset"), state.stream.fingerprint()
    if before != found or bool(saved) != bool(text):
        change = f"{before or 'other data'} -> {found or 'other data'}"
        raise cannot_resume(f"the dataset is not the run's own: {change}.", path)
    across_processes = length.batch_size * length.processes
    is_divisible = not any(windows % across_processes for _, windows in length.sizes)
    if (windows := resumed["windows_per_step"]) != length.windows_per_step or not is_divisible:
        raise cannot_resume(
            "a step must keep its number of sequences, however you divide them:\n"
            f"  data.batch_size x trainer.accumulate_grad_batches x processes: "
            f"{windows} -> {length.windows_per_step}",
            path,
        )
    if len(resumed.get("loader_states", [])) not in (0, trainer.world_size):
        raise cannot_resume("its loader's state is for another number of processes.", path)
