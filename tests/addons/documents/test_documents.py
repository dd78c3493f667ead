"""Each kind of document gives its text, and one that cannot is named."""

import gzip
import zipfile

import pytest

from steadygpt import UserError
from steadygpt.addons.documents import limits
from tests.addons.documents import files
from tests.addons.documents.files import FIRST, SECOND, corpus_from, documents_in, notices_of, write
from tests.helpers import corpus_of, text_of

PARAGRAPHS = f"{FIRST}\n\n{SECOND}\n"
KINDS = {
    "a.pdf": (files.pdf([FIRST], [SECOND]), f"{FIRST}\n{SECOND}\n"),
    "a.docx": (files.word(FIRST, SECOND), PARAGRAPHS),
    "a.odt": (files.open_document(FIRST, SECOND), PARAGRAPHS),
    "a.epub": (files.epub(FIRST, SECOND), PARAGRAPHS),
    "a.rtf": (files.rtf(FIRST, SECOND).encode(), PARAGRAPHS),
    "a.html": (files.page(FIRST, SECOND).encode(), PARAGRAPHS),
    "a.eml": (bytes(files.mail(PARAGRAPHS, cte="base64")), PARAGRAPHS),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_document_gives_its_text_under_any_name_and_packed(name):
    content, text = KINDS[name]
    assert documents_in(write(name, content)) == [text]
    assert documents_in(write("download", content)) == [text]
    assert documents_in(write(f"{name}.gz", gzip.compress(content))) == [text]


def test_the_card_says_what_was_opened_and_by_which_library(steady):
    for name, (content, _) in KINDS.items():
        write(f"in/{name}", content)
    write("other.txt", files.OTHER_TEXT)
    arguments = "prepare", "--data.path=in", "--data.val_path=other.txt", "--data.context_length=8"
    assert "opened 1 file: PDF" in steady(*arguments).ok().out
    source = steady(*arguments, "--json").json()["sources"][0]
    assert source["files"] == sum(source["opened_files"].values()) == len(KINDS)
    readers = {"chardet", "firecrawl-anydoc", "lxml", "pypdfium2"}
    assert set(source["libraries"]) == readers | {"cssselect2", "olefile", "tinycss2"}


@pytest.mark.parametrize("name", ["a.html", "a.eml", "a.rtf"])
def test_the_format_text_reads_a_file_raw(name):
    content, text = KINDS[name]
    assert documents_in(write(name, content)) == [text]
    assert documents_in(name, format="text") == [content.decode()]


def test_the_format_text_on_a_pdf_says_what_to_do():
    with pytest.raises(UserError, match=r"a PDF.*data.format auto"):
        documents_in(write("a.pdf", KINDS["a.pdf"][0]), format="text")


def test_the_format_lines_takes_the_lines_of_the_text():
    assert documents_in(write("a.docx", KINDS["a.docx"][0]), format="lines") == [FIRST, SECOND]


def test_a_table_has_a_line_for_each_row():
    cells = "".join(f"<w:tc>{files.word_paragraph(text)}</w:tc>" for text in ("rye", "4 kg"))
    table = f"<w:tbl><w:tr>{cells}</w:tr><w:tr>{cells}</w:tr></w:tbl>"
    text = f"{FIRST}\n\nrye\t4 kg\nrye\t4 kg\n"
    assert documents_in(write("a.docx", files.word(FIRST, more=table))) == [text]


def test_an_ebook_of_project_gutenberg_loses_its_licence():
    marker = "*** {} OF THE PROJECT GUTENBERG EBOOK BREAD ***"
    book = files.epub("Title: Bread", marker.format("START"), FIRST, marker.format("END"), "Terms")
    assert documents_in(write("a.epub", book))[0].strip() == FIRST


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("<dl><dt>Rye</dt><dd>dark</dd><dt>Oats</dt><dd>pale</dd></dl>", "Rye dark Oats pale"),
        ("Rye<div><i>O</i>ats</div><div>Salt</div>Flour", "Rye Oats Salt Flour"),
        ("<table><tr><td><div>Rye</div><div>Oats</div></td></tr></table>", "Rye Oats"),
        ("<figure><figcaption>Rye</figcaption></figure><aside>Oats</aside>", "Rye Oats"),
        ("<ul><li>Rye</li><ol><li>dark</li></ol><div><li>Oats</li></div></ul>", "Rye dark Oats"),
        ("<p><ruby>麦<rp>(</rp><rt>むぎ</rt><rp>)</rp></ruby>茶</p>", "麦茶"),
    ],
)
def test_an_ebook_has_the_words_of_the_same_web_page(body, words):
    chapter = files.page(SECOND).replace("<body>", f"<body>{body}")
    expected = f"{words} {SECOND}".split()
    book = files.with_parts(files.epub(""), {"0.xhtml": chapter})
    assert documents_in(write("a.epub", book))[0].split() == expected
    assert documents_in(write("a.html", chapter))[0].split() == expected


