"""Reading a row as a chat, in the forms of TRL, OpenAI, ShareGPT, Alpaca and plain tables.

Each field is taken out of the row as it is used. One that is left over stops the reading.
"""

import ast
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from steadygpt.addons.chat.chats import REASONING, REASONING_KEYS, Chat, Message
from steadygpt.addons.chat.spare_fields import LABEL_NAMES, holds_prose, no_place_for
from steadygpt.data.reading.decoding import clean_text
from steadygpt.data.settings import ignoring
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import ANSWERS, FORMS_IN_WORDS, PROMPTS, WHOLE_EXAMPLES

Row = dict[str, Any]

ROLES = {name: name for name in ("system", "user", "assistant", "tool", "developer", "ipython")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
ROLES |= {"prompter": "user", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}
_MARKS = ("weight", "label", "kto_tag", "train", "loss")  # false or 0 for what is not to be learned
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_TRANSCRIPT = re.compile(r"\n\nHuman:|\s*Human:.*\n\nAssistant:", re.DOTALL)
_AS_MESSAGES = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'


def read_chat(place: str, record: Row, kind: str = "json", ignored: Collection[str] = ()) -> Chat:
    """`kind` is the file's format."""
    try:
        return RowReader(kind, ignored).chat(place, record)
    except ValueError as error:
        raise UserError(f"{place}: {error}") from None


def refuse_chats_beside_text(label: str, rows: list[Row], kind: str) -> None:
    """Refuse to read only the `text` of rows that also have a chat, which it does not repeat."""
    reader = RowReader(kind, ())
    if sum(map(reader.has_more_than_text, rows)) > len(rows) / 2:
        names = ", ".join(repr(name[:40]) for name in list(rows[0])[:12])
        raise UserError(
            f"{label}: its rows ({names}) may be chats, or plain text in 'text'. Say which.\n"
            "If 'text' is what a prompt works on, rename it to 'input'.\n"
            f"To train on the chats without it, add --data.chats true {ignoring('text')}\n"
            "To train on 'text' alone, add --data.chats false"
        )


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    """As a row's would be read."""
    try:
        return RowReader("json", _MARKS).messages(list(messages) or None, "messages")
    except ValueError as error:
        raise UserError(str(error)) from None


class RowReader:
    def __init__(self, kind: str, ignored: Collection[str]) -> None:
        self.kind, self.ignored = kind, {name.lower() for name in ignored}
        if "reasoning" in self.ignored:  # under whichever name
            self.ignored |= {*REASONING_KEYS}

    def is_label(self, name: str, value: Any) -> bool:
        """Whether a field only says where its row or its message came from."""
        return name != "text" and bool(LABEL_NAMES.fullmatch(name)) and not holds_prose(value)

    def has_more_than_text(self, record: Row) -> bool:
        """Whether a row holds a chat that its `text` does not repeat."""
        try:
            row = self._fields(record)
            prompt, rest, _ = self._turns(row)
        except ValueError:
            return False
        has_answer = any(each["content"].strip() for each in rest)
        return has_answer and not _repeats_turns(_clean(str(row.get("text") or "")), prompt + rest)

    def left_over(self, row: Row, messages: list[Message]) -> list[str]:
        """Return the names of the fields that have no place, in a row and in its messages."""
        said = {each["content"] for each in messages}

        def repeats(name: str, value: Any) -> bool:
            if not isinstance(value, str):
                return False
            text = _clean(value)
            return text in said or (name == "text" and _repeats_turns(text, messages))

        # A message's other fields go to the template, which must have a place for them.
        of_messages = [
            (name, value)
            for message in messages
            for name, value in message.items()
            if LABEL_NAMES.fullmatch(name)
        ]
        left = [
            name
            for name, value in [*row.items(), *of_messages]
            if not (_is_empty(value) or self.is_label(name, value) or repeats(name, value))
        ]
        return list(dict.fromkeys(left))

    def _fields(self, record: Row) -> Row:
        fields = {str(name).lower(): value for name, value in record.items()}
        if len(fields) < len(record):
            raise ValueError("two fields differ only in their capitals. Rename one.")
        return {name: value for name, value in fields.items() if name not in self.ignored}

    def chat(self, place: str, record: Row) -> Chat:
        # Parquet gives each object the keys of all the others, as nulls.
        if self.kind == "parquet":
            record = {name: _without_nulls(value) for name, value in record.items()}
        row = self._fields(record)
        unwanted = [v for k, v in record.items() if str(k).lower() in self.ignored & {"rejected"}]
        if unwanted and "chosen" in row:
            row["rejected"] = unwanted[0]  # it shows where the prompt ends
        if "preferred_output" in row and isinstance(asked := parsed(row.get("input")), dict):
            del row["input"]  # OpenAI's pairs
            row |= self._fields(asked)
            row["chosen"] = row.pop("preferred_output")
            row["rejected"] = row.pop("non_preferred_output", None)
        tools = _tools(
            _take(row, "tools", "functions"), is_bare="messages" not in row or "functions" in record
        )
        prompt, rest, rejected = self._turns(row)
        history = _history(row.pop("history", None))
        if rejected or len(prompt) > 1:
            prompt = history + prompt
        elif history:  # its answers are learned too, as in LLaMA-Factory
            rest = history + prompt + rest
            prompt = []
        if system := text_of(_take(row, "system", "system_prompt"), "'system'"):
            stated = [each["content"] for each in prompt + rest if each["role"] == "system"]
            if stated and system not in stated:
                raise ValueError("'system' differs from the row's system message. Keep one.")
            prompt = prompt if stated else [_said("system", system), *prompt]
        reasoning = text_of(_take(row, *REASONING_KEYS), "the reasoning")
        if reasoning and rest and rest[-1].setdefault(REASONING, reasoning) != reasoning:
            raise ValueError("the row and its last message each have a reasoning. Keep one.")
        messages = prompt + rest
        rejected = [] if unwanted else rejected
        chat = Chat(place, messages, len(prompt), tools, rejected=rejected, was_pair=bool(unwanted))
        if rejected and not chat.as_rejected.answers:
            raise ValueError("'rejected' has no message with the role 'assistant'. Add one.")
        is_good = _is_good(row)
        marks = [_is_good(each) and is_good for each in messages + rejected]
        chat.unscored = [number for number in chat.answers if not marks[number]]
        chat.variables = parsed(row.pop("chat_template_kwargs", None)) or {}
        if not isinstance(chat.variables, dict):
            raise ValueError("'chat_template_kwargs' is not an object. Write it as one.")
        more = [
            tools,
            *(m.get(key) for m in messages + rejected for key in (REASONING, "tool_calls")),
        ]
        chat.more_text = "".join(f"\n{_as_json(each)}" for each in more if each)
        if left := self.left_over(row, messages):
            raise ValueError(no_place_for(left))
        return chat

    def _turns(self, row: Row) -> tuple[list[Message], list[Message], list[Message]]:
        """The prompt's messages, the rest, and any that are rejected in place of the rest."""
        whole = next((name for name in WHOLE_EXAMPLES if row.get(name)), None)
        if asked := next((name for name in PROMPTS if name in row), None):
            _read_transcript(row, asked)
        if "chosen" in row and "rejected" in row:
            return self._pair(row, whole, asked)
        if whole:
            return [], self.messages(row.pop(whole), whole), []
        answered = next((name for name in ANSWERS if name in row), None)
        if asked and answered:
            prompt, is_listed = self._prompt(row, asked)
            return prompt, self._answer(row.pop(answered), answered, is_listed), []
        if empty := next((name for name in WHOLE_EXAMPLES if name in row), None):
            return [], self.messages(row.pop(empty) or [], empty), []
        found = ", ".join(repr(name[:40]) for name in list(row)[:12]) or "nothing"
        raise ValueError(f"this row has {found}, among chats. {FORMS_IN_WORDS}")

    def _pair(
        self, row: Row, whole: str | None, asked: str | None
    ) -> tuple[list[Message], list[Message], list[Message]]:
        names = "chosen", "rejected"
        chosen, rejected = (self._answer(_as_turns(row.pop(name)), name, True) for name in names)
        if asked:
            row[asked] = _as_turns(row[asked])
        if chosen[0]["role"] != "assistant":  # each is a whole chat, and they begin alike
            shared = 0
            while (
                shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]
            ):
                shared += 1
            if whole and self.messages(row[whole], whole) == chosen:
                del row[whole]
            if (
                asked
                and _are_messages(row[asked])
                and self.messages(row[asked], asked) == chosen[:shared]
            ):
                del row[asked]
            if not (chosen[shared]["role"] == rejected[shared]["role"] == "assistant"):
                raise ValueError("'chosen' and 'rejected' answer different prompts. Give them one.")
            return chosen[:shared], chosen[shared:], rejected[shared:]
        if whole:
            return self.messages(row.pop(whole), whole), chosen, rejected
        if asked:
            return self._prompt(row, asked)[0], chosen, rejected
        raise ValueError("'chosen' and 'rejected' answer nothing. Add a 'prompt'.")

    def _prompt(self, row: Row, name: str) -> tuple[list[Message], bool]:
        """With whether it was a list of messages."""
        value = row.pop(name)
        if is_listed := _are_messages(self._from_cell(value)):
            return self.messages(value, name), is_listed
        parts = [text_of(value, repr(name))]
        parts += [text_of(row.pop(more, None), repr(more)) for more in ("input", "context")]
        return [_said("user", "\n\n".join(part for part in parts if part.strip()))], False

    def _answer(self, value: Any, name: str, may_be_listed: bool) -> list[Message]:
        """Behind a prompt that is plain text, text that looks like messages stays text."""
        parsed = self._from_cell(value) if may_be_listed else value
        if _are_messages(listed := [parsed] if isinstance(parsed, dict) else parsed):
            return self.messages(listed, name)
        return [_said("assistant", text_of(value, repr(name)))]

    def _from_cell(self, value: Any) -> Any:
        return parsed(value) if self.kind in ("csv", "tsv") else value

    def messages(self, value: Any, field: str) -> list[Message]:
        if not isinstance(value := parsed(value), list):
            raise ValueError(f"{field!r} is not a list of messages. {_AS_MESSAGES}")
        numbered = enumerate(value, 1)
        return _in_order_of_calls(
            [self._message(m, f"message {n} of {field!r}") for n, m in numbered]
        )

    def _message(self, stated: Any, name: str) -> Message:
        if not _are_messages([stated]):
            raise ValueError(f"{name} has no 'role'. {_AS_MESSAGES}")
        message = {key: value for key, value in self._fields(stated).items() if value is not None}
        speaker = str(_take(message, "role", "from")).strip().lower()
        if speaker not in ROLES:
            raise ValueError(
                f"{name} has the role {speaker[:40]!r}. Use system, user, assistant or tool."
            )
        content = _take(message, "content", "value")
        calls = parsed(_take(message, "tool_calls", "function_call"))
        if speaker == "function_call" and not calls:
            content, calls = "", parsed(content)
        is_null = self.kind == "parquet" or {"content", "value"} & self._fields(stated).keys()
        if content is None and not (calls or is_null):
            raise ValueError(f"{name} has no 'content'. {_AS_MESSAGES}")
        if ROLES[speaker] in ("tool", "ipython") and not isinstance(content, str):
            content = content if _are_text_parts(content) else _as_json(content)
        said = _said(ROLES[speaker], text_of(content, f"the content of {name}"))
        if reasoning := text_of(_take(message, *REASONING_KEYS), f"the reasoning of {name}"):
            said[REASONING] = reasoning
        if calls:
            said["tool_calls"] = [
                _call(c, name) for c in (calls if isinstance(calls, list) else [calls])
            ]
        return said | {key: value for key, value in message.items() if not _is_empty(value)}


