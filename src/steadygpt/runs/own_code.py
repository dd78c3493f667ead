"""Reading the core, and the user's own source files behind some classes."""

import ast
import functools
import hashlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from steadygpt.support.files import is_users_module, is_users_path

Sources = dict[Path, bytes]  # by each file's place on Python's path, or in steadygpt

_PACKAGE = Path(__file__).absolute().parents[1]
_CORE = (
    *("fit.py", "module.py", "datamodule.py", "optim.py", "settings.py", "model/gpt.py"),
    *("model/architecture.py", "model/kernels/*.py"),  # with what the network is made of
)


def own_files(modules: Iterable[str]) -> dict[Path, Path]:
    """Those of these modules and of what they import, each with its place on Python's path."""
    folders = [Path(entry).absolute() for entry in sys.path if is_users_path(Path(entry))]
    files: set[Path] = set()
    for module in modules:
        _add_code(module, folders, files)
    deepest = sorted(folders, key=lambda folder: -len(folder.parts))
    homes = {file: next(filter(file.is_relative_to, deepest), file.parent) for file in files}
    return {file: file.relative_to(home) for file, home in homes.items()}


def own_sources(objects: Iterable[object]) -> Sources:
    """Read the user's files that define these objects' classes, and those that they import."""
    homes = {base.__module__ for each in objects for base in type(each).__mro__}
    files = own_files(name for name in homes if is_users_module(sys.modules.get(name)))
    return {place: file.read_bytes() for file, place in files.items()}


@functools.cache
def core_code() -> tuple[str, Sources]:
    """Return the SHA-256 and the files of the core, which users edit in place."""
    files = (file for pattern in _CORE for file in sorted(_PACKAGE.glob(pattern)))
    sources = {file.relative_to(_PACKAGE): file.read_text("utf-8").encode() for file in files}
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest(), sources


def _add_code(module: str, folders: list[Path], files: set[Path]) -> None:
    """A module's file with those that it imports, also inside a function. Nothing is run."""
    if (parts := module.split("."))[0] == _PACKAGE.name:
        return
    stems = [folder.joinpath(*parts[: n + 1]) for folder in folders for n in range(len(parts))]
    for file in (each for stem in stems for each in (Path(f"{stem}.py"), stem / "__init__.py")):
        if file in files or not file.is_file() or file.is_relative_to(_PACKAGE):
            continue
        files.add(file)
        with suppress(SyntaxError):  # the trial will tell, if it imports that file
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    level, parent = getattr(node, "level", 0), getattr(node, "module", None)
                    where = list(file.parents)[level - 1 : level] if level else folders
                    for alias in node.names:
                        _add_code(f"{parent}.{alias.name}" if parent else alias.name, where, files)
