"""Chats in records: TRL's `messages`, its `prompt` with a `completion`, and Alpaca's rows."""

import ast
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from steadygpt.data.decoding import clean_text
from steadygpt.data.tokenizer import END_OF_TEXT
from steadygpt.errors import UserError

Message = dict[str, Any]

FORMS = (("messages",), ("prompt", "completion"), ("instruction", "output"))
FIELDS = (*(name for form in FORMS for name in form), "input", "system", "tools")
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
FORMS_IN_WORDS = (
    "A chat has 'messages', or 'prompt' and 'completion', or 'instruction' and 'output'."
)
_AS_MESSAGES = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'


def has_form(fields: Iterable[str]) -> bool:
    """In any case, since a spreadsheet's columns often have capitals."""
    names = {name.lower() for name in fields}
    return any(names.issuperset(form) for form in FORMS)


@dataclass
class Chat:
    place: str  # the file and the line
    messages: list[Message]
    prompt_messages: int = 0  # the first so many are not scored, whoever speaks in them
    tools: Any = None

    @property
    def answers(self) -> list[int]:
        """The places of the messages that are scored."""
        later = range(max(1, self.prompt_messages), len(self.messages))
        return [number for number in later if self.messages[number]["role"] == "assistant"]

    @property
    def text(self) -> str:
        """What cleaning judges, and BPE learns from. Empty if nothing is asked or answered."""
        filled = {
            n for n, m in enumerate(self.messages) if m["content"].strip() or m.get("tool_calls")
        }
        if not (filled & {*self.answers} and filled - {*self.answers}):
            return ""
        return "\n".join(f"{each['role']}\n{each['content']}" for each in self.messages)

    def as_document(self) -> str:
        """No plain document can begin like this, since the marker would have ended it."""
        return END_OF_TEXT + json.dumps(vars(self), default=str)

    @classmethod
    def in_document(cls, document: str) -> "Chat | None":
        is_chat = document.startswith(END_OF_TEXT)
        return cls(**json.loads(document.removeprefix(END_OF_TEXT))) if is_chat else None

    @classmethod
    def from_record(cls, place: str, record: dict[str, Any]) -> "Chat":
        record = {name.lower(): value for name, value in record.items()}
        try:
            prompt, rest = _messages_in(record)
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        if record.get("system") and all(each["role"] != "system" for each in prompt + rest):
            prompt = [{"role": "system", "content": _clean(str(record["system"]))}, *prompt]
        chat = cls(place, prompt + rest, len(prompt), _as_list(record.get("tools")) or None)
        if not chat.answers:
            raise UserError(
                f"{place}: no message with the role 'assistant' answers another, so there is "
                "nothing to learn from it. Add the answer, or remove this row."
            )
        return chat


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    """As a row's would be read."""
    try:
        return _messages({"messages": list(messages) or None}, "messages")
    except ValueError as error:
        raise UserError(str(error)) from None


def _messages_in(record: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """The prompt's, and the rest."""
    if record.get("messages"):
        return [], _messages(record, "messages")
    if "prompt" in record and "completion" in record:
        return _messages(record, "prompt", "user"), _messages(record, "completion", "assistant")
    if "instruction" in record and "output" in record:
        parts = (_text(record.get(name), name) for name in ("instruction", "input"))
        asked = "\n\n".join(part for part in parts if part.strip())
        return [{"role": "user", "content": asked}], _messages(record, "output", "assistant")
    if "messages" in record:
        raise ValueError(f"'messages' is empty. {_AS_MESSAGES}")
    found = ", ".join(repr(str(name)[:40]) for name in list(record)[:12]) or "nothing"
    raise ValueError(f"this row has {found}, among chats. {FORMS_IN_WORDS}")


def _messages(record: dict[str, Any], field: str, role: str | None = None) -> list[Message]:
    """With a `role`, the field may be one message's text."""
    value = _as_list(record[field])
    has_roles = isinstance(value, list) and any(map(_has_role, value))
    if role and not (has_roles or isinstance(record[field], list)):
        return [{"role": role, "content": _text(record[field], field)}]
    if not isinstance(value, list):
        raise ValueError(f"{field!r} is not a list of messages. {_AS_MESSAGES}")
    return [_message(each, f"message {n} of {field!r}") for n, each in enumerate(value, 1)]


def _as_list(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _has_role(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message


def _message(message: Any, name: str) -> Message:
    if not _has_role(message):
        raise ValueError(f"{name} has no 'role'. {_AS_MESSAGES}")
    if (role := str(message["role"]).strip().lower()) not in ROLES:
        raise ValueError(f"{name} has the role {role[:40]!r}. Use system, user, assistant or tool.")
    if (content := message.get("content")) is None and not message.get("tool_calls"):
        raise ValueError(f"{name} has no 'content'. {_AS_MESSAGES}")
    if isinstance(content, list) and all(isinstance(p, dict) and p.get("text") for p in content):
        content = "".join(str(part["text"]) for part in content)
    stated = {key: value for key, value in message.items() if value is not None}
    return stated | {"role": role, "content": _text(content, f"the content of {name}")}


def _text(value: Any, name: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{name} holds a {type(value).__name__}, not text. Write it as a string.")
    return _clean("" if value is None else str(value))


def _clean(text: str) -> str:
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return clean_text(whole)
