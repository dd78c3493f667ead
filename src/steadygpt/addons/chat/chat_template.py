"""The model's Jinja chat template, rendered as transformers does."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from functools import lru_cache
from typing import Any

import numpy as np

from steadygpt.addons.chat.chats import Message
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.support import display

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# ChatML, for a model that has no template, with tools and reasoning in the tags that Hermes and
# Qwen use. llama.cpp and most servers know those.
PLAIN = """\
{%- set opens_with_system = messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\\n' }}
    {%- if opens_with_system %}{{ messages[0].content + '\\n\\n' }}{% endif %}
    {{- 'Tools:' }}
    {%- for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- '<|im_start|>assistant\\n' }}
        {%- generation %}
        {%- if message.reasoning_content %}
            {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}
        {%- endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {%- if message.content or not loop.first %}{{ '\\n' }}{% endif %}
            {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}
            {{- '}\\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
        {%- endgeneration %}
    {%- elif not (loop.first and opens_with_system and tools) %}
        {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MARK = secrets.token_hex(8)  # around what a template says is the answer
AS_TEXT = secrets.token_hex(8)  # inside a special token's name that is not to be that token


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


def marked_pieces(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> list[str]:
    """Every second one is an answer, if the template marks those."""
    conventions = tokenizer.conventions
    source = require_template(tokenizer)
    day = variables.pop("day", None)
    now = datetime.fromisoformat(day) if day else datetime.now()
    variables = {"tools": None, "documents": None} | variables
    variables |= conventions.special_tokens | {"strftime_now": now.strftime}
    try:
        template = _compiled(source)
        return str(template.render(messages=messages, **variables)).split(_MARK)
    except Exception as error:  # a template can raise anything
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"The model's chat template refuses this chat ({cause}). Change it to fit, or add "
            "--data.chat_template plain."
        ) from None


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], to_be_answered: bool = True, **more: Any
) -> str:
    return "".join(marked_pieces(tokenizer, messages, add_generation_prompt=to_be_answered, **more))


def as_text(tokenizer: Tokenizer, value: Any) -> Any:
    """So that `encode_rendered` spells out each special token's name in it."""
    if isinstance(value, str):
        return tokenizer.special_names.sub(lambda name: name[0][0] + AS_TEXT + name[0][1:], value)
    if isinstance(value, dict):
        return {as_text(tokenizer, key): as_text(tokenizer, item) for key, item in value.items()}
    return [as_text(tokenizer, item) for item in value] if isinstance(value, list) else value


def encode_rendered(tokenizer: Tokenizer, texts: list[str]) -> list[tuple[Tokens, Tokens]]:
    """The ids of each, and (tokens, 2): the characters at which each token begins and ends."""
    encoded = tokenizer.encode_with_offsets(texts)
    return [
        _encode_in_pieces(tokenizer, text) if AS_TEXT in text else whole
        for text, whole in zip(texts, encoded, strict=True)
    ]


def _encode_in_pieces(tokenizer: Tokenizer, text: str) -> tuple[Tokens, Tokens]:
    ids, offsets, start = [], [], 0
    for number, piece in enumerate(tokenizer.special_names.split(text)):
        plain, is_name = piece.replace(AS_TEXT, ""), number % 2 == 1
        ((its_ids, places),) = tokenizer.encode_with_offsets([plain], spells_out=not is_name)
        marks = np.cumsum([len(part) for part in piece.split(AS_TEXT)[:-1]])
        ids.append(its_ids)
        offsets.append(start + places + len(AS_TEXT) * np.searchsorted(marks, places))
        start += len(piece)
    return np.concatenate(ids), np.concatenate(offsets)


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
    chat = [{"role": role, "content": "zqqz"} for role in ("user", "assistant")]
    text = render(tokenizer, chat, to_be_answered=False)
    ((ids, _),) = tokenizer.encode_with_offsets([text.rpartition("zqqz")[2] if in_answer else text])
    special = tokenizer.special_ids - {*tokenizer.opening}
    return [token for token in dict.fromkeys(ids.tolist()) if token in special]
