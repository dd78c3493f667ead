"""hf://datasets/OWNER/NAME gives the sets that the card declares, and fetches no more."""

import gzip
import io
import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from steadygpt import UserError
from steadygpt.addons.datasets import short_runs
from steadygpt.data.reading import download
from tests.addons.datasets.conftest import NAME, URL
from tests.helpers import PARTS, corpus_of, peer, text_of
from tests.support.deleting import python_without

PREPARE = "prepare", "--config", "configs/gpt_small.yaml", "--data.context_length", 8


def rows(mark, count=20, **more):
    texts = (f"<{mark}> loaf {n} of {mark} rose by {n * n} and {mark} sold." for n in range(count))
    return "".join(json.dumps({"text": text} | more) + "\n" for text in texts)


def card(*configs):
    return f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# Bread\n\n<card> All about it."


def config(name, default=False, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files} | ({"default": True} if default else {})


def repository(paths, *configs):
    """Each file's rows are marked with its path."""
    about = {"README.md": card(*configs), ".gitattributes": "*.bin lfs", "make.py": "print(1)"}
    return about | {path: rows(path) for path in paths}


def marks(corpus):
    """The files whose rows each set has."""
    return {part: set(re.findall("<([^|]*?)>", text_of(corpus, part))) for part in PARTS}


def example_in(refusal):
    return shlex.split(str(refusal.value).rpartition("as in ")[2].rstrip("."))[0]


# The names say the opposite of the card, which decides.
FILES = "en/test.jsonl", "en/b.jsonl", "en/train.jsonl", "en/c.jsonl", "de/a.jsonl", "de/b.jsonl"
ENGLISH = {"train": list(FILES[:2]), "validation": FILES[2], "test": "en/c*"}
GERMAN = config("de", train="de/a.jsonl", dev="de/b.jsonl")
DECLARED = repository(FILES, config("en", True, **ENGLISH), GERMAN)
OF_ENGLISH = {"train": set(FILES[:2]), "val": {FILES[2]}, "test": {FILES[3]}}


def test_the_card_gives_the_files_and_the_sets(hub):
    hub.push(DECLARED)
    corpus = corpus_of(URL)
    assert marks(corpus) == OF_ENGLISH
    assert set(hub.fetched) == {"README.md", *FILES[:4]}
    assert f"{URL}/en/train.jsonl: the validation set, as its dataset" in corpus.card.warnings()[0]


def test_a_config_and_a_revision_can_be_chosen(hub):
    commit = hub.push(DECLARED, "v1")
    hub.push(DECLARED, "refs/pr/3")
    hub.push(repository(["new.jsonl"]))
    for revision in ("v1", commit, "refs/pr/3"):
        found = marks(corpus_of(f"{URL}@{revision}#config=de"))
        assert found == {"train": {"de/a.jsonl"}, "val": {"de/b.jsonl"}, "test": set()}
    assert marks(corpus_of(URL))["train"] == {"new.jsonl"}


