"""Which bytes of a spool each part has. The split writes that, and taking out copies narrows it."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

from steadygpt.data.reading.documents import Pieces
from steadygpt.data.reading.spool import Span, Spool, read_rows
from steadygpt.data.settings import PARTS, Part

SAMPLED_BYTES = 1 << 13  # in one passage
_KEPT = struct.Struct("<QQQ")  # a document's number, and a span of it

AddDocument = Callable[[Part, list[Span]], None]


class SplitSource:
    def __init__(self, spool: Spool, parts: Collection[Part]) -> None:
        """The text is divided between `parts`: training and any others, or one held-out part."""
        self.spool = spool
        self.parts = parts
        self.method = "none"
        self.notices: list[str] = []
        self.unlikeness = 0.0  # of a held-out end
        self.train_share = 1.0  # of the training set, that `sample_training` has left
        self.sizes: dict[Part, int] = {}  # in bytes
        self.counts: dict[Part, int] = {}  # of documents

    @property
    def is_named(self) -> bool:
        """Whether the user has named all this text as held out."""
        return "train" not in self.parts

    def spans(self, part: Part) -> Iterator[list[Span]]:
        """Yield what the part has of each of its documents."""
        for _, rows in groupby(read_rows(self._file(part), _KEPT), lambda row: row[0]):
            yield [(start, end) for _, start, end in rows]

    def all_spans(self, part: Part) -> Iterator[Span]:
        """Yield the part's spans, whatever their documents."""
        return ((start, end) for _, start, end in read_rows(self._file(part), _KEPT))

    def read(self, part: Part) -> Pieces:
        return self.spool.read(self.spans(part))

    def keep(self, part: Part, documents: Iterable[list[Span]]) -> None:
        """Leave the part only these spans. They may be worked out from those that it has."""
        with self.writing([part]) as add:
            for spans in documents:
                add(part, spans)

    @contextmanager
    def writing(self, parts: Collection[Part] = PARTS) -> Iterator[AddDocument]:
        """Replace these parts with the documents that are added, once all have been."""
        sizes = dict.fromkeys(parts, 0)
        counts = dict.fromkeys(parts, 0)
        drafts = {part: self._file(part).with_suffix(f".{part}_draft") for part in parts}

        def add(part: Part, spans: list[Span]) -> None:
            for start, end in spans:
                files[part].write(_KEPT.pack(counts[part], start, end))
                sizes[part] += end - start
            counts[part] += bool(spans)

        with ExitStack() as stack:
            files = {part: stack.enter_context(draft.open("wb")) for part, draft in drafts.items()}
            yield add
        for part, draft in drafts.items():
            draft.replace(self._file(part))
        self.sizes |= sizes
        self.counts |= counts

    def sample_training(self, most_bytes: int | None) -> None:
        """Keep passages from all through training. A short document or an example is one."""
        if most_bytes and most_bytes < self.sizes["train"]:
            self.train_share = most_bytes / self.sizes["train"]
            self.keep("train", self.sampled(self.spans("train")))

    def sampled(self, documents: Iterable[list[Span]]) -> Iterator[list[Span]]:
        """Yield what `train_share` leaves of each document, which may be nothing."""
        whole_character = self.spool.whole_character
        allowance = 0.0
        for spans in documents:
            kept = []
            for start, end in spans:
                passage = end - start if self.spool.has_examples else SAMPLED_BYTES
                for low in range(start, end, passage):
                    high = min(low + passage, end)
                    if allowance >= 0:
                        allowance -= high - low
                        first = low if low == start else whole_character(low)
                        kept.append((first, high if high == end else whole_character(high)))
                    allowance += self.train_share * (high - low)
            yield kept

    def _file(self, part: Part) -> Path:
        return self.spool.path.with_suffix(f".{part}")


# Of the sources that are text, by their place among all: the split that gives each part.
Splits = dict[int, dict[Part, SplitSource]]


def distinct(splits: Splits) -> list[SplitSource]:
    return list(dict.fromkeys(split for parts in splits.values() for split in parts.values()))
