"""The source that a class needs, from the user's files and from ours, as a few flat modules.

Only the definitions that the class reaches are taken, so what a file imports for training, like
Lightning, is not needed to load them. Imports of libraries stay as they are.

A module is "bundled" if it is the user's or ours. Starting from the class, each name is "taken":
the top-level statements that bind it are copied, and the names that those use are taken in turn.
A module's "copy" is its file in the export, which has only those statements and their imports.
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

_DEFINITIONS = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_IMPORTS = ast.Import | ast.ImportFrom
# In the condition of an `if` whose body does not run on import, like `__name__ == "__main__"`.
_NOT_RUN_ON_IMPORT = re.compile("__main__|TYPE_CHECKING")
# Our network imports these inside functions only so that a run without them starts sooner. Unlike
# our other such imports, they go into an export.
_LATE_IMPORTS = ("steadygpt.model.kernels.blocks", "steadygpt.model.kernels.head_loss")


def flat_name(module: str) -> str:
    """Return the name of a module's copy: `code_my_net` for `my.net`."""
    return "code_" + module.replace(".", "_")


def _is_bundled(module: str) -> bool:
    """Tell whether a module is ours or the user's, and not a library's."""
    package = module.partition(".")[0]
    return package == "steadygpt" or is_users_module(sys.modules.get(package))


def _parse(module: str) -> list[ast.stmt]:
    """Return the top-level statements of an imported module."""
    try:
        return ast.parse(inspect.getsource(sys.modules[module])).body
    except (OSError, TypeError):
        raise UserError(f"The source of {module} cannot be read. Put it in a .py file.") from None


def _globals_read_in(scope: symtable.SymbolTable) -> set[str]:
    """Return the names that a scope, or one inside it, may read from its module.

    An exported statement depends on these names, so their definitions must be exported too.
    """
    # In a function, only names marked global come from the module. In a class body any name may,
    # even one that the class assigns: `size = size` reads the module's `size`.
    is_function = isinstance(scope, symtable.Function)
    names = set()
    for symbol in scope.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or not is_function):
            names.add(symbol.get_name())
    for inner_scope in scope.get_children():
        names |= _globals_read_in(inner_scope)
    return names


def _imported_as(alias: ast.alias) -> str:
    """Return the name that an import binds: `os` for `os.path`, and `np` for `numpy as np`."""
    return (alias.asname or alias.name).partition(".")[0]


def _bound_by(statement: ast.stmt | ast.ExceptHandler) -> set[str]:
    """Return the module's names that a top-level statement sets, or sets a part of.

    `Bundle.take` copies each statement that binds a needed name, like both `SIZES = {}` and a later
    `SIZES["small"] = 64`.
    """
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, _IMPORTS):
        return {_imported_as(alias) for alias in statement.names}
    if isinstance(statement, ast.If) and _NOT_RUN_ON_IMPORT.search(ast.unparse(statement.test)):
        return set()  # an import of the module does not run its body

    names = set()
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.stmt | ast.ExceptHandler):  # in the body of an `if` or a `try`
            names |= _bound_by(child)
        elif isinstance(getattr(child, "ctx", None), ast.Store):  # the target of an assignment
            names |= _names_in_target(child)
    return names


