"""Checking a config's keys against the parser, so that a mistake is told with its file and line."""

import logging
from collections.abc import Container

import yaml
from jsonargparse import ArgumentParser

from steadygpt import seams
from steadygpt.cli.config_files import Argument, ConfigFile, given_twice, place_of
from steadygpt.cli.parsing import known_keys, short_errors
from steadygpt.errors import UserError
from steadygpt.seams.choosing import options_of_addons
from steadygpt.seams.formats import MigratesFormats
from steadygpt.seams.shipped import deleted_addon_of, is_idle_without_addon

# `fit --print_config` writes these too, and any other command must still take that config.
_UNSET_OPTIONS_OF_FIT = (
    ("branch", "false"),
    ("name", "null"),
    *((name, "null") for name in options_of_addons()),
)
_SIZES_FROM_THE_DATA = ("model.vocab_size", "model.context_length")

log = logging.getLogger(__name__)


def inline_configs(
    arguments: list[Argument], parser: ArgumentParser, optional: Container[str]
) -> list[str]:
    """Return the arguments as words for the parser, with each config as its checked text.

    The `optional` keys are the settings of our own module and data module. A config may have them
    although a class of the user's does not take them, and they are then dropped with a warning.
    """
    words = []
    for argument in arguments:
        if isinstance(argument, ConfigFile):
            words.append(f"--config={_ConfigCheck(argument, parser, optional).checked_text()}")
        else:
            words.append(argument)
    return words


class _ConfigCheck:
    """Walks through one config. It refuses unknown keys, and removes those that can be ignored."""

    def __init__(self, config: ConfigFile, parser: ArgumentParser, optional: Container[str]):
        self.config = config
        self.parser = parser
        self.optional_keys = optional
        self.known_keys = known_keys(parser)
        self.seen_keys: set[str] = set()
        self.untaken_keys: list[str] = []  # the optional ones that the user's class lacks
        # What the `config.yaml` of an earlier release's run may hold.
        self.removed_settings: dict[str, str] = {}
        self.renamed_values: dict[tuple[str, str], str] = {}
        for addon in seams.addons_with(MigratesFormats):
            self.removed_settings.update(addon.removed_settings)
            self.renamed_values.update(addon.renamed_values)

    def checked_text(self) -> str:
        """Return the config as YAML that the parser has accepted."""
        mapping = self.config.mapping
        self._check_mapping(mapping, "")
        if self.untaken_keys:
            listed = ", ".join(self.untaken_keys)
            log.warning("No effect, since your class does not take them: %s.", listed)
        # A group with nothing under it, like a lone `trainer:`, says nothing.
        groups = {key.partition(".")[0] for key in self.known_keys if "." in key}
        mapping.value = [
            (key, value) for key, value in mapping.value if value.value or key.value not in groups
        ]
        text = yaml.serialize(mapping)  # in ASCII: the parser first tries it as a file's name
        # Parse it once by itself, so that the error of a wrong value can name this file.
        with short_errors(self.parser, [], place=f"{self.config.name}: "):
            self.parser.parse_string(text, defaults=False, _skip_validation=True)
        return text

    def _check_mapping(self, mapping: yaml.MappingNode, prefix: str) -> None:
        """Check each entry under the dotted `prefix`, and remove any that can be ignored."""
        for key_node, value in list(mapping.value):
            key = f"{prefix}{key_node.value}"
            place = place_of(key_node, self.config.name)
            if key in self.seen_keys:  # once with dots and once nested
                raise given_twice(key, place)
            self.seen_keys.add(key)
            # Put today's name in place of a value that an earlier release called otherwise.
            value.value = self.renamed_values.get((key, str(value.value)), value.value)
            is_merge = key_node.value == "<<"  # of another mapping, which the parser resolves
            if not is_merge and not self._is_for_parser(key, value, place):
                mapping.value.remove((key_node, value))

    def _is_for_parser(self, key: str, value: yaml.Node, place: str) -> bool:
        """Tell whether the parser is to get this entry. False means that it can be ignored.

        A group is checked entry by entry. Any other unknown key is refused.
        """
        is_group = any(known.startswith(f"{key}.") for known in self.known_keys)
        if is_group and isinstance(value, yaml.MappingNode):
            self._check_mapping(value, f"{key}.")
        elif is_group and value.value:
            raise UserError(f"{place}: {key} is a group. Put its settings under it, indented.")
        if is_group or key.rstrip("+") in self.known_keys:  # `key+` appends to a list
            return True
        self._refuse_unless_ignorable(key, value, place)
        return False

    def _refuse_unless_ignorable(self, key: str, value: yaml.Node, place: str) -> None:
        """Refuse an entry that the parser does not know, unless the run can do without it."""
        # A run's `config.yaml` lists the settings of an add-on that has been deleted since. They do
        # no harm if they are idle: off, or at their defaults.
        if deleted_addon_of(key):
            if isinstance(value, yaml.MappingNode):  # a group, whose entries must each be idle
                self._check_mapping(value, f"{key}.")
                return
            if is_idle_without_addon(key, yaml.safe_load(yaml.serialize(value))):
                return
        if (key, value.value) in _UNSET_OPTIONS_OF_FIT:
            return
        if key in self.removed_settings:
            if not value.tag.endswith(":null"):
                reason = self.removed_settings[key]
                log.warning("%s: %s has no effect, since %s.", place, key, reason)
            return
        if key in self.optional_keys and key not in _SIZES_FROM_THE_DATA:
            self.untaken_keys.append(key)
            return
        from steadygpt.cli.parse_errors import no_such_setting

        raise UserError(f"{place}: {no_such_setting(key, self.known_keys, self.parser.prog)}")