LAYOUTS = {
    "shards": repository(
        f"data/{split}-0000{n}-of-00002.jsonl"
        for split in ("train", "validation", "test", "unsupervised")
        for n in range(2)
    ),
    "folders": repository(["train/a.jsonl", "train/b.jsonl", "dev/a.jsonl", "test/a.jsonl"]),
    "names": repository(["Tales-train.jsonl", "Tales-valid.jsonl", "prompts.jsonl"]),
    "a folder": repository(
        ["a/train.jsonl", "a/val.jsonl", "b/train.jsonl"], {"config_name": "a", "data_dir": "a"}
    ),
    "declared": DECLARED,
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_sets_are_those_of_the_datasets_library(hub, layout):
    for path, text in LAYOUTS[layout].items():
        Path("copy", path).parent.mkdir(parents=True, exist_ok=True)
        Path("copy", path).write_text(text)
    builder = peer("datasets").load_dataset_builder("copy", cache_dir="theirs")
    theirs = {
        part: {
            Path(file).relative_to(Path("copy").resolve()).as_posix()
            for file in builder.config.data_files.get(split, [])
        }
        for part, split in zip(PARTS, ("train", "validation", "test"), strict=True)
    }
    hub.push(LAYOUTS[layout])
    assert marks(corpus_of(URL)) == theirs


def test_a_held_out_path_takes_only_its_own_set(hub):
    hub.push(DECLARED)
    found = marks(corpus_of(f"{URL}#config=de", val_path=URL, test_path=f"{URL}/en/b.jsonl"))
    assert found == {"train": {"de/a.jsonl"}, "val": {FILES[2]}, "test": {"en/b.jsonl"}}
    assert set(hub.fetched) == {"README.md", "de/a.jsonl", FILES[2], "en/b.jsonl"}


def test_a_path_in_the_dataset_and_data_exclude_choose_files(hub):
    hub.push(DECLARED)
    for inside in ("de", "de/", "de/*.jsonl"):
        assert marks(corpus_of(f"{URL}/{inside}"))["train"] == {"de/a.jsonl", "de/b.jsonl"}
    assert marks(corpus_of(URL, exclude="b.jsonl"))["train"] == {"en/test.jsonl"}
    assert "en/b.jsonl" not in hub.fetched


def test_where_there_is_a_choice_the_refusals_example_works(hub):
    names = "train_sft", "test_sft", "train_gen", "test_gen"
    chats = config("chats", **{name: f"{name}.jsonl" for name in names})
    hub.push(repository([*FILES, *(f"{name}.jsonl" for name in names)], chats, GERMAN))
    with pytest.raises(UserError, match="It has: chats, de") as refusal:
        corpus_of(URL)
    with_config = example_in(refusal)
    with pytest.raises(UserError, match="several training sets") as refusal:
        corpus_of(with_config)
    assert hub.fetched == ["README.md"]
    found = marks(corpus_of(example_in(refusal)))
    assert (found["train"], found["test"]) == ({"train_sft.jsonl"}, {"test_sft.jsonl"})


def test_a_test_set_is_trained_on_only_if_it_is_named(hub):
    hub.push(repository(["a.jsonl"], config("default", test="a.jsonl")))
    with pytest.raises(UserError, match="no training set") as refusal:
        corpus_of(URL)
    assert marks(corpus_of(example_in(refusal)))["train"] == {"a.jsonl"}


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, rows(name))
    return content.getvalue()


@pytest.mark.needs_addon("documents")
def test_an_archives_members_are_in_its_set_or_else_in_those_of_their_names(hub):
    hub.push({"train.zip": zipped("a.jsonl", "b.jsonl"), "val.zip": zipped("c.jsonl")})
    found = marks(corpus_of(URL))
    assert (found["train"], found["val"]) == ({"a.jsonl", "b.jsonl"}, {"c.jsonl"})
    hub.push({"all.zip": zipped("train.jsonl", "test.jsonl")})
    found = marks(corpus_of(URL))
    assert (found["train"], found["test"]) == ({"train.jsonl"}, {"test.jsonl"})


def shards(pack=str.encode, **more):
    files = {f"data/{n:02}.jsonl": pack(rows(f"{n:02}", 200, **more)) for n in range(20)}
    header = card(config("default", train="data/*", validation="val.jsonl"))
    return files | {"README.md": header, "val.jsonl": rows("val")}


@pytest.mark.parametrize(
    "files",
    [shards(), shards(lambda text: gzip.compress(text.encode())), shards(scores=[0.5] * 99)],
    ids=["plain", "packed", "mostly other fields"],
)
def test_only_the_shards_that_are_read_are_fetched(hub, files):
    hub.push(files)
    corpus = corpus_of(URL, max_train_bytes=30_000)  # a shard has 9.6 kB of text
    assert marks(corpus)["train"] == {"00", "05", "10", "15"}
    assert len(hub.fetched) == 6
    assert corpus.card.parts["train"].bytes == pytest.approx(30_000, rel=0.01)
    assert sum(corpus.card.sources[0].skipped_files.values()) == 16


