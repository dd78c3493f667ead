"""Grouping chats by what they ask, so that no held-out question is trained on.

Chats whose user says all the same things are always one group. A single message that several chats
share joins their groups too, unless the group would grow large. So a greeting or a stock phrase,
which would chain most of a set together, joins nothing.

A group lies on one side of the split. A key is a digest that equal texts share.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from steadygpt.addons.chat.chats import Chat
from steadygpt.data.splitting.equality import key_of

# Shared messages may join at most this share of all chats into one group, and at most so many.
LARGEST_SHARE = 0.2
LARGEST_GROUP = 200
# In a small set, these two apply instead, each up to half of its chats.
SMALL_GROUP = 4  # the chats that a shared last question may always join
FEW_TIMES = 8  # how often a question may well be asked without being a stock phrase
# If fewer than this share of the chats share no question, others may be held out too.
SMALLEST_HELD_OUT = 0.02
# In that case at most this share is kept for training, so that something is left to hold out.
MOST_RESERVED_FOR_TRAINING = 2 / 3


def key_of_questions(chat: Chat) -> bytes:
    """Return a digest that chats share if they ask the same, whatever their system message.

    A chat in which the user says nothing is digested by its whole text.
    """
    return key_of("\0".join(chat.questions or [chat.text]))


def is_stock_phrase(times: int, chat_count: int) -> bool:
    """Tell whether a message is so frequent that it is a set phrase, like "Hello" or "Go on".

    `times` of the `chat_count` chats have the message. It is no leak if both training and
    validation have such a phrase.
    """
    limit_in_large_set = _largest_group(chat_count)
    limit_in_small_set = min(FEW_TIMES, chat_count // 2)
    return times > max(limit_in_large_set, limit_in_small_set)


def _largest_group(chat_count: int) -> int:
    """Return the most chats that shared messages may join into one group."""
    return min(int(LARGEST_SHARE * chat_count), LARGEST_GROUP)


class _SharedMessage(NamedTuple):
    """A message of the user's that stands in chats which differ otherwise."""

    key: bytes
    is_mostly_last: bool  # in most of its chats it is the last question
    times: int  # how many chats have it
    chat_keys: list[bytes]


