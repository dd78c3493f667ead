"""Where runs live, how one is found, and who may write to it."""

import errno
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from steadygpt.errors import UserError
from steadygpt.runs import layout
from steadygpt.seams.storage import storage_for
from steadygpt.support import display, locks
from steadygpt.support.files import LOGS, PARTIAL_SUFFIX, atomic_copy, make_folder, move, write_text
from steadygpt.support.held_folders import holding

BY_SOURCE = "val_loss_by_source/"  # begins the tag of one source's curve
GRADIENT_BY_LAYER, UPDATE_BY_LAYER = "grad_norm_by_layer/", "update_by_layer/"
SAMPLE_TAG = "sample"
SAMPLE_INDENT = "    "  # it makes a code block, in which TensorBoard reads no Markdown or HTML


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / layout.CHECKPOINTS

    @property
    def last(self) -> Path:
        return self.checkpoints / layout.LAST

    @property
    def good(self) -> Path:
        """The checkpoint that recovery goes back to."""
        return self.checkpoints / layout.GOOD

    @property
    def batches(self) -> Path:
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
        """The next `version_N`. Making the folder is what claims the number."""
        storage = storage_for(root)
        try:
            (root / LOGS).mkdir(parents=True, exist_ok=True)
            for number in count(max(_versions(root), default=-1) + 1):
                run = cls(root / LOGS / f"version_{number}")
                try:
                    run.path.mkdir()
                except FileExistsError:
                    continue
                if storage and not storage.claim(run.path):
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
        """Each `version_N` that has a checkpoint, the highest first. None is fetched."""
        for _, path in sorted(_versions(root).items(), reverse=True):
            if cls(path).has_checkpoint():
                yield cls(path)

    @classmethod
    def newest(cls, root: Path) -> "RunFolder | None":
        return next(cls.all_in(root), None)

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunFolder | None":
        """The run that the file belongs to. A checkpoint that was copied elsewhere has none."""
        folder = checkpoint.absolute().parent
        run = cls(Path(os.path.normpath(folder.parent)))
        is_run = run.record.exists() or run.timing.exists()
        return run if folder.name == "checkpoints" and is_run else None

    def has_checkpoint(self) -> bool:
        if storage := storage_for(self.path):
            return storage.has_checkpoint(self.path)
        files = self.checkpoints.glob("*.ckpt")
        return any(layout.is_live_checkpoint(self.path, file) for file in files)

    def write_config(self, stated: dict[str, Any]) -> None:
        settings = deepcopy(stated)
        settings["trainer"]["max_time"] = None  # it was for one launch, and must not end the next
        write_text(self.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def top_k(self) -> list[Path]:
        """The top-k files, newest first."""
        steps = {path: layout.step_in_name(path) for path in self.checkpoints.glob("*.ckpt")}
        named = [(step, path) for path, step in steps.items() if step is not None]
        return [path for _, path in sorted(named, reverse=True)]

    @contextmanager
    def writing(self, stop_signal: Callable[[], int | None] = lambda: None) -> Iterator[None]:
        """Be the run's only writer. The system frees the lock however the process ends."""
        storage = storage_for(self.path)
        try:
            for folder in (self.path, self.checkpoints):
                tempfile.TemporaryFile(dir=folder).close()
            lock = locks.acquire(self.path / layout.LOCK, timeout=0.5)
        except Timeout:
            raise UserError(
                f"Another process is writing {display.short(self.path)}. "
                "Stop it or wait for it, or start a new run."
            ) from None
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "Free some room" if full else "Change its permissions"
            raise UserError(
                f"Cannot write to {display.short(self.path)} ({error.strerror}). "
                f"{remedy}, or copy the run folder elsewhere and resume it there."
            ) from None
        try:
            for folder in (self.path, self.checkpoints):
                for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):  # from a killed save
                    leftover.unlink()
            sending = storage.writing(self.path, stop_signal) if storage else nullcontext()
            with holding(self.path), sending:
                yield
        finally:
            lock.release()

    def send_if_remote(self) -> None:
        """Have a remote run's storage sent the folder. Call it whenever that could be resumed."""
        storage = storage_for(self.path)
        if storage:
            storage.send_soon(self.path)

    def set_aside(self, files: Collection[Path]) -> Path:
        """Move checkpoints out of a resumed run's way, with the config and record of their time."""
        folder = layout.next_set_aside(self.path)
        make_folder(folder)
        for history in (self.config, self.record):
            if history.exists():
                atomic_copy(history, folder / history.name)
        for file in files:
            move(file, folder / file.name)
        return folder


def _versions(root: Path) -> dict[int, Path]:
    storage = storage_for(root)
    found = storage.children(root / LOGS) if storage else (root / LOGS).glob("version_*")
    names = {path: path.name.partition("version_")[2] for path in found}
    return {int(name): path for path, name in names.items() if name.isdecimal()}
