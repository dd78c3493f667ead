"""Running a command as a job of several processes, which must agree on what they train."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy

from steadygpt.errors import Interrupted, SteadyError, UserError, agreed
from steadygpt.support import ranks
from steadygpt.training import distributed


@contextmanager
def joined(trainer: Trainer, transfers: bool = False) -> Iterator[None]:
    """Start any other processes of the job, and stay joined to them for the block.

    `trainer.fit` would do this itself, too late for the processes to agree on a run folder.
    `transfers` says that the run's folder is remote, so the others must be able to wait for long
    downloads and uploads by the first process.
    """
    if not isinstance(trainer.strategy, ParallelStrategy):  # a single process
        yield
        return
    from steadygpt.training.distributed import process_group

    process_group.start_processes(trainer)
    process_group.join(trainer)
    if transfers:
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


def require_agreement(facts: dict[str, Any]) -> None:
    """Refuse the run unless all processes have the same facts, like the settings.

    Each process read the settings and the text for itself, perhaps on another machine.
    """
    first_facts, *others = distributed.gather(facts)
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
