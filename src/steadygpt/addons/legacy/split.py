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
from steadygpt.data.splitting.interleaving import interleaved_bounds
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
        """Divide one source's cleaned text (`spool`) among `parts`, like train, val and test."""
        super().__init__(spool, parts)
        self._choose_bounds(settings)
        if settings.max_train_bytes:  # then only a sample of the training text is used
            train_bytes = 0
            for _, spans in self._spans_before_sampling("train"):
                train_bytes += sum(end - start for start, end in spans)
            self.train_share = min(1.0, settings.max_train_bytes / max(1, train_bytes))
        for part in PARTS:  # store each part's byte spans, as a list for each document
            self.keep(part, (spans for _, spans in self.documents(part)))

    def _choose_bounds(self, settings: TextSettings) -> None:
        """Set `method`, how the text is split, and `_bounds`, where train, val and test begin."""
        spool = self.spool
        val_share, test_share = settings.fractions(self.parts)
        has_many_documents = spool.documents >= MIN_DOCUMENTS_FOR_AUTO and not spool.is_one_text
        auto_picks_documents = settings.split == "auto" and has_many_documents
        by_documents = settings.split == "documents" or auto_picks_documents
        one_part_gets_all = len(self.parts) == 1 or not (val_share or test_share)

        # The bounds are [train's start, val's start, test's start, test's end]. Interleaving
        # repeats those three ranges.
        if one_part_gets_all or not spool.documents:
            # One part gets all the text: [0, n, n, n] for train, and [0, 0, n, n] for val.
            part_index = min(PARTS.index(part) for part in self.parts)
            bounds_before_text = [0] * (part_index + 1)
            bounds_after_text = [spool.bytes] * (len(PARTS) - part_index)
            self.method = "none"
            self._bounds = bounds_before_text + bounds_after_text
        elif spool.has_examples or by_documents:  # examples are chats, which are never cut
            self.method = "documents"
            self._bounds = self._bucket_bounds(val_share, test_share)
            if settings.split in ("cut", "interleaved"):
                self.notices.append(
                    f"{spool.source.name}: chats are held out whole, so data.split has no effect."
                )
        elif settings.split == "interleaved":
            self.method = "interleaved"
            self._bounds = interleaved_bounds(spool, val_share, test_share)
        else:  # hold out the end of the text: first validation, then test
            val_start_byte = spool.byte_offset(int(spool.chars * (1 - val_share - test_share)))
            test_start_byte = spool.byte_offset(int(spool.chars * (1 - test_share)))
            self.method = "cut"
            self._bounds = [0, val_start_byte, test_start_byte, spool.bytes]
            self.unlikeness = unlikeness(spool, val_start_byte, test_start_byte)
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
        """Return the four bounds between which the hash buckets go to train, val and test.

        Each document is hashed into one of `BUCKETS` buckets. `val` and `test` are the wanted
        shares of the characters, which are met as nearly as whole buckets allow. For chats
        (`has_examples`) they are shares of the count, since a long chat is truncated.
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

        def index_nearest(share: Fraction, lowest: int, highest: int) -> int:
            """Find the index in `used_buckets` with about this share of the source before it."""
            index = np.abs(share_before - float(share)).argmin()
            return int(np.clip(index, lowest, highest))

        # Choose where each held-out set begins. The limits leave the other parts their buckets.
        test_index = index_nearest(
            1 - test, lowest=1 + fewest_for_val, highest=len(used_buckets) - fewest_for_test
        )
        val_index = test_index
        if val:
            val_index = index_nearest(1 - test - val, lowest=1, highest=test_index - 1)

        actual_val_share = share_before[test_index] - share_before[val_index]
        actual_test_share = 1 - share_before[test_index]
        self._note_if_far("val_fraction", val, actual_val_share)
        self._note_if_far("test_fraction", test, actual_test_share)
        buckets = [*used_buckets.tolist(), BUCKETS]  # an empty test set begins at the very end
        return [0, buckets[val_index], buckets[test_index], BUCKETS]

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
        """Yield each document of a part, with the byte spans of it that belong to that part.

        Training is thinned to `data.max_train_bytes`. Copies of held-out text are still included.
        """
        documents = self._spans_before_sampling(part)
        if part != "train" or self.train_share == 1:  # nothing is to be thinned out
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
        range_of_first_byte = bisect_right(self._bounds, document.start)
        range_of_last_byte = bisect_left(self._bounds, document.end)  # `end` is exclusive
        return range_of_first_byte == range_of_last_byte

    def _spans_before_sampling(self, part: Part) -> Iterator[tuple[Document, list[Span]]]:
        """Yield the part's documents and byte spans, before `data.max_train_bytes` thins them."""
        ranges = self._ranges_of(part)
        if not ranges:
            return
        for document in self.spool.index():
            if self.method == "documents":  # whole documents are assigned by their hash bucket
                first_bucket, end_bucket = ranges[0]  # each part has just one range
                if first_bucket <= document.bucket < end_bucket:
                    yield document, [(document.start, document.end)]
                continue
            # The ranges are in bytes here, so take the document's overlap with each.
            spans = [
                (max(document.start, start), min(document.end, end))
                for start, end in ranges
                if document.start < end and document.end > start
            ]
            if spans:
                yield document, spans

    def _ranges_of(self, part: Part) -> list[tuple[int, int]]:
        """Return the part's non-empty (start, end) ranges, in buckets or bytes as the bounds are.

        Train, val and test take turns: with bounds [a, b, c, d, e], train has (a, b) and (d, e).
        """
        first = PARTS.index(part)
        starts = self._bounds[first :: len(PARTS)]
        ends = self._bounds[first + 1 :: len(PARTS)]
        return [(start, end) for start, end in zip(starts, ends, strict=False) if start < end]
