"""Choosing how much of the text a budget can prepare, and measuring it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steadygpt.addons.budget import recipe as rules
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.data.card import DataCard
from steadygpt.data.reading.pretokenized import holds_tokens
from steadygpt.data.reading.sources import Source, find_source
from steadygpt.data.tokens.vocabularies import MIN_BPE_VOCAB
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.support import display
from steadygpt.training.text.on_disk import TextOnDisk

READ_BYTES = 2e8  # in a second, by one core
TOKENIZED_BYTES = 1e6  # in a second, by each core. Learning a vocabulary takes as long again
TOKENIZING_SHARE = 0.15  # of the time that is left
_PACKED = (".gz", ".zst", ".zstd", ".parquet")


@dataclass(frozen=True)
class HeldOut:
    """The size of the validation set."""

    bytes: int
    tokens: int
    chats: int = 0


def measure_text(
    recipe: Recipe,
    seconds: float,
    flops: float,
    make_data: Callable[[dict[str, Any]], TextOnDisk],
    machine: Machine,
    base: Architecture | None,
) -> tuple[tuple[int, int, int], HeldOut]:
    """Prepare the text. Return (training bytes, tokens, vocabulary size), and what is held out."""
    data, unique = make_data({}), machine.fact("unique_tokens")
    if unique and not machine.device and data.vocab_size_if_absent():  # the text is not at hand
        rules.choose_text(recipe, flops, 4 * unique, data.tokenizer_name == "bpe", None)
        vocab_size = make_data(recipe.chosen).vocab_size_if_absent() or 0
        held_out = HeldOut(int(unique * 0.008), int(unique * 0.002))
        return (int(4 * unique), int(unique), vocab_size), held_out
    sources = [find_source(name, exclude=data.reading.exclude) for name in data.reading.all_paths]
    is_text = [not holds_tokens(each, data.reading.format_of(n)) for n, each in enumerate(sources)]
    sizes, count = list(map(text_bytes, sources, is_text)), len(data.reading.paths)
    texts = [size if text else 0 for size, text in zip(sizes, is_text, strict=True)]
    tokenized = TOKENIZED_BYTES * machine.cores
    _require_time("data.path", sum(texts[:count]), READ_BYTES, seconds)
    _require_time("data.val_path", sum(texts[count:]), tokenized, seconds)
    affordable = max(TOKENIZING_SHARE * seconds * tokenized / 2, rules.VALIDATION_BYTES)
    weights = rules.weights_of(base) if base else rules.along(rules.PARAMETERS, flops)
    is_bpe, sizes = data.tokenizer_name == "bpe", sizes[:count]
    sampled_for = weights if any(is_text[:count]) else None
    rules.choose_text(recipe, flops, sum(sizes), is_bpe, sampled_for, sizes, affordable)
    card = (data := make_data(recipe.chosen)).corpus.card
    if len(sizes) > 1 and "data.max_train_bytes" in recipe.chosen:
        _keep_proportions(recipe, card, sizes)
    recipe.has_own_bpe &= not card.has_examples and card.vocab_size > MIN_BPE_VOCAB
    if card.has_examples:
        data.longest_fitted = recipe["model.max_context_length"] or data.longest_fitted
        is_cut = any(source.has_cut_examples for source in data.card.sources)
        why = "longer chats are cut" if is_cut else "the longest chat fits"
        recipe.choose("data.context_length", data.context_length, why)
        # With the padding, so that epochs count right.
        tokens = sum(data.window_order().windows) * data.context_length
    else:
        data.check_text("val")
        tokens = card.parts["train"].tokens
    train, val = card.parts["train"], card.parts["val"]
    recipe.was_cached = data.corpus.from_cache
    return (train.bytes, max(2, tokens), data.vocab_size), HeldOut(val.bytes, val.tokens, val.chats)


def _require_time(setting: str, size: int, bytes_per_second: float, seconds: float) -> None:
    """For the work that no sample shortens."""
    if (needed := size / bytes_per_second) > max(1, seconds / 2):
        raise UserError(
            f"{setting} holds {display.size(size)}, and preparing that takes about "
            f"{display.seconds(needed)}, which is most of the budget. Name a part of it, like "
            f"{display.size(bytes_per_second * seconds / 10)}, or raise --budget."
        )


def text_bytes(source: Source, is_text: bool) -> int:
    """An estimate from the sizes of its files."""
    stored = (file.stat().st_size * (3 if file.suffix in _PACKED else 1) for file in source.files)
    return max(1, sum(stored) * (1 if is_text else 2))  # a token takes about half its text's bytes


def _keep_proportions(recipe: Recipe, card: DataCard, sizes: list[int]) -> None:
    """Sampling shortens the long sources alone, so the weights are what each would have had."""
    tokens = []
    for source, size in zip(card.sources, sizes, strict=False):
        train = source.parts["train"]
        is_cut = source.format != "tokens" and train.bytes > 0.9 * recipe["data.max_train_bytes"]
        whole = size - source.parts["val"].bytes - source.parts["test"].bytes
        tokens.append(max(1, train.tokens) * (max(1, whole / train.bytes) if is_cut else 1))
    shares = [float(f"{each / sum(tokens):.3g}") for each in tokens]
    recipe.choose("data.weights", shares, "the sources' shares of the whole text")
