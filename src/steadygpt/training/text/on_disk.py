"""The tokens behind `TextDataModule`, and what may be asked of any run's data."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import is_zipfile

from lightning.pytorch import LightningModule, Trainer

from steadygpt import seams
from steadygpt.data.card import DataCard
from steadygpt.data.corpus import Corpus
from steadygpt.data.preparing import prepare_corpus
from steadygpt.data.reading.sources import find_source
from steadygpt.data.settings import PARTS, Part, TextSettings, check_weights
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer
from steadygpt.data.tokens.vocabularies import LEARNED, named_tokenizer
from steadygpt.data.tokens.windows import WindowOrder
from steadygpt.errors import UserError
from steadygpt.model.architecture import Architecture
from steadygpt.runs.checkpoint import read_best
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
    from steadygpt.runs.extras import Extras

TEXT_CONTEXT = 64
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
        self.settings = settings
        self._split = split
        self._stated = {name for name, value in stated.items() if value is not None}
        reading = {each.name: getattr(settings, each.name) for each in fields(ReadingSettings)}
        reading["strip_gutenberg"] = settings.strip_gutenberg is not False
        formats: Any = _listed(settings.format)
        self.reading = TextSettings(
            paths=_listed(settings.path),
            val_paths=_listed(settings.val_path or []),
            test_paths=_listed(settings.test_path or []),
            formats=formats,
            **reading,
        )
        self.shift_windows = settings.shift_windows is not False
        changes = settings.weight_changes or {}
        self.weight_changes = {int(step): weights for step, weights in changes.items()}
        check_weights(settings.weights, self.weight_changes, len(self.reading.paths))
        self.tokenizer_name = str(settings.tokenizer)
        if self.tokenizer_name.lower() in ("bytes", *LEARNED):
            self.tokenizer_name = self.tokenizer_name.lower()
        self.resumed: Extras = {}  # of the checkpoint whose text this is to be
        self.inherited = self.conventions = Conventions()
        self.has_corpus = True  # a command that only plans may do without
        self.longest_fitted = LONGEST_FITTED  # of a context that is fitted to the examples
        if settings.context_length:
            self.context_length = settings.context_length

    @cached_property
    def corpus(self) -> Corpus:
        """Prepared at first use. The cache's lock makes that safe in any number of processes."""
        split = self._split()
        train_end = Fraction(str(split.train_end))
        val_end = Fraction(str(split.val_end))
        return self._tokenized(
            val_fraction=float(val_end - train_end),
            test_fraction=float(1 - val_end),
            split=split.method,
            split_seed=split.seed,
        )

    @cached_property
    def context_length(self) -> int:
        """The tokens in a window, where `data.context_length` does not state them."""
        fitted = self.context_for_examples() if self.has_corpus else 0
        return fitted or TEXT_CONTEXT

    def context_for_examples(self) -> int:
        """Return a length that holds the longest example, as far as the model allows, or else 0."""
        parts = (self.corpus.example_windows(part, self.longest_fitted) for part in PARTS)
        longest = max((windows.longest for windows in parts if windows), default=0)
        return min(math.ceil(longest / FITTED_MULTIPLE) * FITTED_MULTIPLE, self.longest_fitted)

    def inherit(self, conventions: Conventions, shape: Architecture | None = None) -> None:
        """Frame the text as the model that is trained on expects it."""
        if shape:
            self.longest_fitted = shape.positions_for(LONGEST_FITTED)
        if conventions != self.inherited:
            self.inherited = self.conventions = conventions
            vars(self).pop("corpus", None)

    def resume_from(self, resumed: "Extras") -> None:
        """Read the text by the rules that the checkpoint's run began with."""
        if resumed.get("reader") != self.resumed.get("reader"):
            vars(self).pop("corpus", None)
        self.resumed = resumed
        self.inherit(Conventions(**resumed["conventions"]))
        kept: dict[str, Any] = self.settings_kept_on_resuming | {
            name: value
            for name, value in resumed["data_defaults"].items()
            if name not in self._stated
        }
        self.shift_windows = kept.pop("shift_windows")
        if (text := replace(self.reading, **kept)) != self.reading:
            self.reading = text
            vars(self).pop("corpus", None)

    @property
    def settings_kept_on_resuming(self) -> dict[str, bool]:
        """What the saved settings do not tell. A user's own Trainer saves none at all."""
        return {
            "shift_windows": self.shift_windows,
            "strip_gutenberg": bool(self.reading.strip_gutenberg),
            "is_field_typed": self.reading.is_field_typed,
        }

    def _tokenized(self, **split: Any) -> Corpus:
        self.reading = replace(self.reading, **split)
        tokenizer: str | Tokenizer = self.tokenizer_name
        if not self.resumed:  # a resumed run has its own
            for addon in seams.addons_with(BringsExamples):
                self.conventions = addon.stated_conventions(self.settings, self.conventions)
        source = fetched(self.tokenizer_name, "one")
        if Place(self.tokenizer_name).scheme:
            tokenizer = str(source)
        if source.suffix == ".ckpt" or is_zipfile(source) or (source / "checkpoints").is_dir():
            tokenizer = read_best(source, verify=False).tokenizer
        if self.tokenizer_name in LEARNED and (own := self.resumed.get("tokenizer")):
            tokenizer = Tokenizer(own)
        also_from = Path(self.resumed["working_dir"]) if "working_dir" in self.resumed else None
        stated = self.reading, tokenizer, self.settings.bpe_vocab_size, also_from
        prepare = partial(prepare_corpus, *stated, conventions=self.conventions)
        with stopwatch.during("tokenizing"):
            if not self.resumed:
                return prepare()
            from steadygpt.training.text.stored_reading import corpus_as_stored

            return corpus_as_stored(self.resumed, self.reading, prepare)

    @property
    def vocab_size(self) -> int:
        return self.corpus.tokenizer.vocab_size

    def vocab_size_if_absent(self) -> int | None:
        """Return the size to plan with if the text is absent, or None if it can be measured."""
        try:
            for path in self.reading.paths:
                if Place(path).is_local:
                    find_source(path, exclude=self.reading.exclude)
        except UserError:
            if self.tokenizer_name == "char":
                raise
            if self.tokenizer_name == "bpe":
                return self.settings.bpe_vocab_size
            return named_tokenizer(self.tokenizer_name).vocab_size
        return None

    @property
    def card(self) -> DataCard:
        """The corpus's card, with what the weights and the window's length make of the sources."""
        sources = [replace(source, notes=[*source.notes]) for source in self.corpus.card.sources]
        for source, weight in zip(sources, self.settings.weights or (), strict=False):
            source.share = weight / sum(self.settings.weights or ())
        if kind := self.corpus.example_kind:
            kind.note_cuts(self.corpus, sources, self.context_length)
        else:
            sources[0].notes += self._idle_without_examples()
        return replace(self.corpus.card, sources=sources)

    def _idle_without_examples(self) -> list[str]:
        """Note the settings for examples that reading has not seen, and so has not noted."""
        names = []
        for addon in seams.addons_with(BringsExamples):
            names += addon.settings_for_examples(self.settings)
        unseen = [name for name in names if not hasattr(self.reading, name)]
        return [no_examples_for(f"data.{name}") for name in unseen]

    @property
    def new_tokens(self) -> list[int]:
        """Those that frame an example, if the inherited model has not learned to end one."""
        tokenizer = self.corpus.tokenizer
        kind = self.corpus.example_kind
        is_new = tokenizer.conventions.end_tokens != self.conventions.end_tokens
        return kind.framing_tokens(tokenizer) if kind and is_new else []

    def frame_for(self, module: LightningModule | None) -> None:
        """Take on the conventions of the model that a module is tuned from, if there is one."""
        source = getattr(module, "weights_source", None)
        if source and source.conventions and not self.resumed:
            self.inherit(source.conventions)

    def window_order(self, weights: list[float] | None = None) -> WindowOrder:
        """In the text's order. Refuses a source that is too short."""
        weights = weights or self.settings.weights
        sources = [source for source in self.corpus.card.sources if source.is_for_training]
        tokens = [source.parts["train"].tokens for source in sources]
        example_sources: Collection[int] = ()
        if examples := self.corpus.example_windows("train", self.context_length):
            self._require_windows("train")
            tokens = examples.sizes[: len(sources)]
            example_sources = examples.example_sources
        stride = self.settings.stride or self.context_length
        order = WindowOrder(
            tokens, self.context_length, stride, None, weights, self.shift_windows, example_sources
        )
        if weights and 0 in tokens:
            raise UserError(
                f"{sources[tokens.index(0)].name} has a weight, but none of its text is left to "
                "train on. Leave out data.weights, or move it from data.path to data.val_path."
            )
        short = [] if any(order.windows) else sources
        if len(order.windows) > 1:
            for source, count, windows in zip(sources, tokens, order.windows, strict=True):
                if count and not windows:  # one that is wholly held out is not short
                    short = [source]
                    break
        if short:
            count = sum(source.parts["train"].tokens for source in short)
            lower = f", or lower data.context_length to {count - 1} or less" if count > 1 else ""
            raise UserError(
                f"{', '.join(source.name for source in short)} is too short: its training set "
                f"has {count} tokens, and a sequence needs {self.context_length + 1} "
                f"(data.context_length + 1). Use a longer text{lower}."
            )
        return order

    def _require_windows(self, part: Part) -> None:
        """Refuse a source that has no example which fits a window."""
        if kind := self.corpus.example_kind:
            kind.require_windows(self.corpus, part, self.context_length)

    def training_windows(self) -> TrainingWindows:
        orders = {step: self.window_order(each) for step, each in self.weight_changes.items()}
        orders[0] = self.window_order()
        if self.resumed:
            from steadygpt.training.text.stored_reading import had_shuffled_windows

            if had_shuffled_windows(self.resumed):
                orders[0] = orders[0].seeded(run_seed())
        return TrainingWindows(self.corpus, self.context_length, orders, self._augmentation())

    def _augmentation(self) -> Augmentation | None:
        """Return the first that an add-on offers. Only plain text can be cut into other tokens."""
        if self.corpus.card.has_examples:
            return None
        addons = seams.addons_with(AugmentsText)
        offered = (addon.augmentation(self.settings, self.corpus.tokenizer) for addon in addons)
        return next(filter(None, offered), None)

    def examples(self, count: int) -> list[str]:
        """Return the first training windows as text, with what is scored between ⟦ and ⟧."""
        windows = self.scoring_windows("train")
        kind = self.corpus.example_kind
        shown = []
        for number in range(min(count, len(windows))):
            ((inputs, targets),) = windows.__getitems__([number])
            inputs = inputs.view(windows.sides, -1)  # (sides, time)
            targets = targets.view(windows.sides, -1)
            rows = zip(inputs.tolist(), targets.tolist(), strict=True)
            sides = [_marked(self.corpus.tokenizer, *row) for row in rows]
            shown.append(kind.join_sides(sides) if kind else sides[0])
        return shown

    def scoring_windows(self, part: Part) -> ScoringWindows:
        return ScoringWindows(self.corpus, part, self.context_length)

    def check_text(self, part: Part) -> None:
        if part == "test" and not (self.reading.test_fraction or self.corpus.held[part]):
            raise UserError(
                "This run holds out no test set. Train with --data.test_fraction 0.05, "
                "name one with --data.test_path, or use validate."
            )
        self._require_windows(part)
        if (count := self.corpus.card.parts[part].tokens) < 2:
            self.window_order()  # if the whole text is too short, say that instead
            raise UserError(
                f"The {part} set has {count} token(s), and scoring needs 2 or more. "
                f"Use a longer text, or raise data.{part}_fraction."
            )


