import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from steadygpt import UserError
from steadygpt.data import cache, corpus, preparing
from steadygpt.data.reading import sources
from tests.helpers import corpus_of


@pytest.fixture(autouse=True)
def text(own_cache, story):
    Path("a.txt").write_text(story[:3000])


def test_an_entry_is_keyed_by_content_tokenizer_and_settings():
    assert not corpus_of("a.txt").from_cache
    renamed = corpus_of(shutil.copy("a.txt", "b.txt"))
    assert renamed.from_cache
    assert renamed.card.sources[0].name == "b.txt"
    assert not corpus_of("a.txt", tokenizer="char").from_cache
    assert not corpus_of("a.txt", val_fraction=0.2).from_cache


def test_a_learned_tokenizer_given_outright_finds_the_same_entry():
    learned = corpus_of("a.txt", tokenizer="bpe").tokenizer
    Path("tokenizer.json").write_text(learned.definition, "utf-8")
    assert corpus_of("a.txt", tokenizer="tokenizer.json").from_cache


@pytest.mark.parametrize("settled_ns", [0, sources.SETTLED_NS])
def test_an_edit_that_keeps_size_and_time_is_noticed(settled_ns, monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_NS", settled_ns)
    before, stat = corpus_of("a.txt"), os.stat("a.txt")
    Path("a.txt").write_text(Path("a.txt").read_text().replace("river", "RIVER"))
    os.utime("a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert corpus_of("a.txt").card.tokens_sha256 != before.card.tokens_sha256


def test_an_unchanged_large_corpus_is_not_read_again(monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_NS", -(10**9))
    monkeypatch.setattr(corpus, "ALWAYS_HASHED_BYTES", -1)
    corpus_of("a.txt")
    with mock.patch.object(cache, "file_sha256", side_effect=AssertionError):
        assert corpus_of("a.txt").from_cache


@pytest.mark.parametrize("name", ["train.bin", "val.bin", "manifest.json"])
@pytest.mark.parametrize("damage", ["cut", "overwritten", "removed"])
def test_a_damaged_entry_is_rebuilt(name, damage):
    first = corpus_of("a.txt", tokenizer="bpe")
    tokens, file = first.tokens("train").tolist(), first.folder / name
    content = file.read_bytes()
    file.unlink()
    if damage != "removed":
        file.write_bytes(content[:-2] if damage == "cut" else bytes(len(content)))
    second = corpus_of("a.txt", tokenizer="bpe")
    assert not second.from_cache
    assert second.tokens("train").tolist() == tokens


def test_a_full_disk_is_named_and_leaves_no_entry(steady, own_cache):
    with mock.patch.object(preparing, "overlap", side_effect=OSError(errno.ENOSPC, "full")):
        steady("prepare", "--data.path=a.txt").refused("STEADYGPT_CACHE", status=1)
    assert not list(own_cache.rglob("*.bin"))


def test_of_several_at_once_only_one_builds():
    with ThreadPoolExecutor(4) as pool:
        built = list(pool.map(lambda _: corpus_of("a.txt", tokenizer="bpe"), range(4)))
    assert sorted(each.from_cache for each in built) == [False, True, True, True]


def test_a_cache_that_cannot_be_made_is_named(monkeypatch):
    monkeypatch.setenv("STEADYGPT_CACHE", "a.txt/cache")
    with pytest.raises(UserError, match="Set STEADYGPT_CACHE"):
        corpus_of("a.txt")


def test_users_see_its_size_and_clear_only_what_is_ours(steady, own_cache):
    corpus_of("a.txt")
    (own_cache / "mine.txt").write_text("keep")
    assert steady("cache", "--json").json()["bytes"] > 6000
    assert "Removed" in steady("cache", "--clear").ok().out
    assert steady("cache", "--json").json()["bytes"] == 0
    assert (own_cache / "mine.txt").exists()
