import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadygpt import UserError
from tests.helpers import PARTS, corpus_of, text_of, write_jsonl


def prose(seed, words=60):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghij", k=5)) for _ in range(words))


def documents(corpus, part):
    return [text for text in text_of(corpus, part).split("<|endoftext|>") if text]


@settings(max_examples=15)
@given(text=st.text("aé川🙂\n", min_size=20, max_size=200).filter(str.strip))
def test_one_text_is_cut_at_nine_tenths_of_its_characters(text):
    Path("a.txt").write_bytes(text.encode())
    corpus, cut = corpus_of("a.txt"), len(text) * 9 // 10
    assert (text_of(corpus, "train"), text_of(corpus, "val")) == (text[:cut], text[cut:])


@settings(max_examples=15)
@given(seeds=st.lists(st.integers(0, 40), min_size=20, max_size=80), split_seed=st.integers(0, 9))
def test_no_document_is_on_two_sides_and_none_is_lost(seeds, split_seed):
    texts = [prose(seed, 3 + seed) for seed in [*seeds, 41, 42, 43]]
    corpus = corpus_of(write_jsonl("a.jsonl", texts), split_seed=split_seed, test_fraction=0.1)
    train, val, test = (documents(corpus, part) for part in PARTS)
    assert sorted(train + val + test) == sorted(texts)
    assert val and test
    assert not (set(train) & set(val) or set(train) & set(test) or set(val) & set(test))


def test_the_split_by_document_keeps_its_share_and_follows_its_seed():
    write_jsonl("a.jsonl", [prose(seed) for seed in range(300)])
    first, second = (documents(corpus_of("a.jsonl", split_seed=seed), "val") for seed in (0, 1))
    assert len(first) == len(second) == 30
    assert first != second


@pytest.mark.parametrize("split_seed", range(6))
def test_a_share_that_whole_documents_cannot_give_is_reported(split_seed):
    write_jsonl("even.jsonl", [prose(seed) for seed in range(30)])
    assert corpus_of("even.jsonl", split_seed=split_seed, test_fraction=0.1).card.warnings() == []
    write_jsonl("uneven.jsonl", [prose(seed, 3) for seed in range(30)] + [prose(99, 5000)])
    corpus = corpus_of("uneven.jsonl", split_seed=split_seed, test_fraction=0.1)
    for warning, part in zip(corpus.card.warnings(), ("val", "test"), strict=True):
        share = corpus.card.parts[part].bytes / sum(p.bytes for p in corpus.card.parts.values())
        assert warning.startswith(f"uneven.jsonl: data.{part}_fraction is 0.1")
        assert f"give {share:.2g}." in warning


def test_one_document_cannot_be_split_by_document():
    Path("a.txt").write_text(prose(0))
    with pytest.raises(UserError, match=r"Set data\.split to cut"):
        corpus_of("a.txt", split="documents")


def test_a_validation_source_leaves_all_the_text_for_training_but_its_duplicates():
    write_jsonl("a.jsonl", [prose(0), prose(1), prose(2)])
    write_jsonl("b.jsonl", [prose(1), prose(3)])
    corpus = corpus_of("a.jsonl", val_path="b.jsonl", dedup="exact")
    assert documents(corpus, "train") == [prose(0), prose(2)]
    assert documents(corpus, "val") == [prose(1), prose(3)]


def test_each_filter_drops_its_own_and_the_card_counts_them():
    good = [prose(seed, 200) for seed in range(30)] + ["नदी के किनारे एक पुराना घर था। " * 3]
    nearly = good[0].upper()[:-6] + " other"
    bad = [good[1], nearly, "brief", "a#$%^&*" * 20, "the same line\n" * 20]
    filters = {"min_chars": 20, "max_symbol_share": 0.3, "max_repeated_lines": 0.5}
    corpus = corpus_of(write_jsonl("a.jsonl", good + bad), dedup="near", **filters)
    assert sorted(documents(corpus, "train") + documents(corpus, "val")) == sorted(good)
    reasons = (
        "exact duplicate",
        "near duplicate",
        "too short",
        "too many symbols",
        "repeated lines",
    )
    assert corpus.card.sources[0].dropped_documents == dict.fromkeys(reasons, 1)
    assert corpus_of("a.jsonl").card.sources[0].dropped_documents == {}


def test_filters_that_drop_everything_say_so():
    with pytest.raises(UserError, match=r"2 documents: too short.*Loosen"):
        corpus_of(write_jsonl("a.jsonl", ["a", "b"]), min_chars=5)


@pytest.mark.parametrize("split_seed", range(3))
def test_letters_beside_a_few_books_are_mostly_trained_on(split_seed):
    letters = [prose(seed, 10) for seed in range(50)]
    books = [prose(seed, 3000) for seed in range(50, 54)]
    corpus = corpus_of(write_jsonl("papers.jsonl", letters + books), split_seed=split_seed)
    train, val = documents(corpus, "train"), documents(corpus, "val")
    assert sorted(train + val) == sorted(letters + books)
    assert 0 < len(val) <= 17  # three tenths of them
    assert "Set data.split to cut" in corpus.card.warnings()[0]


@pytest.mark.parametrize("split_seed", range(3))
def test_a_small_share_is_filled_with_as_many_short_documents_as_it_takes(split_seed):
    letters = [prose(seed, 10) for seed in range(100)]
    books = [prose(seed, 3000) for seed in range(100, 104)]
    write_jsonl("papers.jsonl", letters + books)
    corpus = corpus_of("papers.jsonl", val_fraction=0.01, split_seed=split_seed)
    assert len(documents(corpus, "val")) == 13  # a hundredth of the 13,000 words
    assert corpus.card.warnings() == []
