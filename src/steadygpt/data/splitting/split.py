"""Dividing each source between training, validation and test, before any tokenizing.

Documents that must stay together, like equal ones, are linked into a group. The first, its leader,
is placed by a rule, and the other members follow it.
"""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

from steadygpt.data.reading.spool import Document, Span, Spool
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.splitting.links import IN_TRAINING, Leader, Links
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.data.splitting.unlikeness import UNLIKE, unlikeness

# With fewer, one document is too coarse a step to come near the share that was asked for.
MIN_DOCUMENTS_FOR_AUTO = 20

Placed = dict[Part, list[Span]]  # what each part has of one document


class Rule(Protocol):
    """How one source is divided."""

    def place(self, document: Document | Leader) -> Placed:
        """Return the spans that each part gets of a document."""


@dataclass
class ByOffset:
    """The rule that cuts the text at these byte offsets.

    The pieces go in turn to training, validation, test, training again, and so on.
    """

    bounds: list[int]

    def place(self, document: Document | Leader) -> Placed:
        """Cut the document at each bound inside it, and give each piece to its turn's part."""
        placed: Placed = {}
        start = document.start
        while start < document.end:
            # Turn n is the text from `bounds[n]` to `bounds[n + 1]`. Train, val and test alternate.
            turn = bisect_right(self.bounds, start) - 1
            end = min(self.bounds[turn + 1], document.end)
            part = PARTS[turn % len(PARTS)]
            placed.setdefault(part, []).append((start, end))
            start = end
        return placed


def divide_text(
    splits: list[SplitSource], settings: TextSettings, database: sqlite3.Connection
) -> None:
    """Divide each source's text between train, val and test, and record that in its `SplitSource`.

    Equal or related documents go to the same part, and `database` is scratch space for finding
    them. The training text is then thinned out to `data.max_train_bytes`.
    """
    # Text that the user has named as held out goes to its part whole.
    for split in splits:
        if split.is_held_out:
            (part,) = split.parts
            with split.writing() as add:
                for document in split.spool.index():
                    add(part, [(document.start, document.end)])

    # Each other source gets a rule, which assigns text to parts by offset or by whole documents.
    to_divide = [split for split in splits if not split.is_held_out]
    held_out_parts: set[Part] = set()
    for split in to_divide:
        held_out_parts.update(split.held_out_shares(settings))
    links = Links(to_divide, database, len(held_out_parts))
    rules = [_choose_rule(split, settings, links, number) for number, split in enumerate(to_divide)]

    has_whole_documents = any(split.method == "documents" for split in to_divide)
    if has_whole_documents:
        from steadygpt.data.splitting import by_documents

        by_documents.hold_out_something(to_divide, rules, settings, links)
    for number, split in enumerate(to_divide):
        _place_documents(split, number, rules, links)
        split.sample_training(settings.max_train_bytes)
    if has_whole_documents:
        by_documents.require_held_out_documents(splits, settings)


def _place_documents(split: SplitSource, source: int, rules: list[Rule], links: Links) -> None:
    """Write one source's parts. A document goes by the source's rule, or follows its leader."""
    with split.writing() as add:
        for document, leader in links.documents(source):
            if leader:
                placed = _like_leader(split.spool, document, leader, rules)
            else:
                placed = rules[source].place(document)
            for part, spans in placed.items():
                add(part, spans)


def _like_leader(spool: Spool, document: Document, leader: Leader, rules: list[Rule]) -> Placed:
    """Give a document to the same parts as `leader`, the first one that is equal or related.

    If the leader is cut between parts, the document is cut at the same shares of its length.
    """
    whole = [(document.start, document.end)]
    if leader.source == IN_TRAINING:  # marks a group that can never be held out
        return {"train": whole}
    leader_placed = rules[leader.source].place(leader)
    if len(leader_placed) == 1:  # one part has all of the leader
        return dict.fromkeys(leader_placed, whole)

    def in_document(leader_offset: int) -> int:
        """Return the offset that lies as far through the document, whose length may differ."""
        share = Fraction(leader_offset - leader.start, leader.end - leader.start)
        document_bytes = document.end - document.start
        return spool.whole_character(document.start + int(share * document_bytes))

    placed: Placed = {}
    for part, spans in leader_placed.items():
        placed[part] = [(in_document(start), in_document(end)) for start, end in spans]
    return placed


def _choose_rule(split: SplitSource, settings: TextSettings, links: Links, number: int) -> Rule:
    """Choose how to divide a source, and record the method and any notices in its split."""
    spool = split.spool
    val_share, test_share = settings.fractions(split.parts)
    if not (val_share or test_share) or not spool.documents:
        return ByOffset([0, spool.bytes])  # all the text goes to training

    has_many_documents = spool.documents >= MIN_DOCUMENTS_FOR_AUTO and not spool.is_one_text
    auto_picks_documents = settings.split == "auto" and has_many_documents
    # An example, like a chat, is never cut.
    if spool.has_examples or settings.split == "documents" or auto_picks_documents:
        from steadygpt.data.splitting.by_documents import choose_documents

        split.method = "documents"
        return choose_documents(split, links.leaders(number), settings)

    if settings.split != "interleaved":
        rule = _cut_off_the_end(split, settings, links, number)
        if rule:  # otherwise the end is unlike the rest, and the text is interleaved
            split.method = "cut"
            return rule
    split.method = "interleaved"
    from steadygpt.data.splitting.interleaving import interleaved_bounds

    return ByOffset(interleaved_bounds(spool, val_share, test_share))


def _cut_off_the_end(
    split: SplitSource, settings: TextSettings, links: Links, source: int
) -> ByOffset | None:
    """Return the rule that holds out the text's end, or None if that is unlike the rest.

    If the user has asked for a cut, an unlike end is held out all the same, with a notice.
    """
    spool = split.spool
    val_share, test_share = settings.fractions(split.parts)
    # Equal documents go where the first of them goes, so the first counts for all of them.
    total_chars = sum(document.chars * members for document, members in links.leaders(source))
    chars_before_val = int(total_chars * (1 - val_share - test_share))
    chars_before_test = int(total_chars * (1 - test_share))
    val_start = _byte_offset_after(spool, links.leaders(source), chars_before_val)
    test_start = _byte_offset_after(spool, links.leaders(source), chars_before_test)

    gap = unlikeness(spool, val_start, test_start)  # from 0 for alike to 1 for disjoint
    if gap > UNLIKE:
        notice = f"{spool.source.name}: its end is unlike the rest, as an index or a sorted list is"
        if settings.split != "cut":
            split.notices.append(f"{notice}, so passages from all through it are held out.")
            return None
        split.notices.append(f"{notice}, and data.split cut holds out that end.")
    split.unlikeness = gap
    return ByOffset([0, val_start, test_start, spool.bytes])


def _byte_offset_after(spool: Spool, leaders: Iterable[tuple[Document, int]], chars: int) -> int:
    """Return the byte offset in the spool that comes after `chars` characters.

    `leaders` has the first document of each group of linked documents, with the group's size. A
    leader's characters count once for each member, since the members go to the leader's part.
    """
    chars_left = chars
    for document, members in leaders:
        group_chars = document.chars * members
        if chars_left < group_chars:
            chars_into_document = chars_left // members
            return spool.byte_offset(chars_into_document, document.start)
        chars_left -= group_chars
    return spool.bytes
