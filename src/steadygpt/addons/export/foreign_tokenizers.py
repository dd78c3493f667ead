"""Whether another program reads text as a `tokenizer.json` says.

llama.cpp, and transformers for a Qwen2, take only the vocabulary from a tokenizer. How text is
split into words is built into them, so they suit only the tokenizers that split it their way.
"""

import re
from bisect import bisect_right
from typing import Any

from steadygpt.data.tokens.tokenizer_spec import WORDS_WITH_MARKS, is_plain_byte_level
from steadygpt.errors import UserError

# How Qwen splits text into words. Of "It's 2024!" it makes It|'s| |2|0|2|4|!
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Llama 3 differs only in keeping up to three digits together: It|'s| |202|4|!
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_LLAMA_CPP_NAMES = {QWEN_WORDS: "qwen2", LLAMA3_WORDS: "llama-bpe", WORDS_WITH_MARKS: "qwen35"}
# Where a word begins, other than at the start: the Y of "New York".
_LATER_WORD = re.compile(r"(?<=\W)\w")


def is_qwens(spec: dict[str, Any]) -> bool:
    """Tell whether `spec`, a parsed tokenizer.json, is what transformers builds for any Qwen2.

    A model with any other tokenizer must not be exported as a Qwen2, or its text would be misread.
    """
    steps = _splitting_steps(spec)
    if len(steps) != 2:
        return False
    word_step, byte_step = steps
    # Each step must have at least these entries. On `items()`, `<=` means "is a subset of".
    into_words = {"pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    into_bytes = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    return (
        into_words.items() <= word_step.items()
        and into_bytes.items() <= byte_step.items()
        and spec.get("normalizer") == {"type": "NFC"}
        and not spec["model"].get("ignore_merges")  # which takes a known word whole, unmerged
    )


def llama_cpp_pre_tokenizer(spec: dict[str, Any]) -> str:
    """Return llama.cpp's name for how `spec`, a parsed tokenizer.json, splits words, or refuse."""
    name = "gpt-2" if is_plain_byte_level(spec) else _two_step_name(spec)
    if name is None:
        raise UserError(
            "GGUF cannot express this model's tokenizer, so llama.cpp would read text differently. "
            "It takes bpe, bytes, and those of GPT-2, SmolLM, Llama 3 and Qwen, but not char. "
            "Use --format hf, or train with --data.tokenizer bpe."
        )
    return name


def _two_step_name(spec: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for a tokenizer that splits words and then takes their bytes.

    `spec` is its parsed tokenizer.json. Return None if it is of another kind, normalizes text other
    than to Unicode's NFC, or splits words in a way that llama.cpp lacks.
    """
    steps = _splitting_steps(spec)
    if len(steps) != 2 or spec.get("normalizer") not in (None, {"type": "NFC"}):
        return None
    word_step, byte_step = steps

    # Apart from its word splitting, the tokenizer must be a byte-level BPE like GPT-2's. To test
    # that, swap in GPT-2's word splitting.
    with_gpt2_words = spec | {"pre_tokenizer": byte_step | {"use_regex": True}, "normalizer": None}
    if not is_plain_byte_level(with_gpt2_words):
        return None

    if byte_step.get("use_regex", True):  # then the byte step also splits words, as GPT-2 does
        splits_digits = word_step == {"type": "Digits", "individual_digits": True}
        return "smollm" if splits_digits else None
    return _LLAMA_CPP_NAMES.get(word_step.get("pattern", {}).get("Regex"))


def _splitting_steps(spec: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the steps of a pre-tokenizer that is a sequence. Any other has none."""
    return (spec.get("pre_tokenizer") or {}).get("pretokenizers", [])


def check_added_tokens_for_llama_cpp(added_tokens: list[dict[str, Any]]) -> None:
    """Refuse added tokens that llama.cpp and the tokenizer would match differently in a text."""
    # GGUF cannot store these options: match only whole words, or swallow the spaces on one side.
    for added in added_tokens:
        options = [name for name in ("single_word", "lstrip", "rstrip") if added.get(name)]
        if options:
            raise _refusal(f"the added token {added['content']!r} has {' and '.join(options)}")

    # Two tokens may overlap, as "New York" and "York Minster" do in "New York Minster". The
    # tokenizer then takes the earlier token, and llama.cpp the longer. So look for a `second` token
    # that begins with the last words of a `first` token, and is at least as long.
    texts = sorted(added["content"] for added in added_tokens)
    for first in texts:
        for word in _LATER_WORD.finditer(first):
            last_words = first[word.start() :]
            for second in _longer_texts_beginning_with(last_words, texts):
                is_as_long = len(second.encode()) >= len(first.encode())
                # If `second` also begins with all of `first`, as "ha ha ha" does with "ha ha", the
                # two begin at the same place. Both programs then take the longer.
                if is_as_long and not second.startswith(first):
                    raise _refusal(f"the added tokens {first!r} and {second!r} can overlap")


def _longer_texts_beginning_with(prefix: str, sorted_texts: list[str]) -> list[str]:
    """Return the texts that start with `prefix` and are longer. They sort right after `prefix`."""
    start = bisect_right(sorted_texts, prefix)
    end = start
    while end < len(sorted_texts) and sorted_texts[end].startswith(prefix):
        end += 1
    return sorted_texts[start:end]


def _refusal(cause: str) -> UserError:
    """Return the refusal of a tokenizer whose added tokens llama.cpp would read otherwise."""
    return UserError(
        f"GGUF cannot express this model's tokenizer: {cause}, so llama.cpp would read text as "
        "other ids. Use --format hf."
    )
