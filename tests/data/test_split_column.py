"""A `split` column gives the sets."""

import csv
import json
import re
from pathlib import Path

import pytest

from steadygpt import UserError
from tests.helpers import PARTS, corpus_of, peer, text_of, write_jsonl

MARKS = ["train"] * 6 + ["validation", "test", "train", "test"]
BY_PART = [[0, 1, 2, 3, 4, 5, 8], [6], [7, 9]]


def write(name, marks=MARKS, are_chats=False, column="split"):
    def row(number):
        text = f"Row <{number}> has its own words."
        return {"prompt": text, "completion": "Yes."} if are_chats else {"text": text}

    rows = [{column: mark} | row(number) for number, mark in enumerate(marks)]
    if name.endswith(".parquet"):
        peer("pyarrow.parquet").write_table(peer("pyarrow").Table.from_pylist(rows), name)
    elif name.endswith("sv"):
        with open(name, "w", newline="") as file:
            table = csv.DictWriter(file, rows[0], delimiter="\t" if ".tsv" in name else ",")
            table.writeheader()
            table.writerows(rows)
    else:
        lines = "\n".join(map(json.dumps, rows))
        Path(name).write_text(lines if name.endswith(".jsonl") else json.dumps(rows))
    return name


def rows_in(corpus):
    return [[int(n) for n in re.findall(r"<(\d+)>", text_of(corpus, part))] for part in PARTS]


@pytest.mark.parametrize("are_chats", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet"])
@pytest.mark.needs_addon("chat")
def test_the_column_gives_the_sets_in_every_format(suffix, are_chats):
    corpus = corpus_of(write(f"rows.{suffix}", are_chats=are_chats))
    assert rows_in(corpus) == BY_PART
    assert corpus.card.sources[0].files == 1
    assert (
        f"2 rows of rows.{suffix}: the test set, by the column 'split'." in corpus.card.warnings()
    )


def test_the_usual_spellings_count():
    marks = ["Train", "TRAIN ", "training", "train_sft", "", "train", "dev", "Test", "train"]
    assert rows_in(corpus_of(write("a.csv", [*marks, "held-out"], column="Split"))) == BY_PART


def test_a_set_that_no_row_is_in_is_split_off_the_training_rows():
    train, val, test = rows_in(corpus_of(write("a.csv", ["train"] * 30 + ["test"] * 2)))
    assert (len(train), len(val), test) == (27, 3, [30, 31])


def test_a_test_row_is_not_lost_as_the_duplicate_of_a_training_row():
    file = Path(write("a.csv"))
    file.write_text(file.read_text().replace("<0>", "<9>"))
    for dedup in ("none", "exact"):
        assert rows_in(corpus_of(file, dedup=dedup)) == [BY_PART[0][1:], *BY_PART[1:]]


def test_a_stated_set_takes_the_place_of_its_rows():
    corpus = corpus_of(write("a.csv"), test_path=write_jsonl("b.jsonl", ["Row <99>."]))
    assert rows_in(corpus) == [*BY_PART[:2], [99]]
    assert list(corpus.card.sources[0].dropped_documents.values()) == [2]


@pytest.mark.parametrize("marks", [["train", "fold 2"] * 15, ["test"] * 30])
def test_a_column_that_gives_no_sets_stops_and_can_be_ignored(steady, marks):
    flags = "prepare", "--data.path", write("a.csv", marks), "--json"
    steady(*flags).refused("--data.ignore_fields+ split")
    card = steady(*flags, "--data.ignore_fields+", "split").json()
    assert [card["parts"][part]["documents"] for part in PARTS] == [27, 3, 0]
    assert card["sources"][0]["notes"] == []


def test_a_name_and_a_column_that_disagree_stop():
    with pytest.raises(UserError, match=r"test\.csv, line 2.*training set.*name in the test set"):
        corpus_of(write("train.csv"), write("test.csv"))
