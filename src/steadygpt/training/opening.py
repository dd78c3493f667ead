"""Opening the folder that a launch trains in, once the disk is seen to have room for it.

A launch is one start or resume of a run. A branch is a new run that goes on from another run's
checkpoint. `held` keeps the folder's lock until the launch ends.
"""

import math
import os
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from steadygpt.errors import UserError, agreed
from steadygpt.runs.folder import RunFolder
from steadygpt.seams.callbacks import GoesBack
from steadygpt.support.places import is_copy
from steadygpt.training import distributed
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
SHARED_DISK_DELAY_SECONDS = 60  # a network filesystem may take this long to show a new file


def open_folder(run: "Run", held: ExitStack) -> RunFolder | None:
    """Open a new folder or the resumed run's, and lock it until `held` closes.

    Returns None if the resumed run has nothing left to train. A branch is a new run.
    """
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
    """Make the next `version_N`, and lock it."""
    if run.checkpoints_kept:
        # Any frozen weights are stored once, for all the checkpoints. The last argument is room
        # that the run holds already, so a negative amount asks for that much more.
        frozen_bytes = sum(weight.nbytes for weight in set(frozen_parameters(run.module).values()))
        require_room(run.root, checkpoint_bytes(run), full_checkpoints(run), -frozen_bytes)
    folder = RunFolder.create(run.root)
    lock(run, folder, held)
    return folder


def lock(run: "Run", folder: RunFolder, held: ExitStack) -> None:
    """Become the folder's only writer, until `held` closes.

    On closing, a remote folder waits for its uploads. A signal that stops the run ends that wait.
    """
    clean_stop = run.callback(CleanStop)
    held.enter_context(folder.writing(lambda: clean_stop.signal_number if clean_stop else None))


def checkpoint_bytes(run: "Run") -> int:
    """Estimate the most bytes that one checkpoint takes, for the check of the disk's room."""
    weight_bytes = sum(weight.nbytes for weight in trained_parameters(run.module).values())
    # A run that averages its weights saves the average too.
    copies = COPIES_OF_A_WEIGHT + 1 if weight_average_of(run.trainer) else COPIES_OF_A_WEIGHT
    text = text_of(run.trainer)
    tokenizer_bytes = len(text.corpus.tokenizer.definition.encode()) if text else 0
    return copies * weight_bytes + tokenizer_bytes + OTHER_CHECKPOINT_BYTES


def full_checkpoints(run: "Run") -> int:
    """Count how many checkpoints of the full size would fill the same room as the run's files."""
    count = run.checkpoints_kept
    top_k = run.callback(TopK)
    if top_k and top_k.weights_only:  # all but the last are then without the optimizer's state
        count = 1 + math.ceil((count - 1) / COPIES_OF_A_WEIGHT)
    if run.callback(GoesBack):  # recovery from a blow-up keeps one more checkpoint
        count += 1
    return count


def require_shared(folder: RunFolder) -> None:
    """Refuse a job in which some machine cannot see the folder, since it could never resume."""
    # The first process has written the config, so wait for that file to show here.
    deadline = time.monotonic() + SHARED_DISK_DELAY_SECONDS
    while not folder.config.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
        with suppress(OSError):
            os.listdir(folder.path.parent)  # which makes NFS look again
    if distributed.in_any(not folder.config.exists()):
        # A run in remote storage trains in a local copy, which lies in the cache.
        setting = "STEADYGPT_CACHE" if is_copy(folder.path) else "trainer.default_root_dir"
        remedy = f"Set {setting} to a folder that they share."
        raise agreed(UserError(f"Not every machine can see {folder.path}. {remedy}"))
