"""From a chat to the examples that are trained on: their tokens, and which of those are scored.

An example is one rendered text. Most chats give one, but a template that rewrites earlier turns
needs several. A scored token counts in the loss. A pair is a prompt with a chosen and a rejected
answer, which are its two sides.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from steadygpt.addons.chat.answer_spans import (
    Example,
    Span,
    Style,
    common_prefix_length,
    render_examples,
)
from steadygpt.addons.chat.chat_template import AS_TEXT, as_text, encode_rendered
from steadygpt.addons.chat.chats import Chat, Message
from steadygpt.addons.chat.outlines import Outline, style_that_keeps_all
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError

Encoded = tuple[Tokens, NDArray[np.bool_]]  # an example's ids, and which of them are scored

# What other models end an answer with. A row may have been written for one of them.
_USUAL_ENDS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<|return|>",
    "<end_of_turn>",
    "<eos>",
    "</s>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# Text that ends struck out in HTML, like "It costs <s>ten</s>". That </s> is no end token.
_STRUCK_OUT = re.compile("<s>((?!</s>).)*</s>\\s*$", re.DOTALL)


def encode_chats(
    tokenizer: Tokenizer, chats: Sequence[Chat], means_special_tokens: bool = False
) -> list[list[Encoded]]:
    """Return each chat's examples. A pair has two: the chosen one and the rejected one."""
    writer = ExampleWriter(tokenizer, means_special_tokens)
    end_tokens = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
    end_names = tuple(tokenizer.decode([token]) for token in end_tokens) + _USUAL_ENDS

    examples_by_chat = []
    for chat in chats:
        messages = [_without_end_tokens(message, end_names) for message in chat.messages]
        rejected = [_without_end_tokens(message, end_names) for message in chat.rejected]
        examples = writer.examples(replace(chat, messages=messages, rejected=rejected))
        if chat.rejected:
            examples = _behind_one_prompt(*examples)
        examples_by_chat.append(examples)
    return encode_examples(tokenizer, examples_by_chat)


class ExampleWriter:
    """Renders chats, each in a style in which the template loses nothing of it.

    Args:
        tokenizer: It has the template.
        means_special_tokens: Read a special token's name in a message as that token.
    """

    def __init__(self, tokenizer: Tokenizer, means_special_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.means_special_tokens = means_special_tokens
        self._styles: dict[str, Style] = {}  # by a chat's outline

    def examples(self, chat: Chat) -> list[Example]:
        """Render a chat, or each side of a pair. An error names the chat's place."""
        try:
            examples = self._render_side(chat)
            if chat.rejected:
                examples += self._render_side(chat.as_rejected)
                if len(examples) > 2:
                    raise UserError(
                        "the template rewrites earlier turns, so each side of a pair can have "
                        "only one answer. Move the others into the prompt."
                    )
            # A char tokenizer must know every character. The mark `AS_TEXT` is never encoded.
            for example in examples:
                self.tokenizer.refuse_unknown(example.text.replace(AS_TEXT, ""))
        except UserError as error:
            message = f"{chat.place}: {error}" if chat.place else str(error)
            raise UserError(message) from None
        return examples

    def _render_side(self, chat: Chat) -> list[Example]:
        """Render a chat's `messages`, which for a pair is one of its sides.

        A special token's name in a message is disguised, to be encoded as ordinary text, unless the
        user means the token.
        """
        style = self._style_for(chat)
        if not self.means_special_tokens:
            messages = as_text(self.tokenizer, chat.messages)
            tools = as_text(self.tokenizer, chat.tools)
            chat = replace(chat, messages=messages, tools=tools)
        return render_examples(self.tokenizer, chat, style)

    def _style_for(self, chat: Chat) -> Style:
        """Find the form in which the template must be handed this chat so that it drops nothing.

        That takes trial renderings. So it is found once for each outline, which is a chat's
        structure without its texts.
        """
        outline = Outline(chat)
        key = outline.chat.as_document()
        if key not in self._styles:
            self._styles[key] = style_that_keeps_all(self.tokenizer, outline)
        return self._styles[key]


def encode_examples(
    tokenizer: Tokenizer, examples_by_chat: list[list[Example]]
) -> list[list[Encoded]]:
    """Encode the examples of all chats in one call, which is faster, and group them as given."""
    texts = []
    for examples in examples_by_chat:
        texts += [example.text for example in examples]
    encodings = iter(encode_rendered(tokenizer, texts))

    encoded_chats = []
    for examples in examples_by_chat:
        encoded_examples = []
        for example in examples:
            ids, offsets = next(encodings)
            encoded_examples.append((ids, tokens_in_spans(offsets, example.spans)))
        encoded_chats.append(encoded_examples)
    return encoded_chats


def tokens_in_spans(offsets: Tokens, spans: list[Span]) -> NDArray[np.bool_]:
    """Tell for each token whether it reaches into any of the spans.

    `offsets` is (tokens, 2): the characters at which each token begins and ends.
    """
    span_starts, span_ends = np.sort(np.array(spans).reshape(-1, 2), axis=0).T
    token_starts = offsets[:, 0]
    token_ends = offsets[:, 1]
    # A token touches a span if more spans begin before its end than have ended by its start.
    spans_begun = np.searchsorted(span_starts, token_ends)
    spans_ended = np.searchsorted(span_ends, token_starts, "right")
    return spans_begun > spans_ended


def _without_end_tokens(message: Message, end_names: tuple[str, ...]) -> Message:
    """Take any end tokens off an answer that has them already, since the template adds its own."""
    if message["role"] != "assistant":
        return message
    content = message["content"]
    while content.rstrip().endswith(end_names):
        stripped = content.rstrip()
        end_name = max((name for name in end_names if stripped.endswith(name)), key=len)
        is_html = end_name == "</s>" and _STRUCK_OUT.search(content)
        # An empty name would be taken off for ever.
        if not end_name or is_html:
            break
        content = stripped.removesuffix(end_name)
    return message | {"content": content}


def _behind_one_prompt(chosen: Example, rejected: Example) -> list[Example]:
    """Make the scored text of both sides of a pair begin at the same character, as TRL does.

    A prompt may open `<think>`, which only an answer with reasoning goes on from. The prompt then
    ends where the two sides part, so that they are compared as answers to the same.
    """
    chosen_start, _ = min(chosen.spans)
    rejected_start, _ = min(rejected.spans)
    start = min(chosen_start, rejected_start, common_prefix_length(chosen.text, rejected.text))
    sides = []
    for side in (chosen, rejected):
        first_span, *later_spans = sorted(side.spans)
        _, first_end = first_span
        sides.append(Example(side.text, [(start, first_end), *later_spans]))
    return sides
