"""Reading a row as a chat, in the forms of TRL, OpenAI, ShareGPT, Alpaca and plain tables.

Each field is taken out of the row as it is used. One that is left over stops the reading.

A pair is a prompt with a chosen and a rejected answer, its two sides. A scored message counts in
the loss. A label is a field like `id` or `source`, which may be dropped. A mark is a field like
`weight`, which says whether to learn a row or a message. A place is a row's file and line.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from steadygpt.addons.chat.chats import REASONING, REASONING_KEYS, Chat, Message
from steadygpt.addons.chat.row_messages import (
    MessageReader,
    are_messages,
    new_message,
    transcript_turns,
)
from steadygpt.addons.chat.row_values import (
    Row,
    as_json,
    cleaned,
    is_empty,
    parsed,
    take,
    text_of,
    without_nulls,
)
from steadygpt.addons.chat.spare_fields import LABEL_NAMES, holds_prose, no_place_for
from steadygpt.data.settings import ignoring
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import ANSWERS, FORMS_IN_WORDS, PROMPTS, WHOLE_EXAMPLES

# Fields that are false or 0 for a row or a message that is not to be learned.
_MARKS = ("weight", "label", "kto_tag", "train", "loss")
_MARK_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

# How much of a row an error may quote.
_MOST_NAMES_SHOWN = 12
_MOST_CHARS_SHOWN = 40


class Turns(NamedTuple):
    """A row's messages, in the groups that are treated differently."""

    prompt: list[Message]  # never scored
    rest: list[Message]  # in which the assistant's messages are scored
    rejected: list[Message]  # a pair's alternative to `rest`


def read_chat(place: str, record: Row, kind: str = "json", ignored: Collection[str] = ()) -> Chat:
    """Read a row of a `kind` file, like csv, as a chat. `place` names its file and line."""
    try:
        return RowReader(kind, ignored).chat(place, record)
    except ValueError as error:
        raise UserError(f"{place}: {error}") from None


def refuse_chats_beside_text(label: str, rows: list[Row], kind: str) -> None:
    """Refuse a file if most of these rows have both a `text` and a chat that it does not repeat.

    Reading only `text` would silently lose the chats. `label` names the file, and `kind` is its
    format.
    """
    reader = RowReader(kind, ignored=())
    rows_with_more = [row for row in rows if reader.has_more_than_text(row)]
    if len(rows_with_more) > len(rows) / 2:
        names = _quoted_names(rows[0])
        raise UserError(
            f"{label}: its rows ({names}) may be chats, or plain text in 'text'. Say which.\n"
            "If 'text' is what a prompt works on, rename it to 'input'.\n"
            f"To train on the chats without it, add --data.chats true {ignoring('text')}\n"
            "To train on 'text' alone, add --data.chats false"
        )


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    """Read a caller's messages like those of a row, so that a prompt has the form of training.

    A malformed message raises a `UserError`.
    """
    reader = MessageReader("json", ignored=_MARKS)  # fields like `weight` matter only in training
    try:
        # The reader accepts an empty list but refuses None, and a prompt needs a message.
        return reader.messages(list(messages) or None, "messages")
    except ValueError as error:
        raise UserError(str(error)) from None


