"""Running commands on a copy of the source from which add-ons have been deleted."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT


def python_without(addons, folder):
    """Return a function that runs Python with these arguments on such a copy, made in `folder`."""
    shutil.copytree(ROOT / "src/steadygpt", folder / "steadygpt")
    for name in addons:
        shutil.rmtree(folder / "steadygpt/addons" / name, ignore_errors=True)

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
        )

    return run
