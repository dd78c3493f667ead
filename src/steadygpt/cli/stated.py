"""What a command's flags and configs state, read without a parser and so without any default."""

import re
from collections.abc import Iterator

import yaml

from steadygpt.cli.config_files import Argument, ConfigFile, is_class_path


def stated_value(arguments: list[Argument], *keys: str) -> object:
    """Return the last value that the arguments give any of these keys, as typed, or None."""
    values = [value for key, value in _entries_of_arguments(arguments) if key in keys]
    return values[-1] if values else None


def stated_class(arguments: list[Argument], key: str) -> str | None:
    """Return the dotted name of the class that the arguments give this key, if they give one."""
    value = stated_value(arguments, key, f"{key}.class_path")
    return str(value) if is_class_path(value) else None


def stated_keys(arguments: list[Argument]) -> set[str]:
    """Return the stated keys, cut to `group.name`.

    So `--model.optimizer.init_args.lr` counts as stating `model.optimizer`.
    """
    keys = set()
    for stated_key, _ in _entries_of_arguments(arguments):
        key = re.split("[=+]", stated_key.lstrip("-"))[0]  # `key+` appends to a list
        group_and_name = key.split(".")[:2]
        keys.add(".".join(group_and_name))
    return keys


def is_typed(arguments: list[Argument], key: str) -> bool:
    """Tell whether the user has chosen this key's value, in a flag or in a config of their own.

    A run's `config.yaml` does not count, since it lists every setting, chosen or not.
    """
    own_arguments = [argument for argument in arguments if not _is_config_of_a_run(argument)]
    return stated_value(own_arguments, key) is not None


def _is_config_of_a_run(argument: Argument) -> bool:
    """Tell whether an argument is the `config.yaml` that a run has written.

    That file lists every setting. So it has `trainer.barebones`, which nobody writes by hand.
    """
    is_config = isinstance(argument, ConfigFile)
    return is_config and stated_value([argument], "trainer.barebones") is not None


def _entries_of_arguments(arguments: list[Argument]) -> Iterator[tuple[str, object]]:
    """Yield each dotted key that a flag or a config states, with its value, in their order."""
    next_arguments = [*arguments[1:], ""]  # in `--key value`, the value is the next argument
    for argument, next_argument in zip(arguments, next_arguments, strict=False):
        if isinstance(argument, ConfigFile):
            yield from _entries_of_mapping(argument.mapping)
        elif argument.startswith("--"):
            key, equals, value = argument.removeprefix("--").partition("=")
            yield key, value if equals else next_argument


def _entries_of_mapping(
    mapping: yaml.MappingNode, prefix: str = ""
) -> Iterator[tuple[str, object]]:
    """Yield each dotted key of a nested mapping, with its value as text or as a list of nodes."""
    for key, value in mapping.value:
        if isinstance(value, yaml.MappingNode):
            yield from _entries_of_mapping(value, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", value.value