def _marked(tokenizer: Tokenizer, inputs: list[int], targets: list[int]) -> str:
    end = max((n + 1 for n, target in enumerate(targets) if target >= 0), default=0)
    tokens = zip([*inputs[:end], *targets[end - 1 : end]], [-1, *targets[:end]], strict=True)
    runs = groupby(tokens, key=lambda each: each[1] >= 0)
    texts = ((tokenizer.decode(token for token, _ in run), is_scored) for is_scored, run in runs)
    return "".join(f"⟦{text}⟧" if is_scored else text for text, is_scored in texts)


def _listed(paths: Any) -> tuple[str, ...]:
    return tuple(map(str, paths)) if isinstance(paths, list | tuple) else (str(paths),)


def text_of(trainer: Trainer) -> TextOnDisk | None:
    """Return the text of the Trainer's data module, if that is a `TextDataModule`."""
    return text_in(getattr(trainer, "datamodule", None))


def text_in(data: object) -> TextOnDisk | None:
    text = getattr(data, "text", None)
    return text if isinstance(text, TextOnDisk) else None


def batch_size_of(trainer: Trainer) -> int:
    """Return that of the Trainer's `TextDataModule`, which a finder may have changed."""
    return trainer.datamodule.batch_size  # type: ignore[attr-defined]


