"""From a chat to the examples that are trained on: their tokens, and which of those are scored.

An answer is what its message adds to the prompt that asks for it, so no text is searched. Some
templates write an answer in another way once it is no longer the last. It then gets an example of
its own, so that each answer is learned behind the very prompt that it will be asked with.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadygpt.addons.chat.chat_template import (
    AS_TEXT,
    as_text,
    encode_rendered,
    marked_pieces,
    render,
)
from steadygpt.addons.chat.chats import REASONING, REASONING_KEYS, Chat, Message
from steadygpt.addons.chat.spare_fields import LABEL_NAMES
from steadygpt.data.settings import ignoring
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError

Span = tuple[int, int]  # of characters
Encoded = tuple[Tokens, NDArray[np.bool_]]  # the ids, and which are scored

_THINKING_ENDS = "</think>"
# What other models end an answer with. A row may have been written for one of them.
_USUAL_ENDS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>", "<|end|>", "<|return|>"),
    *("<end_of_turn>", "<eos>", "</s>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_STRUCK_OUT = re.compile("<s>((?!</s>).)*</s>\\s*$", re.DOTALL)  # HTML, and no end token
_STAND_IN = "zq{}qz"  # for a text, to see where a template puts it


@dataclass
class Example:
    text: str
    spans: list[Span]


class Style(NamedTuple):
    """Templates differ in how they want the same message."""

    has_null_content: bool  # beside tool calls
    has_text_arguments: bool
    keeps_thinking: bool  # which the template would cut even from the answer that is learned


def encode_chats(
    tokenizer: Tokenizer, chats: Sequence[Chat], means_special_tokens: bool = False
) -> list[list[Encoded]]:
    """Return each chat's examples. A pair has two: the chosen one and the rejected one."""
    writer = ExampleWriter(tokenizer, means_special_tokens)
    own_ends = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
    ends = (*(tokenizer.decode([token]) for token in own_ends), *_USUAL_ENDS)
    of_chats = []
    for chat in chats:
        examples = writer.examples(_without_end_tokens(chat, ends))
        of_chats.append(_behind_one_prompt(*examples) if chat.rejected else examples)
    return encode_examples(tokenizer, of_chats)


