"""How releases 0.1 and 0.2 read text."""

import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from steadygpt.addons.chat.chat_examples import Encoded, Example, scored
from steadygpt.addons.chat.chat_rows import parsed, text_of
from steadygpt.addons.chat.chat_template import marked_pieces, render
from steadygpt.addons.chat.chat_windows import Cuts, bounds_in, windows_of
from steadygpt.addons.chat.chats import Chat, Message
from steadygpt.addons.legacy import listing
from steadygpt.addons.legacy.split import OldSplit
from steadygpt.addons.legacy.third_release import ThirdRelease
from steadygpt.data import cache
from steadygpt.data.card import Amount
from steadygpt.data.corpus import Corpus
from steadygpt.data.reader import arrange
from steadygpt.data.reading import decoding, formats, gutenberg, records, tables
from steadygpt.data.reading.decoding import BLOCK, Note, NotText
from steadygpt.data.reading.documents import FileFormat, Pieces, Select, without_surrogates
from steadygpt.data.reading.pretokenized import is_tokens
from steadygpt.data.reading.sources import Source, locate
from steadygpt.data.settings import Format, Part, TextSettings
from steadygpt.data.splitting.division import Division, NamedParts
from steadygpt.data.splitting.hashing import Indices
from steadygpt.data.splitting.split_source import Splits
from steadygpt.data.tokens.streaming import encode_stream
from steadygpt.data.tokens.token_file import TokenChain
from steadygpt.data.tokens.tokenizer import Tokenizer, Tokens
from steadygpt.errors import UserError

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

    def chat_overlap(self, splits: Splits) -> None:
        """Their tool calls were not checked, so their answers are not compared."""

    def encode_text(
        self, tokenizer: Tokenizer, pieces: Pieces, amount: Amount
    ) -> Iterator[tuple[Tokens, int]]:
        return encode_stream(tokenizer, pieces, amount.lose if self.version > 1 else None)

    def examples_in(self, mask: TokenChain, length: int) -> tuple[Indices, Cuts]:
        """An answer that did not fit a window was cut."""
        start, kind, answer_starts, answer_ends = bounds_in(mask)
        size = np.diff(start, append=len(mask))
        ends = np.concatenate([[0], answer_ends])
        needed = ends[np.searchsorted(ends, start + size, "right") - 1] - start
        first = np.append(answer_starts, len(mask))[np.searchsorted(answer_starts, start)] - start
        fitting = np.where(first < length, np.minimum(needed, length), 0)
        return windows_of(start, kind, size, needed, fitting, length)

    def encode_chats(
        self, settings: TextSettings, tokenizer: Tokenizer, chats: list[Chat]
    ) -> list[list[Encoded]]:
        examples = [_old_example(tokenizer, chat) for chat in chats]
        encoded = tokenizer.encode_with_offsets([each.text for each in examples])
        return [
            [scored(*tokens, each.spans)] for tokens, each in zip(encoded, examples, strict=True)
        ]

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
        chats = False if self.version == 1 else settings.chats
        settings = replace(
            settings,
            strip_gutenberg=False,
            chats=chats,
            is_field_typed=self.is_field_typed,
            chat_forms=_CHAT_FORMS,
        )
        if kind == "auto" and self.version > 1 and is_tokens(path):
            raise NotText(label, "a file of tokens")
        if kind == "parquet" or (kind == "auto" and records.is_parquet(path)):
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
        if kind == "jsonl" and isinstance(first := formats.first_json(file), dict):
            has_text = settings.text_field in first or settings.takes_as_chat(first)
            return kind if has_text else "text"
        return kind

    def _begins_with_text(self, file: TextIO, settings: TextSettings) -> bool:
        try:
            for place, record in islice(records.json_records(file, ""), 1):
                if not isinstance(record, dict):
                    return isinstance(record, str) and self.version > 1
                if not settings.takes_as_chat(record):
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

    def rows(self, path: Path, label: str, note: Note) -> records.Records:
        if self.kind not in ("csv", "tsv"):
            yield from super().rows(path, label, note)
            return
        with decoding.open_text(path, label, self.encoding) as file:
            delimiters = "\t" if self.kind == "tsv" else tables.DELIMITERS
            table, _ = tables.find_table(decoding.head_of(file), self.settings, delimiters)
            yield from _table_rows(file, label, table)

    def check_first_rows(self, rows: list[Any], label: str) -> None:
        """There was no such check."""

    def chat(self, place: str, record: dict[str, Any]) -> Chat:
        return _old_chat(place, record)

    def text(self, place: str, record: Any, field: str, note: Note) -> str:
        text = without_surrogates(records.text_of(place, record, field), note)
        return "".join(self.trim(text.splitlines(True), text, note))


def _table_rows(file: TextIO, label: str, table: tables.Table) -> records.Records:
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


def _old_chat(place: str, record: dict[str, Any]) -> Chat:
    """0.2 took these fields and no others. Its run has shown that they are well formed."""
    row = {name.lower(): value for name, value in record.items()}

    def listed(value: Any) -> Any:
        return parsed(value) if isinstance(value, str) and value.lstrip()[:1] == "[" else value

    def said(role: str, content: Any) -> Message:
        return {"role": role, "content": text_of(content, place)}

    def messages(name: str, role: str = "") -> list[Message]:
        value = listed(row[name])
        has_roles = isinstance(value, list) and any(
            isinstance(m, dict) and "role" in m for m in value
        )
        if role and not (has_roles or isinstance(row[name], list)):
            return [said(role, row[name])]
        stated = [{key: item for key, item in each.items() if item is not None} for each in value]
        return [
            each | said(str(each["role"]).strip().lower(), each.get("content")) for each in stated
        ]

    try:
        if row.get("messages"):
            prompt = []
            rest = messages("messages")
        elif "prompt" in row and "completion" in row:
            prompt, rest = messages("prompt", "user"), messages("completion", "assistant")
        else:
            parts = (text_of(each, place) for each in (row["instruction"], row.get("input")))
            prompt = [said("user", "\n\n".join(part for part in parts if part.strip()))]
            rest = messages("output", "assistant")
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{place} is not as it was when the run began. Put it back.") from None
    if row.get("system") and all(each["role"] != "system" for each in prompt + rest):
        prompt = [said("system", str(row["system"])), *prompt]
    return Chat(place, prompt + rest, len(prompt), listed(row.get("tools")) or None)


def _old_example(tokenizer: Tokenizer, chat: Chat) -> Example:
    more = {"tools": chat.tools, "day": tokenizer.conventions.chat_date}
    pieces = marked_pieces(tokenizer, chat.messages, add_generation_prompt=False, **more)
    text, bounds = "".join(pieces), list(accumulate(map(len, pieces)))
    if len(pieces) > 1:
        return Example(
            text, list(zip(bounds[::2], bounds[1::2], strict=False))[-len(chat.answers) :]
        )
    spans: list[tuple[int, int]] = []
    for number in chat.answers:
        before = render(tokenizer, chat.messages[:number], **more)
        through = render(tokenizer, chat.messages[: number + 1], False, **more)
        start, end = len(before), len(through)
        if not text.startswith(before):
            answer = chat.messages[number]["content"].strip()
            start = text.find(answer, spans[-1][1] if spans else 0)
        if not text.startswith(through):
            ends = [*tokenizer.conventions.end_tokens, tokenizer.end_of_text]
            names = "|".join(re.escape(tokenizer.decode([token])) for token in ends)
            found = re.compile(rf"(?:{names})\s*").search(text, max(0, start))
            end = found.end() if found else -1
        spans.append((start, end))
    return Example(text, spans)
