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
    """Render and encode each chat's examples. A pair has two: the chosen and the rejected one.

    The result has a list for each chat, with (token ids, is each token scored) for each example.
    With `means_special_tokens`, a name like `<|im_end|>` in a message is encoded as that token.
    """
    writer = ExampleWriter(tokenizer, means_special_tokens)
    end_tokens = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
    # A row's answer may already end in one of these. They are removed: the template adds one.
    end_names = tuple(tokenizer.decode([token]) for token in end_tokens) + _USUAL_ENDS

    examples_by_chat = []
    for chat in chats:
        messages = [_without_end_tokens(message, end_names) for message in chat.messages]
        rejected = [_without_end_tokens(message, end_names) for message in chat.rejected]
        examples = writer.examples(replace(chat, messages=messages, rejected=rejected))
        if chat.rejected:
            examples = _with_same_answer_start(*examples)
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
        """Render a chat, or both answers of a preference pair. An error names the file and line."""
        try:
            examples = self._render_side(chat)
            if chat.rejected:
                examples += self._render_side(chat.as_rejected)
                if len(examples) > 2:  # the chosen or the rejected chat gave more than one text
                    raise UserError(
                        "the template rewrites earlier turns, so each side of a pair can have "
                        "only one answer. Move the others into the prompt."
                    )
            # Refuse characters that a char tokenizer lacks. `AS_TEXT` is only an internal marker
            # inside special tokens' names, and is never encoded.
            for example in examples:
                self.tokenizer.refuse_unknown(example.text.replace(AS_TEXT, ""))
        except UserError as error:
            message = f"{chat.place}: {error}" if chat.place else str(error)
            raise UserError(message) from None
        return examples

    def _render_side(self, chat: Chat) -> list[Example]:
        """Render `chat.messages`: a chat, or the chosen or rejected half of a preference pair.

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

        Finding the style takes several trial renderings. So the style is cached by the chat's
        outline, which is the chat with a placeholder for each text.
        """
        outline = Outline(chat)
        key = outline.chat.as_document()  # the outline as a string
        if key not in self._styles:
            self._styles[key] = style_that_keeps_all(self.tokenizer, outline)
        return self._styles[key]


def encode_examples(
    tokenizer: Tokenizer, examples_by_chat: list[list[Example]]
) -> list[list[Encoded]]:
    """Encode the examples of all chats in one call, which is faster, and group them as given.

    Each example becomes two arrays: its token ids, and whether each token is scored.
    """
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
    span_bounds = np.array(spans).reshape(-1, 2)  # (spans, 2)
    span_starts = np.sort(span_bounds[:, 0])
    span_ends = np.sort(span_bounds[:, 1])
    token_starts = offsets[:, 0]
    token_ends = offsets[:, 1]
    # For each token, count the spans that begin before the token's end, and the spans that have
    # ended by the token's start. A span that is only in the first count overlaps the token.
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
        matching_names = [name for name in end_names if stripped.endswith(name)]
        end_name = max(matching_names, key=len)
        is_html = end_name == "</s>" and _STRUCK_OUT.search(content)  # like "<s>ten</s>"
        # A token may decode to "", and removing "" would loop for ever.
        if not end_name or is_html:
            break
        content = stripped.removesuffix(end_name)
    return message | {"content": content}


def _with_same_answer_start(chosen: Example, rejected: Example) -> list[Example]:
    """Start the loss at the same character in the chosen and the rejected text, as TRL does.

    The two starts can differ if the prompt ends in `<think>` and only one answer has reasoning. The
    earlier start is used for both sides, so that they are compared as answers to the same prompt.
    """
    # A span is the (start, end) of a scored answer, in characters. `min` gives the first span.
    chosen_start, _ = min(chosen.spans)
    rejected_start, _ = min(rejected.spans)
    first_difference = common_prefix_length(chosen.text, rejected.text)
    common_start = min(chosen_start, rejected_start, first_difference)
    sides = []
    for side in (chosen, rejected):
        first_span, *later_spans = sorted(side.spans)
        _, first_end = first_span
        sides.append(Example(side.text, [(common_start, first_end), *later_spans]))
    return sides
