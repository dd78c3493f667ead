"""The text of PDFs, Word files, e-books, web pages and mail, and zip and tar files as folders."""

import importlib
from pathlib import Path

from steadygpt.seams import shipped_files as kinds
from steadygpt.seams.addon import Addon
from steadygpt.seams.files import Opener, OpensArchives, OpensFiles, SkippedMembers

# For each kind of file: the module here whose `read` gives its text, and the libraries behind it.
_READERS = {
    kinds.PDF: ("pdf", ("pypdfium2",)),
    kinds.WORD: ("office", ("firecrawl-anydoc", "lxml", "olefile")),
    kinds.EPUB: ("office", ("cssselect2", "firecrawl-anydoc", "lxml", "tinycss2")),
    kinds.OPEN_DOCUMENT: ("office", ("firecrawl-anydoc", "lxml")),
    kinds.RTF: ("office", ("firecrawl-anydoc",)),
    kinds.HTML: ("web_pages", ("cssselect2", "lxml", "tinycss2")),
    kinds.WIKI_DUMP: ("wiki", ()),
    kinds.MAILBOX: ("mail", ("chardet", "cssselect2", "lxml", "tinycss2")),
    kinds.MAIL: ("mail", ("chardet", "cssselect2", "lxml", "tinycss2")),
}
_STREAMED_KINDS = (kinds.MAILBOX, kinds.WIKI_DUMP)  # the file's start can be read without the rest


class Documents(Addon, OpensFiles, OpensArchives):
    def opener(self, path: Path, start: bytes) -> Opener | None:
        """Return the reader for this kind of file, if there is one, and import its library."""
        kind = kinds.kind_of(path, start)
        if kind is None or kind not in _READERS:
            return None
        module, libraries = _READERS[kind]
        read = importlib.import_module(f"{__name__}.{module}").read
        return Opener(kind, read, libraries, reads_in_order=kind in _STREAMED_KINDS)

    def has_archive_name(self, path: Path) -> bool:
        return kinds.is_named_archive(path)

    def is_archive(self, path: Path, start: bytes) -> bool:
        """Tell whether a file with these first bytes is an archive to read as a folder."""
        return kinds.kind_of(path, start) == kinds.ARCHIVE

    def unpack(self, archive: Path, label: str, folder: Path) -> SkippedMembers:
        from steadygpt.addons.documents.archives import unpack

        return unpack(archive, label, folder)


ADDON = Documents()
