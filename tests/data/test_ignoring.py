"""A folder is read as git sees it, without lock files, and without what `data.exclude` matches."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import corpus_of, text_of, unavailable


def write(*names):
    """Each file holds its own name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"<{name}>\n", "utf-8")


def read(*paths, **settings):
    Path("../held.txt").write_text("Something else.")
    corpus = corpus_of(*paths, val_path="../held.txt", **settings)
    return sorted(re.findall("<([^|>]+)>", text_of(corpus, "train")))


@pytest.fixture
def git(tmp_path, monkeypatch):
    """The current folder is a checkout."""
    if not shutil.which("git"):
        unavailable("git is not installed")
    environment = {name: value for name, value in os.environ.items() if "GIT_" not in name}

    def run(*arguments):
        own = ["-c", f"core.excludesFile={os.devnull}", "-c", "user.name=A", "-c", "user.email=a@b"]
        command = ["git", *own, *arguments]
        return subprocess.run(command, check=True, capture_output=True, env=environment).stdout

    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    run("init")
    return run


def test_what_git_ignores_and_lock_files_are_skipped_and_the_card_says_so(git, steady, story):
    write("venv/lib/site.py", "passwords.txt", "uv.lock", "web/package-lock.json", "go.sum")
    Path("story.txt").write_text(story)
    Path(".gitignore").write_text("venv/\npasswords.txt\n")
    printed = steady("prepare", "--data.path=.").ok()
    assert ": 1 file, " in printed.out
    assert "skipped 2 files: ignored by git" in printed.out
    assert "skipped 3 files: a lock file" in printed.out
    assert "passwords.txt and 1 more: skipped, as git does" in printed.err


PATTERNS = [
    *("*.log", "!*.log", "a.txt", "!a.txt", "/a.txt", "b/", "!b/", "b", "!b", "/b", "b/*", "b/**"),
    *("c/b/", "**/c", "**/b/a.txt", "c/**/a.txt", "!c/**/*.log", "!b/a.txt", "!*/", "*.txt"),
    *("[ab].*", "é ?.txt", "# a.txt", "a.txt  ", "b/**/*", "*/c/", "c/**/", "a.txt/", "\\", "!"),
]


@pytest.mark.parametrize("seed", range(25))
def test_the_files_are_those_that_git_lists(git, seed):
    chance = random.Random(seed)
    folders = ["in", "in/b", "in/c", "in/b/b", "in/b/c", "in/c/b", "in/c/b/c"]
    write("in/kept.md", *(f"{f}/{name}" for f in folders for name in ("a.txt", "b.log", "é 1.txt")))
    nested = [f"{folder}/.gitignore" for folder in chance.sample(folders, 3)]
    for file in (".gitignore", ".git/info/exclude", *nested):
        lines = chance.choice(["\n", "\r\n"]).join(chance.sample(PATTERNS, 3))
        Path(file).write_bytes(lines.encode())
    listed = git("ls-files", "-z", "--others", "--exclude-standard").decode().split("\0")
    expected = sorted(name for name in listed if name and ".gitignore" not in name)
    assert read(".") == read("in") == read("in/**/*.*") == expected


@pytest.mark.parametrize(
    ("file", "patterns"),
    [
        (".gitignore", "data/"),
        (".gitignore", "data/*\n!data/README.md"),
        ("data/.gitignore", "*\n!.gitignore"),
    ],
)
def test_a_user_who_names_what_is_ignored_means_it(git, file, patterns):
    write("data/a.txt", "data/README.md", "data/more/b.txt", "data/more/secret.txt")
    Path(file).write_text(patterns)
    Path("data/more/.gitignore").write_text("secret.txt")
    assert read("data") == ["data/README.md", "data/a.txt", "data/more/b.txt"]
    assert read("data/more") == read("data/more/*.txt") == ["data/more/b.txt"]
    assert read("data/more/secret.txt") == ["data/more/secret.txt"]


def test_a_folder_or_a_glob_with_only_ignored_files_is_meant(git):
    write("data/a.txt", "b.txt", "c.md")
    Path(".gitignore").write_text("*.txt")
    assert read("data", "*.txt") == ["b.txt", "data/a.txt"]


@pytest.mark.parametrize("folder", [".", "in"])
def test_a_readme_alone_does_not_bring_ignored_files_back(git, folder):
    write("in/README.md", "in/passwords.txt")
    Path(".gitignore").write_text("passwords.txt")
    assert read(folder) == ["in/README.md"]


def test_a_checkout_with_only_ignored_files_is_refused(git, steady):
    write("passwords.txt")
    Path(".gitignore").write_text("passwords.txt")
    steady("prepare", "--data.path=.").refused("no files", "ignored ones")


def test_a_linked_work_tree_has_the_excludes_of_its_repository(git, monkeypatch):
    git("commit", "--allow-empty", "-m", "Begin")
    git("worktree", "add", "../linked")
    Path(".git/info/exclude").write_text("secret.txt")
    monkeypatch.chdir("../linked")
    write("in/a.txt", "in/secret.txt")
    assert read("in") == ["in/a.txt"]


def test_exclude_leaves_out_more_and_can_bring_a_file_back(git):
    write("in/a.txt", "in/b.md", "in/c.md", "in/drafts/d.txt", "in/e.log")
    Path(".gitignore").write_text("*.log")
    assert read("in", exclude="drafts/") == ["in/a.txt", "in/b.md", "in/c.md"]
    assert read("in", exclude=["*.md", "!c.md", "/drafts", "!*.log"]) == [
        *("in/a.txt", "in/c.md", "in/e.log")
    ]


def test_exclude_on_the_command_line(steady, story):
    write("in/draft.md")
    Path("in/story.txt").write_text(story)
    flags = "prepare", "--data.path=in"
    assert "skipped 1 file: matched by data.exclude" in steady(*flags, "--data.exclude=*.md").out
    assert "No effect" in steady(*flags, "--data.exclude=[in/draft.md]").ok().err
    steady(*flags, "--data.exclude=*").refused("data.exclude leaves no file")
    steady(*flags, "--data.exclude=a\\").refused("no pattern")
