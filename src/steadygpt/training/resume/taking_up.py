"""Taking up a checkpoint's run: restoring what the planning needs, and refusing other data.

`state.resumed` is steadygpt's own entry in the checkpoint, and `state.changed` names the settings
that the user has changed for this resumption.
"""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.parsing import lightning_hasattr, lightning_setattr

from steadygpt.data.card import DataCard
from steadygpt.data.library_versions import upgrades_since
from steadygpt.runs.checkpoint import Checkpoint
from steadygpt.runs.pruning import pruned_ending
from steadygpt.runs.settings import cannot_resume
from steadygpt.seams.shipped import refuse_run_of_deleted_addon
from steadygpt.training import loop
from steadygpt.training.callbacks import callbacks_of
from steadygpt.training.resume.seeding import run_seed
from steadygpt.training.state import RunState, state_of
from steadygpt.training.text.on_disk import text_of

log = logging.getLogger(__name__)


def require_optimizer(checkpoint: Checkpoint) -> None:
    """Refuse to resume from a checkpoint without the optimizer's state."""
    if not checkpoint.can_resume:
        raise cannot_resume("the checkpoint holds only weights.", checkpoint.path)


def resume_from(trainer: Trainer, module: LightningModule, checkpoint: Checkpoint) -> None:
    """Restore a checkpoint's seed, auto-tuned settings and tokenization, ahead of planning."""
    stored = checkpoint.extras  # what steadygpt has stored beside Lightning's own state
    refuse_run_of_deleted_addon(stored)
    # A run that has ended and was pruned may hold only weights. That is refused later, and only if
    # the run turns out to have steps left.
    if not pruned_ending(checkpoint):
        require_optimizer(checkpoint)
    state = state_of(trainer)
    state.resumed = stored
    state.resumed_step = checkpoint.step
    _restore_findings(trainer, module)

    seed = stored.get("seed", run_seed())
    if seed != run_seed():
        log.info("The run goes on with its own seed, %d.", seed)
        seed_everything(seed, verbose=False)
    text = text_of(trainer)
    if text:
        text.resume_from(stored)

    # When the batch size changed during the run, the end of the learning rate's decay moved. Only
    # the checkpoint records that, so take it from there, unless the user has set a new decay.
    if stored.get("step_sizes") and stored["schedule"] and "decay_steps" not in state.changed:
        stated_changes = module.hparams["decay_changes"]
        # Both map the step of a change to the step at which the decay then ends.
        changes = stated_changes or dict(stored["schedule"]["changes"])
        module.hparams["decay_changes"] = changes or None


def _restore_findings(trainer: Trainer, module: LightningModule) -> None:
    """Restore what Lightning's batch-size and learning-rate finders chose, and remove them.

    If they searched again, the run could go on with other values than it began with.
    """
    trainer.callbacks = [  # type: ignore[attr-defined]
        callback for callback in callbacks_of(trainer) if not isinstance(callback, loop.FINDERS)
    ]
    for name, value in findings_kept(state_of(trainer)).items():
        if isinstance(value, int | float) and lightning_hasattr(module, name):
            lightning_setattr(module, name, value)


def findings_kept(state: RunState) -> dict[str, Any]:
    """Return the batch size or learning rate that Lightning's finders chose for the resumed run.

    The values are keyed by setting. A setting that the user has now changed is left out.
    """
    findings = state.resumed.get("tuned", {})
    return {name: value for name, value in findings.items() if name not in state.changed}


def refuse_other_data(trainer: Trainer, path: Path) -> None:
    """Refuse to resume the checkpoint at `path` if the planned steps would have other batches."""
    state = state_of(trainer)
    text = text_of(trainer)
    stored_card = state.resumed.get("data")  # the summary of the text that the run trained on
    if stored_card and text:
        _require_same_tokens(stored_card, text.card, path)

    # A dataset of the user's own is known by its fingerprint. For our own text that is None.
    assert state.stream is not None
    stored_fingerprint = state.resumed.get("dataset")
    fingerprint = state.stream.fingerprint()
    # Only a run on `TextDataModule` has a card.
    is_other_kind_of_data = bool(stored_card) != bool(text)
    if stored_fingerprint != fingerprint or is_other_kind_of_data:
        change = f"{stored_fingerprint or 'other data'} -> {fingerprint or 'other data'}"
        raise cannot_resume(f"the dataset is not the run's own: {change}.", path)

    _require_same_step_size(state, path)
    # A loader with a state of its own has stored one for each process.
    loader_states = state.resumed.get("loader_states", [])
    if loader_states and len(loader_states) != trainer.world_size:
        raise cannot_resume("its loader's state is for another number of processes.", path)


def _require_same_tokens(stored_card: dict[str, Any], card: DataCard, path: Path) -> None:
    """Compare the old and new summaries ("cards") of the text, and refuse other tokens."""
    if stored_card["tokens_sha256"] == card.tokens_sha256:
        return
    # If a library that reads the files, like a PDF reader, was upgraded, this says what to do.
    upgrades = upgrades_since(card, DataCard.from_dict(stored_card))
    if upgrades:
        raise cannot_resume(
            f"the text is not the run's own. {upgrades}", path, first="do that and "
        )
    old_names = ", ".join(source["name"] for source in stored_card["sources"])
    new_names = ", ".join(source.name for source in card.sources)
    old_tokens = stored_card["parts"]["train"]["tokens"]
    new_tokens = card.parts["train"].tokens
    raise cannot_resume(
        "the text or its split is not the run's own:\n"
        f"  data.path: {old_names} ({old_tokens:,} training tokens) -> "
        f"{new_names} ({new_tokens:,})",
        path,
        first="undo any change to its text and ",
    )


def _require_same_step_size(state: RunState, path: Path) -> None:
    """Refuse to resume with another number of sequences in a step.

    If a callback changed the step size during the run, `length.sizes` holds the later sizes. Each
    of those must be a whole number of batches in every process.
    """
    length = state.length
    stored_size = state.resumed["windows_per_step"]
    windows_at_once = length.batch_size * length.processes  # one batch in every process
    is_divisible = all(size % windows_at_once == 0 for _, size in length.sizes)
    if stored_size != length.windows_per_step or not is_divisible:
        raise cannot_resume(
            "a step must keep its number of sequences, however you divide them:\n"
            f"  data.batch_size x trainer.accumulate_grad_batches x processes: "
            f"{stored_size} -> {length.windows_per_step}",
            path,
        )
