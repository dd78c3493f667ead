"""The one path from files to a corpus: read, clean, split, learn a tokenizer, encode, cache."""

import hashlib
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from steadygpt.data import cache
from steadygpt.data.card import MOST_LOST, Amount, DataCard, SourceCard, lost_text
from steadygpt.data.corpus import Corpus
from steadygpt.data.reader import Reader
from steadygpt.data.reading import formats
from steadygpt.data.reading.documents import whole_documents
from steadygpt.data.reading.sources import Source, file_ids, fingerprint
from steadygpt.data.reading.spool import idle_settings
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.splitting.overlap import overlap
from steadygpt.data.splitting.split_source import Splits, SplitSource, distinct
from steadygpt.data.tokens import vocabularies
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT
from steadygpt.support.display import progress
from steadygpt.support.files import write_text

if TYPE_CHECKING:
    from steadygpt.data.reading.token_source import TokenSource


def prepare_corpus(
    settings: TextSettings,
    tokenizer: str | Tokenizer,
    bpe_vocab_size: int = 1024,
    also_from: Path | None = None,
    reader: Reader | None = None,
    conventions: Conventions | None = None,
) -> Corpus:
    """The corpus from the cache, built first if it is not there or not whole.

    `conventions` are those of the model that will be trained on, whichever tokenizer it is.
    """
    reader = reader or Reader()
    if isinstance(tokenizer, str) and tokenizer not in vocabularies.LEARNED:
        tokenizer = vocabularies.named_tokenizer(tokenizer)
    try:
        sources = [reader.find(name, settings, also_from) for name in settings.all_paths]
        divisions = reader.divide(sources, settings)
        pretokenized = _token_sources(divisions, settings, tokenizer)
        entry = _Entry(divisions, settings, reader, tokenizer, bpe_vocab_size, conventions)
    except PermissionError as error:
        raise UserError(f"{error.filename} may not be read. Change its permissions.") from None
    if not (corpus := entry.open()):
        with cache.building(entry.key) as scratch:  # another process may have built it meanwhile
            corpus = entry.open() or _build(entry, pretokenized, scratch)
    corpus.hold_open(pretokenized)
    corpus.file_ids = file_ids(sources)
    corpus.find_kind = reader.example_kind
    corpus.text_sha256 = hashlib.sha256(repr(entry.contents).encode()).hexdigest()
    for card, source in zip(corpus.card.sources, sources, strict=True):
        card.notes = [note.replace(card.name, source.name, 1) for note in card.notes]
        card.name = source.name
        card.skipped_files |= source.left_out
        card.notes += source.notices()
    kinds = {card.format for card in corpus.card.sources}
    corpus.card.sources[0].notes += idle_settings(settings, kinds)
    corpus.card.sources[0].notes += _idle_patterns(settings, sources)
    return corpus


def _idle_patterns(settings: TextSettings, sources: list[Source]) -> list[str]:
    patterns = [settings.exclude] if isinstance(settings.exclude, str) else settings.exclude or []
    return [
        f"No effect, since it matches nothing from the named folder on: data.exclude {pattern!r}."
        for pattern in patterns
        if not any(pattern in source.used_patterns for source in sources)
    ]


def _token_sources(
    divisions: list[Division], settings: TextSettings, tokenizer: str | Tokenizer
) -> dict[int, "TokenSource"]:
    found = {}
    for number, division in enumerate(divisions):
        if division.token_files:
            if isinstance(tokenizer, str):
                raise UserError(
                    f"{division.source.name} holds tokens, so no tokenizer can be learned from it. "
                    "Name the one that made them, as in --data.tokenizer openai-community/gpt2."
                )
            from steadygpt.data.reading.token_source import TokenSource

            found[number] = TokenSource(division, settings, tokenizer)
    return found


class _Entry:
    """Where a corpus lies in the cache. The same text under another name finds the same entry."""

    def __init__(
        self,
        divisions: list[Division],
        settings: TextSettings,
        reader: Reader,
        tokenizer: str | Tokenizer,
        size: int,
        conventions: Conventions | None,
    ) -> None:
        self.conventions = conventions or Conventions()
        self.divisions, self.settings, self.reader = divisions, settings, reader
        self.tokenizer, self.size = tokenizer, size
        sources = [division.source for division in divisions]
        self.contents = [(fingerprint(s, formats.suffix_of), s.is_collection) for s in sources]
        self.key = reader.cache_key(self.contents, divisions, settings)

    def learned_file(self) -> Path:
        return cache.entry("tokenizers", cache.key(self.key, self.tokenizer, self.size) + ".json")

    def examples_marker(self) -> Path:
        """Return the file that says, before the text is read, that it has examples.

        The entry's name depends on that, since examples change the tokenizer.
        """
        return cache.entry("tokenizers", f"{self.key}.{EXAMPLE_FORMAT}")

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
        if self.examples_marker().exists():
            tokenizer = self.reader.example_kind().tokenizer_for(tokenizer)
        corpus = Corpus.open(self.folder(tokenizer), tokenizer)
        if not (corpus and corpus.card.tokenizer_sha256 == tokenizer.sha256):
            return None
        return corpus if corpus.card.has_examples == self.examples_marker().exists() else None


