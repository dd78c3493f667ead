"""Dividing each source between training, validation and test, before any tokenizing."""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.reading.spool import BUCKETS, Document, Span, Spool
from steadygpt.data.settings import HELD_OUT, PARTS, Part, TextSettings
from steadygpt.data.splitting.links import IN_TRAINING, Leader, Links
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.data.splitting.unlikeness import UNLIKE, unlikeness
from steadygpt.errors import UserError

# With fewer, one document is too coarse a step to come near the share that was asked for.
MIN_DOCUMENTS_FOR_AUTO = 20
TURNS = (10, 100)  # the fewest and the most of an interleaved split
SHORTEST_TURN_BYTES = 256
FAIR_SHARES = (2 / 3, 3 / 2)  # of the share that was asked for

Placed = dict[Part, list[Span]]  # what each part has of one document


@dataclass
class ByDocument:
    """Whole documents are held out, by their hash buckets."""

    held_out: dict[int, Part]

    def place(self, document: Document | Leader) -> Placed:
        return {self.held_out.get(document.bucket, "train"): [(document.start, document.end)]}


@dataclass
class ByOffset:
    """The three parts take turns between these byte offsets."""

    bounds: list[int]

    def place(self, document: Document | Leader) -> Placed:
        placed: Placed = {}
        start = document.start
        while start < document.end:
            turn = bisect_right(self.bounds, start) - 1
            end = min(self.bounds[turn + 1], document.end)
            placed.setdefault(PARTS[turn % len(PARTS)], []).append((start, end))
            start = end
        return placed


Rule = ByDocument | ByOffset


def divide_text(
    splits: list[SplitSource], settings: TextSettings, database: sqlite3.Connection
) -> None:
    """Give every document to the parts. Linked ones go to the same, and none is dropped."""
    for split in splits:
        if split.is_named:
            (part,) = split.parts
            with split.writing() as add:
                for document in split.spool.index():
                    add(part, [(document.start, document.end)])
    ours = [split for split in splits if not split.is_named]
    held_out_sets = {part for split in ours for part in _shares(split, settings)}
    links = Links(ours, database, len(held_out_sets))
    rules = [_choose_rule(split, settings, links, source) for source, split in enumerate(ours)]
    _hold_out_something(ours, rules, settings, links)
    for source, split in enumerate(ours):
        with split.writing() as add:
            for document, leader in links.documents(source):
                if leader:
                    placed = _like_leader(split.spool, document, leader, rules)
                else:
                    placed = rules[source].place(document)
                for part, spans in placed.items():
                    add(part, spans)
        split.sample_training(settings.max_train_bytes)
    _require_held_out_documents(splits, settings)


def _like_leader(spool: Spool, document: Document, leader: Leader, rules: list[Rule]) -> Placed:
    """Place a document with its leader. If a cut runs through that, it runs through both."""
    whole = [(document.start, document.end)]
    if leader.source == IN_TRAINING:
        return {"train": whole}
    placed = rules[leader.source].place(leader)
    if len(placed) == 1:
        return dict.fromkeys(placed, whole)

    def own_offset(offset: int) -> int:
        share = Fraction(offset - leader.start, leader.end - leader.start)
        return spool.whole_character(document.start + int(share * (document.end - document.start)))

    return {
        part: [(own_offset(start), own_offset(end)) for start, end in spans]
        for part, spans in placed.items()
    }


def _choose_rule(split: SplitSource, settings: TextSettings, links: Links, source: int) -> Rule:
    spool = split.spool
    val, test = settings.fractions(split.parts)
    if not (val or test) or not spool.documents:
        return ByDocument({})

    has_many = spool.documents >= MIN_DOCUMENTS_FOR_AUTO and not spool.is_one_text
    by_documents = settings.split == "documents" or (settings.split == "auto" and has_many)
    if spool.has_examples or by_documents:
        split.method = "documents"
        return _choose_documents(split, links.leaders(source), settings, must_hold=False)

    if settings.split != "interleaved":
        chars = sum(document.chars * members for document, members in links.leaders(source))
        val_start = _offset_of(spool, links.leaders(source), int(chars * (1 - val - test)))
        test_start = _offset_of(spool, links.leaders(source), int(chars * (1 - test)))
        gap = unlikeness(spool, val_start, test_start)
        notice = f"{spool.source.name}: its end is unlike the rest, as an index or a sorted list is"
        if gap <= UNLIKE or settings.split == "cut":
            split.method = "cut"
            split.unlikeness = gap
            if gap > UNLIKE:
                split.notices.append(f"{notice}, and data.split cut holds out that end.")
            return ByOffset([0, val_start, test_start, spool.bytes])
        split.notices.append(f"{notice}, so passages from all through it are held out.")
    split.method = "interleaved"
    return ByOffset(interleaved_bounds(spool, val, test))


