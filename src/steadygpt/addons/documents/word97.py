"""Removing from a .doc its hidden text and its tracked deletions.

olefile opens the container. No library tells which characters are hidden, so that is read here, by
Microsoft's specification [MS-DOC], whose names the comments give. Each hidden character is then
overwritten in place by one that anydoc skips, so all of the file's offsets stay right.

A *position* counts characters from the text's start. An *offset* counts bytes in the main stream.
*Formatting* is a list of properties (a grpprl), each a two-byte code (a sprm) and its value.
"""

import io
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import olefile

_MAIN_STREAM = "WordDocument"
_PAGE_BYTES = 512

# Offsets in the main stream's header (the FIB). Most give where a table lies in the table stream.
_FLAGS = 0x0A
_USES_TABLE_1 = 0x0200  # among the flags
_TEXT_BOUNDS = 0x18
_CHARACTER_COUNTS = 0x4C  # of the body, footnotes, headers, macros and comments
_STYLE_SHEET = 0xA2
_FOOTNOTE_MARKS = 0xAA
_FOOTNOTE_TEXTS = 0xB2
_CHARACTER_PAGES = 0xFA
_PARAGRAPH_PAGES = 0x102
_PIECE_TABLE = 0x1A2
_ENDNOTE_MARKS = 0x20A
_ENDNOTE_TEXTS = 0x212

# The codes of properties.
_DELETED = 0x0800  # sprmCFRMarkDel
_HIDDEN = 0x083C  # sprmCFVanish
_CHARACTER_STYLE = 0x4A30  # sprmCIstd
_PARAGRAPH_STYLE = 0x4600  # sprmPIstd
_TABLE_ROW = 0xD608  # sprmTDefTable, whose value's length takes two bytes
_CODES_BY_SHORT_CODE = {0x41: _DELETED, 0x5C: _HIDDEN}  # a piece may name one in seven bits
_VALUE_BYTES = (1, 1, 2, 4, 2, 2, None, 3)  # by a code's top three bits. None: the value says
# Besides 0 for off and 1 for on, a property may be relative to the style.
_AS_STYLE = 0x80
_UNLIKE_STYLE = 0x81

_OPTIONAL_HYPHEN = 0x1F  # which anydoc skips
# The ends of cells, sections, paragraphs and columns, and the three marks of a field. They stay.
_STRUCTURE_MARKS = (0x07, 0x0C, 0x0D, 0x0E, 0x13, 0x14, 0x15)

Formatting = dict[int, int]  # each property's value, by its code


class _Span(NamedTuple):
    """Characters that follow each other both in the text and in the stream."""

    position: int
    length: int  # in characters
    offset: int
    char_bytes: int  # 1 or 2
    formatting: Formatting

    @property
    def end_offset(self) -> int:
        return self.offset + self.length * self.char_bytes

    def part(self, offset: int, end_offset: int) -> "_Span":
        """Return the characters between two offsets."""
        position = self.position + (offset - self.offset) // self.char_bytes
        length = (end_offset - offset) // self.char_bytes
        return self._replace(position=position, length=length, offset=offset)


class _Style(NamedTuple):
    """A paragraph's or a character's style."""

    parent: int  # the number of the style that it is based on
    formatting: Formatting


class _Runs:
    """The formatting of each stretch of the main stream, either by characters or by paragraphs."""

    def __init__(self, formatting_by_offset: dict[int, Formatting]) -> None:
        self.by_offset = formatting_by_offset  # where one run ends and the next begins
        self._offsets = sorted(formatting_by_offset)

    def at(self, offset: int) -> Formatting:
        index = bisect_right(self._offsets, offset) - 1
        return self.by_offset[self._offsets[index]] if index >= 0 else {}

    def bounds_in(self, span: _Span) -> list[int]:
        """List the offsets inside a span at which a run begins or ends."""
        first = bisect_right(self._offsets, span.offset)
        return self._offsets[first : bisect_left(self._offsets, span.end_offset)]


def as_shown(content: bytes) -> bytes | None:
    """Return a copy of a .doc without hidden or deleted text, or None if it has none."""
    copy = io.BytesIO(content)
    container = olefile.OleFileIO(copy, write_mode=True)
    main = bytearray(container.openstream(_MAIN_STREAM).read())
    names = ["1Table", "0Table"] if _number(main, _FLAGS) & _USES_TABLE_1 else ["0Table", "1Table"]
    tables = [container.openstream(name).read() for name in names if container.exists(name)]
    document = _Document(bytes(main), tables[0] if tables else b"")

    pieces = document.pieces()
    is_hidden = document.hidden_characters(pieces)
    if not is_hidden.any():
        return None
    for piece in pieces:
        characters = np.frombuffer(main, f"<u{piece.char_bytes}", piece.length, piece.offset)
        is_text = ~np.isin(characters, _STRUCTURE_MARKS)
        is_hidden_here = is_hidden[piece.position : piece.position + piece.length]
        characters[is_hidden_here & is_text] = _OPTIONAL_HYPHEN  # writes into `main`
    container.write_stream(_MAIN_STREAM, bytes(main))
    return copy.getvalue()


