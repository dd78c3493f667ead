"""The tokens behind `TextDataModule`, and what may be asked of any run's data."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import is_zipfile

from lightning.pytorch import LightningModule, Trainer

from steadygpt import seams
from steadygpt.data.card import DataCard, SourceCard
from steadygpt.data.corpus import Corpus
from steadygpt.data.preparing import prepare_corpus
from steadygpt.data.reading.sources import find_source
from steadygpt.data.settings import PARTS, Part, TextSettings, check_weights
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.data.tokens.vocabularies import LEARNED
from steadygpt.data.tokens.windows import WindowOrder
from steadygpt.errors import UserError
from steadygpt.runs.locating import fetched
from steadygpt.seams.augmenting import Augmentation, AugmentsText
from steadygpt.seams.examples import BringsExamples
from steadygpt.seams.shipped_examples import no_examples_for
from steadygpt.settings import DataSettings, ReadingSettings
from steadygpt.support.places import Place
from steadygpt.support.timing import stopwatch
from steadygpt.training.loop import trainer_of
from steadygpt.training.resume.seeding import run_seed
from steadygpt.training.text.datasets import ScoringWindows, TrainingWindows

if TYPE_CHECKING:
    from steadygpt.model.family import Shape
    from steadygpt.runs.extras import Extras
    from steadygpt.seams.example_kinds import ExampleKind

TEXT_CONTEXT = 64  # the context length for plain text, where none is stated
FITTED_MULTIPLE = 32  # a context that is fitted to the examples is rounded up to this
LONGEST_FITTED = 4096  # or the positions of a model that has more, or that cannot get more


class SplitPoints(NamedTuple):
    """Training has the text from 0 to `train_end`, validation to `val_end`, and the test to 1."""

    train_end: Fraction | float
    val_end: Fraction | float
    method: str  # as in `data.split`
    seed: int


class TextOnDisk:
    """Reads, splits and tokenizes a text once. A resumed run gets the tokens that it began with."""

    def __init__(
        self, settings: DataSettings, stated: Mapping[str, Any], split: Callable[[], SplitPoints]
    ) -> None:
        """Check the settings, and read nothing yet.

        `stated` has the settings that the user gave. `split` is called for the split points only
        when the text is read.
        """
        self.settings = settings
        self._split = split
        self._stated_names = {name for name, value in stated.items() if value is not None}
        self.reading = _text_settings(settings)
        self.shift_windows = settings.shift_windows is not False  # null means on

        changes = settings.weight_changes or {}
        self.weight_changes = {int(step): weights for step, weights in changes.items()}
        check_weights(settings.weights, self.weight_changes, len(self.reading.paths))

        self.tokenizer_name = str(settings.tokenizer)
        if self.tokenizer_name.lower() in ("bytes", *LEARNED):  # any other may be a path
            self.tokenizer_name = self.tokenizer_name.lower()

        self.resumed: Extras = {}  # of the checkpoint whose text this is to be
        self.inherited = Conventions()  # the base model's special tokens and chat template
        self.conventions = self.inherited  # the same, unless the settings state others
        self.has_corpus = True  # False when a run is planned without its text files
        self.longest_fitted = LONGEST_FITTED  # cap on an automatically chosen context length
        if settings.context_length:
            self.context_length = settings.context_length  # overrides the cached property

    # The corpus

    @cached_property
    def corpus(self) -> Corpus:
        """The tokenizer and the tokens, which are prepared at first use.

        The cache's lock makes that safe in any number of processes.
        """
        self.reading = _with_split(self.reading, self._split())
        if not self.resumed:  # a resumed run keeps its special tokens and chat template
            for addon in seams.addons_with(BringsExamples):
                self.conventions = addon.stated_conventions(self.settings, self.conventions)

        # A resumed run's relative paths may be meant from where it began.
        working_dir = Path(self.resumed["working_dir"]) if "working_dir" in self.resumed else None
        prepare = partial(
            prepare_corpus,
            self.reading,
            self._tokenizer_or_name(),
            self.settings.bpe_vocab_size,
            working_dir,
            conventions=self.conventions,
        )
        with stopwatch.during("tokenizing"):
            if not self.resumed:
                return prepare()
            from steadygpt.training.text.stored_reading import corpus_as_stored

            return corpus_as_stored(self.resumed, self.reading, prepare)

    def _tokenizer_or_name(self) -> str | Tokenizer:
        """Return the tokenizer if a checkpoint holds it, or the name to find or learn it by."""
        tokenizer: str | Tokenizer = self.tokenizer_name
        # Download it if it is a URL. Of a remote run, one checkpoint is enough.
        path = fetched(self.tokenizer_name, checkpoints="one")
        if Place(self.tokenizer_name).scheme:  # a URL, of which `path` is the local copy
            tokenizer = str(path)

        # A checkpoint is a zip file, whatever its name.
        names_a_run = path.suffix == ".ckpt" or is_zipfile(path) or (path / "checkpoints").is_dir()
        if names_a_run:
            from steadygpt.runs.checkpoint import read_best

            tokenizer = read_best(path, verify=False).tokenizer

        # A resumed run does not learn its `char` or `bpe` vocabulary again.
        stored_definition = self.resumed.get("tokenizer")
        if self.tokenizer_name in LEARNED and stored_definition:
            tokenizer = Tokenizer(stored_definition)
        return tokenizer

    def _forget_corpus(self) -> None:
        """Have the corpus prepared again at its next use."""
        vars(self).pop("corpus", None)

    @property
    def vocab_size(self) -> int:
        return self.corpus.tokenizer.vocab_size

    def vocab_size_if_absent(self) -> int | None:
        """Estimate the vocabulary's size from the settings, if the text's files are missing here.

        This lets a command plan a run for another machine. Return None if the files are present,
        since the caller can then read the true size from the text.
        """
        try:
            for path in self.reading.paths:
                if Place(path).is_local:
                    find_source(path, exclude=self.reading.exclude)
        except UserError:  # `find_source` did not find the files
            if self.tokenizer_name == "char":
                raise  # only the text tells how many characters it has
            if self.tokenizer_name == "bpe":
                return self.settings.bpe_vocab_size
            from steadygpt.data.tokens.named import named_tokenizer

            return named_tokenizer(self.tokenizer_name).vocab_size
        return None

    @property
    def card(self) -> DataCard:
        """The corpus's card, with what depends on this run's settings: shares, and more notes."""
        # Copies, so that the corpus's own card stays as it is.
        sources = [replace(source, notes=[*source.notes]) for source in self.corpus.card.sources]
        weights = self.settings.weights or ()
        for source, weight in zip(sources, weights, strict=False):  # held-out ones have no weight
            source.share = weight / sum(weights)

        kind = self.corpus.example_kind
        if kind:
            kind.note_cuts(self.corpus, sources, self.context_length)
        else:
            # Only sources have notes, so the first source carries these for the whole text.
            sources[0].notes += self._notes_on_idle_settings()
        return replace(self.corpus.card, sources=sources)

    def _notes_on_idle_settings(self) -> list[str]:
        """Say which stated settings have no effect, since this text has no examples, like chats."""
        names = []
        for addon in seams.addons_with(BringsExamples):
            names += addon.settings_for_examples(self.settings)
        # Skip the settings that are part of `self.reading`: reading the text has noted those.
        unnoted = [name for name in names if not hasattr(self.reading, name)]
        return [no_examples_for(f"data.{name}") for name in unnoted]

    # Following a model that is trained on, or a run that is resumed

    def inherit(self, conventions: Conventions, shape: "Shape | None" = None) -> None:
        """Adopt the conventions of the model being tuned, whose `shape` caps a fitted context."""
        if shape:
            self.longest_fitted = shape.positions_for(LONGEST_FITTED)
        if conventions != self.inherited:
            self.inherited = conventions
            self.conventions = conventions
            self._forget_corpus()

    def frame_for(self, module: LightningModule | None) -> None:
        """Adopt the special tokens and chat template of the module's base model, if it has one."""
        source = getattr(module, "weights_source", None)
        if source and source.conventions and not self.resumed:
            self.inherit(source.conventions)

    @property
    def new_tokens(self) -> list[int]:
        """The special tokens around each example that are new to the model being fine-tuned.

        LoRA must train their embeddings too. The tokens count as new if the examples end with other
        tokens than the model's own end tokens. Otherwise the list is empty.
        """
        tokenizer = self.corpus.tokenizer
        kind = self.corpus.example_kind
        # The tokenizer has the end tokens that the examples use, and `self` has the model's own.
        has_new_ending = tokenizer.conventions.end_tokens != self.conventions.end_tokens
        return kind.framing_tokens(tokenizer) if kind and has_new_ending else []

    def resume_from(self, resumed: "Extras") -> None:
        """Adopt the text options in `resumed`, our entry in a checkpoint, to get its tokens."""
        # `reader` names an earlier release's rules for reading files, which may give other tokens.
        if resumed.get("reader") != self.resumed.get("reader"):
            self._forget_corpus()
        self.resumed = resumed
        self.inherit(Conventions(**resumed["conventions"]))

        # Start from the current values, and take the checkpoint's for each that the user left out.
        values: dict[str, Any] = self.settings_kept_on_resuming
        for name, value in resumed["data_defaults"].items():
            if name not in self._stated_names:
                values[name] = value
        self.shift_windows = values.pop("shift_windows")  # the rest are settings of `reading`
        reading = replace(self.reading, **values)
        if reading != self.reading:
            self.reading = reading
            self._forget_corpus()

    @property
    def settings_kept_on_resuming(self) -> dict[str, bool]:
        """The data options that a checkpoint stores as `data_defaults`, for `resume_from`.

        The run's saved settings do not show these values, and a user's own Trainer saves none.
        """
        return {
            "shift_windows": self.shift_windows,
            "strip_gutenberg": bool(self.reading.strip_gutenberg),
            "is_field_typed": self.reading.is_field_typed,  # the user gave `data.text_field`
        }

    # The windows

    @cached_property
    def context_length(self) -> int:
        """The default sequence length: enough for the longest example, like a chat.

        It is `TEXT_CONTEXT` for plain text, or if a run is planned without its text files. A stated
        `data.context_length` takes this property's place in `__init__`.
        """
        fitted = self.context_for_examples() if self.has_corpus else 0
        return fitted or TEXT_CONTEXT

    def context_for_examples(self) -> int:
        """Return a context length that holds the longest example, like a chat. 0 for plain text."""
        longest = 0
        for part in PARTS:
            windows = self.corpus.example_windows(part, self.longest_fitted)
            if windows:
                longest = max(longest, windows.longest)
        rounded_up = math.ceil(longest / FITTED_MULTIPLE) * FITTED_MULTIPLE
        return min(rounded_up, self.longest_fitted)

    def window_order(self, weights: list[float] | None = None) -> WindowOrder:
        """Lay out an epoch's training windows, unshuffled. Refuse a source that is too short."""
        weights = weights or self.settings.weights
        sources = [source for source in self.corpus.card.sources if source.is_for_training]
        sizes = [source.parts["train"].tokens for source in sources]
        example_sources: Collection[int] = ()
        examples = self.corpus.example_windows("train", self.context_length)
        if examples:
            self._require_example_windows("train")
            sizes = examples.sizes[: len(sources)]  # with padding. Held-out sources come last
            example_sources = examples.example_sources

        stride = self.settings.stride or self.context_length
        order = WindowOrder(
            sizes,
            self.context_length,
            stride,
            seed=None,  # the sampler shuffles
            weights=weights,
            shift=self.shift_windows,
            example_sources=example_sources,
        )
        # A source has the size 0 if all its text is held out, so nothing can be drawn from it.
        if weights and 0 in sizes:
            empty_source = sources[sizes.index(0)]
            raise UserError(
                f"{empty_source.name} has a weight, but none of its text is left to "
                "train on. Leave out data.weights, or move it from data.path to data.val_path."
            )
        short_sources = _sources_without_window(sources, sizes, order)
        if short_sources:
            raise _too_short(short_sources, self.context_length)
        return order

    def _require_example_windows(self, part: Part) -> None:
        """Refuse a source of examples of which none fits a window."""
        kind = self.corpus.example_kind
        if kind:
            kind.require_windows(self.corpus, part, self.context_length)

    def training_windows(self) -> TrainingWindows:
        """Return the training set, with an order for the start and for each change of weights."""
        orders = {step: self.window_order(weights) for step, weights in self.weight_changes.items()}
        orders[0] = self.window_order()
        if self.resumed:
            from steadygpt.training.text.stored_reading import had_shuffled_windows

            if had_shuffled_windows(self.resumed):  # as an earlier release did
                orders[0] = orders[0].seeded(run_seed())
        return TrainingWindows(self.corpus, self.context_length, orders, self._augmentation())

    def _augmentation(self) -> Augmentation | None:
        """Return the first augmentation that an add-on offers for these settings."""
        if self.corpus.card.has_examples:  # only plain text can be cut into other tokens
            return None
        for addon in seams.addons_with(AugmentsText):
            augmentation = addon.augmentation(self.settings, self.corpus.tokenizer)
            if augmentation:
                return augmentation
        return None

    def scoring_windows(self, part: Part) -> ScoringWindows:
        return ScoringWindows(self.corpus, part, self.context_length)

    def examples(self, count: int) -> list[str]:
        """Return the first training windows as text, with what is scored between ⟦ and ⟧."""
        from steadygpt.training.text.previews import preview

        windows = self.scoring_windows("train")
        count = min(count, len(windows))
        return [preview(self.corpus, windows, number) for number in range(count)]

    def check_text(self, part: Part) -> None:
        """Refuse a held-out set that is missing, or too short to be scored."""
        # A test set is split off by a fraction, or has tokens (`held`) from files of its own.
        if part == "test" and not (self.reading.test_fraction or self.corpus.token_chains[part]):
            raise UserError(
                "This run holds out no test set. Train with --data.test_fraction 0.05, "
                "name one with --data.test_path, or use validate."
            )
        self._require_example_windows(part)
        token_count = self.corpus.card.parts[part].tokens
        if token_count < 2:
            self.window_order()  # raises a more helpful error if the training text is short too
            raise UserError(
                f"The {part} set has {token_count} token(s), and scoring needs 2 or more. "
                f"Use a longer text, or raise data.{part}_fraction."
            )


