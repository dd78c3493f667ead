"""How earlier releases read and encoded chats. Only this file needs the add-on chat.

A pair is a prompt with a chosen and a rejected answer. A label is a field like `id`, which is
dropped. A place is a row's file and line, for errors.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from steadygpt.addons.chat.answer_spans import Example, Span, marked_spans
from steadygpt.addons.chat.chat_examples import (
    Encoded,
    ExampleWriter,
    encode_examples,
    tokens_in_spans,
)
from steadygpt.addons.chat.chat_rows import RowReader
from steadygpt.addons.chat.chat_template import marked_pieces, render
from steadygpt.addons.chat.chats import Chat, Message
from steadygpt.addons.chat.kind import ChatKind
from steadygpt.addons.chat.row_values import parsed, text_of
from steadygpt.addons.chat.spare_fields import LABEL_NAMES
from steadygpt.addons.chat.window_layout import Cuts, windows_of
from steadygpt.data.card import DataCard
from steadygpt.data.masks import bounds_in
from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.documents import FileFormat
from steadygpt.data.splitting.split_source import Splits
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.data.tokens.windows import Indices
from steadygpt.errors import UserError
from steadygpt.seams.example_kinds import Record

_DIGEST_BYTES = 16  # the part of a SHA-256 that 0.3 compared

# Release 0.3


class ThirdReleaseChats(ChatKind):
    """Chats as 0.3 read and encoded them."""

    def read_row(self, file: FileFormat, place: str, row: Record) -> str:
        """Read a row as today, but drop any field named like metadata (`id`), whatever it has."""
        reader = _LabelsByName(file.kind, file.settings.ignore_fields or ())
        try:
            return reader.chat(place, row).as_document()
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None

    def encode_chats(
        self, tokenizer: Tokenizer, chats: list[Chat], means_special_tokens: bool
    ) -> list[list[Encoded]]:
        """Encode chats without two steps that came after 0.3.

        An end token that an answer already has is not removed. And the chosen and the rejected
        answer of a preference pair are not aligned to start their scored text at the same offset.
        """
        writer = ExampleWriter(tokenizer, means_special_tokens)
        return encode_examples(tokenizer, [writer.examples(chat) for chat in chats])


class _LabelsByName(RowReader):
    """The reader of rows of 0.3, which dropped even prose if its field was named like a label."""

    def is_label(self, name: str, value: Any) -> bool:
        """Know a label by its name alone, whatever it holds."""
        return bool(LABEL_NAMES.fullmatch(name))


def copy_keys(document: str, canonical: Callable[[bytes], bytes]) -> list[tuple[bytes, bool]]:
    """Return the digests by which 0.3 found a stored chat to be a copy of a held-out one.

    Each entry is (digest, is_whole). There is a digest of the messages up to each answer, so that a
    chat which continues another chat is a copy too. A preference pair also has a digest of its
    prompt. `is_whole` is true for the last answer and for a pair's prompt. Two chats match if they
    share a digest that is whole in at least one of them.

    `canonical` removes what the comparison ignores, like white space.
    """
    chat = Chat.from_document(document)
    last_answer = chat.answers[-1]  # an index into `chat.messages`
    digest = hashlib.sha256()  # of the messages so far
    keys = []
    for number, message in enumerate(chat.messages):
        message_text = f"\0{message['role']}\0{message['content']}{message.get('tool_calls')}"
        digest.update(canonical(message_text.encode(errors="replace")))
        ends_prompt_of_pair = bool(chat.rejected) and number == chat.prompt_messages - 1
        if ends_prompt_of_pair:
            keys.append((digest.digest()[:_DIGEST_BYTES], True))
        elif message["role"] == "assistant":
            keys.append((digest.digest()[:_DIGEST_BYTES], number == last_answer))
    return keys


def answers_of(document: str) -> str:
    """Return a stored chat's answers as one text, in which copied passages were looked for."""
    chat = Chat.from_document(document)
    return " ".join(chat.messages[number]["content"] for number in chat.answers)


