"""Rendering a chat with its template, and finding the characters of each answer in the result.

An answer is what its message adds to the prompt that asks for it, so no text is searched.

An example is one rendered text that is trained on. Only its answers are scored, which means that
they count in the loss.
"""

import json
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from steadygpt.addons.chat.chat_template import AS_TEXT, marked_pieces, render
from steadygpt.addons.chat.chats import REASONING, REASONING_KEYS, Chat, Message
from steadygpt.data.tokens.tokenizer import Tokenizer

Span = tuple[int, int]  # a start and an end, in characters

STAND_IN = "zq{}qz"  # takes the place of a text, to show where a template puts it
END_OF_THINKING = "</think>"
_DISGUISED_END_OF_THINKING = f"<{AS_TEXT}/think>"  # which no template recognizes


@dataclass
class Example:
    """A rendered chat, with the spans of its text that are scored."""

    text: str
    spans: list[Span]


class Style(NamedTuple):
    """A way to hand messages to a template. Templates differ in which one they need."""

    has_null_content: bool  # a message with tool calls and no text has None, and not ""
    has_text_arguments: bool  # a call's arguments are JSON text, and not an object
    keeps_thinking: bool  # hides </think> from a template that cuts even the learned answer there


def render_examples(tokenizer: Tokenizer, chat: Chat, style: Style) -> list[Example]:
    """Render a chat as training texts, each with the spans of the answers that count in the loss.

    One text is usual. A template that rewrites earlier turns needs several, so that each answer
    follows the very prompt that it would get at inference.
    """
    messages = [_styled(message, style) for message in chat.messages]
    variables = chat.variables | {"tools": chat.tools, "day": tokenizer.conventions.chat_date}
    # The rendered text, split at any {% generation %} tags of the template.
    pieces = marked_pieces(tokenizer, messages, add_generation_prompt=False, **variables)
    whole_text = "".join(pieces)

    # A template with {% generation %} tags says itself where each answer lies.
    roles = [message["role"] for message in messages]
    assistant_turns = [index for index, role in enumerate(roles) if role == "assistant"]
    # The pieces then alternate between other text and an answer.
    marks_each_answer = len(pieces) == 2 * len(assistant_turns) + 1
    # `keeps_thinking` is for a template that drops an answer's <think> part, which must be learned.
    # These pieces lack that part, so they cannot be used then.
    if marks_each_answer and not style.keeps_thinking:
        span_of_message = dict(zip(assistant_turns, marked_spans(pieces), strict=True))
        return [Example(whole_text, [span_of_message[index] for index in chat.answers])]

    # Otherwise, render the chat up to each answer, from the last answer to the first. If that text
    # is a prefix of the example at hand, the answer is scored there. If not, it gets a new example.
    render_answer = _render_with_thinking if style.keeps_thinking else _render_through_answer
    # The whole chat is the first candidate. It is dropped below if no answer is scored in it.
    examples = [Example(whole_text, [])]
    for index in reversed(chat.answers):
        text, answer_start = render_answer(tokenizer, messages[:index], messages[index], variables)
        if not examples[-1].text.startswith(text):
            examples.append(Example(text, []))
        examples[-1].spans.append((answer_start, len(text)))
    return [example for example in reversed(examples) if example.spans]


def marked_spans(pieces: list[str]) -> list[Span]:
    """Return the answers' spans in the joined pieces, which alternate: other text, answer, ..."""
    piece_ends = list(accumulate(map(len, pieces)))
    answer_starts = piece_ends[::2]  # an answer starts where the other text ends
    answer_ends = piece_ends[1::2]
    # The last piece is other text with no answer after it, so `zip` drops that start.
    return list(zip(answer_starts, answer_ends, strict=False))


def common_prefix_length(first: str, second: str) -> int:
    """Count the characters with which both texts begin."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


def _render_through_answer(
    tokenizer: Tokenizer, earlier: list[Message], answer: Message, variables: dict[str, Any]
) -> tuple[str, int]:
    """Return the chat's text up to the end of this answer, and the answer's start in that text.

    Usually the text is the prompt plus the answer, so the answer starts where the prompt ends.
    """
    prompt = render(tokenizer, earlier, to_be_answered=True, **variables)
    text = render(tokenizer, [*earlier, answer], to_be_answered=False, **variables)
    answer_start = len(prompt)

    if not text.startswith(prompt):
        # The prompt may end in something that the text lacks, like <think>. The answer then starts
        # where the two differ. The answer's first characters could match the prompt by chance, so
        # the prompt is compared with a chat that has a dummy answer too.
        dummy_answer = {"role": "assistant", "content": STAND_IN}
        dummy_text = render(tokenizer, [*earlier, dummy_answer], to_be_answered=False, **variables)
        shared_with_dummy = common_prefix_length(prompt, dummy_text)
        shared_with_text = common_prefix_length(prompt, text)
        answer_start = min(shared_with_dummy, shared_with_text)

        # Some templates write the earlier turns differently once an answer follows. In that case,
        # cut the answer out of the text, and append it to the real prompt.
        earlier_text = render(tokenizer, earlier, to_be_answered=False, **variables)
        rewrites_earlier_turns = answer_start < len(earlier_text)
        if rewrites_earlier_turns:
            rewritten_prompt, _, _ = dummy_text.partition(STAND_IN)
            answer_text = text[common_prefix_length(rewritten_prompt, text) :]
            text = prompt + answer_text
            answer_start = len(prompt)

    # Without a special token at its end, an answer would not teach the model to stop.
    if not tokenizer.special_names.search(text, answer_start):  # searches only the answer
        end_tokens = tokenizer.conventions.end_tokens or [tokenizer.end_of_text]
        text += tokenizer.decode(end_tokens[:1])
    return text, answer_start


def _render_with_thinking(
    tokenizer: Tokenizer, earlier: list[Message], answer: Message, variables: dict[str, Any]
) -> tuple[str, int]:
    """Return the chat's text through this answer with its reasoning, and the answer's start.

    Some templates drop all of an answer up to its </think>. So the tag is disguised while the
    template runs, and restored afterwards.
    """
    if answer["content"]:
        disguised = answer["content"].replace(END_OF_THINKING, _DISGUISED_END_OF_THINKING)
        answer = answer | {"content": disguised}
    text, start = _render_through_answer(tokenizer, earlier, answer, variables)
    restored_answer = text[start:].replace(_DISGUISED_END_OF_THINKING, END_OF_THINKING)
    return text[:start] + restored_answer, start


def _styled(message: Message, style: Style) -> Message:
    """Rewrite a message's reasoning and tool calls into the form that a template expects.

    Templates look for the reasoning under different keys, so it is copied to all of those keys.
    """
    if REASONING in message:
        message = message | dict.fromkeys(REASONING_KEYS, message[REASONING])
    calls = message.get("tool_calls")
    if not calls:
        return message
    if style.has_text_arguments:
        calls = [_with_text_arguments(call) for call in calls]
    empty_content = None if style.has_null_content else ""
    return message | {"content": message["content"] or empty_content, "tool_calls": calls}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call with its arguments as JSON text."""
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return call | {"function": function | {"arguments": arguments}}
