"""Which bytes of a spool each part has. The split writes that, and taking out copies narrows it."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from steadygpt.data.reading.documents import Pieces
from steadygpt.data.reading.spool import Span, Spool, read_rows
from steadygpt.data.settings import HELD_OUT, PARTS, Part, TextSettings

SAMPLED_BYTES = 1 << 13  # in one passage of the sample that `data.max_train_bytes` takes
_SPAN_ROW = struct.Struct("<QQQ")  # a document's number, and a span of it

AddDocument = Callable[[Part, list[Span]], None]


class SplitSource:
    """A spool, with the spans of it that each part has. These are kept in scratch files."""

    def __init__(self, spool: Spool, parts: Collection[Part]) -> None:
        """Begin with no text in `parts`: train and any others, or only val or only test."""
        self.spool = spool
        self.parts = parts
        self.method = "none"  # or `cut`, `interleaved` or `documents`
        self.notices: list[str] = []
        self.unlikeness = 0.0  # how far a held-out end differs from the rest, from 0 to 1
        self.train_share = 1.0  # the share of the training text that `sample_training` has kept
        self.sizes: dict[Part, int] = {}  # in bytes
        self.counts: dict[Part, int] = {}  # of documents

    @property
    def is_held_out(self) -> bool:
        """Whether the user has named all this text as held out."""
        return "train" not in self.parts

    def held_out_shares(self, settings: TextSettings) -> dict[Part, Fraction]:
        """Return the share of each part that is to be split off this text."""
        shares = zip(HELD_OUT, settings.fractions(self.parts), strict=True)
        return {part: share for part, share in shares if share}

    def spans(self, part: Part) -> Iterator[list[Span]]:
        """Yield a list for each of the part's documents: the byte spans that the part has of it."""
        rows = read_rows(self._file(part), _SPAN_ROW)
        document_number = itemgetter(0)
        for _, document_rows in groupby(rows, document_number):
            yield [(start, end) for _, start, end in document_rows]

    def all_spans(self, part: Part) -> Iterator[Span]:
        """Yield the part's spans, whatever their documents."""
        return ((start, end) for _, start, end in read_rows(self._file(part), _SPAN_ROW))

    def read(self, part: Part) -> Pieces:
        """Yield the text of the part's documents."""
        return self.spool.read(self.spans(part))

    def keep(self, part: Part, documents: Iterable[list[Span]]) -> None:
        """Replace the part's spans with these, which come as a list for each document.

        `documents` may be a generator that is still reading the part's old spans.
        """
        with self.writing([part]) as add:
            for spans in documents:
                add(part, spans)

    @contextmanager
    def writing(self, parts: Collection[Part] = PARTS) -> Iterator[AddDocument]:
        """Yield `add(part, spans)`, which gives a part its spans of one document.

        When the block ends, what was added replaces all that these parts had. Until then it goes to
        draft files, so the old spans can be read meanwhile.
        """
        sizes = dict.fromkeys(parts, 0)
        counts = dict.fromkeys(parts, 0)
        drafts = {part: self._file(part).with_suffix(f".{part}_draft") for part in parts}

        def add(part: Part, spans: list[Span]) -> None:
            """Write the spans that a part has of one document, and count them."""
            for start, end in spans:
                files[part].write(_SPAN_ROW.pack(counts[part], start, end))
                sizes[part] += end - start
            if spans:
                counts[part] += 1

        with ExitStack() as stack:
            files = {part: stack.enter_context(draft.open("wb")) for part, draft in drafts.items()}
            yield add
        for part, draft in drafts.items():
            draft.replace(self._file(part))
        self.sizes |= sizes
        self.counts |= counts

    def sample_training(self, most_bytes: int | None) -> None:
        """Cut training down to about `most_bytes`, keeping passages from all through it."""
        if most_bytes and most_bytes < self.sizes["train"]:
            self.train_share = most_bytes / self.sizes["train"]
            self.keep("train", self.sampled(self.spans("train")))

    def sampled(self, documents: Iterable[list[Span]]) -> Iterator[list[Span]]:
        """Keep `train_share` of the text, in evenly spread passages. Yield each document's spans.

        With a share of 0.25, every fourth passage is kept. An example, like a chat, is one passage.
        """
        whole_character = self.spool.whole_character
        owed_bytes = 0.0  # the share of the bytes seen so far, less the bytes kept so far
        for spans in documents:
            kept_spans = []
            for span_start, span_end in spans:
                step_bytes = span_end - span_start if self.spool.has_examples else SAMPLED_BYTES
                for start in range(span_start, span_end, step_bytes):
                    end = min(start + step_bytes, span_end)
                    passage_bytes = end - start
                    if owed_bytes >= 0:
                        owed_bytes -= passage_bytes
                        # Only a cut inside the span can fall inside a character.
                        kept_start = start if start == span_start else whole_character(start)
                        kept_end = end if end == span_end else whole_character(end)
                        kept_spans.append((kept_start, kept_end))
                    owed_bytes += self.train_share * passage_bytes
            yield kept_spans

    def _file(self, part: Part) -> Path:
        """Return the scratch file with the part's spans."""
        return self.spool.path.with_suffix(f".{part}")


# Of the sources that are text, by their place among all: the split that gives each part.
Splits = dict[int, dict[Part, SplitSource]]


def distinct(splits: Splits) -> list[SplitSource]:
    """List each split once, in order, though one may give several parts."""
    all_splits: list[SplitSource] = []
    for by_part in splits.values():
        all_splits += by_part.values()
    return list(dict.fromkeys(all_splits))
