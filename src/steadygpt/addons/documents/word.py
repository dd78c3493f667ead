"""Amending a .docx where anydoc would read it otherwise than Word shows it.

anydoc drops a non-breaking hyphen, which joins two words into one, and it keeps hidden text.

A *part* is a file inside the .docx, which is a zip. A *run* is some text with one formatting.
"""

import io
import re
import zipfile

from lxml import etree

from steadygpt.addons.documents import limits
from steadygpt.seams.shipped_files import ZIP_MAGIC

# The parts with text, like word/document.xml and word/footnotes.xml.
_TEXT_PART = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml")
_MISREAD_TAG = re.compile(rb"[<:](noBreakHyphen|vanish)[\s/>]")  # like <w:vanish/>
_OFF = ("0", "false", "off")  # as in <w:vanish w:val="0"/>, which shows the run
_FIELD_MARKS = ("fldChar", "instrText")


def as_shown(content: bytes) -> bytes | None:
    """Return a copy of a .docx with plain hyphens and without hidden text, for anydoc to read.

    Return None for a .docx that needs no change, and for any other kind of file.
    """
    if not content.startswith(ZIP_MAGIC):
        return None
    with zipfile.ZipFile(io.BytesIO(content)) as original:
        parts = _xml_parts(original)
    text_parts = [name for name in parts if _TEXT_PART.fullmatch(name)]
    parts_to_amend = [name for name in text_parts if _MISREAD_TAG.search(parts[name])]
    if not parts_to_amend:
        return None
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as amended:
        for name, xml in parts.items():
            amended.writestr(name, _amended(xml) if name in parts_to_amend else xml)
    return packed.getvalue()


def _xml_parts(document: zipfile.ZipFile) -> dict[str, bytes]:
    """Unpack a Word file's XML, and not its pictures. Another kind of zip gives nothing."""
    parts = [part for part in document.infolist() if part.filename.endswith((".xml", ".rels"))]
    if not any(_TEXT_PART.fullmatch(part.filename) for part in parts):
        return {}
    if sum(part.file_size for part in parts) > limits.MOST_UNPACKED_DOCUMENT_BYTES:
        raise zipfile.LargeZipFile("too much XML")
    return {part.filename: document.read(part) for part in parts}


def _amended(xml: bytes) -> bytes:
    """Return Word's XML with non-breaking hyphens as plain ones, and with hidden text removed."""
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True, recover=True)
    root = etree.fromstring(xml, parser)
    w = "{" + str(etree.QName(root).namespace) + "}"  # lxml's spelling of Word's prefix "w:"
    for hyphen in list(root.iter(f"{w}noBreakHyphen")):
        hyphen.tag = f"{w}t"  # <w:t> holds plain text
        hyphen.text = "-"
    # A run, <w:r>, is a span of text with one formatting. A hidden run keeps only the markup of
    # fields, like links, since a field may begin in one run and end in another.
    field_marks = [w + name for name in _FIELD_MARKS]
    for run in list(root.iter(f"{w}r")):
        vanish = run.find(f"{w}rPr/{w}vanish")  # <w:rPr> holds the run's formatting
        is_hidden = vanish is not None and vanish.get(f"{w}val") not in _OFF
        if is_hidden:
            run[:] = [child for child in run if child.tag in field_marks]
    return bytes(etree.tostring(root))
