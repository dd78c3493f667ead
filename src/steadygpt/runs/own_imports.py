"""Following the imports of the user's modules to their other source files. Nothing is run."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from steadygpt.support.files import is_users_path

_PACKAGE = Path(__file__).absolute().parents[1]


def own_files(modules: Iterable[str]) -> dict[Path, Path]:
    """Map the user's files of these modules, and of all they import, to their import paths.

    For example, /home/me/project/nets/tiny.py maps to nets/tiny.py.
    """
    folders = [Path(entry).absolute() for entry in sys.path if is_users_path(Path(entry))]
    files: set[Path] = set()
    for module in modules:
        _add_with_imports(module, folders, files)

    # A file may lie below several folders of Python's path, and belongs to the nearest. A relative
    # import can reach a file below none of them, and such a file keeps only its name.
    deepest_first = sorted(folders, key=lambda folder: -len(folder.parts))
    import_paths = {}
    for file in files:
        containing_folders = (folder for folder in deepest_first if file.is_relative_to(folder))
        import_root = next(containing_folders, file.parent)
        import_paths[file] = file.relative_to(import_root)
    return import_paths


def _add_with_imports(module: str, folders: list[Path], files: set[Path]) -> None:
    """Add a module's files in `folders` to `files`, and then those of each module they import."""
    if module.split(".")[0] == _PACKAGE.name:  # steadygpt itself is not the user's code
        return
    for file in _possible_files(module, folders):
        if file in files or not file.is_file() or file.is_relative_to(_PACKAGE):
            continue
        files.add(file)
        # `_imports_of` raises for a file that does not parse. Keep the file, but follow no imports.
        with suppress(SyntaxError):
            for imported, search_folders in _imports_of(file, folders):
                _add_with_imports(imported, search_folders, files)


def _possible_files(module: str, folders: list[Path]) -> Iterator[Path]:
    """Yield what importing `a.b` may run: a.py, a/__init__.py, a/b.py and a/b/__init__.py."""
    names = module.split(".")
    for folder in folders:
        for depth in range(1, len(names) + 1):
            stem = folder.joinpath(*names[:depth])
            yield Path(f"{stem}.py")
            yield stem / "__init__.py"


def _imports_of(file: Path, folders: list[Path]) -> Iterator[tuple[str, list[Path]]]:
    """Yield each dotted name that a file imports, also in a function, and where to look for it."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name, folders
        elif isinstance(node, ast.ImportFrom):
            search_folders = folders
            if node.level:
                # A relative import: one dot means the file's folder, two its parent, and so on.
                # The slice is empty if the dots lead above the root.
                search_folders = list(file.parents)[node.level - 1 : node.level]
            # In `from a import b`, b may be a module too, so the name to look for is a.b.
            prefix = f"{node.module}." if node.module else ""
            for alias in node.names:
                yield prefix + alias.name, search_folders
