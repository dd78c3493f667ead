"""Running a sweep's trials side by side, each as an ordinary `fit` in a process of its own.

A trial's folder is named by a hash of its settings and inputs, so its result must come from just
those. A trial for which that is in doubt is *set aside*: its folder is renamed, and it runs anew.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import Timeout

import steadygpt
from steadygpt.addons.reports.history import has_diverged, outcome
from steadygpt.errors import RunError, UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import LOCK
from steadygpt.runs.own_code import core_code
from steadygpt.runs.record import ENDED, read_record
from steadygpt.support import display, locks
from steadygpt.support.devices import gpu_count
from steadygpt.support.files import LOGS
from steadygpt.support.places import redacted

Slot = dict[str, str]  # the environment variables that give a trial its GPUs and its threads

# The entries of `run.json` that are set if a run was resumed otherwise than it began.
_SIGNS_OF_ALTERATION = ("changed_settings", "earlier_cores", "parent")
_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


@dataclass
class Trial:
    """One run of a sweep: a combination of settings, with one seed."""

    label: str
    arguments: list[str] = field(repr=False)  # for `fit`, with any secrets
    root: Path  # its trainer.default_root_dir
    is_unchanged: Callable[[], bool]  # of its configs, texts and code, since the sweep began

    @property
    def run(self) -> RunFolder:
        """Its newest run folder. A trial killed before its first save starts again in a new one."""
        versions = []
        for path in (self.root / LOGS).glob("version_*"):
            number = path.name.removeprefix("version_")
            if number.isdecimal():
                versions.append(int(number))
        return RunFolder(self.root / LOGS / f"version_{max(versions, default=0)}")

    @property
    def output_file(self) -> Path:
        """The file with all that its process prints."""
        return self.root / "output.txt"

    @property
    def is_done(self) -> bool:
        """Whether it has a result. To have diverged is a result too."""
        record = read_record(self.run)
        return record.get("status") in ENDED or has_diverged(record)

    @property
    def was_altered(self) -> bool:
        """Whether someone has resumed this trial by hand, with other settings or source code."""
        record = read_record(self.run)
        # The "core" is the hash of steadygpt's model and training source.
        recorded_core = record.get("hashes", {}).get("core")  # None if the trial has not begun
        current_core, _ = core_code()
        if recorded_core is not None and recorded_core != current_core:
            return True
        # It was resumed with other settings or earlier source, or branched from another run.
        return any(record.get(key) for key in _SIGNS_OF_ALTERATION)

    @property
    def is_running(self) -> bool:
        """Whether a process holds its run's lock. A trial may outlive a sweep that was killed."""
        try:
            # If the lock can be taken, nobody holds it. A trial that has not begun has no lock.
            if self.run.checkpoints.is_dir():
                locks.acquire(self.run.path / LOCK, timeout=0.5).release()
        except Timeout:
            return True
        except OSError:  # the trial itself reports any other fault of its folder
            return False
        return False

    def set_aside(self) -> Path:
        """Rename its folder to the next free `set_aside_N`, so that the trial runs anew.

        A sweep finds earlier results by a hash of the settings and inputs in the folder's path. If
        those changed during training, the result must not be reused. Return the new path.
        """
        number = 1
        while self.root.with_name(f"set_aside_{number}").exists():
            number += 1
        return self.root.rename(self.root.with_name(f"set_aside_{number}"))

    def start(self, slot: Slot) -> "subprocess.Popen[bytes]":
        """Launch `fit` for this trial, which resumes it if it has begun before.

        `slot` is the environment variables that give the trial its GPUs and its threads.
        """
        command = [sys.executable, "-m", "steadygpt", "fit", *self.arguments, "--auto_resume"]
        command.append(f"--trainer.default_root_dir={self.root}")

        # The new process must import this very steadygpt, and the user's own modules. `filter`
        # drops the empty entries of `sys.path`.
        package_parent = Path(steadygpt.__file__).parents[1]
        python_path = os.pathsep.join([str(package_parent), *filter(None, sys.path)])

        self.root.mkdir(parents=True, exist_ok=True)
        with self.output_file.open("wb") as output:
            return subprocess.Popen(
                command,
                env=os.environ | slot | {"PYTHONPATH": python_path},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )


# Sharing the machine


