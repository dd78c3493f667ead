"""Windows cannot replace, move or remove a file that is open or mapped. Linux can list those."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from steadygpt.cli import from_python
from steadygpt.support import files as atomic
from tests.helpers import TUNED, during_step

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def files_in_use():
    mapped = [
        line.split(maxsplit=5)[5:] for line in Path("/proc/self/maps").read_text().split("\n")
    ]
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return {*(name[0] for name in mapped if name), *opened}


@pytest.fixture
def refused(monkeypatch):
    """The files that Windows would have refused to change."""
    found = []

    def watched(stock):
        def change(*paths, dir_fd=None):
            folder = "" if dir_fd is None else f"/proc/self/fd/{dir_fd}"
            for path in (os.path.realpath(os.path.join(folder, path)) for path in paths):
                if "lock" not in path:  # filelock has another way there
                    found.extend(f for f in files_in_use() if f"{f}/".startswith(f"{path}/"))
            return stock(*paths, **({} if dir_fd is None else {"dir_fd": dir_fd}))

        return change

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    return found


@pytest.mark.slow
@needs_proc
def test_no_command_changes_a_file_that_it_still_holds(project, steady, own_cache, refused):
    project.interrupt(18, *TUNED, "--data.tokenizer=bpe", "--data.dedup=exact")
    held = []
    with during_step(20, lambda module: held.extend(files_in_use())):
        project.resume().ok()
    assert [name for name in held if ".ckpt" in name and str(project.folder) in name] == []
    steady("fit", "--ckpt_path", project.top_k()[0], "--checkpoint.save_top_k=1").ok()
    project.resume("--trainer.max_steps=28").ok()
    steady("export", project.run(), "--format", "hf", "--output", "exported").ok()
    steady("export", project.run(), "--format", "gguf", "--output", "exported.gguf").ok()
    steady("report", project.run()).ok()
    assert refused == []


def test_a_save_waits_for_another_program_to_let_go_of_the_file(project, monkeypatch):
    stock, refusals = os.replace, [PermissionError(13, "Access is denied")] * 2

    def replace(source, target):
        if Path(target).name == "last.ckpt" and refusals:
            raise refusals.pop()
        stock(source, target)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(atomic, "SECONDS_TO_WAIT_FOR_READERS", 60)
    project.fit("--trainer.max_steps", 4).ok()
    assert not refusals and project.saved()["global_step"] == 4


@pytest.mark.parametrize(
    ("system", "typed", "path"),
    [
        ("nt", r"C:\Users\me\story.txt", r"C:\Users\me\story.txt"),
        ("nt", r'"\\server\My Texts\#1\"', "\\\\server\\My Texts\\#1\\"),
        ("posix", r"my\ story.txt", "my story.txt"),
    ],
)
def test_run_reads_a_path_as_the_systems_shell_would(system, typed, path):
    with mock.patch.object(from_python, "execute") as execute, mock.patch("os.name", system):
        from_python.run(f"fit --data.path {typed} --sample.prompt 'The old'")
    assert execute.call_args.args[0] == ["fit", "--data.path", path, "--sample.prompt", "The old"]