# Release 0.2


class SecondReleaseChats(ChatKind):
    """Chats as 0.2 read, encoded and cut them."""

    def check_plain_row(self, file: FileFormat, place: str, row: Record, note: Note) -> None:
        """Check a plain-text row as today, unless `data.chats` (`wants_examples`) is true.

        If it is, today's check refuses a row that is a single message, which 0.2 accepted.
        """
        if not file.settings.wants_examples:
            super().check_plain_row(file, place, row, note)

    def read_row(self, file: FileFormat, place: str, row: Record) -> str:
        """Read a row in one of the three forms that 0.2 knew, and ignore its other fields."""
        return _old_chat(place, row).as_document()

    def encode_chats(
        self, tokenizer: Tokenizer, chats: list[Chat], means_special_tokens: bool
    ) -> list[list[Encoded]]:
        """Encode each chat as a list of one example: (token ids, flags for the scored tokens).

        `means_special_tokens` is ignored: 0.2 always encoded text like `<|im_end|>` as that token.
        """
        examples = [_old_example(tokenizer, chat) for chat in chats]
        encoded = tokenizer.encode_with_offsets([example.text for example in examples])
        return [
            [(ids, tokens_in_spans(offsets, example.spans))]
            for (ids, offsets), example in zip(encoded, examples, strict=True)
        ]

    def complete_card(self, card: DataCard, splits: Splits) -> None:
        """Skip today's check of preference pairs, and its measure of train/validation overlap.

        0.2 had no pairs. It accepted tool calls of any form, so its answers cannot be compared.
        """

    def examples_in(self, mask: TokenChain, length: int) -> tuple[Indices, Cuts]:
        """Make each chat one training sequence, cut off at `length` tokens even inside an answer.

        `mask` has a value for each token, which marks where chats begin and which tokens are
        scored. Return where the sequences lie, and a record of what was cut.
        """
        # Starts and ends are token positions. `kinds` tells a chat from a plain document.
        chat_starts, kinds, answer_starts, answer_ends = bounds_in(mask)
        chat_tokens = np.diff(chat_starts, append=len(mask))
        chat_ends = chat_starts + chat_tokens

        # Each chat needs the tokens up to the end of its last answer.
        padded_answer_ends = np.concatenate([[0], answer_ends])  # the 0 stands for no answer at all
        last_answer_indices = np.searchsorted(padded_answer_ends, chat_ends, "right") - 1
        needed_tokens = padded_answer_ends[last_answer_indices] - chat_starts

        # A chat is kept if its first answer begins within `length` tokens.
        first_answer_indices = np.searchsorted(answer_starts, chat_starts)
        # If no answer follows a chat's start, the appended end of the source stands in for one.
        first_answer_starts = np.append(answer_starts, len(mask))[first_answer_indices]
        tokens_before_answer = first_answer_starts - chat_starts
        is_kept = tokens_before_answer < length
        kept_tokens = np.where(is_kept, np.minimum(needed_tokens, length), 0)
        return windows_of(chat_starts, kinds, chat_tokens, needed_tokens, kept_tokens, length)


def _old_chat(place: str, record: Record) -> Chat:
    """Read a row as 0.2 did, taking only the fields that it knew.

    `place` is its file and line, for errors. The stored run has read this row before, so a
    malformed one means that the file has changed.
    """
    row = {name.lower(): value for name, value in record.items()}
    try:
        prompt, rest = _old_turns(place, row)
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{place} is not as it was when the run began. Put it back.") from None
    has_system_message = any(message["role"] == "system" for message in prompt + rest)
    if row.get("system") and not has_system_message:
        prompt = [_message("system", str(row["system"]), place), *prompt]
    tools = _parse_list(row.get("tools")) or None
    return Chat(place, prompt + rest, prompt_messages=len(prompt), tools=tools)


