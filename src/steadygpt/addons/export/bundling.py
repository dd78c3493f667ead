"""The source that a class needs, from the user's files and from ours, as a few flat modules.

Only the definitions that the class reaches are taken, so what a file imports for training, like
Lightning, is not needed to load them. Imports of libraries stay as they are.
"""

import ast
import importlib
import inspect
import re
import symtable
import sys
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib.util import resolve_name
from types import ModuleType

from steadygpt.errors import UserError
from steadygpt.support.files import is_users_module

Name = tuple[str, str]  # a module's, and that of something in it
_DEFINITIONS = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_NOT_RUN = "__main__|TYPE_CHECKING"
_IMPORTS = ast.Import | ast.ImportFrom


def flat_name(module: str) -> str:
    return "code_" + module.replace(".", "_")


def _is_bundled(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "steadygpt" or is_users_module(sys.modules.get(package))


def _statements(module: str) -> list[ast.stmt]:
    try:
        return ast.parse(inspect.getsource(sys.modules[module])).body
    except (OSError, TypeError):
        raise UserError(f"The source of {module} cannot be read. Put it in a .py file.") from None


def _globals_in(scope: symtable.SymbolTable) -> set[str]:
    """What it may read from its module. A class may read a name there before it sets its own."""
    is_function = isinstance(scope, symtable.Function)
    read = (each for each in scope.get_symbols() if each.is_referenced())
    names = {each.get_name() for each in read if each.is_global() or not is_function}
    return names.union(*map(_globals_in, scope.get_children()))


def _bound_by(statement: ast.stmt) -> set[str]:
    """The names that it sets, or sets a part of. Python's own modules are no part of a network."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, _IMPORTS):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.If) and re.search(_NOT_RUN, ast.unparse(statement.test)):
        return set()
    names = set()
    for node in ast.iter_child_nodes(statement):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            names |= _bound_by(node)  # type: ignore[arg-type]
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            found = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            is_part = isinstance(node, ast.Attribute | ast.Subscript)
            names |= found - sys.stdlib_module_names if is_part else found
    return names


def _imported_from(statement: ast.ImportFrom, module: str) -> str:
    relative = "." * statement.level + (statement.module or "")
    return resolve_name(relative, sys.modules[module].__package__)


class Bundle:
    def __init__(self, *roots: type) -> None:
        self.libraries: set[str] = set()  # beyond Python's own
        self._statements = cache(_statements)
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._kept: dict[str, dict[int, ast.stmt]] = defaultdict(dict)
        self._taken: set[Name] = set()
        self._unread: list[tuple[str, int]] = []  # kept statements, whose names are yet to be taken
        for root in roots:
            self.take(root.__module__, root.__name__)
        while self._unread:
            module, number = self._unread.pop()
            statement = self._kept[module][number]
            _Rewriter(self, module, statement).visit(statement)

    @property
    def files(self) -> dict[str, str]:
        """Each module's source, by its flat name."""
        sources = {}
        for module in {module for module, _ in self._taken}:
            body = [ast.unparse(each) for _, each in sorted(self._kept[module].items())]
            imports = sorted(self._imports[module], key=lambda line: "__future__" not in line)
            sources[flat_name(module)] = "\n\n\n".join(["\n".join(imports), *body]).lstrip() + "\n"
        return sources

    @property
    def originals(self) -> dict[str, list[ast.stmt]]:
        """The statements that were taken, as they stand in each file, by that file's path."""
        return {
            inspect.getfile(sys.modules[module]): [self._statements(module)[n] for n in kept]
            for module, kept in self._kept.items()
        }

    def take(self, module: str, name: str) -> None:
        if (module, name) in self._taken or not hasattr(sys.modules[module], name):
            return  # or it is a local name, or a built-in one
        self._taken.add((module, name))
        statements, value = self._statements(module), getattr(sys.modules[module], name)
        if any(getattr(each, "module", "") == "__future__" for each in statements):
            self._imports[module].add("from __future__ import annotations")
        binding = {n: each for n, each in enumerate(statements) if name in _bound_by(each)}
        for number, statement in binding.items():
            if isinstance(statement, _IMPORTS):
                self._import(module, name, statement)
            elif number not in self._kept[module]:
                self._kept[module][number] = deepcopy(statement)
                self._unread.append((module, number))
        if not binding and (home := getattr(value, "__module__", module)) != module:
            self._link(module, name, home, value.__name__)  # by `import *`, or by `__getattr__`

    def _import(self, module: str, name: str, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if (alias.asname or alias.name).partition(".")[0] != name:
                continue
            if isinstance(statement, ast.ImportFrom):
                self._link(module, name, _imported_from(statement, module), alias.name)
            elif not _is_bundled(alias.name):
                self.note_library(alias.name)
                self._imports[module].add(ast.unparse(ast.Import([alias])))

    def _link(self, module: str, name: str, home: str, original: str) -> None:
        if _is_bundled(home):
            if isinstance(getattr(sys.modules[home], original, None), ModuleType):
                return  # each use of it is linked by itself
            self.take(home, original)
            home = "." + flat_name(home)
        else:
            self.note_library(home)
        renamed = "" if name == original else f" as {name}"
        self._imports[module].add(f"from {home} import {original}{renamed}")

    def link_attribute(self, module: str, home: str, attribute: str) -> str:
        """The plain name that stands for `home.attribute`."""
        self._link(module, name := f"{home.replace('.', '_')}_{attribute}", home, attribute)
        return name

    def note_library(self, module: str) -> None:
        self.libraries |= {module.partition(".")[0]} - sys.stdlib_module_names


class _Rewriter(ast.NodeTransformer):
    """Takes what one statement uses into the bundle."""

    def __init__(self, bundle: Bundle, module: str, statement: ast.stmt) -> None:
        self.bundle, self.module = bundle, module
        self.globals = _globals_in(symtable.symtable(ast.unparse(statement), module, "exec"))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.globals and not node.id.startswith("__"):
            self.bundle.take(self.module, node.id)
        return node

    def _module_named(self, node: ast.expr) -> ModuleType | None:
        value = None
        if isinstance(node, ast.Name) and node.id in self.globals:
            value = vars(sys.modules[self.module]).get(node.id)
        elif isinstance(node, ast.Attribute) and (parent := self._module_named(node.value)):
            value = getattr(parent, node.attr, None)
        return value if isinstance(value, ModuleType) and _is_bundled(value.__name__) else None

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if (home := self._module_named(node.value)) and hasattr(home, node.attr):
            name = self.bundle.link_attribute(self.module, home.__name__, node.attr)
            return ast.Name(name, node.ctx)
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        """Inside a function. Ours are there for kernels that only training takes."""
        home = _imported_from(node, self.module)
        if self.module.startswith("steadygpt.") and _is_bundled(home):
            return ast.parse("raise ImportError('An export has no training kernels.')").body[0]
        with suppress(ImportError):
            importlib.import_module(home)
        if not _is_bundled(home):
            self.bundle.note_library(home)
            return node
        for alias in node.names:
            self.bundle.take(home, alias.name)
        return ast.ImportFrom(flat_name(home), node.names, level=1)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            self.bundle.note_library(alias.name)
        return node
