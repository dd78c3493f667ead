"""Reading `--config` files, however they were saved, with errors that name the file and line.

A file is kept as YAML's nodes, and not as values, since a node knows its line.
"""

import difflib
import io
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from steadygpt.data.reading.decoding import read_text
from steadygpt.errors import UserError
from steadygpt.runs.locating import fetched
from steadygpt.support import files
from steadygpt.support.limits import MOST_DIGITS
from steadygpt.support.places import Place

MAX_CHARS = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 30
_DOS_END_OF_FILE = "\x1a"

log = logging.getLogger(__name__)


@dataclass
class ConfigFile:
    """A config that has been read, in its place among a command's words."""

    name: str
    mapping: yaml.MappingNode


Argument = str | ConfigFile


def expand_configs(arguments: list[str]) -> list[Argument]:
    """Replace each `--config FILE` among a command's words by a `ConfigFile` with its parsed YAML.

    This also rewrites LightningCLI's ways to name a class, so that later code meets only one form:
    `--model my.Module` becomes `--model.class_path=my.Module`, and `--model.init_args.dropout`
    becomes `--model.dropout`. The keys in the files are rewritten likewise.
    """
    expanded: list[Argument] = []
    remaining_words = list(arguments)
    while remaining_words:
        word = remaining_words.pop(0)
        flag, equals, value = word.partition("=")
        value_is_next_word = not equals and bool(remaining_words)  # `--flag value`
        if value_is_next_word:
            value = remaining_words[0]

        is_config = flag in ("--config", "-c")
        names_class = flag in ("--model", "--data") and is_class_path(value)
        if value_is_next_word and (is_config or names_class):
            remaining_words.pop(0)  # the flag and its value become one argument

        if is_config:
            if not value:
                raise UserError("--config needs a file, as in --config configs/gpt_small.yaml.")
            mapping = read_mapping(value)
            if mapping:  # None for an empty file
                expanded.append(ConfigFile(value, _flatten_classes(mapping)))
        elif names_class:
            expanded.append(f"{flag}.class_path={value}")
        else:  # any other word is kept, without an `.init_args` after `--model` or `--data`
            expanded.append(re.sub(r"^(--(?:model|data))\.init_args\.", r"\1.", word))
    return expanded


def is_class_path(text: object) -> bool:
    """Tell a dotted name like `my.Module` from a file's name and from any other value."""
    names = str(text).split(".")
    # The name is cut, since asking for a file with a very long name raises an error.
    is_file = names[-1] in ("yaml", "yml", "json") or Path(str(text)[:200]).is_file()
    return len(names) > 1 and all(name.isidentifier() for name in names) and not is_file


def _flatten_classes(mapping: yaml.MappingNode) -> yaml.MappingNode:
    """Flatten a config's `model` and `data` entries in place, as the parser takes them.

    `model: my.Module` becomes `model: {class_path: my.Module}`, and `model: {init_args: {x: 1}}`
    becomes `model: {x: 1}`.
    """
    for index, (key, value) in enumerate(mapping.value):  # a list of (key node, value node)
        if key.value not in ("model", "data"):
            continue
        if isinstance(value, yaml.MappingNode):
            _lift_init_args(value)
        elif is_class_path(value.value):  # `model: my.Module`
            # The new key borrows the old key's tag (a string) and line, for error messages.
            class_key = yaml.ScalarNode(key.tag, "class_path", key.start_mark)
            mapping.value[index] = (key, yaml.MappingNode(mapping.tag, [(class_key, value)]))
    return mapping


def _lift_init_args(group: yaml.MappingNode) -> None:
    """Move the entries under `init_args` up into the `model` or `data` group, in place."""
    entries = []
    lifted_entries = []
    for key, value in group.value:
        if key.value == "init_args" and value.tag.endswith("map"):
            lifted_entries += value.value
        else:
            entries.append((key, value))
    group.value = entries + lifted_entries


