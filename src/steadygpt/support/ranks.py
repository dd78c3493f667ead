"""This process's place among a job's processes, as its launcher states it in the environment."""

import os
from dataclasses import dataclass

# Set for the processes that `fit` starts itself: the id of the process that started them.
PARENT = "STEADYGPT_PARENT"


@dataclass(frozen=True)
class OutsideLaunch:
    """A job whose processes torchrun or SLURM has started, and this one's place in it."""

    launcher: str
    rank: int
    local_rank: int  # among those on its machine
    per_machine: int
    machines: int


def _number(variable: str, default: int = 0) -> int:
    """Read a whole number from the environment."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default


def is_in_slurm_shell() -> bool:
    """Tell whether this is an interactive SLURM job that has been granted several tasks.

    A command typed there runs as one process, so it must not wait for the other tasks. The job's
    name shows that it is interactive, by Lightning's rule.
    """
    is_interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return is_interactive and _number("SLURM_NTASKS") > 1


def outside_launch() -> OutsideLaunch | None:
    """Return this process's place in a job that torchrun or SLURM has started.

    Return None for a single process, and for the processes that `fit` starts itself.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_machine = _number("LOCAL_WORLD_SIZE", 1)
        return OutsideLaunch(
            launcher="torchrun",
            rank=_number("RANK"),
            local_rank=_number("LOCAL_RANK"),
            per_machine=per_machine,
            machines=_number("WORLD_SIZE", 1) // per_machine,
        )
    tasks = _number("SLURM_NTASKS")
    if tasks > 1 and not is_in_slurm_shell():
        machines = _number("SLURM_NNODES", 1)
        return OutsideLaunch(
            launcher="SLURM",
            rank=_number("SLURM_PROCID"),
            local_rank=_number("SLURM_LOCALID"),
            per_machine=tasks // machines,
            machines=machines,
        )
    return None


def is_first_on_machine() -> bool:
    """Tell whether this is the first of the job's processes on its machine."""
    launch = outside_launch()
    local_rank = launch.local_rank if launch else _number("LOCAL_RANK")
    return local_rank == 0


def is_first() -> bool:
    """Tell whether this is the job's first process, which alone writes and prints."""
    launch = outside_launch()
    if launch:
        return launch.rank == 0
    return is_first_on_machine() and _number("NODE_RANK") == 0


def parent() -> int | None:
    """Return the process id of the `fit` that started this process, if one did."""
    process_id = _number(PARENT)
    # The starting process sets the variable in its own environment, and so finds its own id there.
    return process_id if process_id not in (0, os.getpid()) else None
