"""How the releases up to 0.3 divided a source: each alone, with no regard to the others."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from fractions import Fraction
from itertools import tee

import numpy as np

from steadygpt.data.reading.spool import BUCKETS, Document, Span, Spool
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.splitting.split import interleaved_bounds
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.data.splitting.unlikeness import UNLIKE, unlikeness
from steadygpt.errors import UserError

MIN_DOCUMENTS_FOR_AUTO = 20
FAIR_SHARES = (2 / 3, 3 / 2)  # of the share that was asked for


class OldSplit(SplitSource):
    """The parts lie in turn between bounds: byte offsets, or whole documents' hash buckets."""

    def __init__(self, spool: Spool, parts: Collection[Part], settings: TextSettings) -> None:
        super().__init__(spool, parts)
        val, test = settings.fractions(parts)
        has_many = spool.documents >= MIN_DOCUMENTS_FOR_AUTO and not spool.is_one_text
        by_documents = settings.split == "documents" or (settings.split == "auto" and has_many)
        if len(parts) == 1 or not (val or test) or not spool.documents:
            first = min(map(PARTS.index, parts))
            self.method, self._bounds = "none", [0] * (first + 1) + [spool.bytes] * (3 - first)
        elif spool.has_examples or by_documents:
            self.method, self._bounds = "documents", self._bucket_bounds(val, test)
            if settings.split in ("cut", "interleaved"):
                self.notices.append(
                    f"{spool.source.name}: chats are held out whole, so data.split has no effect."
                )
        elif settings.split == "interleaved":
            self.method, self._bounds = "interleaved", interleaved_bounds(spool, val, test)
        else:
            cuts = [spool.byte_offset(int(spool.chars * (1 - held))) for held in (val + test, test)]
            self.method, self._bounds = "cut", [0, *cuts, spool.bytes]
            self.unlikeness = unlikeness(spool, *cuts)
            self.mend_an_unlike_end(settings)
        if settings.max_train_bytes:
            size = sum(end - start for _, of in self._whole_spans("train") for start, end in of)
            self.train_share = min(1.0, settings.max_train_bytes / max(1, size))
        for part in PARTS:
            self.keep(part, (spans for _, spans in self.documents(part)))

    def mend_an_unlike_end(self, settings: TextSettings) -> None:
        if self.unlikeness <= UNLIKE:
            return
        name = self.spool.source.name
        notice = f"{name}: its end is unlike the rest, as an index or a sorted list is"
        if settings.split == "auto":
            self.method = "interleaved"
            self._bounds = interleaved_bounds(self.spool, *settings.fractions(self.parts))
            self.notices.append(f"{notice}, so passages from all through it are held out.")
            self.unlikeness = 0.0
        else:
            self.notices.append(f"{notice}, and data.split cut holds out that end.")

    def _bucket_bounds(self, val: Fraction, test: Fraction) -> list[int]:
        """Bounds that give each part as near to its share of the characters as they can.

        Chats count one each: a long one is cut to the context, so its size is not its worth.
        """
        sizes = np.zeros(BUCKETS, np.int64)
        for document in self.spool.index():
            sizes[document.bucket] += 1 if self.spool.has_examples else document.chars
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
        return "data.val_path" if self.spool.has_examples else "data.split to cut"

    def documents(self, part: Part) -> Iterator[tuple[Document, list[Span]]]:
        """As they were divided, whatever has been taken out since."""
        if part != "train" or self.train_share == 1:
            return self._whole_spans(part)
        whole, again = tee(self._whole_spans(part))
        sampled = zip(whole, self.sampled(spans for _, spans in again), strict=True)
        return ((document, kept) for (document, _), kept in sampled if kept)

    def is_undivided(self, document: Document) -> bool:
        turn = bisect_right(self._bounds, document.start)
        return self.method == "documents" or turn == bisect_left(self._bounds, document.end)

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
