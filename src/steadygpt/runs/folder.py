"""Where runs live, how one is found, and who may write to it."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, Timeout

from steadygpt.errors import UserError
from steadygpt.runs import layout
from steadygpt.seams.storage import StopSignal, storage_for
from steadygpt.support import display, locks
from steadygpt.support.files import LOGS, PARTIAL_SUFFIX, write_text
from steadygpt.support.held_folders import holding

# The tags of a run's TensorBoard log. One that ends in a slash begins the tags of several curves.
BY_SOURCE = "val_loss_by_source/"
GRADIENT_BY_LAYER = "grad_norm_by_layer/"
UPDATE_BY_LAYER = "update_by_layer/"
SAMPLE_TAG = "sample"
SAMPLE_INDENT = "    "  # it makes a code block, in which TensorBoard reads no Markdown or HTML


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, like `lightning_logs/version_0`, or the copy of a remote one."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / layout.CHECKPOINTS

    @property
    def last(self) -> Path:
        return self.checkpoints / layout.LAST

    @property
    def good(self) -> Path:
        """The checkpoint that a diverged run can go back to."""
        return self.checkpoints / layout.GOOD

    @property
    def batches(self) -> Path:
        """The folder for the text of the batches at which training went wrong."""
        return self.path / "batches"

    @property
    def code(self) -> Path:
        """Where an earlier release copied the run's source. It is read, and never written."""
        return self.path / layout.CODE

    @property
    def record(self) -> Path:
        return self.path / layout.RECORD

    @property
    def timing(self) -> Path:
        return self.path / layout.TIMING

    @property
    def config(self) -> Path:
        return self.path / layout.CONFIG

    @classmethod
    def create(cls, root: Path) -> "RunFolder":
        """Make the next `version_N` in a project. Making the folder is what claims the number."""
        storage = storage_for(root)
        try:
            (root / LOGS).mkdir(parents=True, exist_ok=True)
            highest = max(_versions(root), default=-1)
            for number in count(highest + 1):
                run = cls(root / LOGS / f"version_{number}")
                try:
                    run.path.mkdir()
                except FileExistsError:  # another process was first
                    continue
                if storage and not storage.claim(run.path):  # another machine has it in the bucket
                    continue
                run.checkpoints.mkdir()
                break
        except OSError as error:
            raise UserError(
                f"Cannot make a run folder in {root / LOGS} ({error.strerror}). "
                "Choose another place with --trainer.default_root_dir."
            ) from None
        return run

    @classmethod
    def all_in(cls, root: Path) -> Iterator["RunFolder"]:
        """Yield each `version_N` that has a checkpoint, the highest first, without fetching any."""
        for _, path in sorted(_versions(root).items(), reverse=True):
            run = cls(path)
            if run.has_checkpoint():
                yield run

    @classmethod
    def newest(cls, root: Path) -> "RunFolder | None":
        """Return the project's highest `version_N` that has a checkpoint, if there is one."""
        return next(cls.all_in(root), None)

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunFolder | None":
        """Return the run of a file at RUN/checkpoints/FILE, or None for a file anywhere else."""
        folder = checkpoint.absolute().parent
        run = cls(Path(os.path.normpath(folder.parent)))
        is_run = run.record.exists() or run.timing.exists()
        return run if folder.name == layout.CHECKPOINTS and is_run else None

    def has_checkpoint(self) -> bool:
        """Tell whether the run has saved a checkpoint. Of a remote run, the storage is asked."""
        storage = storage_for(self.path)
        if storage:
            return storage.has_checkpoint(self.path)
        files = self.checkpoints.glob("*.ckpt")
        return any(layout.is_live_checkpoint(self.path, file) for file in files)

    def top_k(self) -> list[Path]:
        """List the checkpoints that are kept for their good scores, from the latest step down."""
        steps_and_files = []
        for path in self.checkpoints.glob("*.ckpt"):
            step = layout.step_in_name(path)
            if step is not None:
                steps_and_files.append((step, path))
        return [path for _, path in sorted(steps_and_files, reverse=True)]

    def write_config(self, settings: dict[str, Any]) -> None:
        """Write the settings to `config.yaml`, from which the run can be launched again."""
        saved = deepcopy(settings)
        saved["trainer"]["max_time"] = None  # a time limit applies to one start or resume only
        write_text(self.config, yaml.safe_dump(saved, sort_keys=False, allow_unicode=True))

    @contextmanager
    def writing(self, stop_signal: StopSignal = lambda: None) -> Iterator[None]:
        """Lock the run against other writers for the block, and delete any half-written files.

        The system frees the lock even if the process is killed. At the block's end, a remote run
        waits for its uploads, unless `stop_signal` reports a signal.
        """
        storage = storage_for(self.path)
        lock = self._take_lock()
        try:
            for folder in (self.path, self.checkpoints):
                for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):  # from a killed save
                    leftover.unlink()
            sending = storage.writing(self.path, stop_signal) if storage else nullcontext()
            with holding(self.path), sending:
                yield
        finally:
            lock.release()

    def _take_lock(self) -> BaseFileLock:
        """Lock the run, or refuse if another process has it or its folders cannot be written."""
        try:
            for folder in (self.path, self.checkpoints):
                tempfile.TemporaryFile(dir=folder).close()  # fail now, and not at the first save
            return locks.acquire(self.path / layout.LOCK, timeout=0.5)
        except Timeout:
            raise UserError(
                f"Another process is writing {display.short(self.path)}. "
                "Stop it or wait for it, or start a new run."
            ) from None
        except OSError as error:
            is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "Free some room" if is_disk_full else "Change its permissions"
            raise UserError(
                f"Cannot write to {display.short(self.path)} ({error.strerror}). "
                f"{remedy}, or copy the run folder elsewhere and resume it there."
            ) from None

    def send_if_remote(self) -> None:
        """Start uploading a remote run. Call it whenever the folder could be resumed as it is."""
        storage = storage_for(self.path)
        if storage:
            storage.send_soon(self.path)


def _versions(root: Path) -> dict[int, Path]:
    """Return a project's `version_N` folders by their numbers."""
    storage = storage_for(root)
    folders = storage.children(root / LOGS) if storage else (root / LOGS).glob("version_*")
    versions = {}
    for folder in folders:
        number = folder.name.partition("version_")[2]
        if number.isdecimal():
            versions[int(number)] = folder
    return versions
