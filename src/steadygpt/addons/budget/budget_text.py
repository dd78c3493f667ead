"""Choosing how much of the text a budget can prepare, and measuring it.

The recipe holds the run's settings, stated or chosen. A source is one path or data set of the text.
A sample is the part of a large source that gets tokenized, up to `data.max_train_bytes`. The card
has the counts of the tokenized text. Examples are texts like chats, of which each is one training
sequence (a window).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from steadygpt.addons.budget import rules, text_rules
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.recipe import Recipe
from steadygpt.addons.budget.rules import TrainingText
from steadygpt.addons.budget.source_sizes import SourceSize, TooSlowToRead, size_of_source
from steadygpt.data.card import DataCard, SourceCard
from steadygpt.data.settings import TextSettings
from steadygpt.data.tokens.vocabularies import MIN_BPE_VOCAB
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.support import display
from steadygpt.training.text.on_disk import TextOnDisk

TOKENIZED_BYTES = 2e6  # in a second, by each core, with another model's tokenizer
OWN_BPE_BYTES = 15e6  # in a second, with a BPE that the run learns, on any number of cores
TOKENIZING_SHARE = 0.15  # of the time that is left
# What is assumed of a text that is not at hand.
_ASSUMED_BYTES_PER_TOKEN = 4
_ASSUMED_HELD_OUT_SHARE = 0.002

# It builds the command's text with these further settings, by their dotted keys.
MakeData = Callable[[dict[str, Any]], TextOnDisk]


class HeldOut(NamedTuple):
    """The size of the validation set."""

    bytes: int
    tokens: int
    chats: int = 0


class MeasuredText(NamedTuple):
    training: TrainingText
    held_out: HeldOut


def measure_text(
    recipe: Recipe,
    seconds: float,
    flops: float,
    make_data: MakeData,
    machine: Machine,
    base: Architecture | None,
) -> MeasuredText:
    """Add the data settings to `recipe`, tokenize the text with them, and return its sizes.

    `seconds` and `flops` are what is left of the budget. `base` is the architecture of the model
    that is fine-tuned, or None for a run from scratch.
    """
    stated_data = make_data({})  # the text with only the user's settings
    # A plan for another machine (no `device`) may give `plan.unique_tokens` in place of the text.
    # `vocab_size_if_absent` returns None if the text's files are here after all.
    stated_tokens = machine.fact("unique_tokens")
    if stated_tokens and not machine.device and stated_data.vocab_size_if_absent():
        return _assume_text(recipe, flops, make_data, stated_tokens)

    source_bytes = _choose_preparation(recipe, seconds, flops, stated_data, machine, base)
    data = make_data(recipe.chosen)
    card = data.corpus.card  # the token counts. This tokenizes the text, unless it is cached
    recipe.was_cached = data.corpus.from_cache
    # Sampling several sources shortens only the long ones, so their shares must be restored.
    if len(source_bytes) > 1 and "data.max_train_bytes" in recipe.chosen:
        _keep_proportions(recipe, card, source_bytes)
    # BPE dropout and the sampled softmax are chosen only for plain text, and a BPE with merges.
    recipe.has_own_bpe &= not card.has_examples and card.vocab_size > MIN_BPE_VOCAB

    train = card.parts["train"]
    val = card.parts["val"]
    if card.has_examples:
        _choose_context_for_examples(recipe, data)
        # Each example, like a chat, is one sequence. A step's tokens are counted as sequences times
        # context, so the text's must be too, or the number of epochs would come out wrong.
        train_tokens = sum(data.window_order().windows) * data.context_length
    else:
        data.check_text("val")  # which refuses a set that is too short
        train_tokens = train.tokens
    return MeasuredText(
        TrainingText(train.bytes, max(2, train_tokens), data.vocab_size),
        HeldOut(val.bytes, val.tokens, val.chats),
    )


def _assume_text(recipe: Recipe, flops: float, make_data: MakeData, tokens: float) -> MeasuredText:
    """Return the likely sizes of a text that is not here, from its stated number of tokens.

    The split and the vocabulary are chosen for those sizes.
    """
    size_bytes = _ASSUMED_BYTES_PER_TOKEN * tokens
    is_bpe = make_data({}).tokenizer_name == "bpe"
    text_rules.choose_text(recipe, flops, size_bytes, is_bpe, weights=None)
    vocab_size = make_data(recipe.chosen).vocab_size_if_absent() or 0
    return MeasuredText(
        TrainingText(int(size_bytes), int(tokens), vocab_size),
        HeldOut(int(size_bytes * _ASSUMED_HELD_OUT_SHARE), int(tokens * _ASSUMED_HELD_OUT_SHARE)),
    )


def _choose_preparation(
    recipe: Recipe,
    seconds: float,
    flops: float,
    data: TextOnDisk,
    machine: Machine,
    base: Architecture | None,
) -> list[int]:
    """Choose the validation split, the vocabulary size and how much text to tokenize.

    `seconds` and `flops` are what is left of the budget. Return the bytes of each training source.
    """
    sizes = measure_sources(data.reading, seconds, machine)
    training = sizes[: len(data.reading.paths)]  # the held-out sources come after these
    training_bytes = [size.text_bytes for size in training]
    has_text = any(size.holds_text for size in training)
    is_bpe = data.tokenizer_name == "bpe"
    tokenized_per_second = OWN_BPE_BYTES if is_bpe else TOKENIZED_BYTES * machine.cores
    preparing_seconds = TOKENIZING_SHARE * seconds
    tokenizing_seconds = preparing_seconds / 2  # the other half goes to learning the vocabulary
    affordable_bytes = tokenizing_seconds * tokenized_per_second

    # From scratch there is no network yet, so interpolate the usual size for these FLOPs.
    likely_weights = rules.weights_of(base) if base else rules.along(rules.PARAMETERS, flops)
    text_rules.choose_text(
        recipe,
        flops,
        sum(training_bytes),
        is_bpe=is_bpe,
        weights=likely_weights if has_text else None,  # None: never cut pre-tokenized files
        sizes=training_bytes,
        affordable=max(affordable_bytes, text_rules.VALIDATION_BYTES),
    )
    return training_bytes


def measure_sources(reading: TextSettings, seconds: float, machine: Machine) -> list[SourceSize]:
    """Measure the training sources, and then the held-out ones.

    Refuse them if preparing either would take over half of the `seconds` that are left.
    """
    most_seconds = max(1, seconds / 2)
    # With several processes the reading is not timed, since they must all decide alike.
    clock_limit = most_seconds if machine.can_be_timed else None
    try:
        indexes = range(len(reading.all_paths))
        sizes = [size_of_source(reading, index, clock_limit) for index in indexes]
    except TooSlowToRead as slow_file:
        raise UserError(
            f"Reading {slow_file} takes over {display.seconds(most_seconds)}, which is most of the "
            "budget. Use a part of it, or raise --budget."
        ) from None

    def require_time(setting: str, size_bytes: int, needed_seconds: float) -> None:
        """Refuse the text of this setting if it needs too long, and say how much would fit."""
        if needed_seconds > most_seconds:
            bytes_per_second = size_bytes / needed_seconds
            fitting_bytes = bytes_per_second * seconds / 10  # what a tenth of the time prepares
            raise UserError(
                f"{setting} holds {display.size(size_bytes)}, and preparing that takes about "
                f"{display.seconds(needed_seconds)}, which is most of the budget. "
                f"Name a part of it, like {display.size(fitting_bytes)}, or raise --budget."
            )

    # All training text is read, even if only a sample of it is tokenized.
    training = sizes[: len(reading.paths)]
    training_bytes = sum(size.read_bytes for size in training)
    require_time("data.path", training_bytes, sum(size.read_seconds for size in training))

    # All held-out text is both read and tokenized. The slower of the two counts.
    held_out = [size for size in sizes[len(reading.paths) :] if size.holds_text]
    # A hub dataset has no `read_bytes`, since its files are only listed.
    held_out_bytes = sum(size.read_bytes or size.text_bytes for size in held_out)
    reading_seconds = sum(size.read_seconds for size in held_out)
    tokenizing_seconds = sum(size.text_bytes for size in held_out) / TOKENIZED_BYTES / machine.cores
    require_time("data.val_path", held_out_bytes, max(tokenizing_seconds, reading_seconds))
    return sizes


def _keep_proportions(recipe: Recipe, card: DataCard, source_bytes: list[int]) -> None:
    """Choose `data.weights`, so that each source has the share that its whole text would have.

    By default the shares follow the token counts, which `data.max_train_bytes` has cut for the long
    sources. `source_bytes` are the training sources' estimated sizes.
    """
    whole_tokens = []
    # The card lists any held-out sources last, and `zip` leaves them out.
    for source, size_bytes in zip(card.sources, source_bytes, strict=False):
        train = source.parts["train"]
        whole_bytes = _unsampled_bytes(source, recipe["data.max_train_bytes"], size_bytes)
        whole_to_sample_ratio = max(1, whole_bytes / max(1, train.bytes))
        sample_tokens = max(1, train.tokens)
        whole_tokens.append(sample_tokens * whole_to_sample_ratio)
    shares = [float(f"{tokens / sum(whole_tokens):.3g}") for tokens in whole_tokens]
    recipe.choose("data.weights", shares, "the sources' shares of the whole text")


def _unsampled_bytes(source: SourceCard, most_bytes: int, estimated_bytes: int) -> float:
    """Return the bytes of training text that a source had, before it was cut to `most_bytes`.

    `estimated_bytes` is the source's size, held-out text included, as estimated before reading it.
    """
    train_bytes = source.parts["train"].bytes
    # `sampled_share` is the fraction of the text that was kept. It is missing from older caches,
    # and is misleading for a hub dataset of which some files were never downloaded.
    may_lack_files = source.revision and source.skipped_files  # only a dataset has a revision
    if source.sampled_share and not may_lack_files:
        # most_bytes = share * whole. A share of 1 means that nothing was cut.
        return most_bytes / source.sampled_share if source.sampled_share < 1 else train_bytes
    # Otherwise assume that a text near the limit was cut. Pre-tokenized files never are.
    is_cut = source.format != "tokens" and train_bytes > 0.9 * most_bytes
    if not is_cut:
        return train_bytes
    return estimated_bytes - source.parts["val"].bytes - source.parts["test"].bytes


def _choose_context_for_examples(recipe: Recipe, data: TextOnDisk) -> None:
    """Take the context that fits the longest chat, up to the longest that the model allows."""
    # `longest_fitted` caps `data.context_length`, which is computed from the chats' lengths.
    data.longest_fitted = recipe["model.max_context_length"] or data.longest_fitted
    is_cut = any(source.has_cut_examples for source in data.card.sources)
    why = "longer chats are cut" if is_cut else "the longest chat fits"
    recipe.choose("data.context_length", data.context_length, why)
