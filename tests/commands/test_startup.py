import pytest

from tests.commands.test_launching import python

SCRIPT = """
import sys
from steadygpt.support.startup import import_lightning

import_lightning()
print(sorted({"matplotlib", "scipy", "transformers"} & set(sys.modules)))

from lightning_utilities.core.imports import RequirementCache, package_available

print(package_available("scipy"), bool(RequirementCache("matplotlib")))
"""


@pytest.mark.slow
def test_lightning_loads_without_the_slow_extras_and_they_stay_available():
    assert python("-c", SCRIPT).stdout.splitlines() == ["[]", "True True"]


WRITER = """
from lightning.pytorch import Callback

class Writer(Callback):
    def on_train_end(self, trainer, module):
        global never_closed
        never_closed = open("notes.txt", "w")
        never_closed.write("kept")
"""


@pytest.mark.slow
def test_the_quick_exit_loses_nothing_that_a_callback_has_written(project):
    (project.folder / "writer.py").write_text(WRITER)
    python(
        "-m",
        "steadygpt",
        "fit",
        "--config",
        project.config,
        "--trainer.callbacks+=writer.Writer",
        cwd=project.folder,
    )
    assert (project.folder / "notes.txt").read_text() == "kept"
