"""Removing from an OpenDocument file its comments, and the text, shapes and slides that it hides.

Where hiding depends on a condition, the result that the file was saved with counts.
"""

from collections.abc import Iterator
from typing import Any

from lxml import etree

from steadygpt.addons.documents import zipped

_CONTENT_PART = "content.xml"
_STYLES_PART = "styles.xml"
_NAMESPACES = {
    "draw": "urn:oasis:names:tc:opendocument:xmlns:drawing:1.0",
    "office": "urn:oasis:names:tc:opendocument:xmlns:office:1.0",
    "presentation": "urn:oasis:names:tc:opendocument:xmlns:presentation:1.0",
    "style": "urn:oasis:names:tc:opendocument:xmlns:style:1.0",
    "svg": "urn:oasis:names:tc:opendocument:xmlns:svg-compatible:1.0",
    "table": "urn:oasis:names:tc:opendocument:xmlns:table:1.0",
    "text": "urn:oasis:names:tc:opendocument:xmlns:text:1.0",
}
# As lxml spells the prefixes of tags and attributes.
_TEXT = "{" + _NAMESPACES["text"] + "}"
_STYLE = "{" + _NAMESPACES["style"] + "}"
_DRAW = "{" + _NAMESPACES["draw"] + "}"

# The elements that are never shown, whatever their style.
_HIDDEN_ELEMENTS = (
    "//office:annotation",  # a comment
    "//text:tracked-changes",  # holds the deleted text
    "//text:script",
    "//office:binary-data",
    "//svg:title",  # this and the next describe a shape
    "//svg:desc",
    "//text:*[@text:display='none']",  # a section, or a field
    "//text:*[@text:is-hidden='true']",  # the same, by a condition
    "//text:hidden-paragraph[@text:is-hidden='true']/ancestor::*[self::text:p or self::text:h][1]",
    "//table:table-row[@table:visibility='collapse' or @table:visibility='filter']/*/*",
    "//draw:*[@draw:display='none']",
)
# Where a style says whether it shows its text or its slide.
_STATED_DISPLAY = (
    "style:text-properties/@text:display | style:drawing-page-properties/@presentation:visibility"
)
_PARAGRAPHS = (f"{_TEXT}p", f"{_TEXT}h")
# The markup that only formats or links the text of a paragraph.
_SPANS = (f"{_TEXT}span", f"{_TEXT}a", f"{_TEXT}meta")


def as_shown(content: bytes) -> bytes | None:
    """Return a copy of an OpenDocument file without hidden text, or None if it has none."""
    document = zipped.Parts(content)
    parts = document.read_xml_parts()
    root = zipped.parsed(parts[_CONTENT_PART])
    shared_root = zipped.parsed(parts.get(_STYLES_PART) or b"<none/>")
    before = etree.tostring(root)

    # A field that hides its text on a condition has it in an attribute, which anydoc does not read.
    for field in root.iter(f"{_TEXT}hidden-text"):
        field.text = field.text or field.get(f"{_TEXT}string-value")
    styles = _Styles(shared_root, root)
    hidden = [element for path in _HIDDEN_ELEMENTS for element in _select(root, path)]
    hidden += _hidden_slides_and_shapes(root, shared_root, styles)
    for paragraph in root.iter(*_PARAGRAPHS):
        hidden += _hide_in_paragraph(paragraph, styles)
    zipped.remove(root, hidden)

    after = etree.tostring(root)
    if after == before:
        return None
    return zipped.packed({"mimetype": document.read("mimetype"), **parts, _CONTENT_PART: after})


def _select(element: Any, xpath: str) -> list[Any]:
    return list(element.xpath(xpath, namespaces=_NAMESPACES))


class _Styles:
    """Knows which styles hide what they format."""

    def __init__(self, shared_root: Any, content_root: Any) -> None:
        """Read the named styles of styles.xml, and the automatic ones of content.xml."""
        # Both are keyed by a style's family, like "paragraph", and its name.
        self._stated_hiding: dict[tuple[str, str], bool] = {}
        self._parents: dict[tuple[str, str], str | None] = {}
        named_styles = _select(shared_root, "office:styles/style:style")
        for style in named_styles + _select(content_root, "*/style:style"):
            key = (style.get(f"{_STYLE}family"), style.get(f"{_STYLE}name"))
            self._parents[key] = style.get(f"{_STYLE}parent-style-name")
            for display in _select(style, _STATED_DISPLAY):
                self._stated_hiding[key] = display in ("none", "hidden")

    def hides(self, family: str, name: str | None) -> bool | None:
        """Tell whether a style hides, itself or through a parent. None if none of them says."""
        visited = set()  # in a damaged file, a style may be its own ancestor
        while name and name not in visited:
            if (family, name) in self._stated_hiding:
                return self._stated_hiding[family, name]
            visited.add(name)
            name = self._parents.get((family, name))
        return None


def _hidden_slides_and_shapes(root: Any, shared_root: Any, styles: _Styles) -> Iterator[Any]:
    """Yield the slides that a show skips, and the shapes on layers that are switched off."""
    hidden_layers = _select(shared_root, "//draw:layer[@draw:display='none']/@draw:name")
    for element in root.iter(f"{_DRAW}*"):
        is_hidden_slide = styles.hides("drawing-page", element.get(f"{_DRAW}style-name"))
        if is_hidden_slide or element.get(f"{_DRAW}layer") in hidden_layers:
            yield element


def _hide_in_paragraph(paragraph: Any, styles: _Styles) -> list[Any]:
    """Clear the text that styles hide in a paragraph, and return the elements to remove with it."""
    is_hidden = bool(styles.hides("paragraph", paragraph.get(f"{_TEXT}style-name")))
    span_styles = [span.get(f"{_TEXT}style-name") for span in paragraph.iter(*_SPANS)]
    has_shown_span = any(styles.hides("text", name) is False for name in span_styles)
    if is_hidden and not has_shown_span:
        return [paragraph]
    return _hide_in_span(paragraph, is_hidden, styles)


def _hide_in_span(span: Any, is_hidden: bool, styles: _Styles) -> list[Any]:
    """Clear a span's text if it is hidden, and return the elements to remove, like its footnotes.

    A span inside it may show or hide its own text.
    """
    if is_hidden:
        zipped.clear_own_text(span)
    hidden = []
    for child in span.iterchildren(etree.Element):
        if child.tag in _SPANS:
            stated = styles.hides("text", child.get(f"{_TEXT}style-name"))
            hidden += _hide_in_span(child, is_hidden if stated is None else stated, styles)
        # A frame that is anchored to the paragraph or the page is no part of the span's text.
        elif is_hidden and child.get(f"{_TEXT}anchor-type") not in ("paragraph", "page"):
            hidden.append(child)
    return hidden
