"""The manual's commands rename the project."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import steadygpt
from tests.helpers import ROOT, posix_only
from tests.support.run_state import differences


@pytest.mark.slow
@posix_only
@pytest.mark.skipif(not (shutil.which("git") and shutil.which("perl")), reason="needs git and perl")
def test_a_renamed_project_resumes_an_earlier_run_and_passes_its_tests(project, unbroken):
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    commands = re.search(r"```bash\n(git mv .*?)pip uninstall", page, re.S)[1]
    new_name = re.match(r"git mv \S+ src/(\w+)", commands)[1]
    if new_name == steadygpt.__name__:
        pytest.skip("the project has that name already")
    for folder in ("src", "tests", "configs"):
        unneeded = shutil.ignore_patterns("__pycache__", "fixtures")
        shutil.copytree(ROOT / folder, f"clone/{folder}", ignore=unneeded)
    shutil.copy(ROOT / "pyproject.toml", "clone")
    project.interrupt(6)

    def run(*words):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
        environment["PYTHONPATH"] = "src"
        done = subprocess.run(words, cwd="clone", env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run("bash", "-ec", f"git init\ngit add .\n{commands}")
    run(sys.executable, "-m", new_name, "fit", "--ckpt_path", project.last)
    assert differences(unbroken.run(), project.run()) == []
    tests = "tests/runs/test_changed_settings.py", "tests/commands/test_launching.py"
    run(sys.executable, "-m", "pytest", *tests, "-k", "source_has_lost or bash_completes")
