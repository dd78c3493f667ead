"""The steps from a source's name to its split text and its tokens.

A run that an earlier release stored has a reader of its own, which replaces whole steps.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadygpt.data import cache
from steadygpt.data.card import Amount
from steadygpt.data.corpus import Corpus
from steadygpt.data.reading.decoding import Note, NotText
from steadygpt.data.reading.documents import Pieces, Records, inspect_file
from steadygpt.data.reading.opening import OPENING_FORMATS, installed_versions, openings_of
from steadygpt.data.reading.pretokenized import holds_tokens, is_tokens, token_files
from steadygpt.data.reading.sources import Source, find_source, id_of
from steadygpt.data.reading.spool import Cleaner, Spool
from steadygpt.data.settings import HELD_OUT, PARTS, SPLIT_COLUMN, Part, TextSettings
from steadygpt.data.splitting import copies
from steadygpt.data.splitting.division import SET_NAMES, Division, divide, left_out_for
from steadygpt.data.splitting.overlap import refuse_heavy_overlap
from steadygpt.data.splitting.split import divide_text
from steadygpt.data.splitting.split_source import Splits, SplitSource, distinct
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.seams.datasets import Dataset, dataset_named
from steadygpt.seams.examples import example_kind
from steadygpt.support.display import counted

if TYPE_CHECKING:
    from steadygpt.seams.example_kinds import ExampleKind

# Of the sources that are text, by their place among all: the spool of each part's own files.
Spools = dict[int, dict[Part, Spool]]
# By source and held-out part: how many rows of each training file the column `split` gives it.
HeldOutRows = dict[tuple[int, Part], Counter[Path]]
ExtraFiles = dict[tuple[int, Part], tuple[Path, ...]]  # to read for a part, besides its own


@dataclass(frozen=True)
class Reader:
    """The rules by which this release finds, reads, splits and encodes text."""

    file_ids: str | None = field(default=None, repr=False)  # of the files that a run began with
    # The versions of the libraries that read a run's documents, where others are installed now.
    earlier_libraries: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)
    revisions: tuple[str, ...] = field(default=(), repr=False, kw_only=True)  # of its datasets

    def find(
        self, name: str, settings: TextSettings, also_from: Path | None, part: Part | None = None
    ) -> Source:
        """Find a source's files, without any that have come since the run began.

        A relative name is also tried from `also_from`, the folder in which a resumed run began.
        `part` is "val" or "test" for a source of `data.val_path` or `data.test_path`.
        """
        dataset = self.open_dataset(name)
        if dataset:  # the name is that of a dataset on a hub, and not a path
            return dataset.fetch(settings, part)
        source = self.list_files(name, settings, also_from)
        if not self.file_ids:  # a new run
            return source
        listed_ids = set(self.file_ids.split())
        return source.with_only(lambda file: id_of(file) in listed_ids)

    def open_dataset(self, name: str) -> Dataset | None:
        """Open the hub's dataset of this name, or return None for any other source.

        A resumed run gets the revision that it began with.
        """
        return dataset_named(name, self.revisions)

    def list_files(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        """Find all the files that a source's name stands for now."""
        return find_source(name, also_from, settings.exclude)

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        """Say which set each file is in, and which sources hold tokens."""
        divisions = divide(sources, settings, partial(_is_readable, settings=settings))
        return with_token_files(divisions, settings)

    def cache_key(self, contents: Any, divisions: list[Division], settings: TextSettings) -> str:
        """Return the name under which the cache keeps this reading of the sources.

        `contents` has a fingerprint of each source. The key includes this reader's `repr`, so that
        another release's reader has an entry of its own.
        """
        # A fingerprint covers a file's content and suffix, but not the rest of its name. So add the
        # set that each name implies (`test.txt`), and the names that the cached notices quote.
        named_sets = []
        names_in_notes = []
        for division in divisions:
            named_sets.append([division.held_out_files.get(file) for file in division.source.files])
            names_in_notes.append([file.name for file in division.trained_despite_name])
        extractors = self._openings_for_key(contents, divisions, settings)
        key_settings = settings.for_cache_key()
        return cache.key(contents, key_settings, named_sets, names_in_notes, extractors, repr(self))

    def _openings_for_key(
        self, contents: Any, divisions: list[Division], settings: TextSettings
    ) -> list[object]:
        """List which files the add-ons open, and the versions of the libraries that do it.

        Both go into the cache key, since another version may extract other text from a PDF, say.
        A resumed run lists the versions that it began with, and so finds its old cache entry.
        """
        key_items: list[object] = []
        for number, division in enumerate(divisions):
            if division.token_files or settings.format_of(number) not in OPENING_FORMATS:
                continue  # tokens, or a stated format like csv, are read without any add-on
            openings = openings_of(division.source.files, contents[number])
            versions = installed_versions(openings.libraries)
            for library in versions.keys() & self.earlier_libraries:
                versions[library] = self.earlier_libraries[library]
            key_items.append([openings.kinds, versions])
        return key_items

    def split(
        self, texts: dict[int, Division], settings: TextSettings, scratch: Path, has_tokens: bool
    ) -> Splits:
        """Read, clean and split the text sources. `has_tokens` says that token files train too."""
        # A resumed run gets here only if its text is not in the cache. Other versions of libraries,
        # like a PDF reader, might then extract other text.
        if self.earlier_libraries:
            raise UserError("The libraries that read this run's text are no longer installed.")
        spools, held_out_rows = _spool(texts, settings, scratch, extra_files={})
        # A column `split` may hold out rows of the training files, which are read last. Then start
        # over, and read those files for the held-out parts too.
        files_with_held_out_rows = {
            (number, part): tuple(rows_by_file.keys())
            for (number, part), rows_by_file in held_out_rows.items()
            if part not in texts[number].parts_from_settings  # `data.val_path` replaces val rows
        }
        if files_with_held_out_rows:
            spools, _ = _spool(texts, settings, scratch, extra_files=files_with_held_out_rows)

        # Decide which text each part comes from. Drop from training the documents that a held-out
        # file has too. Then split the remaining held-out parts off the training text.
        splits = arrange(_with_wholly_held_out(texts, spools), spools, SplitSource)
        with closing(sqlite3.connect(scratch / "keys.sqlite")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            if any(split.is_held_out for split in distinct(splits)):
                from steadygpt.data.splitting.named_copies import remove_named_documents

                remove_named_documents(distinct(splits), database)
            divide_text(distinct(splits), settings, database)
        for (number, part), rows_by_file in held_out_rows.items():
            _note_rows(texts[number], splits[number]["train"], part, rows_by_file.total())
        copies.remove_held_out_passages(distinct(splits), has_tokens)
        return splits

    def encode_text(
        self, tokenizer: Tokenizer, pieces: Pieces, amount: Amount
    ) -> Iterator[tuple[Tokens, int]]:
        """Yield each block of tokens with the bytes of text that were read for it.

        Any text that the tokenizer cannot give back is added to `amount.lost_bytes`.
        """
        return encode_stream(tokenizer, pieces, amount.lose)

    def example_kind(self) -> "ExampleKind":
        """Return the kind that encodes and batches the rows which are examples."""
        return example_kind()

    def check(self, corpus: Corpus) -> None:
        """Refuse a new corpus whose held-out text is largely in training too."""
        refuse_heavy_overlap(corpus)


def with_token_files(divisions: list[Division], settings: TextSettings) -> list[Division]:
    """Return the divisions, with `token_files` filled in for the sources that hold tokens."""
    completed = []
    for number, division in enumerate(divisions):
        if holds_tokens(division.source, settings.format_of(number)):
            division = replace(division, token_files=token_files(division.source))
        completed.append(division)
    return completed


def _is_readable(file: Path, settings: TextSettings) -> bool:
    """Tell whether a file is text or tokens. A file like `test.png` cannot be a held-out set."""
    if is_tokens(file):
        return True
    try:
        # Drop the notes for the user here. The real reading of the file collects them again.
        inspect_file(file, str(file), settings, kind="auto", note=lambda _: None)
    except NotText:
        return False
    return True


def _spool(
    texts: dict[int, Division], settings: TextSettings, scratch: Path, extra_files: ExtraFiles
) -> tuple[Spools, HeldOutRows]:
    """Read and clean each source's text, into a scratch file (a `Spool`) for each part.

    Held-out text is read first, so that of two duplicates the one in training is dropped. Also
    return the counts of the training files' rows that the column `split` holds out.
    """
    spools: Spools = {number: {} for number in texts}
    held_out_rows: HeldOutRows = {}
    with closing(Cleaner(settings, scratch)) as cleaner:
        training: Part = "train"
        for part in (*HELD_OUT, training):
            for number, division in texts.items():
                files = division.files(part) + extra_files.get((number, part), ())
                source = replace(division.source, files=files)
                selector = _RowSelector(division, part, settings)
                path = scratch / f"{number}_{part}"
                file_format = settings.format_of(number)
                # This reads the files through the selector, which counts the rows that it skips.
                spools[number][part] = Spool(source, settings, file_format, cleaner, path, selector)
                if part == "train":
                    for held_out_part, rows_by_file in selector.skipped_rows.items():
                        held_out_rows[number, held_out_part] = rows_by_file
    return spools, held_out_rows


class _RowSelector:
    """Selects the rows of one part from a source's files, and counts those of the others."""

    def __init__(self, division: Division, part: Part, settings: TextSettings) -> None:
        self.division = division
        self.part = part
        # A column `split` assigns rows to parts, unless it is the text or the user ignores it.
        text_and_ignored = [settings.text_field, *(settings.ignore_fields or ())]
        self.ignores_column = any(name.lower() == SPLIT_COLUMN for name in text_and_ignored)
        self.skipped_rows: dict[Part, Counter[Path]] = defaultdict(Counter)

    def __call__(self, file: Path, rows: Records, note: Note) -> Records:
        """Yield the file's rows that are in this part, by its name and the column `split`."""
        if self.ignores_column:
            yield from rows
            return
        from steadygpt.data.splitting.split_column import rows_with_parts

        for place, row, part in rows_with_parts(file, rows, self.division, note):
            if part == self.part:
                yield place, row
            else:
                self.skipped_rows[part][file] += 1


def _with_wholly_held_out(texts: dict[int, Division], spools: Spools) -> dict[int, Division]:
    """Let a source with only validation or test text be that set for the whole corpus.

    If one source is all test rows, say, no test fraction is then split off any source.
    """
    given_parts: set[Part] = set()
    for by_part in spools.values():
        if not by_part["train"].documents:
            given_parts.update(part for part in HELD_OUT if by_part[part].documents)
    return {
        number: replace(division, given_parts=division.given_parts | given_parts)
        for number, division in texts.items()
    }


def arrange(
    texts: dict[int, Division],
    spools: Spools,
    make_split: Callable[[Spool, list[Part]], SplitSource],
) -> Splits:
    """Return the text that each source's training, validation and test part is read from.

    `spools` has the cleaned text of each part's own files. A part that has none gets a share of the
    training text. `make_split` takes one such text, and the parts to divide it between.
    """
    splits: Splits = {}
    for number, division in texts.items():
        spool_of = spools[number]
        parts_with_text = [part for part in PARTS if spool_of[part].documents]
        if not parts_with_text:  # refuse the source, with the reason why its files gave none
            for part in PARTS:
                if spool_of[part].source.files:
                    spool_of[part].require_text()

        training = make_split(spool_of["train"], division.parts_to_split(parts_with_text))
        splits[number] = dict.fromkeys(PARTS, training)
        for part in HELD_OUT:
            if part in parts_with_text:
                splits[number][part] = make_split(spool_of[part], [part])
            else:  # the empty spool is dropped, so keep its notes, as on a skipped `test.png`
                training.spool.take_notes_of(spool_of[part])
    return splits


def _note_rows(division: Division, training: SplitSource, part: Part, row_count: int) -> None:
    """Add a notice of what became of the rows that the column `split` marks as val or test."""
    if part in division.parts_from_settings:
        outcome = left_out_for(part)
        training.spool.dropped[outcome] += row_count
    else:
        outcome = f"the {SET_NAMES[part]} set, by the column 'split'"
    training.notices.append(f"{counted(row_count, 'row')} of {division.source.name}: {outcome}.")
