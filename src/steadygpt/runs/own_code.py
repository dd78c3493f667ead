"""The core and the user's own source files behind some classes, and a run's copy of them."""

import ast
import functools
import hashlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadygpt.runs.folder import RunFolder
from steadygpt.runs.record import read_record
from steadygpt.support import display
from steadygpt.support.files import atomic_write, is_users_module, is_users_path
from steadygpt.support.places import REMOVED, is_secret

_PACKAGE = Path(__file__).absolute().parents[1]
_CORE = (
    *("fit.py", "module.py", "datamodule.py", "optim.py", "settings.py", "model/gpt.py"),
    *("model/architecture.py", "model/kernels/*.py"),  # with what the network is made of
)
_LONG_WORD = re.compile(r"(?=.*\d)[\w+/=-]{16,}")  # with a digit, as keys have


def own_files(modules: Iterable[str]) -> dict[Path, Path]:
    """Those of these modules and of what they import, each with its place on Python's path."""
    folders = [Path(entry).absolute() for entry in sys.path if is_users_path(Path(entry))]
    files: set[Path] = set()
    for module in modules:
        _add_code(module, folders, files)
    deepest = sorted(folders, key=lambda folder: -len(folder.parts))
    homes = {file: next(filter(file.is_relative_to, deepest), file.parent) for file in files}
    return {file: file.relative_to(home) for file, home in homes.items()}


def read_code(objects: Iterable[object]) -> dict[Path, bytes]:
    """As a launch begins, since a file may be edited while it trains."""
    homes = {base.__module__ for each in objects for base in type(each).__mro__}
    files = own_files(name for name in homes if is_users_module(sys.modules.get(name)))
    code = {place: file.read_bytes() for file, place in files.items()} | core_code()[1]
    return {place: _without_secrets(source) for place, source in code.items()}


@functools.cache
def core_code() -> tuple[str, dict[Path, bytes]]:
    """The hash of the core, which users edit in place, and its files in a folder named for that."""
    files = (file for pattern in _CORE for file in sorted(_PACKAGE.glob(pattern)))
    sources = {file.relative_to(_PACKAGE): file.read_text("utf-8").encode() for file in files}
    digest = hashlib.sha256(b"\0".join(sources.values())).hexdigest()
    return digest, {_core_folder(digest) / name: each for name, each in sources.items()}


def _core_folder(digest: str) -> Path:
    return Path(f"core_{digest[:12]}")


def earlier_cores(record: dict[str, Any]) -> list[str] | None:
    """The folders of the other cores that have trained a run which this one now goes on with."""
    before = record.get("hashes", {}).get("core")
    names = {*(record.get("earlier_cores") or ()), *([_core_folder(before).name] if before else [])}
    return sorted(names - {_core_folder(core_code()[0]).name}) or None


def core_edit(run: RunFolder) -> str | None:
    """A notice, if the run has last trained with another core."""
    if (before := read_record(run).get("hashes", {}).get("core")) in (None, core_code()[0]):
        return None
    return (
        "The core's source has changed since this run last trained, and any further steps use "
        f"the new one. The earlier is in {display.short(run.code / _core_folder(before))}."
    )


def keep_code(run: RunFolder, code: dict[Path, bytes]) -> None:
    for place, source in code.items():
        (run.code / place).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(run.code / place) as file:
            file.write(source)


def secrets_in(source: str | bytes) -> dict[str, str]:
    """Each long word that the code gives a name like `api_key`, by that name."""
    found: dict[str, str] = {}
    for node in ast.walk(ast.parse(source)):
        value = getattr(node, "value", None)
        if isinstance(value, ast.Constant) and _LONG_WORD.fullmatch(str(value.value)):
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names = [getattr(node, "arg", None), *(ast.unparse(t) for t in targets if t)]
            for name in (re.findall(r"\w+", name)[-1] for name in names if name):
                found |= {name: str(value.value)} if is_secret(name, value.value) else {}
    return found


@functools.lru_cache(64)
def _without_secrets(source: bytes) -> bytes:
    with suppress(SyntaxError):
        for secret in secrets_in(source).values():
            source = source.replace(secret.encode(), REMOVED.encode())
    return source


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
