"""Amending a .docx where anydoc would read it otherwise than Word shows it.

anydoc drops a non-breaking hyphen, which joins two words into one, and it keeps hidden text.

A *part* is a file inside the .docx, which is a zip. A *run* is some text with one formatting.
"""

import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from steadygpt.addons.documents import zipped

# The parts with text, like word/document.xml and word/footnotes.xml.
_TEXT_PART = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_STYLES_PART = "word/styles.xml"
_MISREAD_TAG = re.compile(rb"[<:](noBreakHyphen|vanish)[\s/>]")  # like <w:vanish/>
_OFF = ("0", "false", "off")  # as in <w:vanish w:val="0"/>, which shows the run
_FIELD_MARKS = ("fldChar", "instrText")
_NOTE_KINDS = ("footnote", "endnote")

_Note = tuple[str, str]  # its kind and its id


def as_shown(content: bytes) -> bytes | None:
    """Return a copy of a .docx with plain hyphens and without hidden text, for anydoc to read.

    Return None if it needs no change.
    """
    parts = zipped.Parts(content).read_xml_parts()
    text_parts = [name for name in parts if _TEXT_PART.fullmatch(name)]
    hiding_styles = _hiding_styles(parts.get(_STYLES_PART, b""))
    if not hiding_styles and not any(_MISREAD_TAG.search(parts[name]) for name in text_parts):
        return None
    hidden_notes: set[_Note] = set()
    for name in sorted(text_parts):  # so the document comes before its notes
        if parts[name].strip():
            parts[name] = _amended(parts[name], hiding_styles, hidden_notes)
    return zipped.packed(parts)


def _parsed(xml: bytes) -> tuple[Any, str]:
    """Return a part's root element, and lxml's spelling of Word's prefix "w:"."""
    root = zipped.parsed(xml, recover=True)
    return root, "{" + str(etree.QName(root).namespace) + "}"


def _stated_hiding(element: Any, w: str) -> bool | None:
    """Tell whether a run's or a style's own formatting hides text. None if it does not say."""
    vanish = element.find(f"{w}rPr/{w}vanish")  # <w:rPr> holds the formatting
    return None if vanish is None else vanish.get(f"{w}val") not in _OFF


def _value_at(element: Any, path: str, w: str) -> str | None:
    """Return the `w:val` of the child at `path`, or None if there is no such child."""
    child = element.find(path)
    return None if child is None else child.get(f"{w}val")


def _hiding_styles(styles_xml: bytes) -> set[str]:
    """Return the ids of the styles that hide their text, themselves or through a parent style."""
    if not _MISREAD_TAG.search(styles_xml):
        return set()
    root, w = _parsed(styles_xml)
    hiding = []
    heirs: dict[str | None, list[str]] = {}  # by a style, those that take its hiding as it is
    for style in root.iter(f"{w}style"):
        style_id = style.get(f"{w}styleId", "")
        hides = _stated_hiding(style, w)
        if hides:
            hiding.append(style_id)
        elif hides is None:
            heirs.setdefault(_value_at(style, f"{w}basedOn", w), []).append(style_id)
    for style_id in hiding:  # the list grows as it is read, until no heir is left
        hiding += heirs.pop(style_id, [])
    return set(hiding)


def _is_hidden(run: Any, hiding_styles: set[str], w: str) -> bool:
    """Tell whether Word hides a run: by its own formatting, or else by its styles."""
    stated = _stated_hiding(run, w)
    if stated is not None:
        return stated
    by_character_style = _value_at(run, f"{w}rPr/{w}rStyle", w) in hiding_styles
    paragraph = next(run.iterancestors(f"{w}p"), run)
    by_paragraph_style = _value_at(paragraph, f"{w}pPr/{w}pStyle", w) in hiding_styles
    return by_character_style != by_paragraph_style  # in Word, two hiding styles cancel out


def _amended(xml: bytes, hiding_styles: set[str], hidden_notes: set[_Note]) -> bytes:
    """Return Word's XML with non-breaking hyphens as plain ones, and with hidden text removed.

    A note whose mark is hidden is added to `hidden_notes`, and the notes named there are removed.
    """
    root, w = _parsed(xml)
    for kind in _NOTE_KINDS:
        for note in root.findall(w + kind):
            if (kind, note.get(f"{w}id")) in hidden_notes:
                root.remove(note)
    for hyphen in list(root.iter(f"{w}noBreakHyphen")):
        hyphen.tag = f"{w}t"  # <w:t> holds plain text
        hyphen.text = "-"
    # A run, <w:r>, is a span of text with one formatting. A hidden run keeps only the markup of
    # fields, like links, since a field may begin in one run and end in another.
    field_marks = [w + name for name in _FIELD_MARKS]
    for run in list(root.iter(f"{w}r")):
        if _is_hidden(run, hiding_styles, w):
            hidden_notes.update(_notes_marked_in(run, w))
            run[:] = [child for child in run if child.tag in field_marks]
    return bytes(etree.tostring(root))


def _notes_marked_in(run: Any, w: str) -> Iterator[_Note]:
    """Yield the footnotes and endnotes whose marks stand in a run."""
    for kind in _NOTE_KINDS:
        for mark in run.iter(f"{w}{kind}Reference"):
            yield kind, mark.get(f"{w}id")
