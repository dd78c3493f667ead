"""What runs in a measured process: one function, whose figures go to the parent as a line of JSON.

python -m benchmarks.child MODULE FUNCTION ARGUMENTS, where ARGUMENTS is a list in JSON.
"""

import importlib
import json
import sys

FIGURES_PREFIX = "figures: "  # marks the line among all else that the process prints


def report(figures: dict) -> None:
    """Hand figures to the process that started this one."""
    print(f"\n{FIGURES_PREFIX}{json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    module_name, function_name, arguments = sys.argv[1:]
    function = getattr(importlib.import_module(module_name), function_name)
    report(function(*json.loads(arguments)) or {})