class RowReader(MessageReader):
    """Reads whole rows. What is malformed raises a ValueError that says how to mend it."""

    def chat(self, place: str, record: Row) -> Chat:
        """Read a row as a chat or a preference pair, and refuse any field that goes unused.

        `place` is the row's file and line. `take` pops a field that has any of the given names.
        """
        # Parquet gives each object the keys of all the others, as nulls.
        if self.kind == "parquet":
            record = {name: without_nulls(value) for name, value in record.items()}
        row = self.fields(record)

        # The user may ignore `rejected`, to tune on the chosen answer alone. It is put back for now
        # and dropped below, since the prompt ends where chosen and rejected begin to differ.
        ignored_answers = self._ignored_rejected_answers(record)
        ignores_rejected = bool(ignored_answers)
        if ignores_rejected and "chosen" in row:
            row["rejected"] = ignored_answers[0]
        self._unpack_openai_pair(row)

        # A bare tool is a function without the wrapper {"type": "function", "function": ...}.
        # OpenAI's rows, which have `messages`, wrap their tools except in the old `functions`.
        may_be_bare = "messages" not in row or "functions" in record
        tools = _tools(take(row, "tools", "functions"), may_be_bare)
        turns = self._take_turns(row)
        turns = _with_history(turns, row.pop("history", None))
        turns = _with_system_message(turns, take(row, "system", "system_prompt"))
        _add_reasoning(turns.rest, take(row, *REASONING_KEYS))

        chat = Chat(
            place,
            messages=turns.prompt + turns.rest,
            prompt_messages=len(turns.prompt),
            tools=tools,
            rejected=[] if ignores_rejected else turns.rejected,
            was_pair=ignores_rejected,
        )
        if chat.rejected and not chat.as_rejected.answers:
            raise ValueError("'rejected' has no message with the role 'assistant'. Add one.")
        chat.unscored = _answers_marked_as_bad(row, chat)
        chat.variables = _template_variables(row.pop("chat_template_kwargs", None))
        chat.more_text = _text_beside_contents(chat)

        unused_names = self._left_over(row, chat.messages)
        if unused_names:
            raise ValueError(no_place_for(unused_names))
        return chat

    def has_more_than_text(self, record: Row) -> bool:
        """Tell whether a row holds a chat that its `text` does not repeat.

        The result is False for a row that cannot be read as a chat, or that has no answer.
        """
        try:
            row = self.fields(record)
            turns = self._take_turns(row)
        except ValueError:
            return False
        has_answer = any(message["content"].strip() for message in turns.rest)
        if not has_answer:
            return False
        text = cleaned(str(row.get("text") or ""))
        return not _repeats_turns(text, turns.prompt + turns.rest)

    def is_label(self, name: str, value: Any) -> bool:
        """Tell whether a field is metadata, like `id` or `source`, and so may be dropped."""
        # `LABEL_NAMES` matches `text` too, but that may be dropped only if it repeats the chat.
        return name != "text" and bool(LABEL_NAMES.fullmatch(name)) and not holds_prose(value)

    def _left_over(self, row: Row, messages: list[Message]) -> list[str]:
        """Return the names of the fields whose content would be lost, in a row and its messages.

        `row` holds only the fields that reading the chat has not taken out. A field is harmless if
        it is empty, is a label like an id, or repeats the chat.
        """
        # A message's other fields go to the template, which is checked later for dropping them.
        # That check skips names like `id` or `source`, so fields with such names are checked here.
        fields = list(row.items())
        for message in messages:
            fields += [(name, message[name]) for name in message if LABEL_NAMES.fullmatch(name)]

        lost_names = []
        for name, value in fields:
            if is_empty(value) or self.is_label(name, value):
                continue
            if name not in lost_names and not _repeats_chat(name, value, messages):
                lost_names.append(name)
        return lost_names

    def _ignored_rejected_answers(self, record: Row) -> list[Any]:
        """Return the row's rejected answer in a list, if the user ignores the field `rejected`.

        Otherwise the list is empty. The caller needs even an ignored answer, to find where the
        prompt ends. `record` is the raw row, which still has its ignored fields.
        """
        if "rejected" not in self.ignored:
            return []
        return [value for name, value in record.items() if str(name).lower() == "rejected"]

    def _unpack_openai_pair(self, row: Row) -> None:
        """Rename the fields of a pair in OpenAI's form, whose `input` holds messages and tools."""
        if "preferred_output" not in row:
            return
        request = parsed(row.get("input"))
        if not isinstance(request, dict):
            return
        del row["input"]
        row.update(self.fields(request))
        row["chosen"] = row.pop("preferred_output")
        row["rejected"] = row.pop("non_preferred_output", None)

    # The forms of a row

    def _take_turns(self, row: Row) -> Turns:
        """Find which form a row has, and take its messages out of it."""
        # Only a field that is not empty counts here. An empty one is handled last.
        chat_field = next((name for name in WHOLE_EXAMPLES if row.get(name)), None)
        prompt_field = _first_among(PROMPTS, row)
        if prompt_field:
            _split_transcript_prompt(row, prompt_field)

        if "chosen" in row and "rejected" in row:
            return self._take_pair(row, chat_field, prompt_field)

        # A whole chat in one field, like `messages`.
        if chat_field:
            messages = self.messages(row.pop(chat_field), chat_field)
            return Turns(prompt=[], rest=messages, rejected=[])

        # Two fields, like `prompt` and `completion`.
        answer_field = _first_among(ANSWERS, row)
        if prompt_field and answer_field:
            is_prompt_a_list = are_messages(self._from_cell(row[prompt_field]))
            prompt = self._take_prompt(row, prompt_field)
            answer = self._answer(row.pop(answer_field), answer_field, is_prompt_a_list)
            return Turns(prompt, rest=answer, rejected=[])

        # A chat without messages is no error. It is dropped later, and counted.
        empty_field = _first_among(WHOLE_EXAMPLES, row)
        if empty_field:
            messages = self.messages(row.pop(empty_field) or [], empty_field)
            return Turns(prompt=[], rest=messages, rejected=[])

        names = _quoted_names(row) or "nothing"
        raise ValueError(f"this row has {names}, among chats. {FORMS_IN_WORDS}")

    def _take_pair(self, row: Row, chat_field: str | None, prompt_field: str | None) -> Turns:
        """Take `chosen` and `rejected` out of a row, with the prompt that they both answer.

        Either both sides are whole chats that begin with the prompt, or the prompt is in the row's
        `chat_field` (like `messages`) or `prompt_field` (like `prompt`), which are None if absent.
        """
        chosen = self._answer(_unpack_turns(row.pop("chosen")), "chosen", may_be_listed=True)
        rejected = self._answer(_unpack_turns(row.pop("rejected")), "rejected", may_be_listed=True)
        if prompt_field:
            row[prompt_field] = _unpack_turns(row[prompt_field])

        sides_hold_prompt = chosen[0]["role"] != "assistant"
        if sides_hold_prompt:
            turns = _split_at_difference(chosen, rejected)
            # Drop fields that only repeat the chosen chat or the prompt, or they would be refused.
            if chat_field and self.messages(row[chat_field], chat_field) == chosen:
                del row[chat_field]
            if prompt_field and self._holds_messages(row, prompt_field, turns.prompt):
                del row[prompt_field]
            if turns.rest[0]["role"] != "assistant" or turns.rejected[0]["role"] != "assistant":
                raise ValueError("'chosen' and 'rejected' answer different prompts. Give them one.")
            return turns

        if chat_field:
            return Turns(self.messages(row.pop(chat_field), chat_field), chosen, rejected)
        if prompt_field:
            return Turns(self._take_prompt(row, prompt_field), chosen, rejected)
        raise ValueError("'chosen' and 'rejected' answer nothing. Add a 'prompt'.")

    def _holds_messages(self, row: Row, field: str, messages: list[Message]) -> bool:
        """Tell whether a field is a list of exactly these messages."""
        return are_messages(row[field]) and self.messages(row[field], field) == messages

    def _take_prompt(self, row: Row, field: str) -> list[Message]:
        """Take a prompt out of a row: a list of messages, or text that the user says.

        The row's `input` and `context` are appended to a text, like Alpaca's to its instruction.
        """
        value = row.pop(field)
        if are_messages(self._from_cell(value)):
            return self.messages(value, field)
        parts = [text_of(value, repr(field))]
        for name in ("input", "context"):
            parts.append(text_of(row.pop(name, None), repr(name)))
        question = "\n\n".join(part for part in parts if part.strip())
        return [new_message("user", question)]

    def _answer(self, value: Any, field: str, may_be_listed: bool) -> list[Message]:
        """Read an answer: a list of messages, a single message, or text that the assistant says.

        With `may_be_listed`, a CSV cell like '[{"role": ...}]' is parsed as messages. Without it,
        that cell stays text, as it should when the row's prompt is plain text too.
        """
        messages = self._from_cell(value) if may_be_listed else value
        if isinstance(messages, dict):
            messages = [messages]
        if are_messages(messages):
            return self.messages(messages, field)
        return [new_message("assistant", text_of(value, repr(field)))]

    def _from_cell(self, value: Any) -> Any:
        """Parse a value if it comes from a table, whose cells can hold a list only as text."""
        return parsed(value) if self.kind in ("csv", "tsv") else value


