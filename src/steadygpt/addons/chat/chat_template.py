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

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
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

# The tags around what a template says is the answer, like {% generation %} or {%- endgeneration %}.
_GENERATION_TAG = re.compile(r"(?P<open>\{%[-+]?\s*)(?P<end>end)?generation(?P<close>\s*[-+]?%\})")
# Two markers, which are random so that no chat can hold them.
_ANSWER_MARK = secrets.token_hex(8)  # written before and after what those tags enclose
AS_TEXT = secrets.token_hex(8)  # put inside a special token's name that is not to be that token
_MOST_CAUSE_CHARS = 300  # of a template's own error, as quoted in a message


# Rendering


def require_template(tokenizer: Tokenizer, model: str = "MODEL") -> str:
    """Return the tokenizer's chat template, or refuse and say how `model` can get one."""
    if not tokenizer.conventions.chat_template:
        tuning = "--config", "configs/finetune_chat.yaml", "--model.init_from", model
        raise UserError(
            "This model has no chat template, so it can only continue a text. Use generate, or "
            f"tune it on chats:\n  {display.command('fit', *tuning)}"
        )
    return tokenizer.conventions.chat_template


def render(
    tokenizer: Tokenizer, messages: Sequence[Message], to_be_answered: bool = True, **variables: Any
) -> str:
    """Return the messages as text. If they are `to_be_answered`, it ends by opening an answer."""
    pieces = marked_pieces(tokenizer, messages, add_generation_prompt=to_be_answered, **variables)
    return "".join(pieces)


