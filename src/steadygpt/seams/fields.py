"""The seam of settings: an add-on's fields join a group of the base, or form one of their own.

A *group* is a dataclass of `settings.py`, like the one for `model.*`. The *base* is steadygpt
without its add-ons.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from steadygpt import seams
from steadygpt.seams.shipped import without_deleted_settings

Group = TypeVar("Group", bound=type)

# The groups that an add-on's fields can join, each with the word that begins its keys.
JOINED_GROUPS = {"model": "model", "data": "data", "reading": "data"}


def joined_by_addons(group: str) -> Callable[[Group], Group]:
    """Return a decorator that adds the add-ons' fields to the dataclass of a group.

    The result inherits from each add-on's dataclass, so an add-on can `cast` it to its own.
    """

    def join(base_class: Group) -> Group:
        """Make a dataclass of the same name, with our fields and then the add-ons'."""
        addons = seams.working().values()
        addon_classes = [addon.settings[group] for addon in addons if group in addon.settings]

        def check_all(settings: Any) -> None:
            """Run our checks of the values, and then each add-on's."""
            for part in (base_class, *addon_classes):
                if hasattr(part, "__post_init__"):
                    part.__post_init__(settings)

        members = {"__module__": base_class.__module__, "__doc__": base_class.__doc__}
        # A dataclass lists the fields of its last base first.
        bases: tuple[type, ...] = (*reversed(addon_classes), base_class)
        joined = type(base_class.__name__, bases, members | {"__post_init__": check_all})
        return _knowing_deleted_fields(dataclass(frozen=True, kw_only=True)(joined), group)

    return join


def _knowing_deleted_fields(kind: Any, group: str) -> Any:
    """Make a dataclass accept the fields of a deleted add-on, as long as they are off.

    A checkpoint stores every setting, so it could otherwise not be loaded once an add-on is gone.
    Such a field is dropped, and one that is in use is refused.
    """
    dataclass_init = kind.__init__

    @wraps(dataclass_init)
    def init(self: Any, **values: Any) -> None:
        # What is left of the unknown names is passed on, to be refused as by any dataclass.
        unknown = {name: values.pop(name) for name in values.keys() - kind.__dataclass_fields__}
        dataclass_init(self, **values, **without_deleted_settings(JOINED_GROUPS[group], unknown))

    kind.__init__ = init
    return kind


def groups_of_addons() -> dict[str, type]:
    """Return the dataclass of each group that an add-on brings whole, like `recovery`."""
    return {
        group: kind
        for addon in seams.working().values()
        for group, kind in addon.settings.items()
        if group not in JOINED_GROUPS
    }
