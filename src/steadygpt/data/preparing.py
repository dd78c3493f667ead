"""The one path from files to a corpus: read, clean, split, learn a tokenizer, encode, cache."""

import hashlib
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from steadygpt.data import cache
from steadygpt.data.cache_entry import CacheEntry
from steadygpt.data.card import MOST_LOST, Amount, DataCard, SourceCard, lost_text
from steadygpt.data.corpus import Corpus
from steadygpt.data.idle_settings import idle_patterns, idle_settings
from steadygpt.data.reader import Reader
from steadygpt.data.reading.documents import whole_documents
from steadygpt.data.reading.opening import installed_versions
from steadygpt.data.reading.sources import Source, file_ids
from steadygpt.data.settings import PARTS, Part, TextSettings
from steadygpt.data.splitting.division import Division
from steadygpt.data.splitting.overlap import overlap
from steadygpt.data.splitting.split_source import Splits, SplitSource, distinct
from steadygpt.data.tokens import vocabularies
from steadygpt.data.tokens.tokenizer import Conventions, Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.seams.files import Opener
from steadygpt.seams.shipped_examples import EXAMPLE_FORMAT
from steadygpt.seams.shipped_files import ARCHIVE
from steadygpt.support.display import progress
from steadygpt.support.files import write_text

if TYPE_CHECKING:
    from steadygpt.data.reading.token_source import TokenSource

# Of the sources that are files of tokens, by their place among all.
_TokenSources = dict[int, "TokenSource"]
_Write = Callable[[Tokens], int]  # appends values to a file, and returns how many


def prepare_corpus(
    settings: TextSettings,
    tokenizer: str | Tokenizer,
    bpe_vocab_size: int = 1024,
    also_from: Path | None = None,
    reader: Reader | None = None,
    conventions: Conventions | None = None,
) -> Corpus:
    """Return the corpus from the cache, building it first if it is not there or not whole.

    Args:
        settings: The sources, and how to read and split them.
        tokenizer: A tokenizer, its name, or the kind to learn from the text.
        bpe_vocab_size: The size of the vocabulary, if the kind is `bpe`.
        also_from: The folder in which a resumed run began. Relative paths are also tried from it.
        reader: How to read the text. A stored run passes the reader that it began with.
        conventions: The special tokens and chat template that the model to be trained expects.
    """
    reader = reader or Reader()
    if isinstance(tokenizer, str) and tokenizer not in vocabularies.LEARNED:
        from steadygpt.data.tokens.named import named_tokenizer

        tokenizer = named_tokenizer(tokenizer)
    try:
        paths_and_parts = zip(settings.all_paths, settings.part_of_each_source, strict=True)
        sources = [reader.find(name, settings, also_from, part) for name, part in paths_and_parts]
        divisions = reader.divide(sources, settings)  # assigns each file to train, val or test
        token_sources = _token_sources(divisions, settings, tokenizer)
        entry = CacheEntry(divisions, settings, reader, tokenizer, bpe_vocab_size, conventions)
    except PermissionError as error:  # from listing, opening or hashing the sources' files
        raise UserError(f"{error.filename} may not be read. Change its permissions.") from None

    corpus = entry.open()
    if corpus is None:
        with cache.building(entry.key) as scratch:  # another process may have built it meanwhile
            corpus = entry.open() or _build(entry, token_sources, scratch)

    corpus.hold_open(token_sources)
    # The cache stores none of the following.
    corpus.file_ids = file_ids(sources)
    corpus.find_kind = reader.example_kind
    corpus.text_sha256 = hashlib.sha256(repr(entry.contents).encode()).hexdigest()
    _add_uncached_notes(corpus.card, sources, settings)
    return corpus


def _add_uncached_notes(card: DataCard, sources: list[Source], settings: TextSettings) -> None:
    """Give a cached card this command's names, skipped files and notices of idle settings.

    The cache finds a text by its contents alone, so those may have been others when it was stored.
    """
    for source_card, source in zip(card.sources, sources, strict=True):
        cached_name = source_card.name
        source_card.name = source.name
        source_card.revision = source.revision
        source_card.notes = [
            note.replace(cached_name, source.name, 1) for note in source_card.notes
        ]
        source_card.notes += source.notices()
        source_card.skipped_files |= source.left_out
        if source.archives:
            source_card.opened_files[ARCHIVE] = len(source.archives)
    # Notices on the settings belong to no one source, so they go with the first.
    kinds = {source_card.format for source_card in card.sources}
    card.sources[0].notes += idle_settings(settings, kinds)
    card.sources[0].notes += idle_patterns(settings, sources)


