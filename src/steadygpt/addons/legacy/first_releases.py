"""How releases 0.1 and 0.2 read text.

A run that they began must get the same tokens when it is resumed. *Version 1* and *version 2* are
the rules of 0.1 and of 0.2. A `Division` says which set each of a source's files is in. An
*example* is a chat, and its *kind* is the code that reads and encodes it.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from steadygpt import seams
from steadygpt.addons.legacy import listing
from steadygpt.addons.legacy.first_encodings import encoding_by_version_one, encoding_by_version_two
from steadygpt.addons.legacy.split import OldSplit
from steadygpt.addons.legacy.third_release import ThirdRelease
from steadygpt.data import cache
from steadygpt.data.card import Amount
from steadygpt.data.corpus import Corpus
from steadygpt.data.reader import arrange
from steadygpt.data.reading import decoding, formats, gutenberg, json_parsing, records, tables
from steadygpt.data.reading.decoding import BLOCK, Note, NotText
from steadygpt.data.reading.documents import FileFormat, Pieces, Records, Select
from steadygpt.data.reading.pretokenized import is_tokens
from steadygpt.data.reading.sources import Source, locate
from steadygpt.data.settings import Format, Part, TextSettings
from steadygpt.data.splitting.division import Division, PartByFile
from steadygpt.data.splitting.split_source import Splits
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.seams.example_kinds import ExampleKind

# For each version of the rules, the options with which a run may have been read though its
# checkpoint does not say so. Each is tried, until one gives the run's tokens.
UNRECORDED: dict[int, list[dict[str, Any]]] = {
    1: [{}, {"uses_chardet": True}, {"skips_runs": False}],
    2: [{}, {"is_field_typed": True}],
}
# The fields that made a row a chat in version 2. Version 1 knew no chats.
_CHAT_FORMS = (("messages",), ("prompt", "completion"), ("instruction", "output"))
# The name of a token file for validation, like "val.bin" or "web_valid_000.bin".
_VALIDATION = re.compile(r"(^|[\W_])val(id|idation)?[\W_\d]", re.IGNORECASE)
# A line like "*** START OF THE PROJECT GUTENBERG EBOOK EMMA ***".
_GUTENBERG = re.compile(
    r"^\*{3} ?(?P<edge>START|END) OF TH\w+ PROJECT GUTENBERG.*", re.IGNORECASE | re.MULTILINE
)


@dataclass(frozen=True, kw_only=True)
class FirstReleases(ThirdRelease):
    """The reader of 0.3, with each step that differed before it put back as it was."""

    version: int  # of the rules: 1 is 0.1's, which a run of 0.2 could ask for too
    encodings: dict[str, str]  # that version 1 inferred, each with the first file that had it
    uses_chardet: bool = False  # to apply version 1 with that detector, as 0.2 did and 0.1 did not
    is_field_typed: bool = False  # the user typed `data.text_field: text`, which is not stored
    listed_ns: int | None = field(default=None, repr=False)  # when 0.2 had listed the files
    skips_runs: bool = True  # leave out the folders of runs that lie among the text

    def cache_key(self, contents: Any, divisions: list[Division], settings: TextSettings) -> str:
        """Add these rules to the key, so that each variant has its own tokens in the cache."""
        return cache.key(super().cache_key(contents, divisions, settings), repr(self))

    def split(
        self, texts: dict[int, Division], settings: TextSettings, scratch: Path, has_tokens: bool
    ) -> Splits:
        """Split each source into train, val and test, leaving copies of held-out text in train."""
        spools = self.spool(texts, settings, scratch)  # the cleaned text, in temporary files
        return arrange(texts, spools, partial(_AlwaysCut, settings=settings))

    def check(self, corpus: Corpus) -> None:
        """Check nothing, since no overlap between the sets was refused then."""

    def encode_text(
        self, tokenizer: Tokenizer, pieces: Pieces, amount: Amount
    ) -> Iterator[tuple[Tokens, int]]:
        """Encode plain text. Release 0.1 did not count the bytes that decoding cannot restore."""
        on_lost_text = amount.lose if self.version > 1 else None
        return encode_stream(tokenizer, pieces, on_lost_text)

    def example_kind(self) -> ExampleKind:
        return _old_chats()

    def list_files(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        """List all of a source's files, even the by-products that 0.3 left out."""
        return locate(name, also_from, partial(listing.collect, skips_runs=self.skips_runs))

    def find(
        self, name: str, settings: TextSettings, also_from: Path | None, part: Part | None = None
    ) -> Source:
        """Find a source, without the files that were written after the run had listed them."""
        source = super().find(name, settings, also_from, part)
        listed_ns = self.listed_ns  # the time of that listing, or None to keep all files
        if not listed_ns:
            return source
        return source.with_only(lambda file: file.stat().st_mtime_ns <= listed_ns)

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        """Hold out the sources of `data.val_path`, and token files with `val` in their names.

        Unlike today, the name of a text file never put that file into a set.
        """
        sets_given_by_user: frozenset[Part] = frozenset(["val"] if settings.val_paths else [])
        divisions = []
        for number, source in enumerate(sources):
            token_files = self._token_files(source, settings.format_of(number))
            is_of_val_path = number >= len(settings.paths)  # the sources of `data.path` come first
            val_files = [file for file in token_files if _VALIDATION.search(file.name)]
            held_out_files: PartByFile = {}
            if not is_of_val_path and len(val_files) < len(token_files):  # some are left to train
                held_out_files = dict.fromkeys(val_files, "val")
            division = Division(
                source,
                held_out_files,
                given_parts=sets_given_by_user,  # no fraction is split off for them
                parts_from_settings=sets_given_by_user,  # its files for them go unused
                only_part="val" if is_of_val_path else None,  # the whole source is that set
                token_files=token_files,
            )
            divisions.append(division)
        return divisions

    def _token_files(self, source: Source, kind: Format) -> tuple[Path, ...]:
        """Return a source's files of tokens, or none if it is text. Version 1 read only text."""
        files = tuple(file for file in source.files if file.name != "meta.pkl")  # nanoGPT's
        holds_tokens = kind == "tokens" or (kind == "auto" and all(map(is_tokens, files)))
        if self.version == 1 or not holds_tokens:
            return ()
        bin_files = tuple(file for file in files if file.suffix.lower() == ".bin")
        return bin_files or files  # if there are .bin files, the others are ignored

    def inspect(
        self, path: Path, label: str, settings: TextSettings, kind: Format, note: Note
    ) -> FileFormat:
        """Find a file's encoding and format as 0.1 (version 1) or 0.2 did, or raise `NotText`."""
        # `trim` filters the lines. Choose it before `_old_settings` turns `strip_gutenberg` off.
        trim = _between_markers if settings.strip_gutenberg else _all_lines
        settings = self._old_settings(settings)
        if kind == "auto" and self.version > 1 and is_tokens(path):
            raise NotText(label, "a file of tokens")

        if kind == "parquet" or (kind == "auto" and formats.is_parquet(path)):
            kind = "parquet"
            encoding = ""  # a binary format has none
        elif self.version == 1:
            encoding = encoding_by_version_one(
                path, label, settings.encoding, note, self.encodings, self.uses_chardet
            )
        else:
            encoding = encoding_by_version_two(path, label, settings.encoding, note)
        if kind == "auto":
            with decoding.open_text(path, label, encoding) as file:
                kind = self._recognize(file, path, label, settings)

        # A file without records is split as one text. In version 1 only the file's suffix decided
        # whether it has records, whatever format the user had stated.
        if self.version == 1:
            has_records = formats.suffix_of(path) in formats.JSON or path.suffix == ".parquet"
        else:
            has_records = kind != "text"
        return _File(kind, encoding, settings, is_one_text=not has_records, trim=trim)

    def _old_settings(self, settings: TextSettings) -> TextSettings:
        """Return the settings under which today's code reads a file's rows by the old rules."""
        settings = replace(
            settings,
            reads_nested_text=False,
            strip_gutenberg=False,  # `_between_markers` does that instead
            is_field_typed=self.is_field_typed,
            example_forms=_CHAT_FORMS if self.version > 1 else (),  # the fields that mark a chat
        )
        # Release 0.1 knew no chats, so the add-on must not remark on rows that look like them.
        if self.version == 1 and seams.has_addon("chat"):
            settings = replace(settings, chats=False)  # type: ignore[call-arg]
        return settings

    def _recognize(self, file: TextIO, path: Path, label: str, settings: TextSettings) -> Format:
        """Return a text file's format: by its suffix in 0.1, and by its content too in 0.2."""
        suffix = formats.suffix_of(path)
        if suffix == ".json" and not self._begins_with_text(file, settings):
            raise NotText(label, "JSON without text records")
        if suffix in formats.JSON:
            return "jsonl"
        if self.version == 1:
            return "text"

        # Release 0.2 read a table or JSON lines as plain text if they lacked the text field.
        kind = formats.recognize(file, path, label, settings, note=lambda _: None)
        if kind == "csv":
            table, text_field = tables.find_table(decoding.head_of(file), settings)
            if text_field not in table.columns:
                return "text"
        if kind == "jsonl":
            first_record = json_parsing.first_json(file)
            if isinstance(first_record, dict) and not _has_text_or_chat(first_record, settings):
                return "text"
        return kind

    def _begins_with_text(self, file: TextIO, settings: TextSettings) -> bool:
        """Tell whether a JSON file's first record, if it has any, can be read as text or a chat."""
        try:  # `json_records` raises for bad JSON, and `text_of` for a record without text
            for place, record in islice(json_parsing.json_records(file, label=""), 1):
                if not isinstance(record, dict):  # only 0.2 took a bare string for a document
                    return isinstance(record, str) and self.version > 1
                if not settings.takes_as_example(record):  # it is no chat
                    records.text_of(place, record, settings.text_field)
        except UserError:
            return False
        return True


