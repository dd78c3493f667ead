"""The text that a web page shows, without its navigation.

lxml reports each tag and each run of text as it reads, so a page's text is never held in memory.
Nothing is left out by a guess: only what the page itself marks as hidden or as navigation.

A *gap* is the white space that is due between two texts: a space, a tab, or one or two line ends.
"""

import re
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from steadygpt.addons.documents import css, page_styles
from steadygpt.addons.documents.limits import MOST_HTML_LEVELS, PastLimit
from steadygpt.addons.documents.page_styles import Attributes, OpenPage
from steadygpt.data.reading.decoding import BLOCK, find_encoding, open_text
from steadygpt.seams.files import Documents, FileToOpen

_NOT_TEXT = {
    *("title", "script", "style", "template", "noscript", "noembed", "noframes", "iframe"),
    *("svg", "canvas", "audio", "video", "select", "datalist", "button", "nav"),
    *("rt", "rp"),  # the pronunciation above a character
    *("annotation", "annotation-xml", "xml"),  # a formula's source, and Word's settings
}
_NAVIGATION_ROLES = {"navigation", "banner", "contentinfo", "search", "menu", "menubar"}
_SECTIONS = {"main", "article", "section", "aside", "blockquote", "figure"}
# Never hidden: a script shows a hidden body, and lxml does not know that the others have no end.
_ALWAYS_SHOWN = {"html", "body", "embed", "source", "track", "wbr"}
_PREFORMATTED = {"pre", "textarea", "xmp", "listing", "plaintext"}
_WHITE_SPACE = re.compile(r"[ \t\n\r\f]+")