def _repeats_turns(text: str, messages: list[Message]) -> bool:
    """Whether it has the question and the answer, as Alpaca's `text` has the whole row again."""
    turns = [each["content"] for each in messages if each["role"] != "system"]
    return all(turn.strip().partition("\n\n")[0] in text for turn in turns)


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _as_turns(value: Any) -> Any:
    """A side of a pair may hold its messages as text: as JSON, or as Anthropic's transcript."""
    if _are_messages(listed := parsed(value)):
        return listed
    return _transcript(value) or value


def _transcript(value: Any) -> list[Message]:
    if not (isinstance(value, str) and _TRANSCRIPT.match(value)):
        return []
    parts = re.split("\n\n(Human|Assistant): ?", f"\n\n{value.lstrip()}")
    return [_said(role, text) for role, text in zip(parts[1::2], parts[2::2], strict=True)]


def _read_transcript(row: Row, asked: str) -> None:
    """A prompt may break off in the assistant's turn, which each answer then finishes."""
    turns = _transcript(row[asked])
    if not turns or turns[-1]["role"] != "Assistant":
        return
    *row[asked], last = turns
    for name in ("chosen", "rejected", *ANSWERS):
        if isinstance(answer := row.get(name), str) and not _transcript(answer):
            row[name] = (last["content"] + answer).lstrip()


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates write no ids, so only its place ties a result to its call."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda each: "tool_call_id" in each):
        found = list(run)
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())] if ordered else []
        if are_results and all(each["tool_call_id"] in ids for each in found):
            found.sort(key=lambda each: ids.index(each["tool_call_id"]))
        ordered += found
    return ordered


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _take(fields: Row, *names: str) -> Any:
    """The first of these that is filled. Another one stays, unless it says the same."""
    value = next((fields[name] for name in names if not _is_empty(fields.get(name))), None)
    if value is None:
        value = next((fields[name] for name in names if name in fields), None)
    for name in names:
        if _is_empty(fields.get(name)) or fields[name] == value:
            fields.pop(name, None)
    return value