def _text_settings(settings: DataSettings) -> TextSettings:
    """Gather those of the settings that decide how the files are read."""
    reading = {field.name: getattr(settings, field.name) for field in fields(ReadingSettings)}
    reading["strip_gutenberg"] = settings.strip_gutenberg is not False  # null means on
    formats: Any = _as_strings(settings.format)
    return TextSettings(
        paths=_as_strings(settings.path),
        val_paths=_as_strings(settings.val_path or []),
        test_paths=_as_strings(settings.test_path or []),
        formats=formats,
        **reading,
    )


def _as_strings(one_or_many: Any) -> tuple[str, ...]:
    """Turn a setting that takes one value, or a list of them, into a tuple."""
    if isinstance(one_or_many, list | tuple):
        return tuple(str(value) for value in one_or_many)
    return (str(one_or_many),)


def _with_split(reading: TextSettings, split: SplitPoints) -> TextSettings:
    """Return the settings with the held-out shares that the data module's split leaves."""
    # Exact, since in floats 1 - 0.9 is not 0.1.
    train_end = Fraction(str(split.train_end))
    val_end = Fraction(str(split.val_end))
    method: Any = split.method
    return replace(
        reading,
        val_fraction=float(val_end - train_end),
        test_fraction=float(1 - val_end),
        split=method,
        split_seed=split.seed,
    )


