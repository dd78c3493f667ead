import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from steadygpt import seams
from steadygpt.seams.shipped import SHIPPED
from tests.helpers import ROOT, STORY, Result
from tests.skipping import EVERY_ADDON

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(many workers|smaller than the logging interval)")
def test_the_python_examples_run():
    names = {}
    for example in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S
    ):
        exec(example, names)
    assert names["trainer"].global_step == 50


@pytest.mark.slow
def test_the_extending_examples_run(steady, monkeypatch):
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    Path("mine.py").write_text("\n".join(re.findall(r"```python\n(?!# src/)(.*?)```", page, re.S)))
    monkeypatch.syspath_prepend(Path.cwd())
    commands = "".join(re.findall(r"```bash\n(.*?)```", page, re.S))
    lines = re.findall(r"^steadygpt (.*)", commands, re.M)
    assert len(lines) >= 12
    for arguments in map(shlex.split, lines):
        shorter = ["--trainer.max_steps=4"] if arguments[0] == "fit" else []
        steady(*arguments, *shorter).ok()


def is_in_a_deleted_addon(path):
    inside = re.search(r"/(?:src/steadygpt|docs)/addons/(\w+)", path.resolve().as_posix())
    return bool(inside) and inside[1] in EVERY_ADDON and not seams.has_addon(inside[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        if is_in_a_deleted_addon(target):
            continue
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def as_a_program(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "src.cli", *arguments]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    return Result(ended.returncode, ended.stdout, ended.stderr).ok().out


def commands_in(page):
    """List the arguments of each of steadygpt's commands that a page shows."""
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text("utf-8"), re.S)
    script = "".join(blocks).replace("\\\n", "")
    lines = re.findall(r"^(?:steadygpt|python -m src.cli) (.*)", script, re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda page: page.name)
def test_the_pages_of_the_base_show_no_command_of_an_addon(page):
    of_addons = {command for addon in SHIPPED.values() for command in addon.commands}
    assert not {arguments[0] for arguments in commands_in(page)} & of_addons


@pytest.mark.slow
def test_the_readmes_commands_run(steady):
    """Each as it is written, and only cut short. Some add-ons' first commands then use its runs."""
    Path("my.txt").write_text(STORY.read_text()[:20_000])
    commands = commands_in(ROOT / "README.md")
    assert len(commands) >= 8
    for name in filter(seams.has_addon, ("reports", "review", "export", "sweeps")):
        commands.append(commands_in(ROOT / f"docs/addons/{name}.md")[0])
    for arguments in commands:
        if "--budget" in arguments:
            arguments += ["--budget=1e9"]
        elif arguments[0] in ("fit", "sweep"):
            arguments += ["--trainer.max_steps=6", *["--seeds=1"] * ("--seeds" in arguments)]
        if "configs/ddp.yaml" in arguments:  # Lightning starts the program again for each rank
            assert "ddp over 2" in as_a_program(*arguments)
        else:
            steady(*arguments).ok()


@pytest.mark.needs_addon(*EVERY_ADDON)  # the page lists their settings
def test_the_settings_page_is_what_make_docs_writes():
    page = runpy.run_path(str(ROOT / "docs/settings_page.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == page + "\n"
