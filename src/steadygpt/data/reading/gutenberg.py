"""Dropping the header and the licence around Project Gutenberg's e-books, and nothing else.

A marker is a line that says where a book starts or ends. A file may hold several books and other
text between them, so the header and the licence are looked for only near a marker.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from steadygpt.data.reading.decoding import Note
from steadygpt.data.tokens.tokenizer_spec import END_OF_TEXT

DROPPED = "Project Gutenberg's header and licence were dropped"
REACH = 30_000  # characters; the licence has about 19,000, and the longest headers 16,000
_SHORT_HEADER_CHARS = 3_000  # a header without a title line is dropped only if it is shorter
_FLAGS = re.IGNORECASE | re.MULTILINE

# The book's title and the closing stars. A long title goes on in a second line.
_REST_OF_MARKER = r"(?:[^*\n]*\n[^*\n]*\*{3} *$|.*)\n?"
# "*** START OF THE PROJECT GUTENBERG EBOOK EMMA ***", or in old books "*END*THE SMALL PRINT! ..."
_START = (
    rf"^ *(?:\*{{3}} ?START OF TH\w+ [\w ]*?PROJECT GUTENBERG{_REST_OF_MARKER}"
    r"|\*END\W*THE SMALL PRINT!.*\n?)"
)
# "*** END OF THE PROJECT GUTENBERG EBOOK EMMA ***"
_END = rf"^ *\*{{3}} ?END OF TH\w+ [\w ]*?PROJECT GUTENBERG{_REST_OF_MARKER}"
# "End of the Project Gutenberg EBook of Emma, by Jane Austen". A long one may have a second line.
_LAST_LINE = r"^ *End of (?:the |this )?Project Gutenberg(?:.{35,}\n(?=.+\n\n))?.*\n?"
_MARKER = re.compile(f"(?P<start>{_START})|(?P<end>{_END})|{_LAST_LINE}", _FLAGS)
# A header's first line: "The Project Gutenberg eBook of Emma", or "Project Gutenberg's Emma".
_TITLE = re.compile(
    r"^\W*?(?:The |This is a )?Project Gutenberg(?:['’]s|'?s? e-?(?:book|text))", _FLAGS
)
# A licence ends at "... to hear about new eBooks.", at the document's end, or at the next book.
_LICENCE_END = re.compile(
    rf"hear\s+about\s+new\s+eBooks\.\n?|(?={re.escape(END_OF_TEXT)})|{_START}", _FLAGS
)
# The word "Gutenberg", and the rest of its paragraph.
_MENTION = re.compile(r"gutenberg.*\n?(?:.+\n)*", _FLAGS)


def without_gutenberg(blocks: Iterable[str], note: Note) -> Iterator[str]:
    """Yield a text that comes in blocks, without the header and the licence of any e-book in it."""
    pending = ""
    for block in chain(blocks, [None]):  # None adds a last pass, once the text has ended
        has_ended = block is None
        pending += block or ""

        # A marker is a line like "*** END OF THE PROJECT GUTENBERG EBOOK ***". Cut at each one once
        # `REACH` characters have come after it, which is enough to hold a whole licence.
        marker = _first_marker(pending)
        while marker and (has_ended or len(pending) - marker.end() > REACH):
            note(DROPPED)
            cut_start, cut_end = _span_to_drop(pending, marker)
            yield pending[:cut_start]
            pending = pending[cut_end:]
            marker = _first_marker(pending)

        # A header may begin up to `REACH` characters before its marker. Pass on the earlier text.
        earliest_marker_start = marker.start() if marker else len(pending)
        earliest_header_start = earliest_marker_start - REACH
        if earliest_header_start > 0:
            yield pending[:earliest_header_start]
            pending = pending[earliest_header_start:]
    yield pending


def _first_marker(text: str) -> re.Match[str] | None:
    """Find the first line that marks a book's start or end. A substring test skips most texts."""
    is_mentioned = "GUTENBERG" in text or "Gutenberg" in text or "SMALL PRINT!" in text
    return _MARKER.search(text) if is_mentioned else None


def _span_to_drop(text: str, marker: re.Match[str]) -> tuple[int, int]:
    """Return the start and end of the text to drop at a marker, with the marker itself.

    That is the header before a "*** START OF" marker, or the licence after an "*** END OF" marker.
    """
    if marker["start"]:
        return _header_start(text, marker.start()), marker.end()
    if marker["end"]:
        return marker.start(), _licence_end(text, marker.end())
    return marker.span()  # a line like "End of the Project Gutenberg EBook" goes alone


def _header_start(text: str, marker_start: int) -> int:
    """Return where the header before a "*** START OF" marker begins.

    That is at its title line, or else at the document's start if that is near.
    """
    separator_index = text.rfind(END_OF_TEXT, 0, marker_start)
    document_start = 0 if separator_index < 0 else separator_index + len(END_OF_TEXT)
    search_start = max(marker_start - REACH, document_start)
    title = _TITLE.search(text[search_start:marker_start])
    if title:
        return search_start + title.start()
    is_document_start_near = marker_start - search_start < _SHORT_HEADER_CHARS
    return search_start if is_document_start_near else marker_start


def _licence_end(text: str, marker_end: int) -> int:
    """Return the index at which the licence after an "*** END OF" marker ends."""
    search_end = marker_end + REACH
    # Look for the licence's last sentence, the end of the document, or the start of the next book.
    closing = _LICENCE_END.search(text, marker_end, search_end)
    if closing:
        return closing.end()
    if len(text) <= search_end:  # the file ends within a licence's length
        return len(text)
    # Other text follows, so go no further than the last paragraph that names Gutenberg.
    mentions = _MENTION.finditer(text, marker_end, search_end)
    return max((mention.end() for mention in mentions), default=marker_end)
