"""The LightningDataModule: text files in, batches of (inputs, targets) out."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import nn

from steadygpt.data.card import DataCard
from steadygpt.data.chat_template import turn_tokens
from steadygpt.data.corpus import Corpus
from steadygpt.data.packing import Cuts
from steadygpt.data.preparing import prepare_corpus
from steadygpt.data.settings import PARTS, Dedup, Format, Part, Split, TextSettings, check_weights
from steadygpt.data.tokenizer import Conventions, Tokenizer
from steadygpt.data.vocabularies import LEARNED, MIN_BPE_VOCAB, named_tokenizer
from steadygpt.data.windows import Order, Phases, WindowOrder
from steadygpt.engine.length import RunLength, plan_length
from steadygpt.engine.loaders import ScoringLoader, TextLoader, TextWindows
from steadygpt.engine.seeding import run_seed
from steadygpt.errors import UserError, require_at_least
from steadygpt.inference.language_model import LanguageModel
from steadygpt.limits import check_limits
from steadygpt.runs.checkpoint import Extras, read_best
from steadygpt.runs.migrate import readers_of
from steadygpt.runs.mirror import fetched
from steadygpt.support.places import Place
from steadygpt.support.timing import stopwatch


class TextDataModule(LightningDataModule):
    """The text, its split and its batches.

    Args:
        path: A file, folder, glob or URL, or a list of these. End an http URL in `#sha256=HEX` to
            pin it.
        tokenizer: `bytes`, `char`, `bpe`, a hub name, a `tokenizer.json`, or a run or checkpoint.
        bpe_vocab_size: The most tokens that `bpe` may learn.
        context_length: The number of tokens in a sequence.
        stride: The distance in tokens between the starts of two training sequences. Null means
            `context_length`.
        shift_windows: Start the training sequences at another offset in each epoch, so that
            repeated text is cut in new places. Null is true, or as in the run that is resumed.
        batch_size: The number of sequences in a micro-batch, in each process.
        global_batch_size: The number of sequences in a step, over all processes. Gradient
            accumulation is then worked out, `batch_size` is the largest allowed micro-batch, and
            intervals count steps.
        val_fraction: The share of the characters that is held out for validation.
        test_fraction: A further share that is held out as a test set, which only `test` reads.
        split: `cut` holds out the end. `documents` holds out a seeded choice of whole documents.
            `interleaved` holds out passages from all through the text. `auto` cuts one text or a
            few, unless the end is unlike the rest, and splits 20 or more by document.
        split_seed: Seeds the split by document, and the sample that `bpe` learns from.
        val_path: Validate on this source, or list of sources, in place of `val_fraction`.
        weights: One weight for each source in `path`. Null mixes them by their sizes.
        text_field: The field or column of JSON, CSV or Parquet records that holds the text.
        encoding: The encoding of the files that need one stated. Null infers it.
        dedup: Drop documents that repeat an earlier one: `exact` ones, or `near` ones too.
        min_chars: Drop documents with fewer characters.
        max_symbol_share: Drop documents in which a larger share of the characters is neither a
            letter, a digit nor a space.
        max_repeated_lines: Drop documents in which a larger share of the lines are repeats.
        num_workers: The number of loader processes. They help only on a slow disk.
        format: What the sources are: `text`, `lines` (a document for each line), `jsonl`, `json`,
            `csv`, `tsv`, `parquet` or `tokens`, or a list with one for each. `auto` finds
            it out.
        weight_changes: New weights from a step on, like `{800: [1, 3]}`.
        strip_gutenberg: Drop Project Gutenberg's header and licence from its e-books.
        max_train_bytes: Tokenize and train on only this much of each source, evenly sampled.
        chats: Read records with `messages`, `prompt` and `completion`, or Alpaca's fields as chats,
            and score only their answers. Null does so unless they have `text_field` too.
    """

    def __init__(
        self,
        path: str | list[str] = "",
        *,
        tokenizer: str = "bpe",
        bpe_vocab_size: int = 1024,
        context_length: int = 64,
        stride: int | None = None,
        shift_windows: bool | None = None,
        batch_size: int = 16,
        global_batch_size: int | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.0,
        split: Split = "auto",
        split_seed: int = 0,
        val_path: str | list[str] | None = None,
        weights: list[float] | None = None,
        text_field: str = "text",
        encoding: str | None = None,
        dedup: Dedup = "none",
        min_chars: int = 0,
        max_symbol_share: float = 1.0,
        max_repeated_lines: float = 1.0,
        num_workers: int = 0,
        format: Format | list[Format] = "auto",
        weight_changes: dict[int, list[float]] | None = None,
        strip_gutenberg: bool | None = None,
        max_train_bytes: int | None = None,
        chats: bool | None = None,
    ) -> None:
        check_limits("data.", locals())
        super().__init__()
        self.weight_changes = {int(step): each for step, each in (weight_changes or {}).items()}
        self.text = TextSettings(
            paths=_names(path),
            val_paths=_names(val_path or []),
            text_field=text_field,
            encoding=encoding,
            split=split,
            split_seed=split_seed,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            dedup=dedup,
            min_chars=min_chars,
            max_symbol_share=max_symbol_share,
            max_repeated_lines=max_repeated_lines,
            formats=(format,) if isinstance(format, str) else tuple(format),
            strip_gutenberg=strip_gutenberg is not False,
            max_train_bytes=max_train_bytes,
            chats=chats,
        )
        check_weights(weights, self.weight_changes, len(self.text.paths))
        require_at_least(1, "data.", context_length=context_length, stride=stride)
        require_at_least(1, "data.", batch_size=batch_size, global_batch_size=global_batch_size)
        require_at_least(0, "data.", num_workers=num_workers)
        require_at_least(MIN_BPE_VOCAB, "data.", bpe_vocab_size=bpe_vocab_size)
        self.tokenizer_name, self.bpe_vocab_size = str(tokenizer), bpe_vocab_size
        if self.tokenizer_name.lower() in ("bytes", *LEARNED):
            self.tokenizer_name = self.tokenizer_name.lower()
        self.context_length, self.stride = context_length, stride or context_length
        self.batch_size, self.weights, self.num_workers = batch_size, weights, num_workers
        self.global_batch_size, self.shift_windows = global_batch_size, shift_windows is not False
        self._stated = {"shift_windows": shift_windows, "strip_gutenberg": strip_gutenberg}
        self.resumed: Extras = {}  # of the checkpoint whose text this is to be
        self.conventions = Conventions()

    def inherit(self, conventions: Conventions) -> None:
        """Frame the text as the model that is trained on expects it."""
        if conventions != self.conventions:
            self.conventions = conventions
            vars(self).pop("corpus", None)

    def take_up(self, resumed: Extras) -> None:
        """Read the text by the rules that the checkpoint's run began with."""
        if resumed.get("reader") != self.resumed.get("reader"):
            vars(self).pop("corpus", None)
        self.resumed = resumed
        self.inherit(Conventions(**resumed["conventions"]))
        kept: dict[str, Any] = self.settings_kept_on_resuming | {
            name: value
            for name, value in resumed["data_defaults"].items()
            if self._stated.get(name) is None
        }
        self.shift_windows = kept.pop("shift_windows")
        if (text := replace(self.text, **kept)) != self.text:
            self.text = text
            vars(self).pop("corpus", None)

    @property
    def settings_kept_on_resuming(self) -> dict[str, bool]:
        """What the saved settings do not tell. A user's own Trainer saves none at all."""
        return {
            "shift_windows": self.shift_windows,
            "strip_gutenberg": self.text.strip_gutenberg,
            "is_field_typed": self.text.is_field_typed,
        }

    @cached_property
    def corpus(self) -> Corpus:
        """Prepared at first use. The cache's lock makes that safe in any number of processes."""
        tokenizer: str | Tokenizer = self.tokenizer_name
        source = fetched(self.tokenizer_name, "one")
        if Place(self.tokenizer_name).scheme:
            tokenizer = str(source)
        if source.suffix == ".ckpt" or is_zipfile(source) or (source / "checkpoints").is_dir():
            tokenizer = read_best(source, verify=False).tokenizer
        if self.tokenizer_name in LEARNED and (own := self.resumed.get("tokenizer")):
            tokenizer = Tokenizer(own)
        also_from = Path(self.resumed["working_dir"]) if "working_dir" in self.resumed else None
        stated = self.text, tokenizer, self.bpe_vocab_size, also_from
        prepare = partial(prepare_corpus, *stated, conventions=self.conventions)
        with stopwatch.during("tokenizing"):
            *likelier, last = readers_of(self.resumed)
            card = self.resumed.get("data") or {}
            for reader in likelier:
                with suppress(UserError):
                    if (then := prepare(reader)).card.tokens_sha256 == card["tokens_sha256"]:
                        return then
            return prepare(last)

    @property
    def vocab_size(self) -> int:
        return self.corpus.tokenizer.vocab_size

    @property
    def card(self) -> DataCard:
        """The corpus's card, with what the weights and the window's length make of the sources."""
        sources = [replace(source, notes=[*source.notes]) for source in self.corpus.card.sources]
        for source, weight in zip(sources, self.weights or (), strict=False):
            source.share = weight / sum(self.weights or ())
        for number, source in enumerate(sources):
            if (cuts := self.cuts(number)).cut:
                source.cut_chats = cuts.cut
                total = sum(amount.chats for amount in source.parts.values())
                source.notes.append(f"{source.name}: {cuts.describe(total, self.context_length)}")
        return replace(self.corpus.card, sources=sources)

    def cuts(self, source: int) -> Cuts:
        packed = filter(None, (self.corpus.packed(part, self.context_length) for part in PARTS))
        return sum((each.chats[source].cuts for each in packed if source in each.chats), Cuts())

    @property
    def new_tokens(self) -> list[int]:
        """Those of the chat template, if the inherited model has not learned to end an answer."""
        tokenizer = self.corpus.tokenizer
        is_new = tokenizer.conventions.end_tokens != self.conventions.end_tokens
        return turn_tokens(tokenizer) if is_new else []

    def prepare_data(self) -> None:
        module = self.trainer and self.trainer.lightning_module
        if (base := getattr(module, "base_conventions", None)) and not self.resumed:
            self.inherit(base)
        _ = self.corpus

    def setup(self, stage: str) -> None:
        TextDataModule.prepare_data(self)  # which Lightning calls in one process alone
        self.check_text("test" if stage == "test" else "val")

    def window_order(self, weights: list[float] | None = None) -> WindowOrder:
        weights = weights or self.weights
        sources = [source for source in self.corpus.card.sources if not source.validation_only]
        tokens = [source.parts["train"].tokens for source in sources]
        chats: Collection[int] = ()
        if packed := self.corpus.packed("train", self.context_length):
            self._require_answers("train")
            tokens, chats = packed.sizes[: len(sources)], packed.chats.keys()
        order = WindowOrder(
            tokens, self.context_length, self.stride, run_seed(), weights, self.shift_windows, chats
        )
        if weights and 0 in tokens:
            raise UserError(
                f"{sources[tokens.index(0)].name} has a weight, but none of its text is left to "
                "train on. Leave out data.weights, or move it from data.path to data.val_path."
            )
        short = [] if any(order.windows) else sources
        if order.windows[1:]:  # one that is wholly held out is not short
            rows = zip(sources, tokens, order.windows, strict=True)
            short = [source for source, count, windows in rows if count and not windows][
                :1
            ] or short
        if short:
            count = sum(source.parts["train"].tokens for source in short)
            lower = f", or lower data.context_length to {count - 1} or less" if count > 1 else ""
            raise UserError(
                f"{', '.join(source.name for source in short)} is too short: its training set "
                f"has {count} tokens, and a sequence needs {self.context_length + 1} "
                f"(data.context_length + 1). Use a longer text{lower}."
            )
        return order

    def _require_answers(self, part: Part) -> None:
        packed = self.corpus.packed(part, self.context_length)
        for number, windows in packed.chats.items() if packed else ():
            if not len(windows):
                raise UserError(
                    f"{self.corpus.card.sources[number].name}: no answer in its {part} set begins "
                    f"within a sequence of {self.context_length} tokens. "
                    f"Raise data.context_length: the longest chat has {self.cuts(number).longest}."
                )

    def phases(self, windows_per_step: int, passed_over: int = 0) -> Order:
        """With the weights' changes. Recovery may have passed over some steps' windows."""
        orders = {
            (step + passed_over) * windows_per_step: self.window_order(weights)
            for step, weights in self.weight_changes.items()
        }
        return Phases({0: self.window_order()} | orders) if orders else self.window_order()

    @property
    def length(self) -> RunLength:
        """Of a new run under the attached Trainer."""
        assert self.trainer is not None
        windows = sum(self.window_order().windows)
        return plan_length(self.trainer, windows, self.batch_size, self.global_batch_size)

    def train_dataloader(self) -> TextLoader:
        windows = TextWindows(self.corpus, self.context_length, self.window_order())
        self.phases(1)  # refuses a source that is too short for a later phase
        seeded = torch.Generator().manual_seed(run_seed())
        loader = TextLoader(
            windows, self.batch_size, shuffle=True, num_workers=self.num_workers, generator=seeded
        )
        loader.global_batch_size, loader.phases = self.global_batch_size, self.phases
        return loader

    def val_dataloader(self) -> ScoringLoader:
        return ScoringLoader(self.corpus, "val", self.context_length, self.batch_size)

    def test_dataloader(self) -> ScoringLoader:
        return ScoringLoader(self.corpus, "test", self.context_length, self.batch_size)

    predict_dataloader = val_dataloader

    def check_text(self, part: Part) -> None:
        if part == "test" and not (self.text.test_fraction or self.corpus.held[part]):
            raise UserError(
                "This run holds out no test set. Train with --data.test_fraction 0.05, "
                "or with a file named like test.txt among the others, or use validate."
            )
        self._require_answers(part)
        if (count := self.corpus.card.parts[part].tokens) < 2:
            self.window_order()  # if the whole text is too short, say that instead
            raise UserError(
                f"The {part} set has {count} token(s), and scoring needs 2 or more. "
                f"Use a longer text, or raise data.{part}_fraction."
            )


