"""How the base finds the add-ons, and calls them without importing any.

The *base* is steadygpt without its add-ons. An *add-on* is a folder in `addons/` whose
`__init__.py` defines `ADDON`, and which the user may delete. A *seam* is a small protocol in this
package, and the base asks for the add-ons that inherit it:

    for addon in seams.addons_with(AddsCallbacks):
        callbacks += addon.callbacks(settings)

Nothing here imports torch, since `--help` loads it.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import TypeVar

from steadygpt.errors import UserError
from steadygpt.seams.addon import Addon

Seam = TypeVar("Seam")

_PACKAGE = "steadygpt.addons"
_FOLDER = Path(__file__).parents[1] / "addons"


@cache
def _found() -> dict[str, Addon]:
    """Import every add-on that is present, and return each `ADDON` by its folder's name, sorted."""
    modules = pkgutil.iter_modules([str(_FOLDER)])
    names = sorted(module.name for module in modules if module.ispkg)
    return {name: importlib.import_module(f"{_PACKAGE}.{name}").ADDON for name in names}


def _deleted_dependency(name: str) -> str | None:
    """Name the deleted add-on that `name` is or needs, even indirectly. None if `name` works."""
    if name not in _found():
        return name
    for needed in _found()[name].needs:
        deleted = _deleted_dependency(needed)
        if deleted:
            return deleted
    return None


@cache
def working() -> dict[str, Addon]:
    """Return the add-ons that are there and have all that they need, by their folders' names."""
    return {name: addon for name, addon in _found().items() if not _deleted_dependency(name)}


def lacking_another() -> dict[str, Addon]:
    """Return the add-ons that are there, but need one that has been deleted."""
    return {name: addon for name, addon in _found().items() if name not in working()}


def addons_with(seam: type[Seam]) -> list[Seam]:
    """Return the working add-ons that inherit a seam's protocol."""
    return [addon for addon in working().values() if seam in type(addon).__mro__]  # type: ignore[misc]


def hints_on(trouble: str) -> list[str]:
    """Return the add-ons' offers of help with a trouble, like "diverged" or "time_up"."""
    return [addon.hints[trouble] for addon in working().values() if trouble in addon.hints]


def module_in(addon_name: str, module: str) -> str:
    """Return the dotted name of a module in an add-on's folder."""
    return f"{_PACKAGE}.{addon_name}.{module}"


def has_addon(name: str) -> bool:
    """Tell whether the add-on `name` works. An add-on asks this before it imports another."""
    return name in working()


def refusal(name: str, what: str) -> UserError:
    """Make the error which says that `what`, like a flag, needs the missing add-on `name`."""
    deleted = _deleted_dependency(name)  # `name` itself, or an add-on that it needs
    wanted = name if deleted == name else f"{name}, and that needs the add-on {deleted}"
    return UserError(
        f"{what} needs the add-on {wanted}: put back the folder src/steadygpt/addons/{deleted}."
    )


def require_addon(name: str, what: str) -> None:
    """Refuse `what`, like "--format peft", unless the add-on `name` works."""
    if not has_addon(name):
        raise refusal(name, what)
