"""Setting aside the checkpoints that are in a run's way, so that none is overwritten."""

from collections.abc import Collection, Iterable
from pathlib import Path

from steadygpt.runs.folder import RunFolder
from steadygpt.runs.layout import CHECKPOINTS, SET_ASIDE
from steadygpt.support.files import atomic_copy, make_folder, move


def next_set_aside(run: Path, remote_files: Iterable[Path] = ()) -> Path:
    """Return the first `set_aside_N` that neither exists here nor holds one of `remote_files`.

    Checkpoints that are in a run's way are moved there. `remote_files` are the local paths of what
    a remote storage holds of the run.
    """
    remote_folders = {path.parent for path in remote_files}
    number = 1
    while True:
        folder = run / CHECKPOINTS / f"{SET_ASIDE}{number}"
        if folder not in remote_folders and not folder.exists():
            return folder
        number += 1


def set_aside(run: RunFolder, files: Collection[Path]) -> Path:
    """Move checkpoints out of a resumed run's way, and return the new folder that holds them.

    A run that resumes from an earlier step would overwrite them. The config and the record are
    copied along, since they describe those checkpoints.
    """
    folder = next_set_aside(run.path)
    make_folder(folder)
    for description in (run.config, run.record):
        if description.exists():
            atomic_copy(description, folder / description.name)
    for file in files:
        move(file, folder / file.name)
    return folder