def _first_among(names: Iterable[str], row: Row) -> str | None:
    """Return the first of these names that the row has as a field."""
    return next((name for name in names if name in row), None)


def _quoted_names(row: Row) -> str:
    """List a row's first field names for an error, short enough whatever the row holds."""
    first_names = list(row)[:_MOST_NAMES_SHOWN]
    return ", ".join(repr(name[:_MOST_CHARS_SHOWN]) for name in first_names)


def _unpack_turns(value: Any) -> Any:
    """Parse a pair's field into messages, if it is JSON or a "Human: ... Assistant: ..." text.

    Any other value is returned as it is.
    """
    messages = parsed(value)
    if are_messages(messages):
        return messages
    return transcript_turns(value) or value


def _split_at_difference(chosen: list[Message], rejected: list[Message]) -> Turns:
    """Split a pair's two whole chats into the prompt that they share and the rest of each.

    Each side keeps at least its last message, even if the two chats are equal.
    """
    most_shared = min(len(chosen), len(rejected)) - 1
    shared = 0
    while shared < most_shared and chosen[shared] == rejected[shared]:
        shared += 1
    return Turns(chosen[:shared], chosen[shared:], rejected[shared:])


def _split_transcript_prompt(row: Row, prompt_field: str) -> None:
    """Turn a prompt like "Human: Why? Assistant: Well," into messages, in place.

    The row's answers finish the last turn, so its words ("Well,") move to the start of each
    answer. Any other kind of prompt is left alone.
    """
    turns = transcript_turns(row[prompt_field])
    if not turns or turns[-1]["role"] != "Assistant":
        return
    # The last turn is the assistant's unfinished one.
    row[prompt_field] = turns[:-1]
    opening_words = turns[-1]["content"]
    for name in ("chosen", "rejected", *ANSWERS):
        answer = row.get(name)
        if isinstance(answer, str) and not transcript_turns(answer):
            row[name] = (opening_words + answer).lstrip()