class _Document:
    """The tables of a .doc that say where its text lies and how it is formatted."""

    def __init__(self, main: bytes, table_stream: bytes) -> None:
        self._main = main
        self._table_stream = table_stream
        self._styles = self._read_styles()

    def pieces(self) -> list[_Span]:
        """List the pieces of which the text consists, in its order (the Clx)."""
        table = self._table(_PIECE_TABLE)
        if not table:
            start, end = struct.unpack_from("<2I", self._main, _TEXT_BOUNDS)
            return [_Span(0, end - start, start, 1, {})]
        # First comes the formatting that a quick save has given to whole pieces.
        formattings = []
        while table[0] == 1:
            formattings.append(_formatting(_counted(table, 1)))
            table = table[3 + _number(table, 1) :]
        positions, entries = _positions_and_entries(table[5:], entry_bytes=8)
        pieces = []
        for (start, end), entry in zip(pairwise(positions), entries, strict=True):
            offset, modifier = struct.unpack_from("<IH", entry, 2)
            is_narrow, offset = divmod(offset, 2**30)  # a narrow piece states twice its offset
            formatting = _formatting_of_piece(modifier, formattings)
            if is_narrow:
                pieces.append(_Span(start, end - start, offset // 2, 1, formatting))
            else:
                pieces.append(_Span(start, end - start, offset, 2, formatting))
        if any(piece.length < 0 or piece.end_offset > len(self._main) for piece in pieces):
            raise ValueError("a piece of the text lies outside the file")
        return pieces

    def hidden_characters(self, pieces: list[_Span]) -> np.ndarray:
        """Return for each position in the text whether its character is hidden or deleted."""
        character_runs = self._read_runs(_CHARACTER_PAGES)
        paragraph_runs = self._read_runs(_PARAGRAPH_PAGES)
        is_hidden = np.zeros(max(piece.position + piece.length for piece in pieces), bool)
        # A paragraph's style is stored with its last character, so go through the text backwards.
        paragraph_style = 0
        for piece in reversed(pieces):
            inner_bounds = character_runs.bounds_in(piece) + paragraph_runs.bounds_in(piece)
            bounds = sorted({piece.offset, *inner_bounds, piece.end_offset})
            for offset, end_offset in reversed(list(pairwise(bounds))):
                if end_offset in paragraph_runs.by_offset:
                    paragraph = paragraph_runs.at(offset) | piece.formatting
                    paragraph_style = paragraph.get(_PARAGRAPH_STYLE, 0)
                if self._hides(character_runs.at(offset) | piece.formatting, paragraph_style):
                    span = piece.part(offset, end_offset)
                    is_hidden[span.position : span.position + span.length] = True
        for mark, start, end in self._notes():
            if is_hidden[mark]:
                is_hidden[start:end] = True
        return is_hidden

    def _hides(self, formatting: Formatting, paragraph_style: int) -> bool:
        """Tell whether characters with this formatting are hidden or deleted."""
        is_hidden = False
        character_style = formatting.get(_CHARACTER_STYLE)
        for style in self._lineage(paragraph_style) + self._lineage(character_style):
            is_hidden = _is_on(style.formatting.get(_HIDDEN), is_hidden)
        return _is_on(formatting.get(_HIDDEN), is_hidden) or _is_on(formatting.get(_DELETED), False)

    def _lineage(self, number: int | None) -> list[_Style]:
        """List a style and those that it is based on, the most basic first."""
        lineage: dict[int, _Style] = {}
        while number in self._styles and number not in lineage:
            lineage[number] = self._styles[number]
            number = lineage[number].parent
        return list(reversed(lineage.values()))

    def _notes(self) -> Iterator[tuple[int, int, int]]:
        """Yield the positions of each footnote's or endnote's mark, start and end."""
        counts = struct.unpack_from("<5I", self._main, _CHARACTER_COUNTS)
        footnotes = (_FOOTNOTE_MARKS, _FOOTNOTE_TEXTS, counts[0])  # their texts follow the body
        endnotes = (_ENDNOTE_MARKS, _ENDNOTE_TEXTS, sum(counts))
        for marks_table, texts_table, first_position in (footnotes, endnotes):
            marks, _ = _positions_and_entries(self._table(marks_table), entry_bytes=2)
            bounds, _ = _positions_and_entries(self._table(texts_table), entry_bytes=0)
            for mark, (start, end) in zip(marks[:-1], pairwise(bounds), strict=False):
                yield mark, first_position + start, first_position + end

    def _table(self, header_offset: int) -> bytes:
        """Return the table whose place and size the header has at this offset."""
        start, size_bytes = struct.unpack_from("<2I", self._main, header_offset)
        return self._table_stream[start : start + size_bytes]

    def _read_runs(self, header_offset: int) -> _Runs:
        """Read the pages that format characters, or those that format paragraphs (the FKPs)."""
        is_paragraphs = header_offset == _PARAGRAPH_PAGES
        entry_bytes = 13 if is_paragraphs else 1
        formatting_by_offset: dict[int, Formatting] = {}
        _, page_numbers = _positions_and_entries(self._table(header_offset), entry_bytes=4)
        for page_number in page_numbers:
            page_start = int.from_bytes(page_number, "little") % 2**22 * _PAGE_BYTES
            page = self._main[page_start : page_start + _PAGE_BYTES]
            run_count = page[-1]
            index = page[: 4 + run_count * (4 + entry_bytes)]
            bounds, entries = _positions_and_entries(index, entry_bytes)
            for (start, end), entry in zip(pairwise(bounds), entries, strict=True):
                # An entry begins with half the place of the run's formatting, or 0 if it has none.
                formatting = _formatting_in_page(page, 2 * entry[0], is_paragraphs)
                formatting_by_offset[start] = formatting
                formatting_by_offset.setdefault(end, {})
        return _Runs(formatting_by_offset)

    def _read_styles(self) -> dict[int, _Style]:
        """Read the styles of paragraphs and of characters, by their numbers (the STSH)."""
        sheet = self._table(_STYLE_SHEET)
        if not sheet:
            return {}
        header_bytes, style_count, fixed_bytes = struct.unpack_from("<3H", sheet)
        styles = {}
        place = 2 + header_bytes
        for number in range(style_count):
            record = _counted(sheet, place)
            place += 2 + len(record)
            if record:
                styles[number] = _parsed_style(record, fixed_bytes)
        return styles


def _parsed_style(record: bytes, fixed_bytes: int) -> _Style:
    """Parse a style (an STD): a part of fixed size, a name, and then lists of formatting."""
    parent, kind = divmod(_number(record, 2), 16)
    if kind not in (1, 2):  # neither a paragraph's style nor a character's
        return _Style(parent, {})
    name_chars = _number(record, fixed_bytes)
    place = fixed_bytes + 2 + 2 * name_chars + 2  # its length, UTF-16, and a closing zero
    if kind == 1:  # skip the paragraph's own formatting, which is padded to an even size
        place += 2 + _number(record, place)
        place += place % 2
    return _Style(parent, _formatting(_counted(record, place)))


def _formatting_in_page(page: bytes, place: int, is_paragraph: bool) -> Formatting:
    """Read a run's formatting from its page. Of a paragraph's, read only its style."""
    if place == 0:
        return {}
    if not is_paragraph:
        return _formatting(page[place + 1 : place + 1 + page[place]])  # after its length
    length_bytes = 1 if page[place] else 2  # a long length begins with a zero
    return {_PARAGRAPH_STYLE: _number(page, place + length_bytes)}


def _formatting_of_piece(modifier: int, formattings: list[Formatting]) -> Formatting:
    """Decode a piece's modifier (a Prm): either an index into `formattings`, or one property."""
    rest, is_index = divmod(modifier, 2)
    if is_index:
        return formattings[rest]
    value, short_code = divmod(rest, 2**7)
    code = _CODES_BY_SHORT_CODE.get(short_code)
    return {code: value} if code else {}


def _formatting(properties: bytes) -> Formatting:
    """Parse a list of properties. Of two with the same code, the later one holds."""
    formatting = {}
    place = 0
    while place + 2 < len(properties):
        code = _number(properties, place)
        place += 2
        value_bytes = _VALUE_BYTES[code >> 13]
        if code == _TABLE_ROW:
            value_bytes = 1 + _number(properties, place)
        elif value_bytes is None:
            value_bytes = 1 + properties[place]
        formatting[code] = int.from_bytes(properties[place : place + value_bytes], "little")
        place += value_bytes
    return formatting


def _is_on(value: int | None, is_on_in_style: bool) -> bool:
    """Tell whether a property is on, given its stated value, if any, and that of the style."""
    if value is None or value == _AS_STYLE:
        return is_on_in_style
    if value == _UNLIKE_STYLE:
        return not is_on_in_style
    return value == 1


def _positions_and_entries(table: bytes, entry_bytes: int) -> tuple[tuple[int, ...], list[bytes]]:
    """Split a table (a PLC) into its n + 1 positions or offsets, and the n entries after them."""
    if not table:
        return (), []
    count = (len(table) - 4) // (4 + entry_bytes)
    positions = struct.unpack_from(f"<{count + 1}I", table)
    entries = table[4 * (count + 1) :]
    return positions, [entries[n * entry_bytes : (n + 1) * entry_bytes] for n in range(count)]


def _counted(data: bytes, place: int) -> bytes:
    """Return the bytes whose number stands before them, at `place`."""
    return data[place + 2 : place + 2 + _number(data, place)]


def _number(data: bytes | bytearray, place: int) -> int:
    """Read a number of two bytes. Past the end, it is 0."""
    return int.from_bytes(data[place : place + 2], "little")
