"""The `Storage` through which the rest of steadygpt opens URLs, implemented with fsspec.

Each path is that of a *copy*: the place in this machine's cache that stands for a URL.
"""

from contextlib import AbstractContextManager
from pathlib import Path

from steadygpt.addons.buckets import lease, mirror, remote, uploads
from steadygpt.data.reading.sources import split_pattern
from steadygpt.runs import layout
from steadygpt.seams.storage import StopSignal, Storage, WhichCheckpoints
from steadygpt.support.files import LOGS


class FsspecStorage(Storage):
    """Any storage that fsspec knows. `seams/storage.py` says what each method is for."""

    def fetch_to_read(self, path: Path, checkpoints: WhichCheckpoints) -> Path:
        return mirror.fetch_to_read(path, checkpoints)

    def fetch_to_train(self, path: Path) -> None:
        mirror.fetch_to_train(path)

    def fetch_folder(self, folder: Path) -> None:
        remote.fetch(remote.listing(folder))

    def fetch_text(self, path: Path) -> tuple[Path, list[Path]]:
        """Fetch a file, folder or glob. Return its path up to any wildcard, and its files."""
        # Try the path literally first, since a real name like `notes[1].txt` looks like a glob.
        base_path = path
        listing = remote.listing(base_path)
        if not listing:
            base_path, pattern = split_pattern(path)
            listing = remote.listing(base_path, pattern) if pattern else {}
        text_files = {file: info for file, info in listing.items() if _may_be_text(file, base_path)}
        if text_files:
            remote.fetch(text_files)
        return base_path, list(text_files)

    def children(self, folder: Path) -> list[Path]:
        return remote.children(folder)

    def size_bytes(self, folder: Path) -> int:
        return sum(info["size"] for info in remote.listing(folder).values())

    def has_checkpoint(self, run: Path) -> bool:
        """Tell whether a run has a checkpoint, in the storage or still waiting to be uploaded."""
        files = list(remote.listing(run))
        if remote.unsent_run(run):
            files += (run / layout.CHECKPOINTS).glob("*.ckpt")
        return any(layout.is_live_checkpoint(run, file) for file in files)

    def claim(self, run: Path) -> bool:
        return lease.claim(run)

    def writing(self, run: Path, stop_signal: StopSignal) -> AbstractContextManager[None]:
        return uploads.uploading(run, stop_signal)

    def is_being_written(self, run: Path) -> bool:
        return lease.is_held(run)

    def send_soon(self, run: Path) -> None:
        uploads.send_soon(run)


def _may_be_text(file: Path, base_path: Path) -> bool:
    """Tell whether a file below `base_path` is neither hidden nor part of a run.

    A folder of texts may also hold `lightning_logs`, which must not be fetched as training text.
    """
    names = file.relative_to(base_path).parts
    return not any(name.startswith(".") or name == LOGS for name in names)