def _is_good(fields: Row) -> bool:
    is_good = True
    for name in _MARKS:
        if not _is_empty(mark := fields.pop(name, None)):
            if (truth := _TRUTHS.get(str(mark).strip().lower())) is None:
                raise ValueError(
                    f"{name!r} is {str(mark)[:40]!r}. It is true or 1 for what is to be learned, "
                    f"and false or 0 for what is not. If it means something else, "
                    f"add {ignoring(name)}"
                )
            is_good = is_good and truth
    return is_good


def _history(value: Any) -> list[Message]:
    pairs = parsed(value) or []
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise ValueError(
            """'history' is not a list of pairs. Write it as [["asked", "answered"]]."""
        )
    roles = "user", "assistant"
    return [_said(role, text_of(p[n], "'history'")) for p in pairs for n, role in enumerate(roles)]


def _tools(value: Any, is_bare: bool) -> list[Any] | None:
    """ShareGPT lists the functions alone, and templates expect each inside OpenAI's wrapper."""
    tools = parsed(value) or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("'tools' is not a list of objects. Write it as JSON.")
    if is_bare:
        tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return tools or None


def _call(call: Any, name: str) -> Row:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(
            f"""a call in {name} is not like {{"name": "...", "arguments": {{}}}}. Mend it."""
        )
    arguments = parsed(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call in {name} are not a JSON object. Mend them.")
    wrapped = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"]} | wrapped if call.get("id") else wrapped


def parsed(value: Any) -> Any:
    """Text may hold a list or an object as JSON, or as Python or NumPy prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(
                    value.strip() if parse is json.loads else value.strip().replace("}\n {", "}, {")
                )
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(each, dict) and ("role" in each or "from" in each) for each in value
    )


def _are_text_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in value
    )


def _as_json(value: Any) -> str:
    return _clean(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )


def text_of(value: Any, name: str) -> str:
    if _are_text_parts(value):
        value = "".join(part["text"] for part in value)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{name} holds a {type(value).__name__}, not text. Write it as a string.")
    return _clean("" if value is None else str(value))


def _clean(text: str) -> str:
    return clean_text(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