# The fields beside the turns


def _with_history(turns: Turns, value: Any) -> Turns:
    """Prepend `value`, a row's `history` of [question, answer] lists, to the row's messages."""
    history = _history_messages(value)
    # A preference pair, or a row whose prompt already has several messages, trains only on what
    # follows the prompt. So the history joins the prompt.
    if turns.rejected or len(turns.prompt) > 1:
        return turns._replace(prompt=history + turns.prompt)
    # Otherwise all moves to `rest`, so the history's answers are learned, as in LLaMA-Factory.
    if history:
        return turns._replace(prompt=[], rest=history + turns.prompt + turns.rest)
    return turns


def _history_messages(value: Any) -> list[Message]:
    """Read a `history`, like [["asked", "answered"]], as messages."""
    exchanges = parsed(value) or []
    is_well_formed = isinstance(exchanges, list) and all(
        isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges
    )
    if not is_well_formed:
        raise ValueError(
            """'history' is not a list of pairs. Write it as [["asked", "answered"]]."""
        )
    messages = []
    for question, answer in exchanges:
        messages.append(new_message("user", text_of(question, "'history'")))
        messages.append(new_message("assistant", text_of(answer, "'history'")))
    return messages


def _with_system_message(turns: Turns, value: Any) -> Turns:
    """Open the prompt with a row's `system`, unless its messages have that already."""
    system = text_of(value, "'system'")
    if not system:
        return turns
    messages = turns.prompt + turns.rest
    system_texts = [message["content"] for message in messages if message["role"] == "system"]
    if not system_texts:
        return turns._replace(prompt=[new_message("system", system), *turns.prompt])
    if system not in system_texts:
        raise ValueError("'system' differs from the row's system message. Keep one.")
    return turns


