from tests.commands.test_launching import python

SCRIPT = """
import sys
from steadygpt.support.startup import import_lightning

import_lightning()
print(sorted({"matplotlib", "scipy", "transformers"} & set(sys.modules)))

from lightning_utilities.core.imports import RequirementCache, package_available

print(package_available("scipy"), bool(RequirementCache("matplotlib")))
"""


def test_lightning_loads_without_the_slow_extras_and_they_stay_available():
    assert python("-c", SCRIPT).stdout.splitlines() == ["[]", "True True"]
