"""What a reader of a document never sees is not trained on, and all that a reader sees is."""

import io
import struct

import olefile
import pytest

from steadygpt import UserError
from steadygpt.addons.documents import office
from steadygpt.data.reading import opening
from tests.addons.documents import files
from tests.addons.documents.files import FIRST, corpus_from, documents_in, with_parts, write
from tests.helpers import ROOT

MINUTES = ROOT / "tests/fixtures/hidden_text/minutes"
# As LibreOffice prints each of those files, with its tracked changes accepted.
SHOWN_MINUTES = (
    "The baker weighed crème and мука. The oven was hot. The door stood open. She sold nine rye "
    "loaves by noon. Salt ran low. Ask the miller. flour yeast The shop shut at six. "
    "From the coast."
)


def words_in(name, content):
    (text,) = documents_in(write(name, content))
    return " ".join(text.split())


@pytest.mark.parametrize("suffix", [".doc", ".docx", ".odt", ".rtf"])
def test_a_file_that_libreoffice_wrote_gives_what_libreoffice_shows(suffix):
    assert words_in(f"a{suffix}", MINUTES.with_suffix(suffix).read_bytes()) == SHOWN_MINUTES


def test_the_cache_does_not_serve_an_earlier_reading(own_cache, monkeypatch):
    write("a.rtf", MINUTES.with_suffix(".rtf").read_bytes())
    with monkeypatch.context() as earlier:
        earlier.setattr(opening, "READING_VERSION", opening.READING_VERSION - 1)
        earlier.setattr(office, "_AS_SHOWN", {})
        assert "SECRET" in documents_in("a.rtf")[0]
        assert corpus_from("a.rtf").from_cache
    assert "SECRET" not in documents_in("a.rtf")[0]


@pytest.mark.parametrize("short_code", [0x41, 0x5C], ids=["deleted", "hidden"])
def test_a_quick_save_may_hide_a_whole_piece_of_a_doc(short_code):
    content = io.BytesIO(MINUTES.with_suffix(".doc").read_bytes())
    container = olefile.OleFileIO(content, write_mode=True)
    start, size = struct.unpack_from("<2I", container.openstream("WordDocument").read(), 0x1A2)
    table = bytearray(container.openstream("1Table").read())
    table[start + size - 2 : start + size] = short_code << 1, 1  # the only piece's modifier
    container.write_stream("1Table", bytes(table))
    with pytest.raises(UserError, match="empty"):
        corpus_from(write("a.doc", content.getvalue()))


RTF_CASES = {
    "switched off": r"one \v SECRET\v0 two",
    "reset": r"one \v SECRET\plain two",
    "across paragraphs": r"one {\v SECRET\par\pard SECRET} two",
    "shown inside": r"one {\v SECRET{\v0 two}SECRET}",
    "escapes": r"one {\v \'e9\u1078?\{\}\\\emdash\~}two",
    "deleted stays deleted": r"one {\deleted\v SECRET\v0 SECRET}two",
    "moved": r"one {\mvf SECRET}{\mvt two}",
    "comment": r"one {\*\annotation\plain SECRET{\footnote SECRET}}two",
    "text box": r"one {\v{\shp{\*\shpinst{\shptxt\plain SECRET}}}}two",
    "raw bytes": r"{\*\objdata\bin4 }\v }one {\v SECRET}two",
    "words like it": r"\viewkind1\vertalt one {\webhidden two}",
}


@pytest.mark.parametrize("case", RTF_CASES)
def test_rtf(case):
    assert words_in("a.rtf", rf"{{\rtf1\ansi {RTF_CASES[case]}\par {FIRST[:16]}}}") == (
        f"one two {FIRST[:16].strip()}"
    )


@pytest.mark.parametrize("text", [r"\s1 SECRET", r"\s2 SECRET", r"{\cs3 SECRET}"])
def test_rtf_text_that_only_its_style_hides_is_refused(text):
    styles = r"{\stylesheet{Normal;}{\s1\v Aside;}{\s2\sbasedon1 Heir;}{\*\cs3\v Whisper;}}"
    with pytest.raises(UserError, match=r"some programs hide.*save it as \.odt"):
        corpus_from(write("a.rtf", rf"{{\rtf1{styles}{files.OTHER_TEXT}\par {text}}}"))


def open_document(body, styles="", kind="text"):
    names = {name: name for name in ("office", "text", "style", "table", "presentation")}
    names |= {"draw": "drawing", "svg": "svg-compatible"}
    prefixes = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for prefix, name in names.items()
    )
    return files.zipped(
        {
            "mimetype": f"application/vnd.oasis.opendocument.{kind}",
            "content.xml": f"<office:document-content {prefixes}><office:automatic-styles>{styles}"
            f"</office:automatic-styles><office:body><office:{kind}>{body}</office:{kind}>"
            "</office:body></office:document-content>",
        }
    )


