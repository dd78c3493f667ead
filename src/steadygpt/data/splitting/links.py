"""Which documents must lie on one side of the split: equal ones, and linked examples.

The first document of each group leads it. The split places the leaders, and the rest follow.
`grouping.py` finds the groups.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from steadygpt.data.reading.spool import Document
from steadygpt.data.splitting.split_source import SplitSource

IN_TRAINING = -1  # in place of a leader's source, for a group that cannot be held out

# A row for each member of a group: where it begins, and then the fields of its `Leader`.
_LINKS_TABLE = """
CREATE TABLE links (
    member_source, member_start, source, start, end, bucket, members,
    PRIMARY KEY (member_source, member_start)
) WITHOUT ROWID
"""


class Leader(NamedTuple):
    """The first document of a group."""

    source: int  # its place among the splits
    start: int
    end: int
    bucket: int
    members: int  # of its group, with itself


class Links:
    """The leader of each document that is in a group, kept in a scratch database."""

    def __init__(
        self, splits: list[SplitSource], database: sqlite3.Connection, held_out_sets: int
    ) -> None:
        """Find the groups of documents that must land in the same set, like equal ones.

        `held_out_sets` is the number of sets to split off (validation, test).
        """
        self._splits = splits
        self._database = database
        database.execute(_LINKS_TABLE)
        has_several_documents = sum(split.spool.documents for split in splits) > 1
        is_any_divided = any(len(split.parts) > 1 for split in splits)
        # Groups matter only if two documents can land in different sets.
        if has_several_documents and is_any_divided:
            from steadygpt.data.splitting.grouping import find_links

            find_links(splits, database, held_out_sets)

    def documents(self, source: int) -> Iterator[tuple[Document, Leader | None]]:
        """Yield each document of the source with this index, and the leader that it must follow.

        That is the first of the documents that are equal or related to it, or None if none is.
        """
        query = "SELECT * FROM links WHERE member_source = ? ORDER BY member_start"
        rows = self._database.execute(query, [source])
        links = ((member_start, Leader(*leader)) for _, member_start, *leader in rows)

        # The links and the documents come in the same order, so they are walked side by side.
        no_link = (None, None)
        next_linked_start, leader = next(links, no_link)
        for document in self._splits[source].spool.index():
            if document.start == next_linked_start:
                yield document, leader
                next_linked_start, leader = next(links, no_link)
            else:
                yield document, None

    def leaders(self, source: int) -> Iterator[tuple[Document, int]]:
        """Yield the first document of each group that must stay together, with the group's size.

        The other members are skipped, since they go to the same set as the first. A document in no
        group has the size 1. Each document that can never be held out is yielded with the size 0.
        """
        for document, leader in self.documents(source):
            if not leader:
                yield document, 1
            elif leader.source == IN_TRAINING:
                yield document, 0
            elif leader.source == source and leader.start == document.start:
                yield document, leader.members
