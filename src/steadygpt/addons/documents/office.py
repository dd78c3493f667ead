"""The text of Word, EPUB, OpenDocument and RTF files, through anydoc.

Its Markdown would put marks and backslashes into the text, so the text is taken from its tree of
blocks. `to_document` works on this machine alone.
"""

import codecs
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator

import anydoc
from lxml import etree

from steadygpt.addons.documents import epub, open_document, rtf, word, word97
from steadygpt.addons.documents.limits import PastLimit, damaged, locked, whole_bytes
from steadygpt.data.reading.decoding import NotText, clean_text
from steadygpt.seams.files import Documents, FileToOpen

_ENCRYPTED_PART = "EncryptedPackage".encode("utf-16-le")  # as a locked .docx names its content
_SOFT_HYPHEN = "\xad"  # shown only where a line breaks
# anydoc keeps text that a reader never sees. By its name for a format: what makes a copy without.
_AS_SHOWN: dict[str | None, Callable[[bytes], bytes | None]] = {
    "doc": word97.as_shown,
    "docx": word.as_shown,
    "epub": epub.as_shown,
    "rtf": rtf.as_shown,
    **dict.fromkeys(("odt", "odp", "ods"), open_document.as_shown),
}
# What those raise for a file that breaks its format. olefile's errors are OSErrors.
_FORMAT_ERRORS = (
    etree.XMLSyntaxError,
    struct.error,
    LookupError,
    ValueError,
    OSError,
    RecursionError,
)


def read(file: FileToOpen) -> Documents:
    """Yield the file as one document, which is a list with a single text block.

    The text has the file's paragraphs, and then its footnotes.
    """
    document = _parse(file)
    paragraphs = list(_paragraphs(document.blocks))
    for footnote in document.notes:
        paragraphs += _paragraphs(footnote.blocks)
    if not paragraphs:
        remedy = "If it holds scans, read them with OCR first"
        raise NotText(file.label, "a document that is scanned or empty", remedy)
    text = "\n\n".join(paragraphs) + "\n"
    yield [clean_text(text.replace(_SOFT_HYPHEN, ""))]


def _parse(file: FileToOpen) -> anydoc.Document:
    """Parse the file, or say why that cannot be done."""
    # An RTF may have a byte order mark or white space before the start that tells its format.
    content = whole_bytes(file).removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        # The original is always parsed first, since that checks the file and its limits.
        document = anydoc.to_document(content)
        amended = _as_shown(content, file.label)
        return anydoc.to_document(amended) if amended else document
    except anydoc.EncryptedError:
        raise locked(file.label) from None
    except (anydoc.ResourceLimitError, zipfile.LargeZipFile) as error:
        excess = f"is past a document's limit of unpacked size or nesting ({error})"
        raise PastLimit(file.label, excess, "Save it as plain text") from None
    except (anydoc.ConvertError, zipfile.BadZipFile, zlib.error):
        # A .docx with a password is no zip file, so anydoc reports it as broken, not as locked.
        if _ENCRYPTED_PART in content:
            raise locked(file.label) from None
        raise damaged(file.label) from None


def _as_shown(content: bytes, label: str) -> bytes | None:
    """Return a copy of a document that has only the text that is shown, or None if it needs none.

    A document is refused if there is no telling what it shows.
    """
    as_shown = _AS_SHOWN.get(anydoc.format_from_bytes(content))
    try:
        return as_shown(content) if as_shown else None
    except rtf.HiddenByStyleAlone:
        kind = "an RTF file with text that some programs hide and others show"
        raise NotText(label, kind, "Open it in LibreOffice and save it as .odt") from None
    except _FORMAT_ERRORS:
        raise damaged(label) from None


def _paragraphs(blocks: Iterable[anydoc.Block]) -> Iterator[str]:
    """Yield the text of each block that has any."""
    for block in blocks:
        text = _block_text(block)
        if text.strip():
            yield text.strip("\n").rstrip()


def _block_text(block: anydoc.Block) -> str:
    """Return a block's text. A list has a line for each item, and a table one for each row."""
    if block.content is not None:  # a paragraph or a heading
        return _inline_text(block.content)
    if block.list is not None:
        items = [_joined(item.blocks, "\n") for item in block.list.items]
        return "\n".join(filter(None, items))
    if block.table is not None:
        rows = [_row_text(row) for row in block.table.grid]
        return "\n".join(filter(str.strip, rows))
    if block.blocks is not None:  # a quotation
        return _joined(block.blocks, "\n\n")
    return block.text or ""  # code or a formula


def _row_text(row: list[anydoc.CellSlot]) -> str:
    """Join a row's cells with tabs. A slot has no cell where a merged cell covers it."""
    cells = [_joined(slot.cell.blocks, "\n") for slot in row if slot.cell]
    return "\t".join(cells).rstrip()


def _joined(blocks: list[anydoc.Block], separator: str) -> str:
    return separator.join(_paragraphs(blocks))


def _inline_text(inlines: list[anydoc.Inline]) -> str:
    """Join the runs of a paragraph, without pictures, the targets of links and footnotes' marks."""
    runs = []
    for inline in inlines:
        if inline.kind == "link":
            runs.append(_inline_text(inline.content or []))
        elif inline.kind == "line_break":
            runs.append("\n")
        else:
            runs.append(inline.text or "")
    return "".join(runs)
