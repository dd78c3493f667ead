"""Where an export goes. It appears only when complete, and removes only an earlier export.

An export is written in a scratch folder, and then moved to the target, which is `--output`. Each
kind of export carries a hash of itself, by which a later export knows that it is unedited and may
be replaced. In a GGUF file, the hash is the value of a header key of ours, the "mark". Anything
else that is in the way is "set aside": moved to a free name beside the target.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import Timeout

from steadygpt.data.cache import file_sha256
from steadygpt.errors import UserError
from steadygpt.support import display, locks
from steadygpt.support.files import EXPORT_MANIFEST

GGUF_MARK = "steadygpt.export"  # a key at the start of the file, for the SHA-256 of what follows
UNSEALED = "0" * 64  # the key's value until that hash is known
_TYPE_AND_LENGTH_BYTES = 12  # between a GGUF key and its string
_HEADER_BYTES = 256  # enough to hold the key and its value
# What transformers or PEFT would read along with the export's files, or in place of them.
_LOADED_WITH_A_MODEL = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "adapter_model.*",
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "custom_generate",
    "chat_template.*",
    "additional_chat_templates",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "tekken.json",
    "vocab.json",
    "merges.txt",
)
_RUN_FILES = ("run.json", "*.ckpt", "checkpoints/*.ckpt")

log = logging.getLogger(__name__)


def check_target(target: Path, typed_output: str, is_folder: bool, overwrite: bool) -> None:
    """Refuse an `--output` that this export may not write to."""

    def refusal(reason: str) -> UserError:
        return UserError(f"{typed_output} {reason}. Choose another --output.")

    if _belongs_to_a_run(target):
        raise refusal("is the place of a run or its checkpoints, which no export replaces")
    if not target.exists():
        return
    if is_folder and not target.is_dir():
        raise refusal("is a file, and this format is a folder")
    if not is_folder and target.is_dir():
        raise refusal("is a folder, and this format is a file")
    if not is_folder and not _is_gguf_or_empty(target):  # GGUF is the only format that is a file
        raise refusal("is not an earlier export, and --overwrite replaces nothing else")
    is_empty_folder = is_folder and not any(target.iterdir())
    if not (overwrite or is_empty_folder):
        raise UserError(
            f"{typed_output} exists already. Choose another --output, or add --overwrite."
        )


def _belongs_to_a_run(path: Path) -> bool:
    """Tell whether the path names a checkpoint, a run's folder or a folder of checkpoints."""
    return path.suffix == ".ckpt" or any(any(path.glob(pattern)) for pattern in _RUN_FILES)


def _is_gguf_or_empty(file: Path) -> bool:
    """Tell whether this is a GGUF file or an empty file, the only files `--overwrite` accepts."""
    return file.is_file() and _header(file)[:4] in (b"GGUF", b"")


