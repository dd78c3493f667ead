"""The seam that opens a storage's URL, like s3://bucket/runs.

The base works only on local files. `Place.path` gives each such URL a path in the cache, its
*copy*, and a `Storage` keeps that copy in step with what the URL names.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, Protocol

from steadygpt import seams
from steadygpt.support.places import Place

# Which checkpoints of a run are fetched. "one" is the checkpoint that is named, or else the best.
WhichCheckpoints = Literal["all", "one", "none"]
StopSignal = Callable[[], int | None]  # gives the number of a signal that has asked us to stop


class Storage(Protocol):
    """What the base asks of a storage. Each path is that of a copy."""

    def fetch_to_read(self, path: Path, checkpoints: WhichCheckpoints) -> Path:
        """Fetch a run, a model or a file, and return where it can be read."""

    def fetch_to_train(self, path: Path) -> None:
        """Fetch the whole run that `path` belongs to. Keep local work that is not uploaded yet."""

    def fetch_folder(self, folder: Path) -> None:
        """Fetch every file below a folder."""

    def fetch_text(self, path: Path) -> tuple[Path, list[Path]]:
        """Fetch a file, folder or glob. Return its path up to any wildcard, and its files."""

    def children(self, folder: Path) -> list[Path]:
        """List what lies directly in a folder, without fetching it."""

    def size_bytes(self, folder: Path) -> int:
        """Add up the sizes of the files below a folder."""

    def has_checkpoint(self, run: Path) -> bool:
        """Tell whether a run has a checkpoint, in the storage or waiting here to be uploaded."""

    def claim(self, run: Path) -> bool:
        """Claim the folder of a new run. Return False if another machine was first."""

    def writing(self, run: Path, stop_signal: StopSignal) -> AbstractContextManager[None]:
        """Make this process the run's only writer during a `with` block.

        Leaving the block waits until every file is uploaded, or until a signal asks to stop.
        """

    def is_being_written(self, run: Path) -> bool:
        """Tell whether a process on any machine is writing the run."""

    def send_soon(self, run: Path) -> None:
        """Upload the run's present files in the background, while training goes on."""


class OpensStorage(Protocol):
    def storage(self) -> Storage:
        """Return the one `Storage` that serves all URLs other than http and file URLs."""


def storage_for(path: Path) -> Storage | None:
    """Return the remote storage if `path` is the cache's copy of a URL like s3://, else None."""
    place = Place.of(path)  # maps a path in the cache back to its URL
    if not place.is_storage:
        return None
    addons = seams.addons_with(OpensStorage)
    if not addons:
        raise seams.refusal("buckets", str(place))
    return addons[0].storage()
