"""Checking a config's keys against the parser, so that a mistake is told with its file and line."""

import logging
from collections.abc import Container

import yaml
from jsonargparse import ArgumentParser

from steadygpt import seams
from steadygpt.cli.config_files import Argument, ConfigFile, given_twice, place_of
from steadygpt.cli.parsing import known_keys, short_errors
from steadygpt.errors import UserError
from steadygpt.seams.formats import MigratesFormats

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
        self.renamed_values: dict[tuple[str, str], str] = {}  # since an earlier release
        for addon in seams.addons_with(MigratesFormats):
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
        """Raise for a key that the parser does not know, unless it does no harm."""
        from steadygpt.cli.left_over_keys import is_left_over
        from steadygpt.cli.parse_errors import no_such_setting
        from steadygpt.seams.shipped import deleted_addon_of

        if deleted_addon_of(key) and isinstance(value, yaml.MappingNode):
            self._check_mapping(value, f"{key}.")  # a group, whose entries must each be harmless
            return
        if is_left_over(key, value, place):
            return
        # `model.vocab_size` and `model.context_length` stay errors: only the data may set those.
        if key in self.builtin_keys and key not in _SIZES_FROM_THE_DATA:
            self.keys_class_lacks.append(key)  # `checked_text` warns of them all at once
            return
        raise UserError(f"{place}: {no_such_setting(key, self.known_keys, self.parser.prog)}")
