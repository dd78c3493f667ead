"""A zip or tar file is a folder, within limits."""

import os
import tarfile

import pytest
import zstandard

from steadygpt import UserError
from steadygpt.addons.documents import limits
from tests.addons.documents import files
from tests.addons.documents.files import (
    FIRST,
    SECOND,
    corpus_from,
    documents_in,
    notices_of,
    tarred,
    write,
    zipped,
)
from tests.helpers import corpus_of, text_of

MEMBERS = {
    "b/z.txt": FIRST,
    "a é.docx": files.word(SECOND),
    "rows.jsonl": '{"text": "A row of the ledger."}\n',
    "__MACOSX/b/._z.txt": "A Mac's notes on the file.",
    ".gitignore": "*.log\n",
    "run.log": "Ignored by git.",
    "picture.png": b"\x89PNG\r\n\x1a\n" + bytes(99),
}
ARCHIVES = {
    "a.zip": zipped(MEMBERS),
    "a.tar": tarred(MEMBERS),
    "a.tgz": tarred(MEMBERS, "w:gz"),
    "a.tar.bz2": tarred(MEMBERS, "w:bz2"),
    "a.tar.xz": tarred(MEMBERS, "w:xz"),
    "a.tar.zst": zstandard.compress(tarred(MEMBERS)),
}


@pytest.mark.parametrize("name", [*ARCHIVES, "download"])
def test_an_archive_gives_the_tokens_of_its_folder(name):
    for member, content in MEMBERS.items():
        write(f"folder/{member}", content)
    write(f"in/{name}", ARCHIVES.get(name, ARCHIVES["a.zip"]))
    expected = documents_in("folder")
    assert expected == [SECOND + "\n", FIRST, "A row of the ledger."]
    assert documents_in(f"in/{name}") == expected
    assert f"in/{name}/picture.png: skipped" in notices_of(f"in/{name}")
    if name in ARCHIVES:
        assert documents_in("in") == expected


@pytest.mark.parametrize(
    "archives",
    [
        {"in/a.zip": {"wiki/train.txt": FIRST, "wiki/valid.txt": SECOND}},
        {"in/train.zip": {"a.txt": FIRST}, "in/val.zip": {"a.txt": SECOND}},
    ],
)
def test_names_give_the_sets_as_in_a_folder(archives):
    for name, members in archives.items():
        write(name, zipped(members))
    for path in ["in"], list(archives):
        corpus = corpus_of(*path)
        assert (text_of(corpus, "train"), text_of(corpus, "val")) == (FIRST, SECOND)


def test_a_member_can_be_named_as_a_held_out_set():
    write("a.zip", zipped({"Turing.txt": FIRST, "Turing test.txt": SECOND}))
    member = "a.zip/Turing test.txt"
    with pytest.raises(UserError, match="may be a held-out") as refusal:
        corpus_of("a.zip")
    assert member in str(refusal.value)
    corpus = corpus_of("a.zip", val_path=member)
    assert (text_of(corpus, "train"), text_of(corpus, "val")) == (FIRST, SECOND)


def test_exclude_reaches_into_an_archive():
    write("in/a.zip", zipped({"drafts/a.txt": FIRST, "b.txt": SECOND}))
    for path, pattern in ("in/a.zip", "/drafts"), ("in", "drafts/"), ("in", "a.zip/drafts"):
        assert documents_in(path, exclude=pattern) == [SECOND]
        assert "No effect" not in notices_of(path, exclude=pattern)


def test_a_stated_format_holds_for_the_members():
    write("a.zip", zipped({"names.txt": "Ann\nBo\n"}))
    assert documents_in("a.zip", format="lines") == ["Ann", "Bo"]


def test_archives_in_archives_are_folders_up_to_the_limit():
    content = zipped({"a.txt": FIRST})
    content = tarred({"inner.zip": content, "half.zip": content[:40]}, "w:gz")
    content = zipped({"middle.tar.gz": content})
    assert documents_in(write("a.zip", content)) == [FIRST]
    assert "half.zip: skipped, as a damaged" in notices_of("a.zip")
    with pytest.raises(UserError, match=r"b.zip has archives nested past the limit of 3"):
        documents_in(write("b.zip", zipped({"a.zip": content})))


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_no_member_is_written_outside_the_cache(tmp_path, own_cache, pack):
    names = ["../" * depth + "up.txt" for depth in range(1, 6)]
    names += [str(tmp_path / "absolute.txt"), "..\\..\\..\\..\\..\\windows.txt"]
    write("a", pack({name: f"The text of member {n}." for n, name in enumerate(names)}))
    assert len(documents_in("a", split="cut")) == len(names)
    assert set(os.listdir()) == {"a", "other.txt", "cache"}
    (entry,) = own_cache.glob("*/unpacked/*")
    assert all(entry in path.parents for path in own_cache.rglob("*.txt"))


