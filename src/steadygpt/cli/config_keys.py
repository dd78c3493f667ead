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
    arguments: list[Argument], parser: ArgumentParser, builtin_keys: Container[str]
) -> list[str]:
    """Turn a command's arguments into the list of strings that `parser.parse_args` takes.

    Each config file is checked, and becomes `--config=<its YAML text>`. The parser gets the text
    and not the path, because the YAML has been cleaned up since it was read from the file.

    `builtin_keys` are the settings of `GPTModule` and `TextDataModule`. If the user's own class
    lacks such a setting, a config that sets it gives a warning and not an error.
    """
    words = []
    for argument in arguments:
        if isinstance(argument, ConfigFile):
            yaml_text = _ConfigCheck(argument, parser, builtin_keys).checked_text()
            words.append(f"--config={yaml_text}")
        else:
            words.append(argument)
    return words


class _ConfigCheck:
    """Walks through one config. It refuses unknown keys, and removes those that can be ignored."""

    def __init__(self, config: ConfigFile, parser: ArgumentParser, builtin_keys: Container[str]):
        self.config = config
        self.parser = parser
        self.builtin_keys = builtin_keys  # the settings of `GPTModule` and `TextDataModule`
        self.known_keys = known_keys(parser)
        self.seen_keys: set[str] = set()
        self.keys_class_lacks: list[str] = []  # built-in settings that the user's class lacks
        # The `config.yaml` of an earlier release's run may have settings that are gone (each maps
        # to the reason), and values that were renamed (each key and old value maps to the new).
        self.removed_settings: dict[str, str] = {}
        self.renamed_values: dict[tuple[str, str], str] = {}
        for addon in seams.addons_with(MigratesFormats):
            self.removed_settings.update(addon.removed_settings)
            self.renamed_values.update(addon.renamed_values)

    def checked_text(self) -> str:
        """Check the config's keys and values, and return its YAML without the ignorable entries."""
        mapping = self.config.mapping
        self._check_mapping(mapping, "")
        if self.keys_class_lacks:
            listed = ", ".join(self.keys_class_lacks)
            log.warning("No effect, since your class does not take them: %s.", listed)
        # Drop each group with nothing under it, like a lone `trainer:`.
        groups = {key.partition(".")[0] for key in self.known_keys if "." in key}
        nonempty_entries = []
        for key_node, value_node in mapping.value:
            is_empty_group = key_node.value in groups and not value_node.value
            if not is_empty_group:
                nonempty_entries.append((key_node, value_node))
        mapping.value = nonempty_entries

        # The parser first tries this text as a file name, so it must be encodable in any locale.
        # `serialize` ensures that by escaping all non-ASCII characters.
        text = yaml.serialize(mapping)
        # Parse it once by itself, so that the error of a wrong value can name this file.
        with short_errors(self.parser, [], place=f"{self.config.name}: "):
            self.parser.parse_string(text, defaults=False, _skip_validation=True)
        return text

    def _check_mapping(self, mapping: yaml.MappingNode, prefix: str) -> None:
        """Check each entry under `prefix`, like "model.", and remove those that can be ignored."""
        for key_node, value_node in list(mapping.value):
            key = f"{prefix}{key_node.value}"
            place = place_of(key_node, self.config.name)
            if key in self.seen_keys:  # as `model.dropout:`, and again as `dropout:` under `model:`
                raise given_twice(key, place)
            self.seen_keys.add(key)

            # Update a value that has been renamed since an earlier release wrote this config.
            key_and_value = (key, str(value_node.value))
            if key_and_value in self.renamed_values:
                value_node.value = self.renamed_values[key_and_value]

            if key_node.value == "<<":  # YAML's merge key, which the parser resolves
                continue
            if not self._should_keep_entry(key, value_node, place):
                mapping.value.remove((key_node, value_node))

    def _should_keep_entry(self, key: str, value: yaml.Node, place: str) -> bool:
        """Tell whether an entry is a known setting or group. Refuse any other, unless harmless."""
        is_group = any(known.startswith(f"{key}.") for known in self.known_keys)
        if is_group and isinstance(value, yaml.MappingNode):
            self._check_mapping(value, f"{key}.")
        elif is_group and value.value:  # like `model: 3`. An empty `model:` is allowed
            raise UserError(f"{place}: {key} is a group. Put its settings under it, indented.")
        if is_group or key.rstrip("+") in self.known_keys:  # `key+` appends to a list
            return True
        self._refuse_unless_ignorable(key, value, place)
        return False

    def _refuse_unless_ignorable(self, key: str, value: yaml.Node, place: str) -> None:
        """Raise for a key that the parser does not know, except in the four harmless cases here."""
        # A run's `config.yaml` lists the settings of an add-on that has been deleted since. They do
        # no harm if they are idle: off, or at their defaults.
        if deleted_addon_of(key):
            if isinstance(value, yaml.MappingNode):  # a group, whose entries must each be idle
                self._check_mapping(value, f"{key}.")
                return
            if is_idle_without_addon(key, yaml.safe_load(yaml.serialize(value))):
                return
        # `fit --print_config` writes `branch: false` and the like, which other commands lack.
        if (key, value.value) in _UNSET_OPTIONS_OF_FIT:
            return
        # A setting of an earlier release is worth a warning only if it has a value.
        if key in self.removed_settings:
            if not value.tag.endswith(":null"):
                reason = self.removed_settings[key]
                log.warning("%s: %s has no effect, since %s.", place, key, reason)
            return
        # The user's class lacks a built-in setting. `checked_text` warns of all such keys at once.
        # `model.vocab_size` and `model.context_length` stay errors: only the data may set those.
        if key in self.builtin_keys and key not in _SIZES_FROM_THE_DATA:
            self.keys_class_lacks.append(key)
            return
        from steadygpt.cli.parse_errors import no_such_setting

        raise UserError(f"{place}: {no_such_setting(key, self.known_keys, self.parser.prog)}")
