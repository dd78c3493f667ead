"""Tokens that the user has already: nanoGPT's `.bin` files, llm.c's shards and NumPy's arrays.

They stay where they are. A shard begins with 256 int32: a magic number, a version and the count.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.data import cache
from steadygpt.data.card import Amount, SourceCard
from steadygpt.data.reading.sources import Source
from steadygpt.data.settings import PARTS, Format, Part, TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.tokens.token_file import Segment, TokenChain, TokenFile
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.support.display import progress

HEADER_BYTES = 1024
_SHARD_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_MAGIC = tuple(magic.to_bytes(4, "little") for magic, _ in _SHARD_TYPES)
_NUMPY = b"\x93NUMPY"
_COMPANION = re.compile(r"meta\.pkl|prepare\.py|readme(\.\w+)?", re.IGNORECASE)  # as nanoGPT has
_TOKENS_AT_ONCE = 1 << 20


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4096)


def is_tokens(file: Path) -> bool:
    head = _head(file)
    is_text = b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]
    return head.startswith((*_MAGIC, _NUMPY)) or (file.suffix.lower() == ".bin" and not is_text)


def holds_tokens(source: Source, stated: Format) -> bool:
    files = [file for file in source.files if not _COMPANION.fullmatch(file.name)]
    return stated == "tokens" or (stated == "auto" and bool(files) and all(map(is_tokens, files)))


def token_files(source: Source) -> tuple[Path, ...]:
    files = tuple(file for file in source.files if not _COMPANION.fullmatch(file.name))
    return tuple(file for file in files if file.suffix.lower() in (".bin", ".npy")) or files


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype[Any]
    header: int
    count: int


def _layout(file: Path, label: str, tokenizer: Tokenizer) -> _Layout:
    head, size = _head(file), file.stat().st_size
    if head.startswith(_NUMPY):
        return _array_layout(file, label)
    if head.startswith(_MAGIC):
        magic, version, count = np.frombuffer(head.ljust(12, b"\0"), "<u4", 3).tolist()
        if size >= HEADER_BYTES and (magic, version) not in _SHARD_TYPES:
            raise UserError(f"{label} is a shard of version {version}, and 1 and 7 are known.")
        dtype = np.dtype(_SHARD_TYPES.get((magic, version), "<u2"))
        if size != (expected := HEADER_BYTES + count * dtype.itemsize):
            raise UserError(
                f"{label} is {'cut' if size < expected else 'damaged'}: its header announces "
                f"{expected:,} bytes, and it has {size:,}. Fetch or write it again."
            )
        return _Layout(dtype, HEADER_BYTES, count)
    if size % 2 or not size:
        raise UserError(
            f"{label} is cut: it has {size:,} bytes, and a token takes 2. Write it again."
        )
    pairs = np.frombuffer(head, "<u2")
    if tokenizer.vocab_size > 2**16 or (len(pairs) > 64 and not pairs[1::2].any()):
        raise UserError(
            f"{label} has no header, so its ids are taken for uint16, but they or the tokenizer "
            "need a wider type. Write it as uint16, or with llm.c's header for uint32."
        )
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b\x08")):
        raise UserError(f"{label} is an archive. Unpack it, or save its ids with numpy's save.")
    return _Layout(np.dtype("<u2"), 0, size // 2)


def _array_layout(file: Path, label: str) -> _Layout:
    """The rows of a matrix lie end to end."""
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{label} is cut or holds no ids ({error}). Write it again.") from None
    if array.dtype.kind not in "iu" or not (array.size and array.flags.c_contiguous):
        raise UserError(
            f"{label} holds {array.dtype} in the shape {array.shape}, not ids row after row. "
            "Save them as one flat array of integers."
        )
    return _Layout(array.dtype, array.offset, array.size)


class TokenSource:
    """Its files lie end to end, and a part that has no files of its own is the last tokens."""

    def __init__(self, division: Division, settings: TextSettings, tokenizer: Tokenizer) -> None:
        self.source = source = division.source
        self.tokenizer = tokenizer
        self.division = division
        files = division.token_files
        self.layouts = {file: _layout(file, source.label(file), tokenizer) for file in files}
        by_part = {part: [f for f in division.files(part) if f in self.layouts] for part in PARTS}
        self.files = [file for part in PARTS for file in by_part[part]]
        found = [part for part in PARTS if by_part[part]]
        self.notes = division.notes(found)
        counts = [sum(self.layouts[file].count for file in by_part[part]) for part in PARTS]
        val, test = settings.fractions(division.parts_to_split(found))
        self.method = "cut" if (val or test) and counts[0] else "none"
        cuts = [0, int(counts[0] * (1 - val - test)), int(counts[0] * (1 - test)), counts[0]]
        self.ranges: dict[Part, tuple[int, int]] = dict(zip(PARTS, pairwise(cuts), strict=True))
        for n, part in enumerate(PARTS):
            if part != "train" and counts[n]:
                self.ranges[part] = sum(counts[:n]), sum(counts[: n + 1])

    def segments(self, part: Part, hashes: list[str]) -> list[Segment]:
        (low, high), first, found = self.ranges[part], 0, []
        for file, sha256 in zip(self.files, hashes, strict=True):
            layout = self.layouts[file]
            start, end = max(low, first), min(high, first + layout.count)
            if start < end:
                tokens = TokenFile(file.absolute(), layout.dtype, sha256, layout.header, False)
                found.append(Segment(tokens, start - first, end - start))
            first += layout.count
        return found

    def describe(self) -> tuple[SourceCard, list[str]]:
        """Reads every token, and gives the card and each file's SHA-256."""
        hashes = [cache.file_sha256(file) for file in self.files]
        left_out = self.division.left_out
        skipped = Counter(
            left_out[file] if file in self.layouts else "not a file of tokens"
            for file in {*self.source.files} - {*self.files}
        )
        card = SourceCard(
            self.source.name,
            len(self.files),
            self.method,
            validation_only=self.division.only == "val",
            test_only=self.division.only == "test",
            skipped_files=dict(sorted(skipped.items())),
            dropped_documents={},
            notes=[*self.notes],
            format="tokens",
        )
        with progress("Checking", sum(high - low for low, high in self.ranges.values()), "") as bar:
            for part in PARTS:
                card.parts[part] = amount = Amount()
                for segment in self.segments(part, hashes):
                    self._count(segment, amount)
                    bar.update(segment.count)
        if first := TokenChain([each for part in PARTS for each in self.segments(part, hashes)]):
            text = self.tokenizer.decode(first.read([0], 16)[0])
            card.notes.append(f"{self.source.name}: with this tokenizer it begins {text!r}.")
        return card, hashes

    def _count(self, segment: Segment, amount: Amount) -> None:
        tokenizer, end = self.tokenizer, segment.start + segment.count
        for start in range(segment.start, end, _TOKENS_AT_ONCE):
            ids = segment.file.read([start], min(_TOKENS_AT_ONCE, end - start))[0]
            if ids.max() >= tokenizer.vocab_size or ids.min() < 0:
                place = int(((ids >= tokenizer.vocab_size) | (ids < 0)).argmax())
                raise UserError(
                    f"{self.source.label(segment.file.path)} has the id {ids[place]:,} at token "
                    f"{start + place:,}, and the tokenizer has {tokenizer.vocab_size:,}. "
                    "Set data.tokenizer to the one that made the file."
                )
            counts = np.bincount(ids.astype(np.int64), minlength=tokenizer.vocab_size)
            amount.documents += int(counts[tokenizer.end_of_text])
            if not amount.tokens and ids[0] != tokenizer.end_of_text:
                amount.documents += 1  # the first has no separator before it
            amount.bytes += int(counts @ tokenizer.token_bytes)
            amount.tokens += len(ids)
