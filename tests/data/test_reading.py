import codecs
import gzip
import io
import json
import os
import unicodedata
import zipfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from steadygpt import UserError
from steadygpt.data.reading import documents, json_parsing, records
from steadygpt.data.reading.decoding import normalized_blocks
from tests.helpers import corpus_of, peer, text_of, without_plots, write_jsonl

CLEAN = "“Le café est prêt,” dit-elle — à côté.\nThe naïve keeper said no more.\n" * 20
RUSSIAN = (
    "На берегу реки стоял старый дом. Каждое утро девочка выходила к воде и считала ступени.\n"
    "Потом она проверяла верёвку и лодку, а вечером записывала всё в маленькую чёрную книгу.\n"
) * 4
JAPANESE = (
    "川のそばに古い家がありました。毎朝、女の子は水のところへ行って、石の階段を数えました。\n"
    "それから舟を調べて、夜になると小さな黒い本に全部書きました。\n"
) * 4
POLISH = "Dziewczynka zeszła nad wodę i policzyła stopnie. Łódź była sucha, a lina cała.\n" * 9
CZECH = "Děvče šlo k řece a počítalo schody. Loďka byla suchá a převozník ještě spal.\n" * 9


def read(content, name="text.txt", **settings):
    Path(name).write_bytes(content)
    corpus = corpus_of(name, split="cut", **settings)
    return text_of(corpus, "train") + text_of(corpus, "val")


SAVED_AS = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    **{name: CLEAN.encode(name) for name in ("utf-32", "utf-32-le", "utf-32-be")},
    "utf-16-be with a mark": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "gzip": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "zstd": zstandard.compress(CLEAN.encode()),
    "zstd in two frames": b"".join(zstandard.compress(t.encode()) for t in (CLEAN[:9], CLEAN[9:])),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_any_way_of_saving_gives_the_clean_text(form):
    assert read(SAVED_AS[form]) == CLEAN


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(RUSSIAN, "cp1251"), (RUSSIAN, "utf-16-le"), (JAPANESE, "cp932"), (JAPANESE, "utf-16-be")],
    ids=lambda value: value if value.isascii() else "",
)
def test_other_scripts(text, encoding):
    assert read(text.encode(encoding)) == text


def test_an_inferred_encoding_is_announced_every_time():
    Path("old.txt").write_bytes(CLEAN.encode("cp1252"))
    for _ in range(2):
        assert "old.txt: read as cp1252" in corpus_of("old.txt").card.warnings()[0]


LITHUANIAN = (
    "Mergaitė nuėjo prie upės ir suskaičiavo laiptus. Valtis buvo sausa, o virvė sveika.\n" * 9
)
GREEK = "Το κορίτσι κατέβηκε στο ποτάμι και μέτρησε τα σκαλιά. Η βάρκα ήταν στεγνή.\n" * 9
ARABIC = "نزلت الفتاة إلى النهر وعدت الدرجات. كان القارب جافا وكان الحبل سليما في الصباح.\n" * 9
NUMBERED = "".join(f"Plain words, {n * n}.\n" for n in range(16_000))
CODE_PAGES = [
    *((POLISH, "cp1250"), (CZECH, "cp1250"), (LITHUANIAN, "cp1257"), (GREEK, "iso8859_7")),
    *((RUSSIAN, "iso8859_5"), (RUSSIAN, "mac_cyrillic"), (ARABIC, "iso8859_6")),
    *((JAPANESE, "iso2022_jp"), (NUMBERED + CLEAN, "cp1252")),
]


@pytest.mark.parametrize(("text", "encoding"), CODE_PAGES, ids=[name for _, name in CODE_PAGES])
def test_a_code_page_is_inferred_with_a_line_as_it_was_read(text, encoding):
    assert read(text.encode(encoding)) == text
    line = next(line for line in text.splitlines() if not line.isascii())
    assert f'as in "{line[:25]}' in corpus_of("text.txt", split="cut").card.warnings()[0]
    assert read(text.encode(encoding), encoding=encoding) == text


