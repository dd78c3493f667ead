"""Running a command as a job of several processes, which must agree on what they train."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt.errors import Interrupted, SteadyError, UserError, agreed
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.settings import OF_ONE_LAUNCH, flatten
from steadygpt.support import ranks
from steadygpt.support.places import stands_for_url
from steadygpt.training import distributed
from steadygpt.training.text.on_disk import text_of

if TYPE_CHECKING:
    from steadygpt.training.run import Run


SHARED_DISK_DELAY_SECONDS = 60  # a network filesystem may take this long to show a new file
# Each machine may have its own place for these. The tokens are compared instead.
_OF_ONE_MACHINE = (
    "data.path",
    "data.val_path",
    "data.test_path",
    "data.tokenizer",
    "model.init_from",
)


@contextmanager
def joined(trainer: Trainer, is_remote: bool = False) -> Iterator[None]:
    """Start any other processes of the job, and stay joined to them for the block.

    `trainer.fit` would do this itself, too late for the processes to agree on a run folder.
    With a remote folder, the others must wait out the first process's long downloads and uploads.
    """
    if not isinstance(trainer.strategy, ParallelStrategy):  # a single process
        yield
        return
    from steadygpt.training.distributed import process_group

    process_group.start_processes(trainer)
    process_group.join(trainer)
    if is_remote:
        distributed.allow_slow_waits()
    try:
        yield
    except (SteadyError, Interrupted) as ending:
        if not ending.agreed:  # "agreed" marks an error that all processes raise together
            # The others may still be working, so `leave` would wait for them in vain.
            raise
        process_group.leave(trainer)
        if ranks.parent():  # this is a child process, which `fit` has started
            # The parent process prints the error for all. Lightning would kill the parent before
            # that if a child exited with a status other than 0.
            sys.exit(0)
        raise
    process_group.leave(trainer)


def require_agreement(run: "Run") -> None:
    """Refuse the run unless all processes have the same facts, like the settings.

    Each process read the settings and the text for itself, perhaps on another machine.
    """
    first_facts, *others = distributed.gather(_facts_to_agree_on(run))
    for rank, other_facts in enumerate(others, start=1):
        for name, value in first_facts.items():
            if other_facts.get(name) != value:
                message = (
                    f"The processes disagree on {name}: {value} in process 0, and "
                    f"{other_facts.get(name)} in process {rank}. Give every machine the same "
                    "command and text, a stated seed, and a trainer.default_root_dir that all can "
                    "read, and stop any other job that writes this run."
                )
                raise agreed(UserError(message))


def _facts_to_agree_on(run: "Run") -> dict[str, Any]:
    """Collect what must be the same in all of a job's processes."""
    may_differ = OF_ONE_LAUNCH + _OF_ONE_MACHINE  # settings that a resume drops, and paths
    settings = flatten(run.settings)
    text = text_of(run.trainer)
    return {
        "the step to resume from": run.checkpoint.step if run.checkpoint else None,
        **{key: value for key, value in settings.items() if key not in may_differ},
        "the tokens' hash": text.card.tokens_sha256[:12] if text else None,
        "the run's length": run.state.length,
    }


def require_shared(folder: RunFolder) -> None:
    """Refuse a job in which some machine cannot see the folder, since it could never resume."""
    # The first process has written the config, so wait for that file to show here.
    deadline = time.monotonic() + SHARED_DISK_DELAY_SECONDS
    while not folder.config.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
        with suppress(OSError):  # the parent folder may not be visible yet either
            os.listdir(folder.path.parent)  # makes NFS refresh its cached listing
    if distributed.in_any(not folder.config.exists()):
        # A run in remote storage trains in a local copy, which lies in the cache.
        setting = "STEADYGPT_CACHE" if stands_for_url(folder.path) else "trainer.default_root_dir"
        remedy = f"Set {setting} to a folder that they share."
        raise agreed(UserError(f"Not every machine can see {folder.path}. {remedy}"))
