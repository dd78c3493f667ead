"""The CSS that holds for each element of a web page or of a mail in HTML.

A selector may ask about any other element, so a page whose <style> rules show or hide something
has its tags held in memory. Any other page needs none. A linked style sheet is never opened.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from itertools import chain, pairwise
from typing import IO, Any
from xml.etree.ElementTree import Element, SubElement

from lxml import etree

from steadygpt.addons.documents import css
from steadygpt.data.reading.decoding import BLOCK

Attributes = Mapping[str, str]
OpenPage = Callable[[], AbstractContextManager[IO[str]]]  # opens the decoded HTML at its start
# Takes an element's tag and attributes. It must be called for each element, in the page's order.
NextValues = Callable[[str, Attributes], css.Values]

_STYLE_TAG = "<style"
_INERT = ("noscript", "template")  # a <style> inside these does not hold for every reader


def parse(open_page: OpenPage, target: Any) -> Any:
    """Have lxml call the target's `start`, `end` and `data`, and return what its `close` does."""
    # The HTML is already decoded. lxml gets it as UTF-8, and must ignore any <meta> charset.
    parser = etree.HTMLParser(target=target, encoding="utf-8", huge_tree=True)
    with open_page() as html:
        return etree.parse(_InUtf8(html), parser)


def values_in(open_page: OpenPage) -> NextValues:
    """Return a function that gives the CSS values of one element of the page after another."""
    if not _has_style_tag(open_page):
        return _values_without_sheets
    cascade = parse(open_page, _Sheets())
    if not cascade.has_own_rules:
        return _values_without_sheets
    elements = css.Element.from_html_root(parse(open_page, _Tags())).iter_subtree()
    return lambda tag, attributes: cascade.values_of(next(elements))


def _has_style_tag(open_page: OpenPage) -> bool:
    """Search the page for "<style", which is far quicker than to parse it."""
    with open_page() as html:
        blocks = chain([""], iter(lambda: html.read(BLOCK), ""))
        overlapping = (before[-len(_STYLE_TAG) :] + block for before, block in pairwise(blocks))
        return any(_STYLE_TAG in text.lower() for text in overlapping)


def _values_without_sheets(tag: str, attributes: Attributes) -> css.Values:
    """Return the values that an element has by the browser's rules and its own attributes."""
    if not attributes:
        return _values_alone(tag)
    return _values_alone(
        tag, attributes.get("hidden"), attributes.get("open"), attributes.get("style")
    )


@lru_cache(maxsize=1024)
def _values_alone(
    tag: str, hidden: str | None = None, is_open: str | None = None, style: str | None = None
) -> css.Values:
    """Work out the values of an element that has only these attributes."""
    given = {"hidden": hidden, "open": is_open, "style": style}
    element = Element(tag, {name: value for name, value in given.items() if value is not None})
    return _browser_cascade().values_of(css.Element.from_html_root(element))


@cache
def _browser_cascade() -> css.Cascade:
    return css.Cascade(_follow_nowhere)


def _follow_nowhere(location: css.Location, address: str) -> tuple[css.Location, bytes]:
    """Take any imported style sheet to be empty."""
    return address, b""


class _Sheets:
    """A target for lxml that collects a page's <style> elements."""

    def __init__(self) -> None:
        self._cascade = css.Cascade(_follow_nowhere)
        self._inert_levels = 0
        self._texts: list[str] | None = None  # of the open <style>
        self._is_conditional = False

    def start(self, tag: str, attributes: Attributes) -> None:
        if tag in _INERT:
            self._inert_levels += 1
        elif tag == "style" and attributes.get("type", "").lower() in ("", "text/css"):
            is_for_some = not css.is_for_every_screen(attributes.get("media", ""))
            self._is_conditional = is_for_some or self._inert_levels > 0
            self._texts = []

    def data(self, text: str) -> None:
        if self._texts is not None:
            self._texts.append(text)

    def end(self, tag: str) -> None:
        if tag in _INERT:
            self._inert_levels -= 1
        elif self._texts is not None:
            self._cascade.add_text("".join(self._texts), "", self._is_conditional)
            self._texts = None

    def close(self) -> css.Cascade:
        return self._cascade


class _Tags:
    """A target for lxml that builds a page's tree without its text.

    lxml's own tree would lack the deepest elements of old pages, and what follows </html>.
    """

    def __init__(self) -> None:
        self._open_elements: list[Element] = []  # the innermost is last

    def start(self, tag: str, attributes: Attributes) -> None:
        if self._open_elements:
            element = SubElement(self._open_elements[-1], tag, dict(attributes))
        else:
            element = Element(tag, dict(attributes))
        self._open_elements.append(element)

    def data(self, text: str) -> None:
        if self._open_elements:
            self._open_elements[-1].text = " "  # `:empty` asks only whether there is any

    def end(self, tag: str) -> None:
        if len(self._open_elements) > 1:  # the root stays open for what follows </html>
            self._open_elements.pop()

    def close(self) -> Element:
        return self._open_elements[0]


class _InUtf8:
    """A text as the bytes that lxml reads."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size).encode()
