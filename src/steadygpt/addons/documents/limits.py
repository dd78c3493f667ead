"""How large and how deep a document or an archive may be, and the refusals of those that fail."""

from steadygpt.data.reading.decoding import NotText, open_unpacked
from steadygpt.errors import UserError
from steadygpt.seams.files import FileToOpen
from steadygpt.support import display

MOST_DOCUMENT_BYTES = 256 * 10**6  # of what is read into memory whole: a document, or one mail
MOST_UNPACKED_DOCUMENT_BYTES = 512 * 2**20  # the limit that anydoc sets for what it unpacks
MOST_HTML_LEVELS = 5000  # old pages leave thousands of tags open

# An archive, with those inside it, may unpack to a multiple of its own size. Text packs about
# four times, and logs up to fifty. A small archive may always unpack to the least size.
MOST_ARCHIVE_GROWTH = 100
ARCHIVE_BYTES_ALWAYS_ALLOWED = 256 * 10**6
MOST_ARCHIVE_BYTES = 200 * 10**9
MOST_NESTED_ARCHIVES = 3
MOST_FOLDER_LEVELS = 100


class PastLimit(UserError):
    """A file that is too large or too deep. It may be sound, so a folder does not just skip it."""

    def __init__(self, label: str, excess: str, remedy: str) -> None:
        super().__init__(f"{label} {excess}. {remedy}, or leave it out with data.exclude.")


def damaged(label: str, what: str = "document") -> NotText:
    """Return the refusal of a broken file. Among a folder's files, it is skipped."""
    return NotText(label, f"a damaged or incomplete {what}", "Fetch or save it again")


def locked(label: str, what: str = "document") -> NotText:
    """Return the refusal of an encrypted file. Among a folder's files, it is skipped."""
    return NotText(label, f"a locked {what}", "Save a copy without its password or protection")


def whole_bytes(file: FileToOpen) -> bytes:
    """Read a whole document into memory, unpacked, or refuse one that is past the limit."""
    with open_unpacked(file.path, file.label) as opened:
        content = opened.read(MOST_DOCUMENT_BYTES + 1)
    if len(content) > MOST_DOCUMENT_BYTES:
        excess = f"is larger than a document's limit of {display.size(MOST_DOCUMENT_BYTES)}"
        raise PastLimit(file.label, excess, "Save it as plain text")
    return content
