"""How many of the validation set's questions and answers the training chats have too."""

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
    questions: float  # the share of the chats with a question that a training chat asks too
    answers: float  # the share of their scored answers that training has too


def chat_overlap(splits: list[SplitSource]) -> ChatOverlap | None:
    """Measure both shares, or return None if the validation set has no chats."""
    held_out = []  # for each chat, the key of all that it asks and the key of each question
    answers: Counter[bytes] = Counter()
    for chat in _chats(splits, "val"):
        held_out.append((key_of_questions(chat), set(map(key_of, chat.questions))))
        answers.update(_answer_keys(chat))
    if not held_out:
        return None
    all_answers = answers.total()
    untrained = {asks for asks, _ in held_out}
    times_held_out = Counter(key for _, questions in held_out for key in questions)
    times_trained: Counter[bytes] = Counter()
    chats = len(held_out)
    for chat in _chats(splits, "train"):
        chats += 1
        untrained.discard(key_of_questions(chat))
        times_trained.update(times_held_out.keys() & set(map(key_of, chat.questions)))
        for key in _answer_keys(chat):
            del answers[key]
    shared = {
        key
        for key, times in times_trained.items()
        if not is_stock_phrase(times + times_held_out[key], chats)
    }
    overlapping = sum(asks not in untrained or bool(shared & each) for asks, each in held_out)
    return ChatOverlap(
        questions=overlapping / len(held_out),
        answers=(all_answers - answers.total()) / all_answers,
    )


def _chats(splits: list[SplitSource], part: Part) -> Iterator[Chat]:
    for split in splits:
        if split.spool.has_examples:
            documents = whole_documents(split.read(part))
            yield from (document for document in documents if isinstance(document, Chat))


def _answer_keys(chat: Chat) -> Iterator[bytes]:
    for number in chat.answers:
        answer = chat.messages[number]
        calls = [call["function"] for call in answer.get("tool_calls", ())]  # without their ids
        yield key_of(f"{answer['content']}{calls}")
