"""Reading the core, and the user's own source files behind some classes.

The core is steadygpt's files that users may edit in place. A copy of both is kept for each run, so
that its checkpoints can still be used after an edit.
"""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

from steadygpt.support.files import is_users_module

Sources = dict[Path, bytes]  # by each file's place on Python's path, or in steadygpt

_PACKAGE = Path(__file__).absolute().parents[1]
_CORE = (
    "fit.py",
    "module.py",
    "datamodule.py",
    "optim.py",
    "settings.py",
    "model/gpt.py",
    # What the network is made of.
    "model/architecture.py",
    "model/kernels/*.py",
)


@functools.cache
def core_code() -> tuple[str, Sources]:
    """Return the SHA-256 and the files of the core, which users edit in place."""
    sources = {}
    for pattern in _CORE:
        for file in sorted(_PACKAGE.glob(pattern)):
            # Read as text, so that Windows' line ends give the same hash.
            sources[file.relative_to(_PACKAGE)] = file.read_text("utf-8").encode()
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest(), sources


def own_sources(objects: Iterable[object]) -> Sources:
    """Read the user's files that define these objects' classes, and those that they import."""
    modules: set[str] = set()
    for instance in objects:
        modules.update(base.__module__ for base in type(instance).__mro__)
    users_modules = [name for name in modules if is_users_module(sys.modules.get(name))]
    if not users_modules:
        return {}
    from steadygpt.runs.own_imports import own_files

    return {place: file.read_bytes() for file, place in own_files(users_modules).items()}