def test_a_page_without_text_does_not_lose_the_rest():
    write("a.pdf", files.pdf([FIRST], None, [SECOND]))
    assert documents_in("a.pdf") == [f"{FIRST}\n{SECOND}\n"]
    assert "a.pdf: some pages have no readable text" in notices_of("a.pdf")


def test_a_long_pdf_has_each_page_once_and_split_words_joined():
    write(
        "a.pdf", files.pdf(*([f"Page {number} of the bak-", "ery book"] for number in range(450)))
    )
    (text,) = documents_in("a.pdf")
    assert text.splitlines() == [f"Page {number} of the bakery book" for number in range(450)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scan.pdf", files.pdf(None, None), "scanned"),
        ("secret.pdf", files.pdf([FIRST], is_locked=True), "locked"),
        ("half.pdf", files.pdf([FIRST])[:150], "damaged"),
        ("half.pdf.gz", gzip.compress(files.pdf([FIRST]))[:-40], "damaged"),
        ("secret.docx", files.LOCKED_WORD, "locked"),
        ("half.docx", files.word(FIRST)[:500], "damaged"),
        ("half.epub", files.epub(FIRST)[:300], "damaged"),
        ("pictures.docx", files.word(), "scanned or empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_gives_no_text_is_refused_alone_and_named_in_a_folder(name, content, cause):
    write(f"in/{name}", content)
    with pytest.raises(UserError, match=f"{name} is .*{cause}"):
        documents_in(f"in/{name}")
    write("in/sound.pdf", files.pdf([SECOND]))
    if not name.endswith(".gz"):  # a broken gzip stops the command, whatever it holds
        assert documents_in("in") == [SECOND + "\n"]
        assert f"{name}: skipped, as" in notices_of("in") and cause in notices_of("in")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("deep.html", "<div>" * 6000),
        ("rules.html", "<html><style>" + "a, b {" * 40),
        ("deep.docx", files.word(FIRST, more="<w:sdt>" * 300 + "</w:sdt>" * 300)),
        ("large.pdf.gz", gzip.compress(files.pdf([FIRST]) + bytes(10**5))),
        ("large.mbox", files.mailbox(files.mail("word\n" * 10**5))),
    ],
    ids=["html", "css", "docx", "pdf", "mbox"],
)
def test_a_document_past_a_limit_is_refused_and_can_be_excluded(monkeypatch, name, content):
    monkeypatch.setattr(limits, "MOST_DOCUMENT_BYTES", 10**5)
    write(f"in/{name}", content)
    write("in/sound.txt", FIRST)
    with pytest.raises(UserError, match=f"{name} .*limit.*data.exclude"):
        documents_in("in")
    assert documents_in("in", exclude=name) == [FIRST]