def read_mapping(name: str) -> yaml.MappingNode | None:
    """Read a file or URL that holds one YAML mapping. Return None if it is empty."""
    text = _with_plain_whitespace(_read_config_text(name))
    documents = _yaml_documents(text, name)
    if not documents:
        return None
    if len(documents) > 1 or not isinstance(documents[0], yaml.MappingNode):
        raise UserError(
            f"{name} is not one YAML document of `key: value` lines. "
            "If it is the text to train on, pass it as --data.path."
        )
    _check_nodes(documents[0], name)
    return documents[0]


def _read_config_text(name: str) -> str:
    """Return a config's text, in whatever encoding it was saved, or say why there is none."""
    # A URL is downloaded first. If it points into a remote run, "none" skips the run's checkpoints.
    path = files.locate(name) if Place(name).is_local else fetched(name, "none")
    if not path.is_file():
        shipped = sorted(f"configs/{file.name}" for file in files.ROOT.glob("configs/*.yaml"))
        similar = difflib.get_close_matches(name, shipped, n=1, cutoff=0.8)
        listing = f"These are shipped: {', '.join(shipped)}."
        hint = f"Did you mean {similar[0]}?" if similar else listing
        raise UserError(f"There is no config file {name}. {hint}")
    try:  # reading one character more than the limit reveals a file that is too large
        text = read_text(path, name, log.warning, MAX_CHARS + 1).rstrip(_DOS_END_OF_FILE)
    except PermissionError:
        raise UserError(f"{name} may not be read. Change its permissions.") from None
    if len(text) > MAX_CHARS:
        raise UserError(f"{name} is too large for a config. To train on it, use --data.path.")
    return text


def _with_plain_whitespace(text: str) -> str:
    """Replace the tabs and no-break spaces of editors and web pages, where YAML forbids them."""
    lines = []
    for line in io.StringIO(text):
        content = line.lstrip(" \t\xa0")  # \xa0 is the no-break space
        indent = line.removesuffix(content).replace("\xa0", " ").replace("\t", "  ")
        # Within the line, replace them only after a colon and before a comment.
        content = content.replace(":\t", ": ").replace(":\xa0", ": ").replace("\t#", " #")
        lines.append(indent + content.rstrip(" \t\xa0\n") + "\n")
    return "".join(lines)


def _yaml_documents(text: str, name: str) -> list[yaml.Node]:
    """Parse YAML into the nodes of those documents that are not empty."""
    try:
        return [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # Text that was copied from Markdown may still have its code fences.
        remedy = "Remove the ``` lines." if "```" in text else "Check the indentation and colons."
        raise UserError(
            f"{name}, line {line}: not valid YAML ({error.problem}). {remedy}"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{name} is not valid YAML: {str(error).splitlines()[0]}") from None


def _check_nodes(mapping: yaml.MappingNode, name: str) -> None:
    """Refuse a document that is too deep or too large, or that has a bad key or a huge number.

    The walk is bounded, since aliases can make a few lines stand for billions of values, or for
    themselves.
    """
    # Each node that is still to be checked, with the dotted key above it and its depth. The loop
    # checks one node in each pass, so it runs out only if there are too many nodes.
    pending: list[tuple[yaml.Node, str, int]] = [(mapping, "", 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, prefix, depth = pending.pop()
        place = place_of(node, name)
        if depth > MAX_DEPTH:
            raise UserError(f"{place} is nested over the limit of {MAX_DEPTH} levels. Flatten it.")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, prefix, name)
            for key, value in node.value:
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


def _check_keys(mapping: yaml.MappingNode, prefix: str, name: str) -> None:
    """Refuse a key that is a list or a mapping, or that this mapping has twice."""
    seen = set()
    for key, _ in mapping.value:
        place = place_of(key, name)
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{place}: a key must be a plain name. Check the brackets.")
        if key.value in seen and key.value != "<<":  # YAML's merge key may be repeated
            raise given_twice(prefix + key.value, place)
        seen.add(key.value)


def place_of(node: yaml.Node, file_name: str) -> str:
    """Say where a node stands, for a message: "my.yaml, line 3"."""
    return f"{file_name}, line {node.start_mark.line + 1}"


def given_twice(key: str, place: str) -> UserError:
    return UserError(f"{place}: {key} is given twice, and one would be lost. Keep one.")
