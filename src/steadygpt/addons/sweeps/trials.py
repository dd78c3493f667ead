"""Running a sweep's trials side by side, each as an ordinary `fit` in a process of its own."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import torch
from filelock import Timeout

from steadygpt.addons.reports.history import has_diverged, outcome
from steadygpt.errors import RunError, UserError
from steadygpt.runs.folder import LOGS, RunFolder
from steadygpt.runs.layout import LOCK
from steadygpt.runs.own_code import core_code
from steadygpt.runs.record import read_record
from steadygpt.support import display, locks
from steadygpt.support.devices import gpu_count
from steadygpt.support.places import redacted

Slot = dict[str, str]  # the environment that gives a trial its GPUs or its threads
_ALTERATIONS = ("changed_settings", "earlier_cores", "parent")

log = logging.getLogger(__name__)


@dataclass
class Trial:
    label: str
    arguments: list[str] = field(repr=False)  # with any secrets
    root: Path
    is_unchanged: Callable[[], bool]  # its configs, texts and code, since the sweep began

    @property
    def run(self) -> RunFolder:
        """One that was killed before its first save has started again, in the next folder."""
        numbers = (path.name.partition("_")[2] for path in (self.root / LOGS).glob("version_*"))
        newest = max((int(number) for number in numbers if number.isdecimal()), default=0)
        return RunFolder(self.root / LOGS / f"version_{newest}")

    @property
    def is_done(self) -> bool:
        record = read_record(self.run)
        return record.get("status") in ("finished", "early_stopped") or has_diverged(record)

    @property
    def was_altered(self) -> bool:
        """By someone who went on with it by hand, under other settings or another core."""
        record = read_record(self.run)
        is_our_core = record.get("hashes", {}).get("core") in (None, core_code()[0])
        return not is_our_core or any(map(record.get, _ALTERATIONS))

    @property
    def is_running(self) -> bool:
        """A trial may outlive a sweep that was killed."""
        try:
            if self.run.checkpoints.is_dir():
                locks.acquire(self.run.path / LOCK, timeout=0.5).release()
        except OSError as error:  # the trial itself reports any other fault of its folder
            return isinstance(error, Timeout)
        return False

    def set_aside(self) -> Path:
        """It may have read something else than its folder is named for."""
        places = (self.root.with_name(f"set_aside_{number}") for number in count(1))
        return self.root.rename(next(place for place in places if not place.exists()))

    def start(self, slot: Slot) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "steadygpt", "fit", *self.arguments, "--auto_resume"]
        paths = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / "output.txt").open("wb") as output:
            return subprocess.Popen(
                [*command, f"--trainer.default_root_dir={self.root}"],
                env=os.environ | slot | {"PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )


def slots(
    device: torch.device, processes: int, trials: int, jobs: int | None, is_timed: bool = False
) -> list[Slot]:
    """For trials of that many processes: one for each GPU or core, unless `jobs` says.

    A trial that is given a time has its device to itself, as `fit` would.
    """
    units = torch.get_num_threads() if device.type == "cpu" else gpu_count()
    most = 1 if is_timed and device.type == "cpu" else max(1, units // processes)
    jobs = min(trials, jobs or most)
    if is_timed and jobs > most:
        raise UserError(
            f"With --jobs {jobs}, trials would share a device, and get less done in their time "
            "than fit does. Leave --jobs out, or give the budget in FLOPs, like 1e12."
        )
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs // processes))}
    if device.type != "cuda":
        return [threads] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(units)))
    gpus = visible.split(",")
    shares = [
        [gpus[(job * processes + n) % units] for n in range(processes)] for job in range(jobs)
    ]
    return [threads | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


def run_trials(trials: list[Trial], free: list[Slot]) -> None:
    for each in (trial for trial in trials if trial.was_altered):
        if each.is_running:
            raise UserError(f"{display.short(each.run.path)} is training. Wait for it to end.")
        place = display.short(each.set_aside())
        log.warning(
            "The trial with %s was resumed with other settings or source, so it runs again. "
            "The changed one is kept in %s.",
            each.label,
            place,
        )
    waiting = [trial for trial in trials if not trial.is_done]
    if done := len(trials) - len(waiting):
        log.info("%d of them have ended already.", done)
    running: list[tuple[Trial, subprocess.Popen[bytes], Slot]] = []
    try:
        while waiting or running:
            if free and (trial := next((t for t in waiting if not t.is_running), None)):
                waiting.remove(trial)
                if not trial.is_done:
                    running.append((trial, trial.start(free[-1]), free.pop()))
                continue
            time.sleep(0.05)
            for entry in [entry for entry in running if entry[1].poll() is not None]:
                trial, process, slot = entry
                if not trial.is_unchanged():
                    raise UserError(
                        "A config, text or source file has changed while the sweep ran, so the "
                        "trials under way are set aside. Undo the change and run the command "
                        "again to go on, or keep it to start anew."
                    )
                running.remove(entry)
                free.append(slot)
                _require_result(trial, process.returncode)
                record, done = read_record(trial.run), len(trials) - len(waiting) - len(running)
                result = "diverged" if has_diverged(record) else outcome(record)
                log.info("%d of %d, %s: %s", done, len(trials), trial.label, result)
    finally:
        if any(process.poll() is None for _, process, _ in running):
            log.info("Stopping the trials, which save first. The same command goes on from there.")
        for _, process, _ in running:
            with suppress(OSError):
                process.send_signal(signal.SIGTERM)
        for trial, process, _ in running:
            process.wait()
            if not trial.is_unchanged():
                trial.set_aside()


def _require_result(trial: Trial, status: int) -> None:
    if trial.is_done:
        return
    output = (trial.root / "output.txt").read_text(errors="replace")
    cause = output.partition("error: ")[2].strip() or "\n".join(output.splitlines()[-4:])
    raise (UserError if status == UserError.exit_status else RunError)(
        f"The trial with {trial.label} did not reach its end:\n{redacted(cause)}\n"
        "Once that is fixed, the same command goes on. The other trials are kept."
    )
