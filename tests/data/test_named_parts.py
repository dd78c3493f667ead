"""The names of files and folders give the three parts, where they are meant to."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from steadygpt.data.card_text import describe_card
from tests.helpers import PARTS, corpus_of, text_of, write_jsonl


def write(names):
    """Each file says its own number in many ways."""
    for number, name in enumerate(names):
        (file := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        lines = [f"<{number}> has line {line * line}.\n" for line in range(25)]
        if file.suffix == ".bin":
            np.array(list("".join(lines).encode()), "<u2").tofile(file)
        elif file.suffix == ".json":
            file.write_text(json.dumps([{"prompt": "Say.", "completion": each} for each in lines]))
        elif file.suffix == ".jsonl":
            write_jsonl(file, lines)
        else:
            file.write_text("".join(lines))


def files_in(corpus):
    return [sorted({int(n) for n in re.findall(r"<(\d+)>", text_of(corpus, p))}) for p in PARTS]


@pytest.mark.parametrize(
    "names",
    [
        "train.bin val.bin test.bin",
        "train.json valid.json test.json",
        "wiki.train.raw wiki.valid.raw wiki.test.raw",
        "data/train-00-of-01.jsonl data/validation-00-of-01.jsonl data/test-00-of-01.jsonl",
        "Train/a.py Dev/a.py Test/a.py",
        "trainSet.txt my_dev.jsonl test_hard.txt",
        "contest.txt val.txt test.txt",
        "traindata.txt valdata.txt testdata.txt",
        "wikitrain.txt wikivalid.txt wikitest.txt",
        "wiki.train wiki.dev wiki.test",
        "tales.jsonl tales_val.jsonl tales_test.jsonl",
    ],
)
@pytest.mark.needs_addon("chat")
def test_names_give_the_three_parts(names):
    write(names := names.split())
    for paths in (
        ["in"],
        [f"in/{name.partition('/')[0] if '.py' in name else name}" for name in names],
    ):
        corpus = corpus_of(*paths, test_fraction=0.2)
        assert files_in(corpus) == [[0], [1], [2]]
        assert "line 576" in text_of(corpus, "train")
        assert sum("by its name" in note for note in corpus.card.warnings()) == 2


@pytest.mark.parametrize(
    "names",
    [
        "contest.txt testament.txt interval.txt",
        "a.txt b.txt c.txt night_train.txt the_acid_test.txt",
        "train.py test.py test_train.py test/data.txt requirements.txt requirements-dev.txt",
        "test.txt",
        "test_1.txt test_2.txt",
    ],
)
def test_other_names_do_not(names):
    write(names.split() + ["z.py"] * (".py" in names))
    corpus = corpus_of("in", split="interleaved")
    assert len(files_in(corpus)[0]) >= len(names.split()) and not files_in(corpus)[2]


@pytest.mark.parametrize(
    "names",
    [
        ["Turing test.txt", "Turing.txt"],
        ["Turing_test.txt", "Turing.txt", "Hopper.txt"],
        ["validation.md", "training.md", "install.md"],
        ["test.md", "train.md", "index.md"],
        ["holdout.txt", "train.txt"],
        ["held_out.jsonl", "chats.jsonl"],
        ["test.txt", "bus.txt", "car.txt", "train.txt", "ship.txt"],
        ["wiki_test.txt", "corpus.txt"],
        ["dev.txt", "corpus.txt"],
    ],
)
def test_a_name_with_two_readings_stops_and_each_way_out_works(steady, names):
    write(names)
    doubtful = f"in/{names[0]}"
    ways_out = "--data.val_path", "--data.test_path", "--data.split"
    steady("prepare", "--data.path=in").refused(names[0], "held-out", "train on", *ways_out)

    trained, val, _ = files_in(corpus_of("in", val_path=doubtful))
    assert 0 not in trained and val == [0]
    trained, val, test = files_in(corpus_of("in", test_path=doubtful))
    assert 0 not in trained + val and val and test == [0]
    corpus = corpus_of("in", split="interleaved")
    assert files_in(corpus)[0] == list(range(len(names))) and not files_in(corpus)[2]
    assert "not held out by its name" in corpus.card.warnings()[-1]


@pytest.mark.parametrize(
    "names",
    [
        ["The Acid Test.txt", "Emma.txt", "Kim.txt", "Nana.txt", "Walden.txt"],
        ["test/data.txt", "requirements-dev.txt", "a.py", "b.py", "c.py"],
        ["test.txt", "README.md"],
    ],
)
def test_a_name_that_can_only_be_a_title_asks_nothing(names):
    write(names)
    assert not files_in(corpus_of("in"))[2]


def test_a_picture_asks_nothing():
    write(["a.txt"])
    Path("in/holdout.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    assert files_in(corpus_of("in")) == [[0], [0], []]


@pytest.mark.parametrize("suffix", ["txt", "bin"])
def test_a_stated_test_set_leaves_the_named_one_out(suffix):
    write([f"{name}.{suffix}" for name in ("train", "val", "test", "../other")])
    corpus = corpus_of("in", test_path=f"other.{suffix}")
    assert files_in(corpus) == [[0], [1], [3]] and "left out" in corpus.card.warnings()[0]
    assert "test only" in describe_card(corpus.card)


@pytest.mark.slow
def test_a_stated_test_set_is_scored_and_takes_no_weight(project):
    write(["a.txt", "b.txt", "c.txt"])
    sources = "--data.path=[in/a.txt, in/b.txt]", "--data.weights=[1, 2]"
    project.fit(*sources, "--data.test_path=in/c.txt", "--trainer.max_steps=4").ok()
    scoring = "test", "--ckpt_path", project.last, "--json"
    own = project.steady(*scoring).json()["test_loss"]
    assert project.steady(*scoring, "--data.test_path", project.text).json()["test_loss"] != own


def test_a_dataset_beside_its_scripts_keeps_its_parts():
    write(["data/train.txt", "data/val.txt", "data/test.txt"])
    for number in range(12):
        Path(f"in/script_{number}.py").write_text(f"x = {number}\n")
    assert files_in(corpus_of("in")) == [[0], [1], [2]]


def test_titles_of_books_name_no_parts():
    write(["The Night Train.txt", "The Acid Test.txt", "Emma.txt"])
    assert files_in(corpus_of("in", split="interleaved"))[0] == [0, 1, 2]


def test_a_part_without_files_is_split_off_the_training_files():
    write(["train.txt", "test.txt"])
    Path("in/val.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    corpus = corpus_of("in")
    assert files_in(corpus) == [[0], [0], [1]]
    assert corpus.card.sources[0].skipped_files == {"a PNG image": 1}


@pytest.mark.parametrize("suffix", ["txt", "bin"])
def test_a_stated_validation_set_leaves_the_named_one_out(suffix):
    write([f"{name}.{suffix}" for name in ("train", "val", "test", "../other")])
    corpus = corpus_of("in", val_path=f"other.{suffix}")
    assert files_in(corpus) == [[0], [3], [2]] and "left out" in corpus.card.warnings()[0]


def test_a_renamed_file_is_not_served_from_the_cache():
    write(["a.txt", "b.txt"])
    corpus_of("in")
    Path("in/b.txt").rename("in/test.txt")
    assert files_in(corpus_of("in"))[2] == [1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("path", ["in", "[in/test.json, in/train.json, in/val.json]"])
@pytest.mark.needs_addon("chat")
def test_a_named_test_set_is_scored_without_a_fraction(project, path):
    write(["train.json", "val.json", "test.json"])
    project.fit(f"--data.path={path}", "--data.context_length=64", "--trainer.max_steps=4").ok()
    assert project.steady("test", "--ckpt_path", project.last, "--json").json()["test_loss"] > 0
