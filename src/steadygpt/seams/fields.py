"""The seam of settings: an add-on's fields join a group of the base, or form one of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from steadygpt import seams

Group = TypeVar("Group", bound=type)

# The groups that an add-on's fields can join, each with the word that begins its keys.
JOINED_GROUPS = {"model": "model", "data": "data", "reading": "data"}


def joined_by_addons(group: str) -> Callable[[Group], Group]:
    """Return a decorator that adds the add-ons' fields to a dataclass of settings, like `model`.

    The result inherits from each add-on's dataclass, so an add-on can `cast` it to its own.
    """

    def join(base_class: Group) -> Group:
        """Make a dataclass of the same name, with our fields and then the add-ons'."""
        addons = seams.working().values()
        addon_classes = [addon.settings[group] for addon in addons if group in addon.settings]

        def check_all(settings: Any) -> None:
            """Run our checks of the values, and then each add-on's."""
            for settings_class in (base_class, *addon_classes):
                if hasattr(settings_class, "__post_init__"):
                    settings_class.__post_init__(settings)

        members = {"__module__": base_class.__module__, "__doc__": base_class.__doc__}
        # A dataclass lists the fields of its last base first.
        bases: tuple[type, ...] = (*reversed(addon_classes), base_class)
        joined = type(base_class.__name__, bases, members | {"__post_init__": check_all})
        joined_dataclass: Any = dataclass(frozen=True, kw_only=True)(joined)
        return _accepting_deleted_fields(joined_dataclass, group)

    return join


def _accepting_deleted_fields(settings_class: Any, group: str) -> Any:
    """Make a dataclass accept the fields of a deleted add-on, as long as they are off.

    A checkpoint stores every setting, and must still load after an add-on has been deleted.
    """
    dataclass_init = settings_class.__init__

    @wraps(dataclass_init)
    def init(self: Any, **values: Any) -> None:
        """Drop a deleted add-on's fields that are off, refuse any that is on, and initialize."""
        unknown_names = values.keys() - settings_class.__dataclass_fields__
        unknown = {name: values.pop(name) for name in unknown_names}
        if unknown:
            from steadygpt.seams.shipped import without_deleted_settings

            # A name of no add-on, like a typo, is passed on for the dataclass to refuse.
            values |= without_deleted_settings(JOINED_GROUPS[group], unknown)
        dataclass_init(self, **values)

    settings_class.__init__ = init
    return settings_class


def groups_of_addons() -> dict[str, type]:
    """Return the dataclass of each config section that is an add-on's alone, like `recovery`."""
    return {
        group: settings_class
        for addon in seams.working().values()
        for group, settings_class in addon.settings.items()
        if group not in JOINED_GROUPS
    }