def test_a_short_run_fetches_what_its_steps_can_read(hub, steady, monkeypatch):
    monkeypatch.setattr(short_runs, "FEWEST_BYTES", 1000)
    hub.push(shards())
    prepare = *PREPARE, "--data.path", URL, "--data.tokenizer=bytes", "--trainer.max_steps=15"
    assert "data.max_train_bytes is" in steady(*prepare).ok().err
    assert len(hub.fetched) == 4
    steady(*prepare, "--data.max_train_bytes", "null").ok()
    assert len(hub.fetched) == 22


def test_a_dataset_over_the_limit_is_refused_before_any_of_it_is_fetched(hub, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 100_000)
    hub.push(shards())
    with pytest.raises(UserError, match=r"21 files .* over the limit .* data\.max_train_bytes"):
        corpus_of(URL)
    assert hub.fetched == ["README.md"]
    corpus_of(URL, max_train_bytes=30_000)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_revision_on_any_machine(hub, project, own_cache):
    commit = hub.push(shards())
    flags = "--data.path", URL, "--data.max_train_bytes=15000"
    project.interrupt(6, *flags)
    project.fit(*flags).ok()
    assert commit in json.dumps(project.record(1))
    hub.push(repository(["new.jsonl"]))
    shutil.rmtree(own_cache)
    shutil.rmtree("hub")
    project.resume().ok()
    assert "new.jsonl" not in hub.fetched
    torch.testing.assert_close(project.weights(0), project.weights(1), rtol=0, atol=0)


def test_a_fetched_dataset_opens_offline(hub, monkeypatch):
    from huggingface_hub import constants

    hub.push(DECLARED)
    corpus_of(URL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert marks(corpus_of(URL)) == OF_ENGLISH
    with pytest.raises(UserError, match="you are offline"):
        corpus_of(f"{URL}#config=de")


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("hf://datasets/ann", "OWNER/NAME"),
        ("hf://datasets/ann/cake", "no public dataset ann/cake"),
        (f"{URL}@v9", "no revision v9"),
        (f"{URL}#config=fr", "no config 'fr'. It has: en, de"),
        (f"{URL}#split=all", "Its splits are: train, validation, test"),
        (f"{URL}#de", "#config=NAME"),
        (f"{URL}?config=de", "#config=NAME"),
        (f"{URL}/fr", "No file matches"),
        (f"{URL}/en#config=de", "only one"),
    ],
)
def test_a_mistaken_url_is_explained(hub, steady, url, named):
    hub.push(DECLARED)
    steady(*PREPARE, "--data.path", url).refused(named)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (repository([]), "script is never run"),
        ({"README.md": "---\nconfigs: [a: b: c]\n---\n"}, "header of the card"),
        ({"README.md": "---\nconfigs: all\n---\n"}, "header of the card"),
        (repository(["a.jsonl"], config("a", train="data/*")), r"declares the files data/\*"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_explained(hub, files, named):
    hub.push(files)
    with pytest.raises(UserError, match=named):
        corpus_of(URL)


def test_a_gated_dataset_is_explained(hub):
    hub.failure = 403, "GatedRepo"
    with pytest.raises(UserError, match=r"gated.*HF_TOKEN"):
        corpus_of(URL)


def test_a_path_like_a_datasets_name_gets_a_hint_and_is_sent_nowhere(hub, steady):
    hub.push(DECLARED)
    steady(*PREPARE, "--data.path", NAME).refused("No file or folder", URL)
    Path("mine").mkdir()
    for path in ("mine/bread", "ann/bread.txt", "bread"):
        assert "hf://" not in steady(*PREPARE, "--data.path", path).refused().err
    assert not hub.requests


@pytest.mark.slow
def test_without_the_addon_it_is_refused_and_it_needs_no_buckets(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    hub.push(DECLARED)
    prepare = "-m", "steadygpt", "prepare", "--data.path", URL, "--data.context_length=8"
    refused = python_without(["datasets"], tmp_path / "a")(*prepare)
    assert refused.returncode == 2 and f"{URL} needs the add-on datasets" in refused.stderr
    assert not hub.requests
    result = python_without(["buckets"], tmp_path / "b")(*prepare)
    assert result.returncode == 0, result.stderr
