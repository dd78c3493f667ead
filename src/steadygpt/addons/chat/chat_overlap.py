"""How many of the validation set's questions and answers the training chats have too.

The run's verdict reports both shares, since they flatter the validation score. A key is a digest
that texts share if they differ only in white space, quotation marks and case.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from steadygpt.addons.chat.chats import Chat
from steadygpt.addons.chat.questions import is_stock_phrase, key_of_questions
from steadygpt.data.reading.documents import whole_documents
from steadygpt.data.settings import Part
from steadygpt.data.splitting.equality import key_of
from steadygpt.data.splitting.split_source import SplitSource


class ChatOverlap(NamedTuple):
    """Two shares of the validation set."""

    questions: float  # of its chats, those with a question that a training chat asks too
    answers: float  # of its scored answers, those that training has too


class _Asked(NamedTuple):
    """The digests of what the user says in one chat."""

    chat_key: bytes  # of all the questions together
    question_keys: set[bytes]  # of each one


def chat_overlap(splits: list[SplitSource]) -> ChatOverlap | None:
    """Measure the shares of validation questions and answers that the training chats have too.

    Return None if the validation set has no chats.
    """
    # Only the validation set's digests are held in memory.
    val_chats: list[_Asked] = []
    times_in_val: Counter[bytes] = Counter()  # of each question
    unseen_answers: Counter[bytes] = Counter()  # validation answers not yet found in training
    for chat in _chats_in(splits, "val"):
        asked = _asked_in(chat)
        val_chats.append(asked)
        times_in_val.update(asked.question_keys)
        unseen_answers.update(_answer_keys(chat))
    if not val_chats:
        return None
    answer_count = unseen_answers.total()
    unseen_chats = {asked.chat_key for asked in val_chats}

    # Strike out whatever a training chat has too.
    times_in_training: Counter[bytes] = Counter()
    chat_count = len(val_chats)
    for chat in _chats_in(splits, "train"):
        chat_count += 1
        asked = _asked_in(chat)
        unseen_chats.discard(asked.chat_key)
        # Count only the questions that the validation set has too.
        times_in_training.update(times_in_val.keys() & asked.question_keys)
        for key in _answer_keys(chat):
            del unseen_answers[key]  # a Counter ignores a missing key

    # A shared question counts as a leak, unless it is a very frequent stock phrase like "Hello".
    leaked_questions = set()
    for key, training_count in times_in_training.items():
        if not is_stock_phrase(training_count + times_in_val[key], chat_count):
            leaked_questions.add(key)

    # A chat overlaps if one training chat has the same whole list of questions (`chat_key`), or if
    # any single one of its questions has leaked.
    overlapping_chats = [
        asked
        for asked in val_chats
        if asked.chat_key not in unseen_chats or asked.question_keys & leaked_questions
    ]
    seen_answer_count = answer_count - unseen_answers.total()
    return ChatOverlap(
        questions=len(overlapping_chats) / len(val_chats),
        answers=seen_answer_count / answer_count,
    )


def _chats_in(splits: list[SplitSource], part: Part) -> Iterator[Chat]:
    """Yield every source's chats in `part` ("train" or "val"), skipping plain documents."""
    for split in splits:
        if split.spool.has_examples:  # whether this source has any chats
            documents = whole_documents(split.read(part))
            yield from (document for document in documents if isinstance(document, Chat))


def _asked_in(chat: Chat) -> _Asked:
    """Digest the user's messages in a chat, both all together and one by one."""
    question_keys = {key_of(question) for question in chat.questions}
    return _Asked(chat_key=key_of_questions(chat), question_keys=question_keys)


def _answer_keys(chat: Chat) -> Iterator[bytes]:
    """Yield a digest of each scored answer's text and tool calls."""
    for index in chat.answers:
        answer = chat.messages[index]
        calls = [call["function"] for call in answer.get("tool_calls", ())]  # without their ids
        yield key_of(f"{answer['content']}{calls}")
