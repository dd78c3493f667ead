"""How releases 0.1 and 0.2 read text."""

import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from steadygpt import seams
from steadygpt.addons.legacy import listing
from steadygpt.addons.legacy.split import OldSplit
from steadygpt.addons.legacy.third_release import ThirdRelease
from steadygpt.data import cache
from steadygpt.data.card import Amount
from steadygpt.data.corpus import Corpus
from steadygpt.data.reader import arrange
from steadygpt.data.reading import decoding, formats, gutenberg, records, tables
from steadygpt.data.reading.decoding import BLOCK, Note, NotText
from steadygpt.data.reading.documents import FileFormat, Pieces, Records, Select
from steadygpt.data.reading.pretokenized import is_tokens
from steadygpt.data.reading.sources import Source, locate
from steadygpt.data.settings import Format, Part, TextSettings
from steadygpt.data.splitting.division import Division, NamedParts
from steadygpt.data.splitting.split_source import Splits
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError
from steadygpt.seams.examples import ExampleKind

# For each version of the rules, how a run may have been read without its checkpoint saying so.
UNRECORDED: dict[int, list[dict[str, Any]]] = {
    1: [{}, {"uses_chardet": True}, {"skips_runs": False}],
    2: [{}, {"is_field_typed": True}],
}
_CHAT_FORMS = (("messages",), ("prompt", "completion"), ("instruction", "output"))
_CONTROL = re.compile("[\x00-\x07\x0e-\x19\x1c-\x1f]")
_NOT_TEXT = (b"%PDF-", b"{\\rtf", b"version https://git-lfs", b"GIF87a", b"GIF89a", b"\x89PNG")
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_VALIDATION = re.compile(r"(^|[\W_])val(id|idation)?[\W_\d]", re.IGNORECASE)
_GUTENBERG = re.compile(r"^\*{3} ?(START|END) OF TH\w+ PROJECT GUTENBERG.*", re.IGNORECASE | re.M)