class Questions:
    """Collects what each chat asks, and then joins the chats into groups.

    A chat is known by its `key_of_questions`, and a group by the key of one of its chats, the root.
    The messages are kept on disk. Memory holds only one key for each distinct chat.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._database.execute("CREATE TABLE messages (message BLOB, chat BLOB, is_last INTEGER)")
        self._sizes: dict[bytes, int] = {}  # the chats with each key; of a root, its whole group
        self._parents: dict[bytes, bytes] = {}  # for each key that is no root, the key it joined

    def add(self, chat: Chat) -> bytes:
        """Record a chat's questions for `join`, and return the digest that identifies the chat."""
        chat_key = key_of_questions(chat)
        self._sizes[chat_key] = self._sizes.get(chat_key, 0) + 1

        message_keys = [key_of(question) for question in chat.questions]
        distinct_keys = dict.fromkeys(message_keys)  # a message that a chat repeats counts once
        # The columns are (message, chat, is_last).
        rows = [(key, chat_key, key == message_keys[-1]) for key in distinct_keys]
        self._database.executemany("INSERT INTO messages VALUES (?, ?, ?)", rows)
        return chat_key

    @property
    def distinct(self) -> int:
        """The number of chats that differ in what they ask."""
        return len(self._sizes)

    def join(self, held_out_sets: int) -> tuple[dict[bytes, bytes], set[bytes]]:
        """Merge the chats that share a user's message into groups, up to a size limit.

        A group goes whole into training or into one of the `held_out_sets` (validation and test).
        It is known by its root, which is the key of one of its chats.

        Returns:
            The root of each chat that has joined another chat's group, by the chat's key.
            The roots of the groups that must be trained on, as other groups have their questions.
        """
        chat_count = sum(self._sizes.values())
        unjoined_messages = []  # shared messages that would have made a group too large
        roots_by_rare_message = []  # for each rare unjoined message, the groups that have it
        for message in self._shared_messages():
            roots = sorted({self._root(key) for key in message.chat_keys})
            joined_size = sum(self._sizes[root] for root in roots)
            if len(roots) == 1 or joined_size <= _group_size_limit(message, chat_count):
                self._merge(roots, joined_size)
                continue
            unjoined_messages.append(message.key)
            if not is_stock_phrase(message.times, chat_count):  # sharing "Hello" is no leak
                roots_by_rare_message.append(roots)

        # A held-out chat would leak if all its questions occur in other groups too, or if a rare
        # one does. If not all such chats can stay in training, those listed first have priority.
        without_own_question = self._chats_asking_only(unjoined_messages)
        leaking_chats = [without_own_question, *roots_by_rare_message]
        must_train = self._groups_to_train(leaking_chats, held_out_sets, chat_count)
        root_by_key = {key: self._root(key) for key in self._parents}
        return root_by_key, must_train

    def _merge(self, roots: list[bytes], size: int) -> None:
        """Make one group of `size` chats out of these groups, under the first one's root."""
        new_root, *other_roots = roots
        for root in other_roots:
            self._parents[root] = new_root
        self._sizes[new_root] = size

    def _root(self, key: bytes) -> bytes:
        """Return the key that stands for this chat's group."""
        while key in self._parents:
            key = self._parents[key]
        return key

    def _groups_to_train(
        self, leaking_chats_by_cause: list[list[bytes]], held_out_sets: int, chat_count: int
    ) -> set[bytes]:
        """Return the roots (ids) of the groups of chats that must stay in the training set.

        A chat leaks if another group has its question too, so holding it out would flatter the
        score. `leaking_chats_by_cause` has a list of such chats' keys for each cause, like one
        shared question. The causes are in order of priority.

        An empty result means that any group may be held out.
        """
        # Reserve every leaking group for training, if that leaves enough chats to hold out.
        leaking_groups: set[bytes] = set()
        for chat_keys in leaking_chats_by_cause:
            leaking_groups.update(self._root(key) for key in chat_keys)
        if self._leaves_enough(leaking_groups, held_out_sets, chat_count):
            return leaking_groups

        # Otherwise reserve only a share of the chats, taking the causes in their order.
        groups_that_fit = self._groups_that_fit(
            leaking_chats_by_cause, MOST_RESERVED_FOR_TRAINING * chat_count
        )
        if self._leaves_enough(groups_that_fit, held_out_sets, chat_count):
            return groups_that_fit
        return set()  # accept the leaks, so that validation and test can be filled

    def _leaves_enough(self, must_train: set[bytes], held_out_sets: int, chat_count: int) -> bool:
        """Tell whether the held-out sets can be filled from the groups outside `must_train`.

        A group is known by its root, the key of one of its chats. `held_out_sets` counts the sets
        to fill (validation and test). A group of over `LARGEST_SHARE` of the chats is too large to
        hold out, and does not count.
        """
        all_roots = self._sizes.keys() - self._parents.keys()  # a root has no parent
        free_sizes = [self._sizes[root] for root in all_roots - must_train]
        largest_usable_size = max(1, LARGEST_SHARE * chat_count)
        usable_sizes = [size for size in free_sizes if size <= largest_usable_size]
        has_group_for_each_set = len(usable_sizes) >= held_out_sets
        has_enough_chats = sum(usable_sizes) >= SMALLEST_HELD_OUT * chat_count
        return has_group_for_each_set and has_enough_chats

    def _groups_that_fit(
        self, leaking_chats_by_cause: list[list[bytes]], most_chats: float
    ) -> set[bytes]:
        """Pick groups for training, with at most `most_chats` chats in all. Return their roots.

        Each inner list has the keys of chats that would leak for the same cause if held out, and an
        earlier list has priority. A list's groups are picked all together if they still fit, and
        are otherwise skipped.
        """
        groups: set[bytes] = set()
        room = most_chats
        for chat_keys in leaking_chats_by_cause:
            new_groups = {self._root(key) for key in chat_keys} - groups
            size = sum(self._sizes[root] for root in new_groups)
            if size <= room:
                groups |= new_groups
                room -= size
        return groups

    def _shared_messages(self) -> Iterator[_SharedMessage]:
        """Yield each user's message that occurs in several different chats, in order of priority.

        Groups have a size limit, so an earlier message is likelier to get its chats merged. Those
        that are usually a chat's last question come first, and then rare before frequent ones.
        """
        # The inner query finds the messages that occur in at least two different chats.
        rows = self._database.execute(
            """
            SELECT DISTINCT message, is_mostly_last, times, chat FROM messages JOIN (
                SELECT message, avg(is_last) > 0.5 AS is_mostly_last, count(*) AS times
                FROM messages GROUP BY message HAVING min(chat) != max(chat)
            ) USING (message)
            ORDER BY is_mostly_last DESC, times, message
            """
        )
        # There is one row for each message and chat. Grouping by all columns but the last, `chat`,
        # gathers the chats of each message.
        for (key, is_mostly_last, times), message_rows in groupby(rows, lambda row: row[:-1]):
            chat_keys = [chat_key for *_, chat_key in message_rows]
            yield _SharedMessage(key, bool(is_mostly_last), times, chat_keys)

    def _chats_asking_only(self, message_keys: Iterable[bytes]) -> list[bytes]:
        """Return the keys of the chats in which the user says nothing but these messages.

        `join` passes the shared messages that would have made too large a group. A chat with no
        other message has only questions that occur in other groups too.
        """
        self._database.execute("CREATE TABLE phrases (message BLOB PRIMARY KEY)")
        rows = [(key,) for key in message_keys]
        self._database.executemany("INSERT INTO phrases VALUES (?)", rows)
        # The minimum of a condition is true if it holds for all of a chat's messages.
        query = "SELECT chat FROM messages GROUP BY chat HAVING min(message IN phrases)"
        return [chat_key for (chat_key,) in self._database.execute(query)]


def _group_size_limit(message: _SharedMessage, chat_count: int) -> int:
    """Return the most chats that this shared message may join into one group.

    A group is held out whole, so a large one would skew the split. But a shared last question is a
    likely leak, and may join a few chats even in a set so small that the usual limit forbids it.
    """
    usual_limit = _largest_group(chat_count)
    if message.is_mostly_last:
        limit_in_small_set = min(SMALL_GROUP, chat_count // 2)
        return max(usual_limit, limit_in_small_set)
    return usual_limit
