"""Reading a row's messages into one form: `role`, `content`, and any reasoning and tool calls."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

from steadygpt.addons.chat.chats import REASONING, REASONING_KEYS, Message
from steadygpt.addons.chat.row_values import (
    Row,
    are_text_parts,
    as_json,
    is_empty,
    parsed,
    take,
    text_of,
)

# The role that templates know, for each name that datasets give a speaker.
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "ipython",
}
_TOOL_ROLES = ("tool", "ipython")
# The start of a transcript in Anthropic's form, like "\n\nHuman: Why?\n\nAssistant: Because."
_TRANSCRIPT = re.compile(r"\n\nHuman:|\s*Human:.*\n\nAssistant:", re.DOTALL)
_AS_MESSAGES = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'


class MessageReader:
    """Reads lists of messages. What is malformed raises a ValueError that says how to mend it.

    Args:
        kind: The file's format, like `csv` or `parquet`.
        ignored: The names of the fields to leave out.
    """

    def __init__(self, kind: str, ignored: Collection[str]) -> None:
        self.kind = kind
        self.ignored = {name.lower() for name in ignored}
        if "reasoning" in self.ignored:  # under whichever name
            self.ignored.update(REASONING_KEYS)

    def fields(self, record: Row) -> Row:
        """Copy a row's or a message's fields with lower-case names, without the ignored ones."""
        fields = {str(name).lower(): value for name, value in record.items()}
        if len(fields) < len(record):
            raise ValueError("two fields differ only in their capitals. Rename one.")
        return {name: value for name, value in fields.items() if name not in self.ignored}

    def messages(self, value: Any, field: str) -> list[Message]:
        """Read the value of the field `field` as a list of messages."""
        records = parsed(value)
        if not isinstance(records, list):
            raise ValueError(f"{field!r} is not a list of messages. {_AS_MESSAGES}")
        messages = [
            self._message(record, f"message {number} of {field!r}")
            for number, record in enumerate(records, 1)
        ]
        return _in_order_of_calls(messages)

    def _message(self, record: Any, name: str) -> Message:
        """Read one message in OpenAI's or ShareGPT's form. Errors call it `name`."""
        if not _is_message(record):
            raise ValueError(f"{name} has no 'role'. {_AS_MESSAGES}")
        all_fields = self.fields(record)
        fields = {key: value for key, value in all_fields.items() if value is not None}

        speaker = str(take(fields, "role", "from")).strip().lower()
        if speaker not in ROLES:
            raise ValueError(
                f"{name} has the role {speaker[:40]!r}. Use system, user, assistant or tool."
            )
        role = ROLES[speaker]

        content = take(fields, "content", "value")
        calls = parsed(take(fields, "tool_calls", "function_call"))
        if speaker == "function_call" and not calls:  # ShareGPT writes a call as the content
            calls = parsed(content)
            content = ""
        # `"content": null` is allowed, but a message with neither that key nor a call is refused.
        # Parquet rows have had their null keys dropped, so there a missing key counts as null.
        has_content_key = self.kind == "parquet" or "content" in all_fields or "value" in all_fields
        if content is None and not calls and not has_content_key:
            raise ValueError(f"{name} has no 'content'. {_AS_MESSAGES}")
        is_text = isinstance(content, str) or are_text_parts(content)
        if role in _TOOL_ROLES and not is_text:  # a tool may return any value
            content = as_json(content)

        message = new_message(role, text_of(content, f"the content of {name}"))
        reasoning = text_of(take(fields, *REASONING_KEYS), f"the reasoning of {name}")
        if reasoning:
            message[REASONING] = reasoning
        if calls:
            call_list = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [_tool_call(call, name) for call in call_list]
        # Any other fields go along, for the template.
        return message | {key: value for key, value in fields.items() if not is_empty(value)}


def new_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def are_messages(value: Any) -> bool:
    """Tell whether a value is meant as a list of messages: at least one item names its speaker."""
    return isinstance(value, list) and any(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def transcript_turns(value: Any) -> list[Message]:
    """Split a transcript into turns of `Human` and `Assistant`. Any other value has no turns."""
    if not (isinstance(value, str) and _TRANSCRIPT.match(value)):
        return []
    # This gives ["", "Human", "Why?", "Assistant", "Because."].
    parts = re.split("\n\n(Human|Assistant): ?", f"\n\n{value.lstrip()}")
    speakers = parts[1::2]
    texts = parts[2::2]
    return [new_message(speaker, text) for speaker, text in zip(speakers, texts, strict=True)]


def _tool_call(call: Any, message_name: str) -> Row:
    """Return a tool call in OpenAI's form, with its arguments as an object.

    `call` is like {"function": {"name": ...}}, or is only the inner object. `message_name` is for
    errors.
    """
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(
            f"""a call in {message_name} is not like {{"name": "...", "arguments": {{}}}}. """
            "Mend it."
        )
    arguments = parsed(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise ValueError(
            f"the arguments of a call in {message_name} are not a JSON object. Mend them."
        )
    wrapped = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id"):
        return {"id": call["id"]} | wrapped
    return wrapped


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Sort consecutive tool results into the order of the calls in the message before them.

    Most templates write no ids, so the model can match a result to its call only by their order.
    """
    ordered: list[Message] = []
    # The groups alternate between runs of tool results and runs of other messages.
    for are_results, group in groupby(messages, lambda message: "tool_call_id" in message):
        consecutive = list(group)
        preceding_calls = ordered[-1].get("tool_calls", ()) if ordered else ()
        call_ids = [call.get("id") for call in preceding_calls]
        # If any result names an unknown call, the results keep their order.
        if are_results and all(result["tool_call_id"] in call_ids for result in consecutive):
            consecutive.sort(key=lambda result: call_ids.index(result["tool_call_id"]))
        ordered += consecutive
    return ordered
