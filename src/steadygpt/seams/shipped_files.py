"""Recognizing the files that the add-on `documents` opens: PDFs, web pages, archives and more.

This lies outside the add-on so that, if the add-on is deleted, such a file is refused and never
read as plain text. `start` is always the file's first bytes.
"""

import codecs
import re
import zipfile
from pathlib import Path

ADDON_NAME = "documents"

PDF = "PDF"
WORD = "Word"
EPUB = "EPUB"
OPEN_DOCUMENT = "OpenDocument"
RTF = "RTF"
HTML = "HTML"
WIKI_DUMP = "wiki dump"
MAILBOX = "mailbox"
MAIL = "mail"
ARCHIVE = "archive"
KINDS = (PDF, WORD, EPUB, OPEN_DOCUMENT, RTF, HTML, WIKI_DUMP, MAILBOX, MAIL, ARCHIVE)

ZIP_MAGIC = b"PK\x03\x04"
_OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # also of a new file with a password
_TAR_MAGIC = slice(257, 262)  # where "ustar" stands
_PDF_HEADER_BYTES = 1024  # within which a viewer looks for "%PDF-"

_WORD_SUFFIXES = (".doc", ".dot", ".docx", ".docm", ".dotx")
_ZIPS_BY_SUFFIX = {".epub": EPUB, ".odt": OPEN_DOCUMENT, ".odp": OPEN_DOCUMENT}
_ZIPS_BY_SUFFIX |= dict.fromkeys(_WORD_SUFFIXES, WORD)
_ZIPS_BY_MEMBER = {"word/document.xml": WORD, "META-INF/container.xml": EPUB}
_OPEN_DOCUMENT_TYPE = b"mimetypeapplication/vnd.oasis.opendocument.text"  # its first member

# What gzip, zstd or a second download adds to a name, as in "a.html (1).gz".
_ADDED_TO_NAME = re.compile(r"(?: ?\(\d+\)|\.gz|\.gzip|\.zstd?)+$")
# Like "a.zip", "a.tar.xz" or "a.tgz".
ARCHIVE_NAME = re.compile(r"\.(zip|tar(\.\w+)?|t[gx]z|tbz2?|tzst)( ?\(\d+\))?$", re.IGNORECASE)
# How a web page begins: any comments or declarations, and then a tag like <html>.
_PAGE_START = re.compile(
    r"\s*(?><!--.*?-->\s*|<[?!](?!doctype html)[^>]*>\s*)*+<(!doctype html|html|head|body)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
# How WikiExtractor opens an article: <doc id="12" url="..." title="Anarchism">
ARTICLE_START = re.compile(r'\s*<doc (?:id|url|title)=".*?"\s*>')
# The line before each mail of a mailbox: "From ann@example.org Mon Jun  1 09:00:00 2020".
MAIL_SEPARATOR = re.compile(r"From (?:-? ?|.{,200} \d\d?:\d\d.{,16} [-+]?\d{4}.{,30})\n")
HEADER_NAME = re.compile(r"([A-Za-z][\w.-]*):")  # like "Subject:"
_HEADERS_OF_PROGRAMS = {"message-id", "received", "mime-version", "return-path", "delivered-to"}


def kind_of(path: Path, start: bytes) -> str | None:
    """Name the kind of a file by its first bytes and its name. Return None for any other file."""
    suffix = Path(_ADDED_TO_NAME.sub("", path.name.lower())).suffix  # ".html" of "a.html (1).gz"
    is_named_pdf = suffix == ".pdf" and b"%PDF-" in start[:_PDF_HEADER_BYTES]
    if is_named_pdf or start.startswith(b"%PDF-"):
        return PDF
    if start.startswith(ZIP_MAGIC):
        return _kind_of_zip(path, suffix, start)
    if start.startswith(_OLD_OFFICE_MAGIC):  # old Excel and PowerPoint files begin alike
        return WORD if suffix in _WORD_SUFFIXES else None
    # Compression hides a tar's header, so the file's name decides.
    is_tar_in_xz_or_bzip2 = start.startswith((b"\xfd7zXZ", b"BZh")) and is_named_archive(path)
    # A text could have "ustar" at that place by chance, but would have no zero bytes.
    is_plain_tar = start[_TAR_MAGIC] == b"ustar" and b"\0" in start
    if is_tar_in_xz_or_bzip2 or is_plain_tar:
        return ARCHIVE
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{\\rtf"):
        return RTF
    return _kind_of_text(suffix, _as_text(start))


def is_named_archive(path: Path) -> bool:
    return bool(ARCHIVE_NAME.search(path.name))


def is_utf16(start: bytes) -> bool:
    return start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _kind_of_zip(path: Path, suffix: str, start: bytes) -> str | None:
    """Tell which document a zip file is, or that it is an archive of other files.

    Return None for any other zip file, like a checkpoint or a spreadsheet.
    """
    if suffix in _ZIPS_BY_SUFFIX:
        return _ZIPS_BY_SUFFIX[suffix]
    if _OPEN_DOCUMENT_TYPE in start[:100]:  # the format puts its MIME type at the very start
        return OPEN_DOCUMENT
    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):  # unpacking will report that
        names = set()
    for member, kind in _ZIPS_BY_MEMBER.items():  # a member that only one kind of document has
        if member in names:
            return kind
    is_other_office_file = "[Content_Types].xml" in names  # like Excel's or PowerPoint's
    return ARCHIVE if suffix in (".zip", "") and not is_other_office_file else None


def _as_text(start: bytes) -> str:
    """Decode a file's start well enough to find ASCII in it, with line feeds as its line ends."""
    text = start.decode("utf-16" if is_utf16(start) else "utf-8-sig", "replace")
    # UTF-16 without a byte order mark was just decoded as UTF-8, which leaves NULs between letters.
    return text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").lstrip()


def _kind_of_text(suffix: str, text: str) -> str | None:
    """Recognise a mailbox, a mail, a wiki dump or a web page by its decoded start."""
    # A mailbox begins with a line like "From ann@example.org DATE", and then a mail's header.
    separator = MAIL_SEPARATOR.match(text)
    if separator and HEADER_NAME.match(text, separator.end()):
        return MAILBOX
    # A .txt file that begins with a mail's headers may well go on with other mails or other text.
    if suffix in (".eml", ".emlx") or (suffix != ".txt" and _has_mail_headers(text)):
        return MAIL
    if ARTICLE_START.match(text):
        return WIKI_DUMP
    if suffix in (".html", ".htm", ".xhtml") or _PAGE_START.match(text):
        return HTML
    return None


def _has_mail_headers(text: str) -> bool:
    """Tell whether a text begins with headers that a mail program wrote, unlike a memo's."""
    if not HEADER_NAME.match(text):
        return False
    header_block = text.partition("\n\n")[0]  # an empty line ends the headers
    lines = header_block.lower().split("\n")
    names = {line.partition(":")[0] for line in lines}
    has_address = any("@" in line for line in lines)
    is_saved_page = "from: <saved by blink>" in lines  # as Chrome writes a page with its pictures
    has_sender = "from" in names and (has_address or is_saved_page)
    has_program_header = bool(names & _HEADERS_OF_PROGRAMS)  # like Message-ID
    return has_sender and has_program_header