def slots(
    device: torch.device, processes: int, trials: int, jobs: int | None, is_timed: bool = False
) -> list[Slot]:
    """Divide the machine into slots, each of which runs one trial at a time.

    A slot is the environment variables that give a trial its threads and its GPUs.

    Args:
        processes: The number of processes in one trial.
        trials: The number of trials, and so the most slots that are of use.
        jobs: The number of slots, from `--jobs`. None gives each process one GPU or one core.
        is_timed: Whether the budget is in seconds. Trials may then not share a device.
    """
    cores = torch.get_num_threads()
    if device.type != "cpu":
        jobs_without_sharing = max(1, gpu_count() // processes)
    elif is_timed:  # a timed trial gets the whole CPU, as a lone `fit` would
        jobs_without_sharing = 1
    else:
        jobs_without_sharing = max(1, cores // processes)

    jobs = min(trials, jobs or jobs_without_sharing)
    if is_timed and jobs > jobs_without_sharing:
        raise UserError(
            f"With --jobs {jobs}, trials would share a device, and get less done in their time "
            "than fit does. Leave --jobs out, or give the budget in FLOPs, like 1e12."
        )

    threads_per_process = max(1, cores // jobs // processes)
    thread_env = {"OMP_NUM_THREADS": str(threads_per_process)}
    if device.type != "cuda":
        return [thread_env] * jobs
    return [thread_env | {"CUDA_VISIBLE_DEVICES": _gpus_for(job, processes)} for job in range(jobs)]


def _gpus_for(job: int, processes: int) -> str:
    """Return `CUDA_VISIBLE_DEVICES` for slot number `job`, like "2,3": a GPU for each process.

    The slots get the GPUs in turn. If there are too few, the count wraps around, and slots share.
    """
    count = gpu_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible.split(",") if visible else [str(index) for index in range(count)]
    first_index = job * processes
    indices = [(first_index + rank) % count for rank in range(processes)]
    return ",".join(gpu_ids[index] for index in indices)


# Running the trials


class _Job(NamedTuple):
    """A trial whose process has been started."""

    trial: Trial
    process: "subprocess.Popen[bytes]"
    slot: Slot


def run_trials(trials: list[Trial], free_slots: list[Slot]) -> None:
    """Run each trial that has no valid result yet, one at a time in each slot.

    A slot is a share of the GPUs and cores. A failed trial or an edited input stops the sweep.
    """
    _set_aside_altered(trials)
    waiting = [trial for trial in trials if not trial.is_done]
    if len(waiting) < len(trials):
        log.info("%d of them have ended already.", len(trials) - len(waiting))

    jobs: list[_Job] = []
    try:
        while waiting or jobs:
            # Start a trial if a slot is free.
            trial = _first_idle(waiting) if free_slots else None
            if trial:
                waiting.remove(trial)
                if not trial.is_done:  # a process left by an earlier sweep may have finished it
                    slot = free_slots.pop()
                    jobs.append(_Job(trial, trial.start(slot), slot))
                continue

            # Otherwise wait, and take the results of those that have exited.
            time.sleep(_POLL_SECONDS)
            exited_jobs = [job for job in jobs if job.process.poll() is not None]
            for job in exited_jobs:
                # Check before removing the job: if this raises, `_stop` finds the job in `jobs`,
                # and renames its folder so that the doubtful result is not reused.
                _require_unchanged_inputs(job.trial)
                jobs.remove(job)
                free_slots.append(job.slot)
                _require_result(job.trial, job.process.returncode)
                done_count = len(trials) - len(waiting) - len(jobs)
                _log_result(job.trial, done_count, len(trials))
    finally:
        _stop(jobs)


def _set_aside_altered(trials: list[Trial]) -> None:
    """Move away each trial that someone has trained on by hand, so that it runs anew."""
    for trial in trials:
        if not trial.was_altered:
            continue
        if trial.is_running:
            raise UserError(f"{display.short(trial.run.path)} is training. Wait for it to end.")
        new_place = trial.set_aside()
        log.warning(
            "The trial with %s was resumed with other settings or source, so it runs again. "
            "The changed one is kept in %s.",
            trial.label,
            display.short(new_place),
        )


def _first_idle(trials: list[Trial]) -> Trial | None:
    """Return the first trial that no process is training.

    A trial of an earlier sweep that was killed may still be running, and must not start twice.
    """
    return next((trial for trial in trials if not trial.is_running), None)


def _require_unchanged_inputs(trial: Trial) -> None:
    """Stop the sweep if something that the trial reads has been edited since the sweep began."""
    if not trial.is_unchanged():
        raise UserError(
            "A config, text or source file has changed while the sweep ran, so the "
            "trials under way are set aside. Undo the change and run the command "
            "again to go on, or keep it to start anew."
        )


def _require_result(trial: Trial, exit_status: int) -> None:
    """Stop the sweep with the trial's own error, if its process has exited without a result."""
    if trial.is_done:
        return
    output = trial.output_file.read_text(errors="replace")
    # steadygpt prints its refusals after "error: ". For a crash, the last lines must do.
    error_message = output.partition("error: ")[2].strip()
    last_lines = "\n".join(output.splitlines()[-4:])
    error_class = UserError if exit_status == UserError.exit_status else RunError
    raise error_class(
        f"The trial with {trial.label} did not reach its end:\n"
        f"{redacted(error_message or last_lines)}\n"
        "Once that is fixed, the same command goes on. The other trials are kept."
    )


def _log_result(trial: Trial, done_count: int, trial_count: int) -> None:
    """Log one line with how the trial ended, and how far the sweep has come."""
    record = read_record(trial.run)
    result = "diverged" if has_diverged(record) else outcome(record)
    log.info("%d of %d, %s: %s", done_count, trial_count, trial.label, result)


def _stop(jobs: list[_Job]) -> None:
    """Have the jobs save and exit. If a job's inputs were edited, rename its folder to rerun it."""
    if any(job.process.poll() is None for job in jobs):
        log.info("Stopping the trials, which save first. The same command goes on from there.")
    for job in jobs:
        with suppress(OSError):  # it has exited already
            job.process.send_signal(signal.SIGTERM)
    for job in jobs:
        job.process.wait()
        if not job.trial.is_unchanged():
            job.trial.set_aside()
