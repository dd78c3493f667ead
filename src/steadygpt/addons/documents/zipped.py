"""Reading and amending the documents that are zips of XML: .docx, OpenDocument and EPUB.

A *part* is a file inside such a document.
"""

import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

from lxml import etree

from steadygpt.addons.documents import limits

_REMOVED = "steadygpt-removed"  # a tag that no document has


class Parts:
    """Unpacks a document's parts one by one, within the limit for all of them together."""

    def __init__(self, content: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(content))
        self._unpacked_bytes = 0
        self._members = {member.filename: member for member in self._zip.infolist()}
        self.names = list(self._members)

    def read(self, name: str) -> bytes:
        """Unpack a part. One that is missing is empty."""
        # Some programs write names in UTF-8 without saying so, and `zipfile` then reads cp437.
        misread_name = name.encode().decode("cp437")
        member = self._members.get(name) or self._members.get(misread_name)
        if member is None:
            return b""
        self._unpacked_bytes += member.file_size
        if self._unpacked_bytes > limits.MOST_UNPACKED_DOCUMENT_BYTES:
            raise zipfile.LargeZipFile("too much XML")
        return self._zip.read(member)

    def read_xml_parts(self) -> dict[str, bytes]:
        """Unpack the parts that hold XML, and not the pictures. Return them by name."""
        return {name: self.read(name) for name in self.names if name.endswith((".xml", ".rels"))}


def packed(parts: Mapping[str, bytes]) -> bytes:
    """Return a zip of these parts, which are given by name."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as document:
        for name, part in parts.items():
            document.writestr(name, part)
    return content.getvalue()


def parsed(xml: bytes, recover: bool = False) -> Any:
    """Return a part's root element. With `recover`, skip what is not well-formed."""
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True, recover=recover)
    return etree.fromstring(xml, parser)


def remove(root: Any, elements: Iterable[Any]) -> None:
    """Remove elements with all that is in them, but keep the text that follows each."""
    for element in elements:
        element.tag = _REMOVED
    etree.strip_elements(root, _REMOVED, with_tail=False)


def clear_own_text(element: Any) -> None:
    """Remove the text that stands directly in an element, and keep that of its children."""
    element.text = None
    for child in list(element):
        child.tail = None
        if child.tag is etree.Entity:  # like &eacute;
            element.remove(child)
