"""Dividing a source between training, validation and test, before any tokenizing."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property

import numpy as np

from steadygpt.data import version_one
from steadygpt.data.documents import Pieces
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.spool import Span, Spool
from steadygpt.errors import UserError

# With fewer, one document is too coarse a step to come near the share that was asked for.
MIN_DOCUMENTS_FOR_AUTO = 20
LOTS = 1 << 16
TURNS, SHORTEST_TURN = (10, 100), 256  # of an interleaved split: how many, and their bytes
PASSAGES, FEWEST_PASSAGES, PASSAGE_BYTES = 1024, 3, 64  # that are compared with the rest
FEWEST_LINES = 20
_TRIPLE = re.compile(rb"(?=(...))", re.DOTALL)
_LINE_START = re.compile(rb"\n([^\n][\x80-\xbf]*)")
SAMPLED_BYTES = 1 << 13  # in one passage
_CONTINUATION = bytes(range(0x80, 0xC0))
FAIR_SHARES = (2 / 3, 3 / 2)  # of the share that was asked for


class SplitSource:
    """The parts lie in turn between bounds: byte offsets, or for whole documents their lots."""

    def __init__(self, spool: Spool, settings: TextSettings, validation_only: bool = False) -> None:
        self.spool = spool
        self.validation_only = validation_only
        self.notices: list[str] = []
        self._most_bytes = settings.max_train_bytes
        # Exact, since int(n * (1 - 0.1)) in floats falls one short for some n.
        test = Fraction(str(settings.test_fraction))
        val = Fraction(0 if settings.val_paths else str(settings.val_fraction))
        if validation_only:
            self.method, self._bounds = "none", [0, 0, spool.bytes, spool.bytes]
        elif not (val or test):
            self.method, self._bounds = "none", [0, spool.bytes, spool.bytes, spool.bytes]
        elif settings.split == "documents" or (
            spool.has_chats or (settings.split == "auto" and self._has_many(settings))
        ):
            self.method, self._bounds = "documents", self._draw_lots(val, test)
            if settings.split in ("cut", "interleaved"):
                self.notices.append(
                    f"{spool.source.name}: chats are held out whole, so data.split has no effect."
                )
        elif settings.split == "interleaved":
            self.method, self._bounds = "interleaved", self._interleave(val, test)
        else:
            cuts = [spool.byte_offset(int(spool.chars * (1 - held))) for held in (val + test, test)]
            self.method, self._bounds = "cut", [0, *cuts, spool.bytes]

    def _has_many(self, settings: TextSettings) -> bool:
        files = self.spool.source.files
        one_text = len(files) == 1 and self.spool.formats == {"text"}
        if settings.reading_version == 1 and len(files) == 1:
            one_text = not (version_one.suffix_of(files[0]) or files[0].suffix == ".parquet")
        return not one_text and self.spool.documents >= MIN_DOCUMENTS_FOR_AUTO

    def _interleave(self, val: Fraction, test: Fraction) -> list[int]:
        """The parts take turns through the whole text, at line ends where those are near."""
        size, held = self.spool.bytes, self.spool.bytes * (val or test)
        rounds = int(np.clip(held // SHORTEST_TURN, *TURNS))
        bounds = [0]
        for number in range(rounds):
            for share in (1 - val - test, 1 - test, 1):
                offset = int(size * (number + share) / rounds)
                line_end = self.spool.bytes_at(offset, int(held / rounds)).find(b"\n")
                bounds.append(max(bounds[-1], self._whole_character(offset + line_end + 1)))
        return bounds

    def _draw_lots(self, val: Fraction, test: Fraction) -> list[int]:
        """Bounds that give each part as near to its share of the characters as they can.

        Chats count one each: a long one is cut to the context, so its size is not its worth.
        """
        sizes = np.zeros(LOTS, np.int64)
        for document in self.spool.index():
            sizes[document.lot] += 1 if self.spool.has_chats else document.chars
        drawn = np.flatnonzero(sizes)
        if len(drawn) < 1 + bool(val) + bool(test):
            raise UserError(
                f"{self.spool.source.name} has {len(drawn)} distinct document(s), too few to give "
                f"each part its own. Set {self._other_way}, or add documents."
            )
        before = np.concatenate([[0], np.cumsum(sizes[drawn])]) / sizes.sum()

        def nearest(share: Fraction, lowest: int, highest: int) -> int:
            return int(np.clip(np.abs(before - float(share)).argmin(), lowest, highest))

        test_start = nearest(1 - test, 1 + bool(val), len(drawn) - bool(test))
        val_start = nearest(1 - test - val, 1, test_start - 1) if val else test_start
        self._note_if_far("val_fraction", val, before[test_start] - before[val_start])
        self._note_if_far("test_fraction", test, 1 - before[test_start])
        lots = [*drawn.tolist(), LOTS]
        return [0, lots[val_start], lots[test_start], LOTS]

    def _note_if_far(self, setting: str, asked: Fraction, share: float) -> None:
        if asked and not FAIR_SHARES[0] <= share / float(asked) <= FAIR_SHARES[1]:
            self.notices.append(
                f"{self.spool.source.name}: data.{setting} is {float(asked):g}, but the nearest "
                f"that whole documents come is {share:.2g}. Set {self._other_way}, or try another "
                "data.split_seed."
            )

    @property
    def _other_way(self) -> str:
        return "data.val_path" if self.spool.has_chats else "data.split to cut"

    def spans(self, part: Part) -> Iterator[list[Span]]:
        """For each document, what the part has of it."""
        whole = self._whole_spans(part)
        return self._sampled(whole) if part == "train" and self.train_share < 1 else whole

    @cached_property
    def train_share(self) -> float:
        """How much of the training set `max_train_bytes` leaves."""
        if not self._most_bytes:
            return 1.0
        size = sum(end - start for spans in self._whole_spans("train") for start, end in spans)
        return min(1.0, self._most_bytes / max(1, size))

    def _sampled(self, documents: Iterator[list[Span]]) -> Iterator[list[Span]]:
        """Passages from all through them. A short document is one passage, and so is a chat."""
        allowance = 0.0
        for spans in documents:
            kept = []
            for start, end in spans:
                passage = end - start if self.spool.has_chats else SAMPLED_BYTES
                for low in range(start, end, passage):
                    high = min(low + passage, end)
                    if allowance >= 0:
                        allowance -= high - low
                        kept.append((self._whole_character(low), self._whole_character(high)))
                    allowance += self.train_share * (high - low)
            if kept:
                yield kept

    def _whole_character(self, offset: int) -> int:
        """The offset, or if that is inside a character, the next character's."""
        after = self.spool.bytes_at(offset, 4)
        return offset + len(after) - len(after.lstrip(_CONTINUATION))

    def _whole_spans(self, part: Part) -> Iterator[list[Span]]:
        first = PARTS.index(part)
        turns = zip(self._bounds[first::3], self._bounds[first + 1 :: 3], strict=False)
        ranges = [(low, high) for low, high in turns if low < high]
        for document in self.spool.index() if ranges else ():
            if self.method == "documents":
                if ranges[0][0] <= document.lot < ranges[0][1]:
                    yield [(document.start, document.end)]
            elif spans := [
                (max(document.start, low), min(document.end, high))
                for low, high in ranges
                if document.start < high and document.end > low
            ]:
                yield spans

    def read(self, part: Part) -> Pieces:
        return self.spool.read(self.spans(part))

    def unlikeness(self) -> float:
        """How far a cut's held-out end is from the rest, beyond chance: 0 is alike and 1 disjoint.

        It is the Jensen-Shannon divergence of their runs of three bytes, or if that is larger a
        quarter of the divergence of their lines' first characters, which give a sorted list away.
        """
        if self.method != "cut" or self._bounds[1] == self._bounds[2]:
            return 0.0
        val = self._passages(self._bounds[1], self._bounds[2], PASSAGES)
        train = self._passages(0, self._bounds[1], 2 * len(val))
        if len(val) < FEWEST_PASSAGES or len(train) < 2 * len(val):
            return 0.0
        runs = [Counter(_found(_TRIPLE, each)) for each in (val, train[::2], train[1::2])]
        gap = _divergence(runs[0], runs[1]) - _divergence(runs[2], runs[1])
        held = _found(_LINE_START, val)
        rest = _found(_LINE_START, self._passages(0, self._bounds[1], 8 * len(val)))
        if not FEWEST_LINES <= len(held) <= len(rest) / 2:
            return gap
        random.Random(0).shuffle(rest)
        chance, others = Counter(rest[: len(held)]), Counter(rest[len(held) :])
        return max(gap, (_divergence(Counter(held), others) - _divergence(chance, others)) / 4)

    def _passages(self, start: int, end: int, most: int) -> list[bytes]:
        count = min(most, (end - start) // PASSAGE_BYTES)
        places = (start + (end - start) * number // count for number in range(count))
        return [self.spool.bytes_at(place, PASSAGE_BYTES) for place in places]


def _found(pattern: re.Pattern[bytes], passages: list[bytes]) -> list[bytes]:
    return [each for passage in passages for each in pattern.findall(passage)]


def _divergence(first: Counter[bytes], second: Counter[bytes]) -> float:
    found = list(first | second)
    counts = np.array([[first[each] for each in found], [second[each] for each in found]])
    shares = counts / counts.sum(1, keepdims=True)
    return float((shares * np.log2((shares + 1e-30) / shares.mean(0))).sum() / 2)