OPEN_DOCUMENT_CASES = {
    "section": '<text:section text:display="none"><text:p>SECRET</text:p></text:section>'
    '<text:section text:display="true"><text:p>shown</text:p></text:section>',
    "conditional section": '<text:section text:display="condition" text:is-hidden="true">'
    '<text:p>SECRET</text:p></text:section><text:section text:display="condition">'
    "<text:p>shown</text:p></text:section>",
    "paragraph": '<text:p><text:hidden-paragraph text:is-hidden="true"/>SECRET</text:p>'
    "<text:p><text:hidden-paragraph/>shown</text:p>",
    "field": '<text:p><text:hidden-text text:is-hidden="true" text:string-value="SECRET">SECRET'
    '</text:hidden-text><text:hidden-text text:string-value="shown"/></text:p>',
    "description": "<text:p><draw:rect><svg:desc>SECRET</svg:desc><text:p>shown</text:p>"
    "</draw:rect></text:p>",
    "inherited": '<text:p><text:span text:style-name="heir">SECRET</text:span>shown</text:p>',
}


@pytest.mark.parametrize("case", OPEN_DOCUMENT_CASES)
def test_open_document(case):
    styles = (
        '<style:style style:family="text" style:name="off">'
        '<style:text-properties text:display="none"/></style:style>'
        '<style:style style:family="text" style:name="heir" style:parent-style-name="off"/>'
    )
    body = f"{OPEN_DOCUMENT_CASES[case]}<text:p>{files.escaped(FIRST)}</text:p>"
    assert words_in("a.odt", open_document(body, styles)) == f"shown {FIRST}"


def test_a_hidden_slide_is_left_out():
    style = (
        '<style:style style:family="drawing-page" style:name="off">'
        '<style:drawing-page-properties presentation:visibility="hidden"/></style:style>'
    )
    slides = "".join(
        f'<draw:page draw:style-name="{name}"><draw:frame><draw:text-box><text:p>{text}</text:p>'
        "</draw:text-box></draw:frame></draw:page>"
        for name, text in [("off", "SECRET"), ("on", files.escaped(FIRST))]
    )
    assert words_in("a.odp", open_document(slides, style, "presentation")) == FIRST


def test_a_file_too_damaged_to_tell_what_it_hides_is_refused():
    content = open_document(f"<text:p>{files.escaped(FIRST)}</text:span>")
    with pytest.raises(UserError, match="damaged"):
        corpus_from(write("a.odt", content))


# Each has a style sheet, and a body that shows the one word "shown".
EPUB_CASES = {
    "attribute": ("", '<p hidden="">SECRET</p><p hidden="until-found">shown</p>'),
    "attribute undone": ("p { display: block }", '<p hidden="">shown</p>'),
    "id": ("#a { display: none }", '<p><b id="a">SECRET<br/></b>shown</p>'),
    "descendant": ("div p, [lang=la] { DISPLAY: None }", "<div><p>SECRET</p>shown</div>"),
    "two classes": (".a.b { display: none }", '<p class="a b">SECRET</p><p class="a">shown</p>'),
    "list item": (".a { display: none }", '<ul><li class="a">SECRET</li><li>shown</li></ul>'),
    "row": ("", '<table><tr hidden=""><td>SECRET</td></tr><tr><td>shown</td></tr></table>'),
    "code": ("", '<pre>shown<span style="display: none">SECRET</span></pre>'),
    "visibility": (
        "p { visibility: hidden } b { visibility: visible }",
        "<p>SECRET<i>SECRET<b>shown</b>SECRET</i></p>",
    ),
    "more specific": (
        "#a { display: block } .a { display: none }",
        '<p id="a" class="a">shown</p>',
    ),
    "important": (
        "b { display: none !important } i { display: none }",
        '<p><b style="display: inline">SECRET</b><i style="display: inline">shown</i></p>',
    ),
    "screen": ("@media screen { b { display: none } }", "<p><b>SECRET</b>shown</p>"),
    "in a block": (
        "@media all { i:empty {} b:first-child { display: none } }",
        "<b>SECRET</b>shown",
    ),
    "print": ("@media print { i { color: red } p { display: none } }", "<p>shown</p>"),
    "narrow screen": ("@media (max-width: 9px) { p { display: none } }", "<p>shown</p>"),
    "pseudo-element": ("p::before { display: none } p:unknown { display: none }", "<p>shown</p>"),
    "import": ('@import url("more.css");', '<p><b class="more">SECRET</b>shown</p>'),
    "namespace": (
        '@namespace e "http://www.idpf.org/2007/ops"; [e|type~="pagebreak"] { display: none }',
        '<p><b epub:type="pagebreak">SECRET</b>shown</p>',
    ),
    "picture": (
        "",
        '<p><svg xmlns="http://www.w3.org/2000/svg"><desc>SECRET</desc></svg>shown</p>',
    ),
    "on request": ("p { display: none } p:target { display: block }", "<p>shown</p>"),
    "until asked for": ("b, p:not(:target) { display: none }", "<p><b>SECRET</b>shown</p>"),
    "later": ("p { display: none } p { display: block }", "<p>shown</p>"),
    "wide screen": (
        "p { display: none } @media (min-width: 9px) { p { display: block } }",
        "<p>shown</p>",
    ),
    "container": (
        "p { display: none } @container (width > 9px) { p { display: block } }",
        "<p>shown</p>",
    ),
    "layer": (
        "p { display: block } @layer base { b, #a { display: none } }",
        '<p id="a"><b>SECRET</b>shown</p>',
    ),
    "nested": (
        "p { display: none; &.a { @media (width > 9px) { display: block } } b { display: none } }",
        '<p>SECRET</p><p class="a"><b>SECRET</b>shown</p>',
    ),
    "empty": ("p:empty, i:empty + b { display: none }", "<p><i></i><b>SECRET</b>shown</p>"),
    "any namespace": ("[*|a] { display: none }", "<p>shown</p>"),
    "far sibling": ("hr ~ p { display: none }", f"shown<hr/>{'<i></i>' * 2000}<p>SECRET</p>"),
    "pop-up note": ("", '<div hidden="">SECRET<p id="n" epub:type="footnote">shown</p></div>'),
    "not well-formed": ("", "<p hidden>SECRET<p>shown<br>"),
}


