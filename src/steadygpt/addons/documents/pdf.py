"""A PDF's text, page by page, through PDFium."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pypdfium2 as pdfium

from steadygpt.addons.documents.limits import damaged, locked, whole_bytes
from steadygpt.data.reading.decoding import NotText, open_unpacked
from steadygpt.seams.files import Documents, FileToOpen

_PAGES_AT_ONCE = 200
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)

# What a glyph comes out as when its font does not say which letter it is: a control character, one
# for private use, or the replacement character. Bullets and large brackets often do.
_UNKNOWN_GLYPHS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd\uffff]")
_MOST_UNKNOWN_SHARE = 0.25  # of a page's characters. Beyond it, the others are wrong as well
_LIGATURES_AND_HYPHENS = str.maketrans(
    {
        "\ufffe": "",  # PDFium's mark where it has joined a word that a line end had split
        "ﬀ": "ff",
        "ﬁ": "fi",
        "ﬂ": "fl",
        "ﬃ": "ffi",
        "ﬄ": "ffl",
    }
)


def read(file: FileToOpen) -> Documents:
    """Yield the PDF as a single document, which is an iterator over its pages' texts."""
    yield _text_of(file)


def _text_of(file: FileToOpen) -> Iterator[str]:
    """Yield the text of each page that has some. Refuse the file if none has."""
    has_text = False
    has_lost_pages = False
    for text in _pages(file):
        if text is None:  # the page is unreadable, while a blank page gives ""
            has_lost_pages = True
        elif text:
            has_text = True
            yield text + "\n"
    if not has_text:
        remedy = "If it is a scan, give it text with OCR, as ocrmypdf does"
        raise NotText(file.label, "a PDF that is scanned or has no readable text", remedy)
    if has_lost_pages:
        file.note("some pages have no readable text, like scans or pictures; the rest was read")


def _pages(file: FileToOpen) -> Iterator[str | None]:
    """Yield each page's text, or None for a page that shows something but gives no text."""
    # PDFium reads a plain file from the disk. One in gzip or zstd is unpacked into memory.
    with open_unpacked(file.path, file.label) as unpacked, file.path.open("rb") as stored:
        is_packed = unpacked.read(4) != stored.read(4)  # unpacking has changed its first bytes
    content = whole_bytes(file) if is_packed else file.path

    with _open(content, file.label) as document:
        page_count = len(document)
    # PDFium keeps parsed pages in memory until the file is closed, so reopen it for each batch.
    for first in range(0, page_count, _PAGES_AT_ONCE):
        with _open(content, file.label) as document:
            for number in range(first, min(first + _PAGES_AT_ONCE, page_count)):
                yield _page_text(document, number)


def _open(content: Path | bytes, label: str) -> "closing[pdfium.PdfDocument]":
    """Open a PDF, or say that it is locked or damaged."""
    try:
        return closing(pdfium.PdfDocument(content))
    except pdfium.PdfiumError as error:
        raise locked(label, "PDF") if error.err_code in _LOCKED else damaged(label, "PDF") from None


def _page_text(document: pdfium.PdfDocument, number: int) -> str | None:
    """Return a page's text, "" for a blank page, or None for a damaged, scanned or garbled one.

    A page is garbled if its fonts map too many glyphs to no letter. A few such are just dropped.
    """
    try:
        with closing(document[number]) as page:
            is_blank = not pdfium.raw.FPDFPage_CountObjects(page)
            text = page.get_textpage().get_text_range()
    except pdfium.PdfiumError:  # this page is damaged, and the others may still be sound
        return None
    text = text.replace("\r\n", "\n").translate(_LIGATURES_AND_HYPHENS).strip()
    readable, unknown_count = _UNKNOWN_GLYPHS.subn("", text)
    is_legible = bool(text) and unknown_count <= _MOST_UNKNOWN_SHARE * len(text)
    return readable if is_blank or is_legible else None
