"""The articles of a wiki dump, as WikiExtractor writes them between <doc> and </doc>."""

import re
from collections.abc import Iterator
from typing import TextIO
from xml.sax.saxutils import unescape

from steadygpt.data.reading.decoding import find_encoding, open_text
from steadygpt.seams.files import Documents, FileToOpen
from steadygpt.seams.shipped_files import ARTICLE_START

_ARTICLE_END = "</doc>"
# The tags that WikiExtractor leaves in an article, like <a href="Bread"> and <nowiki>.
_LEFTOVER_TAGS = re.compile(
    r"</?(?:a(?= href|>)|nowiki|poem|ref|templatestyles|onlyinclude|includeonly|noinclude"
    r"|section(?= ))(?: [^<>]*)?/?>"
)
_LINE_BREAK = re.compile(r"<br ?/?>")


def read(file: FileToOpen) -> Documents:
    """Yield each article as a document. Its first line is its title."""
    encoding = find_encoding(file.path, file.label, file.encoding, file.note)
    with open_text(file.path, file.label, encoding) as dump:
        for article in _articles(dump):
            # `unescape` decodes &amp;, &lt; and &gt; by itself, and any other entity if told.
            text = unescape(article, {"&quot;": '"'})
            text = _LINE_BREAK.sub("\n", _LEFTOVER_TAGS.sub("", text)).strip()
            if text:
                yield [text + "\n"]  # a document is an iterable of text blocks, here just one


def _articles(dump: TextIO) -> Iterator[str]:
    """Yield the text between each <doc> or </doc> and the next such tag.

    Both tags end a text, so a missing tag loses none. Between two articles the text is empty, and
    the caller drops it.
    """
    lines: list[str] = []
    for raw_line in dump:
        line = raw_line.lstrip("\ufeff")  # a byte order mark would hide a <doc> after it
        opening = ARTICLE_START.match(line)
        if opening:
            yield "".join(lines)
            lines = []
            line = line[opening.end() :]
        if line.rstrip().endswith(_ARTICLE_END):  # the tag counts only at the end of a line
            before_tag, _, _ = line.rpartition(_ARTICLE_END)
            yield "".join([*lines, before_tag])
            lines = []
        else:
            lines.append(line)
    yield "".join(lines)