def _has_text_or_chat(record: dict[str, Any], settings: TextSettings) -> bool:
    return settings.text_field in record or settings.takes_as_example(record)


class _AlwaysCut(OldSplit):
    """A split that holds out the end of a text, whatever that end is like."""

    def mend_an_unlike_end(self, settings: TextSettings) -> None:
        """Keep the cut, and give no notice."""


def _all_lines(lines: Iterable[str], head: str, note: Note) -> Iterable[str]:
    """Keep every line. This is the `trim` of a run without `data.strip_gutenberg`."""
    return lines


@dataclass(frozen=True)
class _File(FileFormat):
    """A file that is read as 0.1 and 0.2 read it."""

    # Takes the lines as they were decoded, and the start of the text. It gives those to keep.
    trim: Callable[[Iterable[str], str, Note], Iterable[str]] = _all_lines

    def documents(self, path: Path, label: str, note: Note, select: Select | None) -> Pieces:
        """Yield the file's documents as today, but cut Gutenberg's boilerplate the old way.

        A document comes as pieces of text, with None after its last piece.
        """
        # Records are trimmed in `of_field`, and `_all_lines` means that nothing is to be trimmed.
        if self.kind not in ("text", "lines") or self.trim is _all_lines:
            yield from super().documents(path, label, note, select)
            return
        with decoding.open_text(path, label, self.encoding) as file:
            head = decoding.head_of(file)
            # Call `readline` until it returns "" at the end. A very long line comes in pieces.
            lines = iter(lambda: file.readline(BLOCK), "")
            yield from self.of_text(self.trim(lines, head, note), note)

    def rows(self, path: Path, label: str, note: Note) -> Records:
        """Yield the file's records as today, but those of a table by the old rules."""
        if self.kind not in ("csv", "tsv"):
            yield from super().rows(path, label, note)
            return
        with decoding.open_text(path, label, self.encoding) as file:
            delimiters = "\t" if self.kind == "tsv" else tables.DELIMITERS
            table, _ = tables.find_table(decoding.head_of(file), self.settings, delimiters)
            yield from _table_rows(file, label, table)

    def check_first_rows(self, rows: list[Any], label: str) -> None:
        """Check nothing, since the check of the first rows came with a later release."""

    def example_kind(self, label: str) -> ExampleKind:
        return _old_chats()

    def of_field(self, text: str, note: Note) -> Pieces:
        """Read a record's text as today, after cutting Gutenberg's boilerplate the old way."""
        kept_lines = self.trim(text.splitlines(keepends=True), text, note)
        return super().of_field("".join(kept_lines), note)


