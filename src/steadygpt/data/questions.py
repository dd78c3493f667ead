"""Grouping chats by what they ask, so that no held-out question is trained on.

Chats whose user says all the same things are always one group. A single message that several chats
share joins their groups too, the rarest first, unless the group would grow large. Such a message is
a greeting or a stock phrase, which would chain most of a set together.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

from steadygpt.data.chats import Chat
from steadygpt.data.equality import key_of

LARGEST_SHARE = 0.2  # of all the chats, that single messages may join into one group
LARGEST_GROUP = 200
SMALL_GROUP = 4  # which they may join in a set of any size, up to half of it


def key_of_questions(chat: Chat) -> bytes:
    """Return a digest that chats share if they ask the same, whatever their system message."""
    return key_of("\0".join(chat.questions or [chat.text]))


class Questions:
    """It keeps the chats' messages on disk, and in memory only those that chats share."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._database.execute("CREATE TABLE messages (message BLOB, asks BLOB, is_last INTEGER)")
        self._sizes: dict[bytes, int] = {}  # how many chats ask this; later, each group's size
        self._parents: dict[bytes, bytes] = {}  # a forest, whose roots stand for the groups

    def add(self, chat: Chat) -> bytes:
        """Note a chat, and return the key of its questions."""
        asks = key_of_questions(chat)
        self._sizes[asks] = self._sizes.get(asks, 0) + 1
        last = len(chat.questions) - 1
        rows = [(key_of(text), asks, n == last) for n, text in enumerate(chat.questions)]
        self._database.executemany("INSERT INTO messages VALUES (?, ?, ?)", rows)
        return asks

    @property
    def distinct(self) -> int:
        return len(self._sizes)

    def join(self) -> tuple[dict[bytes, bytes], set[bytes]]:
        """Return the group of each key that has joined another, and the groups that must train.

        A chat must train if it asks nothing but stock phrases, since other chats teach those.
        """
        chats = sum(self._sizes.values())
        largest = min(int(LARGEST_SHARE * chats), LARGEST_GROUP)
        stock_phrases = []
        for message, is_last, keys in self._shared_messages():
            roots = sorted({self._root(key) for key in keys})
            size = sum(self._sizes[root] for root in roots)
            if size <= largest or (is_last and size <= min(SMALL_GROUP, chats // 2)):
                self._parents |= dict.fromkeys(roots[1:], roots[0])
                self._sizes[roots[0]] = size
            elif len(roots) > 1:
                stock_phrases.append(message)
        must_train = {self._root(key) for key in self._asking_only(stock_phrases)}
        if 2 * sum(self._sizes[root] for root in must_train) > chats:
            must_train = set()  # the whole set is made of a few phrases
        return {key: self._root(key) for key in list(self._parents)}, must_train

    def _root(self, key: bytes) -> bytes:
        while key in self._parents:
            key = self._parents[key]
        return key

    def _shared_messages(self) -> Iterator[tuple[bytes, bool, list[bytes]]]:
        """Yield each, the rarest first, with whether a chat ends on it, and the chats' keys."""
        rows = self._database.execute(
            """
            SELECT DISTINCT message, is_ever_last, asks FROM messages JOIN (
                SELECT message, max(is_last) AS is_ever_last, count(*) AS times FROM messages
                GROUP BY message HAVING min(asks) != max(asks)
            ) USING (message)
            ORDER BY times, is_ever_last DESC, message
            """
        )
        for (message, is_last), sharing in groupby(rows, lambda row: row[:2]):
            yield message, is_last, [row[2] for row in sharing]

    def _asking_only(self, phrases: Iterable[bytes]) -> list[bytes]:
        self._database.execute("CREATE TABLE phrases (message BLOB PRIMARY KEY)")
        self._database.executemany("INSERT INTO phrases VALUES (?)", zip(phrases))
        query = "SELECT asks FROM messages GROUP BY asks HAVING min(message IN phrases)"
        return [asks for (asks,) in self._database.execute(query)]
