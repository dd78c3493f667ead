"""How many of the validation set's questions and answers the training chats have too."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from steadygpt.data.chat_windows import documents_in
from steadygpt.data.chats import Chat
from steadygpt.data.equality import key_of
from steadygpt.data.questions import key_of_questions
from steadygpt.data.settings import Part
from steadygpt.data.split_source import SplitSource


class ChatOverlap(NamedTuple):
    questions: float  # the share of the chats that ask what a training chat asks
    answers: float  # the share of their scored answers that training has too


def chat_overlap(splits: list[SplitSource]) -> ChatOverlap | None:
    """Measure both shares, or return None if the validation set has no chats."""
    questions: Counter[bytes] = Counter()
    answers: Counter[bytes] = Counter()
    for chat in _chats(splits, "val"):
        questions[key_of_questions(chat)] += 1
        answers.update(_answer_keys(chat))
    if not questions:
        return None
    all_questions = questions.total()
    all_answers = answers.total()
    for chat in _chats(splits, "train"):
        del questions[key_of_questions(chat)]
        for key in _answer_keys(chat):
            del answers[key]
    return ChatOverlap(
        questions=(all_questions - questions.total()) / all_questions,
        answers=(all_answers - answers.total()) / all_answers,
    )


def _chats(splits: list[SplitSource], part: Part) -> Iterator[Chat]:
    for split in splits:
        if split.spool.has_chats:
            yield from (each for each in documents_in(split.read(part)) if isinstance(each, Chat))


def _answer_keys(chat: Chat) -> Iterator[bytes]:
    for number in chat.answers:
        answer = chat.messages[number]
        calls = [call["function"] for call in answer.get("tool_calls", ())]  # without their ids
        yield key_of(f"{answer['content']}{calls}")