def marked_pieces(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> list[str]:
    """Render the messages, and split the text at the template's {% generation %} tags.

    So every second piece is an answer, and a template without those tags gives a single piece.
    The variable `day` is the date that the template is told. By default it is today's.
    """
    template = require_template(tokenizer)
    day = variables.pop("day", None)
    now = datetime.fromisoformat(day) if day else datetime.now()
    # Give the template the variables that it would get from transformers.
    variables = {"tools": None, "documents": None} | variables
    variables |= tokenizer.conventions.special_tokens
    variables["strftime_now"] = now.strftime
    try:
        text = str(_compile(template).render(messages=messages, **variables))
    except Exception as error:  # a template can raise anything
        on_one_line = " ".join(str(error).split())
        cause = on_one_line[:_MOST_CAUSE_CHARS].rstrip(".")
        raise UserError(
            f"The model's chat template refuses this chat ({cause}). Change it to fit, or add "
            "--data.chat_template plain."
        ) from None
    return text.split(_ANSWER_MARK)


@lru_cache(maxsize=4)
def _compile(template: str) -> Any:
    """Compile a template with the helpers that transformers gives it.

    It runs in a sandbox, since a template comes with a stranger's model.
    """
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    def to_json(value: Any, **options: Any) -> str:
        options.setdefault("ensure_ascii", False)
        return json.dumps(value, **options)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals["raise_exception"] = raise_exception
    jinja.filters["tojson"] = to_json
    # Jinja has no {% generation %} tag. It becomes this filter, which marks an answer's ends.
    jinja.filters["answer"] = lambda text: f"{_ANSWER_MARK}{text}{_ANSWER_MARK}"
    return jinja.from_string(_GENERATION_TAG.sub(_as_filter_tag, template))


def _as_filter_tag(tag: re.Match[str]) -> str:
    """Rewrite a generation tag, which Jinja does not know, as a tag of the filter `answer`.

    That filter puts `_ANSWER_MARK` around the enclosed text, where `marked_pieces` then splits it.
    """
    statement = "endfilter" if tag["end"] else "filter answer"
    return f"{tag['open']}{statement}{tag['close']}"


# Encoding


def as_text(tokenizer: Tokenizer, value: Any) -> Any:
    """Disguise each special token's name in a value, so that `encode_rendered` spells it out.

    Otherwise a message that mentions `<|im_end|>` would end its own turn.

    The value may be a string, or any nesting of lists and dicts, like a chat's messages.
    """
    if isinstance(value, str):
        return tokenizer.special_names.sub(_disguise, value)
    if isinstance(value, dict):
        return {as_text(tokenizer, key): as_text(tokenizer, item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(tokenizer, item) for item in value]
    return value


def _disguise(match: re.Match[str]) -> str:
    """Break up a special token's name with the marker `AS_TEXT`, so that it no longer matches."""
    name = match.group()
    return name[0] + AS_TEXT + name[1:]


def encode_rendered(tokenizer: Tokenizer, texts: list[str]) -> list[tuple[Tokens, Tokens]]:
    """Return each text's ids and offsets, (tokens, 2): the characters at which each token lies.

    A special token's name becomes that token, unless `as_text` has disguised it.
    """
    encodings = tokenizer.encode_with_offsets(texts)
    return [
        _encode_with_disguised_names(tokenizer, text) if AS_TEXT in text else encoding
        for text, encoding in zip(texts, encodings, strict=True)
    ]


def _encode_with_disguised_names(tokenizer: Tokenizer, text: str) -> tuple[Tokens, Tokens]:
    """Return the ids and offsets of a text in which `AS_TEXT` breaks up some special tokens' names.

    An intact name becomes its special token. A broken name is encoded as ordinary text, without the
    marker.
    """
    all_ids = []
    all_offsets = []
    piece_start = 0
    # The pieces are in turn text, which may hold disguised names, and a special token's name.
    for index, piece in enumerate(tokenizer.special_names.split(text)):
        is_special_token = index % 2 == 1
        parts = piece.split(AS_TEXT)
        unmarked = "".join(parts)
        [(ids, offsets_in_unmarked)] = tokenizer.encode_with_offsets(
            [unmarked], spells_out=not is_special_token
        )

        # Shift each offset by the markers that were removed before it.
        markers_in_unmarked = np.cumsum([len(part) for part in parts[:-1]])
        markers_before = np.searchsorted(markers_in_unmarked, offsets_in_unmarked)
        offsets_in_piece = offsets_in_unmarked + len(AS_TEXT) * markers_before
        all_ids.append(ids)
        all_offsets.append(piece_start + offsets_in_piece)
        piece_start += len(piece)
    return np.concatenate(all_ids), np.concatenate(all_offsets)


# Preparing a tokenizer


def ready_for_chats(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with all that tuning on chats needs.

    That is a template (`PLAIN` if it has none), the special tokens of `PLAIN` if that is used, and
    an end token that stops generation after an answer.
    """
    template = tokenizer.conventions.chat_template
    if not template:
        opening_text = tokenizer.decode(tokenizer.opening)  # like the BOS token's name
        template = opening_text + PLAIN
    # `endswith`, since opening tokens may stand before the plain template, as added above.
    if template.endswith(PLAIN):
        tokenizer = tokenizer.with_special_tokens([TURN_START, TURN_END])

    # Some templates write today's date. The date is fixed once and stored, so that a run that is
    # resumed on a later day still gets the same tokens.
    today = date.today().isoformat() if "strftime_now" in template else None
    chat_date = tokenizer.conventions.chat_date or today
    conventions = replace(tokenizer.conventions, chat_template=template, chat_date=chat_date)
    return _stopping_at_end_of_answer(tokenizer.with_conventions(conventions))


def _stopping_at_end_of_answer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer with which generation stops where the template closes an answer.

    The closing token becomes the first end token. Nothing changes if the template closes with an
    end token already, or with no special token.
    """
    conventions = tokenizer.conventions
    end_tokens = conventions.end_tokens or [tokenizer.end_of_text]
    closing_tokens = turn_tokens(tokenizer, after_answer=True)
    if not closing_tokens or any(token in end_tokens for token in closing_tokens):
        return tokenizer
    end_of_answer = closing_tokens[-1]  # like <|im_end|>
    special_tokens = conventions.special_tokens | {"eos_token": tokenizer.decode([end_of_answer])}
    return tokenizer.with_conventions(
        replace(conventions, end_tokens=[end_of_answer, *end_tokens], special_tokens=special_tokens)
    )


def turn_tokens(tokenizer: Tokenizer, after_answer: bool = False) -> list[int]:
    """Return the special tokens that the template puts around messages, or only after an answer.

    They are found by rendering a chat of one question and one answer. Opening tokens, like BOS, are
    left out.
    """
    stand_in = "zqqz"  # a text that no template has
    chat = [{"role": "user", "content": stand_in}, {"role": "assistant", "content": stand_in}]
    text = render(tokenizer, chat, to_be_answered=False)
    if after_answer:
        # Keep only what follows the answer, which is the last stand-in.
        _, _, text = text.rpartition(stand_in)
    [(ids, _)] = tokenizer.encode_with_offsets([text])
    special_ids = tokenizer.special_ids - set(tokenizer.opening)
    distinct_ids = dict.fromkeys(ids.tolist())  # in their order
    return [token for token in distinct_ids if token in special_ids]
