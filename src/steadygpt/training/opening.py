"""Opening the folder that a run trains in, once the disk is seen to have room for it."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING

from steadygpt.runs.folder import RunFolder
from steadygpt.seams.callbacks import GoesBack
from steadygpt.training.checkpoints.keeping import TopK
from steadygpt.training.checkpoints.saving import require_room
from steadygpt.training.failures import explaining_failures
from steadygpt.training.network.parameters import frozen_parameters, trained_parameters
from steadygpt.training.rare_callbacks import weight_average_of
from steadygpt.training.stopping import CleanStop
from steadygpt.training.text.on_disk import text_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run

COPIES_OF_A_WEIGHT = 3  # in a checkpoint: itself, and the optimizer's two moments
OTHER_CHECKPOINT_BYTES = 100_000  # the settings, the data card and the callbacks' state


def open_folder(run: "Run", held: ExitStack) -> RunFolder | None:
    """Open a new folder or the resumed run's, and lock it until `held` closes."""
    if run.checkpoint and not run.start.is_branch:
        from steadygpt.training.resume.reopening import reopen_folder

        folder = reopen_folder(run, run.checkpoint, held)
    else:
        folder = new_folder(run, held)
    # An existing config stays for now, since the resume may yet be refused. `Recorder` replaces
    # it when training starts.
    if folder and not folder.config.exists():
        with explaining_failures(folder):
            folder.write_config(run.settings)
    return folder


def new_folder(run: "Run", held: ExitStack) -> RunFolder:
    """Check that the checkpoints will fit on the disk, then make and lock the next `version_N`."""
    if run.checkpoints_kept:
        # Weights that LoRA has frozen are stored once, beside the checkpoints.
        frozen_weights = set(frozen_parameters(run.module).values())  # a tied weight counts once
        frozen_bytes = sum(weight.nbytes for weight in frozen_weights)
        # `require_room` subtracts `already_held` from the need, so a negative amount adds to it.
        require_room(
            run.root, checkpoint_bytes(run), full_checkpoints(run), already_held=-frozen_bytes
        )
    folder = RunFolder.create(run.root)
    lock(run, folder, held)
    return folder


def lock(run: "Run", folder: RunFolder, held: ExitStack) -> None:
    """Become the folder's only writer, until `held` closes.

    On closing, a remote folder waits for its uploads. A signal that stops the run ends that wait.
    """
    clean_stop = run.callback(CleanStop)

    def received_stop_signal() -> int | None:
        return clean_stop.signal_number if clean_stop else None

    held.enter_context(folder.writing(received_stop_signal))


def checkpoint_bytes(run: "Run") -> int:
    """Estimate the most bytes that one checkpoint takes, for the check of the disk's room."""
    weight_bytes = sum(weight.nbytes for weight in trained_parameters(run.module).values())
    copies = COPIES_OF_A_WEIGHT
    if weight_average_of(run.trainer):
        copies += 1
    text = text_of(run.trainer)
    tokenizer_bytes = len(text.corpus.tokenizer.definition.encode()) if text else 0
    return copies * weight_bytes + tokenizer_bytes + OTHER_CHECKPOINT_BYTES


def full_checkpoints(run: "Run") -> int:
    """Return the disk space that the run's checkpoints need, in units of one full checkpoint."""
    count = run.checkpoints_kept  # the best ones, and last.ckpt
    top_k = run.callback(TopK)
    if top_k and top_k.weights_only:
        # Only last.ckpt is full. The others lack the optimizer's state, and are a third as large.
        weights_only_files = count - 1
        count = 1 + math.ceil(weights_only_files / COPIES_OF_A_WEIGHT)
    if run.callback(GoesBack):  # it keeps a checkpoint to go back to if the loss diverges
        count += 1
    return count
