"""Reading the user's own files of tokens where they are, without a copy in the cache.

A *part* is the training, validation or test set. A `Division` says which part each file is in. A
source's *card* is its entry in the summary of the data.
"""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.data import cache
from steadygpt.data.card import Amount, SourceCard
from steadygpt.data.reading.pretokenized import NUMPY_MAGIC, SHARD_MAGICS, SHARD_TYPES, first_bytes
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.tokens.token_file import Segment, TokenChain, TokenFile
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.support.display import progress

SHARD_HEADER_BYTES = 1024  # 256 int32. The first three are a magic number, a version and the count
_ARCHIVE_MAGICS = (b"PK\x03\x04", b"\x1f\x8b\x08")  # zip and gzip
_ENOUGH_IDS_TO_JUDGE = 64
_TOKENS_AT_ONCE = 1 << 20
_SHOWN_TOKENS = 16


@dataclass(frozen=True)
class _Layout:
    """Where a file's ids lie, and their type."""

    dtype: np.dtype[Any]
    header_bytes: int
    token_count: int


def _layout(file: Path, label: str, tokenizer: Tokenizer) -> _Layout:
    """Tell a file's format by its first bytes, and return its layout. Refuse a damaged file."""
    head = first_bytes(file)
    size_bytes = file.stat().st_size
    if head.startswith(NUMPY_MAGIC):
        return _array_layout(file, label)
    if head.startswith(SHARD_MAGICS):
        return _shard_layout(head, size_bytes, label)
    return _headerless_layout(head, size_bytes, label, tokenizer)


def _array_layout(file: Path, label: str) -> _Layout:
    """Return the layout of an array of NumPy. The rows of a matrix are read end to end."""
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{label} is cut or holds no ids ({error}). Write it again.") from None
    holds_integers = array.dtype.kind in "iu"
    if not (holds_integers and array.size and array.flags.c_contiguous):
        raise UserError(
            f"{label} holds {array.dtype} in the shape {array.shape}, not ids row after row. "
            "Save them as one flat array of integers."
        )
    return _Layout(array.dtype, array.offset, array.size)


def _shard_layout(head: bytes, size_bytes: int, label: str) -> _Layout:
    """Return the layout of a shard of llm.c, whose size must be the one that its header states."""
    # A file that ends within its header is padded here, and refused below as cut.
    padded_head = head.ljust(SHARD_HEADER_BYTES, b"\0")
    magic, version, token_count = np.frombuffer(padded_head, "<u4", count=3).tolist()
    if size_bytes >= SHARD_HEADER_BYTES and (magic, version) not in SHARD_TYPES:
        raise UserError(f"{label} is a shard of version {version}, and 1 and 7 are known.")
    # The default type serves only a file that ends within its header.
    dtype = np.dtype(SHARD_TYPES.get((magic, version), "<u2"))
    expected_bytes = SHARD_HEADER_BYTES + token_count * dtype.itemsize
    if size_bytes != expected_bytes:
        fault = "cut" if size_bytes < expected_bytes else "damaged"
        raise UserError(
            f"{label} is {fault}: its header announces {expected_bytes:,} bytes, "
            f"and it has {size_bytes:,}. Fetch or write it again."
        )
    return _Layout(dtype, SHARD_HEADER_BYTES, token_count)