def _sources_without_window(
    sources: list[SourceCard], sizes: list[int], order: WindowOrder
) -> list[SourceCard]:
    """Return the first source that is too short for a window, or all if they are so together."""
    has_count_for_each_source = len(order.windows) > 1
    if has_count_for_each_source:
        for source, size, window_count in zip(sources, sizes, order.windows, strict=True):
            if size and not window_count:  # size 0 means that the source is wholly held out
                return [source]
    return [] if any(order.windows) else sources


def _too_short(sources: list[SourceCard], context_length: int) -> UserError:
    """Return the error for sources whose training text does not fill one window."""
    names = ", ".join(source.name for source in sources)
    token_count = sum(source.parts["train"].tokens for source in sources)
    remedy = "Use a longer text"
    if token_count > 1:
        remedy += f", or lower data.context_length to {token_count - 1} or less"
    return UserError(
        f"{names} is too short: its training set has {token_count} tokens, and a sequence needs "
        f"{context_length + 1} (data.context_length + 1). {remedy}."
    )


# What may be asked of any run's data


def text_of(trainer: Trainer) -> TextOnDisk | None:
    """Return the text of the Trainer's data module, if that is a `TextDataModule`."""
    return text_in(getattr(trainer, "datamodule", None))


def text_in(data: object) -> TextOnDisk | None:
    """Return the text of a data module, if that is a `TextDataModule`."""
    text = getattr(data, "text", None)
    return text if isinstance(text, TextOnDisk) else None


def example_kind_of(trainer: Trainer) -> "ExampleKind | None":
    """Return the add-on's code for the run's examples, like chats, or None if it has none."""
    text = text_of(trainer)
    return text.corpus.example_kind if text else None


def batch_size_of(trainer: Trainer) -> int:
    """Return the batch size of the Trainer's `TextDataModule`, which a finder may have changed."""
    return trainer.datamodule.batch_size  # type: ignore[attr-defined]


def tokenizer_of(module: LightningModule) -> tuple[Tokenizer | None, int]:
    """Return a module's tokenizer or None, and the token to generate from without a prompt."""
    trainer = trainer_of(module)
    text = text_of(trainer) if trainer else None
    if text:
        return text.corpus.tokenizer, text.corpus.start_token()

    from steadygpt.training.text.own_tokenizer import tokenizer_without_corpus

    return tokenizer_without_corpus(module)
