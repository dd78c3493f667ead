"""Choosing how much of the text a budget can prepare, and measuring it.

The recipe holds the run's settings, stated or chosen. A source is one path or data set of the text.
A sample is the part of a large source that gets tokenized, up to `data.max_train_bytes`. The card
has the counts of the tokenized text. Examples are texts like chats, of which each is one training
sequence (a window).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from steadygpt.addons.budget import recipe as rules
from steadygpt.addons.budget.machine import Machine
from steadygpt.addons.budget.recipe import Recipe, TrainingText
from steadygpt.data.card import DataCard
from steadygpt.data.reading.pretokenized import holds_tokens
from steadygpt.data.reading.sources import find_source
from steadygpt.data.settings import TextSettings
from steadygpt.data.tokens.vocabularies import MIN_BPE_VOCAB
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.seams.datasets import dataset_named, is_dataset
from steadygpt.support import display
from steadygpt.training.text.on_disk import TextOnDisk

READ_BYTES = 2e8  # in a second, by one core
TOKENIZED_BYTES = 1e6  # in a second, by each core. Learning a vocabulary takes as long again
TOKENIZING_SHARE = 0.15  # of the time that is left
# What is assumed of a text that is not at hand.
_ASSUMED_BYTES_PER_TOKEN = 4
_ASSUMED_HELD_OUT_SHARE = 0.002
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".parquet")
_COMPRESSION_RATIO = 3
_TOKEN_SUFFIXES = (".bin", ".npy")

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
    """Choose how the text is prepared, with these seconds and FLOPs left, and prepare it.

    Return its sizes. `base` is the shape of the model that is tuned, or None for a run from
    scratch.
    """
    stated_data = make_data({})
    # A plan for another machine may give `plan.unique_tokens` in place of a text that is not here.
    stated_tokens = machine.fact("unique_tokens")
    if stated_tokens and not machine.device and stated_data.vocab_size_if_absent():
        return _assume_text(recipe, flops, make_data, stated_tokens)

    source_bytes = _choose_preparation(recipe, seconds, flops, stated_data, machine, base)
    data = make_data(recipe.chosen)
    card = data.corpus.card  # which tokenizes the text, unless it is in the cache
    recipe.was_cached = data.corpus.from_cache
    if len(source_bytes) > 1 and "data.max_train_bytes" in recipe.chosen:
        _keep_proportions(recipe, card, source_bytes)
    # BPE dropout and the sampled softmax are chosen only for plain text, and a BPE with merges.
    recipe.has_own_bpe &= not card.has_examples and card.vocab_size > MIN_BPE_VOCAB

    train = card.parts["train"]
    val = card.parts["val"]
    if card.has_examples:
        _choose_context_for_examples(recipe, data)
        # Each example counts as a whole context, as a step's tokens do, so epochs come out right.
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
    rules.choose_text(recipe, flops, size_bytes, is_bpe, weights=None)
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
    """Choose the split, the vocabulary and any sample. Return each training source's bytes."""
    reading = data.reading
    source_bytes = []  # of the training sources, and then of the held-out ones
    untokenized_bytes = []  # the same, but 0 for a source that holds tokens already
    read_bytes = 0  # of the training text that is read whole, even for a sample
    for index, part in enumerate(reading.part_of_each_source):  # None for a training source
        size_bytes, is_text = text_bytes(reading, index)
        source_bytes.append(size_bytes)
        untokenized_bytes.append(size_bytes if is_text else 0)
        if is_text and not part and not is_dataset(reading.all_paths[index]):
            read_bytes += size_bytes
    training_count = len(reading.paths)
    training_bytes = source_bytes[:training_count]
    training_text_bytes = sum(untokenized_bytes[:training_count])
    held_out_text_bytes = sum(untokenized_bytes[training_count:])

    # Even for a sample, all held-out text is tokenized.
    tokenized_per_second = TOKENIZED_BYTES * machine.cores
    _require_time("data.path", read_bytes, READ_BYTES, seconds)
    _require_time("data.val_path", held_out_text_bytes, tokenized_per_second, seconds)
    # Half of the time goes to learning the vocabulary.
    affordable_bytes = TOKENIZING_SHARE * seconds * tokenized_per_second / 2

    likely_weights = rules.weights_of(base) if base else rules.along(rules.PARAMETERS, flops)
    rules.choose_text(
        recipe,
        flops,
        sum(training_bytes),
        is_bpe=data.tokenizer_name == "bpe",
        weights=likely_weights if training_text_bytes else None,  # token files are taken whole
        sizes=training_bytes,
        affordable=max(affordable_bytes, rules.VALIDATION_BYTES),
    )
    return training_bytes