def _token_sources(
    divisions: list[Division], settings: TextSettings, tokenizer: str | Tokenizer
) -> _TokenSources:
    """Open the sources that are files of tokens, and refuse to learn a tokenizer from them."""
    token_sources = {}
    for number, division in enumerate(divisions):
        if not division.token_files:
            continue
        if isinstance(tokenizer, str):  # `char` or `bpe`, which is yet to be learned from text
            raise UserError(
                f"{division.source.name} holds tokens, so no tokenizer can be learned from it. "
                "Name the one that made them, as in --data.tokenizer openai-community/gpt2."
            )
        from steadygpt.data.reading.token_source import TokenSource

        token_sources[number] = TokenSource(division, settings, tokenizer)
    return token_sources


def _build(entry: CacheEntry, token_sources: _TokenSources, scratch: Path) -> Corpus:
    """Build a corpus in the scratch folder, check it, and only then move it into the cache."""
    settings = entry.settings
    reader = entry.reader

    # Read, clean and split the sources that are text.
    texts = {
        number: division
        for number, division in enumerate(entry.divisions)
        if not division.token_files
    }
    # If token files give training data, the text may be left with next to none.
    train_ranges = [source.ranges["train"] for source in token_sources.values()]
    trains_on_tokens = any(end != start for start, end in train_ranges)
    splits = reader.split(texts, settings, scratch, trains_on_tokens)

    # Encode them, and count what they give.
    corpus = _empty_corpus(entry, splits, token_sources, scratch / "entry")
    card = corpus.card
    _encode(splits, corpus, reader, settings)
    corpus.add_up()
    if card.has_examples:  # like chats, whose add-on adds its own checks and statistics
        reader.example_kind().complete_card(card, splits)

    # Refuse a corpus whose scores would mislead.
    if card.lost_share > MOST_LOST:  # the share of the text that the tokenizer cannot represent
        raise UserError(f"Next to nothing of this text would be left. {lost_text(card.lost_share)}")
    corpus.hold_open(token_sources)
    card.val_overlap = overlap(corpus, "val")
    reader.check(corpus)  # refuses held-out text that is largely in training too

    # Move it into the cache, over any damaged entry.
    corpus.token_chains.clear()  # Windows cannot move a folder with open files
    corpus.masks.clear()
    corpus.write_manifest()
    folder = entry.folder(corpus.tokenizer)
    shutil.rmtree(folder, ignore_errors=True)
    corpus.folder = corpus.folder.rename(folder)
    return corpus


def _empty_corpus(
    entry: CacheEntry, splits: Splits, token_sources: _TokenSources, folder: Path
) -> Corpus:
    """Make a corpus with its tokenizer and a card for each source, but no encoded text yet."""
    tokenizer = _tokenizer_for(entry, splits)
    card = DataCard(
        sources=[],
        parts={},
        vocab_size=tokenizer.vocab_size,
        tokenizer_sha256=tokenizer.sha256,
        tokens_sha256="",
        val_overlap=0.0,
        dedup=entry.settings.dedup,
    )
    folder.mkdir()
    corpus = Corpus(folder, tokenizer, card)
    for number, division in enumerate(entry.divisions):
        if number in splits:
            source_card = _source_card(division, splits[number])
        else:
            source_card, file_hashes = token_sources[number].describe()
            corpus.user_token_hashes[str(number)] = file_hashes
        card.sources.append(source_card)
    return corpus


def _tokenizer_for(entry: CacheEntry, splits: Splits) -> Tokenizer:
    """Return the tokenizer to encode with: learned if need be, and with any tokens for chats.

    This also writes to the cache the learned tokenizer, and a marker file if the text has chats.
    From those, a later `entry.open` rebuilds the same tokenizer without reading the text.
    """
    tokenizer = entry.tokenizer
    if isinstance(tokenizer, str):  # `char` or `bpe`
        tokenizer = _learn(tokenizer, splits, entry.bpe_vocab_size, entry.settings.split_seed)
        write_text(entry.learned_file(), tokenizer.definition)
    tokenizer = tokenizer.with_conventions(entry.conventions)
    if any(split.spool.has_examples for split in distinct(splits)):
        tokenizer = entry.reader.example_kind().tokenizer_for(tokenizer)
        write_text(entry.examples_marker(), "")
    return tokenizer


def _learn(kind: str, splits: Splits, vocab_size: int, seed: int) -> Tokenizer:
    """Learn a tokenizer from the text: `char`, or else `bpe`."""
    if kind == "char":  # from all parts: a character with no token could not be scored
        all_texts = chain.from_iterable(_texts_of(splits, part) for part in PARTS)
        return vocabularies.character_tokenizer(all_texts)
    # `bpe` learns from the training text alone. To estimate its size, `spool.bytes` is a source's
    # cleaned text, and `train_share` is the fraction of it that `data.max_train_bytes` keeps.
    train_splits = [by_part["train"] for by_part in splits.values()]
    train_bytes = math.ceil(sum(split.spool.bytes * split.train_share for split in train_splits))
    return vocabularies.learn_bpe(_texts_of(splits, "train"), train_bytes, vocab_size, seed)


