"""Noticing that the texts in a file's records hold markup or garbled characters.

The text is never altered, since only the user knows whether it is meant so.
"""

import re
from contextlib import suppress

from steadygpt.data.reading.decoding import Note
from steadygpt.data.reading.formats import WITH_MARKUP

# A large corpus always has a few such texts, like a page that teaches HTML. They get no notice.
_NOTICED_SHARE = 0.1
# A common tag of HTML, like <p>, <br /> or </a>.
_TAG = re.compile(r"<(?:p|br ?/?|/(?:p|a|b|i|em|strong|div|span|li|td|h\d|body|html))>", re.I)
_GARBLED = (
    'holds UTF-8 that was misread before it was saved, like "Ã©" for "é"; no setting undoes that, '
    "so mend its text first, as the library ftfy does"
)


class FieldFaults:
    """Counts the faulty texts of one file."""

    def __init__(self) -> None:
        self._text_count = 0
        self._markup_count = 0
        self._non_ascii_count = 0  # only these can be garbled
        self._garbled_count = 0

    def count(self, text: str) -> None:
        """Count one record's text, and any fault that it has."""
        if text:
            self._text_count += 1
        if "<" in text and _TAG.search(text):
            self._markup_count += 1
        if not text.isascii():
            self._non_ascii_count += 1
            if _is_misread_utf8(text):
                self._garbled_count += 1

    def report(self, note: Note) -> None:
        """Note each fault that many of the texts have."""
        if self._markup_count > _NOTICED_SHARE * self._text_count:
            note(WITH_MARKUP)
        if self._garbled_count > _NOTICED_SHARE * self._non_ascii_count:
            note(_GARBLED)


def _is_misread_utf8(text: str) -> bool:
    """Tell whether a text is UTF-8 that was decoded with a Western code page, like "Ã©" for "é".

    Undoing that mistake succeeds for such a text. For a correct text with accents, either `encode`
    or `decode` nearly always raises.
    """
    for code_page in ("latin-1", "cp1252"):
        with suppress(UnicodeError):
            text.encode(code_page).decode("utf-8")
            return True
    return False
