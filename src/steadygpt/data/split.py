"""Dividing a source between training, validation and test, before any tokenizing."""

import random
import re
import struct
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from steadygpt.data.documents import Pieces
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.spool import Document, Span, Spool, read_rows
from steadygpt.errors import UserError

# With fewer, one document is too coarse a step to come near the share that was asked for.
MIN_DOCUMENTS_FOR_AUTO = 20
BUCKETS = 1 << 16
TURNS, SHORTEST_TURN = (10, 100), 256  # of an interleaved split: how many, and their bytes
PASSAGES, FEWEST_PASSAGES, PASSAGE_BYTES = 1024, 4, 64  # that are compared with the rest
FEWEST_LINES = 20
UNLIKE = 0.12  # other plays by one author give up to 0.08, and a licence 0.17 or more
_TRIPLE = re.compile(rb"(?=(...))", re.DOTALL)
_LINE_START = re.compile(rb"\n([^\n][\x80-\xbf]*)")
SAMPLED_BYTES = 1 << 13  # in one passage
_CONTINUATION = bytes(range(0x80, 0xC0))
FAIR_SHARES = (2 / 3, 3 / 2)  # of the share that was asked for
_KEPT = struct.Struct("<QQQ")  # a document's number, and a span of it


class SplitSource:
    """The parts lie in turn between bounds: byte offsets, or whole documents' hash buckets."""

    def __init__(
        self, spool: Spool, settings: TextSettings, parts: Collection[Part] = PARTS
    ) -> None:
        """The text is divided between `parts`: training and any others, or one held-out part."""
        self.spool, self.parts = spool, parts
        self.notices: list[str] = []
        self.unlikeness = 0.0
        self._most_bytes = settings.max_train_bytes
        self._kept: dict[Part, Path] = {}
        self.sizes: dict[Part, int] = {}  # in bytes, of the parts that `keep` has been given
        val, test = settings.fractions(parts)
        has_many = spool.documents >= MIN_DOCUMENTS_FOR_AUTO and not spool.is_one_text
        by_documents = settings.split == "documents" or (settings.split == "auto" and has_many)
        if len(parts) == 1 or not (val or test) or not spool.documents:
            first = min(map(PARTS.index, parts))
            self.method, self._bounds = "none", [0] * (first + 1) + [spool.bytes] * (3 - first)
        elif spool.has_chats or by_documents:
            self.method, self._bounds = "documents", self._bucket_bounds(val, test)
            if settings.split in ("cut", "interleaved"):
                self.notices.append(
                    f"{spool.source.name}: chats are held out whole, so data.split has no effect."
                )
        elif settings.split == "interleaved":
            self.method, self._bounds = "interleaved", self._interleave(val, test)
        else:
            cuts = [spool.byte_offset(int(spool.chars * (1 - held))) for held in (val + test, test)]
            self.method, self._bounds = "cut", [0, *cuts, spool.bytes]
            self.unlikeness = max(map(self._unlikeness, cuts, [cuts[1], spool.bytes]))
        if self.unlikeness > UNLIKE and spool.reader.guards_split:
            name = spool.source.name
            notice = f"{name}: its end is unlike the rest, as an index or a sorted list is"
            if settings.split == "auto":
                self.method, self._bounds = "interleaved", self._interleave(val, test)
                self.notices.append(f"{notice}, so passages from all through it are held out.")
                self.unlikeness = 0.0
            else:
                self.notices.append(f"{notice}, and data.split cut holds out that end.")

    def _interleave(self, val: Fraction, test: Fraction) -> list[int]:
        """The parts take turns through the whole text, at line ends where those are near."""
        size, held = self.spool.bytes, self.spool.bytes * (val or test)
        rounds = int(np.clip(held // SHORTEST_TURN, *TURNS))
        bounds = [0]
        for number in range(rounds):
            for share in (1 - val - test, 1 - test, 1):
                offset = int(size * (number + share) / rounds)
                line_end = self.spool.bytes_at(offset, int(held / rounds)).find(b"\n")
                bounds.append(max(bounds[-1], self.whole_character(offset + line_end + 1)))
        return bounds

    def _bucket_bounds(self, val: Fraction, test: Fraction) -> list[int]:
        """Bounds that give each part as near to its share of the characters as they can.

        Chats count one each: a long one is cut to the context, so its size is not its worth.
        """
        sizes = np.zeros(BUCKETS, np.int64)
        for document in self.spool.index():
            sizes[document.bucket] += 1 if self.spool.has_chats else document.chars
        used = np.flatnonzero(sizes)
        if len(used) < 1 + bool(val) + bool(test):
            raise UserError(
                f"{self.spool.source.name} has {len(used)} distinct document(s), too few to give "
                f"each part its own. Set {self._alternative}, or add documents."
            )
        before = np.concatenate([[0], np.cumsum(sizes[used])]) / sizes.sum()

        def nearest(share: Fraction, lowest: int, highest: int) -> int:
            return int(np.clip(np.abs(before - float(share)).argmin(), lowest, highest))

        test_start = nearest(1 - test, 1 + bool(val), len(used) - bool(test))
        val_start = nearest(1 - test - val, 1, test_start - 1) if val else test_start
        self._note_if_far("val_fraction", val, before[test_start] - before[val_start])
        self._note_if_far("test_fraction", test, 1 - before[test_start])
        buckets = [*used.tolist(), BUCKETS]
        return [0, buckets[val_start], buckets[test_start], BUCKETS]

    def _note_if_far(self, setting: str, asked: Fraction, share: float) -> None:
        if asked and not FAIR_SHARES[0] <= share / float(asked) <= FAIR_SHARES[1]:
            self.notices.append(
                f"{self.spool.source.name}: data.{setting} is {float(asked):g}, but the nearest "
                f"that whole documents come is {share:.2g}. Set {self._alternative}, or try "
                "another data.split_seed."
            )

    @property
    def _alternative(self) -> str:
        return "data.val_path" if self.spool.has_chats else "data.split to cut"

    def spans(self, part: Part) -> Iterator[list[Span]]:
        """For each document, what the part has of it."""
        if part not in self._kept:
            yield from (spans for _, spans in self.documents(part))
            return
        for _, rows in groupby(read_rows(self._kept[part], _KEPT), lambda row: row[0]):
            yield [(start, end) for _, start, end in rows]

    def documents(self, part: Part) -> Iterator[tuple[Document, list[Span]]]:
        """As they were divided, whatever has been taken out since."""
        whole = self._whole_spans(part)
        return self._sampled(whole) if part == "train" and self.train_share < 1 else whole

    def keep(self, part: Part, documents: Iterable[list[Span]]) -> None:
        """From now on the part has only these spans. They may be worked out from those it has."""
        partial, size = self.spool.path.with_suffix(".partial"), 0
        with partial.open("wb") as file:
            for number, spans in enumerate(documents):
                for start, end in spans:
                    file.write(_KEPT.pack(number, start, end))
                    size += end - start
        self._kept[part] = partial.replace(partial.with_suffix(f".{part}"))
        self.sizes[part] = size

    def is_undivided(self, document: Document) -> bool:
        turn = bisect_right(self._bounds, document.start)
        return self.method == "documents" or turn == bisect_left(self._bounds, document.end)

    @cached_property
    def train_share(self) -> float:
        """How much of the training set `max_train_bytes` leaves."""
        if not self._most_bytes:
            return 1.0
        size = sum(end - start for _, spans in self._whole_spans("train") for start, end in spans)
        return min(1.0, self._most_bytes / max(1, size))

    def _sampled(
        self, documents: Iterator[tuple[Document, list[Span]]]
    ) -> Iterator[tuple[Document, list[Span]]]:
        """Passages from all through them. A short document is one passage, and so is a chat."""
        allowance = 0.0
        for document, spans in documents:
            kept = []
            for start, end in spans:
                passage = end - start if self.spool.has_chats else SAMPLED_BYTES
                for low in range(start, end, passage):
                    high = min(low + passage, end)
                    if allowance >= 0:
                        allowance -= high - low
                        first = low if low == start else self.whole_character(low)
                        kept.append((first, high if high == end else self.whole_character(high)))
                    allowance += self.train_share * (high - low)
            if kept:
                yield document, kept

    def whole_character(self, offset: int) -> int:
        """The offset, or if that is inside a character, the next character's."""
        after = self.spool.bytes_at(offset, 4)
        return offset + len(after) - len(after.lstrip(_CONTINUATION))

    def _whole_spans(self, part: Part) -> Iterator[tuple[Document, list[Span]]]:
        first = PARTS.index(part)
        turns = zip(self._bounds[first::3], self._bounds[first + 1 :: 3], strict=False)
        ranges = [(low, high) for low, high in turns if low < high]
        for document in self.spool.index() if ranges else ():
            if self.method == "documents":
                if ranges[0][0] <= document.bucket < ranges[0][1]:
                    yield document, [(document.start, document.end)]
            elif spans := [
                (max(document.start, low), min(document.end, high))
                for low, high in ranges
                if document.start < high and document.end > low
            ]:
                yield document, spans

    def read(self, part: Part) -> Pieces:
        return self.spool.read(self.spans(part))

    def _unlikeness(self, start: int, end: int) -> float:
        """How far a cut's held-out end is from the rest, beyond chance: 0 is alike and 1 disjoint.

        It is the Jensen-Shannon divergence of their runs of three bytes, or if that is larger a
        quarter of the divergence of their lines' first characters, which give a sorted list away.
        """
        val = self._passages(start, end, PASSAGES)
        train = self._passages(0, self._bounds[1], 2 * len(val))
        if len(val) < FEWEST_PASSAGES or len(train) < 2 * len(val):
            return 0.0
        runs = [Counter(_matches(_TRIPLE, each)) for each in (val, train[::2], train[1::2])]
        gap = _divergence(runs[0], runs[1]) - _divergence(runs[2], runs[1])
        held = _matches(_LINE_START, val)
        rest = _matches(_LINE_START, self._passages(0, self._bounds[1], 8 * len(val)))
        if not FEWEST_LINES <= len(held) <= len(rest) / 2:
            return gap
        random.Random(0).shuffle(rest)
        chance, others = Counter(rest[: len(held)]), Counter(rest[len(held) :])
        return max(gap, (_divergence(Counter(held), others) - _divergence(chance, others)) / 4)

    def _passages(self, start: int, end: int, most: int) -> list[bytes]:
        count = min(most, (end - start) // PASSAGE_BYTES)
        passages = []
        with self.spool.open() as file:
            for number in range(count):
                file.seek(start + (end - start) * number // count)
                passages.append(file.read(PASSAGE_BYTES))
        return passages


def _matches(pattern: re.Pattern[bytes], passages: list[bytes]) -> list[bytes]:
    return [each for passage in passages for each in pattern.findall(passage)]


def _divergence(first: Counter[bytes], second: Counter[bytes]) -> float:
    found = list(first | second)
    counts = np.array([[first[each] for each in found], [second[each] for each in found]])
    shares = counts / counts.sum(1, keepdims=True)
    return float((shares * np.log2((shares + 1e-30) / shares.mean(0))).sum() / 2)
