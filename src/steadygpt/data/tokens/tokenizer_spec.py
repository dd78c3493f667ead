"""Telling what kind of tokenizer a parsed `tokenizer.json` describes."""

from typing import Any

Spec = dict[str, Any]  # a parsed tokenizer.json

END_OF_TEXT = "<|endoftext|>"
# Qwen3.5's way to split words, which llama.cpp knows: "He's 42!" becomes "He", "'s", " ", "4", "2"
# and "!". Unlike GPT-2's, it keeps combining marks (\p{M}) inside their word.
WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The options of a BPE model that GPT-2's does not use.
_UNUSUAL_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


def byte_symbols() -> list[str]:
    """List the visible character that stands for each byte in a byte-level vocabulary.

    A byte that is visible in Latin-1 stands for itself. The others take the characters from 256 on.
    """
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


_BYTE_OF_SYMBOL = {ord(symbol): byte for byte, symbol in enumerate(byte_symbols())}


def symbols_to_bytes(token: str) -> bytes:
    """Return the bytes that a token of a byte-level vocabulary stands for: "Ġa" is b" a"."""
    return token.translate(_BYTE_OF_SYMBOL).encode("latin-1", "replace")


def is_plain_byte_level(spec: Spec) -> bool:
    """Tell whether the tokenizer is a BPE over bytes that splits words just as GPT-2's does.

    Its ids then follow from its vocabulary and merges alone, so that other code can compute them.
    """
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    return (
        pre_tokenizer.get("type") == "ByteLevel"
        and pre_tokenizer.get("use_regex", True)
        and not pre_tokenizer["add_prefix_space"]
        and _is_plain_bpe(spec)
    )


def is_byte_level_with_marks(spec: Spec) -> bool:
    """Tell whether the tokenizer is a BPE over bytes that splits words by `WORDS_WITH_MARKS`."""
    words = {
        "type": "Split",
        "pattern": {"Regex": WORDS_WITH_MARKS},
        "behavior": "Isolated",
        "invert": False,
    }
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [words, to_bytes]}
    return spec.get("pre_tokenizer") == pre_tokenizer and _is_plain_bpe(spec)


def _is_plain_bpe(spec: Spec) -> bool:
    """Tell whether the model is a BPE with GPT-2's options, and nothing normalizes its text."""
    model = spec["model"]
    has_unusual_option = any(model.get(option) for option in _UNUSUAL_BPE_OPTIONS)
    return "merges" in model and not has_unusual_option and not spec.get("normalizer")


def merge_pairs(spec: Spec) -> list[str]:
    """List each merge as "left right". A file holds either that form or a list of the two."""
    merges = spec["model"]["merges"]
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


def is_by_character(spec: Spec) -> bool:
    """Tell whether this is a char tokenizer: one token for each character, and no fallback.

    Such a tokenizer cannot encode a character that its vocabulary lacks.
    """
    model = spec["model"]
    changes_text_first = spec.get("pre_tokenizer") or spec.get("normalizer")
    has_fallback = model.get("unk_token") or model.get("byte_fallback")
    return model.get("merges") == [] and not changes_text_first and not has_fallback
