"""Telling what kind of tokenizer a parsed `tokenizer.json` describes."""

from typing import Any

Spec = dict[str, Any]  # a parsed tokenizer.json

END_OF_TEXT = "<|endoftext|>"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5's way to split words, which llama.cpp knows. Unlike GPT-2's, it keeps combining marks in.
WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_symbols() -> list[str]:
    """The visible character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def is_plain_byte_level(spec: dict[str, Any]) -> bool:
    """Whether the tokenizer is a BPE over bytes that splits words just as GPT-2's does."""
    splitter, model = spec.get("pre_tokenizer") or {}, spec["model"]
    return (
        splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter["add_prefix_space"]
        and not spec.get("normalizer")
        and "merges" in model
        and not any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")))
    )


def is_qwens(spec: dict[str, Any]) -> bool:
    """Whether it is the one that transformers builds for a Qwen2, from the vocabulary alone."""
    words = {"pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    steps = (spec.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return (
        len(steps) == 2
        and words.items() <= steps[0].items()
        and by_bytes.items() <= steps[1].items()
        and spec.get("normalizer") == {"type": "NFC"}
        and not spec["model"].get("ignore_merges")
    )


def merge_pairs(spec: dict[str, Any]) -> list[str]:
    """Each merge as "left right". Files hold that form or a list of the two."""
    return [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]


def is_by_character(spec: dict[str, Any]) -> bool:
    """Whether each character is a token, with none that stands for an unknown one."""
    model = spec["model"]
    steps = spec.get("pre_tokenizer") or spec.get("normalizer")
    fallback = model.get("unk_token") or model.get("byte_fallback")
    return model.get("merges") == [] and not (steps or fallback)