@pytest.mark.parametrize("stated", ["utf-16", "utf-16-be", "cp1251", "utf-32"])
def test_a_stated_encoding_is_used_only_for_the_files_that_need_it(stated, story):
    Path("in").mkdir()
    for name, text in (
        ("ascii", story[:500]),
        ("utf-8", CLEAN),
        ("utf-16", CLEAN),
        (stated, RUSSIAN),
    ):
        Path("in", f"{name}-{len(text)}.txt").write_bytes(text.encode(name))
    tokens = corpus_of("in", encoding=stated).card.tokens_sha256
    assert tokens == corpus_of("in").card.tokens_sha256


def test_utf16_with_neither_mark_nor_line_end_is_read_once_it_is_stated():
    text = JAPANESE.replace("\n", "")
    assert read(text.encode("utf-16-le"), encoding="utf-16") == text


def test_a_declared_charset_does_not_beat_valid_utf8():
    text = "# -*- coding: latin-1 -*-\n" + NUMBERED + CLEAN
    assert read(text.encode()) == text


@pytest.mark.parametrize("copies", [1, 300])
@pytest.mark.parametrize(
    "tail",
    [bytes(5000), CLEAN.encode("utf-16") * 9, ("plain " * 999).encode("utf-16-le")[1:]],
    ids="abc",
)
def test_zeros_or_utf16_behind_utf8_are_refused_with_their_offset(copies, tail):
    good = CLEAN.encode() * copies
    with pytest.raises(UserError, match=f"offset {len(good)}"):
        read(good + tail)


def test_damage_deep_in_utf8_is_not_taken_for_another_encoding():
    good = CLEAN.encode() * 300
    with pytest.raises(UserError, match=f"offset {len(good)}"):
        read(good + b"\xff" + good)


@given(st.lists(st.text("ae\u0301\u0323\u1100\u1161\u11a8 \n", max_size=4)))
def test_accents_compose_across_blocks(blocks):
    assert "".join(normalized_blocks(blocks)) == unicodedata.normalize("NFC", "".join(blocks))