# What separates an element from the text around it. Where several meet, the widest wins.
_GAPS_BY_WIDTH = ("", " ", "\t", "\n", "\n\n")
_PARAGRAPHS = (
    *("p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "hr", "table", "ul", "ol", "dl"),
    *("header", "footer", "address", "details", "fieldset", *_SECTIONS),
)
_LINES = ("div", "li", "dt", "dd", "tr", "caption", "figcaption", "summary", "legend", "center")
_GAPS = {
    **dict.fromkeys(_PARAGRAPHS, "\n\n"),
    **dict.fromkeys((*_LINES, "form", "textarea"), "\n"),
    **dict.fromkeys(("td", "th"), "\t"),
}


def read(file: FileToOpen) -> Documents:
    """Yield the page's visible text as a single document, which is an iterator of text blocks.

    lxml pushes out the whole text in one call, so a temporary file holds the text until the caller
    reads the blocks.
    """
    encoding = find_encoding(file.path, file.label, file.encoding, file.note)
    # This file stays in memory up to the size `BLOCK`, and moves to the disk beyond that.
    with SpooledTemporaryFile(BLOCK, "w+", encoding="utf-8", newline="") as text_file:
        open_page = partial(open_text, file.path, file.label, encoding)
        PageText(file.label, text_file).read(open_page)  # writes the text into `text_file`
        text_file.seek(0)
        # This iterator reads one block after another, until a read returns "" at the file's end.
        yield iter(lambda: text_file.read(BLOCK), "")


class _Context(NamedTuple):
    """How to treat the text inside an element. Its children inherit each flag."""

    is_left_out: bool = False
    is_preformatted: bool = False
    is_in_section: bool = False  # so that a footer is the section's, and not the site's
    hiding: css.Hiding = css.Hiding()


class PageText:
    """Writes the text of one page to `output`. lxml calls `start`, `end`, `data` and `close`."""

    def __init__(self, label: str, output: IO[str]) -> None:
        self._label = label
        self._output = output
        self._open_elements = [_Context()]  # the innermost is last
        self._gap = ""  # to be written before any further text
        self._has_text = False
        self._next_values: page_styles.NextValues

    def read(self, open_page: OpenPage) -> None:
        """Parse a page, and write its text to `output` as lxml calls this object's methods."""
        try:
            self._next_values = page_styles.values_in(open_page)
            page_styles.parse(open_page, self)
        except RecursionError:
            excess = "has CSS or HTML that is nested past the limit for telling what it hides"
            raise PastLimit(self._label, excess, "Save it as plain text") from None

    def start(self, tag: str, attributes: Attributes) -> None:
        """Handle an opening tag: push its context, and separate it from the text before."""
        if len(self._open_elements) > MOST_HTML_LEVELS:
            excess = f"has HTML that is nested past the limit of {MOST_HTML_LEVELS:,} levels"
            raise PastLimit(self._label, excess, "Save it as plain text")
        outer = self._open_elements[-1]
        values = self._next_values(tag, attributes)
        hiding = outer.hiding if tag in _ALWAYS_SHOWN else outer.hiding.of_child(values)
        context = _Context(
            is_left_out=outer.is_left_out
            or self.leaves_out(tag, attributes)
            or hiding.is_undisplayed,
            is_preformatted=outer.is_preformatted or tag in _PREFORMATTED,
            is_in_section=outer.is_in_section or tag in _SECTIONS,
            hiding=hiding,
        )
        self._open_elements.append(context)
        # A left-out element still separates the texts around it, but the elements inside it do not.
        if outer.is_left_out:
            return
        if tag == "br":
            self._break_line()
        else:
            self.widen_gap(_GAPS.get(tag, ""))

    def end(self, tag: str) -> None:
        """Handle a closing tag: pop its context, and separate it from the text that follows."""
        context = self._open_elements.pop()
        if not context.is_left_out:
            self.widen_gap(_GAPS.get(tag, ""))

    def data(self, text: str) -> None:
        """Write a run of text, with its white space as a browser shows it."""
        context = self._open_elements[-1]
        if context.is_left_out:
            return
        if context.hiding.is_invisible:  # it leaves a blank
            self.widen_gap(" ")
            return
        text = text.replace("\xad", "").replace("\ufeff", "")  # a soft hyphen; a byte order mark
        if context.is_preformatted:
            self._write_preformatted(text)
            return
        text = _WHITE_SPACE.sub(" ", text.replace("\xa0", " "))
        if text.startswith(" "):
            self.widen_gap(" ")
        self.write(text.strip(" "))
        if text.endswith(" "):
            self.widen_gap(" ")

    def close(self) -> None:
        """End the last line."""
        if self._has_text:
            self._output.write("\n")

    def leaves_out(self, tag: str, attributes: Attributes) -> bool:
        """Tell whether to drop an element that is not prose, or is site navigation."""
        is_footer_of_site = tag == "footer" and not self._open_elements[-1].is_in_section
        if tag in _NOT_TEXT or is_footer_of_site:
            return True
        if not attributes or tag in _ALWAYS_SHOWN:
            return False
        return attributes.get("role") in _NAVIGATION_ROLES

    def widen_gap(self, gap: str) -> None:
        """Make the white space that is due before the next text at least as wide as `gap`.

        Gaps do not add up: a space followed by a line end gives only the line end.
        """
        if gap:
            self._gap = max(self._gap, gap, key=_GAPS_BY_WIDTH.index)

    def write(self, text: str) -> None:
        """Write the pending white space (`_gap`), unless the page begins here, and then `text`."""
        if not text:
            return
        self._output.write(self._gap + text if self._has_text else text)
        self._gap = ""
        self._has_text = True

    def _write_preformatted(self, text: str) -> None:
        """Write the text of an element like <pre>, with its spaces and its lines.

        Line ends become pending white space, so those at its edges merge with the element's own.
        """
        for number, line in enumerate(text.replace("\r", "").split("\n")):
            if number > 0:
                self._break_line()
            self.write(line)

    def _break_line(self) -> None:
        """Begin the next text on a new line. Two breaks in a row leave an empty line."""
        self.widen_gap("\n\n" if self._gap == "\n" else "\n")
