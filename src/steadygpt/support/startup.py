"""Making a command start, run and exit quickly and quietly. Only the command line does this."""

import ctypes
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# torchmetrics imports these if they are installed, for plots and for metrics that we do not use.
_NOT_FOR_TORCHMETRICS = ("matplotlib", "transformers", "torchvision", "torchaudio", "scipy")
# Advice from Lightning that does not apply to our loaders, scores or resuming in place.
_NEEDLESS_WARNINGS = (
    ".*does not have many workers",
    ".*Consider setting `persistent_workers",
    ".*Checkpoint directory .* exists and is not empty",
    ".*is smaller than the logging interval",
    ".*`isinstance.treespec, LeafSpec.` is deprecated",
    ".*GPU available but not used",
    ".*You defined a `validation_step` but have no",  # `fit` says what that costs
    ".*The `srun` command is available",
    ".*callbacks used to create the checkpoint need to be provided",
)
# Two options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1  # free memory up to this size is not given back to the system
_M_MMAP_MAX = -4  # how many large blocks may be mapped afresh, and unmapped when freed
_BUFFERED_FILES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Pause the garbage collector for the block, and then exempt all existing objects from it.

    Imports make a million objects that never die. Collecting among them costs over a second.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Have Linux's allocator keep freed memory, and have torch use huge pages if it can.

    Each step frees and asks for the same buffers, and fresh pages from the system are slow.
    """
    if sys.platform != "linux":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with suppress(OSError, AttributeError):  # a C library other than glibc may lack `mallopt`
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)  # the most that it takes


def import_lightning() -> None:
    """Import Lightning without the optional libraries that it would load if they are installed.

    That saves about a second.
    """
    from lightning_utilities.core import imports

    # torchmetrics calls these two helpers to find optional libraries. During its import, replace
    # the helpers with versions that report the unwanted libraries as not installed.
    real_requirement_cache = imports.RequirementCache
    real_package_available = imports.package_available

    class WithoutExtras(imports.RequirementCache):
        def __bool__(self) -> bool:
            """Tell whether the library is installed, but say no for one that we hide."""
            is_hidden = (self.requirement or "").startswith(_NOT_FOR_TORCHMETRICS)
            return not is_hidden and super().__bool__()

    def is_available(name: str) -> bool:
        return name not in _NOT_FOR_TORCHMETRICS and real_package_available(name)

    imports.RequirementCache = WithoutExtras  # type: ignore[misc]
    imports.package_available = is_available  # type: ignore[assignment]
    try:
        import torchmetrics  # noqa: F401
    finally:
        imports.RequirementCache = real_requirement_cache  # type: ignore[misc]
        imports.package_available = real_package_available

    from lightning.fabric.utilities import cloud_io

    # Lightning would import each cloud's library to ask whether a local folder is in that cloud.
    # Have it ask only the libraries that are imported already.
    cloud_io.module_available = sys.modules.__contains__  # type: ignore[assignment]


def exit_without_teardown() -> None:
    """Flush all files and end the process at once, since freeing torch takes half a second.

    This is the last `atexit` handler, and runs only after a success. If any file but the standard
    streams is still open, Python exits as usual, since closing that file may still write to it.
    """
    gc.unfreeze()  # or `get_objects` would miss what was opened during the imports
    with suppress(OSError, ValueError):  # if `flush` or `fileno` fails, Python exits as usual
        files = [item for item in gc.get_objects() if type(item) in _BUFFERED_FILES]
        open_files = [file for file in files if not file.closed]
        # Python's own exit needs this too: it may close a file before flushing its buffer.
        for file in open_files:
            file.flush()
        # A text file wraps a binary file, so checking the binary files covers both kinds.
        binary_files = [file for file in open_files if not isinstance(file, io.TextIOWrapper)]
        only_standard_streams = all(file.fileno() in (0, 1, 2) for file in binary_files)
        if only_standard_streams:
            os._exit(0)


def quieten_lightning() -> None:
    """Hide Lightning's notes and adverts, and those of its warnings that do not apply here."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # their reports
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
