"""Listing and fetching the files of any storage that fsspec knows.

Each remote file has a fixed place in this machine's cache, called its *copy*. These functions take
the copy's path, whether or not it has been fetched, and work out the URL from that path.
"Here" is the copy, and "there" is the storage. *Unsent work* is what training has written into a
run's copy, and has not yet uploaded.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadygpt.data import cache
from steadygpt.errors import SteadyError, UserError
from steadygpt.support.display import progress, short
from steadygpt.support.files import UNSENT, stamp, write_text
from steadygpt.support.places import Place

Info = dict[str, Any]  # what a storage says of a file, like its size
Listing = dict[Path, Info]  # by the path of each file's copy

_FILES_AT_ONCE = 8
# Where an `Info` has something that changes with the content. Each storage uses another key.
_VERSION_KEYS = ("ETag", "crc32c", "etag", "mtime", "modify", "created")


# Opening a storage


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec filesystem and the remote name of the file that is cached at `path`.

    Any error inside the block becomes a `UserError` that names the URL.
    """
    import fsspec

    try:
        storage, name = fsspec.url_to_fs(Place.of(path).typed)  # the URL that `path` stands for
    except (ImportError, ValueError) as error:  # fsspec names the package that it lacks
        raise UserError(f"Cannot open {short(path)}: {error}") from None
    try:
        storage.invalidate_cache()
        yield storage, name.rstrip("/")
    except SteadyError:
        raise
    except Exception as error:  # each storage's library has its own errors
        raise UserError(
            f"Could not use {short(path)} ({type(error).__name__}: {error}). "
            "Check the address, your credentials and your connection."
        ) from None


def is_object_store(storage: Any) -> bool:
    """Tell whether the storage is like S3, with keys and no folders.

    fsspec has no flag for that, but its filesystems for such stores are the async ones.
    """
    return storage.async_impl


@contextmanager
def maybe_missing(storage: Any, name: str) -> Iterator[None]:
    """Leave the block quietly if it fails because nothing is called `name`."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        # If the credentials cover only a prefix, S3 answers "forbidden" for a missing file too.
        # So list the file's name to see whether the file exists.
        folder, _, file_name = name.rpartition("/")
        is_missing = is_object_store(storage) and not storage.find(folder, prefix=file_name)
        if not is_missing:
            raise


def make_folder(storage: Any, name: str) -> None:
    """Make a remote folder, except in an object store.

    An object store has no folders, and `makedirs` would create a bucket there.
    """
    if not is_object_store(storage):
        storage.makedirs(name, exist_ok=True)


# Listing


def listing(path: Path, pattern: str = "") -> Listing:
    """List the remote file or folder that the cache path `path` stands for, as {cache path: info}.

    With a glob `pattern`, only its matches below `path` are listed. The result is empty if nothing
    is there.
    """
    infos: dict[str, Info] = {}  # by each file's name in the storage
    # If nothing is there, `maybe_missing` ends the block, and `infos` stays empty.
    with opened(path) as (storage, name), maybe_missing(storage, name):
        if not pattern:
            infos = _find(storage, name)
        else:
            for match, info in storage.glob(f"{name}/{pattern}", detail=True).items():
                if info.get("type") == "file":
                    infos[match] = info
                else:  # a folder that matches brings all the files below it
                    infos |= _find(storage, match)

    return _by_local_path(infos, path, name)


def _by_local_path(infos: dict[str, Info], path: Path, name: str) -> Listing:
    """Key remote files by their paths in the local cache, and drop any that lie outside `path`.

    `name` is the storage's name for `path`. So the file `NAME/a/b.txt` gets `PATH/a/b.txt`.
    """
    files = {}
    for file_name, info in infos.items():
        below_name = file_name.lstrip("/").removeprefix(name.lstrip("/"))  # like "/a/b.txt"
        # `runs2/a` begins as `runs` does, but is not inside it.
        is_inside = below_name == "" or below_name.startswith("/")
        is_folder_marker = below_name.endswith("/")  # an object that stands for a folder
        leads_outside = ".." in below_name.split("/")
        if is_inside and not is_folder_marker and not leads_outside:
            files[path / below_name.lstrip("/")] = info
    return files


def _find(storage: Any, name: str) -> dict[str, Info]:
    """Describe the file called `name`, or each file below it, by its name in the storage."""
    answer = storage.find(name, detail=True)
    if isinstance(answer, dict):
        return answer
    # For a single file, Azure's filesystem (adlfs) ignores `detail` and returns a list of names.
    return {file: storage.info(file) for file in answer}


def children(folder: Path) -> list[Path]:
    """List the files and folders that lie directly in a remote folder."""
    with opened(folder) as (storage, name), maybe_missing(storage, name):
        full_names = [child.rstrip("/") for child in storage.ls(name, False)]  # no details
        return [folder / full_name.rpartition("/")[2] for full_name in full_names]
    return []  # the folder does not exist


# Telling which side has changed


def unsent_run(path: Path) -> Path | None:
    """Return the local run folder around `path` if it may have files to upload, or else None.

    The marker file `UNSENT` exists while the uploader works, and stays behind after a crash.
    """
    for folder in (path, *path.parents):
        if (folder / UNSENT).exists():
            return folder
    return None


def version_there(info: Info) -> str:
    """Return a text that changes whenever the remote file does: its size, and its hash or time."""
    hashes_or_times = (info[key] for key in _VERSION_KEYS if key in info)
    return f"{info['size']} {next(hashes_or_times, '')}"


@dataclass
class Synced:
    """The version that each side had when a file was last sent or fetched.

    It is stored in a hidden folder beside the file's copy.
    """

    here: str = ""
    there: list[str] = field(default_factory=list)  # during an upload, the old one and the new

    @classmethod
    def read(cls, path: Path) -> "Synced":
        """Read what is noted for a copy. If nothing is, both sides count as changed."""
        with suppress(OSError, ValueError, TypeError):  # the note is missing or damaged
            return cls(**json.loads(_note_of(path).read_bytes()))
        return cls()

    def write(self, path: Path) -> None:
        """Note these versions for the copy at `path`."""
        note = _note_of(path)
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text(note, json.dumps(vars(self)))


def _note_of(path: Path) -> Path:
    """Return the file that holds a copy's `Synced`."""
    return path.parent / ".synced" / cache.key(path.name)