def _texts_of(splits: Splits, part: Part) -> Iterator[str]:
    """Yield a part's text in pieces, for a tokenizer to learn from. Of a chat, only its words."""
    for by_part in splits.values():
        split = by_part[part]
        if split.spool.has_examples:
            for document in whole_documents(split.read(part)):
                yield document if isinstance(document, str) else document.text
        else:
            yield from filter(None, split.read(part))  # without the None after each document


def _source_card(division: Division, by_part: dict[Part, SplitSource]) -> SourceCard:
    """Describe one source of text as it was read and split. Its tokens are counted later.

    In `by_part`, a part that is cut out of the training files has the very same object as "train".
    """
    training = by_part["train"]
    files: set[Path] = set()
    skipped = Counter(division.left_out.values())
    dropped: Counter[str] = Counter()
    notes: list[str] = []
    openers: dict[Path, Opener] = {}  # what extracted the text of each file like a PDF
    for split in dict.fromkeys(by_part.values()):  # each distinct object, once
        files |= split.spool.files
        openers |= split.spool.openers
        skipped += split.spool.skipped
        dropped += split.spool.dropped
        notes += split.spool.notices() + split.notices
    libraries = set(chain.from_iterable(opener.libraries for opener in openers.values()))
    parts_with_own_text = [part for part in PARTS if by_part[part] is not training]

    # Of several kinds in one source, the card names the one that comes first here.
    precedence = (EXAMPLE_FORMAT, "records", "text")
    kind = min((split.spool.kind for split in by_part.values()), key=precedence.index)
    return SourceCard(
        name=division.source.name,
        files=len(files),
        split=training.method,
        validation_only=division.only_part == "val",
        skipped_files=dict(skipped),
        dropped_documents=dict(dropped),
        notes=[*dict.fromkeys(notes), *division.notes(parts_with_own_text)],
        parts={
            part: Amount(documents=split.counts[part], bytes=split.sizes[part])
            for part, split in by_part.items()
        },
        format=kind,
        val_unlikeness=training.unlikeness,
        test_only=division.only_part == "test",
        opened_files=dict(Counter(opener.kind for opener in openers.values())),
        libraries=installed_versions(libraries),
        sampled_share=training.train_share,
    )


def _encode(splits: Splits, corpus: Corpus, reader: Reader, settings: TextSettings) -> None:
    """Write each part's file of tokens, and count them into the sources' cards."""
    total_bytes = sum(split.spool.bytes for split in distinct(splits))
    with progress("Tokenizing", total_bytes) as bar:
        for part in PARTS:
            _encode_part(part, splits, corpus, reader, settings, bar.update)


def _encode_part(
    part: Part,
    splits: Splits,
    corpus: Corpus,
    reader: Reader,
    settings: TextSettings,
    report_bytes: Callable[[int], object],
) -> None:
    """Write one part's tokens, source after source, and the loss masks of any chats."""
    tokenizer = corpus.tokenizer
    with ExitStack() as stack:
        write_tokens = stack.enter_context(_writing(corpus, part))
        if corpus.card.has_examples:
            write_mask = stack.enter_context(_writing(corpus, f"{part}_mask"))

        # A source of plain text begins with the tokenizer's opening tokens, like Llama's BOS. After
        # an earlier source, an end-of-text token comes first, to end that source's last document.
        prefix = tokenizer.opening
        for number, by_part in splits.items():
            source_card = corpus.card.sources[number]
            amount = source_card.parts[part]  # the card's counts, which are filled in here
            pieces = by_part[part].read(part)
            if source_card.has_examples:
                # Keep the size for the progress bar: `encode` resets it to the bytes in the loss.
                stored_bytes = amount.bytes
                for ids, mask in reader.example_kind().encode(settings, tokenizer, pieces, amount):
                    amount.tokens += write_tokens(ids)
                    write_mask(mask)
                report_bytes(stored_bytes)
            else:
                for ids, text_bytes in reader.encode_text(tokenizer, pieces, amount):
                    if not amount.tokens:  # the source's first block
                        amount.tokens = write_tokens(np.array(prefix, ids.dtype))
                    amount.tokens += write_tokens(ids)
                    report_bytes(text_bytes)
            if amount.tokens:
                prefix = [tokenizer.end_of_text, *tokenizer.opening]


@contextmanager
def _writing(corpus: Corpus, name: str) -> Iterator[_Write]:
    """Yield a function that appends to one of the corpus's files, and then record its hash."""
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