class ExampleWriter:
    def __init__(self, tokenizer: Tokenizer, means_special_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.means_special_tokens = means_special_tokens
        self._styles: dict[str, Style] = {}  # by a chat's outline

    def examples(self, chat: Chat) -> list[Example]:
        """Render a chat, or each side of a pair."""
        try:
            sides = [chat, chat.as_rejected] if chat.rejected else [chat]
            found = [example for side in sides for example in self._of_side(side)]
            if chat.rejected and len(found) > 2:
                raise UserError(
                    "the template rewrites earlier turns, so each side of a pair can have "
                    "only one answer. Move the others into the prompt."
                )
            for example in found:
                self.tokenizer.refuse_unknown(example.text.replace(AS_TEXT, ""))
        except UserError as error:
            raise UserError(f"{chat.place}: {error}" if chat.place else str(error)) from None
        return found

    def _of_side(self, chat: Chat) -> list[Example]:
        outline, fields = _outline(chat)
        key = outline.as_document()
        if key not in self._styles:
            self._styles[key] = _style_that_keeps_all(self.tokenizer, outline, fields)
        if not self.means_special_tokens:
            chat = _with_plain_text(self.tokenizer, chat)
        return _examples(self.tokenizer, chat, self._styles[key])


def encode_examples(tokenizer: Tokenizer, of_chats: list[list[Example]]) -> list[list[Encoded]]:
    encoded = iter(encode_rendered(tokenizer, [each.text for found in of_chats for each in found]))
    return [[scored(*next(encoded), each.spans) for each in found] for found in of_chats]


def _without_end_tokens(chat: Chat, ends: tuple[str, ...]) -> Chat:
    """Take the end token off each answer that has it already, since the template adds its own."""

    def trimmed(message: Message) -> Message:
        content = message["content"]
        while message["role"] == "assistant" and content.rstrip().endswith(ends):
            end = max(filter(content.rstrip().endswith, ends), key=len)
            if not end or (end == "</s>" and _STRUCK_OUT.search(content)):
                break
            content = content.rstrip().removesuffix(end)
        return message | {"content": content}

    messages = [trimmed(message) for message in chat.messages]
    return replace(chat, messages=messages, rejected=[trimmed(each) for each in chat.rejected])


def _behind_one_prompt(chosen: Example, rejected: Example) -> list[Example]:
    """Score both sides of a pair from one place, as TRL does.

    A prompt may open `<think>`, which only an answer with reasoning goes on from. The prompt then
    ends where the two sides part, so that they are compared as answers to the same.
    """
    start = min(min(chosen.spans)[0], min(rejected.spans)[0], _shared(chosen.text, rejected.text))
    sides = []
    for side in (chosen, rejected):
        (_, end), *later = sorted(side.spans)
        sides.append(Example(side.text, [(start, end), *later]))
    return sides


def scored(ids: Tokens, offsets: Tokens, spans: list[Span]) -> Encoded:
    """Each token of `offsets` (tokens, 2) that reaches into any of the spans."""
    starts, ends = np.sort(np.array(spans).reshape(-1, 2), axis=0).T
    begun = np.searchsorted(starts, offsets[:, 1])
    return ids, begun > np.searchsorted(ends, offsets[:, 0], "right")


def _with_plain_text(tokenizer: Tokenizer, chat: Chat) -> Chat:
    return replace(
        chat, messages=as_text(tokenizer, chat.messages), tools=as_text(tokenizer, chat.tools)
    )


# The spans


def _examples(tokenizer: Tokenizer, chat: Chat, style: Style) -> list[Example]:
    messages = [_styled(message, style) for message in chat.messages]
    variables = chat.variables | {"tools": chat.tools, "day": tokenizer.conventions.chat_date}
    pieces = marked_pieces(tokenizer, messages, add_generation_prompt=False, **variables)
    bounds = list(accumulate(map(len, pieces)))
    spoken = [number for number, each in enumerate(messages) if each["role"] == "assistant"]
    if len(pieces) == 2 * len(spoken) + 1 and not style.keeps_thinking:  # it marks each answer
        spans = dict(zip(spoken, zip(bounds[::2], bounds[1::2], strict=False), strict=True))
        return [Example("".join(pieces), [spans[number] for number in chat.answers])]
    examples = [Example("".join(pieces), [])]
    for number in reversed(chat.answers):
        answer = messages[number]
        if style.keeps_thinking and answer["content"]:
            hidden = _THINKING_ENDS.replace("<", f"<{AS_TEXT}")
            answer = answer | {"content": answer["content"].replace(_THINKING_ENDS, hidden)}
        text, start = _answered(tokenizer, messages[:number], answer, variables)
        if style.keeps_thinking:
            text = text[:start] + text[start:].replace(f"<{AS_TEXT}/think>", _THINKING_ENDS)
        if not examples[-1].text.startswith(text):
            examples.append(Example(text, []))
        examples[-1].spans.append((start, len(text)))
    return [example for example in reversed(examples) if example.spans]


def _answered(
    tokenizer: Tokenizer, earlier: list[Message], answer: Message, variables: dict[str, Any]
) -> tuple[str, int]:
    """The chat up to the end of this answer, and where the model's part begins."""
    prompt = render(tokenizer, earlier, **variables)
    text, start = render(tokenizer, [*earlier, answer], False, **variables), len(prompt)
    if not text.startswith(prompt):
        stand_in = {"role": "assistant", "content": _STAND_IN}
        probe = render(tokenizer, [*earlier, stand_in], False, **variables)
        start = min(_shared(prompt, probe), _shared(prompt, text))
        # Either the prompt opens an answer in another way, or the earlier turns are rewritten.
        if start < len(render(tokenizer, earlier, False, **variables)):
            text = prompt + text[_shared(probe.partition(_STAND_IN)[0], text) :]
            start = len(prompt)
    if not tokenizer.special_names.search(text, start):  # or the model would not learn to stop
        text += tokenizer.decode(tokenizer.conventions.end_tokens[:1] or [tokenizer.end_of_text])
    return text, start


def _shared(a: str, b: str) -> int:
    """The length of their common start."""
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _styled(message: Message, style: Style) -> Message:
    if REASONING in message:
        message = message | dict.fromkeys(REASONING_KEYS, message[REASONING])
    if calls := message.get("tool_calls"):
        if style.has_text_arguments:
            calls = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
        content = message["content"] or (None if style.has_null_content else "")
        message = message | {"content": content, "tool_calls": calls}
    return message


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


# Whether the template has a place for all that a chat holds


class _Field(NamedTuple):
    name: str
    message: int | None
    is_scored: bool


def _outline(chat: Chat) -> tuple[Chat, dict[str, _Field]]:
    """The chat with a stand-in for each of its texts, and the field that each stands for."""
    fields: dict[str, _Field] = {}
    answers = set(chat.answers)

    def stand_in(name: str, number: int | None, is_needed: bool = True) -> str:
        text = _STAND_IN.format(len(fields))
        if is_needed and (number or 0) <= max(answers):
            fields[text] = _Field(name, number, number in answers and name != "name")
            return text
        return "unchecked"

    def outlined(number: int, message: Message) -> Iterator[tuple[str, Any]]:
        for key, value in message.items():
            if key == "role" or not value:
                yield key, value
            elif key == "content" and _THINKING_ENDS in value and message["role"] == "assistant":
                thought = stand_in("<think>", number, number in answers)
                yield key, f"<think>\n{thought}\n{_THINKING_ENDS}\n\n{stand_in(key, number)}"
            elif key == "tool_calls":
                functions = [
                    {"name": stand_in(key, number), "arguments": {"a": stand_in(key, number)}}
                    for _ in value
                ]
                yield (
                    key,
                    [{"id": "abcdefghi", "type": "function", "function": f} for f in functions],
                )
            elif LABEL_NAMES.fullmatch(key) or (key == "name" and message["role"] == "tool"):
                yield key, "abcdefghi"  # it ties a result to its call, as their order does
            else:  # when it is used, a model does not see its earlier reasoning either
                yield key, stand_in(key, number, key != REASONING or number in answers)

    messages = [dict(outlined(number, each)) for number, each in enumerate(chat.messages)]
    tools = None
    if chat.tools:
        parameters = {"type": "object", "properties": {}}
        function = {"name": stand_in("tools", None), "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
    return replace(
        chat, place="", messages=messages, tools=tools, rejected=[], more_text=""
    ), fields


def _style_that_keeps_all(tokenizer: Tokenizer, outline: Chat, fields: dict[str, _Field]) -> Style:
    refusals: list[UserError] = []
    losses: list[list[_Field]] = []
    for keeps_thinking, has_text_arguments, has_null_content in product((False, True), repeat=3):
        style = Style(has_null_content, has_text_arguments, keeps_thinking)
        try:
            examples = _examples(tokenizer, outline, style)
        except UserError as error:
            refusals.append(error)
            continue
        whole = "".join(example.text for example in examples)
        answers = "".join(each.text[start:end] for each in examples for start, end in each.spans)
        lost = [f for text, f in fields.items() if text not in (answers if f.is_scored else whole)]
        if not lost:
            return style
        losses.append(lost)
    if not losses:
        raise refusals[0]
    first = min(losses, key=len)[0]
    what = (
        repr(first.name)
        if first.message is None
        else f"{first.name!r} of message {first.message + 1}"
    )
    remedy = "Add --data.chat_template plain, which writes every role, tools and reasoning"
    if first.name not in ("content", "tool_calls", "<think>", "tools", REASONING):
        remedy = f"Put it into the message's text, or leave it out with {ignoring(first.name)}"
    elif first.name == REASONING:
        remedy += f", or leave it out with {ignoring('reasoning')}"
    raise UserError(f"the model's chat template has no place for {what}. {remedy}")