@dataclass(frozen=True, kw_only=True)
class FirstReleases(ThirdRelease):
    version: int  # of the rules: 1 is 0.1's, which a run of 0.2 could ask for too
    encodings: dict[str, str]  # that version 1 inferred, each with the first file that had it
    uses_chardet: bool = False  # for version 1, as 0.2 did and 0.1 did not
    is_field_typed: bool = False  # which the settings do not show, if it was typed as `text`
    listed_ns: int | None = field(default=None, repr=False)  # when 0.2 had listed the files
    skips_runs: bool = True  # whose folders lie among the text

    def cache_key(self, contents: Any, divisions: list[Division], settings: TextSettings) -> str:
        return cache.key(super().cache_key(contents, divisions, settings), repr(self))

    def split(
        self, texts: dict[int, Division], settings: TextSettings, scratch: Path, has_tokens: bool
    ) -> Splits:
        """Training kept its copies of held-out text."""
        spools = self.spool(texts, settings, scratch)
        return arrange(texts, spools, partial(_AlwaysCut, settings=settings))

    def check(self, corpus: Corpus) -> None:
        """No overlap was refused."""

    def encode_text(
        self, tokenizer: Tokenizer, pieces: Pieces, amount: Amount
    ) -> Iterator[tuple[Tokens, int]]:
        return encode_stream(tokenizer, pieces, amount.lose if self.version > 1 else None)

    def example_kind(self) -> ExampleKind:
        return _old_chats()

    def list_files(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        return locate(name, also_from, partial(listing.collect, skips_runs=self.skips_runs))

    def find(self, name: str, settings: TextSettings, also_from: Path | None) -> Source:
        source, until = super().find(name, settings, also_from), self.listed_ns
        return source.with_only(lambda file: file.stat().st_mtime_ns <= until) if until else source

    def divide(self, sources: list[Source], settings: TextSettings) -> list[Division]:
        """The only name that gave a set was `val`, in a token file's."""
        elsewhere: frozenset[Part] = frozenset(["val"] if settings.val_paths else [])
        divisions = []
        for number, source in enumerate(sources):
            files = self._token_files(source, settings.format_of(number))
            is_validation = number >= len(settings.paths)
            named: NamedParts = {file: "val" for file in files if _VALIDATION.search(file.name)}
            if is_validation or len(named) == len(files):
                named = {}
            only: Part | None = "val" if is_validation else None
            divisions.append(Division(source, named, elsewhere, elsewhere, only, files))
        return divisions

    def _token_files(self, source: Source, kind: Format) -> tuple[Path, ...]:
        files = tuple(file for file in source.files if file.name != "meta.pkl")
        holds_tokens = kind == "tokens" or (kind == "auto" and all(map(is_tokens, files)))
        if self.version == 1 or not holds_tokens:
            return ()
        return tuple(file for file in files if file.suffix.lower() == ".bin") or files

    def inspect(
        self, path: Path, label: str, settings: TextSettings, kind: Format, note: Note
    ) -> FileFormat:
        trim = _between_markers if settings.strip_gutenberg else _whole
        settings = replace(
            settings,
            strip_gutenberg=False,
            is_field_typed=self.is_field_typed,
            example_forms=_CHAT_FORMS if self.version > 1 else (),
        )
        if self.version == 1 and seams.has_addon("chat"):  # which would note rows like chats
            settings = replace(settings, chats=False)  # type: ignore[call-arg]
        if kind == "auto" and self.version > 1 and is_tokens(path):
            raise NotText(label, "a file of tokens")
        if kind == "parquet" or (kind == "auto" and formats.is_parquet(path)):
            kind = "parquet"
            encoding = ""
        elif self.version == 1:
            encoding = self._first_encoding(path, label, settings.encoding, note)
        else:
            encoding = _second_encoding(path, label, settings.encoding, note)
        if kind == "auto":
            with decoding.open_text(path, label, encoding) as file:
                kind = self._format(file, path, label, settings)
        is_one_text = kind == "text"
        if self.version == 1:
            is_one_text = not (formats.suffix_of(path) in formats.JSON or path.suffix == ".parquet")
        return _File(kind, encoding, settings, is_one_text, trim)

    def _format(self, file: TextIO, path: Path, label: str, settings: TextSettings) -> Format:
        """Version 1 went by the suffix. Version 2 read records without the field as plain text."""
        suffix = formats.suffix_of(path)
        if suffix == ".json" and not self._begins_with_text(file, settings):
            raise NotText(label, "JSON without text records")
        if suffix in formats.JSON or self.version == 1:
            return "jsonl" if suffix in formats.JSON else "text"
        kind = formats.recognize(file, path, label, settings, lambda _: None)
        if kind == "csv":
            table, field = tables.find_table(decoding.head_of(file), settings)
            return kind if field in table.columns else "text"
        if kind == "jsonl" and isinstance(first := records.first_json(file), dict):
            has_text = settings.text_field in first or settings.takes_as_example(first)
            return kind if has_text else "text"
        return kind

    def _begins_with_text(self, file: TextIO, settings: TextSettings) -> bool:
        try:
            for place, record in islice(records.json_records(file, ""), 1):
                if not isinstance(record, dict):
                    return isinstance(record, str) and self.version > 1
                if not settings.takes_as_example(record):
                    records.text_of(place, record, settings.text_field)
        except UserError:
            return False
        return True

    def _first_encoding(self, path: Path, label: str, stated: str | None, note: Note) -> str:
        """The detector of 0.1 is gone, so a code page is chosen among those that the run noted."""
        head = decoding.sample_of(path, label, is_legacy=False)
        if self.uses_chardet:
            found = decoding.detect(head, label) or ""
            marked = found if found.startswith((*decoding.WIDE, "utf-8-sig")) else None
        else:
            marked = _marked_or_wide(head)
        stated = stated and re.sub("^utf-(16|32)$", r"\g<0>-le", codecs.lookup(stated).name)
        if head.startswith(_NOT_TEXT) or _is_binary(
            head.decode(marked or stated or "utf-8", "replace")
        ):
            raise NotText(label, "a binary file")
        if marked or (stated and head.isascii()):
            return marked or stated or ""
        if decoding.first_bad_byte(path, label, "utf-8", zeros=False) is None:
            return "utf-8"
        if stated:
            return stated
        sample = decoding.sample_of(path, label, is_legacy=True)
        guess = decoding.detect(sample, label) or "utf-8"
        lines = b"".join(line for line in sample.splitlines(True) if not line.isascii())
        if 4 * sum(byte > 127 for byte in lines) < len(lines) and not self.uses_chardet:
            guess = "cp1252"  # the one code page that 0.1 inferred for Latin letters

        def unlikeliness(name: str) -> tuple[bool, bool]:
            differs = sample.decode(name, "replace") != sample.decode(guess, "replace")
            return self.encodings[name] != label, differs

        for name in sorted(self.encodings, key=unlikeliness):
            if decoding.first_bad_byte(path, label, name, zeros=False) is None:
                note(f"read as {name}; if that is wrong, set data.encoding")
                return name
        return decoding.find_encoding(path, label, None, note)


class _AlwaysCut(OldSplit):
    def mend_an_unlike_end(self, settings: TextSettings) -> None:
        """The cut stayed."""


def _whole(lines: Iterable[str], head: str, note: Note) -> Iterable[str]:
    return lines


@dataclass(frozen=True)
class _File(FileFormat):
    # Takes the lines as they were decoded, and the start of the text. It gives those to keep.
    trim: Callable[[Iterable[str], str, Note], Iterable[str]] = _whole

    def documents(self, path: Path, label: str, note: Note, select: Select | None) -> Pieces:
        if self.kind not in ("text", "lines") or self.trim is _whole:
            yield from super().documents(path, label, note, select)
            return
        with decoding.open_text(path, label, self.encoding) as file:
            head = decoding.head_of(file)
            lines = iter(lambda: file.readline(BLOCK), "")
            yield from self.of_text(self.trim(lines, head, note), note)

    def rows(self, path: Path, label: str, note: Note) -> Records:
        if self.kind not in ("csv", "tsv"):
            yield from super().rows(path, label, note)
            return
        with decoding.open_text(path, label, self.encoding) as file:
            delimiters = "\t" if self.kind == "tsv" else tables.DELIMITERS
            table, _ = tables.find_table(decoding.head_of(file), self.settings, delimiters)
            yield from _table_rows(file, label, table)

    def check_first_rows(self, rows: list[Any], label: str) -> None:
        """There was no such check."""

    def example_kind(self, label: str) -> ExampleKind:
        return _old_chats()

    def of_field(self, text: str, note: Note) -> Pieces:
        return super().of_field("".join(self.trim(text.splitlines(True), text, note)), note)


def _old_chats() -> ExampleKind:
    seams.require_addon("chat", "This run")
    from steadygpt.addons.legacy.chats import SecondReleaseChats

    return SecondReleaseChats()


def _table_rows(file: TextIO, label: str, table: tables.Table) -> Records:
    """Bare quotation marks were taken to enclose cells, and a row that broke off was filled up."""
    options: dict[str, Any] = {"delimiter": table.delimiter, "strict": True}
    if table.delimiter == "\t" and not tables.parses(file, options):
        options["quoting"] = csv.QUOTE_NONE
    columns = table.columns
    line = ""
    for line in records.lines_of(file):  # any title, and the header
        cells = next(csv.reader([line], delimiter=table.delimiter, skipinitialspace=True), [])
        if replace(table, header=cells).columns == columns:
            break
    is_spaced = line.count(f"{table.delimiter} ") >= len(columns) - 1 > 0
    try:
        for row in csv.reader(records.lines_of(file), skipinitialspace=is_spaced, **options):
            is_header = len(row) > 1 and tables.is_header(row, columns)
            if "".join(row).strip(records.BLANK) and not is_header:
                yield label, dict(zip(columns, row + [""] * len(columns), strict=False))
    except csv.Error:
        raise UserError(f"{label} is not as it was when the run began. Put it back.") from None


def _marked_or_wide(head: bytes) -> str | None:
    """By a byte order mark, or else the wide encoding that gives the most plain characters."""
    for name in (*_WIDE, "utf-8"):
        if head.startswith("\ufeff".encode(name)):
            return name
    plain: dict[str, int] = {}
    for name in _WIDE if b"\0" in head else ():
        with suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(name)().decode(head)
            count = sum(char.isascii() or char in "。、，" for char in text)
            if count > len(text) / 100 and not _is_binary(text):
                plain[name] = count
    return max(plain, key=plain.__getitem__, default=None)


def _is_binary(text: str) -> bool:
    return len(_CONTROL.findall(text)) > max(2, len(text) / 100)


def _second_encoding(path: Path, label: str, stated: str | None, note: Note) -> str:
    """Version 2 took some damaged UTF-8, which is refused today, for the detector's code page."""
    try:
        return decoding.find_encoding(path, label, stated, note)
    except NotText:
        raise
    except UserError:
        guess = decoding.detect(decoding.sample_of(path, label, is_legacy=True), label)
        return decoding.find_encoding(path, label, guess, note)


def _between_markers(lines: Iterable[str], head: str, note: Note) -> Iterator[str]:
    """What `strip_gutenberg` kept."""
    first = _GUTENBERG.search(head)
    is_inside = not (first and first[1].upper() == "START")
    for line in lines:
        if marker := _GUTENBERG.match(line):
            is_inside = marker[1].upper() == "START"
            note(gutenberg.DROPPED)
        elif is_inside:
            yield line