def word_file():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<w/>")
    return packed.getvalue()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "a PNG image"),
        (b"\xff\xd8\xff\xe0" + bytes(99), "a JPEG image"),
        (bytes(range(256)) * 9, "a binary file"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged or incomplete"),
        (zstandard.compress(CLEAN.encode())[:-20], "damaged or incomplete"),
        (b" \n\n", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused_as_what_it_is(content, named):
    with pytest.raises(UserError, match=named):
        read(content)


def test_a_document_is_never_read_raw():
    for content, named in (
        (b"%PDF-1.7\n" + b"text " * 99, "a PDF"),
        (word_file(), "a Word document"),
    ):
        with pytest.raises(UserError, match=named):
            read(content, format="text")


def test_a_folder_is_read_in_code_point_order_and_skips_are_counted():
    for name in ("b.txt", "Z.md", "a/z.txt", "a b [1].txt", "e\u0301.txt", "f.txt", ".hidden"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(f"This is {name}. " * 3, encoding="utf-8")
    Path("in/picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    Path("in/info.json").write_text('{\n"rows": 3\n}')
    os.symlink("..", "in/a/circle")
    corpus = corpus_of("in")
    names = [text.split(". ")[0][8:] for text in text_of(corpus, "train").split("<|endoftext|>")]
    assert names == ["Z.md", "a/z.txt", "a b [1].txt", "b.txt", "f.txt", "é.txt"]
    skipped = {"hidden": 1, "a PNG image": 1, "JSON without text records": 1}
    assert corpus.card.sources[0].skipped_files == skipped
    assert any("picture.png: skipped, as a PNG image" in note for note in corpus.card.warnings())
    assert corpus_of("in/*.txt").card.sources[0].files == 4
    assert corpus_of("in/a b [1].txt").card.sources[0].files == 1


def test_a_literal_end_of_text_separates_documents(monkeypatch):
    monkeypatch.setattr(documents, "BLOCK", 7)  # so that markers straddle blocks
    Path("a.txt").write_text("one one<|endoftext|>two two<|endoftext|>\n<|endoftext|>three three")
    corpus = corpus_of("a.txt")
    assert corpus.tokens("train").tolist().count(256) == 2
    assert text_of(corpus, "train").startswith("one one<|endoftext|>two two<|endoftext|>three")


def test_json_lines_and_parquet_give_the_same_tokens(steady):
    pyarrow, parquet = peer("pyarrow"), peer("pyarrow.parquet")
    texts = [f"Document {i}.\r\nCafe\u0301." for i in range(30)] + [None]
    parquet.write_table(pyarrow.table({"body": texts}), "a.parquet")
    lines = "\n\n".join(json.dumps({"id": 1, "body": text}) for text in texts)
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    a, b = (corpus_of(name, text_field="body") for name in ("a.parquet", "a.jsonl.gz"))
    assert a.card.tokens_sha256 == b.card.tokens_sha256
    Path("a.json").write_text(json.dumps([{"body": text} for text in texts], indent=2))
    assert corpus_of("a.json", text_field="body").card.tokens_sha256 == a.card.tokens_sha256
    assert text_of(a, "val").endswith(".\nCafé.")
    assert a.card.sources[0].dropped_documents == {"empty": 1}
    typed = steady("prepare", "--data.path=a.parquet", "--data.text_field=text")
    typed.refused("no field 'text' (found: 'body')", "--data.text_field")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"body": "a"}', "no field 'text'"),
        ('{"text": 3}', "holds a int"),
        ('["a"]', "not an object"),
        ('{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "limit of 100 levels"),
        ("[" * 5000, "limit of 100 levels"),
        ('{"text": "' + "a" * 9000 + '"}', "limit of 8,000 characters"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_record_is_named_by_file_and_line(line, named, monkeypatch):
    for module in json_parsing, records:
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 8000)
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{named}"):
        read(f'{{"text": "fine"}}\n\n{line}\n'.encode(), "a.jsonl")


def test_half_a_surrogate_pair_is_replaced_with_a_notice():
    corpus = corpus_of(write_jsonl("a.jsonl", ["a cut \ud83d emoji and more text"]))
    assert "cut \ufffd emoji" in text_of(corpus, "train")
    assert "surrogate" in corpus.card.warnings()[0]


@pytest.mark.parametrize(
    ("good", "damage"),
    [("It costs \ufffd2.\n" * 40, b"\xfd\xfd"), ("Un café.\n" * 6, bytes(range(0xC0, 0xFF)) * 3)],
    ids=["beside replacement characters", "more broken bytes than accents"],
)
def test_damaged_utf8_gives_its_offset(good, damage):
    with pytest.raises(UserError, match=f"offset {len(good.encode())}"):
        read(good.encode() + damage + b" And the rest.\n")


def test_damaged_utf8_is_not_sent_to_a_code_page_and_is_quoted_if_one_is_stated():
    damaged = "Grüße aus Köln.\n".encode() * 20 + b"\xff"
    with pytest.raises(UserError, match=r"offset 380\. It is damaged"):
        read(damaged)
    assert "GrÃ¼" in corpus_of("text.txt", encoding="cp1252").card.warnings()[0]


def test_reports_exports_and_lock_files_among_the_text_are_not_read(steady, unbroken, story):
    Path("in").mkdir()
    Path("in/story.txt").write_text(story)
    before = corpus_of("in").card.tokens_sha256
    steady("export", unbroken.run(), "--format=hf", "--output=in/model").ok()
    steady("export", unbroken.run(), "--format=gguf", "--output=in/model.gguf").ok()
    with without_plots():
        steady("report", unbroken.run(), "--output=in/report").ok()
    Path("in/~$story.docx").write_bytes("Ann Lee ".encode("utf-16") * 9)
    for backup in ("a.txt~", "a.txt.bak", "#a.md#"):
        Path("in", backup).write_text("An earlier draft.")
    assert corpus_of("in").card.tokens_sha256 == before
