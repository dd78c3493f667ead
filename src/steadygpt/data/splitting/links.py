"""Which documents must lie on one side of the split: equal ones, and linked examples.

The first document of each group leads it. The split places the leaders, and the rest follow.
The groups are found on disk, across all sources.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from steadygpt.data.reading.spool import Document
from steadygpt.data.splitting.equality import keyed_documents
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.seams.examples import example_kind

IN_TRAINING = -1  # in place of a leader's source, for a group that cannot be held out


class Leader(NamedTuple):
    source: int  # its place among the splits
    start: int
    end: int
    bucket: int
    members: int  # of its group, with itself


class Links:
    def __init__(
        self, splits: list[SplitSource], database: sqlite3.Connection, held_out_sets: int
    ) -> None:
        self._splits = splits
        self._database = database
        database.executescript(
            """
            CREATE TABLE documents (key BLOB, parts TEXT, source, start, end, bucket);
            CREATE TABLE joined (key BLOB PRIMARY KEY, root BLOB) WITHOUT ROWID;
            CREATE TABLE must_train (key BLOB PRIMARY KEY) WITHOUT ROWID;
            CREATE TABLE groups (key BLOB PRIMARY KEY, source, start, end, bucket, members);
            CREATE TABLE links (
                own_source, own_start, source, start, end, bucket, members,
                PRIMARY KEY (own_source, own_start)
            ) WITHOUT ROWID;
            """
        )
        has_several = sum(split.spool.documents for split in splits) > 1
        if has_several and any(len(split.parts) > 1 for split in splits):
            self._find_keys(held_out_sets)
            self._find_groups()

    def documents(self, source: int) -> Iterator[tuple[Document, Leader | None]]:
        """Yield each document of a split with its leader, or with None if it is linked to none."""
        query = "SELECT * FROM links WHERE own_source = ? ORDER BY own_start"
        links = self._database.execute(query, [source])
        link = next(links, None)
        for document in self._splits[source].spool.index():
            if link and link[1] == document.start:
                yield document, Leader(*link[2:])
                link = next(links, None)
            else:
                yield document, None

    def leaders(self, source: int) -> Iterator[tuple[Document, int]]:
        """Yield each document that follows no other, with how many go where the split puts it.

        That is none for a document which must train.
        """
        for document, leader in self.documents(source):
            if not leader:
                yield document, 1
            elif leader.source == IN_TRAINING:
                yield document, 0
            elif leader.source == source and leader.start == document.start:
                yield document, leader.members

    def _find_keys(self, held_out_sets: int) -> None:
        """Give each document a key, which all those share that must lie on one side."""
        if not any(split.spool.has_examples for split in self._splits):
            self._add_by_text()
            return
        linker = example_kind().linker(self._database)
        for source, split in enumerate(self._splits):
            self._add(source, keyed_documents(split.spool, linker.add))
        if 0 < linker.distinct < max(len(split.parts) for split in self._splits):
            # With one prompt for all, as in "Write a poem.", only the answers can be held out.
            self._database.execute("DELETE FROM documents")
            self._add_by_text()
            return
        joined, must_train = linker.join(held_out_sets)
        self._database.executemany("INSERT INTO joined VALUES (?, ?)", joined.items())
        self._database.executemany("INSERT INTO must_train VALUES (?)", zip(must_train))
        if joined:
            self._database.execute(
                "UPDATE documents SET key = (SELECT root FROM joined WHERE key = documents.key) "
                "WHERE key IN (SELECT key FROM joined)"
            )

    def _add_by_text(self) -> None:
        for source, split in enumerate(self._splits):
            self._add(source, keyed_documents(split.spool))

    def _add(self, source: int, keys: Iterator[tuple[Document, bytes]]) -> None:
        parts = " ".join(self._splits[source].parts)
        rows = ((key, parts, source, each.start, each.end, each.bucket) for each, key in keys)
        self._database.executemany("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?)", rows)

    def _find_groups(self) -> None:
        """A group trains if its sources are divided between different parts, since all train."""
        self._database.executescript(
            f"""
            INSERT INTO groups
            SELECT key, CASE WHEN trains THEN {IN_TRAINING} ELSE source END,
                start, end, bucket, members
            FROM (
                SELECT min(rowid) AS first, count(*) AS members,
                    min(parts) != max(parts) OR key IN must_train AS trains
                FROM documents GROUP BY key HAVING members > 1 OR trains
            ) JOIN documents ON documents.rowid = first;

            INSERT INTO links
            SELECT own.source, own.start, groups.source, groups.start, groups.end, groups.bucket,
                members
            FROM documents AS own CROSS JOIN groups USING (key);
            """
        )
