"""Reading `--config` files, however they were saved, with errors that name the file and line."""

import difflib
import io
import logging
import re
from collections import ChainMap
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser

from steadygpt import seams
from steadygpt.cli.arguments import known_keys, no_such_setting, short_errors
from steadygpt.data.reading.decoding import read_text
from steadygpt.errors import UserError
from steadygpt.runs.locating import fetched
from steadygpt.seams.choosing import options_of_addons
from steadygpt.seams.formats import MigratesFormats
from steadygpt.seams.shipped import deleted_addon_of, is_idle_without_addon
from steadygpt.support import files
from steadygpt.support.limits import MOST_DIGITS
from steadygpt.support.places import Place

MAX_CHARS, MAX_VALUES, MAX_DEPTH = 1 << 20, 100_000, 30
# As `--print_config` has them.
_UNSET_OPTIONS_OF_FIT = (
    ("branch", "false"),
    ("name", "null"),
    *((name, "null") for name in options_of_addons()),
)

# What the `config.yaml` of an earlier release's run may hold.
_MIGRATIONS = seams.addons_with(MigratesFormats)
REMOVED_SETTINGS = dict(ChainMap(*(dict(addon.removed_settings) for addon in _MIGRATIONS)))
RENAMED_VALUES = dict(ChainMap(*(dict(addon.renamed_values) for addon in _MIGRATIONS)))

log = logging.getLogger(__name__)


@dataclass
class ConfigFile:
    name: str
    mapping: yaml.MappingNode


Argument = str | ConfigFile


def expand_configs(arguments: list[str]) -> list[Argument]:
    """With each config read, and LightningCLI's ways to name a class brought into one flat form."""
    result: list[Argument] = []
    words = list(arguments)
    while words:
        flag, equals, value = (word := words.pop(0)).partition("=")
        following = value if equals else next(iter(words), "")
        if flag in ("--config", "-c"):
            if not following:
                raise UserError("--config needs a file, as in --config configs/gpt_small.yaml.")
            if mapping := read_mapping(following):
                result.append(ConfigFile(following, _flatten_classes(mapping)))
        elif flag in ("--model", "--data") and _is_class_path(following):
            result.append(f"{flag}.class_path={following}")
        else:
            result.append(re.sub(r"^(--(?:model|data))\.init_args\.", r"\1.", word))
            continue
        del words[: not equals]
    return result


def _is_class_path(text: object) -> bool:
    names = str(text).split(".")
    is_file = names[-1] in ("yaml", "yml", "json") or Path(str(text)[:200]).is_file()
    return len(names) > 1 and all(name.isidentifier() for name in names) and not is_file


def _flatten_classes(mapping: yaml.MappingNode) -> yaml.MappingNode:
    for index, (key, value) in enumerate(mapping.value):
        if key.value not in ("model", "data"):
            continue
        if isinstance(value, yaml.MappingNode):
            nested = [v for k, v in value.value if k.value == "init_args" and v.tag.endswith("map")]
            value.value = [(k, v) for k, v in value.value if v not in nested]
            value.value += [pair for each in nested for pair in each.value]
        elif _is_class_path(value.value):
            name = yaml.ScalarNode(key.tag, "class_path", key.start_mark)
            mapping.value[index] = key, yaml.MappingNode(mapping.tag, [(name, value)])
    return mapping