def _hold_out_something(
    splits: list[SplitSource], rules: list[Rule], settings: TextSettings, links: Links
) -> None:
    """If no source has a group small enough for a part, let the largest give its smallest."""
    sources = [source for source, split in enumerate(splits) if split.method == "documents"]
    for source in sorted(sources, key=lambda each: -splits[each].spool.documents):
        given = {
            p for rule in rules if isinstance(rule, ByDocument) for p in rule.held_out.values()
        }
        if _shares(splits[source], settings).keys() - given:
            leaders = links.leaders(source)
            rules[source] = _choose_documents(splits[source], leaders, settings, must_hold=True)


def _shares(split: SplitSource, settings: TextSettings) -> dict[Part, Fraction]:
    """Return the share of each part that is to be split off."""
    shares = zip(HELD_OUT, settings.fractions(split.parts), strict=True)
    return {part: share for part, share in shares if share}


def _offset_of(spool: Spool, leaders: Iterable[tuple[Document, int]], chars: int) -> int:
    """Return the byte offset after so many characters. A leader's count for its whole group."""
    for document, members in leaders:
        if chars < document.chars * members:
            return spool.byte_offset(chars // members, document.start)
        chars -= document.chars * members
    return spool.bytes


def interleaved_bounds(spool: Spool, val: Fraction, test: Fraction) -> list[int]:
    """Let the parts take turns through the whole text, at line ends where those are near."""
    held_bytes = spool.bytes * (val or test)
    rounds = int(np.clip(held_bytes // SHORTEST_TURN_BYTES, *TURNS))
    bounds = [0]
    for number in range(rounds):
        for share in (1 - val - test, 1 - test, 1):
            offset = int(spool.bytes * (number + share) / rounds)
            line_end = spool.bytes_at(offset, int(held_bytes / rounds)).find(b"\n")
            bounds.append(max(bounds[-1], spool.whole_character(offset + line_end + 1)))
    return bounds


def _choose_documents(
    split: SplitSource,
    leaders: Iterable[tuple[Document, int]],
    settings: TextSettings,
    must_hold: bool,
) -> ByDocument:
    """Fill each held-out part as near to its share of the characters as whole groups come.

    Examples count one each: a long one is cut to the context, so its size is not its worth.
    """
    spool = split.spool
    sizes = np.zeros(BUCKETS, np.int64)
    total = 0
    for document, members in leaders:
        size = 1 if spool.has_examples else document.chars
        sizes[document.bucket] += members * size
        total += max(1, members) * size
    shares = _shares(split, settings)
    free = sorted(np.flatnonzero(sizes).tolist(), key=sizes.__getitem__)  # the smallest first
    some_must_train = sizes.sum() < total
    if len(free) > (len(shares) if some_must_train else 0):
        free.remove(max(free, key=sizes.__getitem__))  # so that something is left to train on

    held_out: dict[int, Part] = {}
    for done, part in enumerate(reversed(shares), 1):
        later_parts = len(shares) - done  # for each of which a small group is kept back
        candidates = [bucket for bucket in free if bucket not in held_out][later_parts:]
        chosen = _fill(sorted(candidates, reverse=True), sizes, shares[part] * total)
        if must_hold and not chosen:
            chosen = candidates[:1]
        held_out |= dict.fromkeys(chosen, part)

    split.notices = []
    if settings.split in ("cut", "interleaved"):
        split.notices.append(
            f"{spool.source.name}: {spool.kind} are held out whole, so data.split has no effect."
        )
    for part, share in shares.items() if total else ():
        reached = sum(sizes[bucket] for bucket, its in held_out.items() if its == part) / total
        if not FAIR_SHARES[0] <= reached / float(share) <= FAIR_SHARES[1]:
            split.notices.append(
                f"{spool.source.name}: data.{part}_fraction is {float(share):g}, but the nearest "
                f"that whole documents come is {reached:.2g}. Set {_other_way(spool)}, or try "
                "another data.split_seed."
            )
    return ByDocument(held_out)


def _fill(buckets: list[int], sizes: NDArray[np.int64], room: Fraction) -> list[int]:
    """Take each bucket in turn that brings the total nearer to `room`."""
    chosen = []
    twice_left = int(2 * room)
    for bucket, size in zip(buckets, sizes[buckets].tolist(), strict=True):
        if size <= twice_left:
            chosen.append(bucket)
            twice_left -= 2 * size
    return chosen


def _other_way(spool: Spool) -> str:
    return "data.val_path" if spool.has_examples else "data.split to cut"


def _require_held_out_documents(splits: list[SplitSource], settings: TextSettings) -> None:
    for split in splits:
        for part in _shares(split, settings):
            if split.method == "documents" and not any(s.sizes[part] for s in splits):
                raise UserError(
                    f"{split.spool.source.name} has too few distinct documents to give each part "
                    f"its own. Set {_other_way(split.spool)}, or add documents."
                )