def _headerless_layout(head: bytes, size_bytes: int, label: str, tokenizer: Tokenizer) -> _Layout:
    """Return the layout of a file of bare uint16 ids, as nanoGPT writes them.

    No header confirms that format, so refuse a file that shows signs of being something else.
    """
    if size_bytes == 0 or size_bytes % 2 != 0:
        raise UserError(
            f"{label} is cut: it has {size_bytes:,} bytes, and a token takes 2. Write it again."
        )
    # If small ids of a wider type are read as uint16, every second one is 0.
    ids = np.frombuffer(head, "<u2")
    seems_wider = len(ids) > _ENOUGH_IDS_TO_JUDGE and not ids[1::2].any()
    if seems_wider or tokenizer.vocab_size > 2**16:
        raise UserError(
            f"{label} has no header, so its ids are taken for uint16, but they or the tokenizer "
            "need a wider type. Write it as uint16, or with llm.c's header for uint32."
        )
    # An archive of even size would else pass for ids.
    if head.startswith(_ARCHIVE_MAGICS):
        raise UserError(f"{label} is an archive. Unpack it, or save its ids with numpy's save.")
    return _Layout(np.dtype("<u2"), 0, size_bytes // 2)


class TokenSource:
    """A source whose files hold tokens.

    Its files count as lying end to end: those for training, then validation, then test. A held-out
    part that has no files of its own is cut from the end of the training tokens.
    """

    def __init__(self, division: Division, settings: TextSettings, tokenizer: Tokenizer) -> None:
        """Read the files' headers, and work out the token range of each part: train, val and test.

        `division` says which of the source's files belong to which part.
        """
        self.source = division.source
        self.tokenizer = tokenizer
        self.division = division
        self.layouts = {
            file: _layout(file, self.source.label(file), tokenizer) for file in division.token_files
        }

        self.files: list[Path] = []
        token_counts: dict[Part, int] = {}
        parts_with_files: list[Part] = []
        for part in PARTS:
            files = [file for file in division.files(part) if file in self.layouts]
            self.files += files
            token_counts[part] = sum(self.layouts[file].token_count for file in files)
            if files:
                parts_with_files.append(part)
        self.notes = division.notes(parts_with_files)

        # A held-out part without files of its own is cut from the training tokens.
        parts_to_cut = division.parts_to_split(parts_with_files)
        val_fraction, test_fraction = settings.fractions(parts_to_cut)
        is_cut = (val_fraction or test_fraction) and token_counts["train"]
        self.method = "cut" if is_cut else "none"  # how it was split, for the source's card
        self.ranges = _ranges(token_counts, val_fraction, test_fraction)

    def segments(self, part: Part, hashes: list[str]) -> list[Segment]:
        """Return the piece of each file that belongs to a part (train, val or test).

        `hashes` has the SHA-256 of each of `self.files`, by which a later change to a file shows.
        """
        part_start, part_end = self.ranges[part]
        segments = []
        # Each start and end counts tokens through all files, laid end to end.
        file_start = 0
        for file, sha256 in zip(self.files, hashes, strict=True):
            layout = self.layouts[file]
            file_end = file_start + layout.token_count
            overlap_start = max(part_start, file_start)
            overlap_end = min(part_end, file_end)
            if overlap_start < overlap_end:
                path = file.absolute()
                tokens = TokenFile(path, layout.dtype, sha256, layout.header_bytes, is_ours=False)
                start_in_file = overlap_start - file_start
                segments.append(Segment(tokens, start_in_file, count=overlap_end - overlap_start))
            file_start = file_end
        return segments

    def describe(self) -> tuple[SourceCard, list[str]]:
        """Check and count every token. Return the source's card, and each file's SHA-256."""
        hashes = [cache.file_sha256(file) for file in self.files]
        card = SourceCard(
            self.source.name,
            len(self.files),
            self.method,
            validation_only=self.division.only_part == "val",
            test_only=self.division.only_part == "test",
            skipped_files=self._skipped_files(),
            dropped_documents={},
            notes=list(self.notes),
            format="tokens",
        )

        all_segments = []
        total_tokens = sum(end - start for start, end in self.ranges.values())
        with progress("Checking", total_tokens, "") as bar:
            for part in PARTS:
                card.parts[part] = Amount()
                for segment in self.segments(part, hashes):
                    self._count(segment, card.parts[part])
                    all_segments.append(segment)
                    bar.update(segment.count)

        # Ids do not tell which tokenizer made them, but the user can see that from their text.
        all_tokens = TokenChain(all_segments)
        if len(all_tokens) > 0:
            text = self.tokenizer.decode(all_tokens.read([0], _SHOWN_TOKENS)[0])
            card.notes.append(f"{self.source.name}: with this tokenizer it begins {text!r}.")
        return card, hashes

    def _skipped_files(self) -> dict[str, int]:
        """Count the source's unused files, by the reason for which each is left out."""
        # `layouts` has all token files. One is unused if, say, it is val.bin and data.val_path
        # gives another validation set.
        reasons = Counter(
            self.division.left_out[file] if file in self.layouts else "not a file of tokens"
            for file in set(self.source.files) - set(self.files)
        )
        return dict(sorted(reasons.items()))

    def _count(self, segment: Segment, amount: Amount) -> None:
        """Add a segment's tokens, documents and bytes to `amount`, and refuse an unknown id."""
        tokenizer = self.tokenizer
        segment_end = segment.start + segment.count
        for block_start in range(segment.start, segment_end, _TOKENS_AT_ONCE):
            block_tokens = min(_TOKENS_AT_ONCE, segment_end - block_start)
            ids = segment.file.read([block_start], block_tokens)[0]  # one start gives one row
            if ids.max() >= tokenizer.vocab_size or ids.min() < 0:
                is_unknown = (ids >= tokenizer.vocab_size) | (ids < 0)
                index_in_block = int(is_unknown.argmax())
                label = self.source.label(segment.file.path)
                index_in_file = block_start + index_in_block
                raise UserError(
                    f"{label} has the id {ids[index_in_block]:,} at token "
                    f"{index_in_file:,}, and the tokenizer has {tokenizer.vocab_size:,}. "
                    "Set data.tokenizer to the one that made the file."
                )
            count_by_id = np.bincount(ids.astype(np.int64), minlength=tokenizer.vocab_size)
            # Each end-of-text token counts as the start of a document.
            amount.documents += int(count_by_id[tokenizer.end_of_text])
            is_first_block = not amount.tokens
            if is_first_block and ids[0] != tokenizer.end_of_text:
                amount.documents += 1  # the first document has no separator before it
            amount.bytes += int(count_by_id @ tokenizer.token_bytes)
            amount.tokens += len(ids)


def _ranges(
    token_counts: dict[Part, int], val_fraction: Fraction, test_fraction: Fraction
) -> dict[Part, tuple[int, int]]:
    """Return each part's (start, end), in tokens through all files laid end to end.

    The training files come first, then the validation files, then the test files. `token_counts`
    has the number of tokens in each part's own files.
    """
    train_files_end = token_counts["train"]
    val_start = int(train_files_end * (1 - val_fraction - test_fraction))
    test_start = int(train_files_end * (1 - test_fraction))
    ranges: dict[Part, tuple[int, int]] = {
        "train": (0, val_start),
        "val": (val_start, test_start),
        "test": (test_start, train_files_end),
    }

    # A held-out part that has its own files takes the range of those files instead.
    val_files_end = train_files_end + token_counts["val"]
    if token_counts["val"]:
        ranges["val"] = (train_files_end, val_files_end)
    if token_counts["test"]:
        ranges["test"] = (val_files_end, val_files_end + token_counts["test"])
    return ranges
