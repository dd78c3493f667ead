"""The real entry points, each in a fresh interpreter."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import COMMANDS, ROOT, STORY
from tests.skipping import DELETED_COMMANDS


def python(*arguments, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=300,
    )


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "src.cli", "--help")
    assert done.returncode == 0 and "generate" in done.stdout
    assert "torch" not in done.stderr


def test_the_help_lists_the_commands_that_the_tests_know(steady):
    listed = re.findall(r"^  (\w+) ", steady("--help").ok().out, re.M)
    assert sorted(listed) == sorted(set(COMMANDS) - DELETED_COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example(steady, command):
    assert f"Example: steadygpt {command}" in " ".join(steady(command, "--help").ok().out.split())


@pytest.mark.slow
def test_fit_is_quiet_and_lean_under_an_ascii_locale_with_an_odd_file_name(project):
    odd = project.text.rename(project.folder / "mý téxt [1] 川.txt")
    odd.write_text("川 é " + odd.read_text(), "utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = ["-m", "src.cli", "fit", "--config", project.config, "--data.path", odd]
    done = python("-X", "importtime", *arguments, **locale)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Sample      川 é" in done.stdout and "-m src.cli generate" in done.stdout
    assert odd.name in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
    assert not imported & {"matplotlib", "transformers"}
    project.resume("--trainer.max_steps", 26).ok()


@pytest.mark.slow
def test_the_wheel_holds_the_package_alone_and_trains_outside_the_checkout(tmp_path):
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"steadygpt"}
        wheel.extractall("site")
    assert Path("site/steadygpt/configs/texts", STORY.name).exists()
    pages = {path.name for path in (ROOT / "src").rglob("*.html")}  # of the add-ons that are there
    assert {path.name for path in Path("site").rglob("*.html")} == pages
    launch = "import steadygpt.cli as cli; print(cli.__file__); cli.main()"
    arguments = ["fit", "--config", "configs/gpt_small.yaml", "--trainer.max_steps", 2]
    done = python("-c", launch, *arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site")) and "Finished" in done.stdout


@pytest.mark.slow
@pytest.mark.needs_addon("reports", "review")
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_cases_and_flags(steady):
    script = steady("completion", "bash").ok().out

    def complete(*words):
        typed = f"COMP_WORDS=(steadygpt {' '.join(words)}); COMP_CWORD={len(words)}"
        lines = f'{script}\n{typed}; _${{COMP_WORDS[0]}}; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(["bash"], input=lines, capture_output=True, text=True).stdout.split()

    assert complete("re") == ["report", "review"] and complete("cost", "ma") == ["matmul"]
    assert complete("fit", "--model.pe") == ["--model.peak_lr"]
    assert complete("cost", "claim", "--sec") == ["--seconds"]
    assert complete("generate", "run", "--top") == ["--top_k", "--top_p"]


def test_the_help_of_fit_is_short_and_says_how_to_see_the_rest(steady):
    lines = steady("fit", "--help").ok().out.splitlines()
    assert len(lines) < 300 and any("--data.path" in line for line in lines[:10])
    assert lines[-1].endswith("steadygpt fit --help all")
    assert "--trainer.profiler" in steady("fit", "--help", "all").ok().out
