"""Local files: changing one safely, and finding one that the user names or that is shipped.

Change a run's files through these functions, which refuse once its folder has been moved.
"""

import os
import shutil
import site
import sys
import sysconfig
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from platformdirs import user_cache_dir

from steadygpt.support.held_folders import require_in_place

LOGS = "lightning_logs"
EXPORT_MANIFEST = "steadygpt_export.json"  # the SHA-256 of each file that an export wrote
PARTIAL_SUFFIX = ".partial"
CACHE_VERSION = 1
REMOTE = "remote"  # the section of the cache that holds copies of remote files
REMOTE_FOR_READING = "remote_for_reading"  # likewise, where the first copy has unsent work
UNSENT = ".unsent"  # marks a copy of a run that may be ahead of the remote one
# Windows cannot replace or remove a file that another program reads, as `generate` or a virus
# scanner may for a moment.
SECONDS_TO_WAIT_FOR_READERS = 60 if os.name == "nt" else 0


def is_users_path(path: Path) -> bool:
    """Whether it is neither Python's, nor steadygpt's, nor in a folder of installed packages."""
    path = path.resolve()

    def holds_it(folder: str) -> bool:
        return path.is_relative_to(Path(folder).resolve())

    if any(map(holds_it, (str(_PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages()))):
        return False  # with no folder listed, since each start asks this of many modules
    return not any(any(Path(entry).glob("*.dist-info")) for entry in filter(holds_it, sys.path))


def is_users_module(module: ModuleType | None) -> bool:
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return bool(place) and is_users_path(Path(str(place)))


def once_unread(change: Callable[[], object]) -> None:
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_READERS
    while True:
        try:
            change()
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. A rename is atomic only within one filesystem."""
    with _replacing(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another filesystem, or one without links
        _copy(source, target)


def atomic_copy(source: Path, path: Path) -> None:
    """Not a link, through which a program that overwrites one name would overwrite both."""
    with _replacing(path) as partial:
        _copy(source, partial)


def _copy(source: str | Path, target: str | Path) -> None:
    shutil.copyfile(source, target)
    with open(target, "rb+") as file:
        os.fsync(file.fileno())
    written = os.stat(source)
    os.utime(target, ns=(written.st_atime_ns, written.st_mtime_ns))


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    require_in_place(path)
    try:
        yield partial
        # If the folder moves after this check, `partial` moves with it, and nothing is replaced.
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename survives a power cut only once its folder is synced
        folder = os.open(path.parent, os.O_RDONLY)
        with suppress(OSError):  # some network filesystems cannot sync a folder
            os.fsync(folder)
        os.close(folder)


def move(source: Path, target: Path) -> None:
    """Rename a file, and replace any that is there."""
    require_in_place(target)
    once_unread(lambda: source.replace(target))


def remove(path: Path) -> None:
    """Remove a file, if it is there."""
    require_in_place(path)
    once_unread(lambda: path.unlink(missing_ok=True))


def make_folder(path: Path) -> None:
    """Make a folder and its parents, if they are not there."""
    require_in_place(path)
    path.mkdir(parents=True, exist_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def stamp(file: Path | int) -> str:
    """The size and time of a file, by path or descriptor, which show that it has changed."""
    stat = os.stat(file)
    return f"{stat.st_size} {stat.st_mtime_ns}"


def cache_root() -> Path:
    return Path(os.environ.get("STEADYGPT_CACHE") or user_cache_dir("steadygpt")).expanduser()


def cache_section(section: str) -> Path:
    return cache_root() / f"v{CACHE_VERSION}" / section


_PACKAGE = Path(__file__).resolve().parent.parent
ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent.parent


def locate(name: str) -> Path:
    """The user's own file if there is one, else for a name under `configs/` the shipped one."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:  # a name from a config file, which the locale cannot spell
        name = os.fsdecode(name.encode("utf-8", "surrogateescape"))
    path = Path(name).expanduser()
    decomposed = Path(unicodedata.normalize("NFD", str(path)))  # as in a name from a Mac
    if not path.exists() and decomposed.exists():
        return decomposed
    if path.parts[:1] == ("configs",) and not path.exists() and (ROOT / path).exists():
        return ROOT / path
    return path