def _entries(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in mapping.value:
        if isinstance(value, yaml.MappingNode):
            yield from _entries(value, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", value.value


def stated_class(arguments: list[Argument], key: str) -> str | None:
    found = stated_value(arguments, key, f"{key}.class_path")
    return str(found) if _is_class_path(found) else None


def stated_value(arguments: list[Argument], *keys: str) -> object:
    """What the arguments last give any of the keys, as typed. It needs no parser."""
    found: object = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if isinstance(argument, ConfigFile):
            entries = list(_entries(argument.mapping))
        else:
            flag, equals, value = argument.partition("=")
            entries = [(flag[2:], value if equals else following)] * flag.startswith("--")
        for name, each in entries:
            found = each if name in keys else found
    return found


def stated_keys(arguments: list[Argument]) -> set[str]:
    """As `group.name`, also where an argument names something below that."""
    names = [
        name
        for each in arguments
        for name, _ in (_entries(each.mapping) if isinstance(each, ConfigFile) else [(each, "")])
        if isinstance(each, ConfigFile) or name.startswith("--")
    ]
    return {".".join(re.split("[=+]", name.lstrip("-"))[0].split(".")[:2]) for name in names}


def is_typed(arguments: list[Argument], key: str) -> bool:
    """Whether the user chose its value. A run's `config.yaml` lists all, chosen or not."""
    chosen = [
        each
        for each in arguments
        if isinstance(each, str) or stated_value([each], "trainer.barebones") is None
    ]
    return stated_value(chosen, key) is not None


def inline_configs(
    arguments: list[Argument], parser: ArgumentParser, optional: Container[str]
) -> list[str]:
    """With each config as its checked text. A user's class need not take the `optional` keys."""
    return [
        f"--config={_checked_text(each, parser, optional)}"
        if isinstance(each, ConfigFile)
        else each
        for each in arguments
    ]


def read_mapping(name: str) -> yaml.MappingNode | None:
    """The file's one YAML document, unless it is empty."""
    path = files.locate(name) if Place(name).is_local else fetched(name, "none")
    if not path.is_file():
        ours = sorted(f"configs/{p.name}" for p in (files.ROOT / "configs").glob("*.yaml"))
        similar = difflib.get_close_matches(name, ours, n=1, cutoff=0.8)
        hint = (
            f"Did you mean {similar[0]}?" if similar else f"These are shipped: {', '.join(ours)}."
        )
        raise UserError(f"There is no config file {name}. {hint}")
    try:
        text = read_text(path, name, log.warning, MAX_CHARS + 1).rstrip("\x1a")
    except PermissionError:
        raise UserError(f"{name} may not be read. Change its permissions.") from None
    if len(text) > MAX_CHARS:
        raise UserError(f"{name} is too large for a config. To train on it, use --data.path.")
    text = "".join(_plain_whitespace(text))
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "Remove the ``` lines." if "```" in text else "Check the indentation and colons."
        raise UserError(
            f"{name}, line {line}: not valid YAML ({error.problem}). {remedy}"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{name} is not valid YAML: {str(error).splitlines()[0]}") from None
    if not documents:
        return None
    if len(documents) > 1 or not isinstance(documents[0], yaml.MappingNode):
        raise UserError(
            f"{name} is not one YAML document of `key: value` lines. "
            "If it is the text to train on, pass it as --data.path."
        )
    _check_nodes(documents[0], name)
    return documents[0]


def _check_nodes(mapping: yaml.MappingNode, name: str) -> None:
    """Aliases can make a few lines stand for billions of values, or for themselves."""
    pending: list[tuple[yaml.Node, str, int]] = [(mapping, "", 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, prefix, depth = pending.pop()
        place = f"{name}, line {node.start_mark.line + 1}"
        if depth > MAX_DEPTH:
            raise UserError(f"{place} is nested over the limit of {MAX_DEPTH} levels. Flatten it.")
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                place = f"{name}, line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{place}: a key must be a plain name. Check the brackets.")
                if key.value in seen and key.value != "<<":
                    raise UserError(f"{place}: {_given_twice(prefix + key.value)}")
                seen.add(key.value)
                pending += [(key, "", depth), (value, f"{prefix}{key.value}.", depth + 1)]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, prefix, depth + 1) for item in node.value]
        elif node.tag.endswith((":int", ":float")) and len(node.value) > MOST_DIGITS:
            raise UserError(
                f"{place}: a number is over the limit of {MOST_DIGITS} digits. Lower it."
            )
    raise UserError(
        f"{name} stands for more than the limit of {MAX_VALUES:,} values. Use fewer aliases."
    )


def _given_twice(key: str) -> str:
    return f"{key} is given twice, and one would be lost. Keep one."


def _checked_text(config: ConfigFile, parser: ArgumentParser, optional: Container[str]) -> str:
    keys, mapping, dropped = known_keys(parser), config.mapping, []
    groups = {key.partition(".")[0] for key in keys if "." in key}

    def check(node: yaml.MappingNode, prefix: str, seen: set[str]) -> None:
        for key_node, value in list(node.value):
            key = f"{prefix}{key_node.value}"
            place = f"{config.name}, line {key_node.start_mark.line + 1}"
            is_group = any(known.startswith(f"{key}.") for known in keys)
            is_of_deleted_addon = key not in keys and deleted_addon_of(key)
            if key in seen:
                raise UserError(f"{place}: {_given_twice(key)}")
            seen.add(key)
            value.value = RENAMED_VALUES.get((key, str(value.value)), value.value)
            if is_of_deleted_addon and isinstance(value, yaml.MappingNode):
                check(value, f"{key}.", seen)
                node.value.remove((key_node, value))
            elif is_of_deleted_addon and is_idle_without_addon(key, _value_of(value)):
                node.value.remove((key_node, value))
            elif is_group and isinstance(value, yaml.MappingNode):
                check(value, f"{key}.", seen)
            elif is_group and value.value:
                raise UserError(f"{place}: {key} is a group. Put its settings under it, indented.")
            elif key not in keys and (key, value.value) in _UNSET_OPTIONS_OF_FIT:
                node.value.remove((key_node, value))
            elif key not in keys and key in REMOVED_SETTINGS:
                node.value.remove((key_node, value))
                if not value.tag.endswith(":null"):
                    log.warning(
                        "%s: %s has no effect, since %s.", place, key, REMOVED_SETTINGS[key]
                    )
            elif not is_group and key.rstrip("+") not in keys and key_node.value != "<<":
                if key not in optional or key.endswith(
                    ("model.vocab_size", "model.context_length")
                ):
                    raise UserError(f"{place}: {no_such_setting(key, keys, parser.prog)}")
                node.value.remove((key_node, value))
                dropped.append(key)

    check(mapping, "", set())
    if dropped:
        log.warning("No effect, since your class does not take them: %s.", ", ".join(dropped))
    # A group with nothing under it, like a lone `trainer:`, says nothing.
    mapping.value = [(k, v) for k, v in mapping.value if v.value or k.value not in groups]
    text = yaml.serialize(mapping)  # in ASCII: the parser first tries it as a file's name
    with short_errors(parser, [], place=f"{config.name}: "):
        parser.parse_string(text, defaults=False, _skip_validation=True)
    return text


def _value_of(node: yaml.Node) -> object:
    return yaml.safe_load(yaml.serialize(node))


def _plain_whitespace(text: str) -> Iterator[str]:
    """Editors and web pages indent with tabs and no-break spaces, which YAML forbids."""
    for line in io.StringIO(text):
        content = line.lstrip(" \t\xa0")
        indent = line[: len(line) - len(content)].replace("\xa0", " ").replace("\t", "  ")
        content = content.replace(":\t", ": ").replace(":\xa0", ": ").replace("\t#", " #")
        yield indent + content.rstrip(" \t\xa0\n") + "\n"
