"""From a chat to its tokens, through the model's Jinja template, as transformers renders it."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygpt.data.chats import Chat, Message
from steadygpt.data.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.support import display

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# ChatML, for a model that has no template. llama.cpp and most servers know its tokens.
PLAIN = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>\\n' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MARK = secrets.token_hex(8)  # around what a template says is the answer
_PROBE = Chat("", [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}])

Span = tuple[int, int]  # of characters


@lru_cache(maxsize=4)
def _compiled(template: str) -> Any:
    """In a sandbox, since a template comes with a stranger's model."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda x, **more: json.dumps(x, **{"ensure_ascii": False} | more)
    jinja.filters["answer"] = lambda text: f"{_MARK}{text}{_MARK}"
    jinja.globals["raise_exception"] = raise_exception
    as_filter = _GENERATION_TAG.sub(
        lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter answer'}{tag[3]}", template
    )
    return jinja.from_string(as_filter)


def require_template(tokenizer: Tokenizer, model: str = "MODEL") -> str:
    if not tokenizer.conventions.chat_template:
        tuning = "--config", "configs/finetune_chat.yaml", "--model.init_from", model
        raise UserError(
            "This model has no chat template, so it can only continue a text. Use generate, or "
            f"tune it on chats:\n  {display.command('fit', *tuning)}"
        )
    return tokenizer.conventions.chat_template


def _pieces(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> list[str]:
    """Every second one is an answer, if the template marks those."""
    conventions = tokenizer.conventions
    source = require_template(tokenizer)
    day = variables.pop("day", None)
    now = datetime.fromisoformat(day) if day else datetime.now()
    variables |= conventions.special_tokens | {"strftime_now": now.strftime}
    try:
        template = _compiled(source)
        return str(template.render(messages=messages, **variables)).split(_MARK)
    except Exception as error:  # a template can raise anything
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"The model's chat template refuses this chat ({cause}). Change it to fit."
        ) from None


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], to_be_answered: bool = True, **more: Any
) -> str:
    return "".join(_pieces(tokenizer, messages, add_generation_prompt=to_be_answered, **more))


def _with_answers(tokenizer: Tokenizer, chat: Chat) -> tuple[str, list[Span]]:
    """An answer is what its message adds to the prompt for it, with the token that ends it."""
    more = {"tools": chat.tools, "day": tokenizer.conventions.chat_date}
    pieces = _pieces(tokenizer, chat.messages, add_generation_prompt=False, **more)
    text, bounds = "".join(pieces), np.cumsum([len(piece) for piece in pieces]).tolist()
    if len(pieces) > 1:
        return text, list(zip(bounds[::2], bounds[1::2], strict=False))[-len(chat.answers) :]
    spans: list[Span] = []
    for number in chat.answers:
        before = render(tokenizer, chat.messages[:number], **more)
        through = render(tokenizer, chat.messages[: number + 1], False, **more)
        start, end = len(before), len(through)
        # Some templates write a turn in another way once it is no longer the last.
        if not text.startswith(before):
            answer = chat.messages[number]["content"].strip()
            start = text.find(answer, spans[-1][1] if spans else 0)
        if not text.startswith(through):
            ends = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
            names = "|".join(re.escape(tokenizer.decode([token])) for token in ends)
            found = re.compile(rf"(?:{names})\s*").search(text, max(0, start))
            end = found.end() if found else -1
        if not 0 <= start < end:
            raise UserError(
                f"The model's chat template leaves out message {number + 1}. Remove it."
            )
        spans.append((start, end))
    return text, spans


def encode_chats(
    tokenizer: Tokenizer, chats: Sequence[Chat]
) -> list[tuple[Tokens, NDArray[np.bool_]]]:
    """The ids of each, and which of them belong to an answer."""
    rendered = []
    for chat in chats:
        try:
            rendered.append(_with_answers(tokenizer, chat))
            tokenizer.refuse_unknown(rendered[-1][0])
        except UserError as error:
            raise UserError(f"{chat.place}: {error}" if chat.place else str(error)) from None
    encoded = tokenizer.encode_with_offsets([text for text, _ in rendered])
    return [
        (ids, _answer_mask(offsets, spans))
        for (ids, offsets), (_, spans) in zip(encoded, rendered, strict=True)
    ]


def _answer_mask(offsets: Tokens, spans: list[Span]) -> NDArray[np.bool_]:
    """Whether each token of `offsets` (tokens, 2) reaches into any of the spans."""
    starts, ends = np.sort(np.array(spans).reshape(-1, 2), axis=0).T
    begun = np.searchsorted(starts, offsets[:, 1])
    ended = np.searchsorted(ends, offsets[:, 0], "right")
    return begun > ended


def ready_for_chats(tokenizer: Tokenizer) -> Tokenizer:
    """With a template and its tokens, and with the end of an answer as the first end token."""
    template = tokenizer.conventions.chat_template or tokenizer.decode(tokenizer.opening) + PLAIN
    if template.endswith(PLAIN):
        tokenizer = tokenizer.with_special_tokens([TURN_START, TURN_END])
    # Some templates write today's date. A run keeps its first, so that it resumes on its tokens.
    today = date.today().isoformat() if "strftime_now" in template else None
    before = tokenizer.conventions
    tokenizer = tokenizer.with_conventions(
        replace(before, chat_template=template, chat_date=before.chat_date or today)
    )
    ends = before.end_tokens or [tokenizer.end_of_text]
    in_answer = turn_tokens(tokenizer, in_answer=True)
    if not in_answer or set(in_answer) & set(ends):
        return tokenizer
    named = before.special_tokens | {"eos_token": tokenizer.decode(in_answer[-1:])}
    return tokenizer.with_conventions(
        replace(tokenizer.conventions, end_tokens=[in_answer[-1], *ends], special_tokens=named)
    )


def turn_tokens(tokenizer: Tokenizer, in_answer: bool = False) -> list[int]:
    """The special tokens with which the template frames the messages."""
    text, spans = _with_answers(tokenizer, _PROBE)
    ((ids, _),) = tokenizer.encode_with_offsets([text[spans[0][0] if in_answer else 0 :]])
    special = tokenizer.special_ids - {*tokenizer.opening}
    return [token for token in dict.fromkeys(ids.tolist()) if token in special]