def book(css, body, doctype=""):
    chapter = (
        f'{doctype}<html xmlns="http://www.w3.org/1999/xhtml" '
        'xmlns:epub="http://www.idpf.org/2007/ops"><head><title/>'
        f'<link rel="stylesheet" href="the%20styles/é.css"/></head><body>{body}</body></html>'
    )
    more = '@import "é.css"; .more { display: none }'
    parts = {"0.xhtml": chapter, "the styles/é.css": css, "the styles/more.css": more}
    return with_parts(files.epub("", FIRST), parts)


@pytest.mark.parametrize("case", EPUB_CASES)
def test_epub(case):
    assert words_in("a.epub", book(*EPUB_CASES[case])) == f"shown {FIRST}"


ONLY_IN_BOOKS = ("import", "namespace", "pop-up note")
PAGE_CASES = {
    **{
        case: f"<style>{css}</style>{body}"
        for case, (css, body) in EPUB_CASES.items()
        if case not in ONLY_IN_BOOKS
    },
    "style last": '<p class="a">SECRET<p>shown<STYLE><!-- .a{display:none} --></STYLE>',
    "no sheet": '<p style="visibility: hidden">SECRET<b style="visibility: visible">shown</b>',
    "sheet for print": '<style media="print">p { display: none }</style><p>shown',
    "without scripts": "<noscript><style>p { display: none }</style></noscript><p>shown",
    "for Outlook": "<!--[if mso]><style>p { display: none }</style><![endif]--><p>shown",
    "until loaded": "<style>body { display: none }</style><p>shown",
    "after the end": "<style>b { display: none }</style><p>shown</p></html><b>SECRET</b>",
    "deep": f"<style>body b {{ display: none }}</style>{'<div>' * 3000}<b>SECRET</b>shown",
    "linked": '<link rel="stylesheet" href="a.css"><style>@import "a.css";</style><p>shown',
}


@pytest.mark.parametrize("case", PAGE_CASES)
def test_a_web_page_and_a_mail_in_html(case):
    write("a.css", "p { display: none }")
    page = f"<!DOCTYPE html>{PAGE_CASES[case]}"
    assert words_in("a.html", page) == "shown"
    assert words_in("a.eml", bytes(files.mail(page, subtype="html"))) == "shown"


@pytest.mark.parametrize("doctype", ["", '<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.1//EN" "a">'])
def test_a_chapter_keeps_its_entities_and_accents(doctype):
    body = '<p>crème&mdash;rye <b hidden="">&hellip;</b>&amp; salt</p>'
    assert words_in("a.epub", book("", body, doctype)) == f"crème—rye & salt {FIRST}"


def test_a_sloppy_package_and_a_missing_chapter_lose_no_other_chapter():
    items = "".join(f'<item id="c{n}" href="{n}.xhtml" opf:role="a"/>' for n in range(3))
    spine = "".join(f'<itemref idref="c{n}"/>' for n in range(3))
    package = f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>"
    content = with_parts(files.epub("shown", FIRST), {"book.opf": package})
    assert words_in("a.epub", content) == f"shown {FIRST}"
