"""How the releases up to 0.3 divided a source: each alone, with no regard to the others.

A source is one entry of `data.path`. Its cleaned text lies in a scratch file, the spool, and each
part (train, val or test) gets byte spans of that. A bucket is a hash of a document, from 0 to
`BUCKETS`. Examples are chats, which are never cut.
"""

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

MIN_DOCUMENTS_FOR_AUTO = 20  # with fewer, `data.split: auto` cuts the text
# A held-out set gets a notice unless its size is between these multiples of what was asked for.
LEAST_FAIR_RATIO = 2 / 3
MOST_FAIR_RATIO = 3 / 2


class OldSplit(SplitSource):
    """One source, divided into training, validation and test text by a rising list of bounds.

    The ranges between the bounds go to the three parts in turn, and then to the first again. The
    bounds are byte offsets, or with the method `documents`, the hash buckets of whole documents.
    """

    def __init__(self, spool: Spool, parts: Collection[Part], settings: TextSettings) -> None:
        """Divide the source at once, and record the spans of each part."""
        super().__init__(spool, parts)
        self._choose_bounds(settings)
        if settings.max_train_bytes:
            train_bytes = 0
            for _, spans in self._spans_before_sampling("train"):
                train_bytes += sum(end - start for start, end in spans)
            self.train_share = min(1.0, settings.max_train_bytes / max(1, train_bytes))
        for part in PARTS:
            self.keep(part, (spans for _, spans in self.documents(part)))

    def _choose_bounds(self, settings: TextSettings) -> None:
        """Set the method of dividing and its bounds, by the settings and by what the source is."""
        spool = self.spool
        val, test = settings.fractions(self.parts)
        has_many = spool.documents >= MIN_DOCUMENTS_FOR_AUTO and not spool.is_one_text
        by_documents = settings.split == "documents" or (settings.split == "auto" and has_many)

        if len(self.parts) == 1 or not (val or test) or not spool.documents:
            # The first of its parts gets all the text, and the other two get empty ranges.
            first_part = min(PARTS.index(part) for part in self.parts)
            self.method = "none"
            self._bounds = [0] * (first_part + 1) + [spool.bytes] * (len(PARTS) - first_part)
        elif spool.has_examples or by_documents:
            self.method = "documents"
            self._bounds = self._bucket_bounds(val, test)
            if settings.split in ("cut", "interleaved"):
                self.notices.append(
                    f"{spool.source.name}: chats are held out whole, so data.split has no effect."
                )
        elif settings.split == "interleaved":
            self.method = "interleaved"
            self._bounds = interleaved_bounds(spool, val, test)
        else:
            val_start = spool.byte_offset(int(spool.chars * (1 - val - test)))
            test_start = spool.byte_offset(int(spool.chars * (1 - test)))
            self.method = "cut"
            self._bounds = [0, val_start, test_start, spool.bytes]
            self.unlikeness = unlikeness(spool, val_start, test_start)
            self.mend_an_unlike_end(settings)

    def mend_an_unlike_end(self, settings: TextSettings) -> None:
        """Handle a held-out end that is unlike the rest of the text, as an index is.

        With `data.split: auto` the text is interleaved instead. If the user has asked for the cut,
        it stays. Either way the user gets a notice.
        """
        if self.unlikeness <= UNLIKE:
            return
        name = self.spool.source.name
        notice = f"{name}: its end is unlike the rest, as an index or a sorted list is"
        if settings.split == "auto":
            self.method = "interleaved"
            self._bounds = interleaved_bounds(self.spool, *settings.fractions(self.parts))
            self.notices.append(f"{notice}, so passages from all through it are held out.")
            self.unlikeness = 0.0
        else:  # the user has asked for the cut
            self.notices.append(f"{notice}, and data.split cut holds out that end.")

    def _bucket_bounds(self, val: Fraction, test: Fraction) -> list[int]:
        """Return the buckets at which to divide, so that each part comes nearest to its share.

        Shares are of the characters. But chats count one each: a long one is cut to the context,
        so its size is not its worth.
        """
        sizes = np.zeros(BUCKETS, np.int64)
        for document in self.spool.index():
            sizes[document.bucket] += 1 if self.spool.has_examples else document.chars
        used_buckets = np.flatnonzero(sizes)

        # Training needs one bucket at least, and so does each held-out set that is asked for.
        fewest_for_val = 1 if val else 0
        fewest_for_test = 1 if test else 0
        if len(used_buckets) < 1 + fewest_for_val + fewest_for_test:
            raise UserError(
                f"{self.spool.source.name} has {len(used_buckets)} distinct document(s), too few "
                f"to give each part its own. Set {self._setting_to_suggest}, or add documents."
            )

        # The share of the source that lies before each used bucket, and then 1 for the end.
        share_before = np.concatenate([[0], np.cumsum(sizes[used_buckets])]) / sizes.sum()

        def nearest_start(share: Fraction, lowest: int, highest: int) -> int:
            """Return the index of the used bucket that begins nearest this share, clipped."""
            index = np.abs(share_before - float(share)).argmin()
            return int(np.clip(index, lowest, highest))

        test_start = nearest_start(
            1 - test, lowest=1 + fewest_for_val, highest=len(used_buckets) - fewest_for_test
        )
        val_start = test_start
        if val:
            val_start = nearest_start(1 - test - val, lowest=1, highest=test_start - 1)
        self._note_if_far("val_fraction", val, share_before[test_start] - share_before[val_start])
        self._note_if_far("test_fraction", test, 1 - share_before[test_start])
        buckets = [*used_buckets.tolist(), BUCKETS]
        return [0, buckets[val_start], buckets[test_start], BUCKETS]

    def _note_if_far(self, setting: str, asked: Fraction, share: float) -> None:
        """Tell the user if whole documents give a set a share that is far from the one asked."""
        if asked and not LEAST_FAIR_RATIO <= share / float(asked) <= MOST_FAIR_RATIO:
            self.notices.append(
                f"{self.spool.source.name}: data.{setting} is {float(asked):g}, but the nearest "
                f"that whole documents come is {share:.2g}. Set {self._setting_to_suggest}, or try "
                "another data.split_seed."
            )

    @property
    def _setting_to_suggest(self) -> str:
        """What a message tells the user to set where whole documents do not divide well."""
        return "data.val_path" if self.spool.has_examples else "data.split to cut"

    def documents(self, part: Part) -> Iterator[tuple[Document, list[Span]]]:
        """Yield each document with the spans that the part got of it, before copies were removed.

        Of the training text, that is the sample which `data.max_train_bytes` leaves.
        """
        documents = self._spans_before_sampling(part)
        if part != "train" or self.train_share == 1:
            return documents
        # `sampled` takes spans alone, so a second iterator keeps track of their documents.
        documents, to_sample = tee(documents)
        samples = self.sampled(spans for _, spans in to_sample)
        with_samples = zip(documents, samples, strict=True)
        return ((document, sample) for (document, _), sample in with_samples if sample)

    def is_undivided(self, document: Document) -> bool:
        """Tell whether a document lies in one part, with no bound running through it.

        The search for copies takes only such a document as wholly held out or wholly trained on.
        """
        if self.method == "documents":
            return True
        return bisect_right(self._bounds, document.start) == bisect_left(self._bounds, document.end)

    def _spans_before_sampling(self, part: Part) -> Iterator[tuple[Document, list[Span]]]:
        """Yield each document that reaches into the part's ranges, with its spans within them."""
        ranges = self._ranges_of(part)
        if not ranges:
            return
        for document in self.spool.index():
            if self.method == "documents":
                first_bucket, end_bucket = ranges[0]  # each part has just one range
                if first_bucket <= document.bucket < end_bucket:
                    yield document, [(document.start, document.end)]
                continue
            spans = [
                (max(document.start, start), min(document.end, end))
                for start, end in ranges
                if document.start < end and document.end > start
            ]
            if spans:
                yield document, spans

    def _ranges_of(self, part: Part) -> list[tuple[int, int]]:
        """Return the part's ranges: every third one between the bounds, without the empty ones."""
        first = PARTS.index(part)
        starts = self._bounds[first :: len(PARTS)]
        ends = self._bounds[first + 1 :: len(PARTS)]
        return [(start, end) for start, end in zip(starts, ends, strict=False) if start < end]
