"""Catching a run's failures, so that the user gets a message in place of a traceback."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from steadygpt.errors import UserError
from steadygpt.runs.folder import RunFolder
from steadygpt.support.held_folders import FolderMoved, require_in_place

if TYPE_CHECKING:
    from steadygpt.runs.checkpoint import Checkpoint

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


def is_disk_error(error: BaseException | None) -> bool:
    """Tell whether a write has failed for want of room or of permission."""
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


@contextmanager
def explaining_failures(
    run: RunFolder | None, loaded: "Checkpoint | None" = None
) -> Iterator[None]:
    """Turn the block's known failures into messages for the user. Any other error passes through.

    `run` is the run's folder, if one is open. If it has been moved or deleted by the block's end,
    that is raised as `FolderMoved`. `loaded` is the checkpoint that the Trainer will load.
    """
    earlier_hook = threading.excepthook

    def hide_disk_errors(failure: threading.ExceptHookArgs) -> None:
        """Print a thread's traceback, unless the thread has met a disk error.

        A disk error in TensorBoard's thread comes again in the main thread, and is explained there.
        """
        if not is_disk_error(failure.exc_value):
            earlier_hook(failure)

    threading.excepthook = hide_disk_errors
    try:
        yield
        # The last writes, like `timing.json`, fail quietly, so check that the folder is there.
        if run:
            require_in_place(run.path)
    except FolderMoved:
        raise  # with no word on resuming, since the old path may hold another run
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses this: {error}") from error
    except Exception as error:
        if run:  # a moved folder may be the true cause
            require_in_place(run.path)
        from steadygpt.training.failure_messages import raise_explained

        raise_explained(error, run, loaded)
        raise  # there was no explanation
    finally:
        threading.excepthook = earlier_hook
