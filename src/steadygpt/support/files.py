"""Local files: changing one safely, and finding one that the user names or that is shipped.

Change a run's files through these functions. Each calls `require_in_place`, which stops a run whose
folder has been moved, so that nothing is written to the old path.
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
from functools import cache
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
UNPACKED = "unpacked"  # the section that holds the files of archives
UNSENT = ".unsent"  # marks a copy of a run that may be ahead of the remote one
# Windows cannot replace or remove a file that another program reads, as `generate` or a virus
# scanner may for a moment.
SECONDS_TO_WAIT_FOR_READERS = 60 if os.name == "nt" else 0

_PACKAGE = Path(__file__).resolve().parent.parent
# The folder that holds `configs/`: the installed package, or else the checkout.
ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent.parent


# Changing a file


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file, which replaces `path` in one step once it is whole and on the disk."""
    with _replacing(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Replace a file with this text, in UTF-8 and in one step."""
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def atomic_copy(source: Path, path: Path) -> None:
    """Replace `path` with a copy of `source`, in one step.

    A hard link would be quicker, but a program that overwrites one name would overwrite both.
    """
    with _replacing(path) as partial:
        _copy(source, partial)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link to a file, or a copy where that is not possible."""
    try:
        os.link(source, target)
    except OSError:  # another filesystem, or one without links
        _copy(source, target)


def _copy(source: str | Path, target: str | Path) -> None:
    """Copy a file and sync the copy to the disk.

    The copy gets the source's times, since `stamp` notices a changed file by its size and time.
    """
    shutil.copyfile(source, target)
    with open(target, "rb+") as file:
        os.fsync(file.fileno())
    source_stat = os.stat(source)
    os.utime(target, ns=(source_stat.st_atime_ns, source_stat.st_mtime_ns))


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to, and rename it to `path` if the block succeeds.

    The hidden file lies beside `path`, since a rename is atomic only within one filesystem.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    require_in_place(path)
    try:
        yield partial
        # `move` checks the folder again. If the folder is moved even after that check, `partial`
        # goes with the folder, so the rename fails and replaces nothing.
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename survives a power cut only once its folder is synced
        descriptor = os.open(path.parent, os.O_RDONLY)
        with suppress(OSError):  # some network filesystems cannot sync a folder
            os.fsync(descriptor)
        os.close(descriptor)


def move(source: Path, target: Path) -> None:
    """Rename a file, and replace any that is there."""
    require_in_place(target)
    _retry_while_in_use(lambda: source.replace(target))


def remove(path: Path) -> None:
    """Remove a file, if it is there."""
    require_in_place(path)
    _retry_while_in_use(lambda: path.unlink(missing_ok=True))


def _retry_while_in_use(change: Callable[[], object]) -> None:
    """Call `change`, and on Windows retry it while another program has the file open."""
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_READERS
    while True:
        try:
            change()
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


def make_folder(path: Path) -> None:
    """Make a folder and its parents, if they are not there."""
    require_in_place(path)
    path.mkdir(parents=True, exist_ok=True)


def stamp(file: Path | int) -> str:
    """Return a file's size and modification time as a string, to notice a later change."""
    stat = os.stat(file)
    return f"{stat.st_size} {stat.st_mtime_ns}"


# Finding a file


def cache_root() -> Path:
    """Return the cache's folder: `STEADYGPT_CACHE`, or else the system's place for caches."""
    return Path(os.environ.get("STEADYGPT_CACHE") or user_cache_dir("steadygpt")).expanduser()


def cache_section(section: str) -> Path:
    """Return the cache's folder for one kind of entry, like "tokens". It may not exist yet."""
    return cache_root() / f"v{CACHE_VERSION}" / section


def locate(name: str) -> Path:
    """Return the path that a name means: the user's own file, or else a shipped `configs/...`.

    If neither exists, the path is returned as it was typed, for the caller to refuse.
    """
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        # A config file can hold letters that the locale lacks. Look for the name's UTF-8 bytes.
        name = os.fsdecode(name.encode("utf-8", "surrogateescape"))
    path = Path(name).expanduser()
    if path.exists():
        return path
    # A Mac stores a letter and its accent as two characters.
    decomposed = Path(unicodedata.normalize("NFD", str(path)))
    if decomposed.exists():
        return decomposed
    if path.parts[:1] == ("configs",) and (ROOT / path).exists():
        return ROOT / path
    return path


# Telling the user's code from a library's


def is_users_path(path: Path) -> bool:
    """Tell whether a path holds the user's own code, which a run records and an export bundles.

    That is any path outside Python's own library, steadygpt and the installed packages.
    """
    path = path.resolve()
    # This runs for many modules at startup, so try the known folders before the slower glob below.
    if any(path.is_relative_to(folder) for folder in _library_folders()):
        return False
    # Any other folder on `sys.path` holds installed packages if pip has left a .dist-info there.
    for folder in sys.path:
        if path.is_relative_to(Path(folder).resolve()) and any(Path(folder).glob("*.dist-info")):
            return False
    return True


@cache
def _library_folders() -> list[Path]:
    """Return the folders of steadygpt, of Python's own library and of the installed packages."""
    folders = (str(_PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages())
    return [Path(folder).resolve() for folder in folders]


def is_users_module(module: ModuleType | None) -> bool:
    """Tell whether an imported module comes from the user's own files."""
    location = getattr(module, "__file__", None)
    if not location:  # a package without `__init__.py` has only folders
        location = next(iter(getattr(module, "__path__", ())), None)
    return bool(location) and is_users_path(Path(str(location)))
