"""Dropping the header and the licence around Project Gutenberg's e-books, and nothing else.

A file may hold several books and other text between them, so both are looked for near a marker.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from steadygpt.data.reading.decoding import Note
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT

DROPPED = "Project Gutenberg's header and licence were dropped"
REACH = 30_000  # characters; the licence has about 19,000, and the longest headers 16,000
_SHORT_HEADER = 3_000
_FLAGS = re.IGNORECASE | re.MULTILINE
_REST = r"(?:[^*\n]*\n[^*\n]*\*{3} *$|.*)\n?"  # a long title goes on in a second line
_START = (
    rf"^ *(?:\*{{3}} ?START OF TH\w+ [\w ]*?PROJECT GUTENBERG{_REST}|\*END\W*THE SMALL PRINT!.*\n?)"
)
_END = rf"^ *\*{{3}} ?END OF TH\w+ [\w ]*?PROJECT GUTENBERG{_REST}"
_LAST_LINE = r"^ *End of (?:the |this )?Project Gutenberg(?:.{35,}\n(?=.+\n\n))?.*\n?"
_MARKER = re.compile(f"(?P<start>{_START})|(?P<end>{_END})|{_LAST_LINE}", _FLAGS)
_TITLE = re.compile(
    r"^\W*?(?:The |This is a )?Project Gutenberg(?:['’]s|'?s? e-?(?:book|text))", _FLAGS
)
_CLOSE = re.compile(
    rf"hear\s+about\s+new\s+eBooks\.\n?|(?={re.escape(END_OF_TEXT)})|{_START}", _FLAGS
)
_MENTION = re.compile(r"gutenberg.*\n?(?:.+\n)*", _FLAGS)  # to the end of its paragraph


def without_gutenberg(blocks: Iterable[str], note: Note) -> Iterator[str]:
    pending = ""
    for block in chain(blocks, [None]):
        pending += block or ""
        while (marker := _find(pending)) and (block is None or len(pending) - marker.end() > REACH):
            note(DROPPED)
            yield pending[
                : _header_start(pending, marker.start()) if marker["start"] else marker.start()
            ]
            pending = pending[
                _licence_end(pending, marker.end()) if marker["end"] else marker.end() :
            ]
        if (settled := (marker.start() if marker else len(pending)) - REACH) > 0:
            yield pending[:settled]
            pending = pending[settled:]
    yield pending


def _find(text: str) -> re.Match[str] | None:
    is_mentioned = "GUTENBERG" in text or "Gutenberg" in text or "SMALL PRINT!" in text
    return _MARKER.search(text) if is_mentioned else None


def _header_start(text: str, marker: int) -> int:
    """At the title line. Without one, at the start of the document if that is near."""
    document = text.rfind(END_OF_TEXT, 0, marker)
    first = max(marker - REACH, 0 if document < 0 else document + len(END_OF_TEXT))
    if title := _TITLE.search(text[first:marker]):
        return first + title.start()
    return first if marker - first < _SHORT_HEADER else marker


def _licence_end(text: str, marker: int) -> int:
    """At its closing words, the next book or the document's end, or else its last paragraph."""
    if close := _CLOSE.search(text, marker, marker + REACH):
        return close.end()
    if len(text) - marker <= REACH:
        return len(text)
    return max(
        (each.end() for each in _MENTION.finditer(text, marker, marker + REACH)), default=marker
    )