def _old_chats() -> ExampleKind:
    """Return 0.2's way of reading chats, or refuse the run if the add-on chat is deleted."""
    seams.require_addon("chat", "This run")
    from steadygpt.addons.legacy.chats import SecondReleaseChats

    return SecondReleaseChats()


def _table_rows(file: TextIO, label: str, table: tables.Table) -> Records:
    """Yield a table's rows by the old rules, which let more pass than today's.

    Quotation marks enclosed a cell, except in a tab-separated file that did not parse that way. A
    row with too few cells was padded with empty cells.
    """
    options: dict[str, Any] = {"delimiter": table.delimiter, "strict": True}
    if table.delimiter == "\t" and not tables.parses(file, options):
        options["quoting"] = csv.QUOTE_NONE

    # If the header has a space behind each delimiter, such spaces are no part of any cell.
    columns = table.columns
    header_line = _read_through_header(file, table)
    spaced_delimiters = header_line.count(f"{table.delimiter} ")
    header_delimiters = len(columns) - 1
    is_spaced = header_delimiters > 0 and spaced_delimiters >= header_delimiters

    try:
        for cells in csv.reader(json_parsing.lines_of(file), skipinitialspace=is_spaced, **options):
            is_blank = not "".join(cells).strip(json_parsing.BLANK)
            repeats_header = len(cells) > 1 and tables.is_header(cells, columns)
            if not is_blank and not repeats_header:
                filled_up = cells + [""] * len(columns)  # `zip` drops the cells that are left over
                yield label, dict(zip(columns, filled_up, strict=False))
    except csv.Error:  # the file did parse when the run began
        raise UserError(f"{label} is not as it was when the run began. Put it back.") from None


def _read_through_header(file: TextIO, table: tables.Table) -> str:
    """Read past any title and past the header, and return the header's line."""
    line = ""
    for line in json_parsing.lines_of(file):
        cells = next(csv.reader([line], delimiter=table.delimiter, skipinitialspace=True), [])
        columns_if_header = replace(table, header=cells).columns
        if columns_if_header == table.columns:
            break
    return line


def _between_markers(lines: Iterable[str], head: str, note: Note) -> Iterator[str]:
    """Yield the lines between Project Gutenberg's START and END, as `strip_gutenberg` did."""
    # `head` is the start of the text. Unless its first marker is a START, keep the opening lines.
    first_marker = _GUTENBERG.search(head)
    is_inside = first_marker is None or first_marker["edge"].upper() != "START"
    for line in lines:
        marker = _GUTENBERG.match(line)
        if marker:
            is_inside = marker["edge"].upper() == "START"
            note(gutenberg.DROPPED)
        elif is_inside:
            yield line
