"""Making a copy of an EPUB from which anydoc takes the text that a reader sees.

anydoc knows only the plainest CSS, and so both keeps hidden text and drops visible text. The copy
has no CSS left. It also has the book's blocks and lists in the forms that anydoc knows.
"""

from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from lxml import etree

from steadygpt.addons.documents import css, zipped

_CONTAINER_PART = "META-INF/container.xml"  # names the package, which lists the chapters
# A reading program shows such a note in a pop-up, even if the page hides it.
_NOTE_TYPES = {"footnote", "endnote", "rearnote", "note", "doc-footnote", "doc-endnote"}
_TYPE_ATTRIBUTES = ("{http://www.idpf.org/2007/ops}type", "epub:type", "role")
_ALWAYS_SHOWN = ("html", "body")  # if they are hidden, a script shows them
# A reader sees each of these on lines of its own, but anydoc joins its words to those around it.
_JOINED_BLOCKS = (
    *("div", "dl", "dt", "dd", "li", "figure", "figcaption", "details", "summary", "fieldset"),
    *("legend", "form", "main", "article", "section", "aside", "header", "footer", "hgroup"),
    *("nav", "menu", "address", "center"),
)


def as_shown(content: bytes) -> bytes:
    """Return a copy of an EPUB that has only its chapters, without CSS and without hidden text."""
    book = zipped.Parts(content)

    def follow(location: str, address: str) -> tuple[str, bytes]:
        name = _resolved(location, address)
        return name, book.read(name)

    container = book.read(_CONTAINER_PART)
    package_name = _parsed(container).xpath("string(//@full-path)").lstrip("/")
    package = book.read(package_name)
    parts = {"mimetype": book.read("mimetype"), _CONTAINER_PART: container, package_name: package}
    for name in _chapter_names(package, package_name):
        root = _parsed(book.read(name))
        _remove_hidden(root, _cascade_of(root, name, follow))
        zipped.remove(root, list(root.iter("{*}rt")))  # the pronunciation above a character
        _wrap_strays_in_lists(root)
        _separate_blocks(root)
        parts[name] = etree.tostring(root.getroottree(), encoding="utf-8")
    return zipped.packed(parts)


def _resolved(location: str, address: str) -> str:
    """Return the name of the part to which an address in the part `location` leads."""
    url = urljoin(f"file:///{quote(location)}", address)
    return unquote(urlsplit(url).path).lstrip("/")


def _chapter_names(package: bytes, package_name: str) -> set[str]:
    """Find the parts in the book's reading order, which is called its spine."""
    root = _parsed(package)
    spine_ids = {reference.get("idref") for reference in root.iter("{*}itemref")}
    items = [item for item in root.iter("{*}item") if item.get("id") in spine_ids]
    return {_resolved(package_name, item.get("href", "")) for item in items}


def _parsed(part: bytes) -> Any:
    """Parse a part as XML, or as HTML if it is not well-formed. An empty part gives <html/>."""
    try:
        return zipped.parsed(part)
    except etree.XMLSyntaxError:
        # To recover as XML would lose text, like a bare "&". It only tells the encoding.
        recovered = zipped.parsed(part, recover=True) if part else None
        encoding = None if recovered is None else recovered.getroottree().docinfo.encoding
    parser = etree.HTMLParser(encoding=encoding or "utf-8", huge_tree=True, remove_comments=True)
    root = etree.fromstring(part, parser)
    return etree.Element("html") if root is None else root


def _cascade_of(root: Any, name: str, follow: css.Follow) -> css.Cascade:
    """Collect the style sheets that the chapter `name` holds or links to."""
    cascade = css.Cascade(follow)
    for element in root.iter("{*}link", "{*}style"):
        relations = element.get("rel", "").lower().split()
        is_for_some = not css.is_for_every_screen(element.get("media", ""))
        is_conditional = is_for_some or "alternate" in relations
        if "stylesheet" in relations:
            cascade.add_link(element.get("href", ""), name, is_conditional)
        else:  # a <style>. Any other <link> is empty
            cascade.add_text(element.xpath("string()"), name, is_conditional)
    return cascade


def _remove_hidden(root: Any, cascade: css.Cascade) -> None:
    """Remove a chapter's hidden text, and its CSS."""
    hidings: dict[Any, css.Hiding] = {}  # by element, each parent before its children
    for wrapper in css.Element.from_xml_root(root).iter_subtree():
        element = wrapper.etree_element
        if wrapper.local_name in _ALWAYS_SHOWN or _is_note(element):
            hidings[element] = css.Hiding()
        else:
            outer = hidings.get(element.getparent(), css.Hiding())
            hidings[element] = outer.of_child(cascade.values_of(wrapper))

    # A hidden element that holds a shown one loses only its own text. Children are settled first.
    removed = list(root.iter("{*}style"))
    holders_of_shown = {root}
    for element, hiding in reversed(hidings.items()):
        element.attrib.pop("style", None)
        is_hidden = hiding.is_undisplayed or hiding.is_invisible
        if is_hidden:
            zipped.clear_own_text(element)
        if is_hidden and element not in holders_of_shown:
            removed.append(element)
        else:
            holders_of_shown.add(element.getparent())
    zipped.remove(root, removed)


def _wrap_strays_in_lists(root: Any) -> None:
    """Make an item of whatever else stands in a list, like an inner list. anydoc drops it."""
    for outer in list(root.iter("{*}ul", "{*}ol")):
        for stray in outer.xpath("*[local-name() != 'li']"):
            item = outer.makeelement("li")
            outer.replace(stray, item)
            item.append(stray)


def _separate_blocks(root: Any) -> None:
    """Put an empty paragraph at both ends of each block that anydoc would join to its neighbors."""
    for block in list(root.iter(*(f"{{*}}{tag}" for tag in _JOINED_BLOCKS))):
        opening = block.makeelement("p")
        opening.tail = block.text
        block.text = None
        block.insert(0, opening)
        block.append(block.makeelement("p"))


def _is_note(element: Any) -> bool:
    """Tell whether an element is a footnote or an endnote that a link can lead to."""
    if not element.get("id"):
        return False
    types = " ".join(element.get(name, "") for name in _TYPE_ATTRIBUTES)
    return not _NOTE_TYPES.isdisjoint(types.split())