def _names_in_target(target: ast.AST) -> set[str]:
    """Return the names in what is assigned to, like `SIZES` for `SIZES["small"] = 64`."""
    names = {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
    if isinstance(target, ast.Attribute | ast.Subscript):
        # Leave out standard modules, or using `os` would copy every `os.environ[...] = ...` too.
        names -= sys.stdlib_module_names
    return names


def _imported_from(statement: ast.ImportFrom, module: str) -> str:
    """Return the full name of the X in `from X import ...`, which may be relative to `module`."""
    relative = "." * statement.level + (statement.module or "")
    return resolve_name(relative, sys.modules[module].__package__)


class Bundle:
    """The statements that some classes need, by the module that each comes from."""

    def __init__(self, *classes: type) -> None:
        """Collect the classes' definitions, and then all that those use, recursively."""
        self.libraries: set[str] = set()  # the third-party packages that the code imports
        self._statements_of = cache(_parse)
        self._taken: set[tuple[str, str]] = set()  # each is a module, and a name in it
        # What is exported of each module: import lines, and other statements by their index.
        self._imports: dict[str, set[str]] = defaultdict(set)
        self._copied: dict[str, dict[int, ast.stmt]] = defaultdict(dict)
        # The copied statements whose dependencies are yet to be collected, each with its module.
        self._to_follow: list[tuple[str, ast.stmt]] = []

        for cls in classes:
            self.take(cls.__module__, cls.__name__)
        while self._to_follow:
            module, statement = self._to_follow.pop()
            # Rewrite the statement in place, and copy what it uses, which may queue more.
            _Rewriter(self, module, statement).visit(statement)

    @property
    def files(self) -> dict[str, str]:
        """The source of each module's copy, by its flat name."""
        modules = {module for module, _ in self._taken}
        return {flat_name(module): self._source_of(module) for module in modules}

    def _source_of(self, module: str) -> str:
        """Return a module's exported source: its imports, then its statements in their order."""
        # An import from `__future__` must come first. Its key is False, which sorts before True.
        imports = sorted(self._imports[module], key=lambda line: "__future__" not in line)
        copied = self._copied[module]
        body = [ast.unparse(copied[index]) for index in sorted(copied)]
        return "\n\n\n".join(["\n".join(imports), *body]).lstrip() + "\n"

    @property
    def originals(self) -> dict[str, list[ast.stmt]]:
        """The copied statements before their rewriting, by the path of their file.

        The scan for secrets reads these, so that it can name the user's own file and line.
        """
        by_path = {}
        for module, copied in self._copied.items():
            statements = self._statements_of(module)
            by_path[inspect.getfile(sys.modules[module])] = [statements[index] for index in copied]
        return by_path

    def take(self, module: str, name: str) -> None:
        """Copy into the export every statement that gives `name` its value in `module`.

        The copied statements are queued in `_to_follow`, so that what they use is copied too.
        """
        if (module, name) in self._taken:
            return
        if not hasattr(sys.modules[module], name):  # it is a local name, or a built-in one
            return
        self._taken.add((module, name))

        statements = self._statements_of(module)
        # Keep a `from __future__` import. Without it Python would evaluate the annotations, which
        # may use names that are imported only for type checking.
        if any(getattr(statement, "module", "") == "__future__" for statement in statements):
            self._imports[module].add("from __future__ import annotations")

        is_bound = False
        for index, statement in enumerate(statements):
            if name not in _bound_by(statement):
                continue
            is_bound = True
            if isinstance(statement, _IMPORTS):
                self._take_import(module, name, statement)
            elif index not in self._copied[module]:
                copy = deepcopy(statement)
                self._copied[module][index] = copy
                self._to_follow.append((module, copy))

        if not is_bound:  # it came by `import *` or `__getattr__`, so ask the value for its module
            value = getattr(sys.modules[module], name)
            source_module = getattr(value, "__module__", module)
            if source_module != module:
                self._link(module, name, source_module, value.__name__)

    def _take_import(self, module: str, name: str, statement: ast.Import | ast.ImportFrom) -> None:
        """Add to the exported `module` the part of an import statement that binds `name`."""
        for alias in statement.names:
            if _imported_as(alias) != name:
                continue
            if isinstance(statement, ast.ImportFrom):
                self._link(module, name, _imported_from(statement, module), alias.name)
            elif not _is_bundled(alias.name):
                # `import library` is kept. The user's `import my_file` is dropped, because
                # `link_attribute` imports each `my_file.name` that the code uses.
                self.note_library(alias.name)
                self._imports[module].add(ast.unparse(ast.Import([alias])))

    def _link(self, module: str, name: str, source_module: str, source_name: str) -> None:
        """Add `from SOURCE_MODULE import SOURCE_NAME as NAME` to the exported `module`.

        If the source module is the user's or ours, its definition of the name is copied too, and
        the import points at that copy.
        """
        if _is_bundled(source_module):
            if isinstance(getattr(sys.modules[source_module], source_name, None), ModuleType):
                return  # a submodule: `link_attribute` imports each of its names that is used
            self.take(source_module, source_name)
            import_path = f".{flat_name(source_module)}"
        else:
            self.note_library(source_module)
            import_path = source_module
        renaming = "" if name == source_name else f" as {name}"
        self._imports[module].add(f"from {import_path} import {source_name}{renaming}")

    def link_attribute(self, module: str, source_module: str, attribute: str) -> str:
        """Import `source_module.attribute` into the exported `module`, and return its name there.

        The export has no packages, so `my.layers.Block` must become `my_layers_Block`.
        """
        plain_name = f"{source_module.replace('.', '_')}_{attribute}"
        self._link(module, plain_name, source_module, attribute)
        return plain_name

    def note_library(self, module: str) -> None:
        """Count the module's package among the needed libraries, unless it comes with Python.

        The export's README lists them, so that its receiver knows what to install.
        """
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names:
            self.libraries.add(package)


class _Rewriter(ast.NodeTransformer):
    """Walks one copied statement, and takes each name that it uses into the bundle.

    It also rewrites the statement's references to bundled modules, so that they lead to the copies.
    """

    def __init__(self, bundle: Bundle, module: str, statement: ast.stmt) -> None:
        self.bundle = bundle
        self.module = module
        self.globals = _globals_read_in(symtable.symtable(ast.unparse(statement), module, "exec"))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Copy a global name's definition into the export, unless it is one like `__name__`."""
        if node.id in self.globals and not node.id.startswith("__"):
            self.bundle.take(self.module, node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Replace `my.layers.Block` by a plain name, if that module is the user's or ours."""
        source_module = self._bundled_module(node.value)
        if source_module and hasattr(source_module, node.attr):
            name = self.bundle.link_attribute(self.module, source_module.__name__, node.attr)
            return ast.Name(name, node.ctx)
        return self.generic_visit(node)

    def _bundled_module(self, node: ast.expr) -> ModuleType | None:
        """Return the module that an expression like `my.layers` names, if the user's or ours."""
        value = None
        if isinstance(node, ast.Name) and node.id in self.globals:
            value = vars(sys.modules[self.module]).get(node.id)
        elif isinstance(node, ast.Attribute):
            parent = self._bundled_module(node.value)
            value = getattr(parent, node.attr, None) if parent else None
        return value if isinstance(value, ModuleType) and _is_bundled(value.__name__) else None

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        """Export what a function imports from the user's code or ours, and redirect the import."""
        source_module = _imported_from(node, self.module)
        is_in_our_code = self.module.startswith("steadygpt.")
        if is_in_our_code and _is_bundled(source_module) and source_module not in _LATE_IMPORTS:
            # Apart from `_LATE_IMPORTS`, what our network imports inside a function is a kernel
            # that only training uses. It is left out, and the import becomes an error.
            return ast.parse("raise ImportError('An export has no training kernels.')").body[0]

        # `_is_bundled` looks in `sys.modules`, so import the module first. A module that fails to
        # import counts as a library, and its import statement stays as it is.
        with suppress(ImportError):
            importlib.import_module(source_module)
        if not _is_bundled(source_module):
            self.bundle.note_library(source_module)
            return node
        for alias in node.names:
            self.bundle.take(source_module, alias.name)
        return ast.ImportFrom(flat_name(source_module), node.names, level=1)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        """Note the libraries that a function imports."""
        for alias in node.names:
            self.bundle.note_library(alias.name)
        return node