def _header(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(_HEADER_BYTES)


@contextmanager
def scratch_beside(target: Path, typed_output: str) -> Iterator[Path]:
    """Yield an empty folder beside the target, and lock the target against other exports.

    Being beside the target, the finished files can be moved there by a rename. If an export is
    killed, the next export to the same target removes the leftover folder.
    """
    folder = target.with_name(f"{target.name}.unfinished-export")
    new_parents = [parent for parent in folder.parents if not parent.exists()]  # to tidy away
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks.acquire(folder / "lock", timeout=0)
    except Timeout:
        raise UserError(f"Another export is writing {typed_output}. Wait for it.") from None
    except OSError as error:
        raise UserError(
            f"Cannot write {typed_output} ({error.strerror}). Choose another --output."
        ) from None

    scratch = folder / "files"
    try:
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed export has left
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
        # Remove the folders that we created. `rmdir` raises at the first folder that is not empty,
        # like the parent of a finished export, and that folder and its parents must stay.
        with suppress(OSError):
            for file in folder.glob("lock*"):
                file.unlink()
            for created in (folder, *new_parents):
                created.rmdir()


# A GGUF file


def put_file(new: Path, target: Path) -> None:
    """Write a new GGUF file's hash over the placeholder in its header, and move it to the target.

    An existing file is replaced if it is an unedited export, and otherwise renamed and kept.
    """
    with new.open("r+b") as opened:
        digest = _gguf_digest(new)
        opened.seek(_digest_offset(new))
        opened.write(digest)

    if _may_replace_gguf(target):
        new.replace(target)
        return
    aside = _free_name_aside(target)
    _move_all([(target, aside), (new, target)])
    log.info("Set aside %s in %s.", target.name, display.short(aside))


def _may_replace_gguf(file: Path) -> bool:
    """Tell whether the file is missing, empty, or still as an export wrote it.

    An export stores its own hash in its header. The hash is recomputed here, because tools like
    llama-quantize copy the header into a changed file.
    """
    header = _header(file) if file.exists() else b""
    return not header or _gguf_digest(file) in header


def _digest_offset(file: Path) -> int:
    """Return the byte offset at which a GGUF export stores its own hash, under `GGUF_MARK`.

    For a file without that key the offset means nothing, and the hash then fails to match.
    """
    key_start = _header(file).find(GGUF_MARK.encode())
    key_end = key_start + len(GGUF_MARK)
    return key_end + _TYPE_AND_LENGTH_BYTES


def _gguf_digest(file: Path) -> bytes:
    """Return the SHA-256, in hex, of all the bytes after the hash that the file stores."""
    with file.open("rb") as opened:
        stored_hash_end = _digest_offset(file) + len(UNSEALED)  # as long as any hash
        opened.seek(stored_hash_end)
        return hashlib.file_digest(opened, "sha256").hexdigest().encode()


# A Modelfile


def put_text(text: str, scratch: Path, target: Path) -> Path:
    """Write a text file with its hash as the last line, and return its path.

    The hash lets a later export tell whether the user has edited the file. An unedited file at the
    target is replaced, and any other is renamed and kept.
    """
    body = text.encode("utf-8", "surrogateescape")
    new = scratch / target.name
    new.write_bytes(body + _hash_line(body))
    if target.exists() and not _is_unedited_text(target):
        aside = _free_name_aside(target)
        target.replace(aside)
        log.info("Set aside %s in %s.", target.name, display.short(aside))
    return new.replace(target)


def _hash_line(body: bytes) -> bytes:
    """Return the last line of a Modelfile: a comment with the hash of all before it."""
    return f"# {hashlib.sha256(body).hexdigest()}\n".encode()


def _is_unedited_text(file: Path) -> bool:
    """Tell whether the file's last line is still the hash of the rest."""
    if not file.is_file():
        return False
    content = file.read_bytes()
    hash_line_bytes = len(_hash_line(b""))  # the same for any body
    body = content[:-hash_line_bytes]
    return content == body + _hash_line(body)


# A folder


def put_folder(new: Path, target: Path) -> list[str]:
    """Move the files in `new` to the target folder, with a manifest of their hashes.

    Return the names of all of them, the manifest's too.
    """
    hashes = {file.name: file_sha256(file) for file in sorted(new.iterdir())}
    (new / EXPORT_MANIFEST).write_text(json.dumps(hashes, indent=2))
    names = [EXPORT_MANIFEST, *hashes]
    # An export that was killed midway may have left the target renamed to NAME.half-replaced.
    if target.exists() or _temporary_name(target).exists():
        _replace_model(new, names, target)
    else:
        new.rename(target)
    return names


def _temporary_name(target: Path) -> Path:
    """Return the temporary name that the target folder has while its files are replaced."""
    return target.with_name(f"{target.name}.half-replaced")


def _replace_model(new_folder: Path, new_names: list[str], target: Path) -> None:
    """Move the new files into an existing folder, whose unrelated files stay.

    The moves are listed first and then made together, so that a failure undoes them all.
    """
    # The folder has a temporary name during the change, so that nothing loads a mix of files.
    renamed_target = _temporary_name(target)
    moves = []  # (source, destination), in the order in which they are made
    if target.exists():
        old = target
        moves.append((target, renamed_target))
    else:
        old = renamed_target  # a killed export has already renamed the folder

    # An earlier export's files go into `new_folder`, which the caller removes. This can be undone.
    exported = _unedited_exported_files(old)
    moves += [(renamed_target / name, new_folder / "replaced" / name) for name in sorted(exported)]

    # Of the user's own files, only those that would clash with the new model are moved out.
    others = sorted({entry.name for entry in old.iterdir()} - exported)
    in_the_way = [name for name in others if _is_in_the_way(name, new_names)]
    aside = _free_name_aside(target)
    moves += [(renamed_target / name, aside / name) for name in in_the_way]

    moves += [(new_folder / name, renamed_target / name) for name in new_names]
    moves.append((renamed_target, target))
    try:
        _move_all(moves)
    finally:
        with suppress(OSError):
            aside.rmdir()  # succeeds only if undone moves have left the folder empty
    if in_the_way:
        log.info("Set aside %s in %s.", display.first_and_more(in_the_way), display.short(aside))


def _is_in_the_way(name: str, new_names: Collection[str]) -> bool:
    """Tell whether a file would be overwritten by the new ones, or be loaded along with them.

    Case is ignored, as some file systems ignore it.
    """
    patterns = (*_LOADED_WITH_A_MODEL, *new_names)
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def _unedited_exported_files(folder: Path) -> set[str]:
    """Return the names of the files that are still as an export wrote them.

    Only these may be deleted. A folder without a readable manifest has none.
    """
    try:
        hashes = dict(json.loads((folder / EXPORT_MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()
    names = {EXPORT_MANIFEST}
    for file in folder.iterdir():
        if file.name in hashes and file.is_file() and file_sha256(file) == hashes[file.name]:
            names.add(file.name)
    return names


# Moving


def _free_name_aside(target: Path) -> Path:
    """Return the first of `NAME.set_aside_1`, `NAME.set_aside_2` and so on that is not taken."""
    number = 1
    while target.with_name(f"{target.name}.set_aside_{number}").exists():
        number += 1
    return target.with_name(f"{target.name}.set_aside_{number}")


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Move each source to its destination. If one fails, move the earlier ones back."""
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
