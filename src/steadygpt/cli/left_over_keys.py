"""Keys in a config that another command, a deleted add-on or an earlier release has written."""

import logging

import yaml

from steadygpt import seams
from steadygpt.seams.choosing import options_of_addons
from steadygpt.seams.formats import MigratesFormats
from steadygpt.seams.shipped import deleted_addon_of, is_idle_without_addon

log = logging.getLogger(__name__)


# `fit --print_config` writes these too, and any other command must still take that config.
_UNSET_OPTIONS_OF_FIT = (
    ("branch", "false"),
    ("name", "null"),
    *((name, "null") for name in options_of_addons()),
)


def is_left_over(key: str, value: yaml.Node, place: str) -> bool:
    """Tell whether an unknown key is one that steadygpt wrote, and that can be ignored now."""
    # A run's `config.yaml` lists the settings of an add-on that has been deleted since. They do no
    # harm if they are off, or at their defaults.
    if deleted_addon_of(key) and is_idle_without_addon(key, yaml.safe_load(yaml.serialize(value))):
        return True
    if (key, value.value) in _UNSET_OPTIONS_OF_FIT:
        return True
    for addon in seams.addons_with(MigratesFormats):
        if key in addon.removed_settings:  # an earlier release had it
            if not value.tag.endswith(":null"):
                reason = addon.removed_settings[key]
                log.warning("%s: %s has no effect, since %s.", place, key, reason)
            return True
    return False
