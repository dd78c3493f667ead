"""The one path from files to a corpus: read, clean, split, learn a tokenizer, encode, cache."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from steadygpt.data import cache, formats, version_one, vocabularies
from steadygpt.data.card import MOST_LOST, Amount, DataCard, SourceCard, lost_text
from steadygpt.data.chat_template import ready_for_chats
from steadygpt.data.corpus import Corpus
from steadygpt.data.documents import Pieces
from steadygpt.data.overlap import overlap
from steadygpt.data.packing import documents_in, encode_masked
from steadygpt.data.pretokenized import TokenSource, holds_tokens
from steadygpt.data.settings import LATER_SETTINGS, PARTS, Part, TextSettings
from steadygpt.data.sources import Source, file_ids, find_source, fingerprint
from steadygpt.data.split import SplitSource
from steadygpt.data.spool import Cleaner, Spool, idle_settings
from steadygpt.data.streaming import encode_stream
from steadygpt.data.tokenizer import Conventions, Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.support.display import progress
from steadygpt.support.files import link_or_copy, write_text

Splits = dict[int, SplitSource]  # of the sources that are text, by their place among all


def prepare_corpus(
    settings: TextSettings,
    tokenizer: str | Tokenizer,
    bpe_vocab_size: int = 1024,
    also_from: Path | None = None,
    listed: str | int | None = None,
    conventions: Conventions | None = None,
) -> Corpus:
    """The corpus from the cache, built first if it is not there or not whole.

    A folder's files that are not among those `listed` are left out. `conventions` are
    those of the model that will be trained on, whichever tokenizer it is.
    """
    if isinstance(tokenizer, str) and tokenizer not in vocabularies.LEARNED:
        tokenizer = vocabularies.named_tokenizer(tokenizer)
    try:
        names = settings.paths + settings.val_paths
        sources = [find_source(name, also_from).as_listed(listed) for name in names]
        pretokenized = _token_sources(sources, settings, tokenizer)
        entry = _Entry(sources, settings, tokenizer, bpe_vocab_size, conventions)
    except PermissionError as error:
        raise UserError(f"{error.filename} may not be read. Change its permissions.") from None
    if not (corpus := entry.open()):
        with cache.building(entry.key) as scratch:  # another process may have built it meanwhile
            corpus = entry.open() or _build(entry, pretokenized, scratch)
    corpus.hold_open(pretokenized)
    corpus.file_ids = file_ids(sources)
    corpus.text_sha256 = hashlib.sha256(repr(entry.contents).encode()).hexdigest()
    for card, source in zip(corpus.card.sources, sources, strict=True):
        card.notes = [note.replace(card.name, source.name, 1) for note in card.notes]
        card.name = source.name
        card.skipped_files |= source.left_out
        card.notes += source.notices()
    if settings.reading_version > 1:
        kinds = {card.format for card in corpus.card.sources}
        notes = [note for card in corpus.card.sources for note in card.notes]
        corpus.card.sources[0].notes += idle_settings(settings, kinds, notes)
    return corpus


def _token_sources(
    sources: list[Source], settings: TextSettings, tokenizer: str | Tokenizer
) -> dict[int, TokenSource]:
    found = {}
    for number, source in enumerate(sources if settings.reading_version > 1 else ()):
        if holds_tokens(source, settings.format_of(number)):
            if isinstance(tokenizer, str):
                raise UserError(
                    f"{source.name} holds tokens, so no tokenizer can be learned from it. Name the "
                    "one that made them, as in --data.tokenizer openai-community/gpt2."
                )
            found[number] = TokenSource(source, settings, tokenizer, number >= len(settings.paths))
    return found


class _Entry:
    """Where a corpus lies in the cache. The same text under another name finds the same entry."""

    def __init__(
        self,
        sources: list[Source],
        settings: TextSettings,
        tokenizer: str | Tokenizer,
        size: int,
        conventions: Conventions | None = None,
    ) -> None:
        self.conventions = conventions or Conventions()
        self.sources, self.settings, self.tokenizer, self.size = sources, settings, tokenizer, size
        rules = version_one if settings.reading_version == 1 else formats
        self.contents = [(fingerprint(s, rules.suffix_of), s.is_collection) for s in sources]
        stated = asdict(replace(settings, earlier_notes=()))
        stated |= {"paths": len(settings.paths), "val_paths": len(settings.val_paths)}
        stated = {k: v for k, v in stated.items() if (k, v) not in LATER_SETTINGS.items()}
        self.key = cache.key(self.contents, stated)

    def learned_file(self) -> Path:
        return cache.entry("tokenizers", cache.key(self.key, self.tokenizer, self.size) + ".json")

    def chats_marker(self) -> Path:
        """Chats change the tokenizer, so this says that there are some before the text is read."""
        return cache.entry("tokenizers", f"{self.key}.chats")

    def folder(self, tokenizer: Tokenizer) -> Path:
        own = tokenizer.conventions
        framing = [own.opening_tokens, own.chat_template, own.special_tokens, own.chat_date]
        more = framing if own.opening_tokens or own.chat_template else []
        return cache.entry("tokens", cache.key(self.key, tokenizer.sha256, *more))

    def open(self) -> Corpus | None:
        tokenizer = self.tokenizer
        if isinstance(tokenizer, str):
            try:
                tokenizer = Tokenizer(self.learned_file().read_bytes().decode())
            except Exception:  # missing or damaged; the library raises nothing narrower
                return None
        tokenizer = tokenizer.with_conventions(self.conventions)
        if self.chats_marker().exists():
            tokenizer = ready_for_chats(tokenizer)
        corpus = Corpus.open(self.folder(tokenizer), tokenizer)
        return corpus if corpus and corpus.card.has_chats == self.chats_marker().exists() else None


def _build(entry: _Entry, pretokenized: dict[int, TokenSource], scratch: Path) -> Corpus:
    settings, tokenizer = entry.settings, entry.tokenizer
    splits = _read_and_split(entry.sources, settings, pretokenized, scratch)
    if isinstance(tokenizer, str):
        tokenizer = _learn(tokenizer, splits, entry.size, settings)
        write_text(entry.learned_file(), tokenizer.definition)
    tokenizer = tokenizer.with_conventions(entry.conventions)
    if has_chats := any(split.spool.has_chats for split in splits.values()):
        tokenizer = ready_for_chats(tokenizer)
        write_text(entry.chats_marker(), "")
    card = DataCard([], {}, tokenizer.vocab_size, tokenizer.sha256, "", 0.0)
    card.reading_version, card.dedup = settings.reading_version, settings.dedup
    corpus = Corpus(scratch / "entry", tokenizer, card)
    corpus.folder.mkdir()
    for number in range(len(entry.sources)):
        if number in splits:
            card.sources.append(_source_card(splits[number], settings))
        else:
            described, corpus.in_place[str(number)] = pretokenized[number].describe()
            card.sources.append(replace(described, format="tokens"))
    corpus.from_cache = not (pretokenized or has_chats or tokenizer.opening) and _take_over(
        entry, corpus
    )
    if not corpus.from_cache:
        _encode(splits, corpus, settings.reading_version > 1)
    corpus.add_up()
    if card.lost_share > MOST_LOST:
        raise UserError(f"Next to nothing of this text would be left. {lost_text(card.lost_share)}")
    corpus.hold_open(pretokenized)
    card.val_overlap = overlap(
        corpus.held["train"], corpus.held["val"], max(1, card.bytes_per_token), corpus.are_scored
    )
    corpus.held.clear()  # Windows cannot move a folder with open files
    corpus.masks.clear()
    corpus.write_manifest()
    shutil.rmtree(entry.folder(tokenizer), ignore_errors=True)
    corpus.folder = corpus.folder.rename(entry.folder(tokenizer))
    return corpus


def _read_and_split(
    sources: list[Source], settings: TextSettings, left_out: dict[int, TokenSource], scratch: Path
) -> Splits:
    training, splits = len(settings.paths), {}
    with closing(Cleaner(settings, scratch)) as cleaner:
        # Validation sources first, so that it is training's copy of a duplicate that goes.
        for i in [*range(training, len(sources)), *range(training)]:
            if i not in left_out:
                spool = Spool(
                    sources[i], settings, settings.format_of(i), cleaner, scratch / str(i)
                )
                splits[i] = SplitSource(spool, settings, validation_only=i >= training)
    return dict(sorted(splits.items()))


def _learn(kind: str, splits: Splits, vocab_size: int, settings: TextSettings) -> Tokenizer:
    def texts(*parts: Part) -> Iterator[str]:
        for split, part in ((split, part) for part in parts for split in splits.values()):
            if split.spool.has_chats:
                yield from (
                    each if isinstance(each, str) else each.text
                    for each in documents_in(split.read(part))
                )
            else:
                yield from filter(None, split.read(part))

    if kind == "char":  # from all parts: a character with no token could not be scored
        return vocabularies.character_tokenizer(texts(*PARTS))
    training = [split for split in splits.values() if not split.validation_only]
    total = math.ceil(sum(split.spool.bytes * split.train_share for split in training))
    return vocabularies.learn_bpe(
        texts("train"), total, vocab_size, settings.split_seed, settings.reading_version
    )


def _source_card(split: SplitSource, settings: TextSettings) -> SourceCard:
    """Its amounts have no tokens yet."""
    spool = split.spool
    card = SourceCard(
        spool.source.name,
        spool.files,
        split.method,
        split.validation_only,
        dict(spool.skipped),
        dict(spool.dropped),
        spool.notices() + split.notices,
        {part: Amount() for part in PARTS},
        format=spool.kind,
        val_unlikeness=split.unlikeness() if settings.reading_version > 1 else 0.0,
    )
    for part in PARTS:
        for spans in split.spans(part):
            card.parts[part].documents += 1
            card.parts[part].bytes += sum(end - start for start, end in spans)
    return card


def _take_over(entry: _Entry, corpus: Corpus) -> bool:
    """Use the tokens that the first release cached, if it read the text as it is read now."""
    settings = replace(entry.settings, reading_version=1, is_field_typed=False)
    was_inferred = any(": read as" in n for source in corpus.card.sources for n in source.notes)
    if settings == entry.settings or was_inferred or corpus.tokenizer.may_lose_text:
        return False
    if not (earlier := _Entry(entry.sources, settings, corpus.tokenizer, entry.size).open()):
        return False
    pairs = list(zip(earlier.card.sources, corpus.card.sources, strict=True))
    for then, now in pairs:
        amounts = {part: replace(amount, tokens=0) for part, amount in then.parts.items()}
        if (amounts, then.split) != (now.parts, now.split):
            return False
    for then, now in pairs:
        now.parts = then.parts
    for part in PARTS:
        link_or_copy(earlier.file(part), corpus.file(part))
    corpus.hashes = earlier.hashes
    return True


def _encode(splits: Splits, corpus: Corpus, measures_loss: bool) -> None:
    with progress("Tokenizing", sum(split.spool.bytes for split in splits.values())) as bar:
        for part in PARTS:
            with ExitStack() as stack:
                write = stack.enter_context(_writing(corpus, part))
                if corpus.card.has_chats:
                    write_mask = stack.enter_context(_writing(corpus, f"{part}_mask"))
                follows_another = False
                for number, split in splits.items():
                    amount, pieces = corpus.card.sources[number].parts[part], split.read(part)
                    if split.spool.has_chats:
                        size = amount.bytes
                        for ids, mask in encode_masked(corpus.tokenizer, pieces, amount):
                            amount.tokens += write(ids)
                            write_mask(mask)
                        bar.update(size)
                    else:
                        how = follows_another, measures_loss
                        for ids, read in _encode_text(corpus.tokenizer, pieces, amount, *how):
                            amount.tokens += write(ids)
                            bar.update(read)
                    follows_another = follows_another or amount.tokens > 0


def _encode_text(
    tokenizer: Tokenizer, pieces: Pieces, amount: Amount, follows_another: bool, measures_loss: bool
) -> Iterator[tuple[Tokens, int]]:
    def lose(count: int) -> None:
        amount.lost_bytes = min(amount.lost_bytes + count, amount.bytes)

    before = np.array(
        [tokenizer.end_of_text] * follows_another + tokenizer.opening, tokenizer.dtype
    )
    for ids, read in encode_stream(tokenizer, pieces, lose if measures_loss else None):
        yield (ids if amount.tokens else np.concatenate([before, ids])), read


@contextmanager
def _writing(corpus: Corpus, name: str) -> Iterator[Callable[[Tokens], int]]:
    digest = hashlib.sha256()

    def write(values: Tokens) -> int:
        file.write(values.data)
        digest.update(values.data)
        return len(values)

    with corpus.file(name).open("wb") as file:
        yield write
        file.flush()
        os.fsync(file.fileno())
    corpus.hashes[name] = digest.hexdigest()
