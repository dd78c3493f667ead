"""Records give the same tokens however they were saved, and no setting is ignored."""

import csv
import gzip
import io
import json
import os
import re
from pathlib import Path

import pytest

from steadygpt import UserError
from tests.helpers import corpus_of, peer, text_of, write_jsonl

TEXTS = [f' Row {n}, "quoted";\tcafé|\nand a second line.' for n in range(30)]
CONFIG = "--config", "configs/gpt_small.yaml", "--data.context_length", 8, "--json"


def table(delimiter=",", before=(), between=(), header=("id", "text", "note"), **options):
    rows = [
        [{"id": n, "note": "x"}.get(name, text) for name in header] for n, text in enumerate(TEXTS)
    ]
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, **options)
    writer.writerows([*before, header, *rows[:9], *between, *rows[9:], *between])
    return out.getvalue()


def tokens(name, content, **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return corpus_of(name, **settings).card.tokens_sha256


@pytest.fixture
def expected():
    return corpus_of(write_jsonl("plain.jsonl", TEXTS)).card.tokens_sha256


LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)
SAVED = {
    "a.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "a.tsv": table("\t"),
    "mark.CSV": table(header=("text", "id")).encode("utf-8-sig"),
    "cp1252.csv": table(";").encode("cp1252"),
    "unicode text.txt": table("\t").encode("utf-16"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "title.csv": table(";", before=[["Posts, of May", "", ""], [], ["", "", ""]]),
    "title with the field.csv": "text,,\n" + table(),
    "title with commas.csv": "Posts, text, 2024\n" + table(";"),
    "pandas.csv": table(header=("id", "text")).replace("id,text", ",text"),
    "sep.csv": "sep=;\n" + table(";"),
    "empty rows.csv": table(between=[[], ["", "", ""]]),
    "joined.csv": table(between=[["id", "text", "note"]]),
    "one column.csv": table(";", header=("text",)),
    "spaced header.csv": table().replace("id,text,note", " id,text ,note"),
    "a.csv (1).gz": gzip.compress(table().encode()),
    "no suffix": table(),
    **dict.fromkeys(
        ("a.jsonlines", "a.jl", "a.jsonl.txt", "a.json-00000-of-00002", "lines"), LINES
    ),
    "a.jsonl (1).gz": gzip.compress(LINES.encode()),
    "strings.json": json.dumps(TEXTS, indent=1),
    "strings.txt": json.dumps(TEXTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_give_the_same_tokens_however_they_are_saved(name, expected):
    assert tokens(name, SAVED[name]) == expected


@pytest.mark.parametrize("path", ["/download", "/moved"])
def test_records_behind_any_url(serve, expected, path):
    def answer(handler):
        if handler.path == "/moved":
            handler.reply(b"", 302, Location="/download")
        else:
            handler.reply(LINES.encode())

    assert corpus_of(serve(answer)[0] + path).card.tokens_sha256 == expected


def test_tabs_without_quoting_keep_their_quotation_marks():
    texts = [f'"Go," said number {n}.' for n in range(30)]
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert tokens("a.tsv", content) == corpus_of(write_jsonl("a.jsonl", texts)).card.tokens_sha256


@pytest.mark.parametrize("last", ["note", "text"])
def test_a_quotation_mark_in_unquoted_tabs_joins_no_rows(last):
    texts = [f"Row {n} of the table" for n in range(30)]
    texts[3], texts[20] = '"A quote begins', 'and it ends here"'
    rows = [["text", "note"], *([text, "x"] for text in texts)]
    content = "".join("\t".join(row[::-1] if last == "text" else row) + "\n" for row in rows)
    assert tokens("a.tsv", content) == corpus_of(write_jsonl("a.jsonl", texts)).card.tokens_sha256


def test_a_line_can_be_a_document():
    names = [f"Name {n}" for n in range(40)]
    found = tokens("a.txt", "\r\n".join(names) + "\r\n\r\n", format="lines")
    assert found == corpus_of(write_jsonl("a.jsonl", names)).card.tokens_sha256


def test_the_format_can_be_stated_for_each_source():
    tokens("a.csv", table())
    card = corpus_of("a.csv", "a.csv", format=["text", "csv"]).card
    assert [source.format for source in card.sources] == ["text", "records"]
    with pytest.raises(UserError, match="2 entries, for 1 source"):
        corpus_of("a.csv", format=["text", "csv"])


def test_prose_that_looks_a_little_like_records_stays_prose():
    for start in ("id, text, and more\nA line.\n", '{"text": "a"}\nA line.\n', "[1] A note.\n"):
        tokens("a.txt", text := start + "More of it, and then more.\nThe end.\n" * 9)
        assert text.startswith(text_of(corpus_of("a.txt"), "train"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(";", header=("id", "body"))),
        ("a.jl", LINES.replace("text", "body")),
        ("a.txt", table("\t", header=("id", "body", "note"))),
        ("a.json", json.dumps([{"id": "a1", "body": text} for text in TEXTS])),
    ],
    ids="abcd",
)
def test_without_the_field_the_one_field_of_text_is_read_unless_another_was_stated(
    steady, expected, name, content
):
    assert tokens(name, content) == expected
    prepare = "prepare", *CONFIG, "--data.path", name
    assert "'body'" in steady(*prepare).ok().err
    for field in ("text", "other"):
        steady(*prepare, "--data.text_field", field).refused(f"no field '{field}'", "'body'")
    Path("all.yaml").write_text(
        steady("fit", *prepare[1:5], "--data.path", name, "--print_config").out
    )
    steady("prepare", "--config", "all.yaml").ok()  # as a run's config.yaml lists every setting


def test_parquet_gives_its_one_column_of_text(expected):
    pyarrow, parquet = peer("pyarrow"), peer("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"id": range(30), "body": TEXTS}), "a.parquet")
    assert corpus_of("a.parquet").card.tokens_sha256 == expected


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.csv", "riddle,hint", "How many steps are in row {}?,Count them from the top."),
        ("a.csv", "title,body", "The title,The body of post {}."),
        ("a.txt", "title\tbody", "The title\tThe body of post {}."),
        ("a.csv", "width,height", "{},7"),
        ("a.csv", "0,This table has no header.", "{},It goes on."),
    ],
)
def test_a_table_without_one_column_of_text_is_refused_by_its_columns(name, header, row):
    content = "\n".join([header, *map(row.format, range(30))])
    with pytest.raises(UserError, match=r"found: .*data\.format to text") as refusal:
        tokens(name, content)
    assert all(repr(column) in str(refusal.value) for column in re.split("[,\t]", header))
    assert content.startswith(text_of(corpus_of(name, format="text"), "train"))


@pytest.mark.parametrize("setting", ["text_field=body", "text_field=text"])
def test_a_setting_that_no_source_uses_is_named(steady, setting):
    notice = steady("prepare", *CONFIG, f"--data.{setting}").ok().err
    assert "No effect" in notice and setting.partition("=")[0] in notice


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("2,one, two", "3 cells"),
        ("the rest of a row", "1 of the header's 2"),
        ('2,"open', "damaged"),
        ('2,"a" b', "damaged"),
    ],
)
def test_a_damaged_row_is_named_by_its_line(row, named):
    with pytest.raises(UserError, match=f"a.csv, line 5: .*{named}"):
        tokens("a.csv", f'Title\nid,text\n1,"two\nlines"\n{row}\n3,more\n')


