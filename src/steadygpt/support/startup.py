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
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_BUFFERS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Imports make a million objects that never die. Collecting among them costs over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Each step frees and asks for the same buffers. Fresh pages from the system are slow."""
    if sys.platform != "linux":
        return
    # Large tensors would fragment the heap. With huge pages it is cheap to map each one afresh.
    largest_kept = 32 * 2**20
    with suppress(OSError), open("/sys/kernel/mm/transparent_hugepage/enabled") as huge_pages:
        if "[never]" not in huge_pages.read():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
            largest_kept = 4 * 2**20
    with suppress(OSError, AttributeError):  # not glibc
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_kept)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def import_lightning() -> None:
    """Hides the extras from torchmetrics. Where they are installed, that saves about a second."""
    from lightning_utilities.core import imports

    stock = imports.RequirementCache, imports.package_available

    class WithoutExtras(imports.RequirementCache):
        def __bool__(self) -> bool:
            unwanted = (self.requirement or "").startswith(_NOT_FOR_TORCHMETRICS)
            return not unwanted and super().__bool__()

    def is_available(name: str) -> bool:
        return name not in _NOT_FOR_TORCHMETRICS and stock[1](name)

    imports.RequirementCache = WithoutExtras  # type: ignore[misc]
    imports.package_available = is_available  # type: ignore[assignment]
    try:
        import torchmetrics  # noqa: F401
    finally:
        imports.RequirementCache, imports.package_available = stock  # type: ignore[misc]
    from lightning.fabric.utilities import cloud_io

    # It would import each cloud's library to ask whether a local folder is in that cloud.
    cloud_io.module_available = sys.modules.__contains__  # type: ignore[assignment]


def exit_without_teardown() -> None:
    """For `atexit`, to come last. Freeing every module of torch takes half a second."""
    gc.unfreeze()
    with suppress(OSError, ValueError):
        files = [each for each in gc.get_objects() if type(each) in _BUFFERS and not each.closed]
        for file in files:  # the teardown itself may close a file below its buffer
            file.flush()
        if all(file.fileno() <= 2 for file in files if not isinstance(file, io.TextIOWrapper)):
            os._exit(0)


def quieten_lightning() -> None:
    """Its notes and adverts are logged as information. Its warnings still show."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # their reports
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
