"""Recognizing files of tokens: nanoGPT's `.bin` files, llm.c's shards and NumPy's arrays.

`token_source.py` reads them.
"""

import re
from pathlib import Path

from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import Format

# The type of a shard's ids, by the magic number and the version with which it begins.
SHARD_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
SHARD_MAGICS = tuple(magic.to_bytes(4, "little") for magic, _ in SHARD_TYPES)
NUMPY_MAGIC = b"\x93NUMPY"
# What nanoGPT keeps beside its train.bin: meta.pkl, prepare.py and readme.md.
_COMPANION = re.compile(r"meta\.pkl|prepare\.py|readme(\.\w+)?", re.IGNORECASE)


def first_bytes(file: Path) -> bytes:
    """Read enough of a file's start to tell its format."""
    with file.open("rb") as opened:
        return opened.read(4096)


def is_tokens(file: Path) -> bool:
    """Tell whether a file holds token ids: an llm.c shard, a NumPy array or a binary `.bin`."""
    head = first_bytes(file)
    if head.startswith((*SHARD_MAGICS, NUMPY_MAGIC)):
        return True
    decoded = head.decode(errors="replace")[:-1]  # the last character may be cut in two
    is_text = b"\0" not in head and "\ufffd" not in decoded
    return file.suffix.lower() == ".bin" and not is_text


def holds_tokens(source: Source, stated: Format) -> bool:
    """Tell whether a source is read as token ids, and not as text.

    `stated` is `data.format`. If that is `auto`, all the source's files must be files of tokens.
    """
    if stated != "auto":
        return stated == "tokens"
    files = _without_companions(source)
    return bool(files) and all(is_tokens(file) for file in files)


def token_files(source: Source) -> tuple[Path, ...]:
    """Return a source's `.bin` and `.npy` files, or files of any suffix if it has none of those."""
    files = _without_companions(source)
    by_suffix = tuple(file for file in files if file.suffix.lower() in (".bin", ".npy"))
    return by_suffix or files


def _without_companions(source: Source) -> tuple[Path, ...]:
    """Return a source's files without those that nanoGPT keeps beside its tokens."""
    return tuple(file for file in source.files if not _COMPANION.fullmatch(file.name))
