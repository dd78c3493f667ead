"""Making sure that a template has a place for all that a chat holds.

A template drops silently what it does not know. So it is first given the chat's outline, in which
each text is a short stand-in, and each stand-in must come out. Most chats share a few outlines.

A style is one form of handing messages to a template, like a call's arguments as JSON text or as an
object. A scored text lies in an answer that counts in the loss.
"""

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from steadygpt.addons.chat.answer_spans import (
    END_OF_THINKING,
    STAND_IN,
    Example,
    Style,
    render_examples,
)
from steadygpt.addons.chat.chats import REASONING, Chat, Message
from steadygpt.addons.chat.spare_fields import LABEL_NAMES
from steadygpt.data.settings import ignoring
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError

_ANY_ID = "abcdefghi"  # Mistral's templates accept only ids of nine characters
_UNCHECKED = "unchecked"  # replaces a text that the template is free to drop
_WRITTEN_BY_PLAIN = ("content", "tool_calls", "<think>", "tools", REASONING)


class Field(NamedTuple):
    """A text of a chat that the template must write."""

    name: str
    message: int | None  # the index of its message, or None for the chat's tools
    is_scored: bool  # it must lie within an answer's span, and not just anywhere


class Outline:
    """A chat with a placeholder for each text, to test which texts a chat template drops."""

    def __init__(self, chat: Chat) -> None:
        self.fields: dict[str, Field] = {}  # by their stand-ins
        self._answers = set(chat.answers)
        self._last_answer = max(self._answers)
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        tools = self._tools() if chat.tools else None
        # Clear what varies between chats of the same shape, since the outline is a cache key.
        self.chat = replace(
            chat, place="", messages=messages, tools=tools, rejected=[], more_text=""
        )

    def lost_fields(self, examples: list[Example]) -> list[Field]:
        """Return the fields whose placeholders are missing from the template's output, `examples`.

        A field that counts in the loss must appear inside an answer's span.
        """
        whole_text = ""
        scored_text = ""
        for example in examples:
            whole_text += example.text
            scored_text += "".join(example.text[start:end] for start, end in example.spans)
        lost = []
        for stand_in, field in self.fields.items():
            text = scored_text if field.is_scored else whole_text
            if stand_in not in text:
                lost.append(field)
        return lost

    def _message(self, index: int, message: Message) -> Message:
        """Return a message with the same keys, and a stand-in (a placeholder) for each text."""
        outlined = {}
        for key, value in message.items():
            # The template may drop a field like `tool_call_id`, and a tool result's `name`. The
            # order of the results already tells which call each belongs to.
            is_id = LABEL_NAMES.fullmatch(key) or (key == "name" and message["role"] == "tool")
            if key == "role" or not value:
                outlined[key] = value
            elif key == "content" and END_OF_THINKING in value and message["role"] == "assistant":
                # The reasoning is inside the content, and a template may drop just that part.
                thought = self._stand_in_for_reasoning("<think>", index)
                answer = self._stand_in("content", index)
                outlined[key] = f"<think>\n{thought}\n{END_OF_THINKING}\n\n{answer}"
            elif key == "tool_calls":
                outlined[key] = [self._tool_call(index) for _ in value]
            elif is_id:
                outlined[key] = _ANY_ID
            elif key == REASONING:
                outlined[key] = self._stand_in_for_reasoning(key, index)
            else:
                outlined[key] = self._stand_in(key, index)
        return outlined

    def _tool_call(self, index: int) -> dict[str, Any]:
        """Return a dummy tool call for message `index`, with placeholders as name and argument."""
        name = self._stand_in("tool_calls", index)
        arguments = {"a": self._stand_in("tool_calls", index)}
        function = {"name": name, "arguments": arguments}
        return {"id": _ANY_ID, "type": "function", "function": function}

    def _tools(self) -> list[dict[str, Any]]:
        """Return a list of one dummy tool, with a placeholder for its name."""
        name = self._stand_in("tools", None)
        parameters = {"type": "object", "properties": {}}
        function = {"name": name, "description": "", "parameters": parameters}
        return [{"type": "function", "function": function}]

    def _stand_in_for_reasoning(self, name: str, index: int) -> str:
        """Return a placeholder for the reasoning of the message at `index`.

        The template must keep the reasoning of a scored answer. It may drop other reasoning, as a
        model does not see its earlier reasoning during generation either.
        """
        if index not in self._answers:
            return _UNCHECKED
        return self._stand_in(name, index)

    def _stand_in(self, name: str, index: int | None) -> str:
        """Return a unique placeholder for a field, and record that the template must write it.

        `index` is that of the field's message, or None for the chat's tools.
        """
        # Nothing is learned from a message after the last answer, so the template may drop it.
        if index is not None and index > self._last_answer:
            return _UNCHECKED
        stand_in = STAND_IN.format(len(self.fields))
        # A speaker's name is written before the answer, so it is not scored.
        is_scored = index in self._answers and name != "name"
        self.fields[stand_in] = Field(name, index, is_scored)
        return stand_in


def style_that_keeps_all(tokenizer: Tokenizer, outline: Outline) -> Style:
    """Return the plainest style in which the template writes every field, or refuse the chat.

    A style is a form of handing messages to the template. The outline is the chat with a unique
    placeholder for each text, so a missing placeholder shows a dropped field.
    """
    template_errors: list[UserError] = []
    lost_by_style: list[list[Field]] = []
    # Try all eight styles, beginning with the one that has no option on.
    for keeps_thinking, has_text_arguments, has_null_content in product((False, True), repeat=3):
        style = Style(has_null_content, has_text_arguments, keeps_thinking)
        try:
            examples = render_examples(tokenizer, outline.chat, style)
        except UserError as error:
            template_errors.append(error)
            continue
        lost = outline.lost_fields(examples)
        if not lost:
            return style
        lost_by_style.append(lost)

    if not lost_by_style:  # the template refused every style
        raise template_errors[0]
    fewest_lost = min(lost_by_style, key=len)
    raise _no_place_for(fewest_lost[0])


def _no_place_for(field: Field) -> UserError:
    """Return the error for a field that the template drops, with the ways to mend that."""
    description = repr(field.name)
    if field.message is not None:
        description += f" of message {field.message + 1}"

    if field.name in _WRITTEN_BY_PLAIN:  # our built-in template, `plain`, would keep it
        remedy = "Add --data.chat_template plain, which writes every role, tools and reasoning"
    else:
        remedy = f"Put it into the message's text, or leave it out with {ignoring(field.name)}"
    if field.name == REASONING:
        remedy += f", or leave it out with {ignoring('reasoning')}"
    return UserError(f"the model's chat template has no place for {description}. {remedy}")
