"""No held-out text is trained on, whatever brought a copy of it."""

import json
import random
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadygpt import TextDataModule, UserError
from steadygpt.data.splitting import copies
from tests.helpers import PARTS, corpus_of, text_of, write_jsonl


def prose(seed, words=60):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghié", k=5)) for _ in range(words))


def documents(corpus, part):
    return [text for text in text_of(corpus, part).split("<|endoftext|>") if text]


def write_chats(path, chats):
    """Each chat is a list of what is said in turn."""
    rows = [
        [{"role": ("user", "assistant")[n % 2], "content": said} for n, said in enumerate(chat)]
        for chat in chats
    ]
    Path(path).write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


@pytest.mark.needs_addon("chat")
@pytest.mark.slow
@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), are_chats=st.booleans())
def test_nothing_is_on_two_sides_and_no_test_file_is_trained_on(tmp_path_factory, seed, are_chats):
    chance, folder = random.Random(seed), tmp_path_factory.mktemp("sources")
    numbers = {}
    for name in ("a/train", "b/more", *chance.sample(["a/val", "a/test", "other"], k=seed % 4)):
        own = range(100 + 10 * len(numbers), 100 + 10 * len(numbers) + 6)
        numbers[name] = [*own, *chance.choices(range(12), k=chance.choice([3, 25]))]
        chance.shuffle(numbers[name])
        texts = [
            f"<{n}> {prose(n, 1 + n % 3 * 30)} </{n}>".replace(
                " ", chance.choice([" ", "\n", "  "])
            )
            for n in numbers[name]
        ]
        (file := folder / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        if are_chats:
            write_chats(file, [["Say it.", text] for text in texts])
        else:
            write_jsonl(file, texts)
    corpus = corpus_of(
        folder / "a",
        folder / "b",
        val_path=str(folder / "other.jsonl") if "other" in numbers else None,
        split=chance.choice(["auto", "cut", "documents", "interleaved"]),
        test_fraction=chance.choice([0, 0.1]),
    )
    whole = r"<(\d+)>[^<]*</\1>"
    train, val, test = (set(map(int, re.findall(whole, text_of(corpus, p)))) for p in PARTS)
    assert train and not train & (val | test) and not val & test
    assert not train & set(numbers.get("a/test", ()))


@pytest.mark.parametrize("spaced", [str, lambda text: text.replace(" ", "\xa0\n") + "\n"])
def test_copies_of_validation_documents_go_and_other_duplicates_stay(spaced):
    write_jsonl("a.jsonl", ["It is short.", prose(0), prose(1), prose(0), prose(1)])
    write_jsonl("b.jsonl", map(spaced, [prose(1), "It is short."]))
    corpus = corpus_of("a.jsonl", val_path="b.jsonl")
    assert documents(corpus, "train") == [prose(0)] * 2
    assert corpus.card.sources[0].dropped_documents == {"a copy of held-out text": 3}
    assert corpus.card.val_overlap == 0


@pytest.mark.needs_addon("chat")
def test_copies_of_named_chats_go_and_distinct_chats_stay():
    kept = [["Which family is mint in?", "A herb."], ["Which family is leek in?", "A root."]]
    held = [["Which family is dill in?", "A herb."], ["Tell me more.", prose(0)]]
    others = [[*held[0], "And sage?", "The same."], ["Go on.", f"Well, {prose(0)}"]]
    write_chats("all.jsonl", [kept[0], *held, *others, kept[1]])
    corpus = corpus_of("all.jsonl", val_path=write_chats("held.jsonl", held))
    asked = re.findall("(?:is|And|Go|Tell) (\\w+)", text_of(corpus, "train"))
    assert asked == ["mint", "dill", "sage", "on", "leek"]
    assert corpus.card.sources[0].dropped_documents == {"a copy of held-out text": 2}
    assert corpus.card.val_answer_overlap == 0.5


@pytest.mark.needs_addon("chat")
def test_plain_text_is_trained_on_whole_where_only_chats_are_held_out():
    Path("a.txt").write_text(prose(0), "utf-8")
    corpus = corpus_of("a.txt", val_path=write_chats("held.jsonl", [["Go on.", prose(1)]]))
    assert documents(corpus, "train") == [prose(0)]
    assert prose(1) in text_of(corpus, "val")


@pytest.mark.parametrize("paths", [["in"], ["in/a.txt", "in/b.txt"]])
def test_a_validation_file_among_the_training_files_is_not_trained_on(paths):
    Path("in").mkdir()
    Path("in/a.txt").write_text(prose(0), "utf-8"), Path("in/b.txt").write_text(prose(1), "utf-8")
    data = TextDataModule(paths, val_path="in/b.txt", tokenizer="bytes")
    assert documents(data.corpus, "train") == [prose(0)]
    assert next(iter(data.train_dataloader()))[0].numel()


@pytest.mark.parametrize("anchors", [copies.ANCHORS, 5000])
def test_a_slice_of_the_text_is_cut_out_of_it_however_it_is_wrapped(monkeypatch, anchors):
    monkeypatch.setattr(copies, "ANCHORS", anchors)
    before, held, after = (prose(anchors + n, 25_000) for n in range(3))  # each over a block
    Path("a.txt").write_text(f"{before} <{held}> {after}", "utf-8")
    Path("b.txt").write_text(textwrap.fill(held), "utf-8")
    corpus = corpus_of("a.txt", val_path="b.txt")
    left = text_of(corpus, "train").removeprefix(f"{before} <").removesuffix(f"> {after}")
    assert len(left) <= (0 if anchors > len(held) * 2 else 80)
    assert "not trained on" in corpus.card.warnings()[0]


@pytest.mark.parametrize(("times", "split"), [(2, "cut"), (2, "interleaved"), (12, "cut")])
def test_a_text_that_holds_itself_again_gives_no_flattering_score(story, times, split):
    Path("a.txt").write_text(story[::-1] + story * times)
    corpus = corpus_of("a.txt", split=split, test_fraction=0.05)
    train = text_of(corpus, "train")
    for held in (text_of(corpus, "val"), text_of(corpus, "test")):
        found = [held[at : at + 260] in train for at in range(0, len(held) - 260, 100)]
        assert not any(found)


@pytest.mark.parametrize("times", [150, 4000])
def test_a_text_of_nothing_but_repeats_is_refused_with_a_way_out(story, times):
    Path("a.txt").write_text("the same line again and again\n" * times)
    with pytest.raises(UserError, match=r"data\.val_path"):
        corpus_of("a.txt")
    Path("b.txt").write_text(story[:999])
    assert corpus_of("a.txt", val_path="b.txt").card.parts["train"].bytes == 30 * times


@pytest.mark.parametrize("form", ["documents", "one text", "chats"])
@pytest.mark.needs_addon("chat")
def test_boilerplate_stays(form):
    texts = [f"{prose(-1, 200)}\n{prose(n + 2, 20)}\n" for n in range(60)]
    if form == "chats":
        write_chats("a", [[text, "Done."] for text in texts])
    elif form == "documents":
        write_jsonl("a", texts)
    else:
        Path("a").write_text("".join(texts), "utf-8")
    corpus = corpus_of("a", split="auto" if form == "documents" else "cut")
    assert text_of(corpus, "train").count(prose(-1, 200)) >= 54


@pytest.mark.parametrize("as_records", [False, True])
def test_lines_that_were_drawn_from_the_training_text_leave_it(as_records):
    lines = [prose(seed, words=1 + seed % 4) for seed in range(200)]
    Path("all.txt").write_text("\n".join(lines))
    Path("held.txt").write_text("\r\n".join(lines[3::7]))
    held = write_jsonl("held.jsonl", lines[3::7]) if as_records else "held.txt"
    corpus = corpus_of("all.txt", val_path=held)
    assert text_of(corpus, "train").splitlines() == [e for e in lines if e not in lines[3::7]]


def test_another_edition_of_the_validation_text_is_a_copy():
    held = " ".join(f'It\'s "No. {n}"--so They said.' for n in range(60))
    edition = held.replace("'", "\u2019").replace('"', "\u201d").replace("--", "\u2014").lower()
    Path("a.txt").write_text(f"{prose(0)} <{edition}> {prose(1)}", "utf-8")
    Path("b.txt").write_text(held)
    assert text_of(corpus_of("a.txt", val_path="b.txt"), "train") == f"{prose(0)} <> {prose(1)}"