def test_a_link_is_named_and_never_followed(tmp_path, own_cache):
    write("outside/private.txt", SECOND)
    links = {"link.txt": str(tmp_path / "outside/private.txt"), "door": str(tmp_path / "outside")}
    write("a.tar", tarred({"door/new.txt": FIRST}, links=links))
    assert documents_in("a.tar") == [FIRST]
    assert os.listdir("outside") == ["private.txt"]
    assert "skipped, as a link" in notices_of("a.tar")


def test_a_member_that_states_a_huge_size_is_refused_before_it_is_read():
    member = tarfile.TarInfo("zeros.txt")
    member.size = 10**9
    with pytest.raises(UserError, match=r"a.tar unpacks to more than 256"):
        documents_in(write("a.tar", member.tobuf() + bytes(1024)))


def test_inner_archives_share_the_limit(monkeypatch, own_cache):
    monkeypatch.setattr(limits, "ARCHIVE_BYTES_ALWAYS_ALLOWED", 10**6)
    inner = zipped({"a.txt": "a" * 400_000})
    with pytest.raises(UserError, match=r"unpacks to more than .* Unpack it yourself"):
        documents_in(write("a.zip", zipped({f"{n}.zip": inner for n in range(3)})))
    assert not list(own_cache.rglob("a.txt"))


def test_folders_past_the_limit_are_refused():
    with pytest.raises(UserError, match="folders nested past the limit"):
        documents_in(write("a.zip", zipped({"a/" * 2000 + "a.txt": FIRST})))


def locked_zip():
    content = bytearray(zipped({"a.txt": FIRST}))
    content[content.index(b"PK\x01\x02") + 8] |= 1  # the flag in the list of members
    return bytes(content)


TWO = tarred({"a.txt": "Rye.", "b.txt": "Oats."})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("half.zip", ARCHIVES["a.zip"][:300], "damaged"),
        ("half.tgz", ARCHIVES["a.tgz"][:-30], "damaged"),
        ("half.tar.xz", ARCHIVES["a.tar.xz"][:-30], "damaged"),
        ("half.tar.bz2", ARCHIVES["a.tar.bz2"][:-30], "damaged"),
        ("one_of_two.tar", TWO[:1024], "damaged"),
        ("bad_header.tar", TWO.replace(b"b.txt", b"c.txt"), "damaged"),
        ("file_and_folder.zip", zipped({"a": FIRST, "a/b": FIRST}), "damaged"),
        ("secret.zip", locked_zip(), "locked"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_archive_is_refused_alone_and_named_in_a_folder(name, content, cause):
    write(f"in/{name}", content)
    with pytest.raises(UserError, match=f"{name} is a {cause}"):
        documents_in(f"in/{name}")
    write("in/sound.txt", SECOND)
    assert documents_in("in") == [SECOND]
    assert f"{name}: skipped, as a {cause}" in notices_of("in")


@pytest.mark.parametrize("name", ["model.ckpt", "library.whl", "model.pth.tar"])
def test_a_zip_file_of_another_purpose_is_no_folder(name):
    write(f"in/{name}", zipped({"version": "3\n"}))
    write("in/a.txt", FIRST)
    assert documents_in("in") == [FIRST]


def test_the_cache_follows_the_archive_and_mends_its_copy(own_cache):
    write("a.zip", zipped({"a.txt": FIRST, "b.txt": SECOND}))
    assert not corpus_from("a.zip").from_cache
    next(own_cache.rglob("b.txt")).unlink()
    assert corpus_from("a.zip").from_cache
    assert documents_in(write("a.zip", zipped({"a.txt": SECOND}))) == [SECOND]


def test_a_downloaded_archive_is_a_folder(serve):
    url, _ = serve(lambda request: request.reply(ARCHIVES["a.zip"], kind="application/zip"))
    assert documents_in(f"{url}/a.zip") == documents_in(write("a.zip", ARCHIVES["a.zip"]))