def tokenizer_of(module: LightningModule) -> tuple[Tokenizer | None, int]:
    """With the token that an empty prompt stands for.

    Another data module may have a `tokenizer`: a name like `bytes`, or one from `tokenizers` or
    transformers. Without one, a model keeps that of its `init_from` or its checkpoint.
    """
    trainer = trainer_of(module)
    if trainer and (text := text_of(trainer)):
        return text.corpus.tokenizer, text.corpus.start_token()
    own = getattr(getattr(trainer, "datamodule", None), "tokenizer", None)
    own, source = getattr(own, "backend_tokenizer", own), getattr(module, "weights_source", None)
    if isinstance(own, str) and own not in LEARNED:
        tokenizer = named_tokenizer(own)
    elif hasattr(own, "to_str"):
        tokenizer = Tokenizer(own.to_str())  # type: ignore[union-attr]
    elif source and source.tokenizer:
        tokenizer = Tokenizer(source.tokenizer)
    else:
        return None, 0
    if source and (base := source.conventions):
        return tokenizer.with_conventions(base), base.start_token
    # A tokenizer that had no end-of-text token has been given one, which the network lacks.
    known = tokenizer.end_of_text < module.hparams.get("vocab_size", tokenizer.vocab_size)
    return tokenizer, tokenizer.end_of_text if known else 0