def _build(entry: _Entry, pretokenized: dict[int, "TokenSource"], scratch: Path) -> Corpus:
    settings, reader, tokenizer = entry.settings, entry.reader, entry.tokenizer
    texts = {number: each for number, each in enumerate(entry.divisions) if not each.token_files}
    has_tokens = any(source.ranges["train"][1] for source in pretokenized.values())
    splits = reader.split(texts, settings, scratch, has_tokens)
    if isinstance(tokenizer, str):
        tokenizer = _learn(tokenizer, splits, entry.size, settings)
        write_text(entry.learned_file(), tokenizer.definition)
    tokenizer = tokenizer.with_conventions(entry.conventions)
    if any(split.spool.has_examples for split in distinct(splits)):
        tokenizer = reader.example_kind().tokenizer_for(tokenizer)
        write_text(entry.examples_marker(), "")
    card = DataCard([], {}, tokenizer.vocab_size, tokenizer.sha256, "", 0.0, settings.dedup)
    corpus = Corpus(scratch / "entry", tokenizer, card)
    corpus.folder.mkdir()
    for number, division in enumerate(entry.divisions):
        if number in splits:
            card.sources.append(_source_card(division, splits[number]))
        else:
            described, corpus.in_place[str(number)] = pretokenized[number].describe()
            card.sources.append(described)
    _encode(splits, corpus, reader, settings)
    corpus.add_up()
    if card.has_examples:
        reader.example_kind().complete_card(card, splits)
    if card.lost_share > MOST_LOST:
        raise UserError(f"Next to nothing of this text would be left. {lost_text(card.lost_share)}")
    corpus.hold_open(pretokenized)
    card.val_overlap = overlap(corpus, "val")
    reader.check(corpus)
    corpus.held.clear()  # Windows cannot move a folder with open files
    corpus.masks.clear()
    corpus.write_manifest()
    shutil.rmtree(entry.folder(tokenizer), ignore_errors=True)
    corpus.folder = corpus.folder.rename(entry.folder(tokenizer))
    return corpus


def _learn(kind: str, splits: Splits, vocab_size: int, settings: TextSettings) -> Tokenizer:
    def texts(*parts: Part) -> Iterator[str]:
        for split, part in ((each[part], part) for part in parts for each in splits.values()):
            if split.spool.has_examples:
                for document in whole_documents(split.read(part)):
                    yield document if isinstance(document, str) else document.text
            else:
                yield from filter(None, split.read(part))

    if kind == "char":  # from all parts: a character with no token could not be scored
        return vocabularies.character_tokenizer(texts(*PARTS))
    training = [each["train"] for each in splits.values()]
    total = math.ceil(sum(split.spool.bytes * split.train_share for split in training))
    return vocabularies.learn_bpe(texts("train"), total, vocab_size, settings.split_seed)


def _source_card(division: Division, splits: dict[Part, SplitSource]) -> SourceCard:
    """Its amounts have no tokens yet."""
    own = list(dict.fromkeys(splits.values()))
    spools = [split.spool for split in own]
    skipped = Counter(division.left_out.values())
    notes = [note for split in own for note in split.spool.notices() + split.notices]
    named = [part for part in PARTS if splits[part] is not splits["train"]]
    card = SourceCard(
        division.source.name,
        len({file for spool in spools for file in spool.files}),
        splits["train"].method,
        division.only == "val",
        dict(sum((spool.skipped for spool in spools), skipped)),
        dict(sum((spool.dropped for spool in spools), Counter())),
        list(dict.fromkeys(notes)),
        format=min((spool.kind for spool in spools), key=(EXAMPLE_FORMAT, "records", "text").index),
        val_unlikeness=splits["train"].unlikeness,
        test_only=division.only == "test",
    )
    card.notes += division.notes(named)
    for part, split in splits.items():
        card.parts[part] = Amount(documents=split.counts[part], bytes=split.sizes[part])
    return card


def _encode(splits: Splits, corpus: Corpus, reader: Reader, settings: TextSettings) -> None:
    tokenizer = corpus.tokenizer
    with progress("Tokenizing", sum(split.spool.bytes for split in distinct(splits))) as bar:
        for part in PARTS:
            with ExitStack() as stack:
                write = stack.enter_context(_writing(corpus, part))
                if corpus.card.has_examples:
                    write_mask = stack.enter_context(_writing(corpus, f"{part}_mask"))
                before = tokenizer.opening  # what is written ahead of a source of plain text
                for number, each in splits.items():
                    source = corpus.card.sources[number]
                    amount, pieces = source.parts[part], each[part].read(part)
                    if source.has_examples:
                        size = amount.bytes
                        encoded = reader.example_kind().encode(settings, tokenizer, pieces, amount)
                        for ids, mask in encoded:
                            amount.tokens += write(ids)
                            write_mask(mask)
                        bar.update(size)
                    else:
                        for ids, read in reader.encode_text(tokenizer, pieces, amount):
                            if not amount.tokens:
                                amount.tokens = write(np.array(before, ids.dtype))
                            amount.tokens += write(ids)
                            bar.update(read)
                    if amount.tokens:
                        before = [tokenizer.end_of_text, *tokenizer.opening]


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