def test_a_notebook_is_read_with_a_notice():
    tokens("a.ipynb", '{"cells": []}\n' * 9)
    assert "read with its markup" in corpus_of("a.ipynb").card.warnings()[0]


def test_a_broken_link_and_a_cut_array_are_named(story):
    Path("in").mkdir()
    Path("in/a.txt").write_text(story[:999])
    Path("in/b.json").write_text(json.dumps([{"option": text} for text in TEXTS])[:-50])
    os.symlink("nowhere", "in/c.txt")
    card = corpus_of("in").card
    assert card.sources[0].skipped_files == {"damaged JSON": 1, "a broken link": 1}
    assert "b.json: skipped" in card.warnings()[0] and "c.txt: skipped" in card.warnings()[1]
    for name, named in (("in/b.json", "damaged"), ("in/c.txt", "broken link")):
        with pytest.raises(UserError, match=named):
            corpus_of(name)
    Path("in/b.json").write_text(json.dumps([{"text": text} for text in TEXTS])[:-50])
    with pytest.raises(UserError, match=r"b\.json is damaged"):  # its texts would be lost
        corpus_of("in")


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_a_damaged_parquet_page_is_named(compression):
    pyarrow, parquet = peer("pyarrow"), peer("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"text": TEXTS}), "a.parquet", compression=compression)
    whole = Path("a.parquet").read_bytes()
    for start in (6, 60):
        with pytest.raises(UserError, match=r"a\.parquet is damaged"):
            tokens("a.parquet", whole[:start] + b"\xff" * 40 + whole[start + 40 :])


def test_a_cell_that_equals_the_field_is_not_the_header():
    tokens("a.csv", "id,type,body\n" + "".join(f"{n},text,Some words {n}.\n" for n in range(50)))
    assert "'body' (left out: 'id', 'type')" in corpus_of("a.csv").card.warnings()[0]


def test_records_inside_an_object_are_to_be_unwrapped():
    with pytest.raises(UserError, match="nothing around them"):
        tokens("a.json", json.dumps({"data": [{"text": "a"}]}, indent=1))