def _require_time(setting: str, size_bytes: int, bytes_per_second: float, seconds: float) -> None:
    """Refuse a text whose preparation would take over half of the seconds that are left.

    `setting` names the text in the message.
    """
    needed_seconds = size_bytes / bytes_per_second
    if needed_seconds > max(1, seconds / 2):
        raise UserError(
            f"{setting} holds {display.size(size_bytes)}, and preparing that takes about "
            f"{display.seconds(needed_seconds)}, which is most of the budget. Name a part of it, "
            f"like {display.size(bytes_per_second * seconds / 10)}, or raise --budget."
        )


def text_bytes(reading: TextSettings, index: int) -> tuple[int, bool]:
    """Estimate a source's bytes of text from its files' sizes, and tell whether they hold text.

    The other kind of file holds tokens. `index` is the source's place in `reading.all_paths`. A
    dataset of the hub is not fetched for this.
    """
    name = reading.all_paths[index]
    dataset = dataset_named(name)
    if dataset:
        sizes = dataset.file_sizes(reading, reading.part_of_each_source[index])
        is_text = not all(file.endswith(_TOKEN_SUFFIXES) for file in sizes)
    else:
        source = find_source(name, exclude=reading.exclude)
        sizes = {str(file): file.stat().st_size for file in source.files}
        is_text = not holds_tokens(source, reading.format_of(index))
    total_bytes = 0
    for file, size_bytes in sizes.items():
        ratio = _COMPRESSION_RATIO if file.endswith(_COMPRESSED_SUFFIXES) else 1
        total_bytes += size_bytes * ratio
    if not is_text:
        total_bytes *= 2  # a token takes about half the bytes of its text
    return max(1, total_bytes), is_text


def _keep_proportions(recipe: Recipe, card: DataCard, source_bytes: list[int]) -> None:
    """Choose `data.weights`, so that each source has the share that its whole text would have.

    By default the shares follow the prepared tokens, and a sample shortens only the long sources.
    `source_bytes` are the training sources' whole sizes.
    """
    whole_tokens = []
    # The card lists any held-out sources last, and `zip` leaves them out.
    for source, size_bytes in zip(card.sources, source_bytes, strict=False):
        train = source.parts["train"]
        tokens: float = max(1, train.tokens)
        is_cut = source.format != "tokens" and train.bytes > 0.9 * recipe["data.max_train_bytes"]
        if is_cut:  # scale the sample's tokens up to the whole source
            whole_bytes = size_bytes - source.parts["val"].bytes - source.parts["test"].bytes
            tokens *= max(1, whole_bytes / train.bytes)
        whole_tokens.append(tokens)
    shares = [float(f"{tokens / sum(whole_tokens):.3g}") for tokens in whole_tokens]
    recipe.choose("data.weights", shares, "the sources' shares of the whole text")


def _choose_context_for_examples(recipe: Recipe, data: TextOnDisk) -> None:
    """Take the context that fits the longest chat, up to the longest that the model allows.

    `data` works that length out itself, within the limit of its `longest_fitted`.
    """
    data.longest_fitted = recipe["model.max_context_length"] or data.longest_fitted
    is_cut = any(source.has_cut_examples for source in data.card.sources)
    why = "longer chats are cut" if is_cut else "the longest chat fits"
    recipe.choose("data.context_length", data.context_length, why)
