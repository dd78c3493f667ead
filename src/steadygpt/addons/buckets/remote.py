"""Reading from any storage that fsspec knows. Each URL has its own copy in the cache."""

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

Info = dict[str, Any]  # what a storage says of a file
Listing = dict[Path, Info]  # by each file's copy

_FILES_AT_ONCE = 8
_VERSION_KEYS = ("ETag", "crc32c", "etag", "mtime", "modify", "created")  # by the storage


@contextmanager
def storage_of(path: Path) -> Iterator[tuple[Any, str]]:
    """The filesystem, and the name that `path` has in it."""
    import fsspec

    try:
        storage, name = fsspec.url_to_fs(Place.of(path).typed)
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


@contextmanager
def maybe_missing(storage: Any, name: str) -> Iterator[None]:
    """For keys that are limited to a prefix, S3 says "forbidden" of a file that is not there."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        folder, _, last = name.rpartition("/")
        if not storage.async_impl or storage.find(folder, prefix=last):
            raise


def make_folder(storage: Any, name: str) -> None:
    if not storage.async_impl:  # an object store has no folders, and would make a bucket
        storage.makedirs(name, exist_ok=True)


def listing(path: Path, pattern: str = "") -> Listing:
    """The file at `path`, or those below it, or those below whatever `pattern` matches there."""
    with storage_of(path) as (storage, name):
        found: dict[str, Any] = {}
        with maybe_missing(storage, name):
            matches = storage.glob(f"{name}/{pattern}", detail=True) if pattern else {name: {}}
            for match, info in matches.items():
                if info.get("type") == "file":
                    found[match] = info
                else:
                    found |= _files_at(storage, match)
    inside = {key.lstrip("/").removeprefix(name.lstrip("/")): info for key, info in found.items()}
    return {
        path / key.lstrip("/"): info
        for key, info in inside.items()
        if key[:1] in ("", "/") and not key.endswith("/") and ".." not in key.split("/")
    }


def _files_at(storage: Any, name: str) -> dict[str, Info]:
    found = storage.find(name, detail=True)
    if isinstance(found, dict):
        return found
    return {file: storage.info(file) for file in found}  # adlfs gives one file's name alone


def children(folder: Path) -> list[Path]:
    with storage_of(folder) as (storage, name), maybe_missing(storage, name):
        return [folder / each.rstrip("/").rpartition("/")[2] for each in storage.ls(name, False)]
    return []


def unsent_run(path: Path) -> Path | None:
    """The copy of a run in which `path` lies, if that copy may be ahead of the remote one."""
    return next((run for run in (path, *path.parents) if (run / UNSENT).exists()), None)


def version_there(info: Info) -> str:
    return f"{info['size']} {next((info[key] for key in _VERSION_KEYS if key in info), '')}"


@dataclass
class Synced:
    """What each side held when a file was last sent or fetched. It lies beside the copy."""

    here: str = ""
    there: list[str] = field(default_factory=list)  # during an upload, the old one and the new

    @classmethod
    def of(cls, path: Path) -> "Synced":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(_record_of(path).read_bytes()))
        return cls()

    def write(self, path: Path) -> None:
        _record_of(path).parent.mkdir(parents=True, exist_ok=True)
        write_text(_record_of(path), json.dumps(vars(self)))


def _record_of(path: Path) -> Path:
    return path.parent / ".synced" / cache.key(path.name)


def forget(path: Path) -> None:
    _record_of(path).unlink(missing_ok=True)


def has_changed_here(path: Path) -> bool:
    return path.exists() and stamp(path) != Synced.of(path).here


def has_changed_there(path: Path, info: Info) -> bool:
    return version_there(info) not in Synced.of(path).there


def get(path: Path, target: Path) -> Path:
    with storage_of(path) as (storage, name):
        storage.get_file(name, str(target))
    return target


def adopt(download: Path, path: Path, info: Info) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    download.replace(path)
    Synced(stamp(path), [version_there(info)]).write(path)


def fetch(files: Listing) -> None:
    """Those that have changed, here or there, since they were last fetched."""
    with (
        progress("Downloading", sum(info["size"] for info in files.values())) as bar,
        ThreadPoolExecutor(_FILES_AT_ONCE) as pool,
    ):
        for size in pool.map(_fetch_file, files, files.values()):
            bar.update(size)


def _fetch_file(path: Path, info: Info) -> int:
    with cache.building(cache.key(str(path))) as scratch:
        may_differ = info.keys().isdisjoint(_VERSION_KEYS) or has_changed_there(path, info)
        if not path.exists() or ((may_differ or has_changed_here(path)) and not unsent_run(path)):
            adopt(get(path, scratch / "file"), path, info)
    return info["size"]
