"""Where an export goes. It takes its name whole, and removes only what an export has written."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from filelock import Timeout

from steadygpt.data.cache import file_sha256
from steadygpt.errors import UserError
from steadygpt.support import display, locks
from steadygpt.support.files import EXPORT_MANIFEST

GGUF_MARK = "steadygpt.export"  # a key at the start of the file, for the SHA-256 of what follows
UNSEALED = "0" * 64
_TYPE_AND_LENGTH = 12  # the bytes between a GGUF key and its string
# What transformers or PEFT would read along with the export's files, or in place of them.
_LOADED = (
    *("config.json", "generation_config.json", "adapter_config.json", "adapter_model.*"),
    *("model*.safetensors*", "pytorch_model*.bin*", "custom_generate", "chat_template.*"),
    *("additional_chat_templates", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer*.json", "tokenizer.model*", "tekken.json", "vocab.json", "merges.txt"),
)
_RUN_FILES = ("run.json", "*.ckpt", "checkpoints/*.ckpt")

log = logging.getLogger(__name__)


def check_target(target: Path, typed: str, is_folder: bool, overwrite: bool) -> None:
    def refuse(what: str) -> UserError:
        return UserError(f"{typed} {what}. Choose another --output.")

    if target.suffix == ".ckpt" or any(any(target.glob(pattern)) for pattern in _RUN_FILES):
        raise refuse("is the place of a run or its checkpoints, which no export replaces")
    if not target.exists():
        return
    if target.is_dir() != is_folder:
        found, wanted = ("a file", "a folder") if is_folder else ("a folder", "a file")
        raise refuse(f"is {found}, and this format is {wanted}")
    if not (is_folder or (target.is_file() and _header(target)[:4] in (b"GGUF", b""))):
        raise refuse("is not an earlier export, and --overwrite replaces nothing else")
    if not overwrite and (not is_folder or any(target.iterdir())):
        raise UserError(f"{typed} exists already. Choose another --output, or add --overwrite.")


def _header(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(256)


@contextmanager
def scratch_beside(target: Path, typed: str) -> Iterator[Path]:
    """What a killed export leaves is in plain sight, and the next one to that name removes it."""
    folder = target.with_name(f"{target.name}.unfinished-export")
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks.acquire(folder / "lock", timeout=0)
    except Timeout:
        raise UserError(f"Another export is writing {typed}. Wait for it.") from None
    except OSError as error:
        raise UserError(
            f"Cannot write {typed} ({error.strerror}). Choose another --output."
        ) from None
    try:
        shutil.rmtree(folder / "files", ignore_errors=True)
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        shutil.rmtree(folder / "files", ignore_errors=True)
        lock.release()
        with suppress(OSError):
            for file in folder.glob("lock*"):
                file.unlink()
            for empty in (folder, *new_parents):
                empty.rmdir()


def _checksum(file: Path) -> tuple[int, bytes]:
    """Where its digest stands, and what that should be. Tools like llama-quantize copy the key."""
    at = _header(file).find(GGUF_MARK.encode()) + len(GGUF_MARK) + _TYPE_AND_LENGTH
    with file.open("rb") as opened:
        opened.seek(at + len(UNSEALED))
        return at, hashlib.file_digest(opened, "sha256").hexdigest().encode()


def put_file(new: Path, target: Path) -> None:
    at, digest = _checksum(new)
    with new.open("r+b") as opened:
        opened.seek(at)
        opened.write(digest)
    start = _header(target) if target.exists() else b""
    if not start or _checksum(target)[1] in start:  # there is nothing, or it is as we wrote it
        new.replace(target)
        return
    aside = _aside(target)
    _move_all([(target, aside), (new, target)])
    log.info("Set aside %s in %s.", target.name, display.short(aside))


def put_text(text: str, scratch: Path, target: Path) -> Path:
    """Its last line is a comment with the hash of the rest, by which an edit shows."""

    def sealed(body: bytes) -> bytes:
        return body + b"# %s\n" % hashlib.sha256(body).hexdigest().encode()

    (new := scratch / target.name).write_bytes(sealed(text.encode("utf-8", "surrogateescape")))
    old = target.read_bytes() if target.is_file() else b""
    if target.exists() and old != sealed(old[: -len(sealed(b""))]):
        aside = _aside(target)
        target.replace(aside)
        log.info("Set aside %s in %s.", target.name, display.short(aside))
    return new.replace(target)


def put_folder(new: Path, target: Path) -> None:
    """The folder has another name while its files change, so it is never seen with some of each."""
    files = sorted(new.iterdir())
    hashes = {file.name: file_sha256(file) for file in files}
    (new / EXPORT_MANIFEST).write_text(json.dumps(hashes, indent=2))
    held = target.with_name(f"{target.name}.half-replaced")
    old = target if target.exists() else held  # which a killed export may have left
    if not old.exists():
        new.rename(target)
        return
    ours, patterns = _written_by_us(old), [*_LOADED, EXPORT_MANIFEST, *map(str.lower, hashes)]
    others = sorted({entry.name for entry in old.iterdir()} - ours)
    in_the_way = [n for n in others if any(fnmatchcase(n.lower(), each) for each in patterns)]
    replaced, aside = new / "replaced", _aside(target)
    moves = [(target, held)] if old == target else []
    moves += [(held / name, replaced / name) for name in sorted(ours)]
    moves += [(held / name, aside / name) for name in in_the_way]
    moves += [(new / name, held / name) for name in (EXPORT_MANIFEST, *hashes)]
    try:
        _move_all([*moves, (held, target)])
    finally:
        with suppress(OSError):
            aside.rmdir()
    if in_the_way:
        log.info("Set aside %s in %s.", display.first_and_more(in_the_way), display.short(aside))


def _written_by_us(folder: Path) -> set[str]:
    """The files that are still as an export wrote them."""
    try:
        hashes = dict(json.loads((folder / EXPORT_MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()
    listed = (file for file in folder.iterdir() if file.name in hashes and file.is_file())
    return {EXPORT_MANIFEST} | {
        file.name for file in listed if file_sha256(file) == hashes[file.name]
    }


def _aside(target: Path) -> Path:
    names = (target.with_name(f"{target.name}.set_aside_{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """All of them, or none."""
    done = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(exist_ok=True)
            source.replace(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.replace(source)
        raise
