"""Tokens that the user has already: nanoGPT's `.bin` files, and llm.c's shards.

They stay where they are. A shard begins with 256 int32: a magic number, a version and the count.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.data import cache
from steadygpt.data.card import Amount, SourceCard
from steadygpt.data.settings import PARTS, Format, Part, TextSettings
from steadygpt.data.sources import Source
from steadygpt.data.token_file import Stretch, TokenChain, TokenFile
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.support.display import progress

HEADER_BYTES = 1024
_SHARD_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_MAGIC = tuple(magic.to_bytes(4, "little") for magic, _ in _SHARD_TYPES)
_NUMPY = b"\x93NUMPY"
_VALIDATION = re.compile(r"(^|[\W_])val(id|idation)?[\W_\d]", re.IGNORECASE)
_TOKENS_AT_ONCE = 1 << 20


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(4096)


def is_tokens(file: Path) -> bool:
    head = _head(file)
    is_text = b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]
    return head.startswith((*_MAGIC, _NUMPY)) or (file.suffix.lower() == ".bin" and not is_text)


def holds_tokens(source: Source, stated: Format) -> bool:
    files = [file for file in source.files if file.name != "meta.pkl"]  # nanoGPT's own
    return stated == "tokens" or (stated == "auto" and bool(files) and all(map(is_tokens, files)))


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype[Any]
    header: int
    count: int


def _layout(file: Path, label: str, tokenizer: Tokenizer) -> _Layout:
    head, size = _head(file), file.stat().st_size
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
    if head.startswith((_NUMPY, b"PK\x03\x04", b"\x1f\x8b\x08")):
        raise UserError(
            f"{label} is an array file or an archive. Write its ids with numpy's tofile."
        )
    return _Layout(np.dtype("<u2"), 0, size // 2)


class TokenSource:
    """Its files lie end to end, and the held-out parts are its last tokens."""

    def __init__(
        self, source: Source, settings: TextSettings, tokenizer: Tokenizer, validation_only: bool
    ) -> None:
        self.source, self.tokenizer, self.validation_only = source, tokenizer, validation_only
        files = [file for file in source.files if file.suffix.lower() == ".bin"]
        files = files or [file for file in source.files if file.name != "meta.pkl"]
        self.notes, for_validation = [], [file for file in files if _VALIDATION.search(file.name)]
        if validation_only or len(for_validation) == len(files):
            for_validation = []
        elif for_validation:
            use = "left out" if settings.val_paths else "the validation set"
            self.notes.append(f"{source.label(for_validation[0])}: {use}, by its name.")
        self.files = [file for file in files if file not in for_validation]
        self.layouts = {file: _layout(file, source.label(file), tokenizer) for file in files}
        total = sum(self.layouts[file].count for file in self.files)
        test = Fraction(str(settings.test_fraction))
        val = Fraction(0 if settings.val_paths or for_validation else str(settings.val_fraction))
        bounds = [0, int(total * (1 - val - test)), int(total * (1 - test)), total]
        bounds = [0, 0, total, total] if validation_only else bounds
        self.method = "cut" if (val or test) and not validation_only else "none"
        self.ranges: dict[Part, tuple[int, int]] = {
            part: (bounds[n], bounds[n + 1]) for n, part in enumerate(PARTS)
        }
        if for_validation and not settings.val_paths:
            self.files += for_validation
            self.ranges["val"] = total, sum(layout.count for layout in self.layouts.values())

    def stretches(self, part: Part, hashes: list[str]) -> list[Stretch]:
        (low, high), first, found = self.ranges[part], 0, []
        for file, sha256 in zip(self.files, hashes, strict=True):
            layout = self.layouts[file]
            start, end = max(low, first), min(high, first + layout.count)
            if start < end:
                tokens = TokenFile(file.absolute(), layout.dtype, sha256, layout.header, False)
                found.append(Stretch(tokens, start - first, end - start))
            first += layout.count
        return found

    def describe(self) -> tuple[SourceCard, list[str]]:
        """Reads every token, and gives the card and each file's SHA-256."""
        hashes = [cache.file_sha256(file) for file in self.files]
        others = len(self.source.files) - len(self.layouts)
        skipped = {"not a file of tokens": others} if others else {}
        card = SourceCard(
            self.source.name, len(self.files), self.method, self.validation_only, skipped, {}, []
        )
        with progress("Checking", sum(high - low for low, high in self.ranges.values()), "") as bar:
            for part in PARTS:
                card.parts[part] = amount = Amount()
                for stretch in self.stretches(part, hashes):
                    self._count(stretch, amount)
                    bar.update(stretch.count)
        first = TokenChain(self.stretches("val" if self.validation_only else "train", hashes))
        ids = first.read([0], 16)[0]
        begins = (
            f"{self.source.name}: with this tokenizer it begins {self.tokenizer.decode(ids)!r}."
        )
        card.notes = [*self.notes, begins]
        return card, hashes

    def _count(self, stretch: Stretch, amount: Amount) -> None:
        tokenizer, end = self.tokenizer, stretch.start + stretch.count
        for start in range(stretch.start, end, _TOKENS_AT_ONCE):
            ids = stretch.file.read([start], min(_TOKENS_AT_ONCE, end - start))[0]
            if ids.max() >= tokenizer.vocab_size:
                place = int((ids >= tokenizer.vocab_size).argmax())
                raise UserError(
                    f"{self.source.label(stretch.file.path)} has the id {ids[place]:,} at token "
                    f"{start + place:,}, and the tokenizer has {tokenizer.vocab_size:,}. "
                    "Set data.tokenizer to the one that made the file."
                )
            counts = np.bincount(ids, minlength=tokenizer.vocab_size)
            opens = not amount.tokens and ids[0] != tokenizer.end_of_text
            amount.documents += int(counts[tokenizer.end_of_text] + opens)
            amount.bytes += int(counts @ tokenizer.token_bytes)
            amount.tokens += len(ids)
