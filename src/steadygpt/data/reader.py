"""The steps from a source's name to its split text and its tokens.

A run that an earlier release stored has a reader of its own, which replaces whole steps.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steadygpt.data import cache
from steadygpt.data.card import Amount
from steadygpt.data.corpus import Corpus
from steadygpt.data.reading.decoding import NotText
from steadygpt.data.reading.documents import Pieces, inspect_file
from steadygpt.data.reading.pretokenized import holds_tokens, is_tokens, token_files
from steadygpt.data.reading.sources import Source, find_source, id_of
from steadygpt.data.reading.spool import Cleaner, Spool
from steadygpt.data.settings import HELD_OUT, PARTS, Part, TextSettings
from steadygpt.data.splitting import copies, named_parts
from steadygpt.data.splitting.division import SET_NAMES, Division, left_out_for
from steadygpt.data.splitting.overlap import refuse_heavy_overlap
from steadygpt.data.splitting.split import divide_text
from steadygpt.data.splitting.split_column import RowsOfPart
from steadygpt.data.splitting.split_source import Splits, SplitSource, distinct
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.seams.examples import ExampleKind, example_kind
from steadygpt.support.display import counted

# Of the sources that are text, by their place among all: the spool of each part's own files.
Spools = dict[int, dict[Part, Spool]]
_Rows = dict[tuple[int, Part], Counter[Path]]  # by source and part, its rows in training files


@dataclass(frozen=True)
class Reader:
    listed: str | None = field(default=None, repr=False)  # ids of the files that a run began with

    def find(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        """Find a source's files, without any that have come since the run began."""
        source = self.list_files(name, settings, also_from)
        ids = set((self.listed or "").split())
        return source.with_only(lambda file: id_of(file) in ids) if ids else source

    def list_files(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        return find_source(name, also_from, settings.exclude)

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        """Say which set each file is in, and which sources hold tokens."""
        divisions = named_parts.divide(sources, settings, lambda file: _is_read(file, settings))
        return with_token_files(divisions, settings)

    def cache_key(self, contents: Any, divisions: list[Division], settings: TextSettings) -> str:
        """Name this reading of these contents. No other reader has the same name for them."""
        named = [[each.named.get(file) for file in each.source.files] for each in divisions]
        noted = [[file.name for file in each.despite_names] for each in divisions]
        return cache.key(contents, settings.for_cache_key(), named, noted, repr(self))

    def split(
        self, texts: dict[int, Division], settings: TextSettings, scratch: Path, has_tokens: bool
    ) -> Splits:
        """Read, clean and split the text. `has_tokens` says whether token files train too."""
        spools, rows = _spool(texts, settings, scratch, {})
        if any(part in HELD_OUT and part not in texts[n].stated for n, part in rows):
            spools, rows = _spool(texts, settings, scratch, rows)  # a column has named more
        splits = arrange(_with_wholly_held_out(texts, spools), spools, SplitSource)
        with closing(sqlite3.connect(scratch / "keys.sqlite")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            copies.remove_named_documents(distinct(splits), database)
            divide_text(distinct(splits), settings, database)
        _note_rows(texts, splits, rows)
        copies.remove_held_out_passages(distinct(splits), has_tokens)
        return splits

    def encode_text(
        self, tokenizer: Tokenizer, pieces: Pieces, amount: Amount
    ) -> Iterator[tuple[Tokens, int]]:
        """Yield blocks of tokens with their bytes, and count the text that the tokens lose."""
        return encode_stream(tokenizer, pieces, amount.lose)

    def example_kind(self) -> ExampleKind:
        """Return the kind that encodes and batches the rows which are examples."""
        return example_kind()

    def check(self, corpus: Corpus) -> None:
        refuse_heavy_overlap(corpus)


def with_token_files(divisions: list[Division], settings: TextSettings) -> list[Division]:
    return [
        replace(division, token_files=token_files(division.source))
        if holds_tokens(division.source, settings.format_of(number))
        else division
        for number, division in enumerate(divisions)
    ]


def _is_read(file: Path, settings: TextSettings) -> bool:
    """Whether a file is text or tokens, unlike `test.png`."""
    try:
        return is_tokens(file) or bool(inspect_file(file, str(file), settings, "auto", _unheard))
    except NotText:
        return False


def _unheard(note: str) -> None:
    """The file's notes are taken when it is read."""


def _spool(
    texts: dict[int, Division], settings: TextSettings, scratch: Path, known_rows: _Rows
) -> tuple[Spools, _Rows]:
    """Read each part's files, and the training files that are known to have rows of it.

    Held-out text comes first, so that it is training's copy of a duplicate that goes.
    """
    spools: Spools = {number: {} for number in texts}
    rows: _Rows = {}
    with closing(Cleaner(settings, scratch)) as cleaner:
        for part in (*HELD_OUT, PARTS[0]):
            for number, division in texts.items():
                files = division.files(part)
                if part not in division.stated:
                    files += tuple(known_rows.get((number, part), ()))
                select = RowsOfPart(division, part, settings)
                source = replace(division.source, files=files)
                path = scratch / f"{number}_{part}"
                kind = settings.format_of(number)
                spools[number][part] = Spool(source, settings, kind, cleaner, path, select)
                if part == "train":
                    rows |= {(number, held): of for held, of in select.passed_over.items()}
    return spools, rows


def _with_wholly_held_out(texts: dict[int, Division], spools: Spools) -> dict[int, Division]:
    """A source whose rows are all held out stands in for those parts' fractions of every source."""
    given = {
        part
        for of_source in spools.values()
        for part in HELD_OUT
        if of_source[part].documents and not of_source["train"].documents
    }
    return {n: replace(each, elsewhere=each.elsewhere | given) for n, each in texts.items()}


def arrange(
    texts: dict[int, Division],
    spools: Spools,
    make_split: Callable[[Spool, list[Part]], SplitSource],
) -> Splits:
    """Give each part its own text if it has any, and otherwise a share of the training files."""
    splits: Splits = {}
    for number, division in texts.items():
        own = spools[number]
        found = [part for part in PARTS if own[part].documents]
        for part in PARTS:
            if own[part].source.files and not found:
                own[part].require_text()
        rest = make_split(own["train"], division.parts_to_split(found))
        splits[number] = dict.fromkeys(PARTS, rest)
        for part in HELD_OUT:
            if part in found:
                splits[number][part] = make_split(own[part], [part])
            else:  # its files may have turned out not to be text, like `test.png`
                rest.spool.take_notes_of(own[part])
    return splits


def _note_rows(texts: dict[int, Division], splits: Splits, rows: _Rows) -> None:
    for (number, part), by_file in rows.items():
        division = texts[number]
        training = splits[number]["train"]
        use = f"the {SET_NAMES[part]} set, by the column 'split'"
        if part in division.stated:
            use = left_out_for(part)
            training.spool.dropped[use] += by_file.total()
        count = counted(by_file.total(), "row")
        training.notices.append(f"{count} of {division.source.name}: {use}.")
