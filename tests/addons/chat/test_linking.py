"""When the split is ours, linked examples go to one side, and every one is used."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadygpt import UserError
from tests.data.test_copies import documents, prose
from tests.helpers import PARTS, corpus_of, text_of, write_jsonl


def write_chats(path, chats):
    """Each chat is its system message or None, and then what is said in turn."""
    rows = []
    for system, *turns in chats:
        messages = [{"role": "system", "content": system}] if system else []
        for number, said in enumerate(turns):
            messages.append({"role": ("user", "assistant")[number % 2], "content": said})
        rows.append(json.dumps({"messages": messages}) + "\n")
    Path(path).write_text("".join(rows))
    return path


def asked_in(corpus, part):
    return re.findall(r"user\n(.*?)<\|im_end\|>", text_of(corpus, part), re.DOTALL)


def chats_in(corpus):
    return [corpus.card.parts[part].chats for part in PARTS]


def test_chats_that_share_their_answers_are_all_used_and_the_card_has_the_share(steady):
    chats = [[None, f"Question {n}?", prose(n % 25)] for n in range(250)]
    card = steady("prepare", "--data.path", write_chats("a.jsonl", chats), "--json").json()
    assert [card["parts"][part]["chats"] for part in PARTS] == [225, 25, 0]
    assert (card["val_answer_overlap"], card["val_question_overlap"]) == (1, 0)
    assert "100.0% of its answers" in steady("prepare", "--data.path=a.jsonl").ok().out


@pytest.mark.parametrize("split_seed", range(8))
def test_a_greeting_links_nothing_and_is_trained_on(split_seed):
    greeting = [None, "Hello!", "Good day. What can I do?"]
    chats = [greeting] + [[*greeting, f"Question {n}?", f"Answer {n}."] for n in range(15)]
    corpus = corpus_of(write_chats("a.jsonl", chats), split_seed=split_seed, val_fraction=0.4)
    assert chats_in(corpus) == [10, 6, 0]
    assert asked_in(corpus, "val").count("Hello!") == 6
    assert len(asked_in(corpus, "val")) == 12


def test_a_greeting_that_is_named_as_held_out_takes_no_other_chat_with_it():
    greeting = [None, "Hello!", "Good day. What can I do?"]
    chats = [greeting] + [[*greeting, f"Question {n}?", f"Answer {n}."] for n in range(150)]
    held = write_chats("held.jsonl", [greeting])
    assert chats_in(corpus_of(write_chats("a.jsonl", chats), val_path=held)) == [150, 1, 0]


@pytest.mark.parametrize("sources", [1, 3])
def test_a_question_is_on_one_side_whatever_its_system_message_and_spelling(sources):
    spellings = {
        "Be kind.": 'Is "Été {}" on?',
        "Be brief.": "is “été {}”  on?",
        None: "IS ÉTÉ {} ON?",
    }
    chats = [
        [system, spelling.format(n), f"{system} {n}"]
        for system, spelling in spellings.items()
        for n in range(40)
    ]
    each = len(chats) // sources
    paths = [write_chats(f"{n}.jsonl", chats[n * each : (n + 1) * each]) for n in range(sources)]
    corpus = corpus_of(*paths, test_fraction=0.1)
    assert chats_in(corpus) == [96, 12, 12]
    for part in PARTS:
        numbers = Counter(re.findall(r"\d+", " ".join(asked_in(corpus, part))))
        assert set(numbers.values()) == {3}


@pytest.mark.parametrize("form", ["lines", "chats", "one text"])
def test_signs_count(form):
    def write(name, sign):
        sums = [f"{sign}{a}*{b}={sign}{a * b}" for a in range(1, 13) for b in range(1, 13)]
        if form == "chats":
            return write_chats(name, [[None, *each.split("=")] for each in sums])
        Path(name).write_text("\n".join(sums))
        return name

    formats = ("lines" if form == "lines" else "auto",)
    corpus = corpus_of(write("a", "-"), val_path=write("b", ""), format=formats)
    assert text_of(corpus, "train").count("-") == 2 * 144


def test_one_prompt_for_all_still_holds_answers_out_and_says_so():
    chats = [[None, "Write a poem.", prose(n % 40, 5)] for n in range(80)]
    corpus = corpus_of(write_chats("a.jsonl", chats))
    assert chats_in(corpus) == [72, 8, 0]
    assert (corpus.card.val_answer_overlap, corpus.card.val_question_overlap) == (0, 1)


@pytest.mark.parametrize("count", [2, 3, 5, 9])
def test_a_small_set_has_a_chat_held_out(count):
    chats = [[None, "Hi.", "Hi.", f"Question {n}?", "Yes."] for n in range(count)]
    assert chats_in(corpus_of(write_chats("a.jsonl", chats))) == [count - 1, 1, 0]


def test_small_sources_do_not_each_give_up_a_chat():
    chats = [[None, f"Question {n}?", "Yes."] for n in range(12)]
    paths = [write_chats(f"{n}.jsonl", chats[n::4]) for n in range(4)]
    assert chats_in(corpus_of(*paths)) == [11, 1, 0]


@pytest.mark.parametrize("split_seed", range(4))
def test_a_question_is_on_one_side_behind_any_of_many_openings(split_seed):
    chats = [
        [None, f"Hello, {'abcdefghijkl'[n % 12]}.", "Hello.", f"Question {n // 3}?", "Yes."]
        for n in range(24)
    ]
    corpus = corpus_of(write_chats("a.jsonl", chats), split_seed=split_seed)
    train, val = (set(re.findall(r"\d+", " ".join(asked_in(corpus, p)))) for p in ("train", "val"))
    assert len(val) == 1 and not train & val


def test_one_chat_cannot_be_split():
    with pytest.raises(UserError, match=r"Set data\.val_path"):
        corpus_of(write_chats("a.jsonl", [[None, "Why?", "Rain."]] * 3))


@pytest.mark.parametrize("copied", [0, 3])
def test_a_cut_leaves_equal_files_on_one_side(copied):
    Path("in").mkdir()
    texts = [prose(n, 100) for n in (0, 1, 2, 3, copied)]
    for number, text in enumerate(texts):
        Path(f"in/{number}.txt").write_text(text, "utf-8")
    corpus = corpus_of("in", split="cut")
    train, val = documents(corpus, "train"), documents(corpus, "val")
    assert len(train) == 5 and len("".join(train + val)) == len("".join(texts))
    assert len(val) == texts.count(texts[3]) and all(texts[3].endswith(each) for each in val)
    assert len("".join(val)) == pytest.approx(len("".join(texts)) / 10, abs=2)


def test_a_source_with_its_own_validation_set_trains_on_what_it_shares():
    Path("a").mkdir()
    write_jsonl("a/train.jsonl", [f"Line {n}." for n in range(30)])
    write_jsonl("a/val.jsonl", ["Line 99."])
    corpus = corpus_of("a", write_jsonl("b.jsonl", [f"Line {n}." for n in range(60)]))
    assert len(documents(corpus, "train")) == 84
    assert not set(documents(corpus, "train")) & set(documents(corpus, "val"))


@pytest.mark.slow
@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), sources=st.integers(1, 3))
def test_every_chat_is_used_and_no_held_out_question_is_trained_on(seed, sources):
    chance = random.Random(seed)
    answers = [prose(n, chance.choice([1, 50])) for n in range(chance.choice([1, 5, 50]))]
    systems = [None, "Be kind.", prose(99)][: chance.randint(1, 3)]
    openings = [[], ["Hello!", "Good day."], ["Hi.", prose(98)]][chance.randint(0, 1) :]
    closings = [[], ["Thanks.", "Gladly."]][: chance.randint(1, 2)]
    chats = [[None, *opening] for opening in openings if opening]
    for number in range(chance.randint(25, 60)):
        for _ in range(chance.randint(1, 3)):
            question = chance.choice(["Question {}?", "question  {}?", '"Question {}?"'])
            exchange = [question.format(number), chance.choice(answers)]
            turns = [*chance.choice(openings), *exchange, *chance.choice(closings)]
            chats.append([chance.choice(systems), *turns])
    chance.shuffle(chats)
    corpus = corpus_of(*(write_chats(f"{n}.jsonl", chats[n::sources]) for n in range(sources)))

    trained, held, _ = chats_in(corpus)
    assert trained + held == len(chats)
    assert held > 0 and trained >= 0.8 * len(chats)
    train, val = (set(re.findall(r"\d+", " ".join(asked_in(corpus, p)))) for p in ("train", "val"))
    assert val and not train & val
    assert corpus.card.val_question_overlap == 0


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), sources=st.integers(1, 3))
def test_every_document_is_used_and_equal_ones_are_on_one_side(seed, sources):
    chance = random.Random(seed)
    openings = ["", "Dear reader, ", prose(99, 20)]
    texts = []
    for number in range(chance.randint(15, 60)):
        text = f"{chance.choice(openings)} <{number}> {prose(number, chance.randint(1, 20))}"
        texts += [text, text.upper(), text.replace(" ", "\n")][: chance.randint(1, 3)]
    chance.shuffle(texts)
    paths = [write_jsonl(f"{n}.jsonl", texts[n::sources]) for n in range(sources)]
    corpus = corpus_of(*paths, split="documents")

    train, val = documents(corpus, "train"), documents(corpus, "val")
    assert sorted(train + val) == sorted(texts)
    assert val and len("".join(train)) >= 0.8 * len("".join(texts))
    trained, held = (set(re.findall(r"<\d+>", " ".join(each))) for each in (train, val))
    assert not trained & held