def _add_reasoning(messages: list[Message], value: Any) -> None:
    """Attach `value`, the reasoning in a row's own field, to the row's last message."""
    reasoning = text_of(value, "the reasoning")
    if not reasoning or not messages:
        return
    last_message = messages[-1]
    if last_message.get(REASONING, reasoning) != reasoning:
        raise ValueError("the row and its last message each have a reasoning. Keep one.")
    last_message[REASONING] = reasoning


def _tools(value: Any, may_be_bare: bool) -> list[Any] | None:
    """Read a row's list of tools. If they `may_be_bare`, wrap each that is only a function.

    ShareGPT lists the functions alone, and templates expect each inside OpenAI's wrapper.
    """
    tools = parsed(value) or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("'tools' is not a list of objects. Write it as JSON.")
    if may_be_bare:
        tools = [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
        ]
    return tools or None


def _answers_marked_as_bad(row: Row, chat: Chat) -> list[int]:
    """Return the indices of the answers that a mark like `weight: 0` excludes from the loss.

    A mark on the row applies to all its answers. The marks are removed from the row and messages.
    """
    is_row_good = _take_marks(row)
    # The rejected messages come last, only to have their marks removed too.
    is_message_good = [_take_marks(message) for message in chat.messages + chat.rejected]
    return [index for index in chat.answers if not (is_row_good and is_message_good[index])]


def _take_marks(fields: Row) -> bool:
    """Pop a row's or message's train-on-this flags, like `weight`. Return False if any is off."""
    is_good = True
    for name in _MARKS:
        mark = fields.pop(name, None)
        if is_empty(mark):
            continue
        says_good = _MARK_VALUES.get(str(mark).strip().lower())
        if says_good is None:
            raise ValueError(
                f"{name!r} is {str(mark)[:_MOST_CHARS_SHOWN]!r}. "
                "It is true or 1 for what is to be learned, "
                f"and false or 0 for what is not. If it means something else, "
                f"add {ignoring(name)}"
            )
        is_good = is_good and says_good
    return is_good


def _template_variables(value: Any) -> dict[str, Any]:
    """Read a row's `chat_template_kwargs`, like {"enable_thinking": false}."""
    variables = parsed(value) or {}
    if not isinstance(variables, dict):
        raise ValueError("'chat_template_kwargs' is not an object. Write it as one.")
    return variables


def _text_beside_contents(chat: Chat) -> str:
    """Return a chat's tools, reasoning and tool calls as text, each on a new line.

    Cleaning and the learning of a tokenizer read this along with the messages' contents.
    """
    values = [chat.tools]
    for message in chat.messages + chat.rejected:
        values += [message.get(REASONING), message.get("tool_calls")]
    return "".join(f"\n{as_json(value)}" for value in values if value)


def _repeats_chat(name: str, value: Any, messages: list[Message]) -> bool:
    """Tell whether a field only repeats one message, or is a `text` that repeats them all.

    Dropping such a field loses nothing, so it is not refused as left over.
    """
    if not isinstance(value, str):
        return False
    text = cleaned(value)
    if any(message["content"] == text for message in messages):
        return True
    return name == "text" and _repeats_turns(text, messages)


def _repeats_turns(text: str, messages: list[Message]) -> bool:
    """Tell whether a text contains each question and answer, as the field `text` does in Alpaca.

    Only each message's first paragraph is looked for. A question may be joined from the fields
    `instruction` and `input`, and the text may have a heading between those two.
    """
    for message in messages:
        first_paragraph, _, _ = message["content"].strip().partition("\n\n")
        if message["role"] != "system" and first_paragraph not in text:
            return False
    return True
