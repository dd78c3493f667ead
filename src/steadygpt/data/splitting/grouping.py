"""Finding the groups of documents that must lie on one side of the split, across all sources.

All of it is done in a scratch database, so memory does not grow with the corpus.

Documents with the same key are one group, and its first is the leader, which the others follow. A
plain document's key is a digest of its text. Examples, like chats, get theirs from the linker of
their add-on, which may also join several keys into one.
"""

import sqlite3
from collections.abc import Callable

from steadygpt.data.splitting.equality import key_of_example, keyed_documents
from steadygpt.data.splitting.links import IN_TRAINING
from steadygpt.data.splitting.split_source import SplitSource
from steadygpt.seams.example_kinds import Example
from steadygpt.seams.examples import example_kind

_TABLES = """
-- Every document with its key, and the parts that its source is divided between.
CREATE TABLE documents (key BLOB, parts TEXT, source, start, end, bucket);
-- The keys of examples that have joined another key's group.
CREATE TABLE joined (key BLOB PRIMARY KEY, root BLOB) WITHOUT ROWID;
-- The keys of the groups that cannot be held out.
CREATE TABLE must_train (key BLOB PRIMARY KEY) WITHOUT ROWID;
-- The leader of each group.
CREATE TABLE groups (key BLOB PRIMARY KEY, source, start, end, bucket, members);
"""

_LINK_TO_LEADERS = f"""
-- A group's first document leads it. If its sources are divided between different parts, it
-- trains, since that is the part that all of them have.
INSERT INTO groups
SELECT key, CASE WHEN trains THEN {IN_TRAINING} ELSE source END, start, end, bucket, members
FROM (
    SELECT min(rowid) AS first, count(*) AS members,
        min(parts) != max(parts) OR key IN must_train AS trains
    FROM documents GROUP BY key HAVING members > 1 OR trains
) JOIN documents ON documents.rowid = first;

-- Every member of a group gets a link to its leader.
INSERT INTO links
SELECT member.source, member.start, groups.source, groups.start, groups.end, groups.bucket, members
FROM documents AS member CROSS JOIN groups USING (key);
"""


def find_links(splits: list[SplitSource], database: sqlite3.Connection, held_out_sets: int) -> None:
    """Fill the table `links`, which ties equal documents or related chats to the first of them.

    `held_out_sets` is the number of sets to split off (validation, test). Enough chats must stay
    free to be held out for each.
    """
    database.executescript(_TABLES)
    if any(split.spool.has_examples for split in splits):
        _add_with_linked_examples(splits, database, held_out_sets)
    else:
        _add_documents(splits, database, key_of_example)
    database.executescript(_LINK_TO_LEADERS)


def _add_with_linked_examples(
    splits: list[SplitSource], database: sqlite3.Connection, held_out_sets: int
) -> None:
    """Fill the table `documents`, with one key for related examples, like chats with one prompt.

    Documents that share a key end up on the same side of the split.
    """
    linker = example_kind().linker(database)  # the chat add-on's finder of related examples
    _add_documents(splits, database, linker.add)  # `add` notes an example, and returns its key

    most_parts = max(len(split.parts) for split in splits)
    # Each part that a source is divided between needs a distinct prompt of its own.
    has_too_few_prompts = 0 < linker.distinct < most_parts  # 0 if it was given no example
    if has_too_few_prompts:
        # If every prompt is "Write a poem.", grouping by prompt leaves nothing to hold out. Start
        # again, and group only the examples whose whole text is equal.
        database.execute("DELETE FROM documents")
        _add_documents(splits, database, key_of_example)
        return

    # `joined` maps a key to its group's. The groups in `must_train` cannot be held out.
    joined, must_train = linker.join(held_out_sets)
    database.executemany("INSERT INTO joined VALUES (?, ?)", joined.items())
    database.executemany("INSERT INTO must_train VALUES (?)", [(key,) for key in must_train])
    if joined:
        database.execute(
            "UPDATE documents SET key = (SELECT root FROM joined WHERE key = documents.key) "
            "WHERE key IN (SELECT key FROM joined)"
        )


def _add_documents(
    splits: list[SplitSource], database: sqlite3.Connection, example_key: Callable[[Example], bytes]
) -> None:
    """Add a row to the table `documents` for every document, with its key.

    Documents with one key stay on one side of the split. Plain documents share a key if their texts
    are equal. `example_key` computes the key of an example, like a chat.
    """
    for source, split in enumerate(splits):
        parts = " ".join(split.parts)
        rows = (
            (key, parts, source, document.start, document.end, document.bucket)
            for document, key in keyed_documents(split.spool, example_key)
        )
        database.executemany("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?)", rows)