PAGE = """<!DOCTYPE html><!-- a > b --><meta charset="{}"><title>Tab</title>
<style>p {{ color: red }}</style><script>let a = "<p>code</p>";</script>
<nav><a href="/">Home</a></nav><div role="navigation">Menu</div>
<article><h1>Rye   bread</h1><p>The ca<b>fé</b> opens
 at&nbsp;six &amp; shuts&hellip;<br>late.<p hidden>Hidden<p>Bring:<ul><li>flour<li>salt</ul>
<pre>if warm:
    bake()</pre><table><tr><td>rye<td>4 kg<tr><td>oats<td>2 kg</table>
<footer>By Ann</footer></article><footer>Imprint</footer></body></html><p>A late word."""
PAGE_TEXT = (
    "Rye bread\n\nThe café opens at six & shuts…\nlate.\n\nBring:\n\nflour\nsalt\n\n"
    "if warm:\n    bake()\n\nrye\t4 kg\noats\t2 kg\n\nBy Ann\n\nA late word.\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_a_web_page_gives_what_a_browser_shows_without_navigation(encoding):
    content = PAGE.format(encoding).replace("\n", "\r\n").encode(encoding)
    assert documents_in(write("saved", content)) == [PAGE_TEXT]


@pytest.mark.parametrize(
    "text",
    [
        "From 6:30 the mill was open to all\nAnn: the baker's daughter.\n",
        "From the mill came Ann.\nShe said: good morning.\n",
        "From: Ann\nTo: Bo\nSubject: a memo\n\n> Bake more.\n",
        '<p align="center">A logo</p>\n\n# A README\n',
        "A page begins with <html>.\n",
        "<doc>A note</doc>\n",
        "from: the mill\nreceived: on Monday\n\nsacks: 4\n",
    ],
)
def test_text_that_only_resembles_a_document_stays_as_it_is(text):
    assert documents_in(write("notes", text)) == [text]


def test_a_wiki_dump_gives_its_articles():
    dump = files.wiki_dump(FIRST, 'Rye\n\n<a href="Rye">Rye</a> is < wheat.')
    cut_short = f'{dump}<doc id="9" title="c">\n{SECOND}'
    articles = [FIRST + "\n", "Rye\n\nRye is < wheat.\n", SECOND + "\n"]
    assert documents_in(write("AA/wiki_00", cut_short)) == articles


@pytest.mark.parametrize("kind", ["mailbox", "wiki dump"])
def test_one_file_of_mails_or_articles_is_split_by_document(kind):
    texts = [f"On day {day} the baker sold {day * 7} loaves.\n" for day in range(60)]
    content = files.mailbox(*map(files.mail, texts))
    corpus = corpus_of(write("all", content if kind == "mailbox" else files.wiki_dump(*texts)))
    assert corpus.card.sources[0].split == "documents"
    train, val = (text_of(corpus, part).split("<|endoftext|>") for part in ("train", "val"))
    assert val and sorted(train + val) == sorted(texts)


@pytest.mark.slow
def test_evaluate_scores_a_documents_text(steady, unbroken):
    scores = [
        steady("evaluate", unbroken.run(), "--text", write(name, content), "--json").json()
        for name, content in (("a.docx", KINDS["a.docx"][0]), ("a.txt", PARAGRAPHS))
    ]
    assert scores[0]["loss"] == scores[1]["loss"]


def test_a_folder_of_plain_text_names_no_library():
    source = corpus_from(write("a.txt", FIRST)).card.sources[0]
    assert not source.libraries and not source.opened_files


def test_a_word_file_keeps_its_unbreakable_hyphens_and_loses_its_hidden_text():
    runs = (
        "<w:r><w:t>well</w:t><w:noBreakHyphen/><w:t>known</w:t></w:r>"
        "<w:r><w:rPr><w:vanish/></w:rPr><w:t>secret</w:t><w:noBreakHyphen/></w:r>"
        '<w:r><w:rPr><w:vanish w:val="0"/></w:rPr><w:t>, and shown</w:t></w:r>'
    )
    hidden_mark = "<w:pPr><w:rPr><w:vanish/></w:rPr></w:pPr>"  # which hides no run
    content = files.word(FIRST, more=f"<w:p>{hidden_mark}{runs}</w:p>")
    assert documents_in(write("a.docx", content)) == [f"{FIRST}\n\nwell-known, and shown\n"]


def test_a_word_file_loses_the_text_that_its_styles_hide():
    styles = (
        '<w:styles xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
        '<w:style w:styleId="Note"><w:rPr><w:vanish/></w:rPr></w:style>'
        '<w:style w:styleId="Heir"><w:basedOn w:val="Note"/></w:style>'
        '<w:style w:styleId="Plain"/></w:styles>'
    )
    paragraphs = (
        '<w:p><w:pPr><w:pStyle w:val="Heir"/></w:pPr><w:r><w:t>secret</w:t></w:r></w:p>'
        '<w:p><w:r><w:rPr><w:rStyle w:val="Note"/></w:rPr><w:t>secret</w:t></w:r>'
        '<w:r><w:rPr><w:rStyle w:val="Plain"/></w:rPr><w:t>shown</w:t></w:r></w:p>'
    )
    write("a.docx", files.word(FIRST, more=paragraphs))
    with zipfile.ZipFile("a.docx", "a") as document:
        document.writestr("word/styles.xml", styles)
    assert documents_in("a.docx") == [f"{FIRST}\n\nshown\n"]


def test_the_format_text_calls_no_document_an_archive():
    write("a.odt", files.zipped({"content.xml": "<a/>"}))
    with pytest.raises(UserError, match=r"an OpenDocument file.*data.format auto"):
        documents_in("a.odt", format="text")