def _names(paths: str | list[str]) -> tuple[str, ...]:
    return tuple(map(str, paths)) if isinstance(paths, list | tuple) else (str(paths),)


# What may be asked of a run's data, with a plain fallback for data of the user's own.


def text_of(trainer: Trainer) -> TextDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, TextDataModule) else None


def tokenizer_of(module: LightningModule) -> tuple[Tokenizer | None, int]:
    """With the token that an empty prompt stands for.

    Another data module may have a `tokenizer`: a name like `bytes`, or one from `tokenizers` or
    transformers. Without one, a model keeps that of its `init_from`.
    """
    if text := text_of(module.trainer):
        return text.corpus.tokenizer, text.corpus.start_token()
    own = getattr(getattr(module.trainer, "datamodule", None), "tokenizer", None)
    own = getattr(own, "backend_tokenizer", own)
    if isinstance(own, str) and own not in LEARNED:
        tokenizer = named_tokenizer(own)
    elif hasattr(own, "to_str"):
        tokenizer = Tokenizer(own.to_str())  # type: ignore[union-attr]
    elif definition := getattr(module, "base_tokenizer", None):
        tokenizer = Tokenizer(definition)
    else:
        return None, 0
    if base := getattr(module, "base_conventions", None):
        return tokenizer.with_conventions(base), base.start_token
    # A tokenizer that had no end-of-text token has been given one, which the network lacks.
    known = tokenizer.end_of_text < module.hparams.get("vocab_size", tokenizer.vocab_size)
    return tokenizer, tokenizer.end_of_text if known else 0


def language_model_of(module: LightningModule, network: nn.Module) -> LanguageModel:
    tokenizer, start_token = tokenizer_of(module)
    if tokenizer is None:
        raise UserError("The data has no tokenizer. Give the data module a `tokenizer` attribute.")
    text = text_of(module.trainer)
    context_length = text.context_length if text else module.hparams["context_length"]
    return LanguageModel.around(network, tokenizer, context_length, start_token)