def _old_turns(place: str, row: Record) -> tuple[list[Message], list[Message]]:
    """Return a row's messages as (the prompt's, the rest).

    The row has `messages`, or `prompt` and `completion`, or `instruction` and `output`. The prompt
    is never scored, so it is empty for `messages`, where every answer is. `place` is for errors.
    """
    if row.get("messages"):
        return [], _old_messages(row["messages"], place)
    if "prompt" in row and "completion" in row:
        prompt = _old_messages(row["prompt"], place, role_of_text="user")
        return prompt, _old_messages(row["completion"], place, role_of_text="assistant")
    parts = [text_of(row["instruction"], place), text_of(row.get("input"), place)]
    question = "\n\n".join(part for part in parts if part.strip())
    return [_message("user", question, place)], _old_messages(row["output"], place, "assistant")


def _old_messages(field: Any, place: str, role_of_text: str = "") -> list[Message]:
    """Return the messages in a row's field, which holds a list of messages or that list as text.

    If `role_of_text` is given, the field may also be plain text: one message with that role.
    """
    value = _parse_list(field)
    has_roles = isinstance(value, list) and any(
        isinstance(item, dict) and "role" in item for item in value
    )
    is_plain_text = not has_roles and not isinstance(field, list)
    if role_of_text and is_plain_text:
        return [_message(role_of_text, field, place)]
    messages = []
    for record in value:
        message = {key: item for key, item in record.items() if item is not None}
        role = str(message["role"]).strip().lower()
        messages.append(message | _message(role, message.get("content"), place))
    return messages


def _parse_list(value: Any) -> Any:
    """Parse text that holds a list, and leave any other value as it is."""
    spells_list = isinstance(value, str) and value.lstrip().startswith("[")
    return parsed(value) if spells_list else value


def _message(role: str, content: Any, place: str) -> Message:
    return {"role": role, "content": text_of(content, place)}


def _old_example(tokenizer: Tokenizer, chat: Chat) -> Example:
    """Render a chat whole, and find the characters of each answer in that text."""
    variables = {"tools": chat.tools, "day": tokenizer.conventions.chat_date}
    pieces = marked_pieces(tokenizer, chat.messages, add_generation_prompt=False, **variables)
    text = "".join(pieces)
    if len(pieces) > 1:  # the template has {% generation %} tags: every second piece is an answer
        # Answers inside the prompt are marked too, but only the last ones are scored.
        return Example(text, marked_spans(pieces)[-len(chat.answers) :])

    # An answer lies between the prompt that asks for it and the chat up to its end.
    spans: list[Span] = []
    for number in chat.answers:  # each is an index into `chat.messages`
        prompt = render(tokenizer, chat.messages[:number], to_be_answered=True, **variables)
        answered = render(tokenizer, chat.messages[: number + 1], to_be_answered=False, **variables)
        start = len(prompt)
        end = len(answered)
        # Some templates rewrite earlier turns, so that the whole text does not begin with these
        # shorter renderings. Then search the text for the answer, and for the end token after it.
        if not text.startswith(prompt):
            answer = chat.messages[number]["content"].strip()
            _, previous_end = spans[-1] if spans else (0, 0)
            start = text.find(answer, previous_end)
        if not text.startswith(answered):
            end = _after_end_token(tokenizer, text, max(0, start))  # `find` may have given -1
        spans.append((start, end))
    return Example(text, spans)


def _after_end_token(tokenizer: Tokenizer, text: str, start: int) -> int:
    """Return the index after the next end token and its white space, or -1 if there is none.

    `_old_example` takes that as the end of an answer that it had to search for.
    """
    ends = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
    names = "|".join(re.escape(tokenizer.decode([token])) for token in ends)
    match = re.compile(rf"(?:{names})\s*").search(text, start)  # like "<|im_end|>\n"
    return match.end() if match else -1
