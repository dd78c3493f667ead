"""Reading from any storage that fsspec knows. Each URL has its own place in the cache."""

import glob
import json
import re
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steadygpt.data import cache
from steadygpt.errors import SteadyError, UserError
from steadygpt.support.display import progress, short
from steadygpt.support.files import REMOTE, UNSENT, url_of, write_text

Listing = dict[Path, dict[str, Any]]  # each file's place in the cache, and what its storage says

_URL = re.compile(r"([a-z][a-z0-9+.:-]+://[^/]*)/?(.*)", re.IGNORECASE | re.DOTALL)
_FILES_AT_ONCE = 8
_SIGNS_OF_CHANGE = ("ETag", "etag", "mtime", "modify", "created")  # each storage has its own


def is_remote(name: str) -> bool:
    return bool(_URL.fullmatch(name)) and not name.lower().startswith(("http:", "https:", "file:"))


def local_path(name: str | Path) -> Path:
    """The path itself, or for a URL its place in the cache. Nothing is fetched."""
    if not (match := _URL.fullmatch(name := str(name))):
        return Path(name).expanduser()
    if name.lower().startswith("file://"):
        from fsspec.core import strip_protocol

        return Path(strip_protocol(name))
    storage, inside = match.groups()
    if re.search(r"://.*:.*@", storage) or re.search(r"\?\w+=", inside):
        raise UserError(
            f"The {storage.partition(':')[0]} URL holds a password or a query, which would be "
            "saved with the run. Leave it out, and give credentials through the environment."
        )
    if not is_remote(name):
        raise UserError("A run cannot be kept at an http URL. Name a folder, or one like s3://…")
    if "://" in inside or ".." in inside.split("/"):
        raise UserError(f"{name} holds .. or a second URL. Name the place directly.")
    return cache.entry(REMOTE, urllib.parse.quote(storage, safe="")).absolute() / inside.strip("/")


def output_path(name: str) -> Path:
    if is_remote(name) or name.lower().startswith(("http://", "https://")):
        raise UserError("--output takes a local path. Write it here, and then upload it.")
    return local_path(name)


@contextmanager
def storage_of(path: Path) -> Iterator[tuple[Any, str]]:
    """The filesystem, and the name that `path` has in it."""
    import fsspec

    try:
        storage, name = fsspec.url_to_fs(url_of(path))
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


def listing(path: Path, pattern: str = "") -> Listing:
    """The file at `path`, or those below it, or those below whatever `pattern` matches there."""
    with storage_of(path) as (storage, name):
        found: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            matches = storage.glob(f"{name}/{pattern}", detail=True) if pattern else {name: {}}
            for match, info in matches.items():
                is_file = info.get("type") == "file"
                found |= {match: info} if is_file else storage.find(match, detail=True)
    inside = {key.lstrip("/").removeprefix(name.lstrip("/")): info for key, info in found.items()}
    return {
        path / key.lstrip("/"): info
        for key, info in inside.items()
        if key[:1] in ("", "/") and not key.endswith("/") and ".." not in key.split("/")
    }


def split_pattern(path: Path) -> tuple[Path, str]:
    """The folder before the first wildcard, and the rest."""
    plain = next((n for n, part in enumerate(path.parts) if glob.has_magic(part)), len(path.parts))
    return Path(*path.parts[:plain]), "/".join(path.parts[plain:])


def is_unsent(path: Path) -> bool:
    """Whether it lies in a run's copy that may be ahead of the remote one."""
    return any((folder / UNSENT).exists() for folder in path.parents)


def fetch(files: Listing) -> None:
    """Those that have changed, here or there, since they were last fetched."""
    with (
        progress("Downloading", sum(info["size"] for info in files.values())) as bar,
        ThreadPoolExecutor(_FILES_AT_ONCE) as pool,
    ):
        for size in pool.map(_fetch_file, files, files.values()):
            bar.update(size)


def _fetch_file(path: Path, info: dict[str, Any]) -> int:
    key = cache.key(str(path))
    memo = cache.entry("fingerprints", key)
    with cache.building(key) as scratch:
        is_same = path.exists() and memo.exists() and memo.read_text() == _stamp(path, info)
        if not (is_same or (path.exists() and is_unsent(path))):
            with storage_of(path) as (storage, name):
                storage.get_file(name, str(scratch / "file"))
            path.parent.mkdir(parents=True, exist_ok=True)
            (scratch / "file").replace(path)
            if any(sign in info for sign in _SIGNS_OF_CHANGE):
                write_text(memo, _stamp(path, info))
    return info["size"]


def _stamp(path: Path, info: dict[str, Any]) -> str:
    sign, stat = next((info[key] for key in _SIGNS_OF_CHANGE if key in info), None), path.stat()
    return json.dumps([info["size"], str(sign), stat.st_size, stat.st_mtime_ns])
