"""Small sets of chats, rows with two readings, globs and added tokens, as users have them."""

import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from steadygpt.data.tokens.named import named_tokenizer
from tests.helpers import corpus_of, text_of


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(questions_of_each, greeting=()):
    rows = []
    for questions in questions_of_each:
        messages = []
        for asked in [*greeting, *(f"Question {number}?" for number in questions)]:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": "Yes."})
        rows.append({"messages": messages})
    return write_rows("chats.jsonl", rows)


def questions_in(corpus, part):
    return set(re.findall(r"Question (\d+)", text_of(corpus, part)))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.needs_addon("chat")
def test_a_small_set_holds_out_the_chats_that_share_no_question(seed):
    chance = random.Random(seed)
    count = chance.randint(5, 31)
    chained = [[number, number + 1, chance.randrange(count)] for number in range(count)]
    chats = [*chained, [100, 101]]
    chance.shuffle(chats)
    corpus = corpus_of(write_chats(chats, greeting=["Hello!"] * (seed % 2)))
    assert corpus.card.parts["train"].chats == count
    assert questions_in(corpus, "val") == {"100", "101"}
    assert corpus.card.val_question_overlap == 0


@pytest.mark.needs_addon("chat")
def test_a_question_that_three_of_ten_chats_open_with_is_no_greeting():
    chats = [[0 if number < 3 else number, 100 + number] for number in range(10)]
    for split_seed in range(10):
        corpus = corpus_of(write_chats(chats), split_seed=split_seed)
        assert not questions_in(corpus, "val") & questions_in(corpus, "train")


@pytest.mark.needs_addon("chat")
def test_where_every_chat_shares_a_question_the_card_says_so():
    corpus = corpus_of(write_chats([[number, number + 1] for number in range(20)]))
    assert questions_in(corpus, "val") & questions_in(corpus, "train")
    assert corpus.card.val_question_overlap > 0


def test_test_rows_are_announced_when_validation_is_split_off():
    rows = [{"text": f"Line {n}.", "split": "test" if n < 5 else "train"} for n in range(50)]
    warnings = corpus_of(write_rows("a.jsonl", rows)).card.warnings()
    assert "5 rows of a.jsonl: the test set, by the column 'split'." in warnings


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("fields", [("instruction", "output"), ("Question", "Answer")])
@pytest.mark.needs_addon("chat")
def test_a_text_beside_a_chat_stops_the_command_and_each_remedy_works(steady, name, fields):
    names = [fields[0], "text", fields[1]]
    cells = [[f"Mend line {n}.", f"teh boat {n} sank", f"The boat {n} sank."] for n in range(30)]
    if name == "a.csv":
        Path(name).write_text("\n".join(",".join(row) for row in [names, *cells]))
    else:
        write_rows(name, [dict(zip(names, row, strict=True)) for row in cells])
    command = ["prepare", "--data.path", name, "--data.context_length=96", "--show=1"]
    command += ["--data.tokenizer=bytes"]
    refusal = steady(*command)
    refusal.refused("may be chats, or plain text", "rename it to 'input'")

    as_chats, as_text = map(shlex.split, re.findall("add (--data.*)", refusal.err))
    assert "⟦The boat" in steady(*command, *as_chats).ok().out
    assert "teh boat" in steady(*command, *as_text).ok().out
    Path(name).write_text(Path(name).read_text().replace("text", "input"))
    assert re.search(r"Mend line \d+\.\n\nteh boat", steady(*command).ok().out)


def test_a_glob_through_a_checkout_does_not_bring_back_what_git_ignores(steady, story):
    for folder in (".git", "venv"):
        Path(folder).mkdir()
    for name in ("passwords.txt", "venv/notes.txt"):
        Path(name).write_text(story)
    Path(".gitignore").write_text("passwords.txt\nvenv/\n")
    steady("prepare", "--data.path=**/*.txt").refused("git ignores passwords.txt", "name it")
    steady("prepare", "--data.path=venv").ok()


def with_added(*texts):
    library = tokenizers.Tokenizer.from_str(named_tokenizer("bytes").definition)
    library.add_tokens(list(texts))
    library.save("tokenizer.json")
    return named_tokenizer("tokenizer.json")


@pytest.mark.parametrize(("added", "text"), [("é", "関西"), ("Ã", "ä"), ("©", "é"), ("ä", "中")])
def test_an_added_token_that_is_a_bytes_symbol_spoils_no_other_text(added, text):
    tokenizer = with_added(added, "Brötchen", "ü")
    text += " Brötchen für"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.to_bytes(np.array(ids)) == text.encode()
    assert tokenizer.token_bytes[ids].sum() == len(text.encode())


def test_the_text_that_such_a_token_loses_is_told():
    Path("a.txt").write_text("".join(f"Le café {n} est fermé.\n" for n in range(50)), "utf-8")
    with_added("é")
    warnings = corpus_of("a.txt", tokenizer="tokenizer.json").card.warnings()
    assert any("this tokenizer loses" in warning for warning in warnings)


@pytest.mark.needs_addon("chat")
def test_a_text_beside_an_empty_answer_is_plain_text():
    rows = [{"user": "ann", "text": f"Post {n}.", "response": None} for n in range(30)]
    assert corpus_of(write_rows("a.jsonl", rows)).card.parts["train"].documents == 27
