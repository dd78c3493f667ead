"""Grouping chats by what they ask, so that no held-out question is trained on.

Chats whose user says all the same things are always one group. A single message that several chats
share joins their groups too, unless the group would grow large. So a greeting or a stock phrase,
which would chain most of a set together, joins nothing.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

from steadygpt.addons.chat.chats import Chat
from steadygpt.data.splitting.equality import key_of

LARGEST_SHARE = 0.2  # of all the chats, that single messages may join into one group
LARGEST_GROUP = 200
SMALL_GROUP = 4  # which a last question may join in a set of any size, up to half of it
FEW_TIMES = 8  # that a question may well be asked in a small set, in up to half of its chats
SMALLEST_HELD_OUT = 0.02  # of the chats: with fewer that share no question, others are held out too
MOST_KEPT_BACK = 2 / 3  # of the chats in that case, since something must be left to hold out


def key_of_questions(chat: Chat) -> bytes:
    """Return a digest that chats share if they ask the same, whatever their system message."""
    return key_of("\0".join(chat.questions or [chat.text]))


def is_stock_phrase(times: int, chats: int) -> bool:
    """Return whether a message that `times` of these chats have is a greeting or the like."""
    return times > max(_largest_group(chats), min(FEW_TIMES, chats // 2))


def _largest_group(chats: int) -> int:
    return min(int(LARGEST_SHARE * chats), LARGEST_GROUP)


class Questions:
    """It keeps the chats' messages on disk, and in memory one key for each distinct chat."""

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
        # A message that a chat repeats counts once.
        is_last = {key_of(text): n == last for n, text in enumerate(chat.questions)}
        rows = [(message, asks, is_last[message]) for message in is_last]
        self._database.executemany("INSERT INTO messages VALUES (?, ?, ?)", rows)
        return asks

    @property
    def distinct(self) -> int:
        return len(self._sizes)

    def join(self, held_out_sets: int) -> tuple[dict[bytes, bytes], set[bytes]]:
        """Return the group of each key that has joined another, and the groups that must train.

        A group trains if other groups teach what it asks: if it shares all its messages with them,
        or a rare one.
        """
        chats = sum(self._sizes.values())
        largest = _largest_group(chats)
        unjoined = []  # the messages whose groups were too large to join
        with_rare_ones = []  # for each of those that is no stock phrase, the groups that have it
        for message, is_last, times, keys in self._shared_messages():
            most = max(largest, min(SMALL_GROUP, chats // 2)) if is_last else largest
            roots = sorted({self._root(key) for key in keys})
            size = sum(self._sizes[root] for root in roots)
            if len(roots) == 1 or size <= most:
                self._parents |= dict.fromkeys(roots[1:], roots[0])
                self._sizes[roots[0]] = size
            else:
                unjoined.append(message)
                if not is_stock_phrase(times, chats):
                    with_rare_ones.append(roots)
        wishes = [self._asking_only(unjoined), *with_rare_ones]
        must_train = {self._root(key) for keys in wishes for key in keys}
        if not self._leaves_enough(must_train, held_out_sets, chats):
            must_train = self._kept_back(wishes, chats)
        if not self._leaves_enough(must_train, held_out_sets, chats):
            must_train = set()
        return {key: self._root(key) for key in list(self._parents)}, must_train

    def _leaves_enough(self, must_train: set[bytes], held_out_sets: int, chats: int) -> bool:
        """Return whether the other groups that are small enough can make the held-out sets."""
        others = self._sizes.keys() - self._parents.keys() - must_train
        largest = max(1, LARGEST_SHARE * chats)
        sizes = [self._sizes[root] for root in others if self._sizes[root] <= largest]
        return len(sizes) >= held_out_sets and sum(sizes) >= SMALLEST_HELD_OUT * chats

    def _kept_back(self, wishes: list[list[bytes]], chats: int) -> set[bytes]:
        """Return the groups of each list of keys in turn, as far as enough chats are left."""
        kept: set[bytes] = set()
        room = MOST_KEPT_BACK * chats
        for keys in wishes:
            roots = {self._root(key) for key in keys} - kept
            size = sum(self._sizes[root] for root in roots)
            if size <= room:
                kept |= roots
                room -= size
        return kept

    def _root(self, key: bytes) -> bytes:
        while key in self._parents:
            key = self._parents[key]
        return key

    def _shared_messages(self) -> Iterator[tuple[bytes, bool, int, list[bytes]]]:
        """Yield each with whether most chats end on it, how many have it, and the chats' keys.

        Last questions come first, and among those and the others the rarest.
        """
        rows = self._database.execute(
            """
            SELECT DISTINCT message, is_mostly_last, times, asks FROM messages JOIN (
                SELECT message, avg(is_last) > 0.5 AS is_mostly_last, count(*) AS times
                FROM messages GROUP BY message HAVING min(asks) != max(asks)
            ) USING (message)
            ORDER BY is_mostly_last DESC, times, message
            """
        )
        for (message, is_last, times), sharing in groupby(rows, lambda row: row[:3]):
            yield message, bool(is_last), times, [row[3] for row in sharing]

    def _asking_only(self, phrases: Iterable[bytes]) -> list[bytes]:
        self._database.execute("CREATE TABLE phrases (message BLOB PRIMARY KEY)")
        self._database.executemany("INSERT INTO phrases VALUES (?)", zip(phrases))
        query = "SELECT asks FROM messages GROUP BY asks HAVING min(message IN phrases)"
        return [asks for (asks,) in self._database.execute(query)]
