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
        self._texts = 0
        self._with_markup = 0
        self._beyond_ascii = 0  # only these can be garbled
        self._garbled = 0

    def count(self, text: str) -> None:
        """Count one record's text, and any fault that it has."""
        if text:
            self._texts += 1
        if "<" in text and _TAG.search(text):
            self._with_markup += 1
        if not text.isascii():
            self._beyond_ascii += 1
            if _is_misread_utf8(text):
                self._garbled += 1

    def report(self, note: Note) -> None:
        """Note each fault that many of the texts have."""
        if self._with_markup > _NOTICED_SHARE * self._texts:
            note(WITH_MARKUP)
        if self._garbled > _NOTICED_SHARE * self._beyond_ascii:
            note(_GARBLED)


def _is_misread_utf8(text: str) -> bool:
    """Tell whether a text's bytes in a Western code page are valid UTF-8: hardly by chance."""
    for code_page in ("latin-1", "cp1252"):
        with suppress(UnicodeError):
            text.encode(code_page).decode("utf-8")
            return True
    return False