def forget(path: Path) -> None:
    """Delete the `Synced` note of a removed file, so that the file counts as never synced."""
    _note_of(path).unlink(missing_ok=True)


def has_changed_here(path: Path) -> bool:
    """Tell whether the copy was written since the file was last sent or fetched.

    That is also true of a local file that was never synced. A stamp is a file's size and time.
    """
    return path.exists() and stamp(path) != Synced.read(path).here


def has_changed_there(path: Path, info: Info) -> bool:
    """Tell whether the remote file was written since it was last sent or fetched.

    That is also true of a remote file that was never synced. `info` is the storage's current
    description of the file.
    """
    return version_there(info) not in Synced.read(path).there


# Fetching


@contextmanager
def temporary_download(path: Path) -> Iterator[Path]:
    """Download the remote version of `path` into a temporary file, and yield that file.

    This lets the caller look at what the storage has without overwriting the local file at `path`.
    The temporary file is deleted when the block ends, unless the caller has moved it, as `adopt`
    does.
    """
    # `cache.building` takes a lock for this path, and lends an empty folder.
    with cache.building(cache.key(str(path))) as scratch:
        yield _download(path, scratch)


def _download(path: Path, folder: Path) -> Path:
    """Download the remote content of `path` into a scratch folder, and return the new file."""
    target = folder / "file"
    with opened(path) as (storage, name):
        storage.get_file(name, str(target))
    return target


def adopt(download: Path, path: Path, info: Info) -> None:
    """Move a downloaded file to `path`, and note that the copy and the storage now agree.

    `info` describes the remote file that was downloaded.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    download.replace(path)
    Synced(stamp(path), [version_there(info)]).write(path)


def fetch(files: Listing) -> None:
    """Bring the copies of these files up to date, several at once, with a progress bar."""
    total_bytes = sum(info["size"] for info in files.values())
    with progress("Downloading", total_bytes) as bar, ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        for size_bytes in pool.map(_fetch_file, files.keys(), files.values()):
            bar.update(size_bytes)


def _fetch_file(path: Path, info: Info) -> int:
    """Bring one copy up to date, and return the file's size in bytes for the progress bar."""
    # This takes the file's lock first, since another process may be fetching the same file.
    with cache.building(cache.key(str(path))) as scratch:
        if _needs_download(path, info):
            adopt(_download(path, scratch), path, info)
    return info["size"]


def _needs_download(path: Path, info: Info) -> bool:
    """Tell whether the cached file at `path` is missing, or may differ from the remote one."""
    if not path.exists():
        return True
    if unsent_run(path):  # never overwrite work that may still await upload
        return False
    has_no_version = info.keys().isdisjoint(_VERSION_KEYS)  # no hash or time to compare
    return has_no_version or has_changed_there(path, info) or has_changed_here(path)
