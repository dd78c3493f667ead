"""nanoGPT's and llm.c's files of tokens."""

import os
from pathlib import Path

import numpy as np
import pytest

from steadygpt import UserError
from steadygpt.errors import RunError
from tests.helpers import corpus_of
from tests.support.run_state import differences

HEADERS = {"bare": None, "uint16": (20240520, 1), "uint32": (20240801, 7)}


def write(name, ids, kind="uint16"):
    header = (
        np.array([*HEADERS[kind], len(ids), *[0] * 253], "<i4").tobytes() if HEADERS[kind] else b""
    )
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(header + np.array(ids, "<u4" if kind == "uint32" else "<u2").tobytes())
    return name


@pytest.fixture
def ids(story):
    return list(story[:2000].encode())


@pytest.mark.parametrize("kind", HEADERS)
def test_shards_are_read_in_place_and_end_to_end(own_cache, ids, kind):
    for number, start in enumerate(range(0, 2000, 700)):
        write(f"in/part_{number}.bin", ids[start : start + 700], kind)
    corpus = corpus_of("in/*.bin", test_fraction=0.05)
    parts = [corpus.tokens(part).tolist() for part in ("train", "val", "test")]
    assert parts == [ids[:1700], ids[1700:1900], ids[1900:]]
    assert corpus.token_chains["train"].read([690, 3], 20).tolist() == [ids[690:710], ids[3:23]]
    assert corpus.card.parts["train"].bytes == 1700
    assert not any(file.stat().st_size for file in own_cache.rglob("*.bin"))
    assert corpus_of("in/*.bin", test_fraction=0.05).from_cache


def test_nanogpts_folder_validates_on_its_val_file(ids):
    write("in/train.bin", ids[:1500], "bare"), write("in/val.bin", ids[1500:], "bare")
    Path("in/meta.pkl").write_bytes(b"never opened")
    for corpus in (corpus_of("in"), corpus_of("in/train.bin", val_path="in/val.bin")):
        assert corpus.tokens("train").tolist() == ids[:1500]
        assert corpus.tokens("val").tolist() == ids[1500:]


def test_tokens_and_text_can_be_mixed(ids, story):
    Path("a.txt").write_text(story[5000:6000])
    corpus = corpus_of("a.txt", write("b.bin", ids))
    assert corpus.tokens("train").tolist() == [*story[5000:5900].encode(), *ids[:1800]]


@pytest.mark.slow
def test_a_run_on_tokens_is_the_run_on_their_text(project, unbroken):
    text = corpus_of(project.text)
    sources = [
        f"--data.{key}={write(f'{part}.bin', text.tokens(part))}"
        for key, part in (("path", "train"), ("val_path", "val"))
    ]
    project.interrupt(6, *sources, "--data.num_workers=2")
    project.resume().ok()
    assert differences(project.run(), unbroken.run()) == []


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("uint16", lambda data: data[:-2], "is cut"),
        ("uint32", lambda data: data[:500], "is cut"),
        ("bare", lambda data: data[:-1], "is cut"),
        ("uint16", lambda data: data + b"ab", "is damaged"),
        ("uint16", lambda data: data[:4] + b"\2" + data[5:], "version 2"),
        ("uint32", lambda data: data[1024:], "wider type"),
        ("uint16", lambda data: data[:-2] + b"\1\1", "id 257 at token 1,999"),
    ],
)
def test_a_faulty_file_is_refused(ids, kind, change, named):
    file = Path(write("a.bin", ids, kind))
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UserError, match=named):
        corpus_of(file)


def test_the_tokenizer_must_be_named(ids):
    with pytest.raises(UserError, match=r"--data\.tokenizer"):
        corpus_of(write("a.bin", ids), tokenizer="bpe")


def test_a_file_that_changes_under_a_run_is_noticed(ids):
    corpus = corpus_of(write("a.bin", ids))
    os.utime("a.bin", (1, 1))
    assert corpus.tokens("train", count=3).tolist() == ids[:3]
    write("a.bin", ids[::-1])
    with pytest.raises(RunError, match="changed or lost"):
        corpus.tokens("train", count=3)


def test_tokens_are_never_read_as_text(ids, story):
    write("in/train.bin", ids, "bare")
    Path("in/input.txt").write_text(story[:999])
    card = corpus_of("in").card
    assert card.parts["train"].tokens == 899 and "data.format tokens" in card.warnings()[0]


def test_a_readme_and_a_script_do_not_turn_a_folder_of_tokens_into_text(ids):
    write("in/train.bin", ids, "bare")
    Path("in/README.md").write_text("The tokens of a story.")
    Path("in/prepare.py").write_text("print('Done.')")
    assert corpus_of("in").tokens("train").tolist() == ids[:1800]


@pytest.mark.parametrize(("dtype", "shape"), [("<u2", -1), ("<i8", (-1, 50)), (">u4", -1)])
def test_numpys_shards_are_read_in_place(own_cache, ids, dtype, shape):
    Path("in").mkdir()
    for name, part in (("train_1", ids[:700]), ("train_2", ids[700:1500]), ("val_0", ids[1500:])):
        np.save(f"in/shard_{name}.npy", np.array(part, dtype).reshape(shape))
    corpus = corpus_of("in")
    assert corpus.tokens("train").tolist() == ids[:1500]
    assert corpus.tokens("val").tolist() == ids[1500:]
    assert not any(file.stat().st_size for file in own_cache.rglob("*.bin"))


@pytest.mark.parametrize(
    ("array", "cut", "named"),
    [
        (np.arange(99.0), 0, "float64"),
        (np.arange(99), 8, "is cut"),
        (np.arange(99) - 1, 0, "id -1"),
        (np.array([[1], None], object), 0, "holds no ids"),
        (np.arange(99).reshape(9, 11).T, 0, "row after row"),
    ],
)
def test_an_array_that_is_not_ids_is_refused(array, cut, named):
    np.save("a.npy", array)
    os.truncate("a.npy", os.path.getsize("a.npy") - cut)
    with pytest.raises(UserError, match=named):
        corpus_of("a.npy")


@pytest.mark.parametrize("part", ["val", "test"])
def test_heavy_overlap_is_refused_since_it_cannot_be_cleaned(story, ids, part):
    write("in/train.bin", ids), write(f"in/{part}.bin", [*ids[:900], *story[5000:5900].encode()])
    with pytest.raises(UserError, match=f"% of the {part} set is also in the training set"):
        corpus_of("in")


def test_the_overlap_of_short_documents_is_measured(story):
    lines = [[*f"Note {n:03} is short.".encode(), 256] for n in range(900)]
    write("in/train.bin", np.concatenate(lines[:800]))
    write("in/val.bin", np.concatenate(lines[800:890] + lines[:100:10]))
    card = corpus_of("in").card
    assert card.val_overlap == pytest.approx(0.1, abs=0.005) and "10%" in card.warnings()[-1]
